"""What the trials of one operator say about its knobs and its failures."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.records.record import Record


@dataclass(frozen=True)
class Influence:
    knob: str
    share: float  # of the variance in log time that this knob alone explains
    values: Sequence[tuple[int | str, int, float]]  # value, trials, and median time over the best trial's


def influences(trials: Sequence[Record]) -> list[Influence]:
    """The knobs that varied, most influential first. The share is ω², which takes off what as many
    groups would explain by chance. The search does not sample evenly, so it is a guide, not a proof."""
    timed = [(record, -math.log(record.gain)) for record in trials if record.gain]
    if not timed:
        return []
    costs = [cost for _, cost in timed]
    total, fastest, found = _squares(costs), min(costs), []
    for knob in dict.fromkeys(name for record, _ in timed for name in record.knobs):
        groups: dict[int | str, list[float]] = defaultdict(list)
        for record, cost in timed:
            groups[record.knobs.get(knob, "-")].append(cost)
        if 1 < len(groups) < len(costs) and total > 0:
            within = sum(map(_squares, groups.values()))
            chance = within / (len(costs) - len(groups))
            share = max(total - within - (len(groups) - 1) * chance, 0) / (total + chance)
            values = [(v, len(group), math.exp(statistics.median(group) - fastest)) for v, group in groups.items()]
            found.append(Influence(knob, share, sorted(values, key=lambda entry: entry[2])))
    return sorted(found, key=lambda influence: -influence.share)


def failures(history: Sequence[Record]) -> list[tuple[Record, int]]:
    """The latest example of each reason, and how often it came up."""
    failed = [record for record in history if record.status != "ok"]
    latest = {record.status: record for record in failed}
    return [(latest[status], count) for status, count in Counter(r.status for r in failed).most_common()]


def _squares(values: Sequence[float]) -> float:
    mean = statistics.fmean(values)
    return sum((value - mean) ** 2 for value in values)
