"""The kernel of one loop nest. A thread takes items: a vector of points, or with two contiguous axes a small square.

Threads past the end repeat the last item, so that all of a block reach every exchange.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from tilewright.schedules.cuda.arithmetic import computed
from tilewright.schedules.cuda.emit import (
    Registers,
    TirExpr,
    all_of,
    barrier,
    ceil_div,
    exchanged,
    let,
    long,
    loop,
    minimum,
    register_dtype,
    select,
    short,
)
from tilewright.schedules.cuda.launches import Launches, Thread
from tilewright.schedules.cuda.values import ThreadValues
from tilewright.search_space.cuda.device import WARP
from tilewright.search_space.cuda.loops import INNER, PATCH_WIDTH, CudaLoopSpace
from tilewright.search_space.ir.expressions import (
    Expr,
    Size,
    nodes,
    substitute,
    variable,
)
from tilewright.search_space.ir.nests import EVERY_POINT, Axes, slot
from tilewright.search_space.ir.simplify import ranges_of, simplify
from tilewright.search_space.ir.tensors import REDUCTIONS, identity
from tilewright.search_space.space import Knobs

Effects = Sequence[Expr]


def emit_loops(candidate: Launches, space: CudaLoopSpace, knobs: Knobs) -> None:
    nest = _GridNest(space, knobs)
    blocks = ceil_div(math.prod(nest.grid), nest.side_by_side * nest.items)
    with candidate.kernel(space.name, blocks, knobs["threads"], space.shared_bytes(knobs)) as thread:
        nest.emit(thread)


def _counts(axes: Axes, widths: Mapping[str, int], last: Sequence[str | None]) -> dict[str, Size]:
    """Return the number of vectors along each axis, with the `last` axes innermost."""
    order = [*(axis for axis in axes if axis not in last), *(axis for axis in last if axis and axis in axes)]
    return {axis: axes[axis] // widths.get(axis, 1) for axis in order}


def _digits(number: TirExpr, counts: Sequence[TirExpr]) -> list[TirExpr]:
    """Return the indices of point `number` in a row-major grid.

    Division is far cheaper in 32 bits, if those do.
    """
    if all(isinstance(count, int) for count in counts) and math.prod(counts) < 2**31:
        number = short(number)
    indices = []
    for count in reversed(counts[1:]):
        indices.append(let(number % count))
        number = let(number // count)
    return [long(index) for index in (number, *reversed(indices))][: len(counts)]


class _GridNest:
    """An emitter of one nest's kernel. `along` threads share a point, and a block has `side_by_side` such teams."""

    def __init__(self, space: CudaLoopSpace, knobs: Knobs) -> None:
        """Work out the grid of threads' items, and the neighbouring points that each item covers."""
        self.space, self.knobs, self.along, self.inner = space, knobs, knobs["along"], knobs["coalesced"] == INNER
        self.part: TirExpr = 0  # the thread's number among those that share a point
        self.widths, second = space.widths(knobs), space.second_axis(knobs)
        self.counts = _counts(space.nest.axes, self.widths, [second, knobs["coalesced"]])
        self.patch = dict.fromkeys((second, knobs["coalesced"]), PATCH_WIDTH) if second else {}
        self.grid = [*(ceil_div(n, self.patch.get(axis, 1)) for axis, n in self.counts.items()), *self.patch.values()]
        self.side_by_side, self.items = knobs["threads"] // self.along, 1 if space.sweeps else knobs["unroll"]
        self.points = [
            dict(zip(self.widths, at, strict=True)) for at in itertools.product(*map(range, self.widths.values()))
        ]

    def emit(self, thread: Thread) -> None:
        """Emit the kernel: find the thread's items, and then run each pass on them."""
        self.thread, root = thread, ThreadValues(thread, {})
        major, minor = (self.side_by_side, self.along) if self.inner else (self.along, self.side_by_side)
        outer, within = let(thread.number // minor) if major > 1 else 0, let(thread.number % minor)
        local, self.part = (outer, within) if self.inner else (within, outer)
        grid = [let(root.index(count)) for count in self.grid]
        firsts = ((long(thread.block) * self.items + i) * self.side_by_side for i in range(self.items))
        items = [root.at(self._point(root, minimum(first + local, math.prod(grid) - 1), grid)) for first in firsts]
        self._held: dict[tuple[tuple[str, Size], ...], list[tuple[ThreadValues, TirExpr]]] = {}
        for number, nest_pass in enumerate(self.space.nest.passes):
            if nest_pass.axes:
                self._sweep(items[0], number)
            else:
                self._once(items, self._widened(nest_pass.effects, {}, {}))

    def _point(self, root: ThreadValues, item: TirExpr, grid: Sequence[TirExpr]) -> dict[str, TirExpr]:
        digits = _digits(let(item), grid)
        point = dict(zip(self.counts, digits, strict=False))
        for (axis, size), within in zip(self.patch.items(), digits[len(point) :], strict=True):
            point[axis] = minimum(point[axis] * size + within, root.index(self.counts[axis]) - 1)
        return point

    def _widened(self, effects: Effects, widths: Mapping[str, int], counts: Axes) -> list[tuple[int, Effects]]:
        """Return the effects at each element of an item, with the number of its point. Its variables count vectors."""
        elements: list[tuple[int, Effects]] = []
        ranges = ranges_of({**self.counts, **counts})
        for (number, point), at in itertools.product(
            enumerate(self.points), itertools.product(*map(range, widths.values()))
        ):
            every = {**self.widths, **widths}
            indices = {
                axis: variable(axis) * every[axis] + i for axis, i in (*point.items(), *zip(widths, at, strict=True))
            }
            elements.append((number, simplify(substitute(tuple(effects), {**indices, EVERY_POINT: number}), ranges)))
        return elements

    def _once(self, items: Sequence[ThreadValues], elements: Sequence[tuple[int, Effects]]) -> None:
        """Emit a pass that has no axes."""
        effects = [effect for _, at_element in elements for effect in at_element]
        for values in items:
            values.load(effects)
        for values in items:
            for number, at_element in elements:
                values.known.update(
                    {_slot(fold, number): values(fold.value) for fold in at_element if fold.op == "fold"}
                )
            values.write([effect for effect in effects if effect.op == "write"], self.along == 1 or self.part < 1)

    def _sweep(self, item: ThreadValues, number: int) -> None:
        """Emit a pass that has axes.

        The threads that share a point take its terms in turn, and then combine their totals.
        """
        nest_pass, axis, unroll = self.space.nest.passes[number], self.space.inner_axis(number), self.knobs["unroll"]
        widths = {axis: self.space.inner_width(self.knobs, number)}
        counts = _counts(nest_pass.axes, widths, [axis])
        elements = self._widened(nest_pass.effects, widths, counts)
        effects = [effect for _, at_element in elements for effect in at_element]
        item.load([node for node in nodes(effects) if node.op == "read" and node.variables.isdisjoint(counts)])
        folds = {_slot(fold, point): fold for point, at_element in elements for fold in at_element if fold.op == "fold"}
        totals = {
            key: Registers(register_dtype(fold.dtype), 1, item(identity(fold.kind, fold.dtype)))
            for key, fold in folds.items()
        }
        grid = [let(item.index(count)) for count in counts.values()]
        terms = let(math.prod(grid))

        def visits(turn: TirExpr, count: int) -> list[tuple[ThreadValues, TirExpr]]:
            """Return the thread's `count` terms of this turn, each with the condition that it exists.

            A term past the end is clamped to the last one, so that it can be loaded without a branch.
            """
            visited = []
            for i in range(count):
                term = let(long(self.part) + (long(turn) * count + i) * self.along)
                sure = (
                    isinstance(terms, int)
                    and terms >= (ceil_div(terms, self.along * count) * count - count + i + 1) * self.along
                )
                digits = _digits(term if sure else minimum(term, terms - 1), grid)
                visited.append((item.at(dict(zip(counts, digits, strict=True))), sure or term < terms))
            return visited

        def visit(visited_terms: Sequence[tuple[ThreadValues, TirExpr]]) -> None:
            """Load all these terms first. Then write those that exist, and fold them into the totals."""
            for values, _ in visited_terms:
                values.load(effects)
            for values, live in visited_terms:
                values.write([effect for effect in effects if effect.op == "write"], all_of(live))
                for key, total in totals.items():
                    own_terms = [
                        values(effect.value)
                        for point, at_element in elements
                        for effect in at_element
                        if effect.op == "fold" and _slot(effect, point) == key
                    ]
                    after = functools.reduce(_combiner(folds[key]), [*own_terms, let(total[0])])
                    total[0] = after if live is True else select(live, after, total[0])

        if isinstance(terms, int) and terms <= self.along * unroll:  # later passes find what this one has computed
            key = (*counts.items(), *widths.items())
            if key not in self._held:
                self._held[key] = visits(0, ceil_div(terms, self.along)) if terms else []
            visit(self._held[key])
        else:
            with loop(ceil_div(terms, self.along * unroll)) as turn:
                visit(visits(turn, unroll))
        item.known.update({key: self._folded(let(total[0]), folds[key]) for key, total in totals.items()})

    def _folded(self, value: TirExpr, fold: Expr) -> TirExpr:
        """Reduce a value over the threads that share a point. Each of them gets the same bits."""
        thread, combine, dtype = self.thread, _combiner(fold), register_dtype(fold.dtype)
        lanes = min(self.along, WARP) if self.inner else 1
        for bit in range(lanes.bit_length() - 1):
            value = combine(value, exchanged(value, dtype, 1 << bit))
        if self.along > lanes:
            thread.shared.write(thread.number, dtype, [value])
            barrier()
            step = 1 if self.inner else self.side_by_side
            first = let(thread.number - self.part * step)
            parts = (thread.shared.read(first + part * step, dtype)[0] for part in range(0, self.along, lanes))
            value = functools.reduce(combine, parts)
            barrier()
        return value


def _slot(fold: Expr, point: int) -> Expr:
    return substitute(slot(fold.slot, fold.dtype), {EVERY_POINT: point})


def _combiner(fold: Expr) -> Callable[[TirExpr, TirExpr], TirExpr]:
    return lambda a, b: let(computed(REDUCTIONS[fold.kind], fold.dtype, a, b))
