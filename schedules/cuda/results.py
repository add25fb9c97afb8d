"""From a block's sums in shared memory to the output: the epilogue, and the merging of a split sum."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.schedules.cuda.emit import (
    Expr,
    Registers,
    all_of,
    barrier,
    ceil_div,
    let,
    long,
    loop,
    when,
)
from tilewright.schedules.cuda.launches import Launches, Thread
from tilewright.schedules.cuda.values import ThreadValues
from tilewright.search_space.cuda.device import VECTOR_BYTES
from tilewright.search_space.cuda.gemm import GemmOutput, divisor
from tilewright.search_space.ir.expressions import Size, rewrite, substitute, variable
from tilewright.search_space.ir.nests import slot
from tilewright.search_space.operators.base import DTYPE_BYTES

_PARTIALS = "partials"
_MERGE_THREADS = 128


@dataclass(frozen=True)
class Sums:
    """`layers` of `rows` × `columns` in shared memory, which add up. Each row is `padding` longer, and
    the first is `start` elements in."""

    rows: int
    columns: int
    padding: int
    layers: int = 1
    start: Expr = 0

    def place(self, row: Expr, column: Expr, layer: Expr = 0) -> Expr:
        return (layer * self.rows + row) * (self.columns + self.padding) + column + self.start


@dataclass(frozen=True)
class Results:
    """With a `split` sum, each part goes to scratch memory, and a second kernel adds them in a fixed order."""

    result: GemmOutput
    split: int
    tile: tuple[int, int]  # of a block

    @property
    def scratch(self) -> dict[str, Size]:
        return {_PARTIALS: 4 * self.split * self._elements} if self.split > 1 else {}

    def store(
        self,
        thread: Thread,
        sums: Sums,
        origin: Sequence[Expr],
        aligned: bool = False,
        meet: Callable[[], None] = barrier,
    ) -> None:
        """`origin` is the block's part of the sum, batch, first row and first column. If `aligned`, a run-time n
        is whole vectors. The `thread.count` threads that store must all `meet`."""
        result, (part, batch, top, left) = self.result, map(long, origin)
        batches, m, n = map(thread.size, (result.batch, result.m, result.n))
        run, transposed = sums.rows if result.transposed else sums.columns, result.transposed
        width = min(
            VECTOR_BYTES // DTYPE_BYTES[result.dtype] if aligned and not isinstance(n, int) else self._width, run
        )
        count = sums.rows * sums.columns // width
        meet()
        with loop(ceil_div(count, thread.count)) as turn:
            number = let(turn * thread.count + thread.number)
            outer, inner = let(number // (run // width)), let(number % (run // width) * width)
            r, c = (inner, outer) if transposed else (outer, inner)
            row, column = let(top + r), let(left + c)
            with when(all_of(count % thread.count == 0 or number < count, self._inside(thread, row, column))):
                places = [(r + i, c, 1) for i in range(width)] if transposed else [(r, c, width)]
                layers = [
                    [v for i, j, each in places for v in thread.shared.read(sums.place(i, j, layer), result.sums, each)]
                    for layer in range(sums.layers)
                ]
                values = [functools.reduce(operator.add, terms) for terms in zip(*layers, strict=True)]
                place = let(batch * m * n + (column * m + row if transposed else row * n + column))
                if self.split > 1:
                    thread.memories[_PARTIALS].write(part * batches * m * n + place, result.sums, values)
                else:
                    self._finish(thread, place, column, values)

    def merge(self, candidate: Launches) -> None:
        if self.split == 1:
            return
        result, width = self.result, min(self._width, 4)
        with candidate.kernel("merge", ceil_div(self._elements, width * _MERGE_THREADS), _MERGE_THREADS) as thread:
            batches, m, n = map(thread.size, (result.batch, result.m, result.n))
            place = let((long(thread.block) * thread.count + thread.number) * width)
            with when(place < batches * m * n):
                totals = Registers(result.sums, width, 0)
                for part in range(self.split):
                    for i, value in enumerate(
                        thread.memories[_PARTIALS].read(place + part * batches * m * n, result.sums, width)
                    ):
                        totals[i] += value
                self._finish(thread, place, let(place // m if result.transposed else place % n), list(totals))

    @property
    def _elements(self) -> Size:
        return self.result.batch * self.result.m * self.result.n

    @property
    def _width(self) -> int:
        result = self.result
        return divisor(result.m if result.transposed else result.n, VECTOR_BYTES // DTYPE_BYTES[result.dtype])

    def _inside(self, thread: Thread, row: Expr, column: Expr) -> Expr:
        edges = zip((row, column), (self.result.m, self.result.n), self.tile, strict=True)
        return all_of(*(divisor(extent, tile) == tile or at < thread.size(extent) for at, extent, tile in edges))

    def _finish(self, thread: Thread, place: Expr, column: Expr, values: Sequence[Expr]) -> None:
        """`values` lie side by side in the output."""
        width, effect = len(values), self.result.epilogue
        shared = self.result.transposed  # all have one column
        emitter = ThreadValues(thread, {}).at(
            {"vector": place // width, "columns": column if shared else column // width}
        )
        effects = []
        for i, value in enumerate(values):
            own = variable("columns") if shared else variable("columns") * width + i
            at = {"place": variable("vector") * width + i, "column": own}
            sums = slot(0, self.result.sums), slot(i, self.result.sums)
            emitter.known[sums[1]] = let(value)
            effects.append(rewrite(substitute(effect, at), lambda node: node, dict([sums])))
        emitter.load(effects)
        emitter.write(effects)
