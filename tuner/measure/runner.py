"""The runner process: it checks and times built libraries through the call path that users get."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from tilewright.measure import check, disturbance, limits, timing
from tilewright.measure.conditions import Conditions, busy_policy
from tilewright.ops import registry
from tilewright.runtime import gpu, loader, sharing, targets
from tilewright.runtime.code import Code, KernelFailed, Variant
from tilewright.runtime.kernel import Kernel, kernel_for
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.layouts import serial
from tilewright.search_space.space import Workload

Artifact = Mapping[str, Any]  # library, launcher and layouts


class Problem(Protocol):
    """A workload's test cases and the inputs to time it on. Each family names its class."""

    workload: Workload

    def check(self, kernel: Any) -> float:
        """The largest absolute error."""

    def call(self, kernel: Any) -> timing.Call: ...

    def baseline(self) -> timing.Call: ...


class Runner:
    def __init__(self) -> None:
        sharing.keep_thread_counts()
        self._default_threads = torch.get_num_threads()
        self._problem: Problem | None = None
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
        self._problem = registry.part(registry.FAMILIES[own.op.family].problem)(own, given)

    def release(self) -> None:
        self._problem = self._clock = None
        gc.collect()

    def check(self, artifact: Artifact) -> dict[str, Any]:
        assert self._problem
        self._gpu_libraries += bool(self._clock)
        try:
            with self._leaving_on_a_fault():
                return {
                    "error": self._problem.check(_kernel(self._problem.workload, artifact)),
                    "libraries": self._gpu_libraries,
                }
        except check.WrongResult as wrong:
            return {"wrong": str(wrong)}

    def time(self, artifacts: Sequence[Artifact | None], goal: Mapping[str, Any], patience: float) -> dict[str, Any]:
        """A `Timing` of the artifacts side by side. None stands for torch."""
        problem = self._problem
        assert problem
        with self._leaving_on_a_fault():
            calls = [problem.call(_kernel(problem.workload, a)) if a else problem.baseline() for a in artifacts]
            return dataclasses.asdict(self._time(calls, timing.Goal(**goal), patience))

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
            if self._clock and (isinstance(error, KernelFailed) or _has_faulted()):
                print(error, file=sys.stderr, flush=True)
                os._exit(1)
            raise


def _has_faulted() -> bool:
    try:
        gpu.finish()
    except RuntimeError:
        return True
    return False


def _kernel(workload: Workload, artifact: Artifact) -> Kernel:
    launcher, layouts = (
        loader.open_launcher(Path(artifact["launcher"])),
        serial.from_data(artifact["layouts"]),
    )
    variant = Variant(workload.size, artifact["knobs"], launcher.open_kernel(Path(artifact["library"])), layouts)
    return kernel_for(Code(workload.op, launcher, [variant]), workload.threads, None, targets.of(workload.hardware))
