"""Turns measured trials into the form that a cost model is trained on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.cost_model.features import FeatureExtractor, FeatureTable, Floats
from tilewright.records import Record
from tilewright.search_space.space import Knobs, Space

# A failed candidate counts as this many times slower than the slowest one that worked.
_FAILURE = 2.0
_FEWEST = 3


@dataclass(frozen=True)
class TrainingSet:
    """Measured candidates of one workload, whose times can be compared with each other.

    Attributes:
        times: The log of each candidate's time divided by the fastest time.
        failed: A mask that is 1 for each candidate that failed.
        weight: How much each of these candidates counts in training.
    """

    table: FeatureTable
    times: Floats
    failed: Floats
    weight: float = 1


def training_set(table: FeatureTable, costs: Sequence[float | None]) -> TrainingSet | None:
    """Return a training set, or None if there is too little to compare.

    `costs` are the candidates' times in any one unit, with None for a failure.
    """
    timed = [cost for cost in costs if cost]
    if not timed or len(costs) < _FEWEST:
        return None
    times = np.log([cost or _FAILURE * max(timed) for cost in costs])
    return TrainingSet(table, times - times.min(), np.array([not cost for cost in costs], float))


def cost_of(record: Record) -> float | None:
    """Return the kernel's time divided by torch's time, or None if the candidate failed."""
    return 1 / record.gain if record.gain else None


def training_sets_of(space: Space, records: Iterable[Record]) -> list[TrainingSet]:
    """Return a training set for each run among one workload's records. Times of different runs are never compared."""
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
    training_sets = []
    for (_, cold), trials in runs.items():
        candidates: list[Knobs] = [record.knobs for record in trials]
        training_sets.append(training_set(FeatureExtractor(space, cold)(candidates), list(map(cost_of, trials))))
    return list(filter(None, training_sets))
