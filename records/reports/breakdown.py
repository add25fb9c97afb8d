"""Shows where a model's time goes, by combining its profile with the best records."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.errors import InputError
from tilewright.records import text
from tilewright.records.filters import Filter
from tilewright.records.profile import Profile, ProfileStep, full_name
from tilewright.records.record import Key, Record
from tilewright.records.reports import naming
from tilewright.records.store.store import Store


@dataclass(frozen=True, kw_only=True)
class Part:
    """A part of a model: one operator at one size, or a step that stays in torch.

    Calls and seconds are counted per request.

    Attributes:
        description: The operator in words.
        key: The key of the part's records, or None for a step that stays in torch.
        record: The best record, if the part was tuned.
        reason: The reason that the part runs in torch, if it does.
        torch_seconds: The part's time in torch.
        seconds: The lesser of the kernel's time and torch's time. If the record is disturbed, it is torch's time.
        left_to_win: The amount by which `seconds` exceeds the machine's limit, or all of `seconds` if no limit is
            known.
        share: The part's share of the whole model's `seconds`.
    """

    description: str
    modules: tuple[str, ...]
    calls: int
    key: Key | None
    record: Record | None
    reason: str | None
    torch_seconds: float
    seconds: float
    left_to_win: float
    share: float = 0

    @property
    def gain(self) -> float | None:
        return self.record.trusted_gain if self.record else None

    @property
    def roofline(self) -> float | None:
        return self.record.roofline if self.record else None


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """The time of each part of a model, on one machine and thread count.

    Attributes:
        parts: The parts that match the filter, in descending order of `left_to_win`.
        torch_seconds, seconds: The sums over all the model's parts, whether they match or not.
        eager_seconds, tuned_seconds: The time of a whole request before and after tuning, if it was measured.
    """

    name: str
    hardware: str
    threads: int
    parts: tuple[Part, ...]
    torch_seconds: float
    seconds: float
    eager_seconds: float | None
    tuned_seconds: float | None

    @property
    def gain(self) -> float | None:
        return self.torch_seconds / self.seconds if self.seconds else None


def breakdowns(database: Store, model: str | None, where: Filter) -> list[Breakdown]:
    """Return the breakdowns of one model, or of all models if `model` is None."""
    profiles = matching_profiles(database.profiles(), model, where, str(database.path))
    return [breakdown(database, profile, where) for profile in profiles]


def matching_profiles(profiles: list[Profile], model: str | None, where: Filter, source: str) -> list[Profile]:
    """Return the profiles of the named model on the matching machines. `source` names the database in errors."""
    if model is not None:
        name = full_name(model, profiles, source)
        profiles = [profile for profile in profiles if profile.name == name]
    matching = [profile for profile in profiles if where.admits_machine(profile.hardware, profile.threads)]
    if model is not None and not matching:
        machines = "; ".join(dict.fromkeys(text.machine(profile.hardware, profile.threads) for profile in profiles))
        raise InputError(text.printable(f"no machine matches the filter: {source} has {name} only for {machines}"))
    return matching


def breakdown(database: Store, profile: Profile, where: Filter) -> Breakdown:
    """Return the breakdown of one profile, with the times of the best records in the database."""
    parts = [_part(database, step, profile.key_of(step), where.run) for step in profile.steps]
    total = sum(part.seconds for part in parts)
    matching = _matching_parts(database, parts, where)
    shown = (dataclasses.replace(part, share=part.seconds / (total or 1)) for part in matching)
    return Breakdown(
        name=profile.name,
        hardware=profile.hardware,
        threads=profile.threads,
        parts=tuple(sorted(shown, key=lambda part: (-part.left_to_win, -part.seconds))),
        torch_seconds=sum(part.torch_seconds for part in parts),
        seconds=total,
        # These times were measured with the best kernels of all runs, so they say nothing about a single run.
        eager_seconds=None if where.run else profile.eager_seconds,
        tuned_seconds=None if where.run else profile.tuned_seconds,
    )


def _part(database: Store, step: ProfileStep, key: Key | None, run: str | None) -> Part:
    """Return one step's row of the breakdown. Its time is that of its best kernel or of torch, whichever is less."""
    record = next(iter(database.standings(key, run)), None) if key else None
    torch_seconds, seconds, roofline_seconds = step.seconds, step.seconds, 0.0
    reason = "it is not tuned yet" if key else step.reason
    if record and record.disturbed:  # Disturbed times show neither a gain nor a loss.
        reason = None
    elif record and record.seconds and record.baseline_seconds:
        torch_seconds, kernel_seconds = step.calls * record.baseline_seconds, step.calls * record.seconds
        seconds, roofline_seconds = min(torch_seconds, kernel_seconds), kernel_seconds * (record.roofline or 0)
        reason = "torch is faster" if torch_seconds < kernel_seconds else None
    if isinstance(step.operator, str):
        description = naming.step_in_words(step.operator)
    else:
        description = naming.in_words(step.operator, step.size)
    return Part(
        description=description,
        modules=step.modules,
        calls=step.calls,
        key=key,
        record=record,
        reason=reason,
        torch_seconds=torch_seconds,
        seconds=seconds,
        left_to_win=max(seconds - roofline_seconds, 0),
    )


def _matching_parts(database: Store, parts: Iterable[Part], where: Filter) -> Iterable[Part]:
    """Return the parts that match the filter.

    All conditions but hardware and threads are about records, so a part with no record meets none of them.
    """
    if where == Filter(hardware=where.hardware, threads=where.threads):
        return parts
    keys = set(database.keys(where)) if "ok" in where.statuses else set()
    return [part for part in parts if part.key in keys and part.record and part.record.stage in where.stages]
