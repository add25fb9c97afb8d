"""The runner process, which checks and times built libraries through the same call path that users get."""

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
from tilewright.measure.messages import Artifact, CheckReply
from tilewright.ops import registry
from tilewright.runtime import gpu, loader, sharing, targets
from tilewright.runtime.code import Code, KernelFailed, Variant
from tilewright.runtime.kernel import Kernel, kernel_for
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.layouts import serial
from tilewright.search_space.space import Workload


class Problem(Protocol):
    """A workload's test cases, and the inputs to time it on. The registry names a class for each operator family."""

    workload: Workload

    def check(self, kernel: Any) -> float:
        """Check a kernel, and return its largest absolute error."""

    def call(self, kernel: Any) -> timing.Call:
        """Return a function that runs the kernel once on the timing inputs."""

    def baseline(self) -> timing.Call:
        """Return a function that runs torch's version of the operator once on the timing inputs."""


class Runner:
    """The requests that the runner process answers. `prepare` sets the workload that `check` and `time` are about."""

    def __init__(self) -> None:
        sharing.keep_thread_counts()
        self._default_threads = torch.get_num_threads()
        self._problem: Problem | None = None
        self._limits: dict[tuple[Hardware, str, int], tuple[float, float] | None] = {}
        self._clock: timing.Clock | None = None
        self._gpu_libraries = 0

    def default_threads(self) -> int:
        return self._default_threads

    def hardware(self, target: str) -> dict[str, object]:
        return targets.here(target).to_dict()

    def limits(
        self, hardware: Mapping[str, object], arithmetic: str, threads: int, patience: float
    ) -> tuple[float, float] | None:
        """Return the machine's peak operations/s and bytes/s. They are measured until that succeeds once."""
        torch.set_num_threads(threads)
        machine = Hardware.from_dict(hardware)
        key = machine, arithmetic, threads
        if not self._limits.get(key):
            self._limits[key] = limits.measure(machine, arithmetic, functools.partial(self._time, patience=patience))
        return self._limits[key]

    def prepare(self, workload: Mapping[str, Any], conditions: Mapping[str, Any]) -> None:
        """Make the test cases of a workload. The arguments are a `Workload` and `Conditions` as JSON data."""
        self.release()
        self._set_problem(registry.workload_from(workload), Conditions(**conditions))

    def _set_problem(self, workload: Workload, conditions: Conditions) -> None:
        torch.set_num_threads(self._default_threads if workload.hardware.gpu else workload.threads)
        self._clock = gpu.Clock(conditions.cold) if workload.hardware.gpu else None
        self._problem = registry.part(registry.FAMILIES[workload.op.family].problem)(workload, conditions)

    def release(self) -> None:
        self._problem = self._clock = None
        gc.collect()

    def check(self, artifact: Artifact) -> CheckReply:
        assert self._problem
        if self._clock:
            self._gpu_libraries += 1
        try:
            with self._exit_on_gpu_fault():
                return {
                    "error": self._problem.check(_kernel(self._problem.workload, artifact)),
                    "libraries": self._gpu_libraries,
                }
        except check.WrongResult as wrong:
            return {"wrong": str(wrong)}

    def time(self, artifacts: Sequence[Artifact | None], goal: Mapping[str, Any], patience: float) -> dict[str, object]:
        """Time the artifacts side by side, and return the fields of a `Timing`.

        An artifact of None stands for torch.
        """
        problem = self._problem
        assert problem
        with self._exit_on_gpu_fault():
            calls = [
                problem.call(_kernel(problem.workload, artifact)) if artifact else problem.baseline()
                for artifact in artifacts
            ]
            return dataclasses.asdict(self._time(calls, timing.Goal(**goal), patience))

    def _time(self, calls: Sequence[timing.Call], goal: timing.Goal, patience: float) -> timing.Timing:
        """Time calls. A GPU's timing is not watched for disturbances, since its clock does not count the CPUs' work."""
        if self._clock or busy_policy() == "ignore":
            return timing.Timing(timing.interleave(calls, goal.seconds, goal.most, goal.hopeless, self._clock))
        return self._watch.time(timing.rounds(calls), goal, patience)

    @functools.cached_property
    def _watch(self) -> disturbance.Watch:
        return disturbance.Watch()

    @contextlib.contextmanager
    def _exit_on_gpu_fault(self) -> Iterator[None]:
        """Exit the process on a GPU fault, so that it counts as a crash as it would on a CPU.

        Such a fault only raises an exception, but it leaves the process unable to use the GPU.
        """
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
    launcher = loader.open_launcher(Path(artifact["launcher"]))
    layouts = serial.from_data(artifact["layouts"])
    variant = Variant(workload.size, artifact["knobs"], launcher.open_kernel(Path(artifact["library"])), layouts)
    return kernel_for(Code(workload.op, launcher, [variant]), workload.threads, None, targets.of(workload.hardware))
