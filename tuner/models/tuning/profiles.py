"""Stores what tracing found out about a model, so that `records --model` can say where its time goes."""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tilewright.models.tuning.profiling import Site
from tilewright.records import limits
from tilewright.records.profile import Profile, ProfileStep
from tilewright.records.record import hardware_key, now
from tilewright.records.store.store import Store
from tilewright.search.session import Session, TuningTask
from tilewright.search_space.operators.base import Operator


def name_of(model: object, name: str | None = None) -> str:
    """Return the model's name in the records, which is `name` if there is one."""
    return _storable(name or getattr(model, "name_or_path", None) or type(model).__name__)


def remember(
    session: Session,
    name: str,
    ops: Mapping[Operator, Site],
    sites: Sequence[Site],
    calls: Mapping[TuningTask, int],
    skipped: Mapping[str, str],
) -> Profile | None:
    """Store a profile for each kind of machine in the session, and return the one for the session's own hardware.

    A profile needs no record, so it can be stored before the search, and then an interrupted run has it too.
    """
    steps = (*_operators(ops, calls), *_left_to_torch(ops, sites, skipped))
    here = hardware_key(session.hardware.to_dict())
    profile = _within_limit(Profile(name=name, hardware=here, threads=session.threads, created=now(), steps=steps))
    if profile is None:
        warnings.warn(f"{name} has too many distinct steps ({len(steps)}) for the records to remember it", stacklevel=2)
        return None
    machines = {(hardware_key(node.hardware.to_dict()), node.threads) for node in session.fleet.nodes}
    machines.add((here, session.threads))
    session.database.add(dataclasses.replace(profile, hardware=key, threads=count) for key, count in sorted(machines))
    return profile


def add_timings(db: Path, profile: Profile, eager_seconds: float, tuned_seconds: float) -> None:
    """Store the profile again, with the measured times of one pass over all the model's examples."""
    timed = dataclasses.replace(
        profile, created=now(), eager_seconds=float(eager_seconds), tuned_seconds=float(tuned_seconds)
    )
    with Store(db, write=True) as database:
        database.add([timed])


def _operators(ops: Mapping[Operator, Site], calls: Mapping[TuningTask, int]) -> Iterator[ProfileStep]:
    """Yield a step for each size of each operator. torch's time for all sizes is divided by their work."""
    for op, site in ops.items():
        counts = {task.size: count for task, count in calls.items() if task.op == op}
        work = sum(size * count for size, count in counts.items())
        for size, count in counts.items():
            seconds = site.seconds * size * count / work
            yield ProfileStep(
                operator=json.loads(op.key), size=size, calls=count, seconds=seconds, modules=_modules(site)
            )


def _left_to_torch(
    ops: Mapping[Operator, Site], sites: Sequence[Site], skipped: Mapping[str, str]
) -> Iterator[ProfileStep]:
    tuned = set(map(id, ops.values()))
    for site in sites:
        reason = site.reason or skipped.get(site.text)
        if reason and id(site) not in tuned:
            yield ProfileStep(
                operator=_storable(site.text),
                calls=site.calls.total(),
                seconds=float(site.seconds),
                modules=_modules(site),
                reason=_storable(reason.partition("\n")[0]),
            )


def _within_limit(profile: Profile) -> Profile | None:
    """Shrink the profile to the size that the records allow, or return None if it cannot be.

    The lists of modules are what grows with a model, so the longest are halved. Some room is kept for the timings and
    for other machines' names.
    """
    while len(profile.json) > limits.PROFILE_BYTES * 0.95:
        most = max(len(step.modules) for step in profile.steps) // 2
        if most == 0:
            return None
        steps = tuple(dataclasses.replace(step, modules=step.modules[:most]) for step in profile.steps)
        profile = dataclasses.replace(profile, steps=steps)
    return profile


def _modules(site: Site) -> tuple[str, ...]:
    return tuple(map(_storable, site.modules))


def _storable(value: object) -> str:
    """Return the value as text that the records can hold. A path may have bytes that are not UTF-8."""
    return str(value).encode(errors="backslashreplace").decode()[: limits.NAME_CHARACTERS]
