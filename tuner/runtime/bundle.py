"""Bundles: built kernels and a manifest in a folder, for hosts with no compiler."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright import temporary
from tilewright.errors import InputError
from tilewright.runtime import cache
from tilewright.search_space.space import Knobs

FORMAT = "tilewright-bundle"
FORMAT_VERSION = 2
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Binary:
    size: int
    knobs: Knobs
    library: str
    timing: Sequence[float] = ()  # its seconds and torch's, when it was tuned
    layout: Mapping[str, Any] | None = None  # if the sizes do not share one


@dataclass(frozen=True)
class BundleEntry:
    """All that it takes to run one operator. Files are named relative to the folder that holds them."""

    operator: Mapping[str, Any]
    hardware: str
    threads: int
    flags: Sequence[str]
    layout: Mapping[str, Any]
    launcher: str
    binaries: Sequence[Binary]
    fallback: str | None

    @property
    def files(self) -> list[str]:
        return [self.launcher, *(binary.library for binary in self.binaries)]


def read(folder: Path) -> list[BundleEntry]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError("it belongs to another program")
        if manifest["version"] <= FORMAT_VERSION:
            return [_entry(data) for data in manifest["kernels"]]
    except OSError as error:
        raise InputError(f"{folder} is not a bundle: cannot read {MANIFEST} ({error.strerror})") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a bundle's manifest: {error!r}") from None
    raise InputError(f"{folder} has bundle format {manifest['version']}, which needs a newer Tilewright")


def verify(folder: Path, entry: BundleEntry) -> None:
    for name in entry.files:
        if not cache.intact(folder / name):
            raise InputError(f"{folder / name} is missing or damaged; export the bundle again")


def write(folder: Path, entries: Sequence[BundleEntry], source: Path) -> None:
    """Add `entries`, whose files are in `source`. They replace those for the same operator, hardware
    and thread count. The manifest is written last, so a reader never meets a missing file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with temporary.locked(folder):
            before = read(folder) if (folder / MANIFEST).exists() else []
            merged = {json.dumps([e.operator, e.hardware, e.threads], sort_keys=True): e for e in (*before, *entries)}
            for name in {name for entry in entries for name in entry.files}:
                cache.write_atomically(folder / name, (source / name).read_bytes())
            kernels = [_with_checksum(entry) for entry in merged.values()]
            manifest = {"format": FORMAT, "version": FORMAT_VERSION, "kernels": kernels}
            cache.write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1).encode())
    except OSError as error:
        raise InputError(f"cannot write the bundle {folder}: {error}") from None


def _with_checksum(entry: BundleEntry) -> dict[str, Any]:
    fields = dataclasses.asdict(entry)
    return {**fields, "checksum": _checksum(fields)}


def _checksum(fields: Mapping[str, Any]) -> str:
    return cache.digest(json.dumps(fields, sort_keys=True))


def _entry(data: dict[str, Any]) -> BundleEntry:
    # A kernel trusts its manifest: with another shape or layout it would read out of bounds.
    if data.pop("checksum") != _checksum(data):
        raise ValueError("an entry was altered")
    return BundleEntry(**{**data, "binaries": [Binary(**binary) for binary in data["binaries"]]})
