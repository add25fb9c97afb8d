"""Which candidates to measure next."""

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

# How much faster a candidate may turn out for each knob value that was never tried. It fades as the value is tried.
_CURIOSITY = 0.015
# One pick in this many is random, in case all the models are wrong.
_RANDOM_EVERY = 8
# One pick in this many is the best so far with one knob changed.
_VARIED_EVERY = 4
_PARENTS = 3
# A knob value is suspect once this many candidates that had it have failed, and none has worked. From then on, each
# failure adds this much to the log of the time that is expected of the other candidates with that value.
_SUSPECT_AFTER, _SUSPICION = 3, 1.0


@dataclass(frozen=True)
class Proposal:
    knobs: Knobs
    cost: float | None  # predicted, relative to torch


class Strategy:
    """It ranks by the pool's times, and corrects those by what this search has measured. `seeds` are tried right
    after the first pick."""

    def __init__(self, pool: CandidatePool, seed: int, seeds: Sequence[Knobs] = ()) -> None:
        self.pool, self._seed, self._seeds = pool, seed, list(seeds)
        self._rng = random.Random(seed)
        self._costs: dict[int, float | None] = {}
        self._taken: set[int] = set()
        self._tried: Counter[tuple[str, Value]] = Counter()
        self._holders: dict[tuple[str, Value], list[int]] = {}
        self._indexed = 0
        self._correction: boosting.Correction | None = None
        self._trained_on = 0
        pool.add(seeds)
        pool.scatter(self._rng)
        pool.climb(self._times)

    def observe(self, measured: Sequence[tuple[Knobs, float | None]]) -> None:
        """Each candidate with its time over torch's, or None if it failed."""
        self.pool.add(knobs for knobs, _ in measured)
        for knobs, cost in measured:
            self._costs[self._take(self.pool.place(knobs))] = cost

    def review(self, records: Sequence[Record]) -> None:
        self.pool.note((record.knobs, record.log) for record in records)
        self.observe([(record.knobs, cost_of(record)) for record in records if not record.disturbed])
        self.exclude([record.knobs for record in records if record.disturbed])

    def exclude(self, candidates: Sequence[Knobs]) -> None:
        """Never propose these."""
        self.pool.add(candidates)
        for knobs in candidates:
            self._take(self.pool.place(knobs))

    def propose(self, count: int) -> list[Proposal]:
        """Up to `count` candidates that were never proposed or observed; fewer only if the space has run out."""
        self._learn()
        self._refill(count)
        pool, times = self.pool, self._times(self.pool.table)
        for place in range(self._indexed, len(pool.candidates)):
            for item in pool.candidates[place].items():
                self._holders.setdefault(item, []).append(place)
        self._indexed = len(pool.candidates)
        errors = [math.log(cost) - times[place] for place, cost in self._costs.items() if cost]
        picks = [self._take(self._pick(times)) for _ in range(min(count, len(pool.candidates) - len(self._taken)))]
        scale = math.exp(np.median(errors)) if errors else None
        return [Proposal(pool.candidates[place], scale and scale * math.exp(times[place])) for place in picks]

    def _pick(self, times: Floats) -> int:
        if self._taken:
            while self._seeds:
                if (place := self.pool.place(self._seeds.pop(0))) not in self._taken:
                    return place
            if (len(self._taken) + 1) % _RANDOM_EVERY == 0:
                return self._rng.choice([place for place in range(len(times)) if place not in self._taken])
        hopes = times.copy()
        for item, places in self._holders.items():
            hopes[places] -= _CURIOSITY / (1 + self._tried[item])
        for item, failures in self._suspects().items():
            hopes[self._holders[item]] += _SUSPICION * (failures - _SUSPECT_AFTER + 1)
        hopes[list(self._taken)] = math.inf
        variations = self._variations() if (len(self._taken) + 1) % _VARIED_EVERY == 2 else []
        return min(variations, key=hopes.__getitem__) if variations else int(hopes.argmin())

    def _suspects(self) -> dict[tuple[str, Value], int]:
        """Return the knob values that keep failing, such as an algorithm, each with its number of failures. The
        learned correction cannot steer away from them until some candidate has a time to compare with."""
        failures, worked = Counter[tuple[str, Value]](), set[tuple[str, Value]]()
        for place, cost in self._costs.items():
            (failures if cost is None else worked).update(self.pool.candidates[place].items())
        return {item: count for item, count in failures.items() if count >= _SUSPECT_AFTER and item not in worked}

    def _variations(self) -> list[int]:
        """The untried candidates that differ from the best in one knob. Each shows that knob's own effect, which a
        model may credit to others that came with it."""
        timed = [(cost, place) for place, cost in self._costs.items() if cost]
        best = self.pool.candidates[min(timed)[1]].items() if timed else set()
        changes = (set(knobs.items() - best) for knobs in self.pool.candidates[: self._indexed])
        return [place for place, own in enumerate(changes) if len(own) == 1 and place not in self._taken]

    def _take(self, place: int) -> int:
        if place not in self._taken:
            self._taken.add(place)
            self._tried.update(self.pool.candidates[place].items())
        return place

    def _times(self, table: FeatureTable) -> Floats:
        return (self._correction(table) if self._correction else table).totals

    def _learn(self) -> None:
        """A few more trials among many teach little, so a long search trains less often."""
        if len(self._costs) <= 1.1 * self._trained_on:
            return
        self._trained_on = len(self._costs)
        if own := training_set(self.pool.table.take(list(self._costs)), list(self._costs.values())):
            self._correction = boosting.train([own], boosting.SEARCH, self._seed)
        timed = sorted((cost, place) for place, cost in self._costs.items() if cost)
        self.pool.expand(place for _, place in timed[:_PARENTS])
        self.pool.climb(self._times, steps=1)

    def _refill(self, count: int) -> None:
        """When the pool runs low, go through the space."""
        pool = self.pool
        if not pool.closed and len(pool.candidates) - len(self._taken) < count:
            known = set(map(identity, pool.candidates))
            pool.add(itertools.islice((knobs for knobs in pool.space if identity(knobs) not in known), 64 * count))
