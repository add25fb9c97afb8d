"""Range analysis finds the whole numbers that a value can be, and the narrowest dtype that holds it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping

from tilewright.search_space.ir.expressions import CODES, HALVES, REALS, Expr, cast, integer_range, select

Interval = tuple[int, int]  # the least and the greatest value
# Up to these sizes, a float holds every whole number.
_WHOLE = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}


def narrowed(value: Expr) -> Expr:
    """Return the same number without the conversions that only widen it, or as a byte if it always fits one."""
    if value.op == "cast" and _holds(value.dtype, value.value.dtype):
        return narrowed(value.value)
    if value.op == "select":
        sides = [None if interval(side) == (0, 0) else narrowed(side) for side in (value.if_true, value.if_false)]
        if len(dtypes := {side.dtype for side in sides if side is not None}) == 1:
            return select(value.condition, *(cast(0, *dtypes) if side is None else side for side in sides))
    if value.dtype in ("int16", "int32", "int64") and (ends := interval(value)):
        return next((cast(value, byte) for byte in ("int8", "uint8") if within(ends, integer_range(byte))), value)
    return value


def within(inner: Interval, outer: tuple[float, float]) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def interval(value: Expr) -> Interval | None:
    """Return the bounds of a value, or None unless it is surely a whole number."""
    return _Intervals({})(value)


def wraps(value: Expr) -> bool:
    """Return whether an integer operation or conversion may leave its dtype's range."""
    exact = _Intervals({}).exact(value)
    return exact is None or not within(exact, integer_range(value.dtype))


def _holds(dtype: str, other: str) -> bool:
    """Return whether `dtype` is a plain widening of `other`, which is a half, codes or a byte."""
    if other in (*HALVES, CODES):
        return dtype == "float32"
    return dtype != CODES and other in ("int8", "uint8") and within(integer_range(other), _range(dtype))


def _range(dtype: str) -> Interval:
    return (-_WHOLE[dtype], _WHOLE[dtype]) if dtype in REALS else integer_range(dtype)


class _Intervals:
    """A memoised interval analysis. `known` has the bounds that the conditions around a value put on other values."""

    def __init__(self, known: Mapping[Expr, Interval | None]) -> None:
        self._known, self._cache = known, dict(known)

    def __call__(self, node: Expr) -> Interval | None:
        if node.dtype == CODES:  # a code may be a NaN
            return None
        if node not in self._cache:
            ends, whole = self.exact(node), _range(node.dtype)
            if ends and within(ends, whole):
                self._cache[node] = ends
            else:  # a float may have been rounded, and an integer may have wrapped
                self._cache[node] = None if node.dtype in REALS else whole
        return self._cache[node]

    def exact(self, node: Expr) -> Interval | None:
        """Return the bounds that a node would have if its dtype had no limits."""
        if node.op == "const":
            return (int(float(node.number)),) * 2 if float(node.number).is_integer() else None
        if node.op == "select":
            sides = [self._assuming(node.condition, truth)(side) for truth, side in self._taken(node)]
            return _hull(*sides)
        if node.op == "cast":
            return None if node.dtype == "bool" else self(node.value)
        if node.op not in ("add", "sub", "mul", "floordiv", "truncdiv", "fmod", "and", "or", "xor", "lt", "le"):
            return None
        if not (a := self(node.left)) or not (b := self(node.right)):
            return None
        if node.op == "sub" and (divisor := _remainder_of(node)):
            return 0, divisor - 1
        if node.op in ("add", "sub", "mul", "lt", "le") or (node.op == "floordiv" and b[0] > 0):
            corners = [int(getattr(operator, node.op)(x, y)) for x, y in itertools.product(a, b)]
            return min(corners), max(corners)
        if node.op == "and" and (highest := [high for low, high in (a, b) if low >= 0]):
            return 0, min(highest)
        if node.op in ("truncdiv", "fmod") and a[0] >= 0 and b[0] > 0:
            return 0, a[1] // b[0] if node.op == "truncdiv" else b[1] - 1
        return (0, (1 << max(a[1], b[1]).bit_length()) - 1) if node.op in ("or", "xor") and min(*a, *b) >= 0 else None

    def _taken(self, choice: Expr) -> list[tuple[bool, Expr]]:
        """Return the sides of a select that can be taken, each with the truth of the condition there."""
        low, high = self(choice.condition) or (0, 1)
        return [(bool(truth), choice.if_true if truth else choice.if_false) for truth in range(low, high + 1)]

    def _assuming(self, condition: Expr, truth: bool) -> _Intervals:
        """Return the analysis for where `condition` has this truth."""
        if condition.op not in ("lt", "le") or condition.left.dtype in REALS:
            return self
        less, more = (condition.left, condition.right) if truth else (condition.right, condition.left)
        a, b, gap = self(less), self(more), int((condition.op == "lt") == truth)
        assert a and b
        return _Intervals({**self._known, less: (a[0], min(a[1], b[1] - gap)), more: (max(b[0], a[0] + gap), b[1])})


def _hull(*parts: Interval | None) -> Interval | None:
    return functools.reduce(lambda a, b: a and b and (min(a[0], b[0]), max(a[1], b[1])), parts)


def _remainder_of(difference: Expr) -> int | None:
    """Return d if the difference is a − (a // d) · d for a positive constant d, and else None."""
    product = difference.right
    if product.op != "mul" or product.left.op != "floordiv" or product.right.op != "const":
        return None
    return (
        product.right.number
        if product.left.args == (difference.left, product.right) and product.right.number > 0
        else None
    )
