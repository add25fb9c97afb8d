"""This module reads the JSON files that come with a model, within limits on their size and their depth."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from tilewright.errors import InputError
from tilewright.records import limits


def read_json(path: Path) -> Any:
    """Return what a JSON file holds, or None if there is no such file."""
    try:
        if not path.is_file() and not path.is_symlink():  # a copy of the Hub's cache may have links to nothing
            return None
        if path.stat().st_size > limits.WORKLOAD_BYTES:
            raise InputError(f"{path} is over {limits.WORKLOAD_BYTES >> 20} MiB")
        content = path.read_bytes()
        return parse_json(content.decode(json.detect_encoding(content)), path)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def read_settings(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, which is empty if there is no such file."""
    settings = read_json(path)
    if settings is None:
        return {}
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold a JSON object")
    return settings


def parse_json(text: str, path: Path) -> Any:
    """Parse text that came from the file at `path`, which an error names."""
    try:
        limits.refuse_deep(text)
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
