"""What a tile of the CPU linear layer prefetches, for each choice of the knob."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tilewright.schedules.cpu.emit import Expr, Memory, index, let, minimum, opaque, when
from tilewright.schedules.cpu.microkernel import Operand
from tilewright.search_space.cpu.blocking import K_CHUNK, Strip, Task, ceil_div
from tilewright.search_space.cpu.linear import LinearSpace
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.operators.base import DTYPE_BYTES
from tilewright.search_space.space import Knobs

# It is called before each run of `count` steps of the inner loop, with the first step and that count.
Prefetch = Callable[[Expr, int], None]

# How far ahead of the loads a streaming prefetch runs, in bytes, and the cache level that it fills.
_STREAMS = {"near": (4096, 2), "far": (16384, 2), "both": (512, 1)}


@dataclass(frozen=True)
class Block:
    """One block of K within a task."""

    task: Task
    next_task: Task  # the one that this thread will most likely take; it may lie past the end
    start: Expr
    length: Expr
    first: Expr
    last: Expr
    x: Operand  # from the task's first row and the block's first k


class Prefetcher:
    def __init__(self, space: LinearSpace, knobs: Knobs, x: Memory, out: Memory) -> None:
        self.op, self.knobs, self.x, self.out = space.op, knobs, x, out
        self.rows: int = knobs["rows"]
        self.panels, grid = space.panels(knobs), space.grid(knobs)
        self.item = DTYPE_BYTES[self.op.dtype]
        self.line = CACHE_LINE // self.item
        self.strips = [strip for strip in self.panels.strips if not strip.along_k]
        self.count = sum(strip.count for strip in self.strips)
        self.tiles_per_task = grid.tiles // grid.parts_m
        self.panels_per_task = max(min(grid.panels // grid.parts_n, self.count), 1)

    def begin(self, block: Block, tile: Expr, strip: Strip, panel: Expr, weight: Operand) -> Prefetch:
        """Emit what comes before a tile's loop, and return what comes within it."""
        kind, place, parts = self.knobs["prefetch"], let(tile - block.task.tiles[0]), []
        if kind in _STREAMS:
            parts.append(self._stream(weight, *_STREAMS[kind]))
        if kind in ("panel", "both"):
            following = weight.start + self.panels.depth(strip) * strip.width
            parts.append(self._share_of_panel(block, place, weight, following))
        if kind == "x":
            self._output(tile + 1, strip, panel)
            # A tile's rows of x are one run of memory. Each step fetches its share of the tile after next.
            ahead = block.x.start + (place + 2) * (self.rows * self.op.k)
            parts.append(self._run(self.x, ahead, self.rows * self.panels.step))
        if kind == "next":
            with when(block.last):
                self._output(*((tile + 1, strip, panel) if self.knobs["inner"] == "m" else (tile, strip, panel + 1)))
            parts += self._next(block, tile, panel, weight)

        def prefetch(step: Expr, count: int) -> None:
            for part in parts:
                part(step, count)

        return prefetch

    def _run(self, memory: Memory, start: Expr, pace: int, level: int = 2) -> Prefetch:
        """`pace` elements for each step."""

        def prefetch(step: Expr, count: int) -> None:
            for offset in range(0, count * pace, self.line):
                memory.prefetch(start + step * pace + offset, level)

        return prefetch

    def _stream(self, weight: Operand, distance: int, level: int) -> Prefetch:
        return self._run(weight.memory, weight.start + distance // self.item, weight.stride, level)

    def _share_of_panel(self, block: Block, place: Expr, weight: Operand, start: Expr) -> Prefetch:
        """While a panel serves all of the task's tiles, each tile fetches its share of a later one. The weight then
        arrives at an even pace, however far away it lies."""
        share = ceil_div(weight.stride, self.tiles_per_task)
        return self._run(
            weight.memory, opaque(start + place * (ceil_div(block.length, self.panels.step) * share)), share
        )

    def _output(self, tile: Expr, strip: Strip, panel: Expr) -> None:
        """A large output is far away too. Unannounced, its stores would wait in one burst."""
        if not self.op.transpose_output:
            corner = opaque(tile * (self.rows * self.op.n) + (panel - strip.first) * strip.columns + strip.column)
            for r, column in itertools.product(range(self.rows), range(0, strip.columns, self.line)):
                self.out.prefetch(corner + (r * self.op.n + column), 2, write=True)

    def _next(self, block: Block, tile: Expr, panel: Expr, weight: Operand) -> list[Prefetch]:
        """Shares of the weight and of x that are first used next: in this block, the next block or the next task."""
        task, other = block.task, block.next_task
        first_tile = _choose(block.last, other.tiles[0], task.tiles[0])
        first_panel = _choose(block.last, other.panels[0], task.panels[0])
        start = _choose(block.last, other.chunks[0] * K_CHUNK, block.start + block.length)
        place, across = let(tile - task.tiles[0]), let(panel - task.panels[0])
        if self.knobs["inner"] == "m":
            more = panel + 1 < minimum(task.panels[1], self.count)
            w_panel, w_start = _choose(more, panel + 1, first_panel), _choose(more, block.start, start)
            x_tile, x_start = first_tile + place, start
        else:
            more = tile + 1 < task.tiles[1]
            x_tile, x_start = _choose(more, tile + 1, first_tile), _choose(more, block.start, start)
            w_panel, w_start = first_panel + across, start
        whole, last = self.panels.width, self.strips[-1]
        w_at = w_panel * (self.panels.depth(last) * whole) + w_start * _choose(w_panel >= last.first, last.width, whole)
        rows = ceil_div(self.rows, self.panels_per_task)
        x_at = opaque((x_tile * self.rows + across * rows) * self.op.k + x_start)
        return [self._share_of_panel(block, place, weight, w_at), self._rows_of_x(x_at, rows)]

    def _rows_of_x(self, start: Expr, rows: int) -> Prefetch:
        """The runs that together step over a cache line each fetch that line of some of the rows."""

        def prefetch(step: Expr, count: int) -> None:
            k, span = step * self.panels.step, count * self.panels.step
            each = ceil_div(rows * span, self.line)
            turn = (k & (self.line - 1)) >> (span.bit_length() - 1)
            at = let(start + (k & -self.line) + turn * (each * self.op.k))
            for row in range(each):
                self.x.prefetch(at + row * self.op.k, 2)

        return prefetch


def _choose(condition: Expr, first: Expr, second: Expr) -> Expr:
    return opaque(first if condition is True else tirx.Select(condition, index(first), index(second)))
