"""A saved model beside eager and other runtimes: time, error, start-up and memory, on the same inputs and threads."""

from __future__ import annotations

import contextlib
import importlib.util
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilewright.benchmark import runtimes
from tilewright.errors import InputError
from tilewright.frontend.saving.checking import relative_error
from tilewright.frontend.saving.examples import Example
from tilewright.frontend.tuning import requests
from tilewright.frontend.tuning.models import at_threads
from tilewright.measure import timing
from tilewright.records import text
from tilewright.saved.model import SavedModel, load_model
from tilewright.search_space.operators.base import one_of

OURS = "tilewright"
# What each needs.
PEERS = {"inductor": (), "onnxruntime": ("onnx", "onnxscript", "onnxruntime"), "openvino": ("onnx", "openvino")}
_FEWEST_ROUNDS = 7
_SETTLE_SECONDS = 0.03  # for the last contestant's threads to fall asleep
_STARTS = 3


def checked_peers(listed: str) -> list[str]:
    names = [one_of("--peers", name.strip(), ("eager", *PEERS)) for name in listed.split(",") if name.strip()]
    return [name for name in dict.fromkeys(names) if name in PEERS and all(map(importlib.util.find_spec, PEERS[name]))]


def compare(
    folder: Path,
    original: Any,
    sizes: Sequence[int | None],
    peers: Sequence[str],
    threads: int,
    seconds: float,
    scratch: Path,
    starter: Sequence[str],
) -> list[dict[str, Any]]:
    """A row for each runtime. `original` has the `module` and its `args` and `kwargs`, `sizes` are a batch and a
    length, and `starter` tells runtimes.py how a new process gets that module."""
    example = _example(load_model(folder), original, sizes)
    narrow = any(tensor.dtype == torch.bfloat16 for tensor in example.tensors)
    inputs = dict(zip(example.names, (x if narrow else x.numpy() for x in example.tensors), strict=True))
    torch.save(example.filled(example.tensors), scratch / "inputs.pt")
    notes: dict[str, str] = {}
    starts: dict[str, Sequence[str]] = {OURS: [str(folder)], "eager": starter, "inductor": starter}
    with at_threads(threads), requests.evaluating(original.module):
        calls = {OURS: runtimes.tilewright(str(folder), inputs, threads)}
        calls["eager"] = lambda: runtimes.first(example.call(example.tensors))
        for peer in peers:
            try:
                if peer == "inductor":
                    args, kwargs = example.filled(example.tensors)
                    run = runtimes.inductor(original.module, *args, **kwargs)
                else:
                    starts[peer] = [str(exported(peer, example, scratch))]
                    run = getattr(runtimes, peer)(starts[peer][0], inputs, threads)
                run()
                calls[peer] = run
            except Exception as error:  # each exporter fails in its own ways
                notes[peer] = f"it failed: {str(error).strip().partition(chr(10))[0][:200]}"
        results = {name: torch.tensor(x) if isinstance(x := run(), np.ndarray) else x for name, run in calls.items()}
        samples = timed(calls, seconds)
    if narrow:  # NumPy cannot hold the inputs, so ours would start with torch
        del starts[OURS]
    else:
        np.savez(scratch / "inputs.npz", **inputs)
    rows = []
    for name in (OURS, "eager", *peers):
        row = dict.fromkeys(("seconds", "speedup", "low", "high", "error", "start_seconds", "peak_bytes"))
        if name in calls:
            low, _, high = statistics.quantiles((a / b for a, b in zip(samples[name], samples[OURS], strict=True)), n=4)
            row |= {"seconds": statistics.median(samples[name]), "speedup": timing.ratio(samples[name], samples[OURS])}
            comparable = results[name].shape == results["eager"].shape
            row |= {
                "low": low,
                "high": high,
                "error": relative_error(results["eager"], results[name]) if comparable else None,
            }
            row |= _started(name, threads, scratch, starts[name]) if name in starts else {}
        rows.append({"runtime": name, **row, "note": notes.get(name)})
    return rows


def for_people(row: Mapping[str, Any]) -> dict[str, Any]:
    peer = row["runtime"] != OURS and row["seconds"]
    return {
        "runtime": row["runtime"],
        "time": text.duration(row["seconds"]),
        "our gain": text.times(row["speedup"]) if peer else None,
        "quartiles": f"{row['low']:.2f}-{row['high']:.2f}" if peer else None,
        "error": None if row["error"] is None or row["runtime"] == "eager" else f"{row['error']:.1e}",
        "start-up": row["start_seconds"] and f"{row['start_seconds']:.2f} s",
        "peak memory": row["peak_bytes"] and f"{row['peak_bytes'] / 2**20:.0f} MiB",
        "note": row["note"],
    }


def timed(calls: Mapping[str, runtimes.Run], seconds: float) -> dict[str, list[float]]:
    """Each contestant's samples. They take turns."""
    taken, end = [], time.monotonic() + seconds
    for samples in timing.rounds(list(calls.values()), settle=_SETTLE_SECONDS):
        taken.append(samples)
        if len(taken) >= _FEWEST_ROUNDS and time.monotonic() > end:
            break
    return dict(zip(calls, timing.by_call(taken), strict=True))


def exported(peer: str, example: Example, folder: Path) -> Path:
    """A file for these very shapes, from the exporter that suits the peer."""

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = example.model

        def forward(self, *tensors: torch.Tensor) -> Any:
            return runtimes.first(example.call(tensors))

    module, path = FirstOutput(), folder / f"{peer}.onnx"
    module.training = False
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
        options: Any = (
            {"dynamo": False, "training": torch.onnx.TrainingMode.PRESERVE}
            if peer == "openvino"
            else {"verbose": False}
        )
        torch.onnx.export(module, tuple(example.tensors), str(path), input_names=example.names, **options)
    if peer == "openvino":
        library = runtimes.import_openvino()
        library.save_model(library.convert_model(path), path := path.with_suffix(".xml"), compress_to_fp16=False)
    return path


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
    served.run(example.resized({}))  # it names a size that it does not take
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
