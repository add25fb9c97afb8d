"""Moves the staged files of an artifact into its folder.

One rename, the manifest's, replaces the old artifact by the new one. Before it, files are only added or parked, and the
old artifact is whole. After it, the new one is. A journal lists the files of both until the folder is tidy, so the next
commit knows what a killed one left behind. No other file is ever overwritten or removed.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from tilewright import digests, temporary
from tilewright.artifacts import files, manifest
from tilewright.artifacts.files import File
from tilewright.artifacts.kinds import KINDS, ArtifactKind, Damaged
from tilewright.artifacts.manifest import Manifest
from tilewright.errors import Error, InputError
from tilewright.migrations import manifests as migrations


class Destination:
    """The folder that an artifact is committed to. The caller holds the folder's lock for as long as it uses this.

    Attributes:
        previous: The manifest of the artifact that the folder holds, if it holds one.
    """

    def __init__(self, kind: ArtifactKind, folder: Path) -> None:
        self._kind, self._folder = kind, folder
        self.previous = self._read_previous()
        self._guessed_files = self._guess_unlisted_files()
        self._listed_files = self._inside(self.previous.files if self.previous else ())
        self._previous_files = self._listed_files | self._guessed_files
        self._owned_files = self._previous_files | self._inside(files.in_journal(kind, folder))

    def refuse_foreign(self, fixed_names: Collection[str]) -> None:
        """Raise an error if files with these names would overwrite one that no commit wrote."""
        ours = {file.name for file in self._owned_files if file.name in fixed_names and self._is_unchanged(file)}
        foreign = sorted(name for name in fixed_names if os.path.lexists(self._folder / name) and name not in ours)
        if foreign:
            raise InputError(
                f"saving in {self._folder} would overwrite {', '.join(foreign)}, which no save wrote, or which changed "
                "since; move that away, or choose another folder"
            )

    def commit(self, staging: Path, staged_files: set[File], new_files: set[File]) -> None:
        """Replace the artifact by the one whose manifest lies in `staging`, beside the flushed `staged_files`.

        `new_files` are all that the new manifest lists. Those that are not staged stay from the previous artifact.
        """
        folder, manifest_name = self._folder, self._kind.manifest
        self.refuse_foreign([file.name for file in staged_files if file.digest])
        self._keep_copies(self._guessed_files - new_files)
        journaled = self._owned_files | staged_files
        temporary.write_atomically(folder / self._kind.journal, json.dumps(sorted(journaled)).encode())
        try:
            for file in staged_files:
                (folder / file.parked_name).parent.mkdir(parents=True, exist_ok=True)
                (staging / file.parked_name).replace(folder / file.parked_name)
            # Other libraries read files by their fixed names, and must not find the old ones beside the new manifest.
            for file in self._listed_files - new_files:
                if file.digest and self._is_unchanged(file):
                    (folder / file.name).replace(folder / file.parked_name)
            self._flush_folders(journaled)
            (staging / manifest_name).replace(folder / manifest_name)
        except BaseException:
            if (staging / manifest_name).exists():
                with contextlib.suppress(OSError):  # if this fails too, the next commit tidies the folder
                    self._tidy(journaled, keep=self._previous_files)
            raise
        try:
            temporary.flush(folder)
            self._tidy(journaled, keep=new_files)
        except OSError as error:
            raise Error(
                f"{folder} holds the new {self._kind.noun}, but could not be tidied ({error}); write it again"
            ) from None

    def _read_previous(self) -> Manifest | None:
        """Read the manifest that will be replaced. That of a newer release or of another program raises an error."""
        if not (self._folder / self._kind.manifest).exists():
            return None
        try:
            return manifest.read(self._kind, self._folder)
        except Damaged:
            if self._kind.replaces_damaged:
                return None
            raise

    def _guess_unlisted_files(self) -> set[File]:
        """Return the files that seem to belong to an artifact whose old manifest does not list all of them."""
        if self.previous is None:
            return set()
        manifest_path = self._folder / self._kind.manifest
        paths = migrations.unlisted_files(
            manifest_path, self._kind.format, self.previous.version, self.previous.content
        )
        return self._inside(
            File(str(path.relative_to(self._folder)), digests.of_bytes(path.read_bytes())) for path in paths
        )

    def _keep_copies(self, doubtful_files: set[File]) -> None:
        """Copy files into a subfolder that no commit removes. Its name has their digest, so it replaces no copies."""
        subfolder = self._folder / f"replaced-{digests.of_json(sorted(doubtful_files))[:8]}"
        for file in doubtful_files:
            (subfolder / file.name).parent.mkdir(parents=True, exist_ok=True)
            temporary.write_atomically(subfolder / file.name, (self._folder / file.name).read_bytes())

    def _tidy(self, journaled: set[File], keep: set[File]) -> None:
        """Remove the journaled files but those to `keep`, give parked files their names back, and close the journal."""
        folder, obsolete = self._folder, journaled - keep
        for file in obsolete - self._shared_with_neighbour(obsolete):
            if file.digest and self._is_unchanged(file):
                (folder / file.name).unlink(missing_ok=True)
            (folder / file.parked_name).unlink(missing_ok=True)
        for file in keep:
            is_parked = file.digest and (folder / file.parked_name).exists()
            if is_parked and (self._is_unchanged(file) or not os.path.lexists(folder / file.name)):
                (folder / file.parked_name).replace(folder / file.name)
        self._flush_folders(journaled)
        for subfolder in {(folder / file.name).parent for file in obsolete} - {folder}:
            with contextlib.suppress(OSError):  # it holds other files
                subfolder.rmdir()
        (folder / self._kind.journal).unlink()

    def _shared_with_neighbour(self, candidates: set[File]) -> set[File]:
        """Return the files that another artifact in the folder uses too, as a bundle and a model may share libraries.

        A name with a digest in it cannot occur by chance. So the other manifest is searched as text, which also works
        if it is damaged or was written by a newer release.
        """
        other_names = {kind.manifest for kind in KINDS} - {self._kind.manifest}
        text = b"".join(files.read_if_present(self._folder / name) or b"" for name in other_names)
        return {file for file in candidates if not file.digest and file.name.encode() in text}

    def _inside(self, candidates: Iterable[File]) -> set[File]:
        """Leave out names that lead out of the folder, as through a link to another."""
        root = self._folder.resolve()
        return {file for file in candidates if (self._folder / file.name).parent.resolve().is_relative_to(root)}

    def _is_unchanged(self, file: File) -> bool:
        """Tell whether the file is there under its fixed name, as written. One that a user changed is the user's."""
        content = files.read_if_present(self._folder / file.name)
        return content is not None and digests.of_bytes(content) == file.digest

    def _flush_folders(self, moved_files: set[File]) -> None:
        """Make the renames so far survive a loss of power."""
        for parent in {(self._folder / file.name).parent for file in moved_files}:
            if parent.exists():
                temporary.flush(parent)
