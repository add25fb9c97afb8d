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
class Step:
    """All calls of one operator at one size.

    Attributes:
        operator: The fields of its key or, for a step that stays in torch, a text.
        seconds: What all its calls took in torch, when the model was traced.
        reason: Why it stays in torch.
    """

    operator: Mapping[str, Any] | str
    size: int = 1
    calls: int
    seconds: float
    modules: tuple[str, ...] = ()
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Calls and seconds are those of a request: one pass over the examples that the model was tuned on.

    Attributes:
        hardware: A hardware key.
        eager_seconds, tuned_seconds: A whole request before and after tuning, if that was measured.
    """

    name: str
    hardware: str
    threads: int
    created: str
    steps: tuple[Step, ...]
    eager_seconds: float | None = None
    tuned_seconds: float | None = None

    def key_of(self, step: Step) -> Key | None:
        if isinstance(step.operator, str):
            return None
        return Key(canonical_json(step.operator), step.size, self.hardware, self.threads)

    @functools.cached_property
    def keys(self) -> frozenset[Key]:
        return frozenset(filter(None, map(self.key_of, self.steps)))

    @functools.cached_property
    def json(self) -> str:
        return canonical_json(self.to_dict())

    @property
    def id(self) -> str:
        return hashlib.sha256(self.json.encode()).hexdigest()[:24]

    def to_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {**own, "steps": [vars(step) for step in self.steps]}


def full_name(wanted: str, profiles: Iterable[Profile], place: str) -> str:
    """The one model's name that is `wanted` or else contains it, in any letter case."""
    if not isinstance(wanted, str):
        raise InputError(f"model must be a name, not a {type(wanted).__name__}")
    names = sorted({profile.name for profile in profiles})
    if wanted in names:
        return wanted
    part = wanted.casefold()
    found = [name for name in names if name.casefold() == part] or [name for name in names if part in name.casefold()]
    if len(found) == 1:
        return found[0]
    if not names:
        raise InputError(f"there is no model in {place}; tune-model and tilewright.tune_model store one")
    listed = ", ".join(map(text.printable, found or names))
    if found:
        raise InputError(f"{wanted!r} is part of several models' names in {place}: {listed}")
    raise InputError(f"there is no model {wanted!r} in {place}, only: {listed}")
