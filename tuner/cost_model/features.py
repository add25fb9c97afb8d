"""Describes candidates as numbers, with a row of features for each step of each candidate."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tilewright.search_space.space import Knobs, Space

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class FeatureTable:
    """The features and the predicted times of some candidates of one workload.

    Attributes:
        names: The names of the features.
        values: The features, indexed by candidate, step and feature. A feature that a step lacks is NaN.
        times: The log of each step's predicted time, indexed by candidate and step. It starts as the analytic time.
        kinds: The kind of each step.
    """

    names: tuple[str, ...]
    values: NDArray[np.float32]
    times: Floats
    kinds: tuple[str, ...]

    def rows(self, names: Sequence[str]) -> NDArray[np.float32]:
        """Return a row for each step of each candidate, with these features as columns. A missing feature is NaN."""
        flat = self.values.reshape(self.times.size, len(self.names))
        padded = np.column_stack([flat, np.full(len(flat), np.nan, np.float32)])
        columns = {name: column for column, name in enumerate(self.names)}
        return padded[:, [columns.get(name, -1) for name in names]]

    def corrected(self, correction: Floats) -> FeatureTable:
        """Return the table with a correction added to the log time of each step."""
        return FeatureTable(self.names, self.values, self.times + correction.reshape(self.times.shape), self.kinds)

    def take(self, candidates: Sequence[int]) -> FeatureTable:
        """Return the table of the candidates at these indices."""
        return FeatureTable(self.names, self.values[list(candidates)], self.times[list(candidates)], self.kinds)

    def joined(self, other: FeatureTable) -> FeatureTable:
        """Return a table with this table's candidates and then the other's."""
        names = tuple(dict.fromkeys((*self.names, *other.names)))
        times = np.concatenate([self.times, other.times])
        values = np.concatenate([self.rows(names), other.rows(names)]).reshape(*times.shape, len(names))
        return FeatureTable(names, values, times, self.kinds)

    @property
    def totals(self) -> Floats:
        """The log of each candidate's total time."""
        return np.log(np.exp(self.times).sum(axis=1))  # type: ignore[no-any-return]


class FeatureExtractor:
    """Makes the feature tables of one workload. `cold` says whether its weights come from memory, not a cache."""

    def __init__(self, space: Space, cold: bool) -> None:
        self.space, self.cold = space, cold

    def __call__(self, candidates: Sequence[Knobs]) -> FeatureTable:
        """Return the features of the candidates. A feature that a step does not have is NaN."""
        costs = [self.space.costs(knobs) for knobs in candidates]
        steps = [
            {**self._context, f"is_{cost.kind}": 1, "slowdown": cost.cycles / least, "cycles": least, **cost.features}
            for step_costs in costs
            for cost, least in zip(step_costs, self._least_cycles, strict=True)
        ]
        names = tuple(dict.fromkeys(name for step in steps for name in step))
        values = np.array([[step.get(name, math.nan) for name in names] for step in steps], np.float32)
        times = np.log([[cost.cycles for cost in step_costs] for step_costs in costs])
        return FeatureTable(
            names, values.reshape(*times.shape, len(names)), times, tuple(cost.kind for cost in costs[0])
        )

    @functools.cached_property
    def _least_cycles(self) -> Sequence[float]:
        return self.space.least_cycles()

    @functools.cached_property
    def _context(self) -> dict[str, float]:
        """The features that all candidates of the workload share."""
        workload = self.space.workload
        op, size, hardware = workload.op, workload.size, workload.hardware
        cache = hardware.l2 * workload.threads
        return {
            "cold": self.cold,
            "lanes": hardware.vector.lanes,
            "intensity": op.flops(size) / max(op.bytes(size), 1),
            "operands_over_l2": op.bytes(size) / cache,
            "constants_over_l2": sum(spec.bytes_at(size) for spec in op.constants) / cache,
            "output_over_l2": op.output.bytes_at(size) / cache,
        }
