"""One machine's part of a search: it builds, checks and times a batch of candidates, and returns their records.

It keeps nothing that the search needs, so another machine of its kind can take any batch over.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.measure import timing
from tilewright.measure.bench import Bench, Built, Rejected, open_bench
from tilewright.measure.conditions import Conditions
from tilewright.measure.pool import ProcessPool
from tilewright.measure.recording import Recorder
from tilewright.records import Record
from tilewright.records.record import now
from tilewright.records.store.ranking import winners
from tilewright.search_space.space import Knobs, Space, identity

_TRIAL = timing.Goal(0.12, most=20)
_FINAL_SECONDS, _FINAL_ROUNDS, _FINALISTS = 2.5, 100, 6
# The timing of a candidate that takes this many times as long as the best so far is cut short.
_HOPELESS = 1.25


@dataclass(frozen=True, eq=False)
class Job:
    """What all batches of one search share."""

    space: Space
    conditions: Conditions
    run: str
    name: str | None
    timeout: float | None


@dataclass(frozen=True)
class Anchor:
    """The first good, undisturbed candidate is timed beside torch once, and beside every later one. That carries
    torch's time to each trial's moment, however the machine's speed drifts."""

    knobs: Knobs
    gain: float


@dataclass(frozen=True)
class Batch:
    """Attributes:
    stage: "trial" times each candidate beside the anchor, and "final" all of them side by side.
    seconds: After these, no trial is begun if there is a kernel to show. A final round takes half of them at most.
    best: The highest undisturbed gain so far.
    working: Whether there is a kernel to show.
    binaries: The digests of the binaries that were timed already.
    sources: What a user's own schedule made of each candidate, for a machine that does not have it.
    built: Candidates that are built already.
    """

    stage: str
    candidates: Sequence[Knobs]
    seconds: float
    anchor: Anchor | None = None
    best: float = 0
    binaries: frozenset[str] = frozenset()
    sources: Mapping[Any, str | Rejected] | None = None
    built: Mapping[Any, Built | Rejected] | None = None
    working: bool = False


@dataclass(frozen=True)
class Outcome:
    """It has no record if its `binary` was timed already."""

    knobs: Knobs
    record: Record | None
    binary: str | None = None

    def resolved(self, binaries: dict[str, Record], **changes: Any) -> Record:
        """Its record or a copy of its twin's, as of now and by this machine's clock. `binaries` has the first record of
        each binary, and gains this one."""
        if self.record is None:
            twin = binaries[self.binary or ""]
            note = f"not timed again: record {twin.id} has the same binary"
            log = f"{twin.log}\n{note}".strip() if twin.gain else twin.log
            return dataclasses.replace(twin, knobs=self.knobs, created=now(), log=log)
        record = dataclasses.replace(self.record, created=now(), **changes)
        if self.binary:
            binaries.setdefault(self.binary, record)
        return record


def finalists_of(trials: Sequence[Record]) -> list[Knobs]:
    """The fastest, and then the disturbed ones in the order in which the cost model picked them. Those that share
    their samples have one binary."""
    good: dict[tuple[float, ...], Record] = {}
    for record in (record for record in trials if record.gain):
        good.setdefault(record.samples, record)
    return [record.knobs for record in sorted(good.values(), key=lambda r: -(r.trusted_gain or 0))[:_FINALISTS]]


class Worker:
    def __init__(self, processes: ProcessPool) -> None:
        self._processes = processes
        self._job: Job | None = None
        self._open = contextlib.ExitStack()

    def close(self) -> None:
        self._job = None
        self._open.close()

    def perform(self, job: Job, batch: Batch, deadline: float) -> Iterator[list[Outcome]]:
        """Each list is to be committed whole. Raises `OutOfTime` at the deadline."""
        stop_at = time.monotonic() + batch.seconds
        if job is not self._job:
            self.close()
            bench = open_bench(self._processes, job.space, job.conditions, deadline, job.timeout)
            self._bench: Bench = self._open.enter_context(bench)
            self._recorder, self._job = Recorder(self._bench, job.run, job.name), job
            self._anchors: set[Any] = set()
        self._bench.deadline, self._bench.sources = deadline, batch.sources
        self._bench.adopt(batch.built or {})
        return self._trials(batch, stop_at) if batch.stage == "trial" else self._final(batch.candidates, stop_at)

    def _trials(self, batch: Batch, stop_at: float) -> Iterator[list[Outcome]]:
        self._bench.build([*batch.candidates, *([batch.anchor.knobs] if batch.anchor else [])])
        anchor, best, binaries = self._usable(batch.anchor), batch.best, set(batch.binaries)
        working = batch.working
        for knobs in batch.candidates:
            if working and time.monotonic() >= stop_at:
                return
            if (binary := self._bench.digest(knobs)) in binaries:
                yield [Outcome(knobs, None, binary)]
                continue
            record = self._trial(knobs, anchor, best)
            binaries.update([binary] if binary else [])
            working = working or record.status == "ok"
            if gain := record.trusted_gain:
                anchor, best = anchor or Anchor(knobs, gain), max(best, gain)
                self._anchors.add(identity(anchor.knobs))
            yield [Outcome(knobs, record, binary)]

    def _usable(self, anchor: Anchor | None) -> Anchor | None:
        """Another run or machine may have chosen it, and nothing is timed here unchecked."""
        if anchor and identity(anchor.knobs) not in self._anchors:
            try:
                self._bench.check(anchor.knobs)
            except Rejected:
                return None
            self._anchors.add(identity(anchor.knobs))
        return anchor

    def _trial(self, knobs: Knobs, anchor: Anchor | None, best: float) -> Record:
        hopeless = _HOPELESS * anchor.gain / best if anchor and best else math.inf
        try:
            error = self._bench.check(knobs)
            beside = anchor.knobs if anchor else None
            timed = self._bench.time([knobs, beside], dataclasses.replace(_TRIAL, hopeless=hopeless))
        except Rejected as rejected:
            return self._recorder.failed("trial", knobs, rejected)
        samples, others = timed.samples
        seconds, gain = statistics.median(samples), timing.ratio(others, samples) * (anchor.gain if anchor else 1)
        return self._recorder.timed("trial", knobs, seconds, samples, seconds * gain, error, timed.disturbance)

    def _final(self, candidates: Sequence[Knobs], stop_at: float) -> Iterator[list[Outcome]]:
        """Time them and torch side by side, and keep the winner's binary."""
        bench, errors, finalists = self._bench, {}, list(candidates)
        bench.build(finalists)
        for knobs in candidates:
            try:
                errors[identity(knobs)] = bench.check(knobs)
            except Rejected as rejected:
                yield [Outcome(knobs, self._recorder.failed("final", knobs, rejected))]
                finalists.remove(knobs)
        while finalists:
            seconds = min(_FINAL_SECONDS, 0.5 * (stop_at - time.monotonic()))
            try:
                timed = bench.time([None, *finalists], timing.Goal(seconds, _FINAL_ROUNDS))
            except Rejected:
                culprits = list(self._culprits(finalists))
                yield culprits
                survivors = [knobs for knobs in finalists if all(knobs != each.knobs for each in culprits)]
                finalists = survivors[: len(finalists) - 1]  # never all of them again
                continue
            baseline, *samples = timed.samples
            # Each round's ratios are sound even when the rounds differ, so times are scaled by them.
            typical = [statistics.median(column) for column in zip(*samples, strict=True)]
            baseline_seconds, *times = (
                timing.ratio(taken, typical) * statistics.median(typical) for taken in (baseline, *samples)
            )
            records = [
                self._recorder.timed(
                    "final", knobs, seconds, taken, baseline_seconds, errors[identity(knobs)], timed.disturbance
                )
                for knobs, seconds, taken in zip(finalists, times, samples, strict=True)
            ]
            for record in records:  # a tie is settled by ids, which are not final yet
                if record.seconds == winners(records)[0].seconds:
                    bench.keep(record.knobs)
            yield [Outcome(record.knobs, record) for record in records]
            return

    def _culprits(self, finalists: Sequence[Knobs]) -> Iterator[Outcome]:
        """After a joint timing failed: those that fail alone too."""
        for knobs in finalists:
            try:
                self._bench.time([knobs], _TRIAL)
            except Rejected as rejected:
                yield Outcome(knobs, self._recorder.failed("final", knobs, rejected))
