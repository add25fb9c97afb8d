"""The driver of every contraction: tasks, blocks of k, panels and tiles, their edges, slices of k, and the epilogue.

It is emitted as TIR: schedule primitives make ragged edges scalar, and cannot partition a loop over a run-time m.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Iterator

from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    ceil_steps,
    digits,
    lanes_in,
    let,
    loop,
    minimum,
    opaque,
    tasks,
    when,
)
from tilewright.schedules.cpu.gemm.microkernel import Cells, Microkernel, Position
from tilewright.schedules.cpu.gemm.tiles import tile_scope
from tilewright.schedules.cpu.loops.spill_branches import optimistically
from tilewright.schedules.cpu.loops.sweeps import sweep_rows
from tilewright.schedules.cpu.loops.values import Scope
from tilewright.search_space.cpu.blocking import Task
from tilewright.search_space.cpu.gemm.base import ContractionSpace
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.ir.expressions import rewrite, symbol, variable
from tilewright.search_space.ir.nests import read, slot
from tilewright.search_space.layouts.panels import Strip
from tilewright.search_space.space import Knobs

# Fewer partial sums than this are added up faster than a second thread wakes.
_PARALLEL_REDUCTION = 1 << 15


def emit_contraction(kind: type[Microkernel], scope: Scope, space: ContractionSpace, knobs: Knobs) -> None:
    if 0 not in (space.contraction.axes["m"], space.n):
        _Driver(kind(scope, space, knobs), scope, space, knobs).emit(scope)


class _Driver:
    """An emitter of the loops around a micro-kernel.

    The buffer "sums" has a slot for each tile whose sums must wait, for later blocks of k or for the epilogue.
    """

    def __init__(self, micro: Microkernel, scope: Scope, space: ContractionSpace, knobs: Knobs) -> None:
        """Work out the grid of tasks at the run-time sizes, and how many tiles and panels keep their sums."""
        self.micro, self.space, self.knobs, self.contraction = micro, space, knobs, space.contraction
        self.rows, self.width, self.slot_size = micro.rows, micro.width, micro.rows * micro.width
        self.extent, self.chunk = let(scope.index(space.extent)), space.chunk(knobs)
        self.batch = {name: let(scope.index(extent)) for name, extent in self.contraction.batch.items()}
        self.strips, panels = space.panels(knobs).strips, micro.tuned.panels
        if not isinstance(micro.n, int):
            panels = ceil_steps(micro.n, self.width)
            self.strips = (Strip(0, panels, 0, self.width, self.width, 0),)
        self.grid = grid = dataclasses.replace(
            micro.tuned, tiles=ceil_steps(micro.m, self.rows), panels=panels, batch=1
        )
        self.one_block = (
            isinstance(self.extent, int) and ceil_div(grid.chunks, grid.slices) * self.chunk <= knobs["block_k"]
        )
        # An output that lies along m is finished in vectors along m, which takes more rows than a tile has.
        self.by_panel = space.transposed and micro.order[-1] == "m" and grid.slices == 1
        self.kept_tiles = grid.block_m if self.by_panel or not self.one_block else 1
        self.kept_panels = grid.block_n if micro.order[0] == "k" and not self.one_block else 1

    def emit(self, scope: Scope) -> None:
        """Emit the tasks, and if k is sliced, the loop that adds the slices."""
        grid, dtype = self.grid, self.contraction.sum_dtype
        self.micro.prepare(scope)
        if grid.slices > 1:
            scope = scope.having(
                sums=Memory.workspace(dtype, grid.tiles * (grid.slices * grid.panels * self.slot_size))
            )
        counts = [*self.batch.values(), opaque(grid.count)]
        with tasks(let(functools.reduce(operator.mul, counts)), self.knobs["threads"]) as number:
            *batch_indices, part = digits(number, counts)
            task_scope = self.micro.scratch(scope.at(**dict(zip(self.batch, batch_indices, strict=True))))
            if grid.slices == 1:
                slots = self.kept_tiles * self.kept_panels
                allocate = Memory.workspace if slots > 1 else Memory.stack
                task_scope = task_scope.having(sums=allocate(dtype, slots * self.slot_size))
            task = grid.task(part)
            tiles, panels, chunks = ((opaque(a), opaque(b)) for a, b in (task.tiles, task.panels, task.chunks))
            with tile_scope(self.micro.instruction):
                self._nest(
                    Position(task_scope, Task(tiles, panels, chunks, opaque(task.slice)), grid.task(part + 1)), 0
                )
        if grid.slices > 1:
            self._add_slices(scope)

    def _nest(self, outer: Position, level: int) -> None:
        """Emit the loops of the micro-kernel's `order`, from this level inwards."""
        axis, fixed = self.micro.order[level], self.micro.order[: level + 1]
        for at in {"k": self._blocks, "n": self._panels, "m": self._tiles}[axis](outer):
            if axis == "k":
                self.micro.stage_lhs(at)
            if axis != "m" and "k" in fixed and "n" in fixed:
                self.micro.stage_rhs(at)
            if level < 2:
                self._nest(at, level + 1)
            else:
                self._tile(at)
        if axis == "m" and self.by_panel:
            first, stop = (let(tile * self.rows) for tile in outer.task.tiles)
            with when(outer.last):
                top = dataclasses.replace(
                    outer, tile=outer.task.tiles[0], rows=let(minimum(stop, self.micro.m) - first)
                )
                self._finish(top, self._slot(top), self.grid.block_m * self.rows)

    def _blocks(self, at: Position) -> Iterator[Position]:
        """Emit the loop over a task's blocks of k, and yield the position with the block's bounds filled in."""
        begin, end, length = 0, self.extent, self.knobs["block_k"]
        if self.grid.slices > 1:
            begin, end = let(at.task.chunks[0] * self.chunk), let(minimum(at.task.chunks[1] * self.chunk, end))
        if self.one_block:
            yield dataclasses.replace(at, start=begin, stop=end, first=True, last=True)
            return
        with loop(0, ceil_steps(end - begin, length)) as number:
            start = let(number * length + begin)
            stop = let(minimum(start + length, end))
            yield dataclasses.replace(at, start=start, stop=stop, first=number == 0, last=start + length >= end)

    def _panels(self, at: Position) -> Iterator[Position]:
        with loop(*at.task.panels) as panel:
            yield from self._kinds(dataclasses.replace(at, panel=let(panel)))

    def _kinds(self, at: Position) -> Iterator[Position]:
        """Yield the position once for each strip.

        There is code for each kind of panel, and one is picked at run time.
        """
        for strip in self.strips:
            with when(len(self.strips) == 1 or T.And(at.panel >= strip.first, at.panel < strip.first + strip.count)):
                yield dataclasses.replace(at, panel_strip=strip)

    def _tiles(self, at: Position) -> Iterator[Position]:
        with loop(*at.task.tiles) as tile:
            yield self._at_tile(at, let(tile))

    def _at_tile(self, at: Position, tile: TirExpr) -> Position:
        m = self.micro.m
        even = isinstance(m, int) and (m % self.rows == 0 or m < self.rows)
        return dataclasses.replace(
            at, tile=tile, rows=min(m, self.rows) if even else let(minimum(m - tile * self.rows, self.rows))
        )

    def _tile(self, at: Position) -> None:
        sums_at = self._slot(at)
        for cells in self.micro.multiply(at):
            self._keep(at, sums_at, cells)
        self.micro.complete(at, sums_at)
        if self.grid.slices == 1 and not self.by_panel:
            with when(at.last):
                self._finish(at, sums_at, self.rows)

    def _keep(self, at: Position, sums_at: TirExpr, cells: Cells) -> None:
        """Store a tile's sums over its first block of k, and add those over later blocks."""
        sums = at.scope.memories["sums"]
        with when(at.first):
            for offset, value in cells:
                sums.store(sums_at + offset, value, lanes_in(value))
        if at.first is not True:
            with when(T.Not(at.first)):
                for offset, value in cells:
                    sums.store(sums_at + offset, sums.load(sums_at + offset, lanes_in(value)) + value, lanes_in(value))

    def _slot(self, at: Position) -> TirExpr:
        """Return the offset of a tile's slot in "sums"."""
        if self.grid.slices > 1:
            return self._shared_slot(at, at.task.slice)
        across = at.panel - at.task.panels[0] if self.kept_panels > 1 else 0
        return let((across * self.kept_tiles + (at.index_in_task if self.kept_tiles > 1 else 0)) * self.slot_size)

    def _shared_slot(self, at: Position, part: TirExpr) -> TirExpr:
        return let(((at.panel + part * self.grid.panels) * self.grid.tiles + at.tile) * self.slot_size)

    def _finish(self, at: Position, sums_at: TirExpr, most_rows: int) -> None:
        """Emit the epilogue for the rows from the position's tile on. Their sums start at `sums_at`."""
        row, column, product = let(at.tile * self.rows), at.column, self.contraction
        offset = (variable("m") - symbol("m.start")) * self.width + variable("n") - symbol("n.start") + symbol("slot")
        sums = {slot(0, product.sum_dtype): read("sums", offset, product.sum_dtype)}
        effects = rewrite(product.epilogue, lambda node: node, sums)
        scope = at.scope.at(**{"m.start": row, "n.start": column, "slot": sums_at})
        rows, columns = (row, row + at.rows), self.micro.columns(at)

        def sweep(scope: Scope) -> None:
            if self.space.transposed:
                # The rows start anywhere, which a sweep is told by not being given their extent.
                axes = {name: extent for name, extent in product.axes.items() if name != "m"}
                sweep_rows(scope, axes, "n", columns, "m", rows, most_rows, effects)
            else:
                sweep_rows(scope, product.axes, "m", rows, "n", columns, self.width, effects)

        optimistically(scope, effects, sweep)

    def _add_slices(self, scope: Scope) -> None:
        """Add the slices in a fixed order, so the result does not depend on which thread ran which."""
        grid, sums = self.grid, scope.memories["sums"]
        large = grid.slices * self.space.m * self.space.n >= _PARALLEL_REDUCTION
        with tasks(let(grid.tiles * grid.panels), self.knobs["threads"] if large else 1) as number:
            tile, panel = digits(number, [grid.tiles, grid.panels])
            whole = grid.task(0)
            for at in self._kinds(self._at_tile(Position(scope, whole, whole, panel=panel), tile)):
                starts = [self._shared_slot(at, part) for part in range(grid.slices)]
                count = 1 if at.strip.along_k else scope.lanes
                with loop(0, at.rows) as r, loop(0, at.strip.width // count) as v:
                    cell = let(r * self.width + v * count)
                    total = functools.reduce(operator.add, (sums.load(start + cell, count) for start in starts))
                    sums.store(starts[0] + cell, total, count)
                self._finish(at, starts[0], self.rows)
