"""What a file may ask of this process. Each limit is far above real use; past one, it is refused."""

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
    """Parsers recurse, so the depth is measured before one starts."""
    if text.count("[") + text.count("{") <= NESTING:
        return
    depth = 0
    for token in _STRINGS_AND_BRACKETS.finditer(text):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > NESTING:
            raise InputError(f"it is nested more than {NESTING} levels deep")
