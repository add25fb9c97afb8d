"""Bundles: folders of built kernels, for hosts with no compiler."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.artifacts import manifest, transaction
from tilewright.artifacts.kinds import BUNDLE
from tilewright.artifacts.manifest import Manifest
from tilewright.search_space.space import Knobs


@dataclass(frozen=True)
class Binary:
    """The kernel that was tuned for one size of an operator.

    Attributes:
        library: The name of the kernel's file.
        timing: The kernel's seconds and torch's when it was tuned, or nothing if they are not known.
        layout: The layout of the kernel's weights, if the operator's sizes do not share one.
    """

    size: int
    knobs: Knobs
    library: str
    timing: Sequence[float] = ()
    layout: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class BundleEntry:
    """An entry has all that it takes to run one operator. Files are named relative to the folder that holds them.

    Attributes:
        flags: The instructions that a machine needs to run the kernels.
        launcher: The name of the library that starts the kernels' threads.
        fallback: A warning to give when the entry is served, if it was not tuned for this operator and machine.
    """

    operator: Mapping[str, Any]
    hardware: str
    threads: int
    flags: Sequence[str]
    layout: Mapping[str, Any]
    launcher: str
    binaries: Sequence[Binary]
    fallback: str | None

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> BundleEntry:
        return cls(**{**data, "binaries": [Binary(**binary) for binary in data["binaries"]]})

    @property
    def files(self) -> list[str]:
        return [self.launcher, *(binary.library for binary in self.binaries)]


def read(folder: Path) -> list[BundleEntry]:
    """Return the entries of the bundle in `folder`."""
    return entries_of(manifest.read(BUNDLE, folder))


def entries_of(bundle: Manifest) -> list[BundleEntry]:
    return [BundleEntry.from_dict(data) for data in bundle.content["kernels"]]


def add(folder: Path, entries: Sequence[BundleEntry], source: Path) -> None:
    """Add entries, whose files are in `source`. They replace those for the same operator, hardware and thread count."""

    def merge(previous: Manifest | None) -> tuple[dict[str, object], list[str]]:
        earlier = entries_of(previous) if previous else []
        merged = {_key(entry): entry for entry in (*earlier, *entries)}.values()
        names = [name for entry in merged for name in entry.files]
        return {"kernels": [dataclasses.asdict(entry) for entry in merged]}, names

    with transaction.begin(BUNDLE, folder) as writer:
        for name in {name for entry in entries for name in entry.files}:
            writer.add(name, (source / name).read_bytes())
        writer.commit_merged(merge)


def _key(entry: BundleEntry) -> str:
    return json.dumps([entry.operator, entry.hardware, entry.threads], sort_keys=True)
