"""SpMM's main loop: each non-zero adds a multiple of one row of x to a tile of sums in registers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.schedules.cpu.emit import Memory, TirExpr, ceil_steps, digits, lanes_in, let, loop, minimum, tasks, when
from tilewright.schedules.cpu.loops.values import Scope, Values
from tilewright.schedules.cpu.sparse.numbers import Cursor, Numbers, Sum, Value, add, splat, steps, transposed
from tilewright.schedules.cpu.sparse.rows import Band, Rows, Segment
from tilewright.search_space.cpu.sparse_products import SpmmSpace
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.integers import ceil_div, round_up
from tilewright.search_space.ir.expressions import rewrite, substitute, symbol, variable
from tilewright.search_space.ir.nests import read, slot
from tilewright.search_space.space import Knobs
from tilewright.search_space.specs import DTYPE_BYTES, FLOATS


class Operands:
    """The dense operands of an SpMM, and the epilogue that takes sums to the output."""

    def __init__(self, space: SpmmSpace, size: TirExpr, tensors: Mapping[str, TirExpr]) -> None:
        self.op = op = space.op
        self.numbers = Numbers(op.dtype)
        self.memories = {spec.name: self.numbers.array(tensors[spec.name]) for spec in (*op.inputs[1:], op.output)}
        self.x, self.n = self.memories["x"], size if op.dynamic else op.sizes[0]
        self.epilogue = op.epilogue_effect(op.dtype) if op.dtype in FLOATS else None

    def finish(self, sums: Value, row: TirExpr, column: TirExpr) -> None:
        """Apply the epilogue to the sums of neighbours in one row of the output, and write them."""
        offset, lanes = row * (self.op.rows if self.op.right else self.n) + column, lanes_in(sums[0])
        if self.epilogue is None:
            return self.numbers.store(self.memories["out"], offset, sums)
        cell = self.numbers.stack(lanes)
        self.numbers.store(cell, 0, sums)
        scope = Scope(lanes, {**self.memories, "sums": cell}, {"lane": 0}).at(first=offset, left=column)
        lane, from_memory = variable("lane"), {slot(0, "float32"): read("sums", variable("lane"), "float32")}
        effect = substitute(self.epilogue, {"place": symbol("first") + lane, "column": symbol("left") + lane})
        return Values(scope, "lane" if lanes > 1 else None).write(rewrite(effect, lambda node: node, from_memory))


@dataclass(frozen=True)
class _Tile:
    """A tile of x, which has `columns` of its columns from `first` on, and is `vectors` vectors wide.

    The tile's first row begins at `start` in `source`, and each next row `stride` elements later.
    """

    first: TirExpr
    columns: TirExpr
    vectors: int
    source: Memory
    start: TirExpr
    stride: TirExpr
    padded: bool


class Tiles:
    """An emitter of SpMM's tasks, each of which takes one tile of x's columns and one part of the matrix."""

    def __init__(self, space: SpmmSpace, knobs: Knobs, operands: Operands, matrix: Rows) -> None:
        self.op, self.knobs, self.operands, self.matrix = space.op, knobs, operands, matrix
        self.numbers, self.lanes, self.height = operands.numbers, space.tile_lanes, knobs["height"]
        self.width, self.band = knobs["vectors"] * self.lanes, space.segments(knobs).band * self.height

    @classmethod
    def emit(cls, space: SpmmSpace, knobs: Knobs, operands: Operands, matrix: Rows) -> None:
        """Emit a task for each tile of x's columns and each part of the matrix. A narrow last tile has its own code."""
        self, n = cls(space, knobs, operands, matrix), operands.n
        count = let(ceil_steps(n, self.width))
        with tasks(let(count * knobs["parts"]), knobs["threads"]) as task:
            tile, part = digits(task, [count, knobs["parts"]])
            first = let(tile * self.width)
            if not isinstance(n, int) or n >= self.width:
                with when(first + self.width <= n if not isinstance(n, int) or n % self.width else True):
                    self._task(first, self.width, part)
            if not isinstance(n, int) or n % self.width:
                with when(first + self.width > n if not isinstance(n, int) or n > self.width else True):
                    self._task(first, n % self.width if isinstance(n, int) else let(n - first), part)

    def _task(self, first: TirExpr, columns: TirExpr, part: TirExpr) -> None:
        """Emit the product of one part of the matrix with `columns` columns of x from `first` on.

        A band's sums are staged in a workspace if its rows come in several segments, or if the result is transposed.
        Otherwise each segment's rows are finished at once.
        """
        vectors = ceil_div(columns, self.lanes) if isinstance(columns, int) else self.knobs["vectors"]
        tile = _Tile(first, columns, vectors, self.operands.x, first, self.operands.n, padded=False)
        if self.knobs["pack"]:
            tile = self._packed(tile)
        staged = self.knobs["block_k"] or self.op.right
        stride = vectors * self.lanes
        sums = self.numbers.workspace(self.band * stride) if staged else None
        with self.matrix.bands(part) as band:
            if sums and self.knobs["block_k"]:
                with loop(0, (band.stop - band.start) * (self.height * vectors)) as at:
                    self.numbers.store(sums, at * self.lanes, self.numbers.zeros(self.lanes))
            with self.matrix.segments(band) as segment:
                row_at = let((segment.row - band.start) * (self.height * stride))
                kept = sums or self.numbers.stack(self.height * stride)
                for number, value in enumerate(self._sums(tile, segment)):
                    at = number * self.lanes + (row_at if sums else 0)
                    if self.knobs["block_k"]:
                        value = add(value, self.numbers.load(kept, at, self.lanes))
                    self.numbers.store(kept, at, value)
                if not sums:
                    self._finish_rows(tile, kept, segment.row, segment.row + 1, unrolled=not self.op.steps)
            if sums and self.op.right:
                self._finish_transposed(tile, sums, band)
            elif sums:
                self._finish_rows(tile, sums, band.start, band.stop, unrolled=False)

    def _sums(self, tile: _Tile, segment: Segment) -> list[Value]:
        """Return the sums over one segment, row by row and vector by vector."""
        numbers, count = self.numbers, self.height * tile.vectors
        sets = [[Sum(numbers, numbers.zeros(self.lanes)) for _ in range(count)] for _ in range(self.knobs["unroll"])]
        position = Cursor(segment.start)
        for length in sorted({len(sets), 1}, reverse=True):
            with steps(position, segment.stop, length) as at:
                for i in range(length):
                    self._step(tile, at + i, sets[i])
        return [add(*(total.get() for total in same)) for same in zip(*sets, strict=True)]

    def _step(self, tile: _Tile, at: TirExpr, sums: Sequence[Sum]) -> None:
        """Emit the multiply-adds of the stored column at position `at` with its row of x."""
        numbers, lanes, columns = self.numbers, self.lanes, self.matrix.columns
        if distance := self.knobs["prefetch"]:
            ahead = let((columns[at + distance] * tile.stride + tile.start) * numbers.halves)
            for offset in range(0, tile.vectors * lanes * numbers.halves, CACHE_LINE // DTYPE_BYTES[tile.source.dtype]):
                tile.source.prefetch(ahead + offset, 1)
        x = self._row_of(tile, let(columns[at] * tile.stride + tile.start))
        for r in range(self.height):
            value = splat(numbers.load(self.matrix.values, at * self.height + r), lanes)
            for v, vector in enumerate(x):
                sums[r * tile.vectors + v].add_product(value, vector)

    def _row_of(self, tile: _Tile, start: TirExpr) -> list[Value]:
        offsets = range(0, tile.vectors * self.lanes, self.lanes)
        return [
            self.numbers.load(tile.source, start + offset, self.lanes, None if tile.padded else tile.columns - offset)
            for offset in offsets
        ]

    def _packed(self, tile: _Tile) -> _Tile:
        """Copy a tile of x into a panel, transposing it if x is on the left of the matrix, and return the copy."""
        numbers, lanes, k, stride = self.numbers, self.lanes, self.op.columns, tile.vectors * self.lanes
        panel = numbers.workspace(round_up(k, lanes) * stride)

        def square(v: TirExpr, column: TirExpr, count: int) -> None:
            # Past the end of x its last row is read again. Those sums are never written.
            sources = (let(minimum(tile.first + v * lanes + i, self.operands.n - 1)) for i in range(lanes))
            block = [numbers.load(tile.source, source * k + column, lanes, count) for source in sources]
            for i, value in enumerate(transposed(block)):
                numbers.store(panel, (column + i) * stride + v * lanes, value)

        if self.op.right:
            with loop(0, tile.vectors) as v:
                with loop(0, k // lanes) as number:
                    square(v, let(number * lanes), lanes)
                if k % lanes:
                    square(v, k - k % lanes, k % lanes)
        else:
            with loop(0, k) as row:
                for v, value in enumerate(self._row_of(tile, let(row * tile.stride + tile.start))):
                    numbers.store(panel, row * stride + v * lanes, value)
        return _Tile(tile.first, tile.columns, tile.vectors, panel, 0, stride, padded=True)

    def _finish_rows(self, tile: _Tile, sums: Memory, start: TirExpr, stop: TirExpr, unrolled: bool) -> None:
        """Write the results of the blocks of rows from `start` to `stop`.

        An unrolled block keeps its sums in registers.
        """
        lanes, columns, first = self.lanes, tile.columns, let(start * self.height)

        def write(r: TirExpr, offset: TirExpr, count: int) -> None:
            value = self.numbers.load(sums, r * (tile.vectors * lanes) + offset, count)
            self.operands.finish(value, let(first + r), let(tile.first + offset))

        if unrolled and isinstance(columns, int):
            for r in range(self.height):
                with when(first + r < self.op.rows if self.op.rows % self.height else True):
                    for offset in range(0, columns, lanes):
                        write(r, offset, min(columns - offset, lanes))
            return
        with loop(0, minimum(stop * self.height, self.op.rows) - first) as r:
            whole = let(columns // lanes)
            with loop(0, whole) as v:
                write(r, v * lanes, lanes)
            if not isinstance(columns, int):
                with loop(whole * lanes, columns) as offset:
                    write(r, offset, 1)
            elif columns % lanes:
                write(r, whole * lanes, columns % lanes)

    def _finish_transposed(self, tile: _Tile, sums: Memory, band: Band) -> None:
        """Transpose a band's sums in squares of one vector's width, and finish and store them."""
        numbers, lanes, stride = self.numbers, self.lanes, tile.vectors * self.lanes
        first, rest = let(band.start * self.height), self.op.rows % lanes
        count, square = let(minimum(band.stop * self.height, self.op.rows) - first), numbers.stack(lanes * lanes)
        with loop(0, ceil_steps(tile.columns, lanes)) as v, loop(0, ceil_steps(count, lanes)) as number:
            row = let(number * lanes)
            block = [numbers.load(sums, (row + i) * stride + v * lanes, lanes) for i in range(lanes)]
            for i, value in enumerate(transposed(block)):
                numbers.store(square, i * lanes, value)
            widths = [(lanes, row + lanes <= count)]
            if rest:
                widths.append((rest, row + lanes > count))
            for width, applies in widths:
                with when(applies), loop(0, minimum(tile.columns - v * lanes, lanes)) as i:
                    value = numbers.load(square, i * lanes, width)
                    self.operands.finish(value, let(tile.first + v * lanes + i), let(first + row))
