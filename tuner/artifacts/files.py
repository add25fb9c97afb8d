"""Reads and checks the files of an artifact.

Most files have a digest in their name, so a new version never needs the name of an old one. Some must keep a fixed name
that other libraries look for, such as tokenizer.json. The manifest has the digests of those, and while a commit
replaces the manifest they are parked under names that include the digest.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from tilewright import digests
from tilewright.artifacts.kinds import ArtifactKind
from tilewright.errors import InputError


class File(NamedTuple):
    """A file of an artifact. `digest` is set for a file with a fixed name, and is empty if the name has the digest."""

    name: str
    digest: str = ""

    @property
    def parked_name(self) -> str:
        """The name that the file has until the commit ends. Files of different content never share it."""
        return f"{self.name}.{self.digest}" if self.digest else self.name


def checked_path(kind: ArtifactKind, folder: Path, name: str) -> Path:
    """Return the path of a file that is named by its digest, after checking its content."""
    read(kind, folder, File(name))
    return folder / name


def read(kind: ArtifactKind, folder: Path, file: File) -> bytes:
    """Return a file's content, after checking it against its digest."""
    expected = file.digest or digests.in_name(Path(file.name))
    # A commit may move the file in either direction between two reads, hence the third.
    for name in (file.name, file.parked_name, file.name):
        content = read_if_present(folder / name)
        if content is not None and digests.of_bytes(content) == expected:
            return content
    raise kind.damaged(folder / file.name, "it is missing" if content is None else "its content has changed")


def read_if_present(path: Path) -> bytes | None:
    """Return the file's bytes, or None if there is no such file."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def in_journal(kind: ArtifactKind, folder: Path) -> set[File]:
    """Return the files that an unfinished commit has listed."""
    try:
        return {File(name, digest) for name, digest in json.loads(read_if_present(folder / kind.journal) or "[]")}
    except (TypeError, ValueError):
        raise InputError(f"{folder / kind.journal} is damaged; delete it") from None
