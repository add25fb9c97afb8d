"""An artifact's manifest: its content and the list of its files, in an envelope with a format and a checksum."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tilewright import digests
from tilewright.artifacts.files import File
from tilewright.artifacts.kinds import ArtifactKind
from tilewright.errors import Error, InputError
from tilewright.migrations import manifests as migrations

Opened = TypeVar("Opened")


@dataclass(frozen=True)
class Manifest:
    """A manifest whose checksum was found to be right.

    Attributes:
        version: The format number that it was written in.
        content: What the artifact holds, as JSON data of that format.
        files: The other files that belong to the artifact.
    """

    version: int
    content: dict[str, Any]
    files: frozenset[File]


def encode(kind: ArtifactKind, content: Mapping[str, object], files: Collection[File]) -> bytes:
    """Return the bytes of a manifest in this release's format."""
    body = _encode_body(content, dict(sorted(files)))
    header = {"format": kind.format, "version": kind.version, "checksum": digests.of_bytes(body)}
    return _compact(header).removesuffix(b"}") + b"," + body


def read(kind: ArtifactKind, folder: Path) -> Manifest:
    """Read and check the folder's manifest.

    Raises:
        Damaged: It cannot be parsed, or was altered.
        InputError: It is missing, belongs to something else, or needs a newer release.
    """
    return _decode(kind, folder, _read_bytes(kind, folder))


def open_consistently(kind: ArtifactKind, folder: Path, open_files: Callable[[Manifest], Opened]) -> Opened:
    """Return `open_files(manifest)`, and call it again if a commit replaced the artifact in the meantime.

    Readers take no lock. This is how they get the old artifact or the new one, and never a mixture or a missing file.
    """
    while True:
        stored = _read_bytes(kind, folder)
        try:
            opened = open_files(_decode(kind, folder, stored))
        except (Error, OSError):
            if _read_bytes(kind, folder) == stored:
                raise
        else:
            if _read_bytes(kind, folder) == stored:
                return opened


def _read_bytes(kind: ArtifactKind, folder: Path) -> bytes:
    try:
        return (folder / kind.manifest).read_bytes()
    except OSError as error:
        raise InputError(f"{folder} is not a {kind.noun}: cannot read {kind.manifest} ({error.strerror})") from None


def _decode(kind: ArtifactKind, folder: Path, stored: bytes) -> Manifest:
    """Parse a manifest's bytes, and refuse one that is damaged, another program's, or of a newer format."""
    path = folder / kind.manifest
    try:
        envelope = json.loads(stored)
        # Under a name that other programs use too, JSON with no format is theirs.
        is_tagged = kind.replaces_damaged or (isinstance(envelope, dict) and "format" in envelope)
        is_ours = is_tagged and envelope["format"] == kind.format
        if is_ours and envelope["version"] <= kind.version:
            return _checked(envelope, stored)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise kind.damaged(path, str(error) if isinstance(error, ValueError) else repr(error)) from None
    if not is_ours:
        raise InputError(f"{path} is not a {kind.noun}'s manifest: it belongs to something else")
    raise InputError(f"{folder} is a {kind.noun} of format {envelope['version']}, which needs a newer Tilewright")


def _checked(envelope: dict[str, Any], stored: bytes) -> Manifest:
    """Check the checksum. Kernels trust their manifest: with another shape or layout they would read out of bounds."""
    if migrations.has_old_envelope(envelope):
        content, files = migrations.unwrap(envelope)
    else:
        content, files, checksum = envelope["content"], envelope["files"], envelope["checksum"]
        # Encoding a model's content again takes milliseconds, so that is done only if a tool reformatted the file.
        stored_body = stored[stored.find(b'"content":') :]
        if checksum != digests.of_bytes(stored_body) and checksum != digests.of_bytes(_encode_body(content, files)):
            raise ValueError("it was altered")
    return Manifest(envelope["version"], content, frozenset(File(*entry) for entry in files.items()))


def _encode_body(content: Mapping[str, object], files: Mapping[str, str]) -> bytes:
    """Return the end of a manifest, from its key "content" on. The checksum is the digest of these bytes."""
    return _compact({"content": content, "files": files}).removeprefix(b"{")


def _compact(data: object) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode()
