"""Candidates as numbers: a row of features for each step of each."""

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
    """Attributes:
    values: By candidate, step and feature. A feature that a step lacks is NaN.
    times: The log of each step's time by candidate and step, as far as it is known. It starts out analytic.
    kinds: Of the steps.
    """

    names: tuple[str, ...]
    values: NDArray[np.float32]
    times: Floats
    kinds: tuple[str, ...]

    def rows(self, names: Sequence[str]) -> NDArray[np.float32]:
        """A row for each step of each candidate, with these columns."""
        flat = self.values.reshape(self.times.size, len(self.names))
        padded = np.column_stack([flat, np.full(len(flat), np.nan, np.float32)])
        places = {name: place for place, name in enumerate(self.names)}
        return padded[:, [places.get(name, -1) for name in names]]

    def corrected(self, correction: Floats) -> FeatureTable:
        return FeatureTable(self.names, self.values, self.times + correction.reshape(self.times.shape), self.kinds)

    def take(self, candidates: Sequence[int]) -> FeatureTable:
        return FeatureTable(self.names, self.values[list(candidates)], self.times[list(candidates)], self.kinds)

    def joined(self, other: FeatureTable) -> FeatureTable:
        names = tuple(dict.fromkeys((*self.names, *other.names)))
        times = np.concatenate([self.times, other.times])
        values = np.concatenate([self.rows(names), other.rows(names)]).reshape(*times.shape, len(names))
        return FeatureTable(names, values, times, self.kinds)

    @property
    def totals(self) -> Floats:
        """The log of each candidate's time."""
        return np.log(np.exp(self.times).sum(axis=1))  # type: ignore[no-any-return]


class FeatureExtractor:
    """Makes the tables of one workload. `cold` says whether its weights come from memory."""

    def __init__(self, space: Space, cold: bool) -> None:
        self.space, self.cold = space, cold

    def __call__(self, candidates: Sequence[Knobs]) -> FeatureTable:
        costs = [self.space.costs(knobs) for knobs in candidates]
        steps = [
            {**self._context, f"is_{cost.kind}": 1, "slowdown": cost.cycles / best, "cycles": best, **cost.features}
            for each in costs
            for cost, best in zip(each, self._least_cycles, strict=True)
        ]
        names = tuple(dict.fromkeys(name for step in steps for name in step))
        values = np.array([[step.get(name, math.nan) for name in names] for step in steps], np.float32)
        times = np.log([[cost.cycles for cost in each] for each in costs])
        return FeatureTable(
            names, values.reshape(*times.shape, len(names)), times, tuple(cost.kind for cost in costs[0])
        )

    @functools.cached_property
    def _least_cycles(self) -> Sequence[float]:
        return self.space.least_cycles()

    @functools.cached_property
    def _context(self) -> dict[str, float]:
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
