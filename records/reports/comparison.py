"""Compares the best records of two databases or runs."""

from __future__ import annotations

import dataclasses
import math
import os
from dataclasses import dataclass

from tilewright.errors import InputError
from tilewright.records.filters import EVERYTHING, Filter
from tilewright.records.profile import Profile
from tilewright.records.record import Key, Record
from tilewright.records.reports.breakdown import Breakdown, Part, breakdown, matching_profiles
from tilewright.records.store.store import Store


@dataclass(frozen=True)
class Difference:
    """The change in the best record of one operator, size, machine and thread count.

    Attributes:
        verdict: The verdict is slower, faster, noise, broken (no candidate works any more), added, removed, or
            incomparable (one side was disturbed, or one was timed on cold weights and the other on warm).
        ratio: The new time divided by the old time.
        relative: The same ratio, with each time first divided by torch's time in its own run.
        margin: The relative change that both ratios must exceed to count as more than noise.
        part: The operator's part in the model, if a model was named. It comes from the new side, or else from the old.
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
    """Compare the best records of two databases, or of runs within them.

    Changes under `threshold` always count as noise. If a `model` is named, only its operators are compared, in
    descending order of the time that is left to win.
    """
    if not 0 <= threshold < math.inf:
        raise InputError(f"threshold must be a share such as 0.05, not {threshold!r}")
    if where.status or where.stage:
        raise InputError("diff compares best records, so it takes no status or stage")
    before, after = _side(old, where, old_run), _side(new, where, new_run)
    differences = []
    for key in before | after:
        old_best, new_best = before.get(key), after.get(key)
        if old_best and new_best:
            differences.append(_compare(key, old_best, new_best, threshold))
        elif new_best:
            differences.append(Difference(key, None, new_best, "added"))
        elif old_best:
            differences.append(Difference(key, old_best, None, "broken" if key in after else "removed"))
    if model is None:
        return differences
    by_key = {difference.key: difference for difference in differences}
    in_model: list[Difference] = []
    for sides in model_sides(old, new, where, old_run, new_run, model):
        parts = {part.key: part for side in sides for part in side.parts if part.key and part.record}
        keys = sorted(parts.keys() & by_key.keys(), key=lambda key: (-parts[key].left_to_win, key.operator, key.size))
        in_model += [dataclasses.replace(by_key[key], part=parts[key]) for key in keys]
    return in_model


def model_sides(
    old: str | os.PathLike[str],
    new: str | os.PathLike[str],
    where: Filter,
    old_run: str | None,
    new_run: str | None,
    model: str,
) -> list[tuple[Breakdown, Breakdown]]:
    """Return a model's old and new breakdown on each machine.

    If only one database has the model's profile, that profile is used for both sides.
    """
    with Store(old) as before, Store(new) as after:
        old_profiles, new_profiles = before.profiles(), after.profiles()
        source = " or ".join(dict.fromkeys(str(database.path) for database in (before, after)))
        matching = matching_profiles([*old_profiles, *new_profiles], model, where, source)
        pairs = []
        for profile in {_identity(profile): profile for profile in matching}.values():
            old_where = dataclasses.replace(where, run=old_run or where.run)
            new_where = dataclasses.replace(where, run=new_run or where.run)
            old_side = breakdown(before, _counterpart(profile, old_profiles), old_where)
            new_side = breakdown(after, _counterpart(profile, new_profiles), new_where)
            pairs.append((old_side, new_side))
        return pairs


def _identity(profile: Profile) -> tuple[str, str, int]:
    return profile.name, profile.hardware, profile.threads


def _counterpart(profile: Profile, stored: list[Profile]) -> Profile:
    """Return the stored profile of the same model and machine, or else `profile` without its end-to-end times."""
    for candidate in stored:
        if _identity(candidate) == _identity(profile):
            return candidate
    return dataclasses.replace(profile, eager_seconds=None, tuned_seconds=None)


def _side(db: str | os.PathLike[str], where: Filter, run: str | None) -> dict[Key, Record | None]:
    """Return the best record of each matching key in one database, or None for a key with no working candidate."""
    with Store(db) as database:
        if run is not None:
            runs = {stored_run.run for _, stored_run in database.runs(Filter(run=run))}
            if len(runs) != 1:
                raise InputError(f"{database.path} has {'several runs' if runs else 'no run'} with the id {run!r}")
            where = dataclasses.replace(where, run=run)
        return {key: next(iter(database.standings(key, where.run)), None) for key in database.keys(where)}


def _compare(key: Key, old: Record, new: Record, threshold: float) -> Difference:
    """Decide whether the new record is slower than the old one, faster, or within the noise.

    A busy machine slows torch too and spares some samples, and a new torch changes the baseline alone. So a change
    counts only if it shows in the median, relative to torch, and in the fastest sample. The margin is about a 99%
    interval for the ratio of two medians.
    """
    assert old.seconds and new.seconds and old.gain and new.gain
    if old.cold != new.cold or old.disturbed or new.disturbed:
        return Difference(key, old, new, "incomparable")
    ratio, relative = new.seconds / old.seconds, old.gain / new.gain
    uncertainties = (2.4 * (record.spread or 0) / math.sqrt(len(record.samples)) for record in (old, new))
    margin = max(threshold, math.hypot(*uncertainties))
    fastest = min(new.samples) / min(old.samples)
    if min(ratio, relative) > 1 + margin and fastest > 1 + threshold:
        verdict = "slower"
    elif max(ratio, relative) < 1 / (1 + margin) and fastest < 1 / (1 + threshold):
        verdict = "faster"
    else:
        verdict = "noise"
    return Difference(key, old, new, verdict, ratio, relative, margin)
