"""The search over one workload: propose, build, check, time, record; then time the finalists again."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.measure import binaries, timing
from tilewright.measure.bench import Bench, Rejected
from tilewright.ops import registry
from tilewright.records import Record
from tilewright.records.ranking import winners
from tilewright.records.record import Run, now
from tilewright.records.store import Store
from tilewright.search.cost_model import Observation
from tilewright.search.strategy import Proposal, propose
from tilewright.search_space.space import Knobs, identity

_BATCH = 8
_TRIAL_SECONDS, _TRIAL_ROUNDS = 0.12, 20
_FINALISTS = 6
_FINAL_SECONDS, _FINAL_ROUNDS = 2.5, 100


def trials_of(history: Sequence[Record]) -> list[Record]:
    """The trials that count towards the budget, one for each candidate. A failed build says more about
    the toolchain of its day than about the candidate, and so do time-outs where nothing else came of
    the run. Those are tried again."""
    again = ("build_error",) if any(record.status == "ok" for record in history) else ("build_error", "timeout")
    return list({r.candidate: r for r in history if r.stage == "trial" and r.status not in again}.values())


@dataclass
class Search:
    bench: Bench
    database: Store
    run: str
    name: str | None
    seed: int
    report: Callable[[Record], None]

    def __post_init__(self) -> None:
        self.space = self.bench.space
        self.key = registry.key_of(self.space.workload)
        self.trials = [record for record in trials_of(self._comparable()) if record.knobs in self.space]
        self.written: list[Record] = []
        # The first good candidate is timed beside every later one, and beside torch once. That carries
        # torch's time to each trial's moment, however the machine's speed drifts.
        self._anchor: Knobs | None = None
        self._torch_over_anchor = 0.0

    def explore(self, trials: int, stop_at: float) -> None:
        """Measure until there are `trials` in all, or the space is spent, or time has passed `stop_at`
        and there is a kernel to show for it."""

        def late() -> bool:
            return time.monotonic() >= stop_at and any(record.status == "ok" for record in self.trials)

        pace = 0.5  # seconds per trial
        while len(self.trials) < trials and not late():
            start = time.monotonic()
            self._resume_anchor()
            count = int(min(_BATCH, trials - len(self.trials), max((stop_at - start) / pace, 1)))
            observations = [Observation(r.knobs, 1 / r.gain if r.gain else None) for r in self.trials]
            batch = propose(self.space, observations, count, self.seed)
            if not batch:
                return
            self.bench.build([proposal.knobs for proposal in batch])
            for proposal in batch:
                if late():
                    return
                record = self._trial(proposal)
                self._commit([record])
                self.trials.append(record)
            pace = (time.monotonic() - start) / len(batch)

    def settled(self) -> bool:
        """Whether the best is known: a final round under these conditions came after the last good trial."""
        history = self.database.history(self.key)
        last = [(r.stage, r.cold) for r in history if r.status == "ok" and r.knobs_version == self.space.version][-1:]
        return last == [("final", self.bench.conditions.cold)]

    def conclude(self, stop_at: float) -> None:
        """Time the fastest trials, the reigning best and torch side by side, and keep the winner."""
        errors: dict[Any, float] = {}
        finalists = self._finalists()
        self.bench.build(finalists)
        for knobs in list(finalists):
            try:
                errors[identity(knobs)] = self.bench.check(knobs)
            except Rejected as rejected:
                self._commit([self._failed("final", knobs, rejected)])
                finalists.remove(knobs)
        while finalists:
            seconds = min(_FINAL_SECONDS, 0.5 * (stop_at - time.monotonic()))
            try:
                baseline, *samples = self.bench.time([None, *finalists], seconds, _FINAL_ROUNDS)
            except Rejected:
                finalists = self._without_culprits(finalists)
                continue
            # Each round's ratios are sound even when the rounds differ, so times are scaled by them.
            typical = [statistics.median(column) for column in zip(*samples, strict=True)]
            baseline_seconds, *times = (
                timing.ratio(taken, typical) * statistics.median(typical) for taken in (baseline, *samples)
            )
            records = [
                self._timed("final", knobs, seconds, taken, baseline_seconds, errors[identity(knobs)])
                for knobs, seconds, taken in zip(finalists, times, samples, strict=True)
            ]
            self.bench.keep(winners(records)[0].knobs)
            self._commit(records)
            return

    def _comparable(self) -> list[Record]:
        """The records of today's knobs whose weights were as cold or as warm as now."""
        wanted = self.space.version, self.bench.conditions.cold
        return [record for record in self.database.history(self.key) if (record.knobs_version, record.cold) == wanted]

    def _resume_anchor(self) -> None:
        """Take over an earlier run's anchor, so that old and new trials are on one scale."""
        if self._anchor is None and (first := next((record for record in self.trials if record.gain), None)):
            with contextlib.suppress(Rejected):
                self.bench.check(first.knobs)
                self._anchor, self._torch_over_anchor = first.knobs, first.gain or 0

    def _finalists(self) -> list[Knobs]:
        history = self.database.history(self.key)
        unsafe = {record.candidate for record in history if record.status in ("wrong", "crash")}
        good = [record for record in self.trials if record.gain and record.candidate not in unsafe]
        fastest = [record.knobs for record in sorted(good, key=lambda r: r.gain or 0, reverse=True)[:_FINALISTS]]
        standings = [record for record in self.database.standings(self.key) if record.stage == "final"]
        reigning = [knobs for record in standings if (knobs := self.space.adopt(record.knobs, record.knobs_version))]
        return list({identity(knobs): knobs for knobs in (*reigning, *fastest)}.values())

    def _without_culprits(self, finalists: Sequence[Knobs]) -> list[Knobs]:
        """After a joint timing failed: the finalists that survive alone. Never all of them."""
        survivors = []
        for knobs in finalists:
            try:
                self.bench.time([knobs], _TRIAL_SECONDS, _TRIAL_ROUNDS)
                survivors.append(knobs)
            except Rejected as rejected:
                self._commit([self._failed("final", knobs, rejected)])
        return survivors[: len(finalists) - 1]

    def _trial(self, proposal: Proposal) -> Record:
        knobs = proposal.knobs
        try:
            error = self.bench.check(knobs)
            samples, beside = self.bench.time([knobs, self._anchor], _TRIAL_SECONDS, _TRIAL_ROUNDS)
        except Rejected as rejected:
            return self._failed("trial", knobs, rejected)
        seconds, gain = statistics.median(samples), timing.ratio(beside, samples)
        if self._anchor is None:
            self._anchor, self._torch_over_anchor = knobs, gain
        else:
            gain *= self._torch_over_anchor
        record = self._timed("trial", knobs, seconds, samples, seconds * gain, error)
        return dataclasses.replace(record, predicted=proposal.cost and _rounded(proposal.cost * seconds * gain))

    def _timed(
        self,
        stage: str,
        knobs: Knobs,
        seconds: float,
        samples: Sequence[float],
        baseline: float,
        error: float,
    ) -> Record:
        return self._record(
            stage=stage,
            status="ok",
            knobs=knobs,
            seconds=_rounded(seconds),
            samples=tuple(map(_rounded, samples)),
            baseline_seconds=_rounded(baseline),
            error=_rounded(error),
        )

    def _failed(self, stage: str, knobs: Knobs, rejected: Rejected) -> Record:
        return self._record(stage=stage, status=rejected.status, knobs=knobs, log=rejected.log)

    def _record(self, **fields: Any) -> Record:
        return Record(**vars(self._run), created=now(), **fields)

    @functools.cached_property
    def _run(self) -> Run:
        workload, (peak, bandwidth) = self.space.workload, self.bench.limits()
        return Run(
            run=self.run,
            name=self.name,
            operator=workload.op.to_dict(),
            size=workload.size,
            hardware=workload.hardware.to_dict(),
            threads=workload.threads,
            knobs_version=self.space.version,
            versions=binaries.versions(),
            cold=self.bench.conditions.cold,
            inputs=self.bench.conditions.inputs,
            flops=workload.op.flops(workload.size),
            bytes=workload.op.bytes(workload.size),
            peak_flops=_rounded(peak),
            bandwidth=_rounded(bandwidth),
        )

    def _commit(self, records: Sequence[Record]) -> None:
        self.database.add(records)
        self.written += records
        for record in records:
            self.report(record)


def _rounded(value: float) -> float:
    """Five digits are more than any timing here has."""
    return float(f"{value:.5g}")
