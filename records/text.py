"""Formats values and tables for people. Control characters in a name are shown as escapes, never interpreted."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence


def duration(seconds: float | None) -> str | None:
    """Format seconds in the unit that suits them, such as "12.5 ms"."""
    if seconds is None:
        return None
    if seconds >= 1:
        return f"{seconds:.4g} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.4g} ms"
    return f"{seconds * 1e6:.4g} µs"


def times(ratio: float | None) -> str | None:
    """Format a ratio, such as "1.50×"."""
    return None if ratio is None else f"{ratio:.2f}×"


def share(part: float | None) -> str | None:
    """Format a fraction as a whole percentage."""
    return None if part is None else f"{part:.0%}"


def count(number: int, noun: str) -> str:
    """Format a number with its noun in the singular or the plural, such as "2 threads"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def machine(hardware: str, threads: int) -> str:
    return f"{hardware}, {count(threads, 'thread')}"


def printable(value: object) -> str:
    """Return the value as text with its control characters escaped, so that it cannot drive the terminal."""
    shown = str(value)
    if shown.isprintable():
        return shown
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in shown)


def printable_lines(value: object) -> str:
    """Return the value as printable text, but keep its line breaks."""
    return "\n".join(map(printable, str(value).expandtabs().split("\n")))


def print_table(rows: Sequence[Mapping[str, object]], *, stderr: bool = False) -> None:
    for line in table(rows):
        print(line, file=sys.stderr if stderr else sys.stdout)


def table(rows: Sequence[Mapping[str, object]]) -> Iterator[str]:
    """Yield the lines of a table with aligned columns. A row is never wrapped, so that it can be searched for."""
    shown = cells(rows)
    lines = [list(shown[0]), *(list(row.values()) for row in shown)] if shown else []
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (cell + " " * (column_width - width(cell)) for cell, column_width in zip(line, widths, strict=True))
        yield "  ".join(padded).rstrip()


def cells(rows: Sequence[Mapping[str, object]]) -> list[dict[str, str]]:
    """Return the rows with every value as text, leaving out the columns that have no value in any row."""
    columns = [name for name in (rows[0] if rows else ()) if any(row[name] is not None for row in rows)]
    return [{name: "-" if row[name] is None else printable(row[name]) for name in columns} for row in rows]


def width(cell: str) -> int:
    """Return the number of terminal columns that the text takes. Wide East Asian characters take two."""
    if cell.isascii():
        return len(cell)
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in cell)
