"""A model's profile: which operators a request calls and how often, as plain data."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.errors import InputError
from tilewright.records import text
from tilewright.records.record import Key, canonical_json


@dataclass(frozen=True, kw_only=True)
class ProfileStep:
    """A step of a model's profile: all the calls of one operator at one size.

    Attributes:
        operator: The fields that identify the operator, or the step's name if it stays in torch.
        seconds: The time that all the calls took in torch when the model was traced.
        modules: The names of the modules that make the calls.
        reason: The reason that the step stays in torch, if it does.
    """

    operator: Mapping[str, Any] | str
    size: int = 1
    calls: int
    seconds: float
    modules: tuple[str, ...] = ()
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The steps of one model on one machine and thread count.

    Calls and seconds are counted per request, which is one pass over the examples that the model was tuned on.

    Attributes:
        hardware: The machine's hardware key.
        eager_seconds, tuned_seconds: The time of a whole request before and after tuning, if it was measured.
    """

    name: str
    hardware: str
    threads: int
    created: str
    steps: tuple[ProfileStep, ...]
    eager_seconds: float | None = None
    tuned_seconds: float | None = None

    def key_of(self, step: ProfileStep) -> Key | None:
        """Return the key of the step's records, or None if the step stays in torch."""
        if isinstance(step.operator, str):
            return None
        return Key(canonical_json(step.operator), step.size, self.hardware, self.threads)

    @functools.cached_property
    def keys(self) -> frozenset[Key]:
        """The record keys of all the steps that have one."""
        return frozenset(filter(None, map(self.key_of, self.steps)))

    @functools.cached_property
    def json(self) -> str:
        return canonical_json(self.to_dict())

    @property
    def id(self) -> str:
        """A hash of the profile's content."""
        return hashlib.sha256(self.json.encode()).hexdigest()[:24]

    def to_dict(self) -> dict[str, object]:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {**fields, "steps": [vars(step) for step in self.steps]}


def full_name(wanted: str, profiles: Iterable[Profile], source: str) -> str:
    """Return the name of the one model that `wanted` equals or is a part of, in any letter case.

    `source` names the database in error messages.
    """
    if not isinstance(wanted, str):
        raise InputError(f"model must be a name, not a {type(wanted).__name__}")
    names = sorted({profile.name for profile in profiles})
    if wanted in names:
        return wanted
    part = wanted.casefold()
    matches = [name for name in names if name.casefold() == part]
    if not matches:
        matches = [name for name in names if part in name.casefold()]
    if len(matches) == 1:
        return matches[0]
    if not names:
        raise InputError(f"there is no model in {source}; tune-model and tilewright.tune_model store one")
    listed = ", ".join(map(text.printable, matches or names))
    if matches:
        raise InputError(f"{wanted!r} is part of several models' names in {source}: {listed}")
    raise InputError(f"there is no model {wanted!r} in {source}, only: {listed}")
