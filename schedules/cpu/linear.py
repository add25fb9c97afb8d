"""The CPU linear layer: tasks, then blocks of K, then register tiles, then the epilogue.

It is emitted as TIR, because schedule primitives make ragged edges scalar and cannot partition a
loop over a run-time m. The epilogue is taken from the TE definition.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.emit import (
    Expr,
    Memory,
    entry_point,
    let,
    loop,
    minimum,
    opaque,
    tasks,
    when,
    zeros,
)
from tilewright.schedules.cpu.epilogue import Epilogue
from tilewright.schedules.cpu.linear_prefetch import Block, Prefetcher
from tilewright.schedules.cpu.microkernel import (
    Fma,
    Operand,
    PairDot,
    RegisterTile,
    chains_for,
    dot_products,
    rows_of_dots,
)
from tilewright.schedules.definitions.linear import Contraction, define
from tilewright.search_space.cpu.blocking import K_CHUNK, Strip, Task, ceil_div
from tilewright.search_space.cpu.linear import LinearSpace
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.operators.base import DTYPE_BYTES
from tilewright.search_space.space import Knobs

# Intel's prefetcher runs only so far ahead of one stream. Eight draw a fifth more from memory.
_SIDE_BY_SIDE = 8
# Fewer partial sums than this are added up faster than a second thread wakes.
_PARALLEL_REDUCTION = 1 << 15


def schedule(space: LinearSpace, knobs: Knobs) -> Any:
    """The candidate as a PrimFunc."""
    op, definition = space.op, define(space.op)
    m = definition.product.shape[0] if op.dynamic else op.sizes[0]
    packed = {"weight": space.panels(knobs).elements}
    with IRBuilder() as builder, T.prim_func(), entry_point(op, m, packed) as memories:
        if op.n == 0 or op.sizes == (0,):
            T.evaluate(0)
        else:
            emit(space, knobs, m, definition, memories)
    return builder.get()


def emit(space: LinearSpace, knobs: Knobs, m: Expr, definition: Contraction, memories: Mapping[str, Memory]) -> None:
    """The candidate's body, within a function that is being built."""
    _Kernel(space, knobs, m, definition, memories).emit()


class _Kernel:
    def __init__(
        self, space: LinearSpace, knobs: Knobs, m: Expr, definition: Contraction, memories: Mapping[str, Memory]
    ) -> None:
        self.op, self.m, self.tuned_m = space.op, m, space.m
        self.knobs = knobs
        self.rows: int = knobs["rows"]
        self.panels = space.panels(knobs)
        self.unit = (PairDot if knobs["pairs"] else Fma)(self.panels.lanes)
        self.slot_size = self.rows * self.panels.width

        self.x, self.weight, self.out = memories["x"], memories["weight"], memories["out"]
        self.epilogue = Epilogue(definition, memories, self.op.transpose_output, self.panels.lanes)
        self.prefetcher = Prefetcher(space, knobs, self.x, self.out)
        self.grid = dataclasses.replace(space.grid(knobs), tiles=opaque(ceil_div(self.m, self.rows)))
        self.one_block = ceil_div(self.grid.chunks, self.grid.slices) * K_CHUNK <= knobs["block_k"]

    def emit(self) -> None:
        grid = self.grid
        partial = None
        if grid.slices > 1:
            partial = Memory.workspace("float32", grid.tiles * (grid.slices * grid.panels * self.slot_size))
        with self.unit.declare(), tasks(let(grid.count), self.knobs["threads"]) as number:
            self._task(grid.task(number), grid.task(number + 1), partial)
        if partial is not None:
            self._add_slices(partial)

    def _task(self, task: Task, next_task: Task, partial: Memory | None) -> None:
        tiles, panels, chunks = ((opaque(a), opaque(b)) for a, b in (task.tiles, task.panels, task.chunks))
        task = Task(tiles, panels, chunks, opaque(task.slice))
        if partial is not None:
            sums = partial
        elif self.one_block:
            sums = Memory.stack("float32", self.slot_size)
        else:
            sums = Memory.workspace("float32", self.grid.block_m * self.grid.block_n * self.slot_size)

        with self._blocks_of_k(task, next_task) as block:
            if self.knobs["inner"] == "m":
                with loop(*task.panels) as panel, loop(*task.tiles) as tile:
                    self._for_strip(panel, functools.partial(self._tile, block, sums, tile))
            else:
                with loop(*task.tiles) as tile, loop(*task.panels) as panel:
                    self._for_strip(panel, functools.partial(self._tile, block, sums, tile))

    @contextmanager
    def _blocks_of_k(self, task: Task, next_task: Task) -> Iterator[Block]:
        k, block_k = self.op.k, self.knobs["block_k"]
        packed = None
        if self.knobs["pack_x"]:
            dtype = self.op.dtype if self.knobs["pairs"] else "float32"
            # An odd number of cache lines from row to row spreads the rows over all sets of L1.
            line = CACHE_LINE // DTYPE_BYTES[dtype]
            stride = (ceil_div(block_k, line) | 1) * line
            packed = Operand(Memory.workspace(dtype, self.grid.block_m * self.rows * stride), 0, stride)

        def block(start: Expr, length: Expr, first: Expr, last: Expr) -> Block:
            x = Operand(self.x, let(task.tiles[0] * (self.rows * k) + start), k)
            if packed is not None:
                self._pack_x(task, x, packed, length)
            return Block(task, next_task, start, length, first, last, packed or x)

        begin, end = 0, k
        if self.grid.slices > 1:
            begin, end = let(task.chunks[0] * K_CHUNK), let(minimum(task.chunks[1] * K_CHUNK, k))
        if self.one_block:
            yield block(begin, let(end - begin), True, True)
        else:
            with loop(0, ceil_div(end - begin, block_k)) as number:
                start = let(number * block_k + begin)
                yield block(start, let(minimum(end - start, block_k)), number == 0, start + block_k >= end)

    def _pack_x(self, task: Task, source: Operand, packed: Operand, length: Expr) -> None:
        """Copy the task's rows, widened to float32 unless they are multiplied in pairs."""
        read = source.memory.load if self.knobs["pairs"] else source.memory.load_float
        lanes = self.panels.lanes * self.panels.step
        ragged, whole = self.op.k % lanes, let(length // lanes)
        with loop(0, minimum(task.tiles[1] * self.rows, self.m) - task.tiles[0] * self.rows) as r:
            start, target = let(source.start + r * source.stride), let(r * packed.stride)
            with loop(0, whole) as v:
                packed.memory.store(target + v * lanes, read(start + v * lanes, lanes), lanes)
            if ragged:
                with when(length % lanes != 0):
                    packed.memory.store(target + whole * lanes, zeros(packed.memory.storage, lanes), lanes)
                    packed.memory.store(target + whole * lanes, read(start + whole * lanes, ragged), ragged)

    def _for_strip(self, panel: Expr, emit: Callable[[Strip, Expr], None]) -> None:
        """Emit code for each shape of panel, and pick among them at run time."""
        for strip in self.panels.strips:
            inside = T.And(panel >= strip.first, panel < strip.first + strip.count)
            with when(len(self.panels.strips) == 1 or inside):
                emit(strip, panel)

    def _slot(self, task: Task, tile: Expr, panel: Expr) -> Expr:
        if self.grid.slices > 1:
            return self._shared_slot(task.slice, tile, panel)
        if self.one_block:
            return 0
        return let(((panel - task.panels[0]) * self.grid.block_m + tile - task.tiles[0]) * self.slot_size)

    def _shared_slot(self, part: Expr, tile: Expr, panel: Expr) -> Expr:
        return let(((panel + part * self.grid.panels) * self.grid.tiles + tile) * self.slot_size)

    def _rows_of(self, tile: Expr) -> Expr:
        return self.rows if len(self._heights()) == 1 else let(minimum(self.m - tile * self.rows, self.rows))

    def _heights(self) -> list[int]:
        """The row counts that a tile can have. Each gets its own code, so no edge computes in vain."""
        if self.op.dynamic:
            return list(range(self.rows, 0, -1))
        return [self.rows, self.m % self.rows] if self.m % self.rows else [self.rows]

    def _tile(self, block: Block, sums: Memory, tile: Expr, strip: Strip, panel: Expr) -> None:
        slot, rows = self._slot(block.task, tile, panel), self._rows_of(tile)
        place = let(tile - block.task.tiles[0])
        x = dataclasses.replace(block.x, start=let(place * (self.rows * block.x.stride) + block.x.start))
        depth, step, lanes = self.panels.depth(strip), self.panels.step, self.panels.lanes

        def keep(values: list[tuple[Expr, Expr]], count: int) -> None:
            with when(block.first):
                for offset, value in values:
                    sums.store(slot + offset, value, count)
            if block.first is not True:
                with when(T.Not(block.first)):
                    for offset, value in values:
                        sums.store(slot + offset, sums.load(slot + offset, count) + value, count)

        if strip.along_k:
            weight = Operand(self.weight, block.start + strip.offset, depth)
            together, ragged = rows_of_dots(self.rows, strip.columns), self.op.k % (lanes * step)
            with loop(0, ceil_div(rows, together)) as group:
                # Past the tile's end, a group repeats the last row and keeps nothing of it.
                places = [opaque(group * together + r) for r in range(together)]
                starts = [opaque(x.start + minimum(r, rows - 1) * x.stride) for r in places]
                dots = dot_products(
                    self.unit, x.memory, starts, weight, strip.columns, lanes * step, block.length, ragged
                )
                for r, row in zip(places, dots, strict=True):
                    with when(r < rows):
                        keep([(r * self.panels.width + c, dot) for c, dot in enumerate(row)], 1)
        else:
            start = let(((panel - strip.first) * depth + block.start) * strip.width + strip.offset)
            weight = Operand(self.weight, start, strip.width * step)
            steps, vectors = let(ceil_div(block.length, step)), strip.width // lanes
            prefetch = self.prefetcher.begin(block, tile, strip, panel, weight)
            streams = _SIDE_BY_SIDE if self.knobs["prefetch"] == "streams" else 1
            for height in self._heights():
                # Edge tiles run rarely, so they stay small: they build faster.
                unroll = self.knobs["unroll"]
                if height < self.rows or strip is not self.panels.strips[0]:
                    unroll = chains_for(height, vectors, unroll)
                with when(rows == height):
                    registers, starts = (
                        RegisterTile(self.unit, height, vectors, unroll),
                        [x.start + r * x.stride for r in range(height)],
                    )
                    panel_of = weight.memory, weight.start, weight.stride
                    registers.add(x.memory, starts, step, *panel_of, steps, prefetch, streams)
                    totals = registers.sums()
                    cells = ((r, v) for r in range(height) for v in range(vectors))
                    keep([(r * self.panels.width + v * lanes, totals[r][v]) for r, v in cells], lanes)
        if self.grid.slices == 1:
            with when(block.last):
                self._finish(sums, slot, tile, rows, strip, panel)

    def _finish(self, sums: Memory, slot: Expr, tile: Expr, rows: Expr, strip: Strip, panel: Expr) -> None:
        column = let((panel - strip.first) * strip.columns + strip.column)
        self.epilogue.finish(sums, slot, self.panels.width, let(tile * self.rows), rows, column, strip.columns)

    def _add_slices(self, partial: Memory) -> None:
        """Add the slices in a fixed order, so the result does not depend on which thread ran which."""
        grid, lanes = self.grid, self.panels.lanes
        large = grid.slices * self.tuned_m * self.op.n >= _PARALLEL_REDUCTION
        with tasks(let(grid.tiles * grid.panels), self.knobs["threads"] if large else 1) as number:
            tile, panel = opaque(number // grid.panels), opaque(number % grid.panels)
            rows = self._rows_of(tile)
            slots = [self._shared_slot(part, tile, panel) for part in range(grid.slices)]

            def add(strip: Strip, panel: Expr) -> None:
                count = 1 if strip.along_k else lanes
                with loop(0, rows) as r, loop(0, strip.width // count) as v:
                    at = let(r * self.panels.width + v * count)
                    total = functools.reduce(operator.add, (partial.load(slot + at, count) for slot in slots))
                    partial.store(slots[0] + at, total, count)
                self._finish(partial, slots[0], tile, rows, strip, panel)

            self._for_strip(panel, add)
