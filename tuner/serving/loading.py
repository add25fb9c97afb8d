"""`load` serves a kernel from a record database or from a bundle. It never tunes."""

from __future__ import annotations

import dataclasses
import os
import warnings
from pathlib import Path

import torch

from tilewright.artifacts import files, manifest
from tilewright.artifacts.kinds import BUNDLE
from tilewright.artifacts.manifest import Manifest
from tilewright.errors import InputError, NotTuned
from tilewright.measure.pool import thread_count
from tilewright.ops import registry
from tilewright.records.store.connection import path_of
from tilewright.runtime import bundle as bundles
from tilewright.runtime import cache, targets
from tilewright.runtime.bundle import BundleEntry
from tilewright.runtime.kernel import Kernel, kernel_of_entry
from tilewright.search_space import cpus
from tilewright.search_space.operators.base import Operator, identifying
from tilewright.serving import selection


def load(
    op: Operator,
    db: str | os.PathLike[str] | None = None,
    *,
    bundle: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    fallback: bool = False,
    target: str = "cpu",
) -> Kernel:
    """Return the best kernel for `op` on this machine.

    Args:
        db: A record database; tuning.db by default. A kernel that is not in the cache is built and
            checked, once.
        bundle: A folder written by `export`, in place of `db`. It needs no compiler.
        threads: The number of threads; torch's current count by default. The nearest tuned count is served.
        fallback: With `db`, accept another machine's record or the default schedule, with a warning.
        target: The target is cpu, or cuda for torch's current GPU.

    Raises:
        NotTuned: There is no kernel for this operator and machine.
    """
    op, threads = registry.checked_operator(op), thread_count(threads, targets.checked(target))
    if bundle is None:
        from tilewright.serving.building import entry_for  # a bundle's host lacks its dependencies

        chosen = selection.select(op, path_of("db", "tuning.db" if db is None else db), threads, fallback, target)
        kernel = kernel_of_entry(op, cache.directory(), entry_for(chosen), target)
    elif db is None:
        kernel = _from_bundle(op, path_of("bundle", bundle).absolute(), threads, target)
    else:
        raise InputError("give db= or bundle=, not both")
    if kernel.fallback:
        warnings.warn(kernel.fallback, stacklevel=2)
    if target == "cpu" and (team := torch.get_num_threads()) > (usable := cpus.usable()):
        advice = f"call torch.set_num_threads({usable}), or the threads of its own operators will wait for each other"
        warnings.warn(f"torch runs {team} threads, but this process has CPUs for {usable}: {advice}", stacklevel=1)
    return kernel


def default(op: Operator, target: str = "cpu") -> Kernel:
    """Return the kernel of the default schedule, whatever was tuned."""
    from tilewright.serving.building import entry_for

    threads = thread_count(None, target)
    choices = {size: selection.default(op, size, targets.here(target), threads) for size in op.sizes}
    return kernel_of_entry(
        op, cache.directory(), entry_for(selection.Selection(choices, selection.host_key(target), threads)), target
    )


def _from_bundle(op: Operator, folder: Path, threads: int, target: str) -> Kernel:
    def open_kernel(stored: Manifest) -> Kernel:
        entry = _best_entry(op, bundles.entries_of(stored), folder, threads, target)
        for name in entry.files:
            files.checked_path(BUNDLE, folder, name)
        return kernel_of_entry(op, folder, entry, target)

    return manifest.open_consistently(BUNDLE, folder, open_kernel)


def _best_entry(op: Operator, entries: list[BundleEntry], folder: Path, threads: int, target: str) -> BundleEntry:
    """Return the entry that runs here, preferring this hardware, then more instructions, then the nearest threads."""
    op = op.nearest(lambda: [entry.operator for entry in entries])
    entries = [entry for entry in entries if entry.operator == identifying(op.to_dict())]
    if not entries:
        raise NotTuned(f"the bundle {folder} has no kernel for {op}")
    flags, host = targets.here(target).flags, selection.host_key(target)
    runnable = [entry for entry in entries if flags.issuperset(entry.flags)]
    if not runnable:
        kind = "GPU" if targets.is_gpu(target) else "CPU"
        lacking = ", ".join(sorted(set(entries[0].flags) - flags))
        raise NotTuned(f"the bundle {folder} was built for {entries[0].hardware}, and this {kind} lacks {lacking}")
    entry = min(
        runnable,
        key=lambda entry: (
            entry.hardware != host,
            -len(entry.flags),
            selection.thread_distance(entry.threads, threads),
        ),
    )
    if entry.hardware != host and not entry.fallback:
        return dataclasses.replace(entry, fallback=f"the bundle has {op} tuned for {entry.hardware}, not for {host}")
    return entry
