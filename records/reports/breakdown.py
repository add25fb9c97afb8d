"""Where a model's time goes: its profile, priced with the best records."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.errors import InputError
from tilewright.records import text
from tilewright.records.filters import Filter
from tilewright.records.profile import Profile, Step, full_name
from tilewright.records.record import Key, Record
from tilewright.records.reports import naming
from tilewright.records.store.store import Store


@dataclass(frozen=True, kw_only=True)
class Part:
    """One operator at one size, or a step that stays in torch. Calls and seconds are those of a request.

    Attributes:
        description: The operator in words.
        key: None for a step that stays in torch.
        record: The best one, if it was tuned.
        reason: Why it runs in torch, if it does.
        torch_seconds: Its time in torch.
        seconds: Its time now: the kernel's or torch's, whichever is less. With a disturbed record it is torch's.
        left_to_win: How far `seconds` lies above the machine's limit; all of it, if no limit is known.
        share: `seconds` as a share of the whole model's.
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
    """A model on one machine and thread count.

    Attributes:
        parts: Those that the filter admits, the one with the most left to win first.
        torch_seconds, seconds: The sums over all its parts, admitted or not.
        eager_seconds, tuned_seconds: A whole request as it was measured after tuning, if it was.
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
    """Those of one model, or with None of all."""
    profiles = chosen(database.profiles(), model, where, str(database.path))
    return [breakdown(database, profile, where) for profile in profiles]


def chosen(profiles: list[Profile], model: str | None, where: Filter, place: str) -> list[Profile]:
    if model is not None:
        name = full_name(model, profiles, place)
        profiles = [profile for profile in profiles if profile.name == name]
    found = [profile for profile in profiles if where.admits_machine(profile.hardware, profile.threads)]
    if model is not None and not found:
        machines = "; ".join(dict.fromkeys(text.machine(each.hardware, each.threads) for each in profiles))
        raise InputError(text.printable(f"no machine matches the filter: {place} has {name} only for {machines}"))
    return found


def breakdown(database: Store, profile: Profile, where: Filter) -> Breakdown:
    parts = [_part(database, step, profile.key_of(step), where.run) for step in profile.steps]
    total = sum(part.seconds for part in parts)
    shown = (dataclasses.replace(p, share=p.seconds / (total or 1)) for p in _admitted(database, parts, where))
    return Breakdown(
        name=profile.name,
        hardware=profile.hardware,
        threads=profile.threads,
        parts=tuple(sorted(shown, key=lambda part: (-part.left_to_win, -part.seconds))),
        torch_seconds=sum(part.torch_seconds for part in parts),
        seconds=total,
        # They were measured with the best kernels of all runs.
        eager_seconds=None if where.run else profile.eager_seconds,
        tuned_seconds=None if where.run else profile.tuned_seconds,
    )


def _part(database: Store, step: Step, key: Key | None, run: str | None) -> Part:
    record = next(iter(database.standings(key, run)), None) if key else None
    torch_seconds, seconds, limit = step.seconds, step.seconds, 0.0
    reason = "it is not tuned yet" if key else step.reason
    if record and record.disturbed:  # its times show neither a gain nor a loss
        reason = None
    elif record and record.seconds and record.baseline_seconds:
        torch_seconds, kernel_seconds = step.calls * record.baseline_seconds, step.calls * record.seconds
        seconds, limit = min(torch_seconds, kernel_seconds), kernel_seconds * (record.roofline or 0)
        reason = "torch is faster" if torch_seconds < kernel_seconds else None
    operator = step.operator
    return Part(
        description=naming.step_in_words(operator)
        if isinstance(operator, str)
        else naming.in_words(operator, step.size),
        modules=step.modules,
        calls=step.calls,
        key=key,
        record=record,
        reason=reason,
        torch_seconds=torch_seconds,
        seconds=seconds,
        left_to_win=max(seconds - limit, 0),
    )


def _admitted(database: Store, parts: Iterable[Part], where: Filter) -> Iterable[Part]:
    """The other conditions are about records, so a part with none meets none of them."""
    if where == Filter(hardware=where.hardware, threads=where.threads):
        return parts
    keys = set(database.keys(where)) if "ok" in where.statuses else set()
    return [part for part in parts if part.key in keys and part.record and part.record.stage in where.stages]
