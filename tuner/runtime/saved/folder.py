"""A saved model's folder. Its manifest names every other file of the model, with a digest of the content.

The weights and the libraries have their digests in their names. The tokenizer's and the processor's files keep the
names that other libraries look for, so while a save replaces the manifest, they are parked under names with digests.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright.errors import InputError
from tilewright.migrations import saved_models
from tilewright.runtime import cache
from tilewright.runtime.text import tokenizer

FORMAT, FORMAT_VERSION = "tilewright-model", 2
MANIFEST = "tilewright-model.json"
# It is there during a save, and after one that was killed. It lists the files of the old model and of the new one.
JOURNAL = "tilewright-saving.json"


class Damaged(InputError):
    """A file of a saved model that is missing, or is not as it was saved."""


def path_of(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value) or not str(value):
        raise InputError(f"{name} must be a path, not {value!r}")
    return Path(value).absolute()


def encoded(model: dict[str, Any]) -> bytes:
    """Return the content of the manifest that describes `model`."""
    manifest = {"format": FORMAT, "version": FORMAT_VERSION, "checksum": digest(model), "model": model}
    return json.dumps(manifest, separators=(",", ":")).encode()


def read(folder: Path) -> dict[str, Any]:
    """Return the model that the folder's manifest describes, in today's format."""
    return decoded(folder, manifest_of(folder))


def manifest_of(folder: Path) -> bytes:
    try:
        return (folder / MANIFEST).read_bytes()
    except OSError as error:
        raise InputError(f"{folder} is not a saved model: cannot read {MANIFEST} ({error.strerror})") from None


def decoded(folder: Path, content: bytes) -> dict[str, Any]:
    """Check the content of the folder's manifest, and return its model in today's format."""
    try:
        manifest = json.loads(content)
        ours = manifest["format"] == FORMAT
        if ours and manifest["version"] <= FORMAT_VERSION:
            # Kernels trust their plan: with other sizes they would read out of bounds.
            if manifest["checksum"] != digest(manifest["model"]):
                raise ValueError("it was altered")
            return saved_models.upgraded(manifest["model"], manifest["version"])
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise damaged(folder / MANIFEST, str(error) if isinstance(error, ValueError) else repr(error)) from None
    if not ours:
        raise InputError(f"{folder / MANIFEST} belongs to another program")
    raise InputError(f"{folder} is a saved model of format {manifest['version']}, which needs a newer Tilewright")


def library(folder: Path, name: str) -> Path:
    """Return the path of a library, once its content is checked."""
    if not cache.intact(folder / name):
        raise damaged(
            folder / name, "its content does not match its name" if (folder / name).exists() else "it is missing"
        )
    return folder / name


def files(folder: Path, digests: Mapping[str, str] | None) -> dict[str, bytes]:
    """Read the tokenizer's and the processor's files. A model that was saved with none takes those that the user put
    beside it."""
    if digests:
        return {name: _checked(folder, name, wanted) for name, wanted in digests.items()}
    added = {name: content for name in tokenizer.FILES if (content := content_of(folder / name)) is not None}
    # A killed save may have left the last model's. But a model of format 1 lists none, so those are its own.
    leftovers = set() if digests is None else journal(folder)
    return {name: content for name, content in added.items() if (name, cache.digest(content)) not in leftovers}


def parked(name: str, file_digest: str) -> str:
    """Return the name that a tokenizer's or a processor's file has while a save replaces the manifest."""
    return f"{name}.{file_digest}"


def journal(folder: Path) -> set[tuple[str, str]]:
    """Return the names and digests of the files that an unfinished save has listed."""
    try:
        return {(name, file_digest) for name, file_digest in json.loads(content_of(folder / JOURNAL) or "[]")}
    except (TypeError, ValueError):
        raise InputError(f"{folder / JOURNAL} is damaged; delete it") from None


def content_of(path: Path) -> bytes | None:
    """Return the file's bytes, or None if there is no such file."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def damaged(path: Path, cause: str) -> Damaged:
    return Damaged(f"{path} is damaged ({cause[:200]}); copy or save the model again")


def digest(data: object) -> str:
    """Return the digest of JSON data."""
    return cache.digest(json.dumps(data, sort_keys=True))


def _checked(folder: Path, name: str, wanted: str) -> bytes:
    # A save may move the file in either direction between two reads, hence the third.
    for candidate in (name, parked(name, wanted), name):
        if (content := content_of(folder / candidate)) is not None and cache.digest(content) == wanted:
            return content
    raise damaged(
        folder / name, "it is missing" if content is None else "it is not the one that the model was saved with"
    )
