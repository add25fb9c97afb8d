"""A saved model beside eager and other runtimes: time, error, start-up and memory, on the same inputs and threads."""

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
from typing import Any

import numpy as np
import torch

from tilewright.benchmark import exports, runtimes
from tilewright.capture import requests
from tilewright.capture.examples import Example
from tilewright.errors import InputError
from tilewright.measure import timing
from tilewright.models.saving.checking import relative_error
from tilewright.models.tuning.tune import at_threads
from tilewright.records import text
from tilewright.runtime.saved_model import SavedModel, load_model
from tilewright.search_space.operators.base import one_of

OURS = "tilewright"
# What each needs.
PEERS = {"inductor": (), "onnxruntime": ("onnx", "onnxscript", "onnxruntime"), "openvino": ("onnx", "openvino")}
_FEWEST_ROUNDS = 7
_SETTLE_SECONDS = 0.03  # for the last contestant's threads to fall asleep
_STARTS = 3
_CHECKED_INPUTS = 16


def checked_peers(listed: str) -> list[str]:
    names = [one_of("--peers", name.strip(), ("eager", *PEERS)) for name in listed.split(",") if name.strip()]
    return [name for name in dict.fromkeys(names) if name in PEERS and all(map(importlib.util.find_spec, PEERS[name]))]


@dataclass(frozen=True)
class Precision:
    """That of our model, which the peers match as far as they can.

    Attributes:
        calibration, inputs: Each takes an example's keywords, and gives real ones of the same shapes: to quantise the
            peers on, and to measure times and errors on. Without one, the example serves.
    """

    name: str = "float32"
    calibration: Callable[[Any], Sequence[Any]] | None = None
    inputs: Callable[[Any], Sequence[Any]] | None = None


@dataclass(frozen=True)
class _Contestant:
    """`start` has the arguments with which runtimes.py opens it."""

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
) -> list[dict[str, Any]]:
    """A row for each runtime. `original` has the `module` and its `args` and `kwargs`, `sizes` are a batch and a
    length, and `starter` tells runtimes.py how a new process gets that module."""
    served = load_model(folder)
    example = _example(served, original, sizes)
    inputs, checks = _feeds(example, None)[0], _feeds(example, precision.inputs)[-_CHECKED_INPUTS:]
    calibration = _feeds(example, precision.calibration) if precision.name == "int8" else None
    torch.save(example.filled(example.tensors), scratch / "inputs.pt")
    np.savez(scratch / "inputs.npz", **inputs)
    notes: dict[str, str] = {}
    with at_threads(threads), requests.evaluating(original.module):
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
        results = {name: _results(each.run, checks) for name, each in entered.items()}
        samples = timed({name: _in_turn(each.run, checks) for name, each in entered.items()}, seconds)
    if os.environ.get("TILEWRIGHT_ISA"):
        notes = dict.fromkeys(entered.keys() - {OURS, "openvino"}, "it is not held to TILEWRIGHT_ISA") | notes
    rows = []
    for name in (OURS, "eager", *peers):
        row = dict.fromkeys(("precision", "seconds", "speedup", "low", "high", "error", "start_seconds", "peak_bytes"))
        if each := entered.get(name):
            low, _, high = statistics.quantiles((a / b for a, b in zip(samples[name], samples[OURS], strict=True)), n=4)
            row |= {"seconds": statistics.median(samples[name]), "speedup": timing.ratio(samples[name], samples[OURS])}
            row |= {"precision": each.precision, "low": low, "high": high}
            if results[name].shape == results["eager"].shape:
                row["error"] = relative_error(results["eager"], results[name])
            row |= _started(name, threads, scratch, each.start) if each.start else {}
        rows.append({"runtime": name, **row, "note": notes.get(name)})
    return rows


def _in_turn(run: runtimes.Run, feeds: Sequence[dict[str, Any]]) -> Callable[[], object]:
    """Return a call that takes the next of the inputs each time. An int8 model's time depends on their values."""
    upcoming = itertools.cycle(feeds)
    return lambda: run(next(upcoming))


def _feeds(example: Example, reader: Callable[[Any], Sequence[Any]] | None) -> list[dict[str, Any]]:
    given = dict(zip(example.names, example.tensors, strict=True))
    found = [given | each for each in reader(given)] if reader else [given]
    return [{name: x.numpy() for name, x in each.items()} for each in found]


def _results(run: runtimes.Run, feeds: Sequence[runtimes.Inputs]) -> torch.Tensor:
    return torch.stack([torch.tensor(x) if isinstance(x := run(feed), np.ndarray) else x for feed in feeds])


def _in_torch(model: Any, example: Example) -> runtimes.Run:
    def run(inputs: runtimes.Inputs) -> Any:
        args, kwargs = example.filled(list(map(torch.from_numpy, inputs.values())))
        return runtimes.first(model(*args, **kwargs))

    return run


def _ours(served: SavedModel, inputs: runtimes.Inputs, precision: str, threads: int) -> _Contestant:
    run = runtimes.tilewright(str(served.path), threads)
    if all(str(inputs[each.name].dtype) == each.dtype for each in served.inputs):
        return _Contestant(run, precision, [str(served.path)])
    # It was cast, and so takes narrow inputs.
    return _Contestant(lambda feed: run(_cast(served, map(torch.from_numpy, feed.values()))), precision, None)


def _cast(served: SavedModel, tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {each.name: x.to(getattr(torch, each.dtype)) for each, x in zip(served.inputs, tensors, strict=True)}


def _peer(peer: str, path: str, inputs: runtimes.Inputs, precision: str, threads: int) -> _Contestant:
    """On a CPU, ONNX Runtime has no bfloat16. What OpenVINO leaves unquantised is in the faster of its floats."""
    if peer == "onnxruntime":
        (run := runtimes.onnxruntime(path, threads))(inputs)
        return _Contestant(run, "int8" if precision == "int8" else "float32", [path])
    hints = {"int8": ("f32", "bf16"), "bfloat16": ("bf16",)}.get(precision, ("f32",))
    runs = {hint: runtimes.openvino(path, threads, hint) for hint in hints}
    samples = timed({hint: functools.partial(run, inputs) for hint, run in runs.items()}, 0)
    best = min(hints, key=lambda hint: statistics.median(samples[hint]))
    return _Contestant(runs[best], precision if precision in ("int8", "bfloat16") else "float32", [path, best])


def for_people(row: Mapping[str, Any]) -> dict[str, Any]:
    peer = row["runtime"] != OURS and row["seconds"]
    return {
        "runtime": row["runtime"],
        "precision": row["precision"],
        "time": text.duration(row["seconds"]),
        "our gain": text.times(row["speedup"]) if peer else None,
        "quartiles": f"{row['low']:.2f}-{row['high']:.2f}" if peer else None,
        "error": None if row["error"] is None or row["runtime"] == "eager" else f"{row['error']:.1e}",
        "start-up": row["start_seconds"] and f"{row['start_seconds']:.2f} s",
        "peak memory": row["peak_bytes"] and f"{row['peak_bytes'] / 2**20:.0f} MiB",
        "note": row["note"],
    }


def timed(calls: Mapping[str, timing.Call], seconds: float) -> dict[str, list[float]]:
    """Each contestant's samples. They take turns."""
    taken, end = [], time.monotonic() + seconds
    for samples in timing.rounds(list(calls.values()), settle=_SETTLE_SECONDS):
        taken.append(samples)
        if len(taken) >= _FEWEST_ROUNDS and time.monotonic() > end:
            break
    return dict(zip(calls, timing.by_call(taken), strict=True))


def _example(served: SavedModel, original: Any, sizes: Sequence[int | None]) -> Example:
    """The original's inputs, as the saved model takes them."""
    example = Example(original.module, original.args, original.kwargs)
    given = dict(zip(example.names, example.tensors, strict=True))
    if list(given) != [each.name for each in served.inputs]:  # it was saved from Python, with other inputs
        if "input_ids" in given:
            given.setdefault("token_type_ids", torch.zeros_like(given["input_ids"]))
        if unknown := [each.name for each in served.inputs if each.name not in given]:
            raise InputError(f"cannot make up the input {unknown[0]} of {served.path}")
        example = Example(original.module, (), {each.name: given[each.name] for each in served.inputs})
    extents = {}
    for axis, size in enumerate(sizes):
        if size and not any(each.shape[axis : axis + 1] == (None,) for each in served.inputs):
            raise InputError(f"the model has no free {('batch', 'length')[axis]} axis")
    for place, each in enumerate(served.inputs):
        for axis, fixed in enumerate(each.shape):
            if extent := fixed or (sizes[axis] if axis < len(sizes) else None):
                extents[place, axis] = extent
    example.tensors = example.resized(extents)
    served.run(list(_cast(served, example.resized({})).values()))  # it names a size that it does not take
    return example


def _started(runtime: str, threads: int, scratch: Path, arguments: Sequence[str]) -> dict[str, Any]:
    """From a new process's start to its first result, with its files in the page cache. The best of a few, unless it
    loads torch."""
    command = [sys.executable, "-P", runtimes.__file__, runtime, str(threads), str(scratch / "inputs"), *arguments]
    found = []
    for _ in range(1 if runtime in ("eager", "inductor") else _STARTS):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
            if line := next((line for line in process.stdout or () if line.startswith("peak ")), None):
                found.append((time.perf_counter() - start, int(line.split()[1]) * 1024))
    return dict(zip(("start_seconds", "peak_bytes"), min(found, default=(None, None)), strict=True))
