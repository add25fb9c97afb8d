"""Limits on what a file may contain. Each is far above real use, and a file that exceeds one is refused."""

from __future__ import annotations

import re

from tilewright.errors import InputError

WORKLOAD_BYTES = 16 << 20
WORKLOAD_ROWS = 10_000
LINE_BYTES = 1 << 20  # one record of an export
PROFILE_BYTES = LINE_BYTES // 2  # a model's profile, which shares a line with a record
NESTING = 32
NAME_CHARACTERS = 1000
LOG_CHARACTERS = 64_000
THREADS = 4096

_STRINGS_AND_BRACKETS = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[\[\]{}]')


def refuse_deep(text: str) -> None:
    """Raise if JSON text is nested too deeply. The parser recurses, so this must run before it."""
    if text.count("[") + text.count("{") <= NESTING:
        return
    depth = 0
    for token in _STRINGS_AND_BRACKETS.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        if depth > NESTING:
            raise InputError(f"it is nested more than {NESTING} levels deep")
