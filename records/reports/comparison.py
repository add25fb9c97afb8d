"""The best records of two databases or runs, side by side."""

from __future__ import annotations

import dataclasses
import math
import os
from dataclasses import dataclass

from tilewright.errors import InputError
from tilewright.records.filters import EVERYTHING, Filter
from tilewright.records.profile import Profile
from tilewright.records.record import Key, Record
from tilewright.records.reports.breakdown import Breakdown, Part, breakdown, chosen
from tilewright.records.store.store import Store


@dataclass(frozen=True)
class Difference:
    """One operator, size, machine and thread count.

    Attributes:
        verdict: slower, faster, noise, broken (no candidate works any more), added, removed, or
            incomparable (one side was disturbed, or timed on cold weights and the other on warm).
        ratio: The new time over the old.
        relative: The same, with each time taken relative to torch's in its own run.
        margin: The change that both must exceed to count.
        part: Its place in the model, if one was named: on the new side, or else on the old.
    """

    key: Key
    old: Record | None
    new: Record | None
    verdict: str
    ratio: float | None = None
    relative: float | None = None
    margin: float | None = None
    part: Part | None = None

    @property
    def regression(self) -> bool:
        return self.verdict in ("slower", "broken")


def diff(
    old: str | os.PathLike[str],
    new: str | os.PathLike[str],
    where: Filter = EVERYTHING,
    *,
    old_run: str | None = None,
    new_run: str | None = None,
    threshold: float = 0.05,
    model: str | None = None,
) -> list[Difference]:
    """Compare two databases, or runs within them. Changes under `threshold` are always noise. With the name of
    a `model`, only its operators are compared, and the one with the most left to win comes first."""
    if not 0 <= threshold < math.inf:
        raise InputError(f"threshold must be a share such as 0.05, not {threshold!r}")
    if where.status or where.stage:
        raise InputError("diff compares best records, so it takes no status or stage")
    before, after = _side(old, where, old_run), _side(new, where, new_run)
    differences = []
    for key in before | after:
        a, b = before.get(key), after.get(key)
        if a and b:
            differences.append(_compare(key, a, b, threshold))
        elif a or b:
            differences.append(Difference(key, a, b, "added" if b else "broken" if key in after else "removed"))
    if model is None:
        return differences
    by_key, placed = {difference.key: difference for difference in differences}, []
    for sides in model_sides(old, new, where, old_run, new_run, model):
        parts = {part.key: part for side in sides for part in side.parts if part.key and part.record}
        for key in sorted(
            parts.keys() & by_key.keys(), key=lambda key: (-parts[key].left_to_win, key.operator, key.size)
        ):
            placed.append(dataclasses.replace(by_key[key], part=parts[key]))
    return placed


def model_sides(
    old: str | os.PathLike[str],
    new: str | os.PathLike[str],
    where: Filter,
    old_run: str | None,
    new_run: str | None,
    model: str,
) -> list[tuple[Breakdown, Breakdown]]:
    """A model before and after, on each machine. A side that does not remember it borrows the other's profile."""
    with Store(old) as before, Store(new) as after:
        stored = before.profiles(), after.profiles()
        place = " or ".join(dict.fromkeys(str(database.path) for database in (before, after)))
        pairs = []
        for profile in {_slot(each): each for each in chosen([*stored[0], *stored[1]], model, where, place)}.values():
            borrowed = dataclasses.replace(profile, eager_seconds=None, tuned_seconds=None)
            first, second = (next((p for p in own if _slot(p) == _slot(profile)), borrowed) for own in stored)
            pairs.append(
                (
                    breakdown(before, first, dataclasses.replace(where, run=old_run or where.run)),
                    breakdown(after, second, dataclasses.replace(where, run=new_run or where.run)),
                )
            )
        return pairs


def _slot(profile: Profile) -> tuple[str, str, int]:
    return profile.name, profile.hardware, profile.threads


def _side(db: str | os.PathLike[str], where: Filter, run: str | None) -> dict[Key, Record | None]:
    with Store(db) as database:
        if run is not None:
            runs = {found.run for _, found in database.runs(Filter(run=run))}
            if len(runs) != 1:
                raise InputError(f"{database.path} has {'several runs' if runs else 'no run'} with the id {run!r}")
            where = dataclasses.replace(where, run=run)
        return {key: next(iter(database.standings(key, where.run)), None) for key in database.keys(where)}


def _compare(key: Key, old: Record, new: Record, threshold: float) -> Difference:
    """A busy machine slows torch too and spares some samples, and a new torch changes the baseline
    alone. So a change counts only if it shows in the median, relative to torch, and in the fastest
    sample. The margin is about a 99% interval for the ratio of two medians."""
    assert old.seconds and new.seconds and old.gain and new.gain
    if old.cold != new.cold or old.disturbed or new.disturbed:
        return Difference(key, old, new, "incomparable")
    ratio, relative = new.seconds / old.seconds, old.gain / new.gain
    margin = max(threshold, math.hypot(*(2.4 * (r.spread or 0) / math.sqrt(len(r.samples)) for r in (old, new))))
    fastest = min(new.samples) / min(old.samples)
    slower = min(ratio, relative) > 1 + margin and fastest > 1 + threshold
    faster = max(ratio, relative) < 1 / (1 + margin) and fastest < 1 / (1 + threshold)
    return Difference(key, old, new, "slower" if slower else "faster" if faster else "noise", ratio, relative, margin)
