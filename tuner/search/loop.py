"""The search over one workload. It hands out batches of trials and then a final round, and stores the results."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
from tilewright.search_space.space import Knobs, KnobsId, Space, identity

_BATCH = 4
_SEEDS = 2
# The share of a search's time that is kept for its final round.
_FINAL_SHARE, _FINAL_SECONDS, _SHORTEST_FINAL = 0.25, 6.0, 0.2
# The search gives up on a batch that was lost this many times, since the batch itself may be killing the machines.
_MOST_LOSSES = 3


def trials_of(records: Sequence[Record]) -> list[Record]:
    """Return the trials that count towards the budget, one for each candidate.

    A failed build says more about the toolchain at the time than about the candidate, and so do time-outs if no record
    is good. Such candidates are tried again, as are disturbed timings. A candidate that ptxas ruled out is not.
    """
    retried = ("build_error",) if any(record.status == "ok" for record in records) else ("build_error", "timeout")
    trials = (record for record in records if record.stage == "trial")
    counted = (trial for trial in trials if trial.status not in retried or trial.log.startswith("ptxas:"))
    return list({record.candidate: record for record in counted if not record.disturbed}.values())


def strategy_for(space: Space, cold: bool, seed: int, neighbourhood: Neighbourhood) -> Strategy:
    """Return a strategy that starts from the shipped prior and from the database's similar workloads."""
    models: list[Model] = [prior.shipped(space.workload.hardware.gpu)]
    if training_sets := neighbourhood.training_sets(space):
        models.append(boosting.train(training_sets, boosting.DATABASE, seed))
    seeds = [winner.knobs for winner in itertools.islice(neighbourhood.winners(space), _SEEDS)]
    return Strategy(CandidatePool(space, cold, models), seed, [*seeds, *roller.seeds(space)])


@dataclass(frozen=True)
class Budget:
    """The limits of one search.

    Attributes:
        trials: The total number of trials, including those that the database already has.
        stop_early: If true, the search also ends when `stopping.reason` finds more trials pointless.
    """

    trials: int
    stop_early: bool
    seconds: float


class Search:
    """The state of the search over one workload, which several machines may work on at once.

    The session takes a batch from `next_batch`, passes its outcomes to `accept`, and then calls `finish`, or `lose` if
    the machine went away.

    Attributes:
        trials: The trials that count towards the budget, including those of earlier runs.
        written: The records that this search has added to the database.
    """

    def __init__(
        self,
        job: Job,
        budget: Budget,
        database: Store,
        neighbourhood: Neighbourhood,
        report: Callable[[Record], None],
    ) -> None:
        """Take up the stored trials that are still in the space, and set aside some time for the final stage."""
        self.job, self.space, self._budget = job, job.space, budget
        self._database, self._neighbourhood, self._report = database, neighbourhood, report
        self.key = registry.key_of(self.space.workload)
        self.trials = [record for record in trials_of(self._comparable()) if record.knobs in self.space]
        self.written: list[Record] = []
        self._end = time.monotonic() + budget.seconds
        self._stop_at = self._end - min(_FINAL_SHARE * budget.seconds, _FINAL_SECONDS)
        self._trial_seconds = 0.5
        self._running: dict[int, tuple[Batch, float]] = {}  # Each batch and its start time, by the batch's `id`.
        self._lost: list[Batch] = []
        self._losses: dict[tuple[str, KnobsId], int] = {}  # A batch is known by its stage and its first candidate.
        self._binaries: dict[str, Record] = {}  # The first record of each binary, by the binary's digest.
        self._predicted: dict[KnobsId, float | None] = {}
        self._trials_done = self._final_begun = False

    @property
    def busy(self) -> bool:
        """The search is busy while any machine is working on one of its batches."""
        return bool(self._running)

    def abandon(self) -> None:
        """Hand out no more batches."""
        self._trials_done = self._final_begun = True
        self._lost.clear()

    def next_batch(self, builders: int, machines: int) -> Batch | None:
        """Return the next batch for a machine with this many builder processes, or None if there is none for now.

        `machines` is the number of machines that share this search. The search is over when it has no batch and is not
        `busy`.
        """
        batch = self._lost.pop() if self._lost else self._trial_batch(builders, machines) or self._final()
        if batch:
            self._running[id(batch)] = batch, time.monotonic()
        return batch

    def accept(self, outcomes: Sequence[Outcome]) -> None:
        """Store the outcomes as records in one transaction, and let the strategy learn from them."""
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
        """Note that a batch has ended, and how long its trials took."""
        if started := self._running.pop(id(batch), None):
            self._trial_seconds = (time.monotonic() - started[1]) / len(batch.candidates)

    def lose(self, batch: Batch, cause: str) -> None:
        """Note that nothing came back from a batch, so that it is handed out again."""
        del self._running[id(batch)]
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

    def _trial_batch(self, builders: int, machines: int) -> Batch | None:
        """Return a batch of new candidates, or None if the trials are over or must wait for a running batch."""
        # An earlier run's anchor is taken over, so that old and new trials are on one scale.
        anchor = next((Anchor(record.knobs, gain) for record in self.trials if (gain := record.trusted_gain)), None)
        has_kernel = any(record.gain for record in self.trials)
        running = sum(len(batch.candidates) for batch, _ in self._running.values())
        trials_left = self._budget.trials - len(self.trials) - running
        seconds = self._stop_at - time.monotonic()
        if self._budget.stop_early and stopping.reason(self.space, self.trials):
            self._trials_done = True
        if self._trials_done or trials_left <= 0:
            return None
        # Until some kernel works, the search goes on past its time, but only one batch runs at once.
        if (has_kernel and seconds <= 0) or (not has_kernel and self._running):
            return None
        # Other machines wait for the anchor, so the batch that finds it has a single candidate.
        largest = max(_BATCH, builders) if has_kernel or machines == 1 else 1
        fair_share, affordable = -(-trials_left // machines), max(seconds / self._trial_seconds, 1)
        proposals = self._strategy.propose(int(min(largest, fair_share, affordable)))
        self._trials_done = not proposals
        self._predicted |= {identity(proposal.knobs): proposal.cost for proposal in proposals}
        best_gain = max((record.trusted_gain or 0 for record in self.trials), default=0)
        candidates = [proposal.knobs for proposal in proposals]
        batch = Batch("trial", candidates, seconds, anchor, best_gain, frozenset(self._binaries), has_kernel=has_kernel)
        return batch if candidates else None

    def _final(self) -> Batch | None:
        """Return the batch of the final round, once no trial is running. Return None if no final round is needed."""
        if self._running or self._final_begun:
            return None
        self.abandon()
        finalists = [] if self._best_is_known() else self._finalists()
        return Batch("final", finalists, max(self._end - time.monotonic(), _SHORTEST_FINAL)) if finalists else None

    def _record(self, outcome: Outcome) -> Record:
        """Return an outcome's record. A timed trial gains the time that the cost model predicted for it."""
        record, predicted = outcome.record, None
        if record and record.stage == "trial" and record.baseline_seconds:
            cost = self._predicted[identity(outcome.knobs)]
            predicted = rounded(cost * record.baseline_seconds) if cost else None
        return outcome.resolved(self._binaries, predicted=predicted)

    def _best_is_known(self) -> bool:
        """Return whether an undisturbed final round under these conditions came after the last good trial."""
        timed = [record for record in history.current(self._database, self.space) if record.trusted_gain]
        if not timed or any(record.gain for record in self.written):
            return False
        return timed[-1].stage == "final" and timed[-1].cold == self.job.conditions.cold

    def _comparable(self) -> list[Record]:
        """Return the records that are not stale, and whose weights were as cold or as warm as in this search."""
        records = history.current(self._database, self.space)
        return [record for record in records if record.cold == self.job.conditions.cold]

    def _finalists(self) -> list[Knobs]:
        """Return the candidates for the final round: the winners of earlier rounds, and the fastest trials."""
        records = history.current(self._database, self.space)
        unsafe = {record.candidate for record in records if record.status in ("wrong", "crash")}
        fastest = finalists_of([record for record in self.trials if record.candidate not in unsafe])
        earlier_winners = [
            knobs for record, knobs in history.claims(self._database, self.space) if record.stage == "final"
        ]
        return list({identity(knobs): knobs for knobs in (*earlier_winners, *fastest)}.values())
