"""A pack's folder, which has a file of code for each candidate and a file for each tensor that they are run on."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright import digests
from tilewright.artifacts import files, manifest, transaction
from tilewright.artifacts.files import File
from tilewright.artifacts.kinds import PACK
from tilewright.artifacts.manifest import Manifest
from tilewright.errors import InputError
from tilewright.search_space.space import Knobs

MOST_BYTES = 40 << 20
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.(cu|o|pt)", re.ASCII)


@dataclass(frozen=True)
class Candidate:
    """A candidate's knobs, and the name of the file with its code. The name is empty if it must be built again."""

    knobs: Knobs
    file: str


@dataclass(frozen=True)
class PackEntry:
    """An entry is one operator at one size, with its candidates.

    Attributes:
        conditions: The fields of the `Conditions` that the candidates are timed under.
        knobs_version: The version of the search space that the candidates' knobs belong to.
        files: The names of the files with the operator's tensors, by their roles.
        candidates: The most promising candidate comes first.
    """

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
    """A pack's entries, with the instruction set of their code and the versions of the tools that generated it."""

    isa: str
    versions: Mapping[str, str]
    entries: Sequence[PackEntry]

    @property
    def files(self) -> set[str]:
        tensors = {name for entry in self.entries for name in entry.files.values()}
        return tensors | {candidate.file for entry in self.entries for candidate in entry.candidates}


def file_name(content: bytes, suffix: str) -> str:
    return digests.of_bytes(content) + suffix


def read(folder: Path) -> Pack:
    """Return the folder's pack, after checking its files."""
    return read_with_files(folder)[0]


def read_with_files(folder: Path) -> tuple[Pack, dict[str, bytes]]:
    """Return the folder's pack, and the checked content of each of its files by name."""

    def read_files(stored: Manifest) -> tuple[Pack, dict[str, bytes]]:
        pack = _from_dict(stored.content)
        if not all(map(_FILE_NAME.fullmatch, pack.files)):
            raise PACK.damaged(folder / PACK.manifest, "it names a file that is not its own")
        return pack, {name: files.read(PACK, folder, File(name)) for name in sorted(pack.files)}

    return manifest.open_consistently(PACK, folder, read_files)


def check_writable(folder: Path) -> None:
    """Refuse a path that is a file, or whose manifest is not a pack's."""
    transaction.check(PACK, folder)


def write(folder: Path, pack: Pack, contents: Mapping[str, bytes]) -> None:
    """Replace the folder's pack. All else in the folder stays, such as the records of the earlier pack."""
    data = dataclasses.asdict(pack)
    manifest_size = len(manifest.encode(PACK, data, [File(name) for name in pack.files]))
    refuse_oversized(manifest_size + sum(len(contents[name]) for name in pack.files))
    with transaction.begin(PACK, folder) as writer:
        for name in pack.files:
            writer.add(name, contents[name])
        writer.commit(data)


def refuse_oversized(size: int) -> None:
    if size >= MOST_BYTES:
        raise InputError(f"the pack would take over {MOST_BYTES >> 20} MiB; ask for fewer trials, or make several")


def _from_dict(data: Mapping[str, Any]) -> Pack:
    entries = []
    for entry in data["entries"]:
        candidates = [Candidate(**candidate) for candidate in entry["candidates"]]
        entries.append(PackEntry(**{**entry, "candidates": candidates}))
    return Pack(**{**data, "entries": entries})
