"""The arithmetic of Winograd's F(t × t, 3 × 3): evaluating a tile's pixels at t + 2 points, and interpolating."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction

from tilewright.search_space.ir.expressions import Expr

# By t: the points are 0, these with both signs, and infinity. Points near 1 and reciprocal to each other keep the
# error small, and these are exact in float32.
POINTS = {4: (Fraction(5, 8), Fraction(3, 2)), 2: (Fraction(1),)}


def along_both_axes(transform: Callable[[Sequence[Expr]], list[Expr]], square: Sequence[Expr]) -> list[Expr]:
    """Transform the columns of a square, which is given row by row, and then its rows."""
    side = math.isqrt(len(square))
    columns = [transform(square[column::side]) for column in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]


def signed(points: Sequence[Fraction]) -> list[Fraction]:
    """Return all finite points, given the positive ones."""
    return [Fraction(0), *(sign * point for point in points for sign in (1, -1))]


def evaluated(positive: Sequence[Fraction], pixels: Sequence[Expr]) -> list[Expr]:
    """Transform the pixels along one axis of a tile.

    For each point, the pixels are weighted by the coefficients of the polynomial that vanishes at all other points.
    Opposite points share the even and the odd part.
    """
    points, results = signed(positive), []
    for point in (*points, None):
        coefficients = [Fraction(1)]
        for root in (other for other in points if other != point):
            coefficients = [
                a - root * b for a, b in zip([Fraction(), *coefficients], [*coefficients, Fraction()], strict=True)
            ]
        parts = []
        for parity in (0, 1):
            terms = [(c, x) for c, x in list(zip(coefficients, pixels, strict=False))[parity::2] if c]
            if terms:
                leading = terms[-1][0]
                parts.append((leading, _sum([(c / leading, x) for c, x in terms])))
        results.append(_sum(parts))
    return results


def interpolated(positive: Sequence[Fraction], products: Sequence[Expr]) -> list[Expr]:
    """Return the outputs along one axis of a tile, given the products at each point."""
    first, *pairs, last = products
    count = len(products) - 2
    parts = [
        [join(a, b) for a, b in zip(pairs[::2], pairs[1::2], strict=True)] for join in (operator.add, operator.sub)
    ]
    outputs = []
    for power in range(count):
        terms = [(point**power, part) for point, part in zip(positive, parts[power % 2], strict=True)]
        if power == 0:
            terms.append((Fraction(1), first))
        if power == count - 1:
            terms.append((Fraction(1), last))
        outputs.append(_sum(terms))
    return outputs


def _sum(terms: Sequence[tuple[Fraction, Expr]]) -> Expr:
    """Add up multiples. Those with a factor of 1 come first, so that each of the others takes one multiply-add."""
    multiples = [x if c == 1 else x * float(c) for c, x in sorted(terms, key=lambda term: term[0] != 1)]
    return functools.reduce(operator.add, multiples)
