"""A depthwise convolution. A tile of sums stays in registers, and each input is loaded once for a row of taps."""

from __future__ import annotations

import math

from tvm import tirx

from tilewright.schedules.cpu.emit import Expr, Memory, ceil_steps, digits, let, loop, minimum, tasks, zeros
from tilewright.schedules.cpu.loops.nest import nested
from tilewright.schedules.cpu.loops.sweeps import Span, sweep_rows
from tilewright.schedules.cpu.loops.values import Scope, Values
from tilewright.search_space.cpu.sliding import SlidingSpace
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.ir.expressions import rewrite, symbol, variable
from tilewright.search_space.ir.nests import read, slot
from tilewright.search_space.ir.sliding import own_channel
from tilewright.search_space.space import Knobs


def emit_sliding(scope: Scope, space: SlidingSpace, knobs: Knobs) -> None:
    _Sliding(space, knobs).emit(scope)


class _Sliding:
    """The patch lies by row, channel of the group, and column. The taps lie in the same order."""

    def __init__(self, space: SlidingSpace, knobs: Knobs) -> None:
        self.space, self.knobs, self.step, self.lanes = space, knobs, space.step, space.lanes
        self.pitch = self.step.across.reach(knobs["columns"]) * self.lanes
        writes = [access for access in accesses(self.step.epilogue) if access.write]
        self.transposed = all(stride(access.offset, "column") == 1 for access in writes)
        place = (variable("column") - symbol("column.start")) * self.lanes + variable("n") - symbol("n.start")
        total = {slot(0, "float32"): read("sums", place, "float32")}
        self.effects = rewrite(self.step.epilogue, lambda node: node, total)

    def emit(self, scope: Scope) -> None:
        knobs, lanes, space = self.knobs, self.lanes, self.space
        *batch, height, width, n = (let(scope.index(extent)) for extent in self.step.axes.values())
        lengths = (height, knobs["rows"]), (width, knobs["columns"]), (space.vectors, knobs["block_n"])
        counts = [*batch, *(ceil_steps(*pair) for pair in lengths)]
        with tasks(let(math.prod(counts)), knobs["threads"]) as number:
            places = digits(number, counts)
            starts = [let(place * length) for place, (_, length) in zip(places[-3:], lengths, strict=True)]
            rows, columns, vectors = (
                (start, let(minimum(start + length, total)))
                for start, (total, length) in zip(starts, lengths, strict=True)
            )
            scope = scope.at(**dict(zip(self.step.axes, places[:-3], strict=False))).having(
                patch=Memory.workspace("float32", space.patch_vectors(knobs["rows"], knobs["columns"]) * lanes),
                taps=Memory.stack("float32", space.terms * lanes),
                sums=Memory.stack("float32", knobs["columns"] * lanes),
            )
            with loop(*vectors) as vector:
                first = let(vector * lanes)
                live = let(minimum(n - first, lanes)) if n % lanes else None
                here = scope.at(**{"n": first, "n.start": first, "column.start": columns[0]})
                tiles = ceil_steps(columns[1] - columns[0], knobs["pixels"])
                self._stage_taps(here, live)
                self._stage_patch(here, live, rows, columns, tiles)
                with loop(0, rows[1] - rows[0]) as row:
                    with loop(0, tiles) as tile:
                        self._tile(here, row, tile)
                    self._finish(here.at(row=row + rows[0]), live, columns)

    def _stage_taps(self, scope: Scope, live: Expr) -> None:
        step = self.step
        with nested(scope, {"down": step.down.taps, "c": step.group, "across": step.across.taps}) as at:
            place = (variable("down") * step.group + variable("c")) * step.across.taps + variable("across")
            scope.memories["taps"].store(at.index(place * self.lanes), Values(at, "n", live)(step.weight), self.lanes)

    def _stage_patch(self, scope: Scope, live: Expr, rows: Span, columns: Span, tiles: Expr) -> None:
        """Past the image's end, the last tile reads the last column again."""
        step, lanes, group = self.step, self.lanes, self.step.group
        left, last = let(columns[0] * step.across.stride), let(step.across.reach(columns[1]) - 1)
        with loop(0, step.down.reach(rows[1] - rows[0])) as y:
            line = scope.at(y=y + rows[0] * step.down.stride)
            with loop(0, step.across.reach(tiles * self.knobs["pixels"])) as x:
                at = line.at(x=minimum(x + left, last))
                if lanes % group:
                    channels = [Values(at.at(c=c), "n", live)(step.image) for c in range(group)]
                else:
                    own = Values(at, "n", live)(own_channel(step, step.image))
                    picks = ([lane - lane % group + c for lane in range(lanes)] for c in range(group))
                    channels = [tirx.Shuffle([own], each) if group > 1 else own for each in picks]
                for c, value in enumerate(channels):
                    scope.memories["patch"].store(y * (group * self.pitch) + x * lanes + c * self.pitch, value, lanes)

    def _tile(self, scope: Scope, row: Expr, tile: Expr) -> None:
        step, lanes, pixels, held = self.step, self.lanes, self.knobs["pixels"], self.space.held
        patch, taps, across = scope.memories["patch"], scope.memories["taps"], step.across
        sums = [Memory.stack("float32", lanes) for _ in range(pixels)]
        for cell in sums:
            cell.store(0, zeros("float32", lanes), lanes)
        with loop(0, step.down.taps) as down, loop(0, step.group) as c, loop(0, across.taps // held) as run:
            y = row * step.down.stride + down * step.down.dilation
            x = tile * (pixels * across.stride) + run * across.dilation
            start = let((y * step.group + c) * self.pitch + x * lanes)
            first_tap = let(((down * step.group + c) * across.taps + run) * lanes)
            weights = [let(taps.load(first_tap + tap * lanes, lanes)) for tap in range(held)]
            readers: dict[int, list[tuple[Memory, Expr]]] = {}
            for pixel, cell in enumerate(sums):
                for tap, weight in enumerate(weights):
                    readers.setdefault(pixel * across.stride + tap * across.dilation, []).append((cell, weight))
            for column in sorted(readers):
                value = let(patch.load(start + column * lanes, lanes))
                for cell, weight in readers[column]:
                    cell.store(0, value * weight + cell.load(0, lanes), lanes)
        for pixel, cell in enumerate(sums):
            scope.memories["sums"].store(tile * (pixels * lanes) + pixel * lanes, cell.load(0, lanes), lanes)

    def _finish(self, scope: Scope, live: Expr, columns: Span) -> None:
        if self.transposed:
            first, axes = scope.numbers["n"], {name: e for name, e in self.step.axes.items() if name != "column"}
            filters = first, first + (self.lanes if live is None else live)
            sweep_rows(scope, axes, "n", filters, "column", columns, self.knobs["columns"], self.effects)
            return
        with loop(*columns) as column:
            values = Values(scope.at(column=column), "n", live)
            for effect in self.effects:
                values.write(effect)
