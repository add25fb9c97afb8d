"""The candidates that a model has looked at. A space is too large to rate whole, so this one grows uphill."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tilewright.cost_model import prior
from tilewright.cost_model.features import FeatureExtractor, FeatureTable, Floats
from tilewright.cost_model.neighbourhood import Winner
from tilewright.search_space.space import Knobs, Space, identity

Model = Callable[[FeatureTable], FeatureTable]

_SAMPLES = 192
_CLIMBS, _LEADERS = 3, 8
# With no measurement, the winner of a shape this near is preferred to a candidate that looks this much faster.
_NEAR, _TRUST = 2.0, 0.1


class CandidatePool:
    """`table` has the times that `models` give. With `among`, it holds just those candidates, as in a replay."""

    def __init__(self, space: Space, cold: bool, models: Sequence[Model], among: Sequence[Knobs] = ()) -> None:
        self.space, self.closed, self._models = space, bool(among), models
        self._describe = FeatureExtractor(space, cold)
        self._places: dict[Any, int] = {}
        self._expanded: set[int] = set()
        self.candidates: list[Knobs] = []
        self.table = self._rated(self._new(among or [space.analytic_best]))

    def place(self, knobs: Knobs) -> int:
        return self._places[identity(knobs)]

    def add(self, candidates: Iterable[Knobs]) -> None:
        if not self.closed and (new := self._new(candidates)):
            self.table = self.table.joined(self._rated(new))

    def note(self, logs: Iterable[tuple[Knobs, str]]) -> None:
        """What the compiler said of some candidates may change the times of others."""
        if sum(self.space.note(knobs, log) for knobs, log in logs):
            self.table = self._rated(self.candidates)

    def scatter(self, rng: random.Random) -> None:
        self.add(self.space.sample(rng) for _ in range(_SAMPLES))

    def expand(self, places: Iterable[int]) -> None:
        fresh = [place for place in places if place not in self._expanded]
        self._expanded.update(fresh)
        self.add(knobs for place in fresh for knobs in self.space.neighbours(self.candidates[place]))

    def climb(self, times: Callable[[FeatureTable], Floats], steps: int = _CLIMBS) -> None:
        """Add the neighbours of the best candidate of each knob value. A value is then judged in good company,
        and not by the knobs that happened to come with it."""
        for _ in range(0 if self.closed else steps):
            order = np.argsort(times(self.table), kind="stable").tolist()
            leaders = set({item: at for at in reversed(order) for item in self.candidates[at].items()}.values())
            self.expand([at for at in order if at in leaders and at not in self._expanded][:_LEADERS])

    def _new(self, candidates: Iterable[Knobs]) -> list[Knobs]:
        known = len(self.candidates)
        for knobs in candidates:
            if self._places.setdefault(identity(knobs), len(self.candidates)) == len(self.candidates):
                self.candidates.append(knobs)
        return self.candidates[known:]

    def _rated(self, candidates: Sequence[Knobs]) -> FeatureTable:
        table = self._describe(candidates)
        for model in self._models:
            table = model(table)
        return table


def guess(space: Space, cold: bool, winners: Sequence[Winner] = ()) -> Knobs:
    """The candidate to use with no measurement."""
    pool = CandidatePool(space, cold, [prior.shipped(space.workload.hardware.gpu)])
    pool.add(winner.knobs for winner in winners)
    pool.scatter(random.Random(0))
    pool.climb(lambda table: table.totals)
    times = pool.table.totals
    for winner in winners:
        times[pool.place(winner.knobs)] -= _TRUST / (1 + (winner.distance / _NEAR) ** 2)
    return pool.candidates[int(times.argmin())]
