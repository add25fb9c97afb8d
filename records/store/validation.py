"""What a well-formed record or profile is. Everything that enters or leaves a database passes through here."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from tilewright.errors import InputError
from tilewright.records import limits
from tilewright.records.profile import Profile, Step
from tilewright.records.record import FIELDS, RUN_FIELDS, STAGES, STATUSES, Record, Run

_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00", re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")
_FLOATS = ("peak_flops", "bandwidth", "seconds", "baseline_seconds", "error", "predicted")


def _text(value: Any, longest: int = limits.NAME_CHARACTERS) -> bool:
    return type(value) is str and len(value) <= longest and (value.isascii() or not _SURROGATE.search(value))


def _count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _positive(value: Any) -> bool:
    return type(value) is float and 1e-30 < value < 1e30


def _optional(value: Any) -> bool:
    return value is None or _positive(value)


def _data(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(_text(name) and _data(item) for name, item in value.items())
    if isinstance(value, list):
        return all(map(_data, value))
    if isinstance(value, str):
        return _text(value, limits.LINE_BYTES)
    return value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _object_with(*names: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Mapping) and all(_text(value.get(n)) for n in names) and _data(value)


def _knobs(value: Any) -> bool:
    return isinstance(value, Mapping) and all(_text(name) and (_count(v) or _text(v)) for name, v in value.items())


Rules = dict[str, tuple[Callable[[Any], bool], str]]

_RULES: Rules = {
    "run": (lambda v: _text(v, 64) and bool(v), "a short text"),
    "name": (lambda v: v is None or _text(v), f"null or a text of at most {limits.NAME_CHARACTERS} characters"),
    "operator": (_object_with("family"), "an object with a family"),
    "hardware": (_object_with("model", "isa"), "an object with a model and an isa"),
    "threads": (lambda v: _count(v) and 1 <= v <= limits.THREADS, f"an integer from 1 to {limits.THREADS}"),
    "versions": (lambda v: _object_with()(v) and all(map(_text, v.values())), "an object of texts"),
    "cold": (lambda v: type(v) is bool, "true or false"),
    "inputs": (_text, "a text"),
    "created": (lambda v: _text(v) and bool(_TIME.fullmatch(v)), "a time such as 2026-01-31T12:00:00.000000+00:00"),
    "stage": (STAGES.__contains__, " or ".join(STAGES)),
    "status": (STATUSES.__contains__, f"one of {', '.join(STATUSES)}"),
    "knobs": (_knobs, "an object of counts and texts"),
    "samples": (lambda v: type(v) is tuple and all(map(_positive, v)), "a list of positive numbers"),
    "error": (lambda v: v is None or (type(v) is float and 0 <= v < math.inf), "null or a number from 0"),
    "log": (lambda v: _text(v, limits.LOG_CHARACTERS), f"a text of at most {limits.LOG_CHARACTERS} characters"),
    **dict.fromkeys(("size", "knobs_version", "flops", "bytes"), (_count, "an integer from 0")),
    **{name: (_optional, "null or a positive number") for name in _FLOATS if name != "error"},
}
_OWN_FIELDS = FIELDS[len(RUN_FIELDS) :]
_PROFILE_RULES: Rules = {
    "name": (lambda v: _text(v) and bool(v), f"a text of 1 to {limits.NAME_CHARACTERS} characters"),
    "hardware": (lambda v: _text(v, 3 * limits.NAME_CHARACTERS), "a text"),
    "threads": _RULES["threads"],
    "created": _RULES["created"],
    "steps": (lambda v: type(v) is tuple, "a list"),
    **dict.fromkeys(("eager_seconds", "tuned_seconds"), _RULES["seconds"]),
}
_STEP_RULES: Rules = {
    "operator": (lambda v: _text(v) or _object_with("family")(v), "a text, or an object with a family"),
    **dict.fromkeys(("size", "calls"), _RULES["size"]),
    "seconds": (lambda v: type(v) is float and 0 <= v < 1e30, "a number from 0"),
    "modules": (lambda v: type(v) is tuple and all(map(_text, v)), "a list of texts"),
    "reason": _RULES["name"],
}


def _check(subject: object, names: Iterable[str], rules: Rules = _RULES, owner: str = "") -> None:
    for name in names:
        accepts, wanted = rules[name]
        if not accepts(value := getattr(subject, name)):
            raise InputError(f"{owner}{name} must be {wanted}, not {str(value)[:60]!r}")


def check_run(run: Run) -> None:
    """The fields that many records share, which need checking only once for all of them."""
    _check(run, RUN_FIELDS)


def check_measurement(record: Record) -> None:
    _check(record, _OWN_FIELDS)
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
    """A checked profile."""
    _check_fields(data, _PROFILE_RULES, " of the model")
    steps = tuple(map(_step_from_json, data["steps"])) if isinstance(data["steps"], list) else data["steps"]
    floats = {name: _float(data[name]) for name in ("eager_seconds", "tuned_seconds")}
    check_profile(profile := Profile(**{**data, **floats, "steps": steps, "created": _utc(data["created"])}))
    return profile


def _step_from_json(data: Any) -> Step:
    _check_fields(data, _STEP_RULES, " of a model's step")
    modules = tuple(data["modules"]) if isinstance(data["modules"], list) else data["modules"]
    return Step(**{**data, "modules": modules, "seconds": _float(data["seconds"])})


def _check_fields(data: Any, names: Iterable[str], owner: str = "") -> None:
    if not isinstance(data, Mapping):
        raise InputError(f"the fields{owner} must be an object, not {str(data)[:60]!r}")
    if odd := data.keys() ^ set(names):
        raise InputError(f"the field {min(odd)[:60]!r}{owner} is {'unknown' if min(odd) in data else 'missing'}")


def from_json(data: Mapping[str, Any]) -> Record:
    """A record with exactly the known fields, not yet checked. JSON tools may write 1.0 as 1."""
    _check_fields(data, FIELDS)
    samples = tuple(map(_float, data["samples"])) if isinstance(data["samples"], list) else data["samples"]
    floats = {name: _float(data[name]) for name in _FLOATS}
    return Record(**{**data, **floats, "samples": samples, "created": _utc(data["created"])})


def _utc(value: Any) -> Any:
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        if (moment := datetime.fromisoformat(value)).tzinfo:
            return moment.astimezone(UTC).isoformat(timespec="microseconds")
    return value


def _float(value: Any) -> Any:
    # Adding zero also turns -0.0, which SQLite would not give back, into 0.0.
    return value + 0.0 if type(value) in (int, float) and abs(value) < 1e300 else value
