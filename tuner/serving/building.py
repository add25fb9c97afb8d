"""Finds the libraries of a selection in the kernel cache, and builds and checks those that are missing."""

from __future__ import annotations

from pathlib import Path

from filelock import FileLock

from tilewright.errors import TuningError
from tilewright.measure import binaries, pool
from tilewright.measure.bench import Rejected, open_bench
from tilewright.measure.conditions import Conditions
from tilewright.runtime import bundle, cache, toolchain
from tilewright.search_space.layouts import serial
from tilewright.search_space.operators.base import identifying
from tilewright.serving.selection import Choice, Selection


def entry_for(selection: Selection) -> bundle.BundleEntry:
    """Return the selection as a bundle's entry, with its files in the cache."""
    choices = selection.choices
    first = next(iter(choices.values()))
    return bundle.BundleEntry(
        operator=identifying(first.space.workload.op.to_dict()),
        hardware=selection.hardware,
        threads=selection.threads,
        flags=sorted({flag for choice in choices.values() for flag in choice.space.flags(choice.knobs)}),
        layout=serial.to_data(first.space.layouts(first.knobs)),
        launcher=toolchain.launcher().name,
        binaries=[_binary(size, choice) for size, choice in sorted(choices.items())],
        fallback=selection.fallback,
    )


def _binary(size: int, choice: Choice) -> bundle.Binary:
    layout = None if choice.space.workload.op.shares_layout else serial.to_data(choice.space.layouts(choice.knobs))
    return bundle.Binary(size, choice.knobs, _library(choice).name, choice.timing, layout)


def _library(choice: Choice) -> Path:
    """Return the path of a choice's library in the cache. A missing one is built and checked, under a file lock."""
    key = binaries.key(choice.space, choice.knobs)
    if cached := cache.find(key):
        return cached
    with (
        pool.processes() as processes,
        open_bench(processes, choice.space, Conditions()) as bench,
        FileLock(cache.directory() / f"{key}.lock"),
    ):
        if cached := cache.find(key):  # another process was building it
            return cached
        processes.start(builders=1)
        try:
            bench.check(choice.knobs)
        except Rejected as rejected:
            op = choice.space.workload.op
            raise TuningError(f"the kernel for {op} cannot be served ({rejected.status}): {rejected.log}") from None
        return bench.keep(choice.knobs)
