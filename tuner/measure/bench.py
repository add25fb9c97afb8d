"""Measures the candidates of one workload, by sending requests to the builder and runner processes."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright import digests
from tilewright.errors import InputError, TuningError
from tilewright.measure import binaries
from tilewright.measure.conditions import PATIENCE, Conditions
from tilewright.measure.messages import Artifact, CheckReply
from tilewright.measure.pool import ProcessPool
from tilewright.measure.process import Failure, OutOfTime, Process
from tilewright.measure.timing import Goal, Timing
from tilewright.ops import registry
from tilewright.runtime import cache, toolchain
from tilewright.search_space.layouts import serial
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.programs import Traced
from tilewright.search_space.space import Knobs, KnobsId, Space, Workload, identity

BUILD_SECONDS = 120
_PREPARE_SECONDS = 3600
# A timing may wait for a quiet machine for at most this share of the time that is left.
_WAITING_SHARE = 0.1
# A check holds each operand several times over: as given, packed, between guard bytes, and in float64.
_COPIES = 12
_LOG_CHARACTERS = 8000
# Each GPU library has a CUDA runtime of its own, and a process has room for only so many thread-local keys.
_MOST_LIBRARIES = 200
# A user's schedule runs in this process, and TVM's schedules are not safe to use from several threads.
_TVM = threading.Lock()


@dataclass(frozen=True)
class Built:
    """A candidate's shared library, and what the compiler reported about it."""

    library: Path
    report: str


class Rejected(Exception):
    """Raised when a candidate fails to build, is wrong, crashes or hangs. `status` and `log` go into its record."""

    def __init__(self, status: str, log: str) -> None:
        super().__init__(log)
        self.status, self.log = status, log

    def __reduce__(self) -> tuple[type[Rejected], tuple[str, str]]:
        return Rejected, (self.status, self.log)


def confirm(workload: Workload) -> None:
    """Check a traced operator's reference against the user's original function.

    Only the process that described the operator has that function, so elsewhere this does nothing.
    """
    if isinstance(workload.op, Traced) and workload.op.origin:
        registry.tensor_side(workload.op).confirm(workload.size)


def scheduled_source(op: Operator, knobs: Knobs) -> str | Rejected | None:
    """Apply a user's own schedule, and return the result as TVM's JSON, or a `Rejected` if the schedule raises.

    Return None if the operator has no such schedule in this process.
    """
    if not (isinstance(op, Traced) and op.origin and op.origin.scheduled):
        return None
    try:
        with _TVM:
            return op.origin.scheduled(knobs)
    except Exception:  # the user's schedule may reject some knobs in any way
        return Rejected("build_error", traceback.format_exc()[-_LOG_CHARACTERS:])


def refuse_oversized(op: Operator) -> None:
    """Raise if this machine has too little memory to check a kernel of the operator."""
    needed, memory = op.bytes(op.sizes[-1]), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed * _COPIES > memory:
        raise InputError(
            f"{op} has {needed / 2**30:.3g} GiB of operands, and checking a kernel takes up to {_COPIES} times "
            f"that; this machine has {memory / 2**30:.3g} GiB"
        )


@contextmanager
def open_bench(
    pool: ProcessPool,
    space: Space,
    conditions: Conditions,
    deadline: float = float("inf"),
    timeout: float | None = None,
) -> Iterator[Bench]:
    """Provide a bench whose libraries are built in a temporary folder."""
    refuse_oversized(space.workload.op)
    with cache.scratch() as folder:
        bench = Bench(pool, space, conditions, folder, deadline, timeout)
        yield bench
        bench.release()


class Bench:
    """Builds, checks and times the candidates of one workload.

    The methods raise `Rejected` for a candidate's own failure, and `OutOfTime` at the deadline.
    """

    def __init__(
        self,
        pool: ProcessPool,
        space: Space,
        conditions: Conditions,
        folder: Path,
        deadline: float,
        timeout: float | None,
    ) -> None:
        self.pool, self.space, self.conditions, self.deadline = pool, space, conditions, deadline
        workload = space.workload
        # Even scalar code on one core does a billion operations a second.
        # A check also runs at some other sizes.
        work = workload.op.flops(workload.size) * (1 + 16 / max(workload.size, 1)) + workload.op.bytes(workload.size)
        self._timeout = timeout or 10 + 20 * work / 1e9
        self._workload = registry.workload_to(workload)
        confirm(workload)
        # A remote worker lacks the user's schedule, so it is sent the results of `scheduled_source` here.
        self.sources: Mapping[KnobsId, str | Rejected] | None = None
        self._launcher = toolchain.launcher()
        self._paths = (folder / f"{number}.so" for number in itertools.count())
        self._built: dict[KnobsId, Built | Rejected] = {}
        self._prepared: int | None = None  # The generation of the runner that has this workload's inputs.

    def build(self, batch: Sequence[Knobs]) -> None:
        """Build candidates on all builders at once, and return only when none is still at work."""
        unbuilt = {identity(knobs): knobs for knobs in batch if identity(knobs) not in self._built}
        paths = {knobs_id: next(self._paths) for knobs_id in unbuilt}

        def build(builder: Process, knobs_id: KnobsId) -> None:
            self._built[knobs_id] = self._build(builder, unbuilt[knobs_id], paths[knobs_id])

        self.pool.on_builders(build, list(unbuilt))

    def _build(self, builder: Process, knobs: Knobs, library: Path) -> Built | Rejected:
        arguments = {"workload": self._workload, "knobs": knobs, "library": str(library)}
        scheduled = self.sources[identity(knobs)] if self.sources else scheduled_source(self.space.workload.op, knobs)
        if isinstance(scheduled, Rejected):
            return scheduled
        try:
            report = builder.call(
                "build", timeout=BUILD_SECONDS, deadline=self.deadline, scheduled=scheduled, **arguments
            )
        except Failure as failure:
            return Rejected("build_error", failure.log)
        return Built(library, report)

    def adopt(self, built: Mapping[KnobsId, Built | Rejected]) -> None:
        """Take candidates that were built elsewhere, by their `identity`."""
        self._built |= built

    def report(self, knobs: Knobs) -> str:
        """Return what the compiler reported about a candidate, or "" if it has not been built."""
        built = self._built.get(identity(knobs))
        return built.report if isinstance(built, Built) else ""

    def check(self, knobs: Knobs) -> float:
        """Check a candidate against the reference, and return its largest absolute error."""
        reply: CheckReply = self._ask("check", self._timeout, artifact=self._artifact(knobs))
        if "wrong" in reply or reply["libraries"] >= _MOST_LIBRARIES:
            self.pool.runner.stop()  # A wrong kernel may have written anywhere in the runner's memory.
        if "wrong" in reply:
            raise Rejected("wrong", reply["wrong"])
        return float(reply["error"])

    def digest(self, knobs: Knobs) -> str | None:
        """Return a hash that is equal for candidates with the same code and layouts, or None if the build failed."""
        try:
            artifact = self._artifact(knobs)
        except Rejected:
            return None
        return digests.of_bytes(Path(artifact["library"]).read_bytes(), json.dumps(artifact["layouts"]))

    def time(self, contestants: Sequence[Knobs | None], goal: Goal) -> Timing:
        """Time checked candidates side by side, with interleaved samples. A contestant of None stands for torch."""
        artifacts = [None if knobs is None else self._artifact(knobs) for knobs in contestants]
        patience = self._patience()
        timeout = goal.seconds + patience + self._timeout * len(contestants)
        return Timing(
            **self._ask("time", timeout, artifacts=artifacts, goal=dataclasses.asdict(goal), patience=patience)
        )

    def limits(self) -> Sequence[float] | None:
        """Return the CPU's peak operations/s in the operator's arithmetic and its bytes/s, at this thread count.

        Return None for a GPU, and on a busy machine.
        """
        if self.space.workload.hardware.gpu:
            return None
        machine = {name: self._workload[name] for name in ("hardware", "threads")}
        measured: Sequence[float] | None = self._support(
            "limits", arithmetic=self.space.workload.op.arithmetic, patience=self._patience(), **machine
        )
        return measured

    def _patience(self) -> float:
        """Return the seconds that a timing may wait for a quiet machine, which must not use up the time limit."""
        return min(PATIENCE, _WAITING_SHARE * (self.deadline - time.monotonic()))

    def keep(self, knobs: Knobs) -> Path:
        """Put a checked candidate's library into the cache, and return its path there."""
        return cache.store(binaries.key(self.space, knobs), Path(self._artifact(knobs)["library"]))

    def release(self) -> None:
        """Let the runner free this workload's tensors."""
        if self._prepared == self.pool.runner.generation:
            with suppress(Failure, OutOfTime):
                self.pool.runner.call("release", timeout=10)

    def _artifact(self, knobs: Knobs) -> Artifact:
        """Return what the runner needs to load a candidate, building it first if necessary."""
        if identity(knobs) not in self._built:
            self.build([knobs])
        built = self._built[identity(knobs)]
        if isinstance(built, Rejected):
            raise built
        return {
            "library": str(built.library),
            "launcher": str(self._launcher),
            "knobs": dict(knobs),
            "layouts": serial.to_data(self.space.layouts(knobs)),
        }

    def _support(self, method: str, **arguments: object) -> Any:
        """Send the runner a request whose failure is no candidate's fault, and return its reply."""
        try:
            return self.pool.runner.call(method, timeout=_PREPARE_SECONDS, deadline=self.deadline, **arguments)
        except Failure as failure:
            raise TuningError(f"cannot set up the measurement of {self.space.workload.op}: {failure.log}") from None

    def _ask(self, method: str, timeout: float, **arguments: object) -> Any:
        """Send the runner a request about candidates, and return its reply.

        Only a crash or a hang counts against a candidate. If the runner raised an exception, or was killed as when
        memory runs out, it is restarted and asked once more.
        """
        runner, log = self.pool.runner, ""
        for _ in range(2):
            runner.start()
            if self._prepared != runner.generation:
                self._support("prepare", workload=self._workload, conditions=dataclasses.asdict(self.conditions))
                self._prepared = runner.generation
            try:
                return runner.call(method, timeout=timeout, deadline=self.deadline, **arguments)
            except Failure as failure:
                if failure.kind in ("crash", "timeout"):
                    raise Rejected(failure.kind, failure.log) from None
                runner.stop()
                log = failure.log
        raise TuningError(f"cannot measure {self.space.workload.op}: {log}")
