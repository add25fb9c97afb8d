"""Tables that fit the terminal's width."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.records import text

_GAP = 2
# Optional columns go before a column of text gets narrower than this.
_COMFORTABLE = 24
_NARROWEST = 6


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a table gives way. Other columns keep their width.

    Attributes:
        wrapped: Columns whose text goes on in further lines.
        clipped: Columns of paths, which lose their start.
        optional: Columns that may be left out, the least needed first.
    """

    wrapped: tuple[str, ...] = ()
    clipped: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


def terminal_width() -> int | None:
    """None in a log, where a row stays on one line so that it can be searched."""
    with contextlib.suppress(KeyError, ValueError):
        if (columns := int(os.environ["COLUMNS"])) > 0:
            return columns
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            return os.get_terminal_size(stream.fileno()).columns or None
    return None


def print_table(rows: Sequence[Mapping[str, Any]], layout: Layout, *, stderr: bool = False) -> None:
    width = terminal_width()
    text.print_table(list(_fitted(rows, layout, width)) if rows and width else rows, stderr=stderr)


def print_paragraph(words: str) -> None:
    shown, width = text.printable(words), terminal_width()
    print("\n".join(_wrapped(shown, width)) if width else shown)


def _fitted(rows: Sequence[Mapping[str, Any]], layout: Layout, width: int) -> Iterator[dict[str, str]]:
    cells = text.cells(rows)
    widths = {name: max(text.width(name), *(text.width(row[name]) for row in cells)) for name in cells[0]}
    flexible = (*layout.wrapped, *layout.clipped)
    for name in layout.optional:
        if sum(min(w, _COMFORTABLE) + _GAP if n in flexible else w + _GAP for n, w in widths.items()) - _GAP > width:
            widths.pop(name, None)
    for _ in range(sum(widths.values()) + _GAP * (len(widths) - 1) - width):
        if roomy := [name for name in flexible if widths.get(name, 0) > max(_NARROWEST, len(name))]:
            widths[max(reversed(roomy), key=widths.__getitem__)] -= 1
    for row in cells:
        columns = [(_clipped if name in layout.clipped else _wrapped)(row[name], most) for name, most in widths.items()]
        yield from (dict(zip(widths, line, strict=True)) for line in itertools.zip_longest(*columns, fillvalue=""))


def _wrapped(cell: str, width: int) -> list[str]:
    if text.width(cell) <= width:
        return [cell]
    lines = [""]
    for word in cell.split():
        if lines[-1] and text.width(f"{lines[-1]} {word}") > width:
            lines.append("")
        for character in " " * bool(lines[-1]) + word:
            if text.width(lines[-1] + character) > width:
                lines.append("")
            lines[-1] += character
    return lines


def _clipped(cell: str, width: int) -> list[str]:
    if text.width(cell) <= width:
        return [cell]
    end = cell[1 - width :]
    while text.width(end) >= width:
        end = end[1:]
    return [f"…{end}"]
