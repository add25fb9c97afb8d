"""Converts saved models of format 1 to today's, once, as they are read."""

from __future__ import annotations

from typing import Any

_BLOCK = 4096


def upgraded(model: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the model of a manifest of this version in today's format."""
    return _from_format_1(model) if version == 1 else dict(model)


def _from_format_1(model: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has a checksum in each constant, and lists no tokenizer's files: `files` becomes None."""
    constants = {tuple(constant) for machine in model["machines"] for constant in machine["constants"]}
    pieces = [[start, start + size + -size % _BLOCK, checksum] for start, size, _, _, checksum in sorted(constants)]
    machines = [
        {"steps": [], **machine, "constants": [constant[:4] for constant in machine["constants"]]}
        for machine in model["machines"]
    ]
    return {
        "generation": "the release that saved it had none; save it again",
        **model,
        "machines": machines,
        "checksums": {"kind": "crc32 of sums", "pieces": pieces},
        "files": None,
        "labels": None,
        "task": None,
    }
