"""Compares a saved model with eager and other runtimes in time, error, start-up and memory, on the same inputs."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch

from tilewright.benchmark import exports, runtimes
from tilewright.capture.examples import Example
from tilewright.eager.calls import at_threads, evaluating
from tilewright.errors import InputError
from tilewright.measure import timing
from tilewright.models.saving.checking import relative_error
from tilewright.records import text
from tilewright.runtime.saved_model import SavedModel, load_model
from tilewright.search_space.arguments import one_of

OURS = "tilewright"
# The packages that each peer needs.
PEERS = {"inductor": (), "onnxruntime": ("onnx", "onnxscript", "onnxruntime"), "openvino": ("onnx", "openvino")}
_FEWEST_ROUNDS = 7
_SETTLE_SECONDS = 0.03  # for the last contestant's threads to fall asleep
_STARTS = 3
_CHECKED_INPUTS = 16

Feed = dict[str, np.ndarray]  # the inputs of one call
# Takes an example's tensors by name, and returns real inputs of the same shapes.
SampleReader = Callable[[Mapping[str, torch.Tensor]], Sequence[Mapping[str, torch.Tensor]]]


class Row(TypedDict):
    """A row has one runtime's figures. They are None if it failed, and `note` then says why.

    Attributes:
        speedup, low, high: Its time over ours, as the median of the rounds and as their quartiles.
        error: The relative distance of its first output from eager's.
        start_seconds, peak_bytes: The time and the memory that a new process takes to its first result.
    """

    runtime: str
    precision: str | None
    seconds: float | None
    speedup: float | None
    low: float | None
    high: float | None
    error: float | None
    start_seconds: float | None
    peak_bytes: int | None
    note: str | None


def checked_peers(listed: str) -> list[str]:
    """Return the peers that a comma-separated list names, leaving out those that are not installed."""
    names = [one_of("--peers", name.strip(), ("eager", *PEERS)) for name in listed.split(",") if name.strip()]
    return [name for name in dict.fromkeys(names) if name in PEERS and all(map(importlib.util.find_spec, PEERS[name]))]


@dataclass(frozen=True)
class Precision:
    """The precision of our model, which the peers match as far as they can.

    Attributes:
        calibration: Reads the inputs to quantise the peers on. Without it, the example is used.
        inputs: Reads the inputs to measure times and errors on. Without it, the example is used.
    """

    name: str = "float32"
    calibration: SampleReader | None = None
    inputs: SampleReader | None = None


@dataclass(frozen=True)
class _Contestant:
    """A model that is open in one runtime. `start` has the arguments with which runtimes.py opens it anew."""

    run: runtimes.Run
    precision: str
    start: Sequence[str] | None


def compare(
    folder: Path,
    original: Any,
    sizes: Sequence[int | None],
    peers: Sequence[str],
    precision: Precision,
    threads: int,
    seconds: float,
    scratch: Path,
    starter: Sequence[str],
) -> list[Row]:
    """Time the saved model in `folder` beside eager and the peers, and return a row for each runtime.

    Args:
        original: The model that was saved, as its `module` with example `args` and `kwargs`.
        sizes: The batch size and the length to time at. None keeps the example's.
        starter: The arguments that tell runtimes.py how a new process gets the original module.
    """
    served = load_model(folder)
    example = _example(served, original, sizes)
    inputs, checks = _feeds(example, None)[0], _feeds(example, precision.inputs)[-_CHECKED_INPUTS:]
    calibration = _feeds(example, precision.calibration) if precision.name == "int8" else None
    torch.save(tuple(example.filled(example.tensors)), scratch / "inputs.pt")  # `torch.load` takes only plain types
    np.savez(scratch / "inputs.npz", **inputs)  # type: ignore[arg-type]
    notes: dict[str, str] = {}
    with at_threads(threads), evaluating(original.module):
        entered = {OURS: _ours(served, inputs, precision.name, threads)}
        entered["eager"] = _Contestant(_in_torch(example.model, example), "float32", starter)
        for peer in peers:
            try:
                if peer == "inductor":
                    args, kwargs = example.filled(example.tensors)
                    compiled = runtimes.inductor(original.module, *args, **kwargs)
                    entered[peer] = _Contestant(_in_torch(compiled, example), "float32", starter)
                else:
                    path = str(exports.exported(peer, example, scratch, calibration))
                    entered[peer] = _peer(peer, path, inputs, precision.name, threads)
            except Exception as error:  # each exporter fails in its own ways
                notes[peer] = f"it failed: {str(error).strip().partition(chr(10))[0][:200]}"
        results = {name: _results(contestant.run, checks) for name, contestant in entered.items()}
        samples = timed({name: _in_turn(contestant.run, checks) for name, contestant in entered.items()}, seconds)
    if os.environ.get("TILEWRIGHT_ISA"):
        notes = dict.fromkeys(entered.keys() - {OURS, "openvino"}, "it is not held to TILEWRIGHT_ISA") | notes
    rows = []
    for name in (OURS, "eager", *peers):
        rows.append(row := _empty_row(name, notes.get(name)))
        if contestant := entered.get(name):
            ratios = [theirs / ours for theirs, ours in zip(samples[name], samples[OURS], strict=True)]
            row["low"], row["speedup"], row["high"] = statistics.quantiles(ratios, n=4)
            row["precision"], row["seconds"] = contestant.precision, statistics.median(samples[name])
            if results[name].shape == results["eager"].shape:
                row["error"] = relative_error(results["eager"], results[name])
            if contestant.start:
                row["start_seconds"], row["peak_bytes"] = _start_up(name, threads, scratch, contestant.start)
    return rows


def _empty_row(runtime: str, note: str | None) -> Row:
    return Row(
        runtime=runtime,
        precision=None,
        seconds=None,
        speedup=None,
        low=None,
        high=None,
        error=None,
        start_seconds=None,
        peak_bytes=None,
        note=note,
    )


def _in_turn(run: runtimes.Run, feeds: Sequence[Feed]) -> Callable[[], object]:
    """Return a call that takes the next of the inputs each time. An int8 model's time depends on their values."""
    upcoming = itertools.cycle(feeds)
    return lambda: run(next(upcoming))


def _feeds(example: Example, reader: SampleReader | None) -> list[Feed]:
    """Return the reader's samples, each completed by the example's other inputs, or else the example alone."""
    tensors = dict(zip(example.names, example.tensors, strict=True))
    samples = [{**tensors, **sample} for sample in reader(tensors)] if reader else [tensors]
    return [{name: x.numpy() for name, x in sample.items()} for sample in samples]


def _results(run: runtimes.Run, feeds: Sequence[runtimes.Inputs]) -> torch.Tensor:
    return torch.stack([torch.tensor(x) if isinstance(x := run(feed), np.ndarray) else x for feed in feeds])


def _in_torch(model: Callable[..., object], example: Example) -> runtimes.Run:
    def run(inputs: runtimes.Inputs) -> np.ndarray | torch.Tensor:
        args, kwargs = example.filled(list(map(torch.from_numpy, inputs.values())))
        return runtimes.first(model(*args, **kwargs))

    return run


def _ours(served: SavedModel, inputs: runtimes.Inputs, precision: str, threads: int) -> _Contestant:
    run = runtimes.tilewright(str(served.path), threads)
    if all(str(inputs[spec.name].dtype) == spec.dtype for spec in served.inputs):
        return _Contestant(run, precision, [str(served.path)])
    # The model was cast to a narrow dtype, and so takes inputs of that dtype.
    return _Contestant(lambda feed: run(_cast(served, map(torch.from_numpy, feed.values()))), precision, None)


def _cast(served: SavedModel, tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {spec.name: x.to(getattr(torch, spec.dtype)) for spec, x in zip(served.inputs, tensors, strict=True)}


def _peer(peer: str, path: str, inputs: runtimes.Inputs, precision: str, threads: int) -> _Contestant:
    """Open an exported model in ONNX Runtime or OpenVINO.

    ONNX Runtime has no bfloat16 on a CPU. What OpenVINO leaves unquantised runs in the faster of its two float types.
    """
    if peer == "onnxruntime":
        (run := runtimes.onnxruntime(path, threads))(inputs)
        return _Contestant(run, "int8" if precision == "int8" else "float32", [path])
    hints = {"int8": ("f32", "bf16"), "bfloat16": ("bf16",)}.get(precision, ("f32",))
    runs = {hint: runtimes.openvino(path, threads, hint) for hint in hints}
    samples = timed({hint: functools.partial(run, inputs) for hint, run in runs.items()}, 0)
    best = min(hints, key=lambda hint: statistics.median(samples[hint]))
    return _Contestant(runs[best], precision if precision in ("int8", "bfloat16") else "float32", [path, best])


def for_people(row: Row) -> dict[str, str | None]:
    """Turn a row of exact figures into the shorter row of a table."""
    peer = row["runtime"] != OURS and row["seconds"]
    return {
        "runtime": row["runtime"],
        "precision": row["precision"],
        "time": text.duration(row["seconds"]),
        "our gain": text.times(row["speedup"]) if peer else None,
        "quartiles": f"{row['low']:.2f}-{row['high']:.2f}" if peer else None,
        "error": None if row["error"] is None or row["runtime"] == "eager" else f"{row['error']:.1e}",
        "start-up": f"{row['start_seconds']:.2f} s" if row["start_seconds"] else None,
        "peak memory": f"{row['peak_bytes'] / 2**20:.0f} MiB" if row["peak_bytes"] else None,
        "note": row["note"],
    }


def timed(calls: Mapping[str, timing.Call], seconds: float) -> dict[str, list[float]]:
    """Let the calls take turns for about this long, and return each one's samples."""
    taken, end = [], time.monotonic() + seconds
    for samples in timing.rounds(list(calls.values()), settle=_SETTLE_SECONDS):
        taken.append(samples)
        if len(taken) >= _FEWEST_ROUNDS and time.monotonic() > end:
            break
    return dict(zip(calls, timing.by_call(taken), strict=True))


def _example(served: SavedModel, original: Any, sizes: Sequence[int | None]) -> Example:
    """Return the original model's example call, with the names and the shapes that the saved model takes."""
    example = Example(original.module, original.args, original.kwargs)
    tensors = dict(zip(example.names, example.tensors, strict=True))
    if list(tensors) != [spec.name for spec in served.inputs]:  # it was saved from Python, with other inputs
        if "input_ids" in tensors:
            tensors.setdefault("token_type_ids", torch.zeros_like(tensors["input_ids"]))
        if unknown := [spec.name for spec in served.inputs if spec.name not in tensors]:
            raise InputError(f"cannot make up the input {unknown[0]} of {served.path}")
        example = Example(original.module, (), {spec.name: tensors[spec.name] for spec in served.inputs})
    extents = {}
    for axis, size in enumerate(sizes):
        if size and not any(spec.shape[axis : axis + 1] == (None,) for spec in served.inputs):
            raise InputError(f"the model has no free {('batch', 'length')[axis]} axis")
    for position, spec in enumerate(served.inputs):
        for axis, fixed in enumerate(spec.shape):
            if extent := fixed or (sizes[axis] if axis < len(sizes) else None):
                extents[position, axis] = extent
    example.tensors = example.resized(extents)
    served.run(list(_cast(served, example.resized({})).values()))  # it names a size that it does not take
    return example


def _start_up(runtime: str, threads: int, scratch: Path, arguments: Sequence[str]) -> tuple[float | None, int | None]:
    """Return the seconds from a new process's start to its first result, and its peak bytes.

    Its files are in the page cache. The best of a few starts counts, but a runtime that loads torch starts only once.
    """
    command = [sys.executable, "-P", runtimes.__file__, runtime, str(threads), str(scratch / "inputs"), *arguments]
    starts = []
    for _ in range(1 if runtime in ("eager", "inductor") else _STARTS):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
            if line := next((line for line in process.stdout or () if line.startswith("peak ")), None):
                starts.append((time.perf_counter() - start, int(line.split()[1]) * 1024))
    return min(starts) if starts else (None, None)
