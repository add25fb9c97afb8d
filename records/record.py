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
# This is the only field of an operator that is not part of its key.
DEFINITION = "definition"
STATUSES = ("ok", "build_error", "wrong", "crash", "timeout")
# The log of a timing that was taken on a busy machine starts with this.
DISTURBED = "disturbed: "

canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode


def now() -> str:
    """Return the current time in the form of a record's `created` field."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def hardware_key(hardware: Mapping[str, object]) -> str:
    """Return the text that identifies a kind of machine. Machines with the same key share their records."""
    return f"{hardware['model']}, {hardware['isa']}"


def describe(operator: Mapping[str, Any], size: int) -> str:
    """Return the exact fields of an operator at one of its sizes, on one line."""
    # Single letters come first, with k last among them, so that a matrix product reads m, n, k.
    order = sorted(operator.keys() - {"family", DEFINITION}, key=lambda name: (len(name) > 1, name == "k", name))
    values = {name: operator[name] for name in order}
    dynamic = {name: str(value).replace(", ", ",") for name, value in values.items() if isinstance(value, list)}
    if len(dynamic) > 1:
        values |= {**dynamic, "size": size}
    else:
        values |= {name: f"{size} of {extents}" for name, extents in dynamic.items()}
    return " ".join([operator["family"], *(f"{name}={value}" for name, value in values.items())])


@dataclass(frozen=True)
class Key:
    """The identity of a workload. Records with the same key are alternatives to each other, and one is the best."""

    operator: str  # canonical JSON
    size: int
    hardware: str  # a hardware key
    threads: int


@dataclass(frozen=True, kw_only=True)
class Run:
    """The fields that all records of one search share. docs/records.md describes each field."""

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
    """A record is one measurement of one candidate kernel. docs/records.md describes each field."""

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
        """The kernel's speed-up over torch, whose time was measured in the same run."""
        return self.baseline_seconds / self.seconds if self.seconds and self.baseline_seconds else None

    @property
    def disturbed(self) -> bool:
        """A timing is disturbed if the machine was busy, so that it may be far off. `log` has the cause."""
        return self.status == "ok" and self.log.startswith(DISTURBED)

    @property
    def trusted_gain(self) -> float | None:
        """The gain, or None if the timing was disturbed."""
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
        """The least time that the machine's measured limits allow, as a share of the kernel's time.

        Memory bandwidth counts as a limit only if the weights were cold, that is, not in a cache.
        """
        if not (self.seconds and self.peak_flops and self.bandwidth):
            return None
        memory_seconds = self.bytes / self.bandwidth if self.cold else 0
        return max(self.flops / self.peak_flops, memory_seconds) / self.seconds

    @property
    def candidate(self) -> tuple[int, str]:
        """A value that is equal for records of the same knobs, and so of the same kernel."""
        return self.knobs_version, canonical_json(self.knobs)

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS}


FIELDS = tuple(field.name for field in fields(Record))
RUN_FIELDS = tuple(field.name for field in fields(Run))
