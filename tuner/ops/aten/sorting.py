"""Lowerings of sort and top-k. An element's rank is the count of those that come before it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.ops.aten.registry import OutputSpec, cast, compute, converted, lowering, replaced, select
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import REALS, Expr, Size, apply, below, checked, compute_dtype, index_atom

aten = torch.ops.aten
# Top-k ranks a whole row of up to this length, or of up to this many times k. Blocks would save less than they cost.
_SHORT_ROW, _SHORT_ROW_PER_RESULT = 64, 8
_LANES = 16


def over_any(
    kind: str, shape: Sequence[Size], over: Sequence[Size], term: Callable[[Any, Any], Any], none: Expr
) -> Expr:
    """A reduction that gives `none` where a run-time extent is 0. A plain max or min has no value there."""

    def guarded(i: Sequence[Size], r: Sequence[Size]) -> Any:
        value = term(i, r)
        for extent in over:
            value = select(below(0, extent), value, none)
        return value

    return tensors.reduce(kind, shape, [index_atom("most", extent, 1) for extent in over], guarded)


@dataclass(frozen=True)
class Order:
    """Along one axis. NaNs are the largest values, and of equal values the earlier comes first."""

    axis: int
    descending: bool = False

    def first(self, x: Expr, count: Size, places: Expr | None = None) -> Expr:
        """Where the first `count` elements stand, in n · (n + count) steps. `places` break ties, if x is not in its
        original order."""
        axis, length = self.axis, x.shape[self.axis]

        def precedes(i: Sequence[Size], r: Sequence[Size]) -> Any:
            j = replaced(i, axis, r[0])
            earlier = below(r[0], i[axis]) if places is None else places[j] < places[i]
            return cast(select(earlier, self._not_after(x[j], x[i]), ~self._not_after(x[i], x[j])), "int32")

        def holder(i: Sequence[Size], r: Sequence[Size]) -> Any:
            return select(apply("eq", ranks[replaced(i, axis, r[0])], i[axis]), cast(r[0], "int32"), 0)

        ranks = tensors.reduce("sum", x.shape, [length], precedes)
        return over_any("max", replaced(x.shape, axis, count), [length], holder, cast(0, "int32"))

    def top(self, x: Expr, count: Size, expected_length: int) -> Expr:
        """The same, for few of many. The first k elements lie in the k blocks whose best elements come first, so only
        the blocks are ranked, and then the elements of those k."""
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
        places = compute(
            replaced(x.shape, axis, count * width),
            lambda *i: chosen[replaced(i, axis, i[axis] // width)] * width + i[axis] % width,
        )
        return self.gathered(places, self.first(self.gathered(padded, places), count, places))

    def gathered(self, x: Expr, places: Expr) -> Expr:
        axis = self.axis
        return tensors.compute(places.shape, lambda *i: x[replaced(i, axis, checked(places[i], x.shape[axis]))])

    def _not_after(self, a: Expr, b: Expr) -> Expr:
        high, low = (a, b) if self.descending else (b, a)
        return (high >= low) | apply("ne", high, high) if a.dtype in REALS else high >= low

    def _last_value(self, dtype: str) -> Any:
        if dtype in REALS and not self.descending:
            return cast(math.nan, dtype)
        return tensors.identity("max" if self.descending else "min", dtype)

    def _best(self, blocks: Expr) -> Expr:
        """The value that comes first in each block. A block's elements lie along the axis after this one."""
        inner = self.axis + 1

        def reduced(kind: str, term: Any) -> Expr:
            shape, over = replaced(blocks.shape, inner), [blocks.shape[inner]]
            return tensors.reduce(kind, shape, over, lambda i, r: term(blocks[(*i[:inner], *r, *i[inner:])]))

        if self.descending or blocks.dtype not in REALS:
            return reduced("max" if self.descending else "min", lambda value: value)
        # min would pass a NaN on, though it comes last.
        least = reduced("min", lambda value: select(apply("eq", value, value), value, math.inf))
        has_number = reduced("max", lambda value: apply("eq", value, value))
        return tensors.compute(least.shape, lambda *i: select(has_number[i], least[i], math.nan))


def _ordered(out: OutputSpec, x: Expr, dim: int, descending: bool) -> Any:
    if not x.shape or math.prod(out.shape) == 0:
        return tuple(compute(out.shape, lambda *i, v=value: v) for value in (x[[0] * len(x.shape)], cast(0, "int64")))
    order = Order(dim % len(x.shape), descending)
    keys = converted(x, "uint8" if x.dtype == "bool" else compute_dtype(x.dtype))
    places = order.top(keys, out.shape[order.axis], out.expected(x.shape[order.axis]))
    return order.gathered(x, places), places


@lowering(aten.sort.default, aten.sort.stable)
def _sort(out: OutputSpec, x: Expr, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _ordered(out, x, dim, descending)


@lowering("topk")
def _topk(out: OutputSpec, x: Expr, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return _ordered(out, x, dim, largest)
