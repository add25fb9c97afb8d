"""Pointwise tensors are written into their readers. What is left reads buffers and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.search_space.ir.expressions import Expr, Size, cast, const, nodes, rewrite, substitute
from tilewright.search_space.ir.nests import Axes, read
from tilewright.search_space.ir.program import cost
from tilewright.search_space.ir.ranges import narrowed
from tilewright.search_space.ir.simplify import clamped, dense_strides, ranges_of, simplify
from tilewright.search_space.ir.tensors import axes

# Work of this many instructions is stored, and not repeated, where its readers would repeat it this often.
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
        """With no gaps. The `innermost` axes come last in memory, in that order."""
        order = [*(axis for axis in range(len(tensor.shape)) if axis not in innermost), *innermost]
        steps = dense_strides([tensor.shape[axis] for axis in order])
        return cls(buffer, tuple(steps[order.index(axis)] for axis in range(len(order))), dtype or tensor.dtype)

    def stored(self, element: Expr) -> Expr:
        return element if element.dtype == self.dtype else cast(narrowed(element), self.dtype)

    def offset(self, indices: Sequence[Size]) -> Size:
        return sum(index * stride for index, stride in zip(indices, self.strides, strict=True))


class MustStore(Exception):
    """A tensor cannot be computed where it is read, or should not be."""

    def __init__(self, tensor: Expr) -> None:
        self.tensor = tensor


class Inliner:
    """`free` tensors are computed by `bind`, so they are never worth storing. `opaque` reductions have steps of their
    own, so no nest computes them."""

    def __init__(
        self,
        placements: Mapping[Expr, Placement],
        value: Callable[[Size], int],
        free: Collection[Expr] = (),
        opaque: Collection[Expr] = (),
    ) -> None:
        self.placements, self._value, self.free, self.opaque = placements, value, free, opaque
        self._bodies: dict[Expr, Any] = {}

    def element(self, tensor: Expr, indices: Sequence[Size], computed: bool = False) -> Any:
        """For indices within the tensor. `computed` ignores its placement, as the nest that fills it must."""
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

    def body(self, tensor: Expr) -> Any:
        """An element, or a reduction's term, over the tensor's own axes."""
        if tensor not in self._bodies:
            own = axes("i", tensor.shape) | axes("r", tensor.over if tensor.op == "reduce" else ())
            self._bodies[tensor] = self.inlined(tensor.body, own)
        return self._bodies[tensor]

    def inlined(self, item: Any, over: Axes) -> Any:
        """No read leaves its tensor: an index that might is clamped."""
        ranges, visits = ranges_of(over), self._value(math.prod(over.values()))

        def rule(node: Expr) -> Any:
            if node.op != "load":
                return node
            tensor, indices = node.tensor, node.indices
            if tensor.op == "compute" and tensor not in self.placements and self._is_costly(tensor, visits):
                raise MustStore(tensor)
            return self.element(tensor, [clamped(i, n, ranges) for i, n in zip(indices, tensor.shape, strict=True)])

        return simplify(rewrite(simplify(item, ranges), rule), ranges)

    def _is_costly(self, tensor: Expr, visits: int) -> bool:
        if tensor in self.free or not 1 < self._value(math.prod(tensor.shape)) <= visits / _REPEATS:
            return False
        # What follows from a reduction is computed once for each of its results anyway.
        body = self.body(tensor)
        kinds = {node.op for node in nodes(body)}
        padding = "negative" in kinds and self._value(math.prod(tensor.shape)) <= visits / _PADDING_REPEATS
        return (cost(body) >= _COSTLY or padding) and "load" not in kinds
