"""The dense micro-kernel.

The left side is read in place, as rows or as windows, or is staged by each task. The right side comes in panels, which
`bind` has packed or each task stages.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterator

from tvm import tirx

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    ceil_steps,
    fold_lanes,
    index,
    let,
    like,
    loop,
    minimum,
    opaque,
    splat,
    vector_type,
    when,
    zeros,
)
from tilewright.schedules.cpu.gemm.intrinsics import Multiplier
from tilewright.schedules.cpu.gemm.microkernel import Cells, Microkernel, Position
from tilewright.schedules.cpu.gemm.prefetch import Prefetcher
from tilewright.schedules.cpu.gemm.tiles import LhsRows, RegisterTile, RhsPanel, chains_for, dot_products, rows_of_dots
from tilewright.schedules.cpu.loops.nest import nested
from tilewright.schedules.cpu.loops.sweeps import Span, sweep, sweep_rows
from tilewright.schedules.cpu.loops.values import Scope
from tilewright.search_space.cpu.gemm.dense import DenseSpace
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import (
    Expr,
    Index,
    Size,
    cast,
    nodes,
    symbol,
    variable,
)
from tilewright.search_space.ir.nests import write
from tilewright.search_space.ir.simplify import flatten
from tilewright.search_space.space import Knobs
from tilewright.search_space.specs import DTYPE_BYTES

# Intel's prefetcher runs only so far ahead of one stream. Eight draw a fifth more from memory.
_SIDE_BY_SIDE = 8


class DenseMicrokernel(Microkernel):
    """The micro-kernel for dense operands.

    `term_index` numbers the terms of a block from its start, over all axes of the sum.
    """

    def __init__(self, scope: Scope, space: DenseSpace, knobs: Knobs) -> None:
        super().__init__(scope, space, knobs)
        self.space, self.order, self.panels = space, "knm" if knobs["inner"] == "m" else "kmn", space.panels(knobs)
        depth, self.packing = self.contraction.depth, self.instruction.packing
        self.axes, (*self.outer, self.last) = {**self.contraction.axes, **depth}, depth
        self.inner = math.prod(list(depth.values())[1:])
        self.term_index = flatten(
            [variable("k0") - symbol("k.start"), *map(variable, list(depth)[1:])], list(depth.values())
        )
        # An odd number of cache lines from row to row spreads the rows over all sets of L1.
        line = CACHE_LINE // DTYPE_BYTES[self.instruction.operands]
        self.x_stride = (ceil_div(knobs["block_k"] * self.inner, line) // 2 * 2 + 1) * line
        self.prefetcher = Prefetcher(self, space)

    def scratch(self, scope: Scope) -> Scope:
        """Return the scope with the buffers in which a task stages either side."""
        rows, lanes = self.tuned.block_m * self.rows, self.lanes
        if self.knobs["pack_x"]:
            scope = scope.having(lhs=Memory.workspace(self.instruction.operands, scope.index(rows * self.x_stride)))
        if self.instruction.unsigned:
            scope = scope.having(starts=Memory.workspace("int32", rows))
        if not self.contraction.source:
            vectors = let(scope.index(self.x_stride * self.knobs["vectors"]))
            memory = Memory.workspace(self.space.stored_rhs(self.knobs).dtype, vectors * lanes)
            if not isinstance(self.n, int) or self.n % lanes:
                with loop(0, vectors) as v:  # what lay there could be subnormal, and slow
                    memory.store(v * lanes, zeros(memory.storage, lanes), lanes)
            scope = scope.having(rhs=memory)
        return scope

    def stage_lhs(self, at: Position) -> None:
        """Copy the task's rows of the left side over one block, if the knob `pack_x` says so."""
        if not self.knobs["pack_x"]:
            return
        first, length = let(at.task.tiles[0] * self.rows), self._length(at)
        rows = first, let(minimum(at.task.tiles[1] * self.rows, self.m))
        memory, count, apart = at.scope.memories["lhs"], self.lanes * self.packing, let(at.scope.index(self.x_stride))
        if self.packing > 1 and not (isinstance(length, int) and length % count == 0):
            with when(length % count != 0), loop(0, rows[1] - first) as r:
                memory.store(r * apart + length // count * count, zeros(memory.storage, count), count)
        offset = (variable("m") - symbol("m.start")) * self.x_stride + self.term_index
        copy = write("lhs", offset, cast(self.contraction.lhs, memory.dtype))
        at = dataclasses.replace(at, scope=at.scope.at(**{"m.start": first}))
        if self.outer and self.space.k_stride == 1:  # a window at a time, since finding it may take divisions
            with loop(*rows) as row:
                (at_row,) = _counted(at.scope, self.contraction.lhs, row, 1)
                for scope, span in self.runs(dataclasses.replace(at, scope=at_row)):
                    sweep(scope, self.axes, self.last, span, [copy], unroll=2)
        else:
            for scope, span in self.runs(at):
                longest = self.axes[self.last] if self.outer else self.knobs["block_k"]
                sweep_rows(scope, self.axes, "m", rows, self.last, span, longest, [copy], unroll=2)
        if self.instruction.unsigned:
            self._sum_rows(at, rows[1] - first, apart, length)

    def stage_rhs(self, at: Position) -> None:
        """Compute one block of a panel, unless `bind` has packed the right side."""
        if self.contraction.source:
            return
        memory, width, lanes, columns = at.scope.memories["rhs"], at.strip.width, self.lanes, self.columns(at)
        copy = write(
            "rhs", self.term_index * width + variable("n") - symbol("n.start"), self.space.stored_rhs(self.knobs)
        )
        for scope, span in self.runs(at):
            sweep_rows(scope.at(**{"n.start": columns[0]}), self.axes, self.last, span, "n", columns, width, [copy])
        if self.packing == 1:
            return
        length = self._length(at)
        padded = let(ceil_steps(length, self.instruction.depth) * self.instruction.depth)
        with loop(length, padded) as row:
            memory.store(row * width, zeros(memory.storage, width), width)
        # Interleave each `packing` rows, so that a column's word has consecutive values of k.
        order = [row * lanes + column for column in range(lanes) for row in range(self.packing)]
        with loop(0, padded // self.packing) as word:
            start = let(word * (self.packing * width))
            rows = [
                [let(memory.load(start + (r * width + c), lanes)) for r in range(self.packing)]
                for c in range(0, width, lanes)
            ]
            for number, parts in enumerate(rows):
                memory.store(start + number * len(order), tirx.Shuffle(parts, order), len(order))

    def multiply(self, at: Position) -> Iterator[Cells]:
        """Emit a tile's loop over each run of the block, and yield its sums."""
        if at.strip.along_k:
            yield from self._along_k(at)
            return
        (memory, start), vectors, depth = self.rhs(at), at.strip.width // self.lanes, self.instruction.depth
        prefetch = self.prefetcher.begin(at, memory, start)
        streams = _SIDE_BY_SIDE if self.knobs["prefetch"] == "streams" else 1
        for height in self.heights(at):
            unroll = self.knobs["unroll"]
            if height < min(self.rows, self.space.m) or at.strip.first != 0:  # edges stay small, to build faster
                unroll = chains_for(height, vectors, unroll)
            tile = RegisterTile.of(self.multiplier, height, vectors, unroll, self._starts(at, height))
            for lhs, first_term, length in self._lhs(at, list(range(height))):
                panel = memory, let(start + first_term * at.strip.width), at.strip.width * self.packing, vectors
                rhs = RhsPanel(*panel, self.instruction.operands, self.instruction.steps)

                def ahead(step: TirExpr, count: int, before: TirExpr = first_term // self.packing) -> None:
                    prefetch(before + step, count)

                tile.add(lhs, rhs, let(ceil_div(length, depth)), ahead, streams)
            sums = vector_type(self.contraction.sum_dtype, self.lanes)
            yield self.cells([[vector.astype(sums) for vector in row] for row in tile.sums()])

    def _length(self, at: Position) -> TirExpr:
        """Return the number of terms in a block."""
        return let((at.stop - at.start) * at.scope.index(self.inner))

    def runs(self, at: Position) -> Iterator[tuple[Scope, Span]]:
        """Loop over the block's runs along the last axis of the sum, and yield each one's scope and span."""
        scope = at.scope.at(**{"k.start": at.start})
        if not self.outer:
            yield scope, (at.start, at.stop)
            return
        others = {name: self.axes[name] for name in self.outer[1:]}
        with loop(at.start, at.stop) as k0, nested(scope.at(k0=k0), others) as inner:
            yield inner, (0, let(inner.index(self.axes[self.last])))

    @property
    def term_offset(self) -> Size:
        """The offset of a term of the left side from the first term of its row."""
        offset = self.contraction.lhs.offset
        return sum((stride(offset, name) or 0) * variable(name) for name in self.contraction.depth)

    def row_starts(self, at: Position, rows: list[TirExpr]) -> list[TirExpr]:
        """Return the offsets of the first terms of these rows of the tile. Python numbers must count up from 0."""
        scope, lhs = at.scope, self.contraction.lhs
        origin, top = scope.at(**dict.fromkeys(self.contraction.depth, 0)), let(at.tile * self.rows)
        if (apart := stride(lhs.offset, "m")) is None:
            counting = all(isinstance(r, int) for r in rows)
            scopes = _counted(origin, lhs, top, len(rows)) if counting else (origin.at(m=top + r) for r in rows)
            return [let(at_row.index(lhs.offset)) for at_row in scopes]
        first, apart = let(origin.at(m=top).index(lhs.offset)), let(scope.index(apart))
        return [first + r * apart for r in rows]

    def _lhs(self, at: Position, rows: list[TirExpr]) -> Iterator[tuple[LhsRows, TirExpr, TirExpr]]:
        """Yield these rows of the tile run by run, each with the index of its first term and its length."""
        scope, lhs = at.scope, self.contraction.lhs
        if self.knobs["pack_x"]:
            apart = let(scope.index(self.x_stride))
            first = let(at.index_in_task * (self.rows * apart))
            yield LhsRows(scope.memories["lhs"], [first + r * apart for r in rows], self.packing), 0, self._length(at)
            return
        starts = self.row_starts(at, rows)
        step = let(scope.index((self.space.k_stride or 0) * self.packing))
        for inner, (begin, end) in self.runs(at):
            here = inner.at(**{self.last: begin})
            shift, first_term = let(here.index(self.term_offset)), let(here.index(self.term_index)) if self.outer else 0
            yield (
                LhsRows(scope.memories[lhs.buffer], [shift + start for start in starts], step),
                first_term,
                let(end - begin),
            )

    def rhs(self, at: Position) -> tuple[Memory, TirExpr]:
        """Return the memory of the panel, and the offset at which its block starts."""
        if not (packed := self.contraction.source):
            return at.scope.memories["rhs"], 0
        batch, strip = self.contraction.rhs_batch, at.strip
        matrix = at.scope.index(flatten(list(map(variable, batch)), list(batch.values())) * self.panels.elements)
        row = (at.panel - strip.first) * self.panels.depth(strip) + at.start * self.inner
        return at.scope.memories[packed.buffer], let(
            matrix + row * (1 if strip.along_k else strip.width) + strip.offset
        )

    def _along_k(self, at: Position) -> Iterator[Cells]:
        """Emit a tile as dot products whose vectors run along k, for a group of rows at a time."""
        (memory, start), count = self.rhs(at), at.strip.columns
        together, ragged = rows_of_dots(self.rows, count), self.space.k % (self.lanes * self.packing)
        columns = [start + c * self.panels.depth(at.strip) for c in range(count)]
        with loop(0, ceil_div(at.rows, together)) as group:
            # Past the tile's end, a group repeats the last row and keeps nothing of it.
            rows = [opaque(group * together + r) for r in range(together)]
            for lhs, _, length in self._lhs(at, [opaque(minimum(r, at.rows - 1)) for r in rows]):
                for r, dots in zip(
                    rows, dot_products(self.multiplier, lhs, memory, columns, length, ragged), strict=True
                ):
                    with when(r < at.rows):
                        yield [(r * self.width + c, dot) for c, dot in enumerate(dots)]

    def _sum_rows(self, at: Position, rows: TirExpr, apart: TirExpr, length: TirExpr) -> None:
        """Store the value at which each row's sums start.

        That is −128 times the sum of the row, since an unsigned right side is 128 too large.
        """
        lanes, memory = self.lanes, at.scope.memories["lhs"]
        multiplier = Multiplier(self.space.instructions[0], self.multiplier.isa)
        offset = 128 if memory.dtype == "uint8" else -128  # the same bits
        with loop(0, rows) as r:
            total = Memory.stack("int32", lanes)
            total.store(0, zeros("int32", lanes), lanes)
            with loop(0, ceil_steps(length, 4 * lanes)) as v:
                x = let(memory.load(r * apart + v * (4 * lanes), 4 * lanes))
                total.store(0, multiplier.step(total.load(0, lanes), x, like(x, offset)), lanes)
            at.scope.memories["starts"].store(r, 0 - fold_lanes(total.load(0, lanes), lanes, operator.add))

    def _starts(self, at: Position, height: int) -> list[TirExpr]:
        if not self.instruction.unsigned:
            return []
        first = let(at.index_in_task * self.rows)
        return [splat(at.scope.memories["starts"].load(first + r), self.lanes) for r in range(height)]


def _counted(scope: Scope, lhs: Expr, first: TirExpr, count: int) -> Iterator[Scope]:
    """Yield the scope at consecutive rows. A quotient of m by a run-time size is divided once, and then counted on."""
    m = variable("m")
    atoms = [n for n in nodes(lhs) if n.op == "quotient" and n.left == m and isinstance(n.right, Index)]
    divisors = {atom: index(let(scope.index(atom.right))) for atom in atoms if not atom.right.variables}
    quotients = {atom: opaque(tirx.Div(index(first), divisor)) for atom, divisor in divisors.items()}
    rests = {atom: opaque(first - quotients[atom] * divisor) for atom, divisor in divisors.items()}
    for row in range(count):
        for atom, divisor in divisors.items() if row else ():
            wraps = let(rests[atom] + 1 >= divisor)
            quotients[atom] = opaque(tirx.Select(wraps, quotients[atom] + 1, quotients[atom]))
            rests[atom] = opaque(tirx.Select(wraps, index(0), rests[atom] + 1))
        yield dataclasses.replace(scope.at(m=first + row), known={**scope.known, **quotients})
