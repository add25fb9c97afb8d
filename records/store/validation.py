"""Checks that records and profiles are well formed. Everything that enters or leaves a database is checked."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from tilewright.errors import InputError
from tilewright.records import limits
from tilewright.records.profile import Profile, ProfileStep
from tilewright.records.record import FIELDS, RUN_FIELDS, STAGES, STATUSES, Record, Run

_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00", re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")
_FLOATS = ("peak_flops", "bandwidth", "seconds", "baseline_seconds", "error", "predicted")


def _is_text(value: object, longest: int = limits.NAME_CHARACTERS) -> bool:
    return type(value) is str and len(value) <= longest and (value.isascii() or not _SURROGATE.search(value))


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_positive(value: object) -> bool:
    return type(value) is float and 1e-30 < value < 1e30


def _is_none_or_positive(value: object) -> bool:
    return value is None or _is_positive(value)


def _is_json(value: object) -> bool:
    """Return whether the value is JSON data with valid texts and finite numbers."""
    if isinstance(value, Mapping):
        return all(_is_text(name) and _is_json(item) for name, item in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    if isinstance(value, str):
        return _is_text(value, limits.LINE_BYTES)
    return value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _object_with(*names: str) -> Callable[[object], bool]:
    """Return a test for a JSON object that has a text under each of these names."""
    return lambda value: (
        isinstance(value, Mapping) and all(_is_text(value.get(name)) for name in names) and _is_json(value)
    )


def _is_knobs(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        _is_text(name) and (_is_count(item) or _is_text(item)) for name, item in value.items()
    )


# For each field, a test of its value, and the words in which an error message says what the value must be.
Rules = dict[str, tuple[Callable[[Any], bool], str]]

_RULES: Rules = {
    "run": (lambda value: _is_text(value, 64) and bool(value), "a short text"),
    "name": (
        lambda value: value is None or _is_text(value),
        f"null or a text of at most {limits.NAME_CHARACTERS} characters",
    ),
    "operator": (_object_with("family"), "an object with a family"),
    "hardware": (_object_with("model", "isa"), "an object with a model and an isa"),
    "threads": (
        lambda value: _is_count(value) and 1 <= value <= limits.THREADS,
        f"an integer from 1 to {limits.THREADS}",
    ),
    "versions": (lambda value: _object_with()(value) and all(map(_is_text, value.values())), "an object of texts"),
    "cold": (lambda value: type(value) is bool, "true or false"),
    "inputs": (_is_text, "a text"),
    "created": (
        lambda value: _is_text(value) and bool(_TIME.fullmatch(value)),
        "a time such as 2026-01-31T12:00:00.000000+00:00",
    ),
    "stage": (STAGES.__contains__, " or ".join(STAGES)),
    "status": (STATUSES.__contains__, f"one of {', '.join(STATUSES)}"),
    "knobs": (_is_knobs, "an object of counts and texts"),
    "samples": (lambda value: type(value) is tuple and all(map(_is_positive, value)), "a list of positive numbers"),
    "error": (
        lambda value: value is None or (type(value) is float and 0 <= value < math.inf),
        "null or a number from 0",
    ),
    "log": (
        lambda value: _is_text(value, limits.LOG_CHARACTERS),
        f"a text of at most {limits.LOG_CHARACTERS} characters",
    ),
    **dict.fromkeys(("size", "knobs_version", "flops", "bytes"), (_is_count, "an integer from 0")),
    **{name: (_is_none_or_positive, "null or a positive number") for name in _FLOATS if name != "error"},
}
_MEASUREMENT_FIELDS = FIELDS[len(RUN_FIELDS) :]
_PROFILE_RULES: Rules = {
    "name": (lambda value: _is_text(value) and bool(value), f"a text of 1 to {limits.NAME_CHARACTERS} characters"),
    "hardware": (lambda value: _is_text(value, 3 * limits.NAME_CHARACTERS), "a text"),
    "threads": _RULES["threads"],
    "created": _RULES["created"],
    "steps": (lambda value: type(value) is tuple, "a list"),
    **dict.fromkeys(("eager_seconds", "tuned_seconds"), _RULES["seconds"]),
}
_STEP_RULES: Rules = {
    "operator": (lambda value: _is_text(value) or _object_with("family")(value), "a text, or an object with a family"),
    **dict.fromkeys(("size", "calls"), _RULES["size"]),
    "seconds": (lambda value: type(value) is float and 0 <= value < 1e30, "a number from 0"),
    "modules": (lambda value: type(value) is tuple and all(map(_is_text, value)), "a list of texts"),
    "reason": _RULES["name"],
}


def _check(subject: object, names: Iterable[str], rules: Rules = _RULES, owner: str = "") -> None:
    for name in names:
        accepts, wanted = rules[name]
        if not accepts(value := getattr(subject, name)):
            raise InputError(f"{owner}{name} must be {wanted}, not {str(value)[:60]!r}")


def check_run(run: Run) -> None:
    """Check the fields that a run's records share. It is enough to do so once for all of them."""
    _check(run, RUN_FIELDS)


def check_measurement(record: Record) -> None:
    """Check the fields of a record that it does not share with its run."""
    _check(record, _MEASUREMENT_FIELDS)
    timed = [bool(record.seconds), bool(record.samples), bool(record.baseline_seconds)]
    if not (all(timed) if record.status == "ok" else not any(timed)):
        raise InputError("seconds, samples and baseline_seconds must be given if, and only if, the status is ok")


def check_profile(profile: Profile) -> None:
    _check(profile, _PROFILE_RULES, _PROFILE_RULES, "the model's ")
    for number, step in enumerate(profile.steps, 1):
        _check(step, _STEP_RULES, _STEP_RULES, f"in the model's step {number}, ")
    if len(profile.json) > limits.PROFILE_BYTES:
        raise InputError(f"the model's profile is longer than {limits.PROFILE_BYTES >> 10} KiB")


def profile_from_json(data: Any) -> Profile:
    """Return the checked profile that this JSON data describes."""
    _check_fields(data, _PROFILE_RULES, " of the model")
    steps = tuple(map(_step_from_json, data["steps"])) if isinstance(data["steps"], list) else data["steps"]
    floats = {name: _float(data[name]) for name in ("eager_seconds", "tuned_seconds")}
    profile = Profile(**{**data, **floats, "steps": steps, "created": _utc(data["created"])})
    check_profile(profile)
    return profile


def _step_from_json(data: Any) -> ProfileStep:
    _check_fields(data, _STEP_RULES, " of a model's step")
    modules = tuple(data["modules"]) if isinstance(data["modules"], list) else data["modules"]
    return ProfileStep(**{**data, "modules": modules, "seconds": _float(data["seconds"])})


def _check_fields(data: object, names: Iterable[str], owner: str = "") -> None:
    """Raise unless `data` is an object with exactly these fields."""
    if not isinstance(data, Mapping):
        raise InputError(f"the fields{owner} must be an object, not {str(data)[:60]!r}")
    if mismatched := data.keys() ^ set(names):
        raise InputError(
            f"the field {min(mismatched)[:60]!r}{owner} is {'unknown' if min(mismatched) in data else 'missing'}"
        )


def from_json(data: Mapping[str, Any]) -> Record:
    """Return the record that this JSON data describes. The names of its fields are checked, but not their values."""
    _check_fields(data, FIELDS)
    samples = tuple(map(_float, data["samples"])) if isinstance(data["samples"], list) else data["samples"]
    floats = {name: _float(data[name]) for name in _FLOATS}
    return Record(**{**data, **floats, "samples": samples, "created": _utc(data["created"])})


def _utc(value: Any) -> Any:
    """Convert a time with any offset to UTC. Return any other value unchanged, for the checks to refuse."""
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        if (moment := datetime.fromisoformat(value)).tzinfo:
            return moment.astimezone(UTC).isoformat(timespec="microseconds")
    return value


def _float(value: Any) -> Any:
    """Convert a number to a float, since JSON tools may write 1.0 as 1. Return any other value unchanged."""
    # Adding zero also turns -0.0, which SQLite would not give back, into 0.0.
    return value + 0.0 if type(value) in (int, float) and abs(value) < 1e300 else value
