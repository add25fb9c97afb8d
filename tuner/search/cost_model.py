"""XGBoost's ranking of candidates. It starts from the analytic order and learns where that is wrong."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xgboost

from tilewright.search_space.space import Knobs, Space

# A score is the log-odds of being the faster of two: 10% less analytic time counts as one.
_ANALYTIC_WEIGHT = 10.0
_MIN_OBSERVATIONS = 4
_ROUNDS = 40
_PARAMETERS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 16,
    "lambdarank_normalization": False,
    "max_depth": 3,
    "eta": 0.15,
    "min_child_weight": 0.1,
    "colsample_bynode": 0.6,
    "nthread": 1,  # a spinning OpenMP thread here would disturb the next timing
    "verbosity": 0,
}


@dataclass(frozen=True)
class Observation:
    """`cost` is the candidate's time over torch's, or None if it failed."""

    knobs: Knobs
    cost: float | None


class CostModel:
    def __init__(self, space: Space, observations: Sequence[Observation], seed: int) -> None:
        self.space = space
        self._booster: xgboost.Booster | None = None
        timed = [o for o in observations if o.cost is not None]
        if len(timed) < _MIN_OBSERVATIONS:
            return
        data = self._matrix([o.knobs for o in observations])
        data.set_info(label=[1 / o.cost if o.cost else 0.0 for o in observations], group=[len(observations)])
        self._booster = xgboost.train({**_PARAMETERS, "seed": seed}, data, _ROUNDS)
        self._scale = (
            sorted(self.scores([o.knobs for o in timed])),
            sorted((o.cost or 0 for o in timed), reverse=True),
        )

    def scores(self, candidates: Sequence[Knobs]) -> list[float]:
        """Higher is faster."""
        if self._booster is None:
            return self._analytic(candidates)
        return [float(score) for score in self._booster.predict(self._matrix(candidates), output_margin=True)]

    def cost(self, score: float) -> float | None:
        """The cost of the measured candidates that rank like this score, once there is a model."""
        return None if self._booster is None else float(np.interp(score, *self._scale))

    def _analytic(self, candidates: Sequence[Knobs]) -> list[float]:
        best = self.space.estimate(self.space.analytic_best)
        return [_ANALYTIC_WEIGHT * math.log(best / self.space.estimate(knobs)) for knobs in candidates]

    def _matrix(self, candidates: Sequence[Knobs]) -> xgboost.DMatrix:
        features = np.array([self.space.features(knobs) for knobs in candidates], dtype=np.float32)
        return xgboost.DMatrix(features, base_margin=self._analytic(candidates), nthread=1)
