"""Values and tables for people. Whatever a name holds, it is shown and never interpreted."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.4g} {unit}"


def times(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio:.2f}×"


def share(part: float | None) -> str | None:
    return None if part is None else f"{part:.0%}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def machine(hardware: str, threads: int) -> str:
    return f"{hardware}, {count(threads, 'thread')}"


def printable(value: object) -> str:
    """Control characters as escapes, so that text cannot drive the terminal."""
    shown = str(value)
    if shown.isprintable():
        return shown
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in shown)


def printable_lines(value: object) -> str:
    return "\n".join(map(printable, str(value).expandtabs().split("\n")))


def print_table(rows: Sequence[Mapping[str, Any]], *, stderr: bool = False) -> None:
    for line in table(rows):
        print(line, file=sys.stderr if stderr else sys.stdout)


def table(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Aligned columns, a row on a line so that it can be searched."""
    shown = cells(rows)
    lines = [list(shown[0]), *(list(row.values()) for row in shown)] if shown else []
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (cell + " " * (most - width(cell)) for cell, most in zip(line, widths, strict=True))
        yield "  ".join(padded).rstrip()


def cells(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """The rows as text. Columns with no value are left out."""
    columns = [name for name in (rows[0] if rows else ()) if any(row[name] is not None for row in rows)]
    return [{name: "-" if row[name] is None else printable(row[name]) for name in columns} for row in rows]


def width(cell: str) -> int:
    return len(cell) if cell.isascii() else sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in cell)
