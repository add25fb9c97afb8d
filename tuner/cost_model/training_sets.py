"""Measured searches in the form that a model is trained on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.cost_model.features import FeatureExtractor, FeatureTable, Floats
from tilewright.records import Record
from tilewright.search_space.space import Knobs, Space

# A failure counts as this much slower than the slowest that worked.
_FAILURE = 2.0
_FEWEST = 3


@dataclass(frozen=True)
class TrainingSet:
    """Candidates of one workload whose times are on one scale. `times` are logs, and 0 for the fastest."""

    table: FeatureTable
    times: Floats
    failed: Floats
    weight: float = 1


def training_set(table: FeatureTable, costs: Sequence[float | None]) -> TrainingSet | None:
    """`costs` are times in any one unit, and None for failures. Returns None if there is nothing to compare."""
    timed = [cost for cost in costs if cost]
    if not timed or len(costs) < _FEWEST:
        return None
    times = np.log([cost or _FAILURE * max(timed) for cost in costs])
    return TrainingSet(table, times - times.min(), np.array([not cost for cost in costs], float))


def cost_of(record: Record) -> float | None:
    """Its time over torch's."""
    return 1 / record.gain if record.gain else None


def training_sets_of(space: Space, records: Iterable[Record]) -> list[TrainingSet]:
    """One for each run among the records of one workload. Times of different runs are never compared."""
    runs: dict[tuple[str, bool], list[Record]] = {}
    for record in records:
        if (
            record.stage == "trial"
            and not record.disturbed
            and record.knobs_version == space.version
            and record.knobs in space
        ):
            runs.setdefault((record.run, record.cold), []).append(record)
            space.note(record.knobs, record.log)
    found = []
    for (_, cold), trials in runs.items():
        candidates: list[Knobs] = [record.knobs for record in trials]
        found.append(training_set(FeatureExtractor(space, cold)(candidates), list(map(cost_of, trials))))
    return list(filter(None, found))
