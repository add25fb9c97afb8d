"""A contraction, on the register tiles of the linear layer. The left side is read in place, a row from each
of the tile's pointers, and the right side is packed into panels."""

from __future__ import annotations

import dataclasses
import math

from tilewright.schedules.cpu.emit import (
    Expr,
    Memory,
    ceil_steps,
    digits,
    let,
    loop,
    minimum,
    opaque,
    tasks,
    when,
    zeros,
)
from tilewright.schedules.cpu.microkernel import Fma, RegisterTile
from tilewright.schedules.cpu.programs.loops import nested
from tilewright.schedules.cpu.programs.sweeps import Span, sweep_rows
from tilewright.schedules.cpu.programs.values import Scope
from tilewright.search_space.cpu.blocking import ceil_div
from tilewright.search_space.cpu.product import ProductSpace
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.ir.expressions import rewrite, symbol, variable
from tilewright.search_space.ir.nests import read, slot, write
from tilewright.search_space.ir.simplify import flatten
from tilewright.search_space.space import Knobs


def emit_product(scope: Scope, space: ProductSpace, knobs: Knobs) -> None:
    _Product(scope, space, knobs).emit(scope)


class _Product:
    def __init__(self, scope: Scope, space: ProductSpace, knobs: Knobs) -> None:
        self.space, self.product, self.knobs = space, space.product, knobs
        self.rows: int = knobs["rows"]
        self.width: int = knobs["vectors"] * scope.lanes
        self.axes = {**self.product.axes, **self.product.depth}
        self.m, self.n, self.outer_k = (let(scope.index(self.axes[name])) for name in ("m", "n", "k0"))
        self.inner_k = let(scope.index(math.prod(list(self.product.depth.values())[1:])))
        self.one_block = isinstance(self.outer_k, int) and self.outer_k <= knobs["block_k"]
        # Finished at once, a tile's sums are still in L1.
        self.by_tile = not space.transposed
        tuned = space.grid(knobs)
        self.tiles_per_task = tuned.tiles // tuned.parts_m
        self.grid = dataclasses.replace(
            tuned, tiles=ceil_steps(self.m, self.rows), panels=ceil_steps(self.n, self.width)
        )
        # The depth's place in a panel, from the block's start.
        depth = [variable("k0") - symbol("k.start"), *map(variable, list(self.product.depth)[1:])]
        self.panel_row = flatten(depth, list(self.product.depth.values())) * self.width
        sums = read(
            "sums", (variable("m") - symbol("m.start")) * self.width + variable("n") - symbol("n.start"), "float32"
        )
        self.effects = rewrite(self.product.effects, lambda node: node, {slot(0, "float32"): sums})

    def emit(self, scope: Scope) -> None:
        batch = self.product.batch
        counts = [*(let(scope.index(extent)) for extent in batch.values()), opaque(self.grid.count)]
        with tasks(let(math.prod(counts)), self.knobs["threads"]) as number:
            *places, part = digits(number, counts)
            task = self.grid.task(part)
            tiles, panels = ((opaque(a), opaque(b)) for a, b in (task.tiles, task.panels))
            kept_rows = self.rows * (1 if self.one_block and self.by_tile else self.grid.block_m)
            scope = scope.at(**dict(zip(batch, places, strict=True))).having(
                sums=Memory.workspace("float32", kept_rows * self.width)
            )
            if self.space.packed is None:
                scope = scope.having(panel=self._panel_scratch(scope))
            with loop(*panels) as panel:
                self._panel(scope, let(panel), tiles)

    def _panel_scratch(self, scope: Scope) -> Memory:
        vectors = let(self.inner_k * (self.knobs["block_k"] * self.knobs["vectors"]))
        memory = Memory.workspace("float32", vectors * scope.lanes)
        if not isinstance(self.n, int) or self.n % self.width:
            with loop(0, vectors) as v:  # what lay there could be subnormal, and slow
                memory.store(v * scope.lanes, zeros("float32", scope.lanes), scope.lanes)
        return memory

    def _panel(self, scope: Scope, panel: Expr, tiles: Span) -> None:
        start, length = let(panel * self.width), self.knobs["block_k"]
        columns = start, let(minimum(start + self.width, self.n))
        first_row = let(tiles[0] * self.rows)
        scope = scope.at(**{"n.start": start})
        with loop(0, ceil_steps(self.outer_k, length)) as number:
            begin = 0 if self.one_block else let(number * length)
            depth = begin, let(minimum(begin + length, self.outer_k))
            here = scope.at(**{"k.start": begin})
            weight = (
                self._packed(here, panel, begin) if self.space.packed is not None else self._pack(here, depth, columns)
            )
            with loop(*tiles) as tile:
                row = let(tile * self.rows)
                base = row if self.one_block and self.by_tile else first_row
                self._tile(here, row, let((row - base) * self.width), let(tile - tiles[0]), depth, weight)
                if self.by_tile:
                    with when(depth[1] == self.outer_k):
                        rows = row, let(minimum(row + self.rows, self.m))
                        finishing = here.at(**{"m.start": base})
                        sweep_rows(finishing, self.axes, "m", rows, "n", columns, self.width, self.effects)
        if not self.by_tile:
            rows, longest = (first_row, let(minimum(tiles[1] * self.rows, self.m))), self.grid.block_m * self.rows
            # The rows start anywhere, which a sweep is told by not being given their extent.
            axes = {name: extent for name, extent in self.axes.items() if name != "m"}
            sweep_rows(scope.at(**{"m.start": first_row}), axes, "n", columns, "m", rows, longest, self.effects)

    def _announce(self, scope: Scope, row: Expr, step: Expr, count: int) -> None:
        """Prefetch these steps' share of the tile's output and residual, or the epilogue would wait for all at once."""
        across = ceil_div(4 * self.width, CACHE_LINE)
        lines, runs = self.rows * across, max(self.outer_k // count, 1)
        for number in range(share := ceil_div(lines, runs)):
            line = let(minimum(step // count * share + number, lines - 1))
            here = scope.at(m=row + line // across, n=scope.numbers["n.start"] + line % across * (CACHE_LINE // 4))
            for access in accesses(self.product.effects):
                if stride(access.offset, "n") == 1 and stride(access.offset, "m") not in (0, None):
                    scope.memories[access.buffer].prefetch(here.index(access.offset), 2, access.write)

    def _packed(self, scope: Scope, panel: Expr, begin: Expr) -> tuple[Memory, Expr]:
        constant = self.space.packed
        assert constant is not None
        batch = {name: extent for name, extent in self.product.batch.items() if name in constant.variables}
        number = scope.index(flatten(list(map(variable, batch)), list(batch.values()))) * self.grid.panels + panel
        return scope.memories[constant.args[0]], let((number * self.outer_k + begin) * (self.inner_k * self.width))

    def _pack(self, scope: Scope, depth: Span, columns: Span) -> tuple[Memory, Expr]:
        effects = [write("panel", self.panel_row + variable("n") - symbol("n.start"), self.product.rhs)]
        *outer, last = self.product.depth
        if not outer:
            sweep_rows(scope, self.axes, last, depth, "n", columns, self.width, effects)
        else:
            with loop(*depth) as k0, nested(scope.at(k0=k0), {name: self.axes[name] for name in outer[1:]}) as inner:
                sweep_rows(inner, self.axes, last, (0, inner.index(self.axes[last])), "n", columns, self.width, effects)
        return scope.memories["panel"], 0

    def _tile(self, scope: Scope, row: Expr, at: Expr, place: Expr, depth: Span, weight: tuple[Memory, Expr]) -> None:
        """Rows past the last repeat it. `at` is where the sums go, and `place` the tile's number in its task."""
        (buffer, offset), (*outer, last), lanes = self.product.lhs.args, self.product.depth, scope.lanes
        origin = scope.at(**dict.fromkeys(self.product.depth, 0))
        whole = isinstance(self.m, int) and self.m % self.rows == 0
        starts = [
            let(origin.at(m=row + r if whole else minimum(row + r, self.m - 1)).index(offset)) for r in range(self.rows)
        ]
        tile = RegisterTile(Fma(lanes), self.rows, self.knobs["vectors"], self.knobs["unroll"])

        def run(inner: Scope, steps: Expr) -> None:
            shift = let(inner.index(sum(stride(offset, name) * variable(name) for name in self.product.depth)))
            panel_row = let(inner.index(self.panel_row))

            def prefetch(step: Expr, count: int) -> None:
                # While a block serves all of the task's tiles, each fetches its share of the next.
                share = ceil_div(self.width, self.tiles_per_task)
                rows = (depth[1] - depth[0]) * self.inner_k
                ahead = weight[1] + rows * self.width + (place * rows + panel_row // self.width + step) * share
                for line in range(0, count * share * self.knobs["prefetch"], CACHE_LINE // 4):
                    weight[0].prefetch(ahead + line, 2)
                if self.by_tile and self.one_block and not outer and self.space.far_output:
                    self._announce(scope, row, step, count)

            pace = let(inner.index(stride(offset, last)))
            x = [let(start + shift) for start in starts]
            tile.add(
                scope.memories[buffer], x, pace, weight[0], let(weight[1] + panel_row), self.width, steps, prefetch
            )

        if not outer:
            run(scope.at(k0=depth[0]), let(depth[1] - depth[0]))
        else:
            with loop(*depth) as k0, nested(scope.at(k0=k0), {name: self.axes[name] for name in outer[1:]}) as inner:
                run(inner.at(**{last: 0}), let(inner.index(self.axes[last])))

        sums = scope.memories["sums"]
        cells = [
            (at + (r * self.width + v * lanes), value)
            for r, values in enumerate(tile.sums())
            for v, value in enumerate(values)
        ]
        with when(depth[0] == 0):
            for cell, value in cells:
                sums.store(cell, value, lanes)
        if not self.one_block:
            with when(depth[0] > 0):
                for cell, value in cells:
                    sums.store(cell, sums.load(cell, lanes) + value, lanes)
