"""Index arithmetic that uses the ranges of the loop variables."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import overload

from tilewright.search_space.ir.expressions import (
    Expr,
    Index,
    Size,
    SizeEstimate,
    Tree,
    const,
    exact_quotient,
    index_atom,
    nodes,
    polynomial,
    rewrite,
    substitute,
    terms_of,
)

Ranges = Mapping[str, tuple[Size, Size]]  # each variable's least and greatest value


def ranges_of(axes: Mapping[str, Size]) -> dict[str, tuple[Size, Size]]:
    return {name: (0, extent - 1) for name, extent in axes.items()}


def flatten(indices: Sequence[Size], shape: Sequence[Size]) -> Size:
    """Return the offset of an element in a row-major tensor."""
    return sum(index * stride for index, stride in zip(indices, dense_strides(shape), strict=True))


def unflatten(offset: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
    """Return the indices of the element at `offset` in a row-major tensor."""
    indices = []
    for axis, (stride, extent) in enumerate(zip(dense_strides(shape), shape, strict=True)):
        quotient = index_atom("quotient", offset, stride)
        indices.append(index_atom("remainder", quotient, extent) if axis else quotient)
    return tuple(indices)


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def never_negative(size: Size) -> bool:
    """Return whether `size` is provably at least 0 for all run-time sizes of at least 1. False may mean unknown."""
    if isinstance(size, int):
        return size >= 0
    atoms = {atom for monomial in size.terms for atom in monomial}
    if size.variables or not all(atom.op == "sym" or _atom_never_negative(atom) for atom in atoms):
        return False
    for atom in (atom for atom in atoms if atom.op == "quotient" and isinstance(atom.right, int)):
        if (factor := size.terms.get((atom,), 0)) < 0:  # d · (a // d) is at most a
            rest = size - polynomial([((atom,), factor)])
            return atom not in nodes(rest) and never_negative(rest * atom.right + factor * atom.left)
    # Write each atom as its least value plus something that is never negative. Then only the factors' signs matter.
    lifted = {atom: Index({(atom,): 1}) + _least(atom) for atom in atoms}
    return all(factor > 0 for factor in terms_of(rewrite(size, lambda node: node, lifted)).values())


def _least(atom: Expr) -> int:
    """Return a lower bound, 0 or 1, of an atom that is never negative."""
    if atom.op == "quotient" and isinstance(atom.right, int):
        return int(never_negative(atom.left - atom.right))
    return int(atom.op == "sym")


def _atom_never_negative(atom: Expr) -> bool:
    if atom.op == "checked":
        return False
    if atom.op == "most":
        return any(map(never_negative, atom.args))
    return all(map(never_negative, atom.args))


def bounds(size: Size, ranges: Ranges) -> tuple[Size, Size] | None:
    """Return the least and the greatest value of a size over the variables' ranges, or None if they are unknown."""
    low: Size = 0
    high: Size = 0
    for atoms, factor in terms_of(size).items():
        least: Size = 1
        most: Size = 1
        for atom in atoms:
            ends = _atom_bounds(atom, ranges)
            if ends is None or (len(atoms) > 1 and not never_negative(ends[0])):
                return None
            least, most = least * ends[0], most * ends[1]
        if factor < 0:
            least, most = most, least
        low, high = low + factor * least, high + factor * most
    return low, high


def _atom_bounds(atom: Expr, ranges: Ranges) -> tuple[Size, Size] | None:
    """Return the least and the greatest value of one factor of an index, or None if they are not known."""
    if atom.op == "var":
        return ranges.get(atom.name)
    if atom.op == "checked" or (atom.op == "remainder" and atom.variables):
        return 0, (atom.bound if atom.op == "checked" else atom.right) - 1
    if not atom.variables:
        return (Index({(atom,): 1}),) * 2
    if atom.op == "clamp":
        return atom.low, atom.high
    a, b = (bounds(arg, ranges) for arg in atom.args)
    if a is None or b is None or (atom.op == "quotient" and (b[0] != b[1] or not never_negative(b[0] - 1))):
        return None
    if atom.op == "quotient":
        # The last value of s·d − 1 over d is s − 1, which the atom alone would not show.
        whole = exact_quotient(a[1] + 1, b[0])
        return _quotient(a[0], b[0], ranges), _quotient(a[1], b[0], ranges) if whole is None else whole - 1
    return index_atom(atom.op, a[0], b[0]), index_atom(atom.op, a[1], b[1])


def within(size: Size, low: Size, high: Size, ranges: Ranges) -> bool:
    """Return whether low ≤ size ≤ high provably holds over the variables' ranges."""
    ends = bounds(size, ranges)
    return ends is not None and never_negative(ends[0] - low) and never_negative(high - ends[1])


def clamped(index: Size, extent: Size, ranges: Ranges) -> Size:
    """Clamp an index to an axis of this extent, unless it is provably inside."""
    return simplify(index_atom("clamp", index, 0, extent - 1), ranges)


def simplify(item: Tree, ranges: Ranges) -> Tree:
    """Fold the divisions, comparisons and clamps of indices whose outcome the variables' ranges decide."""

    def rule(node: Expr) -> Expr | Size:
        """Return a simpler node if the ranges decide its value or its division, and else the node itself."""
        if node.op == "var" and (ends := ranges.get(node.name)) and ends[0] == ends[1]:
            return ends[0]
        if node.op == "quotient":
            return _quotient(node.left, node.right, ranges)
        if node.op == "remainder":
            return _remainder(node.left, node.right, ranges)
        if node.op in ("least", "most"):
            left: Size = node.left
            right: Size = node.right
            first_is_less = _negative(left - right - 1, ranges)
            if first_is_less or _negative(right - left - 1, ranges):
                return left if bool(first_is_less) == (node.op == "least") else right
        if node.op == "negative" and (negative := _negative(node.value, ranges)) is not None:
            return const(negative, "bool")
        if node.op == "clamp" and (ends := bounds(node.value, ranges)):
            operands: tuple[Size, ...] = node.args
            value, low, high = operands
            if low == high or never_negative(low - ends[1]):
                return low
            if never_negative(ends[0] - high):
                return high
            if never_negative(ends[0] - low) and never_negative(high - ends[1]):
                return value
        return node

    return rewrite(item, rule)


def _negative(size: Size, ranges: Ranges) -> bool | None:
    """Return whether a size is negative, or None if that varies or is unknown."""
    ends = bounds(size, ranges)
    if ends is None:
        return None
    if never_negative(ends[0]):
        return False
    return True if never_negative(-1 - ends[1]) else None


def without_remainders(item: Tree) -> Tree:
    """Rewrite a % d as a − d·(a // d), and a // c // d as one division.

    The digits of an offset then add up to the number that they came from.
    """

    def quotient(size: Size, divisor: Size) -> Size:
        for inner in (atom for atoms in terms_of(size) for atom in atoms if atom.op == "quotient"):
            if size == index_atom("quotient", *inner.args):
                return quotient(inner.left, inner.right * divisor)
        return index_atom("quotient", size, divisor)

    def rule(node: Expr) -> Expr | Size:
        if node.op == "remainder":
            size: Size = node.left
            divisor: Size = node.right
            return size - divisor * quotient(size, divisor)
        return quotient(*node.args) if node.op == "quotient" else node

    return rewrite(item, rule)


@overload
def evaluate(item: Size, values: Mapping[str, int]) -> int: ...


@overload
def evaluate(item: Sequence[Size], values: Mapping[str, int]) -> tuple[int, ...]: ...


def evaluate(item: Size | Sequence[Size], values: Mapping[str, int]) -> Size | tuple[int, ...]:
    """Return the value of a size, or a tuple with that of each size in a sequence. `values` has all their symbols.

    Plain polynomials take a short path, since a call with new shapes waits for this.
    """
    if not isinstance(item, Index):
        return item if isinstance(item, int) else tuple(evaluate(size, values) for size in item)
    if all(atom.op == "sym" and atom.name in values for atoms in item.terms for atom in atoms):
        return sum(math.prod((values[atom.name] for atom in atoms), start=f) for atoms, f in item.terms.items())
    return substitute(item, values)


def estimator(values: Mapping[str, int]) -> SizeEstimate:
    """Return a function that evaluates a size with these values for its symbols, and remembers its results."""
    return functools.cache(lambda size: evaluate(size, values))


def _divided(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Return (whole, rest) with size = whole · divisor + rest, where `whole` has the terms that the divisor divides."""
    whole: Size = 0
    for term in terms_of(size).items():
        part = polynomial([term])
        if (quotient := exact_quotient(part, divisor)) is not None:
            whole += quotient
        elif isinstance(part, int) and isinstance(divisor, int) and divisor:
            whole += part // divisor
    return whole, size - whole * divisor


def _coarser(size: Size, divisor: Size, ranges: Ranges) -> tuple[Size, Size, Size, Size] | None:
    """Return (g, h, upper, lower) with divisor = g·h, size = g·upper + lower and 0 ≤ lower < g, or None."""
    for atoms, factor in sorted(terms_of(size).items(), key=lambda term: -abs(term[1])):
        sizes = tuple(atom for atom in atoms if not atom.variables)
        for g in (polynomial([(sizes, abs(factor))]), math.gcd(factor, divisor) if isinstance(divisor, int) else 1):
            if atoms and g != 1 and (h := exact_quotient(divisor, g)) is not None:
                upper, lower = _divided(size, g)
                if within(lower, 0, g - 1, ranges):
                    return g, h, upper, lower
    return None


def _quotient(size: Size, divisor: Size, ranges: Ranges) -> Size:
    """Return `size // divisor`, with as much taken out of the division as the ranges allow."""
    whole, rest = _divided(size, divisor)
    if within(rest, 0, divisor - 1, ranges):
        return whole
    ends = bounds(rest, ranges)
    if (
        ends
        and all(isinstance(n, int) for n in (*ends, divisor))
        and divisor
        and ends[0] // divisor == ends[1] // divisor
    ):
        return whole + ends[0] // divisor
    if coarse := _coarser(rest, divisor, ranges):
        _, cofactor, upper, _ = coarse
        return whole + _quotient(upper, cofactor, ranges)
    return whole + index_atom("quotient", rest, divisor)


def _remainder(size: Size, divisor: Size, ranges: Ranges) -> Size:
    rest = _divided(size, divisor)[1]
    if isinstance(quotient := _quotient(rest, divisor, ranges), int):
        return rest - quotient * divisor
    if coarse := _coarser(rest, divisor, ranges):
        factor, cofactor, upper, lower = coarse
        return factor * _remainder(upper, cofactor, ranges) + lower
    return index_atom("remainder", rest, divisor)
