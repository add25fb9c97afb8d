"""Reads a saved model's folder: the model's description, its libraries, and its tokenizer's and processor's files."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from tilewright import digests
from tilewright.artifacts import files as stored_files
from tilewright.artifacts import manifest
from tilewright.artifacts.files import File
from tilewright.artifacts.kinds import SAVED_MODEL
from tilewright.artifacts.manifest import Manifest, Opened
from tilewright.errors import InputError
from tilewright.migrations import saved_models
from tilewright.runtime.saved.description import ModelDescription
from tilewright.runtime.text import tokenizer


def path_of(name: str, value: object) -> Path:
    """Return the argument called `name` as an absolute path."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value) or not str(value):
        raise InputError(f"{name} must be a path, not {value!r}")
    return Path(value).absolute()


def holds_model(folder: Path) -> bool:
    return (folder / SAVED_MODEL.manifest).exists()


def read(folder: Path) -> ModelDescription:
    """Return the description of the folder's model, in this release's format."""
    return _description(manifest.read(SAVED_MODEL, folder))


def load(folder: Path, open_model: Callable[[ModelDescription], Opened]) -> Opened:
    """Return `open_model(description)`. It is called again if the model was saved anew while it read the files."""
    return manifest.open_consistently(SAVED_MODEL, folder, lambda stored: open_model(_description(stored)))


def library(folder: Path, name: str) -> Path:
    """Return the path of a library, after checking its content."""
    return stored_files.checked_path(SAVED_MODEL, folder, name)


def files(folder: Path, listed: Mapping[str, str] | None) -> dict[str, bytes]:
    """Read the tokenizer's and the processor's files. A model that lists none takes those that the user put beside it.

    Args:
        listed: The digest of each file by its name, or None if the manifest does not say which files the model has.
    """
    if listed:
        return {name: stored_files.read(SAVED_MODEL, folder, File(name, digest)) for name, digest in listed.items()}
    # A killed save may have left the previous model's files. If the manifest does not say, they are this model's.
    leftovers = set() if listed is None else stored_files.in_journal(SAVED_MODEL, folder)
    contents = {}
    for name in tokenizer.FILES:
        content = stored_files.read_if_present(folder / name)
        if content is not None and File(name, digests.of_bytes(content)) not in leftovers:
            contents[name] = content
    return contents


def _description(stored: Manifest) -> ModelDescription:
    description: ModelDescription = saved_models.upgraded(stored.content, stored.version)
    return description
