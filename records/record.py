"""A tuning record: one measurement of one candidate, as plain data."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any

FORMAT_VERSION = 1
STAGES = ("trial", "final")
# The one field of an operator that is no part of its key.
DEFINITION = "definition"
STATUSES = ("ok", "build_error", "wrong", "crash", "timeout")
# How the log of a disturbed timing begins.
DISTURBED = "disturbed: "

canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def hardware_key(hardware: Mapping[str, Any]) -> str:
    """Machines with one key share their records."""
    return f"{hardware['model']}, {hardware['isa']}"


def describe(operator: Mapping[str, Any], size: int) -> str:
    """An operator at one of its sizes, on one line."""
    order = sorted(operator.keys() - {"family", DEFINITION}, key=lambda name: (len(name) > 1, name == "k", name))
    values = {name: operator[name] for name in order}
    if lists := {name: str(value).replace(", ", ",") for name, value in values.items() if isinstance(value, list)}:
        values |= {**lists, "size": size} if len(lists) > 1 else {name: f"{size} of {v}" for name, v in lists.items()}
    return " ".join([operator["family"], *(f"{name}={value}" for name, value in values.items())])


@dataclass(frozen=True)
class Key:
    """What a record competes for: records of one key are alternatives to each other."""

    operator: str  # canonical JSON
    size: int
    hardware: str  # a hardware key
    threads: int


@dataclass(frozen=True, kw_only=True)
class Run:
    """What all records of one search have in common. docs/records.md describes each field."""

    run: str
    name: str | None
    operator: Mapping[str, Any]
    size: int
    hardware: Mapping[str, Any]
    threads: int
    knobs_version: int
    versions: Mapping[str, str]
    cold: bool
    inputs: str
    flops: int
    bytes: int
    peak_flops: float | None
    bandwidth: float | None

    @property
    def key(self) -> Key:
        identifying = {name: value for name, value in self.operator.items() if name != DEFINITION}
        return Key(canonical_json(identifying), self.size, hardware_key(self.hardware), self.threads)


@dataclass(frozen=True, kw_only=True)
class Record(Run):
    created: str
    stage: str
    status: str
    knobs: Mapping[str, int | str]
    seconds: float | None = None
    samples: tuple[float, ...] = ()
    baseline_seconds: float | None = None
    error: float | None = None
    predicted: float | None = None
    log: str = ""

    @functools.cached_property
    def id(self) -> str:
        """A hash of the content, so a record has the same id in every database."""
        return hashlib.sha256(canonical_json(self.to_dict()).encode()).hexdigest()[:24]

    @property
    def gain(self) -> float | None:
        """How many times faster than torch the kernel was in its own run."""
        return self.baseline_seconds / self.seconds if self.seconds and self.baseline_seconds else None

    @property
    def disturbed(self) -> bool:
        """Whether it was timed on a busy machine, so that its times may be far off. `log` has the cause."""
        return self.status == "ok" and self.log.startswith(DISTURBED)

    @property
    def trusted_gain(self) -> float | None:
        """The gain, unless the timing was disturbed."""
        return None if self.disturbed else self.gain

    @property
    def spread(self) -> float | None:
        """The distance between the samples' quartiles, as a share of their median."""
        if not self.samples:
            return None
        ordered, last = sorted(self.samples), len(self.samples) - 1
        return (ordered[last - last // 4] - ordered[last // 4]) / ordered[last // 2]

    @property
    def roofline(self) -> float | None:
        """The least time that the machine's measured limits allow, as a share of the kernel's. Memory
        bandwidth is a limit only where the weights were cold."""
        if not (self.seconds and self.peak_flops and self.bandwidth):
            return None
        return max(self.flops / self.peak_flops, self.cold * self.bytes / self.bandwidth) / self.seconds

    @property
    def candidate(self) -> tuple[int, str]:
        """Equal for records that time the same kernel."""
        return self.knobs_version, canonical_json(self.knobs)

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS}


FIELDS = tuple(field.name for field in fields(Record))
RUN_FIELDS = tuple(field.name for field in fields(Run))
