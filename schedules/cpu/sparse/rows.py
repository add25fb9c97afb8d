"""This module emits the loops over a sparse matrix in the `Segments` layout, which tuner/ops/sparse/storage.py packs.

The layout is CSR with more levels. Rows are grouped into *blocks*, blocks into *bands*, and bands into *parts* of equal
work. A *segment* is the stored columns of one block of rows, within one range of columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.schedules.cpu.emit import TirExpr, loop
from tilewright.schedules.cpu.sparse.numbers import Indices, Numbers
from tilewright.search_space.layouts.base import Segments
from tilewright.search_space.operators.sparse import SHORT_COLUMNS, SparseProduct

# The packed matrix's tensors, in the order of the kernel's arguments:
#   parts    each part's first band
#   bands    each band's first block of rows
#   firsts   each band's first segment
#   starts   each segment's first position in `columns`
#   rows     each segment's block of rows
#   columns  the index of each stored column
#   values   each stored column's values, one for each row of its block
# The first four have one more entry, for the end.
TENSORS = ("parts", "bands", "firsts", "starts", "rows", "columns", "values")


@dataclass(frozen=True)
class Band:
    """A band covers the blocks of rows from `start` to `stop`. `segments` has its first segment and their end."""

    start: TirExpr
    stop: TirExpr
    segments: tuple[TirExpr, TirExpr]


@dataclass(frozen=True)
class Segment:
    """A segment holds the stored columns from position `start` to `stop`, all in the block of rows numbered `row`."""

    number: TirExpr
    row: TirExpr
    start: TirExpr
    stop: TirExpr


class Rows:
    """This class emits the loops over a packed matrix's bands and segments, and reads its `columns` and `values`."""

    def __init__(self, op: SparseProduct, layout: Segments, tensors: Mapping[str, TirExpr]) -> None:
        self._parts, self._bands, self._firsts, self._starts, self._rows = (Indices(tensors[n]) for n in TENSORS[:5])
        # Unless segments are sorted or cut into ranges of columns, segment i is block i, and `rows` need not be read.
        self._segments_are_rows = not (layout.sort or layout.block_k)
        self.columns = Indices(tensors["columns"], "uint16" if op.columns <= SHORT_COLUMNS else "int32")
        self.values = Numbers(op.dtype).computed_array(tensors["values"])

    @contextmanager
    def bands(self, part: TirExpr) -> Iterator[Band]:
        """Emit a loop over the bands of one part."""
        with loop(self._parts[part], self._parts[part + 1]) as band:
            yield Band(self._bands[band], self._bands[band + 1], (self._firsts[band], self._firsts[band + 1]))

    @contextmanager
    def segments(self, band: Band) -> Iterator[Segment]:
        """Emit a loop over the segments of one band."""
        with loop(*band.segments) as number:
            row = number if self._segments_are_rows else self._rows[number]
            yield Segment(number, row, self._starts[number], self._starts[number + 1])
