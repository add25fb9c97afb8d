"""The worker, which builds, checks and times a batch of candidates on one machine, and returns their records.

It keeps nothing that the search needs, so another machine of the same kind can take over any batch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.measure import timing
from tilewright.measure.bench import Bench, Built, Rejected, open_bench
from tilewright.measure.conditions import Conditions
from tilewright.measure.pool import ProcessPool
from tilewright.measure.recording import Recorder
from tilewright.records import Record
from tilewright.records.record import now
from tilewright.records.store.ranking import winners
from tilewright.search_space.space import Knobs, KnobsId, Space, identity

_TRIAL = timing.Goal(0.12, most=20)
_FINAL_SECONDS, _FINAL_ROUNDS, _FINALISTS = 2.5, 100, 6
# The timing of a candidate that takes this many times as long as the best so far is cut short.
_HOPELESS = 1.25


@dataclass(frozen=True, eq=False)
class Job:
    """The workload and the settings that all batches of one search share."""

    space: Space
    conditions: Conditions
    run: str
    name: str | None
    timeout: float | None


@dataclass(frozen=True)
class Anchor:
    """The candidate that all trials are timed beside, and its gain over torch.

    The first good, undisturbed candidate becomes the anchor, and is timed beside torch once. A later trial's gain is
    its ratio to the anchor times the anchor's gain, which holds however the machine's speed drifts.
    """

    knobs: Knobs
    gain: float


@dataclass(frozen=True)
class Batch:
    """The candidates that a worker is asked to measure in one go.

    Attributes:
        stage: A "trial" batch times each candidate beside the anchor. A "final" batch times them all side by side.
        seconds: No trial begins after this long, once some kernel works. A final round takes at most half of it.
        best_gain: The highest undisturbed gain so far.
        binaries: The digests of the binaries that were already timed.
        sources: What a user's own schedule made of each candidate, for a machine that does not have the schedule.
        built: The candidates that are already built.
        has_kernel: True if the search already has a working kernel.
    """

    stage: str
    candidates: Sequence[Knobs]
    seconds: float
    anchor: Anchor | None = None
    best_gain: float = 0
    binaries: frozenset[str] = frozenset()
    sources: Mapping[KnobsId, str | Rejected] | None = None
    built: Mapping[KnobsId, Built | Rejected] | None = None
    has_kernel: bool = False


@dataclass(frozen=True)
class Outcome:
    """The result for one candidate.

    `binary` is its library's digest, and `record` is None if that was already timed.
    """

    knobs: Knobs
    record: Record | None
    binary: str | None = None

    def resolved(
        self, binaries: dict[str, Record], *, predicted: float | None = None, versions: Mapping[str, str] | None = None
    ) -> Record:
        """Return the record to store, dated by this machine's clock, with the `predicted` time and the `versions`.

        `binaries` maps each digest to the first record of that binary, and is updated here. An outcome with no record
        gets a copy of the record there.
        """
        if self.record is None:
            twin = binaries[self.binary or ""]
            note = f"not timed again: record {twin.id} has the same binary"
            log = f"{twin.log}\n{note}".strip() if twin.gain else twin.log
            return dataclasses.replace(twin, knobs=self.knobs, created=now(), log=log)
        record = dataclasses.replace(self.record, created=now(), predicted=predicted)
        if versions is not None:
            record = dataclasses.replace(record, versions=versions)
        if self.binary:
            binaries.setdefault(self.binary, record)
        return record


def finalists_of(trials: Sequence[Record]) -> list[Knobs]:
    """Return the knobs of the fastest trials, followed by disturbed trials in the order in which they were picked.

    Trials with the same samples have the same binary, so only the first of them counts.
    """
    by_samples: dict[tuple[float, ...], Record] = {}
    for record in trials:
        if record.gain:
            by_samples.setdefault(record.samples, record)
    ranked = sorted(by_samples.values(), key=lambda record: -(record.trusted_gain or 0))
    return [record.knobs for record in ranked[:_FINALISTS]]


class Worker:
    """Measures batches on this machine. It keeps the bench of the latest job open for that job's next batch."""

    def __init__(self, processes: ProcessPool) -> None:
        self._processes = processes
        self._job: Job | None = None
        self._open = contextlib.ExitStack()

    def close(self) -> None:
        self._job = None
        self._open.close()

    def perform(self, job: Job, batch: Batch, deadline: float) -> Iterator[list[Outcome]]:
        """Measure a batch, and yield lists of outcomes that must each be stored whole.

        Raise `OutOfTime` at the deadline.
        """
        stop_at = time.monotonic() + batch.seconds
        if job is not self._job:
            self.close()
            bench = open_bench(self._processes, job.space, job.conditions, deadline, job.timeout)
            self._bench: Bench = self._open.enter_context(bench)
            self._recorder, self._job = Recorder(self._bench, job.run, job.name), job
            self._anchors: set[KnobsId] = set()
        self._bench.deadline, self._bench.sources = deadline, batch.sources
        self._bench.adopt(batch.built or {})
        return self._trials(batch, stop_at) if batch.stage == "trial" else self._final(batch.candidates, stop_at)

    def _trials(self, batch: Batch, stop_at: float) -> Iterator[list[Outcome]]:
        """Build a batch's candidates, and yield the outcome of each as it is checked and timed.

        A candidate whose binary has been seen before is not timed. The batch ends early at `stop_at`, but only once
        some kernel works.
        """
        self._bench.build([*batch.candidates, *([batch.anchor.knobs] if batch.anchor else [])])
        anchor, best_gain, binaries = self._usable(batch.anchor), batch.best_gain, set(batch.binaries)
        has_kernel = batch.has_kernel
        for knobs in batch.candidates:
            if has_kernel and time.monotonic() >= stop_at:
                return
            if (binary := self._bench.digest(knobs)) in binaries:
                yield [Outcome(knobs, None, binary)]
                continue
            record = self._trial(knobs, anchor, best_gain)
            if binary:
                binaries.add(binary)
            has_kernel = has_kernel or record.status == "ok"
            if gain := record.trusted_gain:
                anchor, best_gain = anchor or Anchor(knobs, gain), max(best_gain, gain)
                self._anchors.add(identity(anchor.knobs))
            yield [Outcome(knobs, record, binary)]

    def _usable(self, anchor: Anchor | None) -> Anchor | None:
        """Return the anchor if it passes the check here, and otherwise None.

        Another run or machine may have chosen it.
        """
        if anchor and identity(anchor.knobs) not in self._anchors:
            try:
                self._bench.check(anchor.knobs)
            except Rejected:
                return None
            self._anchors.add(identity(anchor.knobs))
        return anchor

    def _trial(self, knobs: Knobs, anchor: Anchor | None, best_gain: float) -> Record:
        """Check a candidate, and time it beside the anchor, or beside torch if there is no anchor yet."""
        hopeless = _HOPELESS * anchor.gain / best_gain if anchor and best_gain else math.inf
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
        """Time the finalists and torch side by side, and put the winner's binary into the cache."""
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
                survivors = [knobs for knobs in finalists if all(knobs != culprit.knobs for culprit in culprits)]
                finalists = survivors[: len(finalists) - 1]  # Drop at least one, so that the loop ends.
                continue
            baseline, *samples = timed.samples
            # Each round's ratios are sound even when the rounds differ, so times are scaled by them.
            typical = [statistics.median(column) for column in zip(*samples, strict=True)]
            baseline_seconds, *times = (
                timing.ratio(call_samples, typical) * statistics.median(typical)
                for call_samples in (baseline, *samples)
            )
            records = [
                self._recorder.timed(
                    "final", knobs, seconds, call_samples, baseline_seconds, errors[identity(knobs)], timed.disturbance
                )
                for knobs, seconds, call_samples in zip(finalists, times, samples, strict=True)
            ]
            for record in records:  # Ids will settle a tie but are not final yet, so keep all that tie.
                if record.seconds == winners(records)[0].seconds:
                    bench.keep(record.knobs)
            yield [Outcome(record.knobs, record) for record in records]
            return

    def _culprits(self, finalists: Sequence[Knobs]) -> Iterator[Outcome]:
        """Time the finalists one by one after their joint timing failed, and yield those that fail alone too."""
        for knobs in finalists:
            try:
                self._bench.time([knobs], _TRIAL)
            except Rejected as rejected:
                yield Outcome(knobs, self._recorder.failed("final", knobs, rejected))
