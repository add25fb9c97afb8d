"""The runner process: it checks and times built libraries through the call path that users get."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import itertools
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tilewright.measure import check, disturbance, inputs, limits, timing
from tilewright.measure.conditions import Conditions, busy_policy, constant_bytes
from tilewright.measure.sparse_problem import SparseProblem
from tilewright.ops import registry
from tilewright.ops.packing import memory
from tilewright.ops.tensors.base import Constants, Tensors
from tilewright.runtime import gpu, kernel, loader, targets
from tilewright.runtime.program_kernel import kernel_for
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.operators.sparse import SparseOperator
from tilewright.search_space.space import Workload

Artifact = Mapping[str, Any]  # library, launcher and layout

# Packed weights are kept for as many layouts as fit in this.
_PACKED_BYTES = 600 << 20


class Runner:
    def __init__(self) -> None:
        self._default_threads = torch.get_num_threads()
        self._problem: _Problem | SparseProblem | None = None
        self._limits: dict[Any, tuple[float, float] | None] = {}
        self._clock: timing.Clock | None = None
        self._gpu_libraries = 0

    def default_threads(self) -> int:
        return self._default_threads

    def hardware(self, target: str) -> dict[str, Any]:
        return targets.here(target).to_dict()

    def limits(
        self, hardware: Mapping[str, Any], arithmetic: str, threads: int, patience: float
    ) -> tuple[float, float] | None:
        torch.set_num_threads(threads)
        if not self._limits.get(key := (Hardware.from_dict(hardware), arithmetic, threads)):
            self._limits[key] = limits.measure(key[0], arithmetic, functools.partial(self._time, patience=patience))
        return self._limits[key]

    def prepare(self, workload: Mapping[str, Any], conditions: Mapping[str, Any]) -> None:
        self.release()
        own, given = registry.workload_from(workload), Conditions(**conditions)
        torch.set_num_threads(self._default_threads if own.hardware.gpu else own.threads)
        self._clock = gpu.Clock(given.cold) if own.hardware.gpu else None
        if isinstance(own.op, SparseOperator):
            self._problem = SparseProblem(own, given, functools.partial(_kernel, own))
        else:
            self._problem = _Problem(own, given)

    def release(self) -> None:
        self._problem = self._clock = None
        gc.collect()

    def check(self, artifact: Artifact) -> dict[str, Any]:
        assert self._problem
        self._gpu_libraries += bool(self._clock)
        try:
            with self._leaving_on_a_fault():
                return {"error": self._problem.check(artifact), "libraries": self._gpu_libraries}
        except check.WrongResult as wrong:
            return {"wrong": str(wrong)}

    def time(self, artifacts: Sequence[Artifact | None], goal: Mapping[str, Any], patience: float) -> dict[str, Any]:
        """A `Timing` of the artifacts side by side. None stands for torch."""
        assert self._problem
        with self._leaving_on_a_fault():
            return dataclasses.asdict(
                self._time(list(map(self._problem.call, artifacts)), timing.Goal(**goal), patience)
            )

    def _time(self, calls: Sequence[timing.Call], goal: timing.Goal, patience: float) -> timing.Timing:
        """A GPU's clock does not count what the CPUs do."""
        if self._clock or busy_policy() == "ignore":
            return timing.Timing(timing.interleave(calls, goal.seconds, goal.most, goal.hopeless, self._clock))
        return self._watch.time(timing.rounds(calls), goal, patience)

    @functools.cached_property
    def _watch(self) -> disturbance.Watch:
        return disturbance.Watch()

    @contextlib.contextmanager
    def _leaving_on_a_fault(self) -> Iterator[None]:
        """A fault on a GPU only raises, but spoils the process. Leaving makes it the crash that it is on a CPU."""
        try:
            yield
        except Exception as error:
            if self._clock and (isinstance(error, kernel.KernelFailed) or _has_faulted()):
                print(error, file=sys.stderr, flush=True)
                os._exit(1)
            raise


def _has_faulted() -> bool:
    try:
        gpu.finish()
    except RuntimeError:
        return True
    return False


def _kernel(workload: Workload, artifact: Artifact) -> kernel.Kernel:
    launcher = loader.open_launcher(Path(artifact["launcher"]))
    variant = kernel.Variant(workload.size, {}, launcher.open_kernel(Path(artifact["library"])))
    return kernel_for(
        workload.op, launcher, [variant], artifact["layout"], workload.threads, None, targets.of(workload.hardware)
    )


class _Problem:
    def __init__(self, workload: Workload, conditions: Conditions) -> None:
        self.workload, self.conditions, self.op = workload, conditions, workload.op
        self._gpu = gpu.device() if workload.hardware.gpu else None
        self.side = registry.dense_side(self.op, self._gpu)
        self.check_constants, self.cases = self.side.cases(
            workload.size, torch.Generator().manual_seed(conditions.seed)
        )
        size = max(constant_bytes(self.op), 1)
        self._copies = self._copies_of(size)
        layouts = functools.lru_cache(maxsize=max(_PACKED_BYTES // ((self._copies + 1) * size), 2))
        self._checked_on, self._timed_on = layouts(self._pack_for_check), layouts(self._pack_for_timing)

    def _copies_of(self, size: int) -> int:
        return timing.cold_copies(size, self.workload.hardware) if self.conditions.cold and not self._gpu else 1

    @functools.cached_property
    def _timing_inputs(self) -> tuple[Constants, Tensors]:
        constants, variables = inputs.make(self.workload, self.conditions)
        return constants, memory.all_moved(variables, self._gpu)

    def check(self, artifact: Artifact) -> float:
        layer = _kernel(self.workload, artifact)._layer(self._checked_on(json.dumps(artifact["layout"])))
        return check.check(layer, self.cases, getattr(torch, self.op.output.dtype), self._gpu)

    def call(self, artifact: Artifact | None) -> timing.Call:
        constants, variables = self._timing_inputs
        if artifact is None:
            baseline, first = self.side.baseline(), memory.all_moved(self.side.for_baseline(constants), self._gpu)
            count = self._copies_of(sum(tensor.nbytes for tensor in first.values()))
            copies = itertools.cycle(
                [first, *({name: t.clone() for name, t in first.items()} for _ in range(1, count))]
            )
            return lambda: baseline(**variables, **next(copies))
        packed, turns = self._timed_on(json.dumps(artifact["layout"]))
        layers, arguments = list(map(_kernel(self.workload, artifact)._layer, packed)), tuple(variables.values())
        return lambda: layers[next(turns)](*arguments)

    def _pack_for_check(self, layout: str) -> tuple[Any, ...]:
        return kernel.pack(self.op, self.check_constants, json.loads(layout), self._gpu)

    def _pack_for_timing(self, layout: str) -> tuple[list[tuple[Any, ...]], Iterator[int]]:
        """Candidates of one layout share the turns, so none inherits a weight that another just read."""
        first = kernel.pack(self.op, self._timing_inputs[0], json.loads(layout), self._gpu)
        packed = [first, *(tuple(map(memory.duplicate, first)) for _ in range(1, self._copies))]
        return packed, itertools.cycle(range(self._copies))
