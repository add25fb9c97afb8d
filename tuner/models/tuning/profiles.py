"""Stores what tracing found out about a model, so that `records --model` can say where its time goes."""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.models.tuning.profiling import Site
from tilewright.records import limits
from tilewright.records.profile import Profile, Step
from tilewright.records.record import hardware_key, now
from tilewright.records.store.store import Store
from tilewright.search.session import Session, TuningTask
from tilewright.search_space.operators.base import Operator


def name_of(model: Any, given: str | None = None) -> str:
    return _storable(given or getattr(model, "name_or_path", None) or type(model).__name__)


def remember(
    session: Session,
    name: str,
    ops: Mapping[Operator, Site],
    sites: Sequence[Site],
    calls: Mapping[TuningTask, int],
    skipped: Mapping[str, str],
) -> Profile | None:
    """Store a profile for each kind of machine in the session, and return that of its own. It needs no record, so
    it can come before the search, and then an interrupted run has it too."""
    steps = (*_operators(ops, calls), *_left_to_torch(ops, sites, skipped))
    own = hardware_key(session.hardware.to_dict())
    profile = _within_limit(Profile(name=name, hardware=own, threads=session.threads, created=now(), steps=steps))
    if profile is None:
        warnings.warn(f"{name} has too many distinct steps ({len(steps)}) for the records to remember it", stacklevel=2)
        return None
    machines = {(own, session.threads)} | {(hardware_key(n.hardware.to_dict()), n.threads) for n in session.fleet.nodes}
    session.database.add(dataclasses.replace(profile, hardware=key, threads=count) for key, count in sorted(machines))
    return profile


def add_timings(db: Path, profile: Profile, eager_seconds: float, tuned_seconds: float) -> None:
    """Store the profile again, with the measured times of one pass over all the model's examples."""
    timings = {"eager_seconds": float(eager_seconds), "tuned_seconds": float(tuned_seconds)}
    with Store(db, write=True) as database:
        database.add([dataclasses.replace(profile, created=now(), **timings)])  # type: ignore[arg-type]


def _operators(ops: Mapping[Operator, Site], calls: Mapping[TuningTask, int]) -> Iterator[Step]:
    """torch was timed on all sizes of an operator together, so its time is divided by their work."""
    for op, site in ops.items():
        counts = {task.size: count for task, count in calls.items() if task.op == op}
        work = sum(size * count for size, count in counts.items())
        for size, count in counts.items():
            seconds = site.seconds * size * count / work
            yield Step(operator=json.loads(op.key), size=size, calls=count, seconds=seconds, modules=_modules(site))


def _left_to_torch(ops: Mapping[Operator, Site], sites: Sequence[Site], skipped: Mapping[str, str]) -> Iterator[Step]:
    tuned = set(map(id, ops.values()))
    for site in sites:
        reason = site.make if isinstance(site.make, str) else skipped.get(site.text)
        if reason and id(site) not in tuned:
            yield Step(
                operator=_storable(site.text),
                calls=site.calls.total(),
                seconds=float(site.seconds),
                modules=_modules(site),
                reason=_storable(reason.partition("\n")[0]),
            )


def _within_limit(profile: Profile) -> Profile | None:
    """Lists of modules are what grows with a model, so the longest are halved. Some room is kept for the timings and
    for other machines' names."""
    while len(profile.json) > limits.PROFILE_BYTES * 0.95:
        if not (most := max(len(step.modules) for step in profile.steps) // 2):
            return None
        steps = tuple(dataclasses.replace(step, modules=step.modules[:most]) for step in profile.steps)
        profile = dataclasses.replace(profile, steps=steps)
    return profile


def _modules(site: Site) -> tuple[str, ...]:
    return tuple(map(_storable, site.modules))


def _storable(value: object) -> str:
    """A path may hold bytes that are not UTF-8."""
    return str(value).encode(errors="backslashreplace").decode()[: limits.NAME_CHARACTERS]
