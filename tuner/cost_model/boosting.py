"""Trains XGBoost to correct the predicted times in a feature table.

Only the order of the candidates within a training set matters, so a set's mean error is ignored. A candidate's error
counts for more the nearer it is to the best, as measured or as predicted. The error is divided among the candidate's
steps in proportion to their times.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright import vendored_xgboost
from tilewright.cost_model.features import FeatureTable, Floats
from tilewright.cost_model.training_sets import TrainingSet

with vendored_xgboost.importable():
    import xgboost

# A candidate whose log time is this much above the best counts half.
_NEAR = 0.3
# An error in log time beyond this pulls no harder, as in the Huber loss, because timings have outliers.
_OUTLIER = 0.08


@dataclass(frozen=True)
class Hyperparameters:
    """The settings of one training.

    Attributes:
        rounds: The number of trees.
        leaves: The most leaves that a tree may have.
        rate: The learning rate.
        shrinkage: The L2 penalty on leaves. It acts like this many candidates that need no correction.
        columns: The share of the features that a split may choose from.
    """

    rounds: int
    leaves: int
    rate: float
    shrinkage: float
    columns: float


PRIOR = Hyperparameters(rounds=300, leaves=16, rate=0.08, shrinkage=40, columns=0.4)
DATABASE = Hyperparameters(rounds=40, leaves=12, rate=0.12, shrinkage=20, columns=0.5)
SEARCH = Hyperparameters(rounds=30, leaves=6, rate=0.25, shrinkage=1.5, columns=0.7)


@dataclass(frozen=True)
class Correction:
    """A trained model that corrects the time of each step in a table. `names` are the features that it reads."""

    names: Sequence[str]
    booster: xgboost.Booster

    def __call__(self, table: FeatureTable) -> FeatureTable:
        return table.corrected(self.booster.inplace_predict(table.rows(self.names), predict_type="margin"))

    def to_json(self) -> bytearray:
        self.booster.feature_names = list(self.names)
        return bytearray(self.booster.save_raw("json"))


def train(training_sets: Sequence[TrainingSet], settings: Hyperparameters, seed: int = 0) -> Correction:
    """Train a correction of the predicted times in the training sets' tables, towards the measured times."""
    names = list(dict.fromkeys(name for training_set in training_sets for name in training_set.table.names))
    rows = np.concatenate([training_set.table.rows(names) for training_set in training_sets])
    parameters = {
        "grow_policy": "lossguide",
        "max_depth": 0,
        "max_leaves": settings.leaves,
        "max_bin": 64,
        "eta": settings.rate,
        "lambda": settings.shrinkage,
        "min_child_weight": 0.05 * settings.shrinkage,
        "colsample_bynode": settings.columns,
        "base_score": 0,
        "disable_default_eval_metric": True,
        "seed": seed,
        "nthread": 1,  # a spinning OpenMP thread here would disturb the next timing
        "verbosity": 0,
    }
    data = xgboost.DMatrix(rows, nthread=1)
    return Correction(names, xgboost.train(parameters, data, settings.rounds, obj=_Objective(training_sets)))


class _Objective:
    """The loss that XGBoost minimises. Its rows are steps, but only the sum of a candidate's steps was measured."""

    def __init__(self, training_sets: Sequence[TrainingSet]) -> None:
        """Join the training sets into flat arrays, with maps from each step to its candidate and on to its set."""
        counts = [len(training_set.times) for training_set in training_sets]
        steps = np.repeat([len(training_set.table.kinds) for training_set in training_sets], counts)
        self._known = np.concatenate([training_set.table.times.ravel() for training_set in training_sets])
        self._candidate = np.repeat(np.arange(len(steps)), steps)
        self._training_set = np.repeat(np.arange(len(training_sets)), counts)
        self._set_starts = np.cumsum([0, *counts[:-1]])
        self._measured = np.concatenate([training_set.times for training_set in training_sets])
        self._weight = np.repeat([training_set.weight for training_set in training_sets], counts)
        self._failed = np.concatenate([training_set.failed for training_set in training_sets])

    def __call__(self, corrections: Floats, _: object) -> tuple[Floats, Floats]:
        """Return the gradient and the Hessian of each row."""
        steps = np.exp(self._known + corrections)
        totals = np.bincount(self._candidate, steps)
        predicted = np.log(totals)
        predicted -= np.minimum.reduceat(predicted, self._set_starts)[self._training_set]
        weight = self._weight / (1 + (np.minimum(predicted, self._measured) / _NEAR) ** 2)
        errors = predicted - self._measured
        for _ in range(3):  # Subtract each set's mean error, reweighting so that outliers count for less.
            pull = weight / np.maximum(np.abs(errors) / _OUTLIER, 1)
            means = np.bincount(self._training_set, pull * errors) / np.bincount(self._training_set, pull)
            errors -= means[self._training_set]
        pull = np.maximum(pull, weight * self._failed)  # A failed candidate is never discounted as an outlier.
        share = steps / totals[self._candidate]
        return share * (pull * errors)[self._candidate], share * pull[self._candidate]
