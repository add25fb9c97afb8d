"""Inlining writes pointwise tensors into their readers, until an expression reads only buffers and reductions."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tilewright.search_space.ir.expressions import (
    Expr,
    Size,
    SizeEstimate,
    Tree,
    cast,
    const,
    nodes,
    rewrite,
    substitute,
)
from tilewright.search_space.ir.nests import Axes, read
from tilewright.search_space.ir.program import cost
from tilewright.search_space.ir.ranges import narrowed
from tilewright.search_space.ir.simplify import clamped, dense_strides, ranges_of, simplify
from tilewright.search_space.ir.tensors import axes

# A tensor is stored if an element takes at least _COSTLY instructions, and would be computed _REPEATS times.
_COSTLY, _REPEATS = 8, 4
# Padding is stored under a window of more than 3 × 3.
_PADDING_REPEATS = 10


@dataclass(frozen=True)
class Placement:
    """The buffer that holds a tensor. Its `dtype` may be narrower than the tensor's, if it holds every element."""

    buffer: str
    strides: tuple[Size, ...]
    dtype: str

    @classmethod
    def dense(cls, buffer: str, tensor: Expr, *innermost: int, dtype: str | None = None) -> Placement:
        """Return a placement with no gaps. The `innermost` axes come last in memory, in that order."""
        order = [*(axis for axis in range(len(tensor.shape)) if axis not in innermost), *innermost]
        steps = dense_strides([tensor.shape[axis] for axis in order])
        return cls(buffer, tuple(steps[order.index(axis)] for axis in range(len(order))), dtype or tensor.dtype)

    def stored(self, element: Expr) -> Expr:
        return element if element.dtype == self.dtype else cast(narrowed(element), self.dtype)

    def offset(self, indices: Sequence[Size]) -> Size:
        return sum(index * stride for index, stride in zip(indices, self.strides, strict=True))


class MustStore(Exception):
    """A signal to the planner that a tensor needs a buffer: it cannot or should not be computed where it is read."""

    def __init__(self, tensor: Expr) -> None:
        self.tensor = tensor


class Inliner:
    """An inliner expands tensors' elements into expressions over buffers and reductions.

    Args:
        placements: The buffers of the tensors that are stored.
        estimate: A function that gives a typical value for a size.
        free: The tensors that `bind` computes, which are never worth storing.
        opaque: The reductions that have steps of their own, which no nest computes.
    """

    def __init__(
        self,
        placements: Mapping[Expr, Placement],
        estimate: SizeEstimate,
        free: Collection[Expr] = (),
        opaque: Collection[Expr] = (),
    ) -> None:
        self.placements, self._estimate, self.free, self.opaque = placements, estimate, free, opaque
        self._bodies: dict[Expr, Expr] = {}

    def element(self, tensor: Expr, indices: Sequence[Size], computed: bool = False) -> Expr:
        """Return a tensor's element at indices within it.

        `computed` ignores its placement, as the nest that fills it must.
        """
        if math.prod(tensor.shape) == 0:
            return const(0, tensor.dtype)
        if tensor.op == "input" or (tensor in self.placements and not computed):
            placement = (
                Placement(tensor.name, tensor.strides, tensor.dtype)
                if tensor.op == "input"
                else self.placements[tensor]
            )
            return cast(read(placement.buffer, placement.offset(indices), placement.dtype), tensor.dtype)
        if tensor.op == "compute":
            return substitute(self.body(tensor), dict(zip(axes("i", tensor.shape), indices, strict=True)))
        return tensor[indices]

    def body(self, tensor: Expr) -> Expr:
        """Return a tensor's inlined element, or a reduction's inlined term, over the tensor's own axes."""
        if tensor not in self._bodies:
            all_axes = axes("i", tensor.shape) | axes("r", tensor.over if tensor.op == "reduce" else ())
            self._bodies[tensor] = self.inlined(tensor.body, all_axes)
        return self._bodies[tensor]

    def inlined(self, item: Tree, over: Axes) -> Tree:
        """Inline every load in `item`, whose variables range `over` these axes.

        An index that may leave its tensor is clamped.
        """
        ranges, visits = ranges_of(over), self._estimate(math.prod(over.values()))

        def rule(node: Expr) -> Expr:
            if node.op != "load":
                return node
            tensor, indices = node.tensor, node.indices
            if tensor.op == "compute" and tensor not in self.placements and self._is_costly(tensor, visits):
                raise MustStore(tensor)
            return self.element(tensor, [clamped(i, n, ranges) for i, n in zip(indices, tensor.shape, strict=True)])

        return simplify(rewrite(simplify(item, ranges), rule), ranges)

    def _is_costly(self, tensor: Expr, visits: int) -> bool:
        """Return whether a tensor whose readers take `visits` elements in all is better stored than inlined."""
        if tensor in self.free or not 1 < self._estimate(math.prod(tensor.shape)) <= visits / _REPEATS:
            return False
        # What follows from a reduction is computed once for each of its results anyway.
        body = self.body(tensor)
        kinds = {node.op for node in nodes(body)}
        padding = "negative" in kinds and self._estimate(math.prod(tensor.shape)) <= visits / _PADDING_REPEATS
        return (cost(body) >= _COSTLY or padding) and "load" not in kinds
