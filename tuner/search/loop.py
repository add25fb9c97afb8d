"""The search over one workload: it hands out batches of trials and then a final round, and commits what comes back."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.cost_model import boosting, prior
from tilewright.cost_model.candidates import CandidatePool, Model
from tilewright.cost_model.neighbourhood import Neighbourhood
from tilewright.errors import TuningError
from tilewright.measure.recording import rounded
from tilewright.measure.worker import Anchor, Batch, Job, Outcome, finalists_of
from tilewright.ops import history, registry
from tilewright.records import Record
from tilewright.records.store.store import Store
from tilewright.search import roller, stopping
from tilewright.search.strategy import Strategy
from tilewright.search_space.space import Knobs, Space, identity

_BATCH = 4
_SEEDS = 2
# The share of a search's time that is kept for its final round.
_FINAL_SHARE, _FINAL_SECONDS, _SHORTEST_FINAL = 0.25, 6.0, 0.2
# A batch that has cost this many machines may itself be the cause.
_MOST_LOSSES = 3


def trials_of(records: Sequence[Record]) -> list[Record]:
    """The trials that count towards the budget, one for each candidate. A failed build says more about
    the toolchain of its day than about the candidate, and so do time-outs where nothing else came of
    the run. Those are tried again, as are disturbed timings. What ptxas ruled out is not."""
    again = ("build_error",) if any(record.status == "ok" for record in records) else ("build_error", "timeout")
    counted = (r for r in records if r.stage == "trial" and (r.status not in again or r.log.startswith("ptxas:")))
    return list({record.candidate: record for record in counted if not record.disturbed}.values())


def strategy_for(space: Space, cold: bool, seed: int, neighbourhood: Neighbourhood) -> Strategy:
    """One that starts from all that the package and the database know."""
    models: list[Model] = [prior.shipped(space.workload.hardware.gpu)]
    if training_sets := neighbourhood.training_sets(space):
        models.append(boosting.train(training_sets, boosting.DATABASE, seed))
    seeds = [winner.knobs for winner in itertools.islice(neighbourhood.winners(space), _SEEDS)]
    return Strategy(CandidatePool(space, cold, models), seed, [*seeds, *roller.seeds(space)])


@dataclass(frozen=True)
class Budget:
    """`trials` is the total in the database. A `thrifty` search stops sooner if more seem pointless."""

    trials: int
    thrifty: bool
    seconds: float


class Search:
    def __init__(
        self,
        job: Job,
        budget: Budget,
        database: Store,
        neighbourhood: Neighbourhood,
        report: Callable[[Record], None],
    ) -> None:
        self.job, self.space, self._budget = job, job.space, budget
        self._database, self._neighbourhood, self._report = database, neighbourhood, report
        self.key = registry.key_of(self.space.workload)
        self.trials = [record for record in trials_of(self._comparable()) if record.knobs in self.space]
        self.written: list[Record] = []
        self._end = time.monotonic() + budget.seconds
        self._stop_at = self._end - min(_FINAL_SHARE * budget.seconds, _FINAL_SECONDS)
        self._trial_seconds = 0.5
        self._out: dict[int, tuple[Batch, float]] = {}  # by the batch's id, with its start
        self._lost: list[Batch] = []
        self._losses: dict[Any, int] = {}
        self._binaries: dict[str, Record] = {}
        self._predicted: dict[Any, float | None] = {}
        self._explored = self._concluded = False

    @property
    def busy(self) -> bool:
        return bool(self._out)

    def abandon(self) -> None:
        """Hand out nothing more."""
        self._explored = self._concluded = True
        self._lost.clear()

    def next_batch(self, builders: int, sharing: int) -> Batch | None:
        """Work for a machine with so many builders, of which `sharing` are on this search. None if there is none for
        now; if the search is not `busy` either, it is over."""
        batch = self._lost.pop() if self._lost else self._trial_batch(builders, sharing) or self._final()
        if batch:
            self._out[id(batch)] = batch, time.monotonic()
        return batch

    def accept(self, outcomes: Sequence[Outcome]) -> None:
        records = list(map(self._record, outcomes))
        self._database.add(records)
        self._neighbourhood.forget(self.key)
        self.written += records
        if trials := [record for record in records if record.stage == "trial"]:
            self._strategy.review(trials)
            self.trials += trials
        for record in records:
            self._report(record)

    def finish(self, batch: Batch) -> None:
        if started := self._out.pop(id(batch), None):
            self._trial_seconds = (time.monotonic() - started[1]) / len(batch.candidates)

    def lose(self, batch: Batch, cause: str) -> None:
        """Nothing came back of the batch, so it is handed out again."""
        del self._out[id(batch)]
        name = batch.stage, identity(batch.candidates[0])
        self._losses[name] = self._losses.get(name, 0) + 1
        if self._losses[name] >= _MOST_LOSSES:
            raise TuningError(f"one batch of {self.space.workload.op} was lost {_MOST_LOSSES} times, last on {cause}")
        self._lost.append(batch)

    @functools.cached_property
    def _strategy(self) -> Strategy:
        conditions = self.job.conditions
        strategy = strategy_for(self.space, conditions.cold, conditions.seed, self._neighbourhood)
        strategy.review(self.trials)
        return strategy

    def _trial_batch(self, builders: int, sharing: int) -> Batch | None:
        # An earlier run's anchor is taken over, so that old and new trials are on one scale.
        anchor = next((Anchor(record.knobs, gain) for record in self.trials if (gain := record.trusted_gain)), None)
        working = any(record.gain for record in self.trials)
        left = self._budget.trials - len(self.trials) - sum(len(batch.candidates) for batch, _ in self._out.values())
        seconds = self._stop_at - time.monotonic()
        if self._budget.thrifty and stopping.reason(self.space, self.trials):
            self._explored = True
        if self._explored or left <= 0 or (seconds <= 0 if working else self._out):
            return None
        # Other machines wait for the anchor, so it is found alone.
        most = max(_BATCH, builders) if working or sharing == 1 else 1
        proposals = self._strategy.propose(int(min(most, -(-left // sharing), max(seconds / self._trial_seconds, 1))))
        self._explored = not proposals
        self._predicted |= {identity(proposal.knobs): proposal.cost for proposal in proposals}
        best = max((record.trusted_gain or 0 for record in self.trials), default=0)
        candidates = [proposal.knobs for proposal in proposals]
        batch = Batch("trial", candidates, seconds, anchor, best, frozenset(self._binaries), working=working)
        return batch if candidates else None

    def _final(self) -> Batch | None:
        if self._out or self._concluded:
            return None
        self.abandon()
        finalists = [] if self._settled() else self._finalists()
        return Batch("final", finalists, max(self._end - time.monotonic(), _SHORTEST_FINAL)) if finalists else None

    def _record(self, outcome: Outcome) -> Record:
        baseline = outcome.record and outcome.record.stage == "trial" and outcome.record.baseline_seconds
        cost = baseline and self._predicted[identity(outcome.knobs)]
        return outcome.resolved(self._binaries, predicted=rounded(cost * baseline) if cost and baseline else None)

    def _settled(self) -> bool:
        """Whether the best is known: a quiet final round under these conditions came after the last good trial."""
        last = [(r.stage, r.cold) for r in history.current(self._database, self.space) if r.trusted_gain][-1:]
        return last == [("final", self.job.conditions.cold)] and not any(record.gain for record in self.written)

    def _comparable(self) -> list[Record]:
        """The records of today's kernels whose weights were as cold or as warm as now."""
        records = history.current(self._database, self.space)
        return [record for record in records if record.cold == self.job.conditions.cold]

    def _finalists(self) -> list[Knobs]:
        """The reigning best, and the fastest trials."""
        records = history.current(self._database, self.space)
        unsafe = {record.candidate for record in records if record.status in ("wrong", "crash")}
        fastest = finalists_of([record for record in self.trials if record.candidate not in unsafe])
        reigning = [knobs for record, knobs in history.claims(self._database, self.space) if record.stage == "final"]
        return list({identity(knobs): knobs for knobs in (*reigning, *fastest)}.values())
