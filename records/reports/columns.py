"""Tables that fit the terminal's width."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.records import text

_GAP = 2
# Optional columns are dropped before a column of text is made narrower than this.
_COMFORTABLE = 24
_NARROWEST = 6


@dataclass(frozen=True, kw_only=True)
class TableLayout:
    """The ways in which a table may shrink to fit the terminal. Columns that are not named keep their width.

    Attributes:
        wrapped: Columns whose text may continue on further lines.
        clipped: Columns of paths, whose start may be cut off.
        optional: Columns that may be left out, the least needed first.
    """

    wrapped: tuple[str, ...] = ()
    clipped: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


def terminal_width() -> int | None:
    """Return the terminal's width, or None in a log, where a row stays on one line so that it can be searched for."""
    with contextlib.suppress(KeyError, ValueError):
        if (columns := int(os.environ["COLUMNS"])) > 0:
            return columns
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            return os.get_terminal_size(stream.fileno()).columns or None
    return None


def print_table(rows: Sequence[Mapping[str, object]], layout: TableLayout, *, stderr: bool = False) -> None:
    width = terminal_width()
    text.print_table(list(_fitted(rows, layout, width)) if rows and width else rows, stderr=stderr)


def print_paragraph(words: str) -> None:
    shown, width = text.printable(words), terminal_width()
    print("\n".join(_wrapped(shown, width)) if width else shown)


def _fitted(rows: Sequence[Mapping[str, object]], layout: TableLayout, width: int) -> Iterator[dict[str, str]]:
    """Yield the lines of the table as rows, with the columns dropped, wrapped and clipped to fit the width."""
    cells = text.cells(rows)
    widths = {name: max(text.width(name), *(text.width(row[name]) for row in cells)) for name in cells[0]}
    flexible = (*layout.wrapped, *layout.clipped)
    for optional in layout.optional:
        needed = [min(full, _COMFORTABLE) if name in flexible else full for name, full in widths.items()]
        if sum(needed) + _GAP * (len(needed) - 1) > width:
            widths.pop(optional, None)
    excess = sum(widths.values()) + _GAP * (len(widths) - 1) - width
    for _ in range(excess):  # Take one character at a time from the widest flexible column.
        shrinkable = [name for name in flexible if widths.get(name, 0) > max(_NARROWEST, len(name))]
        if shrinkable:
            widths[max(reversed(shrinkable), key=widths.__getitem__)] -= 1
    for row in cells:
        columns = [
            _clipped(row[name], limit) if name in layout.clipped else _wrapped(row[name], limit)
            for name, limit in widths.items()
        ]
        yield from (dict(zip(widths, line, strict=True)) for line in itertools.zip_longest(*columns, fillvalue=""))


def _wrapped(cell: str, width: int) -> list[str]:
    """Break a cell into lines of at most `width` columns, between words where possible."""
    if text.width(cell) <= width:
        return [cell]
    lines = [""]
    for word in cell.split():
        if lines[-1] and text.width(f"{lines[-1]} {word}") > width:
            lines.append("")
        for character in f" {word}" if lines[-1] else word:
            if text.width(lines[-1] + character) > width:
                lines.append("")
            lines[-1] += character
    return lines


def _clipped(cell: str, width: int) -> list[str]:
    """Cut the start off a cell that is wider than `width`, and put an ellipsis in its place."""
    if text.width(cell) <= width:
        return [cell]
    end = cell[1 - width :]
    while text.width(end) >= width:
        end = end[1:]
    return [f"…{end}"]
