"""Chooses the candidates to measure next."""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.cost_model import boosting
from tilewright.cost_model.candidates import CandidatePool
from tilewright.cost_model.features import FeatureTable, Floats
from tilewright.cost_model.training_sets import cost_of, training_set
from tilewright.records import Record
from tilewright.search_space.space import Knobs, Value, identity

# A candidate's log time gets this bonus for each knob value that was never tried. The bonus fades with each trial.
_CURIOSITY = 0.015
# One pick in this many is random, in case all the models are wrong.
_RANDOM_EVERY = 8
# One pick in this many is the best so far with one knob changed.
_VARIED_EVERY = 4
# The neighbours of this many of the fastest trials are added to the pool.
_PARENTS = 3
# A knob value is suspect once this many candidates that had it have failed, and none has worked. From then on, each
# failure adds this much to the log of the time that is expected of the other candidates with that value.
_SUSPECT_AFTER, _SUSPICION = 3, 1.0


KnobValue = tuple[str, Value]  # A knob's name, and one of its values.


@dataclass(frozen=True)
class Proposal:
    """A candidate to measure. `cost` is its predicted time over torch's, or None before anything was timed."""

    knobs: Knobs
    cost: float | None


class Strategy:
    """Ranks a pool's candidates by their predicted times, corrected by what this search has measured.

    The `seeds` are tried right after the first pick. Candidates are referred to by their index in the pool.
    """

    def __init__(self, pool: CandidatePool, seed: int, seeds: Sequence[Knobs] = ()) -> None:
        """Fill the pool with the `seeds`, with random candidates, and with the neighbours of the best of them."""
        self.pool, self._seed, self._seeds = pool, seed, list(seeds)
        self._rng = random.Random(seed)
        self._costs: dict[int, float | None] = {}  # Each measured candidate's time over torch's, or None if it failed.
        self._taken: set[int] = set()  # The candidates that must not be proposed again.
        self._tried: Counter[KnobValue] = Counter()
        self._holders: dict[KnobValue, list[int]] = {}  # The candidates that have each knob value.
        self._indexed = 0  # The number of candidates that `_holders` covers.
        self._correction: boosting.Correction | None = None
        self._trained_on = 0
        pool.add(seeds)
        pool.add_random(self._rng)
        pool.climb(self._times)

    def observe(self, measured: Sequence[tuple[Knobs, float | None]]) -> None:
        """Learn from candidates, each with its time divided by torch's time, or with None if it failed."""
        self.pool.add(knobs for knobs, _ in measured)
        for knobs, cost in measured:
            self._costs[self._take(self.pool.index_of(knobs))] = cost

    def review(self, records: Sequence[Record]) -> None:
        """Learn from trial records. A disturbed trial teaches nothing, but is not proposed again."""
        self.pool.note((record.knobs, record.log) for record in records)
        self.observe([(record.knobs, cost_of(record)) for record in records if not record.disturbed])
        self.exclude([record.knobs for record in records if record.disturbed])

    def exclude(self, candidates: Sequence[Knobs]) -> None:
        """Never propose these candidates."""
        self.pool.add(candidates)
        for knobs in candidates:
            self._take(self.pool.index_of(knobs))

    def propose(self, count: int) -> list[Proposal]:
        """Return `count` candidates that were never proposed or observed, or fewer if the space has run out."""
        self._learn()
        self._refill(count)
        pool, times = self.pool, self._times(self.pool.table)
        for index in range(self._indexed, len(pool.candidates)):
            for knob_value in pool.candidates[index].items():
                self._holders.setdefault(knob_value, []).append(index)
        self._indexed = len(pool.candidates)
        errors = [math.log(cost) - times[index] for index, cost in self._costs.items() if cost]
        picks = [self._take(self._pick(times)) for _ in range(min(count, len(pool.candidates) - len(self._taken)))]
        scale = math.exp(np.median(errors)) if errors else None
        return [Proposal(pool.candidates[index], scale and scale * math.exp(times[index])) for index in picks]

    def _pick(self, times: Floats) -> int:
        """Return the next candidate: a seed, a random one, a variation of the best, or the one that scores best."""
        if self._taken:
            while self._seeds:
                if (index := self.pool.index_of(self._seeds.pop(0))) not in self._taken:
                    return index
            if (len(self._taken) + 1) % _RANDOM_EVERY == 0:
                return self._rng.choice([index for index in range(len(times)) if index not in self._taken])
        scores = times.copy()
        for knob_value, holders in self._holders.items():
            scores[holders] -= _CURIOSITY / (1 + self._tried[knob_value])
        for knob_value, failures in self._suspects().items():
            scores[self._holders[knob_value]] += _SUSPICION * (failures - _SUSPECT_AFTER + 1)
        scores[list(self._taken)] = math.inf
        variations = self._variations() if (len(self._taken) + 1) % _VARIED_EVERY == 2 else []
        return min(variations, key=scores.__getitem__) if variations else int(scores.argmin())

    def _suspects(self) -> dict[KnobValue, int]:
        """Return the knob values that keep failing, such as an algorithm, each with its number of failures.

        The learned correction cannot steer away from them until some candidate has a time to compare with.
        """
        failures, worked = Counter[KnobValue](), set[KnobValue]()
        for index, cost in self._costs.items():
            (failures if cost is None else worked).update(self.pool.candidates[index].items())
        return {
            knob_value: count
            for knob_value, count in failures.items()
            if count >= _SUSPECT_AFTER and knob_value not in worked
        }

    def _variations(self) -> list[int]:
        """Return the untried candidates that differ from the best in one knob.

        Each of them shows that knob's own effect, which a model may otherwise credit to the knobs that came with it.
        """
        timed = [(cost, index) for index, cost in self._costs.items() if cost]
        best = self.pool.candidates[min(timed)[1]].items() if timed else set()
        changes = (set(knobs.items() - best) for knobs in self.pool.candidates[: self._indexed])
        return [index for index, changed in enumerate(changes) if len(changed) == 1 and index not in self._taken]

    def _take(self, index: int) -> int:
        if index not in self._taken:
            self._taken.add(index)
            self._tried.update(self.pool.candidates[index].items())
        return index

    def _times(self, table: FeatureTable) -> Floats:
        """Return the log of each candidate's predicted time, with this search's correction."""
        return (self._correction(table) if self._correction else table).totals

    def _learn(self) -> None:
        """Train the correction again, and add promising candidates to the pool.

        A few more trials among many teach little, so this happens only when the trials have grown by a tenth.
        """
        if len(self._costs) <= 1.1 * self._trained_on:
            return
        self._trained_on = len(self._costs)
        if measured := training_set(self.pool.table.take(list(self._costs)), list(self._costs.values())):
            self._correction = boosting.train([measured], boosting.SEARCH, self._seed)
        timed = sorted((cost, index) for index, cost in self._costs.items() if cost)
        self.pool.expand(index for _, index in timed[:_PARENTS])
        self.pool.climb(self._times, steps=1)

    def _refill(self, count: int) -> None:
        """Add candidates by enumerating the space, if the pool has fewer than `count` untried ones."""
        pool = self.pool
        if not pool.closed and len(pool.candidates) - len(self._taken) < count:
            known = set(map(identity, pool.candidates))
            pool.add(itertools.islice((knobs for knobs in pool.space if identity(knobs) not in known), 64 * count))
