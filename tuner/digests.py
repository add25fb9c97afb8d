"""This module computes the digests that name files and check their content."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path


def of_bytes(*parts: str | bytes) -> str:
    """Return 32 hexadecimal digits that identify a sequence of byte strings or texts."""
    encoded = (part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(b"\0".join(encoded)).hexdigest()[:32]


def of_json(data: object) -> str:
    """Return the digest of JSON data, whatever the order of its keys."""
    return of_bytes(json.dumps(data, sort_keys=True))


def in_name(path: Path) -> str:
    """Return the digest that ends a file's stem, as in `linear-DIGEST.so` or `DIGEST.o`."""
    return path.stem.rpartition("-")[2]


def matches_name(path: Path) -> bool:
    """Tell whether the file exists, and its content has the digest in its name."""
    try:
        return of_bytes(path.read_bytes()) == in_name(path)
    except OSError:
        return False
