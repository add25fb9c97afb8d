"""A pack's folder: a file for each candidate, named by a hash of its content, and a manifest."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright import temporary
from tilewright.errors import InputError
from tilewright.runtime import cache
from tilewright.search_space.space import Knobs

FORMAT = "tilewright-pack"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
MOST_BYTES = 40 << 20
_NAME = re.compile(r"[0-9a-f]{32}\.(cu|o|pt)", re.ASCII)


@dataclass(frozen=True)
class Candidate:
    knobs: Knobs
    file: str


@dataclass(frozen=True)
class PackEntry:
    """One operator at one size, with its candidates, the most promising first. `files` are its tensors."""

    operator: Mapping[str, Any]
    size: int
    threads: int
    name: str | None
    conditions: Mapping[str, Any]
    timeout: float | None
    knobs_version: int
    files: Mapping[str, str]
    candidates: Sequence[Candidate]


@dataclass(frozen=True)
class Pack:
    """`versions` are those of the tools that generated the code."""

    isa: str
    versions: Mapping[str, str]
    entries: Sequence[PackEntry]

    @property
    def files(self) -> set[str]:
        return {name for e in self.entries for name in (*e.files.values(), *(each.file for each in e.candidates))}


def name_of(content: bytes, suffix: str) -> str:
    return cache.digest(content) + suffix


def read(folder: Path) -> Pack:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError("it belongs to something else")
        if manifest["version"] <= FORMAT_VERSION:
            return _pack(manifest["pack"], manifest["checksum"])
    except OSError as error:
        raise InputError(f"{folder} is not a pack: cannot read {MANIFEST} ({error.strerror})") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a pack's manifest: {error!r}") from None
    raise InputError(f"{folder} has pack format {manifest['version']}, which needs a newer Tilewright")


def verify(folder: Path, pack: Pack) -> None:
    for name in sorted(pack.files):
        if not _intact(folder / name):
            raise InputError(f"{folder / name} is missing or damaged; copy the pack again")


def _intact(path: Path) -> bool:
    return path.is_file() and name_of(path.read_bytes(), path.suffix) == path.name


def previous(folder: Path) -> set[str]:
    """The files of the pack that a new one would replace. A manifest of anything else is refused."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a pack is a folder")
    return read(folder).files if (folder / MANIFEST).exists() else set()


def write(folder: Path, pack: Pack, contents: Mapping[str, bytes]) -> None:
    """It replaces an earlier pack, and leaves all else in the folder, such as that pack's records."""
    data = dataclasses.asdict(pack)
    manifest = json.dumps({"format": FORMAT, "version": FORMAT_VERSION, "checksum": _checksum(data), "pack": data})
    files = {**{name: contents[name] for name in pack.files}, MANIFEST: manifest.encode()}
    refuse_oversized(sum(map(len, files.values())))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with temporary.locked(folder):
            outdated = previous(folder) - pack.files
            for name, content in files.items():
                if not _intact(folder / name):
                    cache.write_atomically(folder / name, content)
            for name in outdated:
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write the pack {folder}: {error}") from None


def refuse_oversized(size: int) -> None:
    if size >= MOST_BYTES:
        raise InputError(f"the pack would take over {MOST_BYTES >> 20} MiB; ask for fewer trials, or make several")


def _checksum(data: Any) -> str:
    return cache.digest(json.dumps(data, sort_keys=True))


def _pack(data: Any, checksum: str) -> Pack:
    # A kernel trusts its manifest: with another shape it would read out of bounds.
    if checksum != _checksum(data):
        raise ValueError("it was altered")
    entries = [
        PackEntry(**{**each, "candidates": [Candidate(**c) for c in each["candidates"]]}) for each in data["entries"]
    ]
    pack = Pack(**{**data, "entries": entries})
    if not all(map(_NAME.fullmatch, pack.files)):
        raise ValueError("it names a file that is not its own")
    return pack
