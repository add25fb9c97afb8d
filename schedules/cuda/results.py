"""This module takes a block's sums from shared memory to the output: the epilogue, and the merging of a split sum."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.schedules.cuda.emit import (
    Registers,
    TirExpr,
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
from tilewright.search_space.specs import DTYPE_BYTES

_PARTIALS = "partials"
_MERGE_THREADS = 128


@dataclass(frozen=True)
class Sums:
    """A block's sums in shared memory: `layers` of `rows` × `columns`, which add up.

    Each row is `padding` elements longer, and the first row begins at the element `start`.
    """

    rows: int
    columns: int
    padding: int
    layers: int = 1
    start: TirExpr = 0

    def offset(self, row: TirExpr, column: TirExpr, layer: TirExpr = 0) -> TirExpr:
        return (layer * self.rows + row) * (self.columns + self.padding) + column + self.start


@dataclass(frozen=True)
class Results:
    """An emitter of a product's results.

    With a `split` sum, each part goes to scratch memory, and a second kernel adds the parts in a fixed order.
    """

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
        origin: Sequence[TirExpr],
        aligned: bool = False,
        meet: Callable[[], None] = barrier,
    ) -> None:
        """Emit the epilogue of a block's sums, or the store of its part of a split sum.

        Args:
            origin: The block's part of the sum, its batch, its first row and its first column.
            aligned: True if a run-time n is whole vectors.
            meet: A function that emits a barrier for the `thread.count` threads that store.
        """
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
                runs = [(r + i, c, 1) for i in range(width)] if transposed else [(r, c, width)]
                layers = [
                    [
                        v
                        for i, j, length in runs
                        for v in thread.shared.read(sums.offset(i, j, layer), result.sums, length)
                    ]
                    for layer in range(sums.layers)
                ]
                values = [functools.reduce(operator.add, terms) for terms in zip(*layers, strict=True)]
                offset = let(batch * m * n + (column * m + row if transposed else row * n + column))
                if self.split > 1:
                    thread.memories[_PARTIALS].write(part * batches * m * n + offset, result.sums, values)
                else:
                    self._finish(thread, offset, column, values)

    def merge(self, candidate: Launches) -> None:
        """Add the kernel that sums the parts of a split sum, if there are any."""
        if self.split == 1:
            return
        result, width = self.result, min(self._width, 4)
        with candidate.kernel("merge", ceil_div(self._elements, width * _MERGE_THREADS), _MERGE_THREADS) as thread:
            batches, m, n = map(thread.size, (result.batch, result.m, result.n))
            offset = let((long(thread.block) * thread.count + thread.number) * width)
            with when(offset < batches * m * n):
                totals = Registers(result.sums, width, 0)
                for part in range(self.split):
                    for i, value in enumerate(
                        thread.memories[_PARTIALS].read(offset + part * batches * m * n, result.sums, width)
                    ):
                        totals[i] += value
                self._finish(thread, offset, let(offset // m if result.transposed else offset % n), list(totals))

    @property
    def _elements(self) -> Size:
        return self.result.batch * self.result.m * self.result.n

    @property
    def _width(self) -> int:
        result = self.result
        return divisor(result.m if result.transposed else result.n, VECTOR_BYTES // DTYPE_BYTES[result.dtype])

    def _inside(self, thread: Thread, row: TirExpr, column: TirExpr) -> TirExpr:
        edges = zip((row, column), (self.result.m, self.result.n), self.tile, strict=True)
        return all_of(*(divisor(extent, tile) == tile or at < thread.size(extent) for at, extent, tile in edges))

    def _finish(self, thread: Thread, offset: TirExpr, column: TirExpr, values: Sequence[TirExpr]) -> None:
        """Apply the epilogue to sums that lie side by side in the output, from `offset` on, and write them."""
        width, effect = len(values), self.result.epilogue
        shared = self.result.transposed  # all have one column
        emitter = ThreadValues(thread, {}).at(
            {"vector": offset // width, "columns": column if shared else column // width}
        )
        effects = []
        for i, value in enumerate(values):
            its_column = variable("columns") if shared else variable("columns") * width + i
            at = {"place": variable("vector") * width + i, "column": its_column}
            sums = slot(0, self.result.sums), slot(i, self.result.sums)
            emitter.known[sums[1]] = let(value)
            effects.append(rewrite(substitute(effect, at), lambda node: node, dict([sums])))
        emitter.load(effects)
        emitter.write(effects)
