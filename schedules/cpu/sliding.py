"""This module emits a depthwise convolution, with vectors along the filters.

A *tap* is one weight of a filter's window, and a *tile* is a few neighbouring pixels of one output row. A tile's sums
stay in registers, and each input is loaded once for a whole row of taps.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    ceil_steps,
    digits,
    index,
    let,
    loop,
    minimum,
    opaque,
    tasks,
    when,
    zeros,
)
from tilewright.schedules.cpu.loops.nest import nested
from tilewright.schedules.cpu.loops.spill_branches import by_marks, optimistically
from tilewright.schedules.cpu.loops.sweeps import Span, sweep_rows
from tilewright.schedules.cpu.loops.values import Scope, Values
from tilewright.search_space.cpu.sliding import SlidingSpace
from tilewright.search_space.ir.expressions import (
    nodes,
    rewrite,
    symbol,
    variable,
    variables_of,
)
from tilewright.search_space.ir.nests import read, slot
from tilewright.search_space.passes.sliding import own_channel
from tilewright.search_space.space import Knobs

_LANE = variable("n") - symbol("n.start")


def emit_sliding(scope: Scope, space: SlidingSpace, knobs: Knobs) -> None:
    kernel = _Staged if knobs["staged"] else _InPlace
    kernel(space, knobs).emit(scope)


class _Sliding(ABC):
    """The base class of both kernels.

    The staged taps of a vector of filters lie by row, channel of the group, and column.
    """

    def __init__(self, space: SlidingSpace, knobs: Knobs) -> None:
        self.space, self.knobs, self.step, self.lanes = space, knobs, space.step, space.lanes

    def emit(self, scope: Scope) -> None:
        """Emit the tasks, each of which takes a block of rows, columns and vectors of filters."""
        knobs, names = self.knobs, list(self.step.axes)
        *batch, height, width = (let(scope.index(self.step.axes[name])) for name in names[:-1])
        lengths = (height, knobs["rows"]), (width, knobs["columns"]), (self.space.vectors, knobs["block_n"])
        counts = [*batch, *(ceil_steps(*pair) for pair in lengths)]
        with tasks(let(math.prod(counts)), knobs["threads"]) as number:
            indices = digits(number, counts)
            starts = [let(block * length) for block, (_, length) in zip(indices[-3:], lengths, strict=True)]
            spans = [
                (start, let(minimum(start + length, total)))
                for start, (total, length) in zip(starts, lengths, strict=True)
            ]
            self._task(scope.at(**dict(zip(names, indices[:-3], strict=False))), *spans)

    @abstractmethod
    def _task(self, scope: Scope, rows: Span, columns: Span, vectors: Span) -> None:
        """Emit one task: the results in these ranges of rows, columns and vectors of filters."""

    def _filters(self, scope: Scope, vectors: Span) -> Iterator[tuple[Scope, TirExpr, TirExpr]]:
        """Emit the loop over the task's vectors of filters.

        Yield the scope, the vector's number in the task, and its count of live lanes, which is None if all are live.
        """
        with loop(*vectors) as vector:
            first, n = let(vector * self.lanes), self.step.axes["n"]
            live = let(minimum(n - first, self.lanes)) if n % self.lanes else None
            yield scope.at(**{"n": first, "n.start": first}), let(vector - vectors[0]), live

    def _stage_taps(self, scope: Scope, live: TirExpr, start: TirExpr = 0) -> None:
        """Copy the weights of one vector of filters into the memory "taps", from `start` on."""
        step = self.step
        with nested(scope, {"down": step.down.taps, "c": step.group, "across": step.across.taps}) as at:
            tap = (variable("down") * step.group + variable("c")) * step.across.taps + variable("across")
            weights = Values(at, "n", live)(step.weight)
            scope.memories["taps"].store(start + at.index(tap * self.lanes), weights, self.lanes)

    def _add_row(self, sums: Sequence[Memory], weights: Sequence[TirExpr], pixel: Callable[[int], TirExpr]) -> None:
        """Add one row of taps to a tile's sums. `pixel` loads an input by its column in the tile."""
        across, readers = self.step.across, dict[int, list[tuple[Memory, TirExpr]]]()
        for number, cell in enumerate(sums):
            for tap, weight in enumerate(weights):
                readers.setdefault(number * across.stride + tap * across.dilation, []).append((cell, weight))
        for column in sorted(readers):
            value = let(pixel(column))
            for cell, weight in readers[column]:
                cell.store(0, value * weight + cell.load(0, self.lanes), self.lanes)

    def _zeros(self) -> list[Memory]:
        sums = [Memory.stack("float32", self.lanes) for _ in range(self.knobs["pixels"])]
        for cell in sums:
            cell.store(0, zeros("float32", self.lanes), self.lanes)
        return sums


class _InPlace(_Sliding):
    """The kernel for a small window, which reads the image where it lies.

    A tile goes through all its filters, and so through memory in order. A tile that touches no border has code of its
    own, with no padding in it, and so has one that touches only the left or right border.
    """

    def _task(self, scope: Scope, rows: Span, columns: Span, vectors: Span) -> None:
        """Emit one task that reads the image where it lies.

        A whole tile takes the first variant whose inner columns are clear of the image's borders. Any other tile takes
        the general variant.
        """
        step, pixels, size = self.step, self.knobs["pixels"], self.space.terms * self.lanes
        scope = scope.having(taps=Memory.workspace("float32", self.knobs["block_n"] * size))
        for here, number, live in self._filters(scope, vectors):
            self._stage_taps(here, live, number * size)
        with loop(*rows) as row, loop(0, ceil_steps(columns[1] - columns[0], pixels)) as tile:
            column = let(tile * pixels + columns[0])
            corner = scope.at(row=row, column=column, y=row * step.down.stride, x=column * step.across.stride)
            whole, done = index(column + pixels) <= index(columns[1]), tirx.const(0, "bool")
            for inner in self._inner_columns():
                inside = opaque(tirx.And(whole, self._is_interior(corner, inner)))
                with when(tirx.And(inside, tirx.Not(done))):
                    self._tiles(corner, vectors, inner, None)
                done = opaque(tirx.Or(done, inside))
            with when(tirx.Not(done)):
                self._tiles(corner, vectors, range(0), columns[1])

    def _inner_columns(self) -> list[range]:
        """Return the ranges of a tile's input columns that are read with no padding, one for each version of its code.

        The first has them all. The second leaves out half a window at each end, which suits a row's outermost tiles.
        """
        across, (_, conditions) = self.step.across, self.space.interior
        width, margin = across.reach(int(self.knobs["pixels"])), across.reach(1) // 2
        has_margins = any("x" in variables_of(size) for size in conditions) and 0 < 4 * margin <= width
        return [range(width), range(margin, width - margin)] if has_margins else [range(width)]

    def _is_interior(self, corner: Scope, inner: range) -> TirExpr:
        """Return whether these input columns of the tile at `corner` touch no border in any of its rows."""
        (_, conditions), x, y = self.space.interior, corner.numbers["x"], corner.numbers["y"]
        ends = corner.at(x=x + inner[0]), corner.at(x=x + inner[-1], y=y + self.step.down.reach(1) - 1)
        holds = [index(at.index(size)) >= 0 for at in ends for size in conditions]
        return functools.reduce(tirx.And, holds, tirx.const(1, "bool"))

    def _tiles(self, corner: Scope, vectors: Span, inner: range, stop: TirExpr) -> None:
        """Emit the tile at `corner` for each vector of filters."""
        for branch in by_marks(corner, [self.step.image]):
            for here, number, live in self._filters(branch, vectors):
                start = let(number * (self.space.terms * self.lanes))
                emit = functools.partial(self._tile, live=live, start=start, inner=inner, stop=stop)
                optimistically(here, self.step.expressions, emit)

    def _tile(self, scope: Scope, live: TirExpr, start: TirExpr, inner: range, stop: TirExpr) -> None:
        """Emit one tile, whose `inner` input columns need no padding. With `stop`, its columns may pass that."""
        step, lanes, sums, corner = self.step, self.lanes, self._zeros(), scope.numbers
        interior, _ = self.space.interior
        for down in range(step.down.taps):
            line = scope.at(y=corner["y"] + down * step.down.dilation, c=0)

            def pixel(x: int, line: Scope = line) -> TirExpr:
                clamped_x = corner["x"] + x if stop is None else minimum(corner["x"] + x, step.across.reach(stop) - 1)
                return Values(line.at(x=clamped_x), "n", live)(interior if x in inner else step.image)

            taps = range(down * step.across.taps * lanes, (down + 1) * step.across.taps * lanes, lanes)
            self._add_row(sums, [let(scope.memories["taps"].load(start + tap, lanes)) for tap in taps], pixel)
        effects = rewrite(step.epilogue, lambda node: node, {slot(0, "float32"): read("sum", _LANE, "float32")})
        # Whatever is the same for all pixels is loaded once. After a store, LLVM would load it again.
        common = Values(scope, "n", live)
        reads = (node for node in nodes(effects) if node.op == "read" and node.buffer != "sum")
        shared = {node: common(node) for node in reads if "column" not in node.variables}
        for number, cell in enumerate(sums):
            with when(stop is None or corner["column"] + number < stop):
                values = Values(scope.at(column=corner["column"] + number), "n", live)
                values.know({**shared, read("sum", _LANE, "float32"): let(cell.load(0, lanes))})
                for effect in effects:
                    values.write(effect)


class _Staged(_Sliding):
    """The kernel that first copies a patch of the image into L1.

    The patch lies by row, channel of the group, and column.
    """

    def _task(self, scope: Scope, rows: Span, columns: Span, vectors: Span) -> None:
        """Emit one task that copies the taps and the patch for each vector of filters, and then sums row by row."""
        knobs, lanes, space = self.knobs, self.lanes, self.space
        self.pitch = self.step.across.reach(knobs["columns"]) * lanes
        scope = scope.at(**{"column.start": columns[0]}).having(
            patch=Memory.workspace("float32", space.patch_vectors(knobs["rows"], knobs["columns"]) * lanes),
            taps=Memory.stack("float32", space.terms * lanes),
            sums=Memory.stack("float32", knobs["columns"] * lanes),
        )
        tiles = ceil_steps(columns[1] - columns[0], knobs["pixels"])
        for here, _, live in self._filters(scope, vectors):
            self._stage_taps(here, live)
            for branch in by_marks(here, [self.step.image]):
                self._stage_patch(branch, live, rows, columns, tiles)
            with loop(0, rows[1] - rows[0]) as row:
                with loop(0, tiles) as tile:
                    self._tile(here, row, tile)
                self._finish(here.at(row=row + rows[0]), live, columns)

    def _stage_patch(self, scope: Scope, live: TirExpr, rows: Span, columns: Span, tiles: TirExpr) -> None:
        """Copy the patch for one vector of filters. Past the image's end, the last tile reads the last column again."""
        step, lanes, group = self.step, self.lanes, self.step.group
        left, last = let(columns[0] * step.across.stride), let(step.across.reach(columns[1]) - 1)
        with loop(0, step.down.reach(rows[1] - rows[0])) as y:
            line = scope.at(y=y + rows[0] * step.down.stride)
            with loop(0, step.across.reach(tiles * self.knobs["pixels"])) as x:
                at = line.at(x=minimum(x + left, last))
                if lanes % group:
                    channels = [Values(at.at(c=c), "n", live)(step.image) for c in range(group)]
                else:
                    loaded = Values(at, "n", live)(own_channel(step, step.image))
                    picks = ([lane - lane % group + c for lane in range(lanes)] for c in range(group))
                    channels = [tirx.Shuffle([loaded], pick) if group > 1 else loaded for pick in picks]
                for c, value in enumerate(channels):
                    scope.memories["patch"].store(y * (group * self.pitch) + x * lanes + c * self.pitch, value, lanes)

    def _tile(self, scope: Scope, row: TirExpr, tile: TirExpr) -> None:
        """Emit the sums of one tile of pixels from the staged patch, and store them in the memory "sums"."""
        step, lanes, pixels, held = self.step, self.lanes, self.knobs["pixels"], self.space.held
        patch, taps, across = scope.memories["patch"], scope.memories["taps"], step.across
        sums = self._zeros()
        with loop(0, step.down.taps) as down, loop(0, step.group) as c, loop(0, across.taps // held) as run:
            y = row * step.down.stride + down * step.down.dilation
            x = tile * (pixels * across.stride) + run * across.dilation
            start = let((y * step.group + c) * self.pitch + x * lanes)
            first_tap = let(((down * step.group + c) * across.taps + run) * lanes)
            weights = [let(taps.load(first_tap + tap * lanes, lanes)) for tap in range(held)]
            self._add_row(sums, weights, lambda column: patch.load(start + column * lanes, lanes))
        for pixel, cell in enumerate(sums):
            scope.memories["sums"].store(tile * (pixels * lanes) + pixel * lanes, cell.load(0, lanes), lanes)

    def _finish(self, scope: Scope, live: TirExpr, columns: Span) -> None:
        """Apply the epilogue to one row in the memory "sums", and write the results."""
        offset = (variable("column") - symbol("column.start")) * self.lanes + _LANE
        effects = rewrite(self.step.epilogue, lambda node: node, {slot(0, "float32"): read("sums", offset, "float32")})
        if self.space.transposed:
            first, axes = scope.numbers["n"], {name: e for name, e in self.step.axes.items() if name != "column"}
            filters = first, first + (self.lanes if live is None else live)
            sweep_rows(scope, axes, "n", filters, "column", columns, self.knobs["columns"], effects)
            return
        with loop(*columns) as column:
            values = Values(scope.at(column=column), "n", live)
            for effect in effects:
                values.write(effect)
