"""The candidates that the cost model has rated.

A space is too large to rate whole, so the pool grows by hill climbing.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tilewright.cost_model import prior
from tilewright.cost_model.features import FeatureExtractor, FeatureTable, Floats
from tilewright.cost_model.neighbourhood import Winner
from tilewright.search_space.space import Knobs, KnobsId, Space, identity

Model = Callable[[FeatureTable], FeatureTable]

_SAMPLES = 192
_CLIMBS, _LEADERS = 3, 8
# Without measurements, a similar workload's winner gets a bonus of up to `_TRUST` in log time. The bonus is halved at a
# distance of `_NEAR`.
_NEAR, _TRUST = 2.0, 0.1


class CandidatePool:
    """A growing list of a space's candidates, with the times that `models` predict for them.

    If `among` is given, as when a recorded search is replayed, the pool is `closed`: it holds only those candidates.

    Attributes:
        table: The features and predicted times of `candidates`, in the same order.
    """

    def __init__(self, space: Space, cold: bool, models: Sequence[Model], among: Sequence[Knobs] = ()) -> None:
        self.space, self.closed, self._models = space, bool(among), models
        self._extract_features = FeatureExtractor(space, cold)
        self._indices: dict[KnobsId, int] = {}
        self._expanded: set[int] = set()
        self.candidates: list[Knobs] = []
        self.table = self._rated(self._append_new(among or [space.analytic_best]))

    def index_of(self, knobs: Knobs) -> int:
        return self._indices[identity(knobs)]

    def add(self, candidates: Iterable[Knobs]) -> None:
        if not self.closed and (new := self._append_new(candidates)):
            self.table = self.table.joined(self._rated(new))

    def note(self, logs: Iterable[tuple[Knobs, str]]) -> None:
        """Pass each candidate's compiler log to the space, and rate all candidates again if that changed any cost."""
        if sum(self.space.note(knobs, log) for knobs, log in logs):
            self.table = self._rated(self.candidates)

    def add_random(self, rng: random.Random) -> None:
        self.add(self.space.sample(rng) for _ in range(_SAMPLES))

    def expand(self, indices: Iterable[int]) -> None:
        """Add the neighbours of the candidates at these indices."""
        unexpanded = [index for index in indices if index not in self._expanded]
        self._expanded.update(unexpanded)
        self.add(knobs for index in unexpanded for knobs in self.space.neighbours(self.candidates[index]))

    def climb(self, times: Callable[[FeatureTable], Floats], steps: int = _CLIMBS) -> None:
        """Add the neighbours of the best candidate of each knob value, `steps` times over.

        A value is then judged together with knobs that suit it, and not by those that happened to be sampled with it.
        """
        if self.closed:
            return
        for _ in range(steps):
            order = np.argsort(times(self.table), kind="stable").tolist()
            # Faster candidates come later here, and so overwrite slower ones.
            best_by_value = {value: index for index in reversed(order) for value in self.candidates[index].items()}
            leaders = set(best_by_value.values()) - self._expanded
            self.expand([index for index in order if index in leaders][:_LEADERS])

    def _append_new(self, candidates: Iterable[Knobs]) -> list[Knobs]:
        """Append the candidates that are not in the pool yet, and return them. The caller must rate them."""
        known = len(self.candidates)
        for knobs in candidates:
            if self._indices.setdefault(identity(knobs), len(self.candidates)) == len(self.candidates):
                self.candidates.append(knobs)
        return self.candidates[known:]

    def _rated(self, candidates: Sequence[Knobs]) -> FeatureTable:
        """Return the candidates' features, with their times corrected by each model in turn."""
        table = self._extract_features(candidates)
        for model in self._models:
            table = model(table)
        return table


def guess(space: Space, cold: bool, winners: Sequence[Winner] = ()) -> Knobs:
    """Return the candidate to use when nothing was measured. `winners` are the best of similar workloads."""
    pool = CandidatePool(space, cold, [prior.shipped(space.workload.hardware.gpu)])
    pool.add(winner.knobs for winner in winners)
    pool.add_random(random.Random(0))
    pool.climb(lambda table: table.totals)
    times = pool.table.totals
    for winner in winners:
        times[pool.index_of(winner.knobs)] -= _TRUST / (1 + (winner.distance / _NEAR) ** 2)
    return pool.candidates[int(times.argmin())]
