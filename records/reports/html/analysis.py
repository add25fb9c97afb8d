"""Works out what the trials of one operator say about its knobs and its failures."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.records.record import Record


@dataclass(frozen=True)
class Influence:
    """The effect of one knob on the time.

    Attributes:
        share: The share of the variance in log time that this knob alone explains.
        values: Each value of the knob, its number of trials, and their median time divided by the best trial's time.
    """

    knob: str
    share: float
    values: Sequence[tuple[int | str, int, float]]


def influences(trials: Sequence[Record]) -> list[Influence]:
    """Return the influence of each knob that varied, with the most influential first.

    The share is the effect size ω², which discounts what the same number of groups would explain by chance. The search
    does not sample evenly, so the share is a guide, not a proof.
    """
    timed = [(record, -math.log(record.gain)) for record in trials if record.gain]
    if not timed:
        return []
    costs = [cost for _, cost in timed]
    total, fastest = _squares(costs), min(costs)
    results = []
    for knob in dict.fromkeys(name for record, _ in timed for name in record.knobs):
        groups: dict[int | str, list[float]] = defaultdict(list)
        for record, cost in timed:
            groups[record.knobs.get(knob, "-")].append(cost)
        if 1 < len(groups) < len(costs) and total > 0:
            within = sum(map(_squares, groups.values()))
            chance = within / (len(costs) - len(groups))
            share = max(total - within - (len(groups) - 1) * chance, 0) / (total + chance)
            values = [
                (value, len(group), math.exp(statistics.median(group) - fastest)) for value, group in groups.items()
            ]
            results.append(Influence(knob, share, sorted(values, key=lambda entry: entry[2])))
    return sorted(results, key=lambda influence: -influence.share)


def failures(history: Sequence[Record]) -> list[tuple[Record, int]]:
    """Return the latest record of each failing status with the number of such records, the most frequent first."""
    failed = [record for record in history if record.status != "ok"]
    latest = {record.status: record for record in failed}
    return [(latest[status], count) for status, count in Counter(r.status for r in failed).most_common()]


def _squares(values: Sequence[float]) -> float:
    """Return the sum of the squared deviations from the mean."""
    mean = statistics.fmean(values)
    return sum((value - mean) ** 2 for value in values)
