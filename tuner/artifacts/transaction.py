"""Writes an artifact: its files are staged apart, flushed and read back, and only then committed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from tilewright import digests, temporary
from tilewright.artifacts import files, manifest
from tilewright.artifacts.commit import Destination
from tilewright.artifacts.files import File
from tilewright.artifacts.kinds import ArtifactKind, Damaged
from tilewright.artifacts.manifest import Manifest
from tilewright.errors import InputError

# Given the previous manifest, it returns the new content, and the names of the previous files that stay.
Merge = Callable[[Manifest | None], tuple[Mapping[str, object], Collection[str]]]


@contextlib.contextmanager
def begin(kind: ArtifactKind, folder: Path) -> Iterator[Transaction]:
    """Yield a transaction that writes an artifact into `folder`. The folder is left as it is unless that commits."""
    try:
        check(kind, folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Renames are atomic only within a file system, and the folder may be a mount point.
        with temporary.folder(folder if folder.exists() else folder.parent) as staging:
            yield Transaction(kind, folder, staging)
    except OSError as error:
        raise InputError(f"cannot write the {kind.noun} {folder}: {error}") from None


def check(kind: ArtifactKind, folder: Path, fixed_names: Collection[str] = ()) -> None:
    """Raise the error that would stop a commit of files with these fixed names, so that it comes before long work."""
    if folder.is_dir():
        with temporary.locked(folder):
            Destination(kind, folder).refuse_foreign(fixed_names)
    elif folder.exists():
        raise InputError(f"{folder} is a file, and a {kind.noun} is a folder")


class Transaction:
    """The files of a new artifact, which lie in the temporary folder `staging` until they are committed."""

    def __init__(self, kind: ArtifactKind, folder: Path, staging: Path) -> None:
        self._kind, self.folder, self.staging = kind, folder, staging
        self._staged: set[File] = set()
        self._verifiers: dict[File, Callable[[], object]] = {}

    def add(self, name: str, content: bytes) -> None:
        """Stage a file whose name has the digest of its content."""
        self._write(File(name), content)

    def add_with_fixed_name(self, name: str, content: bytes) -> None:
        """Stage a file that other libraries look for by its name."""
        self._write(File(name, digests.of_bytes(content)), content)

    def adopt(self, name: str, verify: Callable[[], object]) -> None:
        """Take over a large file that the caller wrote into `staging`, under a name that identifies its content.

        `verify` must read the file back with the caller's own checksums, and raise `Damaged` if they fail.
        """
        self._staged.add(File(name))
        self._verifiers[File(name)] = verify

    def commit(self, content: Mapping[str, object]) -> None:
        """Replace the folder's artifact by one with this content and the staged files."""
        self.commit_merged(lambda _: (content, ()))

    def commit_merged(self, merge: Merge) -> None:
        """Commit what `merge` makes of the previous artifact. No other writer can come between the two."""
        self._flush_and_read_back()
        self.folder.mkdir(exist_ok=True)
        temporary.flush(self.folder.parent)
        with temporary.locked(self.folder):
            destination = Destination(self._kind, self.folder)
            content, kept_names = merge(destination.previous)
            new_files = self._staged | {File(name) for name in kept_names}
            self._stage_manifest(manifest.encode(self._kind, content, new_files))
            destination.commit(self.staging, self._staged, new_files)

    def _write(self, file: File, content: bytes) -> None:
        if file not in self._staged:
            path = self.staging / file.parked_name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            self._staged.add(file)

    def _flush_and_read_back(self) -> None:
        for file in self._staged:
            temporary.flush(self.staging / file.parked_name)
            try:
                if file in self._verifiers:
                    self._verifiers[file]()
                else:
                    files.read(self._kind, self.staging, file)
            except Damaged:
                raise _lost_write() from None

    def _stage_manifest(self, encoded: bytes) -> None:
        path = self.staging / self._kind.manifest
        path.write_bytes(encoded)
        temporary.flush(path)
        if path.read_bytes() != encoded:
            raise _lost_write()


def _lost_write() -> OSError:
    return OSError("the disk did not keep what was written to it")
