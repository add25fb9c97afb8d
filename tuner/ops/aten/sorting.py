"""This module lowers sort and top-k. An element's rank is the count of the elements that come before it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from tilewright.ops.aten.registry import OutputSpec, cast, compute, lowering, replaced, select
from tilewright.search_space.ir import expressions, tensors
from tilewright.search_space.ir.expressions import REALS, Expr, Size, apply, below, checked, compute_dtype, index_atom

aten = torch.ops.aten
# Top-k ranks a whole row of up to this length, or of up to this many times k. Blocks would save less than they cost.
_SHORT_ROW, _SHORT_ROW_PER_RESULT = 64, 8
_LANES = 16


def reduce_or_default(
    kind: str,
    shape: Sequence[Size],
    over: Sequence[Size],
    term: Callable[[Sequence[Size], Sequence[Size]], Expr],
    default: Expr,
) -> Expr:
    """Reduce as `tensors.reduce` does, but give `default` where a run-time extent is 0.

    A plain max or min has no value there.
    """

    def guarded(i: Sequence[Size], r: Sequence[Size]) -> Expr:
        value = term(i, r)
        for extent in over:
            value = select(below(0, extent), value, default)
        return value

    return tensors.reduce(kind, shape, [index_atom("most", extent, 1) for extent in over], guarded)


@dataclass(frozen=True)
class Order:
    """An order of the elements along one axis.

    NaNs are the largest values, and of equal values the earlier is first.
    """

    axis: int
    descending: bool = False

    def first(self, x: Expr, count: Size, positions: Expr | None = None) -> Expr:
        """Return the positions of the first `count` elements in this order, in n · (n + count) steps.

        If x is not in its original order, `positions` has the original ones, by which ties are broken.
        """
        axis, length = self.axis, x.shape[self.axis]

        def precedes(i: Sequence[Size], r: Sequence[Size]) -> Expr:
            j = replaced(i, axis, r[0])
            earlier = below(r[0], i[axis]) if positions is None else positions[j] < positions[i]
            return cast(select(earlier, self._not_after(x[j], x[i]), ~self._not_after(x[i], x[j])), "int32")

        def holder(i: Sequence[Size], r: Sequence[Size]) -> Expr:
            return select(apply("eq", ranks[replaced(i, axis, r[0])], i[axis]), cast(r[0], "int32"), 0)

        ranks = tensors.reduce("sum", x.shape, [length], precedes)
        return reduce_or_default("max", replaced(x.shape, axis, count), [length], holder, cast(0, "int32"))

    def top(self, x: Expr, count: Size, expected_length: int) -> Expr:
        """Return the same as `first`, but more cheaply when `count` is a small part of the length.

        The first k elements lie in the k blocks whose best elements come first. So only the blocks are ranked, and then
        the elements of those k.
        """
        axis, length = self.axis, x.shape[self.axis]
        if not isinstance(count, int) or not count or expected_length <= max(_SHORT_ROW, _SHORT_ROW_PER_RESULT * count):
            return self.first(x, count)
        # n / width blocks and k · width elements are both fewest at the root of n / k.
        width = min(1 << round(math.log2(expected_length / count) / 2), _LANES)
        blocks = index_atom("most", (length + (width - 1)) // width, count)
        shape = replaced(x.shape, axis, blocks * width)
        padded = tensors.padded(x, [0] * len(shape), shape, self._last_value(x.dtype))
        best = self._best(tensors.reshaped(padded, replaced(x.shape, axis, blocks, width)))
        chosen = self.top(best, count, -(-expected_length // width))
        positions = compute(
            replaced(x.shape, axis, count * width),
            lambda *i: chosen[replaced(i, axis, i[axis] // width)] * width + i[axis] % width,
        )
        return self.gathered(positions, self.first(self.gathered(padded, positions), count, positions))

    def gathered(self, x: Expr, positions: Expr) -> Expr:
        """Return the elements of x at these positions along the axis."""
        axis = self.axis
        return tensors.compute(positions.shape, lambda *i: x[replaced(i, axis, checked(positions[i], x.shape[axis]))])

    def _not_after(self, a: Expr, b: Expr) -> Expr:
        high, low = (a, b) if self.descending else (b, a)
        return (high >= low) | apply("ne", high, high) if a.dtype in REALS else high >= low

    def _last_value(self, dtype: str) -> Expr:
        if dtype in REALS and not self.descending:
            return expressions.cast(math.nan, dtype)
        return tensors.identity("max" if self.descending else "min", dtype)

    def _best(self, blocks: Expr) -> Expr:
        """Return the value that comes first in each block. A block's elements lie along the axis after `self.axis`."""
        inner = self.axis + 1

        def reduced(kind: str, term: Callable[[Expr], Expr]) -> Expr:
            shape, over = replaced(blocks.shape, inner), [blocks.shape[inner]]
            return tensors.reduce(kind, shape, over, lambda i, r: term(blocks[(*i[:inner], *r, *i[inner:])]))

        if self.descending or blocks.dtype not in REALS:
            return reduced("max" if self.descending else "min", lambda value: value)
        # min would pass a NaN on, though it comes last.
        least = reduced("min", lambda value: select(apply("eq", value, value), value, math.inf))
        has_number = reduced("max", lambda value: apply("eq", value, value))
        return tensors.compute(least.shape, lambda *i: select(has_number[i], least[i], math.nan))


def _ordered(out: OutputSpec, x: Expr, dim: int, descending: bool) -> tuple[Expr, ...]:
    """Return the first values along `dim` in sorted order, as many as the result holds, and their indices."""
    if not x.shape or math.prod(out.shape) == 0:
        return tuple(compute(out.shape, lambda *i, v=value: v) for value in (x[[0] * len(x.shape)], cast(0, "int64")))
    order = Order(dim % len(x.shape), descending)
    keys = tensors.converted(x, "uint8" if x.dtype == "bool" else compute_dtype(x.dtype))
    positions = order.top(keys, out.shape[order.axis], out.expected(x.shape[order.axis]))
    return order.gathered(x, positions), positions


@lowering(aten.sort.default, aten.sort.stable)
def _sort(
    out: OutputSpec, x: Expr, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Expr, ...]:
    return _ordered(out, x, dim, descending)


@lowering("topk")
def _topk(
    out: OutputSpec, x: Expr, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Expr, ...]:
    return _ordered(out, x, dim, largest)
