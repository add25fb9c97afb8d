"""Moves a finished draft into a saved model's folder.

One rename, the manifest's, replaces the old model by the new one. Before it, files are only added or parked, and the
old model is whole. After it, the new one is. A journal lists the files of both until the folder is tidy, so the next
save knows what a killed one left behind. No other file is ever overwritten or removed.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tilewright import temporary
from tilewright.errors import Error, InputError
from tilewright.migrations import saved_models
from tilewright.runtime import bundle, cache
from tilewright.runtime.saved import folder as folders
from tilewright.runtime.saved.folder import JOURNAL, MANIFEST, parked


class File(NamedTuple):
    """A file that a save wrote. `digest` is empty where the name holds it, as for the weights and the libraries."""

    name: str
    digest: str


def check(target: Path, names: Collection[str]) -> None:
    """Refuse a folder in which a save of files with these names would overwrite one that is not ours."""
    if target.is_dir():
        with temporary.locked(target):
            _refuse_foreign(target, names, _own_files(target, _saved_model(target)) | _leftovers(target))


def commit(draft: Path, model: Mapping[str, Any], target: Path) -> None:
    """Replace the model in `target`, if it has one, by `model`, whose files lie flushed in `draft`."""
    target.mkdir(exist_ok=True)
    temporary.flush(target.parent)
    with temporary.locked(target):
        old = _saved_model(target)
        before, new = _own_files(target, old), _listed_files(model)
        owned = before | _leftovers(target)
        _refuse_foreign(target, model["files"], owned)
        if old and old["files"] is None:  # which files are this model's is only a guess
            _keep_copies(target, {file for file in before - new if file.digest})
        listed = owned | new
        cache.write_atomically(target / JOURNAL, json.dumps(sorted(listed)).encode())
        try:
            for file in new:
                name = parked(*file) if file.digest else file.name
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).replace(target / name)
            # Other libraries read these with no manifest, and must not find them beside the new model.
            for file in _listed_files(old) - new if old else ():
                if file.digest and _lies_in(target, file):
                    (target / file.name).replace(target / parked(*file))
            _flush(target, listed)
            (draft / MANIFEST).replace(target / MANIFEST)
        except BaseException:
            if (draft / MANIFEST).exists():
                with contextlib.suppress(OSError):  # then the next save does it
                    _tidy(target, listed, keep=before)
            raise
        try:
            temporary.flush(target)
            _tidy(target, listed, keep=new)
        except OSError as error:
            raise Error(f"{target} holds the new model, but its save could not end ({error}); save it again") from None


def libraries(model: Mapping[str, Any]) -> set[str]:
    """Return the names of the model's native libraries."""
    kernels = {name for machine in model["machines"] for variants in machine["kernels"] for _, name in variants}
    return {*kernels, model["launcher"], model["openmp"]}


def _keep_copies(target: Path, files: set[File]) -> None:
    """Copy files into a subfolder that no save removes. Its name has their digest, so it replaces no other copies."""
    subfolder = target / f"replaced-{folders.digest(sorted(files))[:8]}"
    for file in files:
        (copy := subfolder / file.name).parent.mkdir(parents=True, exist_ok=True)
        cache.write_atomically(copy, (target / file.name).read_bytes())


def _tidy(target: Path, listed: set[File], keep: set[File]) -> None:
    """Remove the listed files but those to `keep`, give these their own names, and close the journal."""
    for file in listed - keep - _bundled(target):
        if not file.digest or _lies_in(target, file):
            (target / file.name).unlink(missing_ok=True)
        if file.digest:
            (target / parked(*file)).unlink(missing_ok=True)
    for file in keep:
        if not file.digest or not (target / parked(*file)).exists():
            continue
        if _lies_in(target, file) or not os.path.lexists(target / file.name):
            (target / parked(*file)).replace(target / file.name)
    _flush(target, listed)
    for parent in {(target / file.name).parent for file in listed - keep} - {target}:
        with contextlib.suppress(OSError):  # it holds other files
            parent.rmdir()
    (target / JOURNAL).unlink()


def _saved_model(target: Path) -> dict[str, Any] | None:
    """Return the model that the folder holds. A damaged manifest may be replaced, but a newer release's may not."""
    try:
        return folders.read(target) if (target / MANIFEST).exists() else None
    except folders.Damaged:
        return None


def _listed_files(model: Mapping[str, Any]) -> set[File]:
    named_by_digest = {File(name, "") for name in (*libraries(model), model["weights"])}
    return named_by_digest | {File(*entry) for entry in (model["files"] or {}).items()}


def _own_files(target: Path, model: dict[str, Any] | None) -> set[File]:
    """Return the files that were written with the model in `target`."""
    if model is None:
        return set()
    unlisted = saved_models.unlisted_files(target / MANIFEST, model) if model["files"] is None else []
    found = {File(str(path.relative_to(target)), cache.digest(path.read_bytes())) for path in unlisted}
    return _inside(target, _listed_files(model) | found)


def _leftovers(target: Path) -> set[File]:
    return _inside(target, {File(*entry) for entry in folders.journal(target)})


def _bundled(target: Path) -> set[File]:
    """Return the libraries of a bundle in the same folder. It may share some with a model."""
    try:
        return {File(name, "") for entry in bundle.read(target) for name in entry.files}
    except InputError:  # there is none
        return set()


def _inside(target: Path, files: set[File]) -> set[File]:
    """Leave out names that lead out of the folder, as through a link to another."""
    return {file for file in files if (target / file.name).parent.resolve().is_relative_to(target.resolve())}


def _lies_in(target: Path, file: File) -> bool:
    """Tell whether the file is there under its own name, unchanged. One that the user has changed is the user's."""
    content = folders.content_of(target / file.name)
    return content is not None and cache.digest(content) == file.digest


def _refuse_foreign(target: Path, names: Collection[str], owned: set[File]) -> None:
    ours = {file.name for file in owned if file.name in names and _lies_in(target, file)}
    if foreign := sorted(name for name in names if os.path.lexists(target / name) and name not in ours):
        raise InputError(
            f"saving in {target} would overwrite {', '.join(foreign)}, which no save wrote, or which changed since; "
            "move that away, or choose another folder"
        )


def _flush(target: Path, files: set[File]) -> None:
    """Make the renames so far survive a loss of power."""
    for parent in {(target / file.name).parent for file in files}:
        if parent.exists():
            temporary.flush(parent)
