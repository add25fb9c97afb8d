"""Trains XGBoost to correct the times that a table already has.

Only the order within a training set matters, so each set's own mean error is free. A candidate's error counts by how
near the best it is, or is thought to be, and each step takes its share of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright import vendored_xgboost
from tilewright.cost_model.features import FeatureTable, Floats
from tilewright.cost_model.training_sets import TrainingSet

with vendored_xgboost.importable():
    import xgboost

# A candidate this much slower than the best, as a log, counts half.
_NEAR = 0.3
# Beyond this, a larger error pulls no harder: timings have outliers.
_OUTLIER = 0.08


@dataclass(frozen=True)
class Recipe:
    rounds: int
    leaves: int
    rate: float
    shrinkage: float  # the weight of the belief that a leaf needs no correction, in candidates
    columns: float  # the share of the features that a split may choose from


PRIOR = Recipe(rounds=300, leaves=16, rate=0.08, shrinkage=40, columns=0.4)
DATABASE = Recipe(rounds=40, leaves=12, rate=0.12, shrinkage=20, columns=0.5)
SEARCH = Recipe(rounds=30, leaves=6, rate=0.25, shrinkage=1.5, columns=0.7)


@dataclass(frozen=True)
class Correction:
    names: Sequence[str]
    booster: Any

    def __call__(self, table: FeatureTable) -> FeatureTable:
        return table.corrected(self.booster.inplace_predict(table.rows(self.names), predict_type="margin"))

    def to_json(self) -> bytearray:
        self.booster.feature_names = list(self.names)
        return bytearray(self.booster.save_raw("json"))


def train(training_sets: Sequence[TrainingSet], recipe: Recipe, seed: int = 0) -> Correction:
    names = list(dict.fromkeys(name for training_set in training_sets for name in training_set.table.names))
    rows = np.concatenate([training_set.table.rows(names) for training_set in training_sets])
    parameters = {
        "grow_policy": "lossguide",
        "max_depth": 0,
        "max_leaves": recipe.leaves,
        "max_bin": 64,
        "eta": recipe.rate,
        "lambda": recipe.shrinkage,
        "min_child_weight": 0.05 * recipe.shrinkage,
        "colsample_bynode": recipe.columns,
        "base_score": 0,
        "disable_default_eval_metric": True,
        "seed": seed,
        "nthread": 1,  # a spinning OpenMP thread here would disturb the next timing
        "verbosity": 0,
    }
    data = xgboost.DMatrix(rows, nthread=1)
    return Correction(names, xgboost.train(parameters, data, recipe.rounds, obj=_Objective(training_sets)))


class _Objective:
    def __init__(self, training_sets: Sequence[TrainingSet]) -> None:
        counts = [len(training_set.times) for training_set in training_sets]
        steps = np.repeat([len(training_set.table.kinds) for training_set in training_sets], counts)
        self._known = np.concatenate([training_set.table.times.ravel() for training_set in training_sets])
        self._candidate = np.repeat(np.arange(len(steps)), steps)
        self._training_set, self._firsts = (
            np.repeat(np.arange(len(training_sets)), counts),
            np.cumsum([0, *counts[:-1]]),
        )
        self._measured = np.concatenate([training_set.times for training_set in training_sets])
        self._weight = np.repeat([training_set.weight for training_set in training_sets], counts)
        self._failed = np.concatenate([training_set.failed for training_set in training_sets])

    def __call__(self, corrections: Floats, _: object) -> tuple[Floats, Floats]:
        """The gradient and the Hessian of each row."""
        steps = np.exp(self._known + corrections)
        totals = np.bincount(self._candidate, steps)
        predicted = np.log(totals)
        predicted -= np.minimum.reduceat(predicted, self._firsts)[self._training_set]
        weight = self._weight / (1 + (np.minimum(predicted, self._measured) / _NEAR) ** 2)
        errors = predicted - self._measured
        for _ in range(3):  # the mean, with outliers held back
            pull = weight / np.maximum(np.abs(errors) / _OUTLIER, 1)
            errors -= (np.bincount(self._training_set, pull * errors) / np.bincount(self._training_set, pull))[
                self._training_set
            ]
        pull = np.maximum(pull, weight * self._failed)  # a failure is no outlier
        share = steps / totals[self._candidate]
        return share * (pull * errors)[self._candidate], share * pull[self._candidate]
