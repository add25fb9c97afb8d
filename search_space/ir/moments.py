"""The mean and the variance of a tensor along some axes, for the operators that normalise by them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import Expr, Size, apply, cast, select
from tilewright.search_space.ir.tensors import broadcast_at, placed

Indices = Sequence[Size]


class Moments:
    """The moments of a float32 or float64 tensor. Each method takes an element's indices, and returns its row's value.

    Sums are taken in float64, where no float32 square overflows or underflows, and over the differences from the row's
    first element, which are exact for a constant row and free of any offset. That element is at most √n deviations
    from the mean, so subtracting the squared mean cancels at most log2(n) of float64's bits: float32 needs one pass.
    """

    def __init__(self, x: Expr, axes: Sequence[int]) -> None:
        self._x, self._axes = x, axes
        self.shape = placed(x.shape, axes, [1] * len(axes))
        self._count = cast(math.prod(x.shape[axis] for axis in axes), "float64")
        self._total = self._sum(self._difference)
        self._one_pass = x.dtype != "float64"
        self._squares = self._sum(
            lambda i: _squared(self._difference(i) if self._one_pass else self._difference(i) - self._shift(i))
        )

    def mean(self, i: Indices) -> Expr:
        return self._first(i) + self._shift(i)

    def variance(self, i: Indices, correction: Size | float = 0) -> Expr:
        squares = broadcast_at(self._squares, i)
        if self._one_pass:
            squares = squares - broadcast_at(self._total, i) * self._shift(i)
            squares = select(squares < 0, 0, squares)
        return squares * (1 / (apply("max", self._count - correction, 0) if correction else self._count))

    def scale(self, i: Indices, eps: float | Expr) -> Expr:
        """Return 1 / √(variance + eps)."""
        return 1 / apply("sqrt", self.variance(i) + eps)

    def normalised(self, i: Indices, eps: float | Expr) -> Expr:
        """Return (element − mean) · scale, in the tensor's dtype.

        The mean is split into what that dtype holds and a remainder. Halving keeps the difference finite, and costs
        nothing in a fused multiply-add.
        """
        dtype, scale = self._x.dtype, self.scale(i, eps)
        high = cast(self.mean(i), dtype)
        rest = self._first(i) - cast(high, "float64") + self._shift(i)
        return (self._x[i] * 0.5 + high * -0.5) * cast(scale * 2, dtype) + cast(-rest * scale, dtype)

    def _first(self, i: Indices) -> Expr:
        return cast(self._x[placed(i, self._axes, [0] * len(self._axes))], "float64")

    def _difference(self, i: Indices) -> Expr:
        return cast(self._x[i], "float64") - self._first(i)

    def _shift(self, i: Indices) -> Expr:
        """Return the mean of the differences from the row's first element."""
        return broadcast_at(self._total, i) * (1 / self._count)

    def _sum(self, term: Callable[[Indices], Expr]) -> Expr:
        over = [self._x.shape[axis] for axis in self._axes]
        return tensors.reduce("sum", self.shape, over, lambda i, r: term(placed(i, self._axes, r)))


def _squared(x: Expr) -> Expr:
    return x * x
