"""The cost models that ship with the package, for CPUs and for GPUs. They correct the analytic time of each step.

Their files are in XGBoost's own format, and scripts/train_prior.py writes them. They are evaluated here with NumPy, so
that a process which only serves kernels need not load XGBoost.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path

import numpy as np

from tilewright.cost_model.features import FeatureTable, Floats

PATH, GPU_PATH = (Path(__file__).with_name(name) for name in ("prior.json", "prior_gpu.json"))


class Prior:
    """A forest of regression trees, read from XGBoost's JSON. The nodes of all trees are kept in flat arrays."""

    def __init__(self, text: str | bytes | bytearray) -> None:
        """Read XGBoost's JSON, and join the nodes of all trees into flat arrays."""
        learner = json.loads(text)["learner"]
        self.names: list[str] = learner["feature_names"]
        trees = learner["gradient_booster"]["model"]["trees"]
        sizes = [len(tree["left_children"]) for tree in trees]
        self._roots = np.cumsum([0, *sizes[:-1]])
        left, right, self._feature, self._missing_left, split = (
            np.concatenate([tree[field] for tree in trees])
            for field in ("left_children", "right_children", "split_indices", "default_left", "split_conditions")
        )
        self._leaf, self._split = left < 0, split.astype(np.float32)  # a leaf has its value in place of a split
        self._children = np.stack([right, left]) + np.repeat(self._roots, sizes)

    def __call__(self, table: FeatureTable) -> FeatureTable:
        """Return the table with corrected times. A kind of step that the model was not trained on is not corrected."""
        known = np.array([f"is_{kind}" in self.names for kind in table.kinds])
        return table.corrected(self._correction(table).reshape(table.times.shape) * known) if known.any() else table

    def _correction(self, table: FeatureTable) -> Floats:
        """Return the correction of each row, by walking all rows down all trees at once, a level at a time."""
        rows = table.rows(self.names)
        row_indices, nodes = np.repeat(np.arange(len(rows)), len(self._roots)), np.tile(self._roots, len(rows))
        walking = np.flatnonzero(~self._leaf[nodes])
        while len(walking):
            current = nodes[walking]
            values = rows[row_indices[walking], self._feature[current]]
            goes_left = np.where(np.isnan(values), self._missing_left[current], values < self._split[current])
            nodes[walking] = self._children[goes_left, current]
            walking = walking[~self._leaf[nodes[walking]]]
        return self._split[nodes].reshape(len(rows), -1).sum(axis=1, dtype=np.float64)  # type: ignore[no-any-return]


@functools.cache
def shipped(gpu: bool = False) -> Prior:
    """Return the package's prior for CPUs or for GPUs."""
    return Prior((GPU_PATH if gpu else PATH).read_bytes())
