"""A kernel's view of a matrix in segments, as tilewright.ops.sparse.storage packs it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.schedules.cpu.emit import TirExpr, loop
from tilewright.schedules.cpu.sparse.numbers import Indices, Numbers
from tilewright.search_space.layouts.base import Segments
from tilewright.search_space.operators.sparse import SHORT_COLUMNS, SparseProduct

TENSORS = ("parts", "bands", "firsts", "starts", "rows", "columns", "values")


@dataclass(frozen=True)
class Band:
    """A band: the rows from `start` to `stop`, counted in blocks, and the range of their segments."""

    start: TirExpr
    stop: TirExpr
    segments: tuple[TirExpr, TirExpr]


@dataclass(frozen=True)
class Segment:
    """A segment: the stored blocks from `start` to `stop`, all in one row of blocks."""

    number: TirExpr
    row: TirExpr
    start: TirExpr
    stop: TirExpr


class Rows:
    """The loops over a packed matrix's bands and segments, and its `columns` and `values`."""

    def __init__(self, op: SparseProduct, layout: Segments, tensors: Mapping[str, TirExpr]) -> None:
        self._parts, self._bands, self._firsts, self._starts, self._rows = (Indices(tensors[n]) for n in TENSORS[:5])
        self._in_order = not (layout.sort or layout.block_k)
        self.columns = Indices(tensors["columns"], "uint16" if op.columns <= SHORT_COLUMNS else "int32")
        self.values = Numbers(op.dtype).computed_array(tensors["values"])

    @contextmanager
    def bands(self, part: TirExpr) -> Iterator[Band]:
        with loop(self._parts[part], self._parts[part + 1]) as band:
            yield Band(self._bands[band], self._bands[band + 1], (self._firsts[band], self._firsts[band + 1]))

    @contextmanager
    def segments(self, band: Band) -> Iterator[Segment]:
        with loop(*band.segments) as number:
            row = number if self._in_order else self._rows[number]
            yield Segment(number, row, self._starts[number], self._starts[number + 1])
