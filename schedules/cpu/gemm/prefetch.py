"""The prefetches of the dense micro-kernel, for each choice of the knob.

"near" and "far" stream the weight some way ahead. "panel" fetches the next panel, and "both" streams too. "out" adds
the tile's results to "panel". "x" fetches later rows of x, and "next" whatever of both sides is used next.
"""

from __future__ import annotations

import itertools

from tvm import tirx

from tilewright.schedules.cpu.emit import Memory, TirExpr, index, let, minimum, opaque, when
from tilewright.schedules.cpu.gemm.microkernel import Microkernel, Position
from tilewright.schedules.cpu.gemm.tiles import Prefetch
from tilewright.search_space.cpu.gemm.dense import DenseSpace
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.specs import DTYPE_BYTES

# How far ahead of the loads a streaming prefetch runs, in bytes, and the cache level that it fills.
_STREAMS = {"near": (4096, 2), "far": (16384, 2), "both": (512, 1)}


class Prefetcher:
    """An emitter of what the knob `prefetch` asks for."""

    def __init__(self, micro: Microkernel, space: DenseSpace) -> None:
        self.micro, self.space, self.knobs, self.rows = micro, space, micro.knobs, micro.rows
        self.panels, self.lhs = space.panels(micro.knobs), space.contraction.lhs
        self.strips = [strip for strip in self.panels.strips if not strip.along_k]
        self.count = sum(strip.count for strip in self.strips)
        self.panels_per_task = max(min(micro.tuned.panels // micro.tuned.parts_n, self.count), 1)
        # The output and a residual, if they lie in rows.
        touched = accesses(space.contraction.epilogue)
        self.results = [a for a in touched if stride(a.offset, "n") == 1 and stride(a.offset, "m") not in (0, None)]

    def begin(self, at: Position, weight: Memory, start: TirExpr) -> Prefetch:
        """Emit the prefetches that precede a tile's loop, and return the function that emits those within it.

        `start` is the offset in `weight` of the block that the tile reads.
        """
        kind, per_step, parts = self.knobs["prefetch"], at.strip.width * self.panels.packing, []
        if kind in _STREAMS:
            distance, level = _STREAMS[kind]
            parts.append(_run(weight, start + distance // weight.itemsize, per_step, level))
        if kind in ("panel", "both", "out") and self.space.contraction.source:
            parts.append(self._share_of_panel(at, weight, start + self.panels.depth(at.strip) * at.strip.width))
        if kind == "out":
            parts.append(self._share_of_results(at))
        if kind == "x":
            self._results(at, at.tile + 1, at.column)
            # A tile's rows of x are one run of memory. Each step fetches its share of the tile after next.
            ahead = self._x_at(at, (at.tile + 2) * self.rows, at.start)
            parts.append(_run(at.scope.memories[self.lhs.buffer], ahead, self.rows * self.panels.packing))
        if kind == "next":
            with when(at.last):
                down = self.knobs["inner"] == "m"
                self._results(at, at.tile + int(down), at.column + (0 if down else at.strip.columns))
            parts += self._next(at, weight)

        def prefetch(step: TirExpr, count: int) -> None:
            for part in parts:
                part(step, count)

        return prefetch

    def _x_at(self, at: Position, row: TirExpr, k: TirExpr) -> TirExpr:
        return opaque(at.scope.at(m=row, k0=k).index(self.lhs.offset))

    def _share_of_panel(self, at: Position, weight: Memory, start: TirExpr) -> Prefetch:
        """Return a prefetch of the tile's share of the panel at `start`.

        While one panel serves all of the task's tiles, each tile fetches its share of a later one. The weight then
        arrives at an even rate, however far away it lies.
        """
        share = ceil_div(at.strip.width * self.panels.packing, self.micro.tiles_per_task)
        steps = ceil_div((at.stop - at.start) * self.space.inner, self.panels.packing)
        return _run(weight, opaque(start + at.index_in_task * (steps * share)), share)

    def _results(self, at: Position, tile: TirExpr, column: TirExpr) -> None:
        """Prefetch one tile's results.

        A large output is far away too, and its stores would otherwise wait in one burst.
        """
        for access in self.results:
            corner = opaque(at.scope.at(m=tile * self.rows, n=column).index(access.offset))
            apart, line = let(at.scope.index(stride(access.offset, "m") or 0)), CACHE_LINE // DTYPE_BYTES[access.dtype]
            for r, c in itertools.product(range(self.rows), range(0, at.strip.columns, line)):
                at.scope.memories[access.buffer].prefetch(corner + (r * apart + c), 2, access.write)

    def _share_of_results(self, at: Position) -> Prefetch:
        """Return a prefetch of the tile's own results, spread over its steps."""
        scope, top, left = at.scope, let(at.tile * self.rows), at.column
        across = ceil_div(4 * at.strip.columns, CACHE_LINE)

        def prefetch(step: TirExpr, count: int) -> None:
            """Prefetch the share of the tile's result lines that falls to the `count` steps at `step`."""
            lines, runs = self.rows * across, max(self.space.k // (count * self.panels.packing), 1)
            share = ceil_div(lines, runs)
            for number in range(share):
                line = let(minimum(step // count * share + number, lines - 1))
                here = scope.at(m=top + line // across, n=left + line % across * (CACHE_LINE // 4))
                for access in self.results:
                    scope.memories[access.buffer].prefetch(here.index(access.offset), 2, access.write)

        return prefetch

    def _next(self, at: Position, weight: Memory) -> list[Prefetch]:
        """Return prefetches of the weight and of x that are used next.

        They may lie in this block, the next block or the next task.
        """
        task, other, tile, panel = at.task, at.next_task, at.tile, at.panel
        first_tile = _choose(at.last, other.tiles[0], task.tiles[0])
        first_panel = _choose(at.last, other.panels[0], task.panels[0])
        start = _choose(at.last, other.chunks[0] * self.space.chunk(self.knobs), at.stop)
        across = let(panel - task.panels[0])
        if self.knobs["inner"] == "m":
            more = panel + 1 < minimum(task.panels[1], self.count)
            w_panel, w_start = _choose(more, panel + 1, first_panel), _choose(more, at.start, start)
            x_tile, x_start = first_tile + at.index_in_task, start
        else:
            more = tile + 1 < task.tiles[1]
            x_tile, x_start = _choose(more, tile + 1, first_tile), _choose(more, at.start, start)
            w_panel, w_start = first_panel + across, start
        whole, last = self.panels.width, self.strips[-1]
        w_at = w_panel * (self.panels.depth(last) * whole) + w_start * _choose(w_panel >= last.first, last.width, whole)
        rows = ceil_div(self.rows, self.panels_per_task)
        x_at = self._x_at(at, x_tile * self.rows + across * rows, x_start)
        return [self._share_of_panel(at, weight, w_at), self._rows_of_x(at.scope.memories[self.lhs.buffer], x_at, rows)]

    def _rows_of_x(self, x: Memory, start: TirExpr, rows: int) -> Prefetch:
        """Return a prefetch of some rows of x. The runs that together step over a cache line share that line's rows."""
        line, apart = CACHE_LINE // x.itemsize, self.space.row_stride or 0

        def prefetch(step: TirExpr, count: int) -> None:
            k, span = step * self.panels.packing, count * self.panels.packing
            per_run = ceil_div(rows * span, line)
            turn = (k & (line - 1)) >> (span.bit_length() - 1)
            at = let(start + (k & -line) + turn * (per_run * apart))
            for row in range(per_run):
                x.prefetch(at + row * apart, 2)

        return prefetch


def _run(memory: Memory, start: TirExpr, per_step: int, level: int = 2) -> Prefetch:
    def prefetch(step: TirExpr, count: int) -> None:
        for offset in range(0, count * per_step, CACHE_LINE // memory.itemsize):
            memory.prefetch(start + step * per_step + offset, level)

    return prefetch


def _choose(condition: TirExpr, first: TirExpr, second: TirExpr) -> TirExpr:
    return opaque(first if condition is True else tirx.Select(condition, index(first), index(second)))
