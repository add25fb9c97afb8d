"""This module lowers running sums and products, as reductions over blocks."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.errors import InputError
from tilewright.ops.aten.registry import Complex, OutputSpec, Value, compute, converted, each_part, lowering, replaced
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import Expr, Size, apply, below, compute_dtype, select

_BLOCK = 16
# A run-time length is cut into blocks this often. The last level takes (n / 16²)² terms, which is under 16·n up to 2²⁰.
_RUN_TIME_LEVELS = 2


def combined(kind: str, a: Expr, b: Expr) -> Expr:
    """Combine two values as one step of a reduction does. For bools, a sum is an or, and a product an and."""
    logical = {"sum": "max", "prod": "min"} if a.dtype == "bool" else {}
    return apply(logical.get(kind, tensors.REDUCTIONS[kind]), a, b)


def scanned(kind: str, x: Expr, axis: int, runs: Expr | None = None, levels: int = _RUN_TIME_LEVELS) -> Expr:
    """Reduce each element of x with those before it along `axis`.

    Each block is scanned by itself, and then the blocks' totals are scanned in the same way.

    Args:
        runs: A label for each element, which broadcasts to x and ascends along the axis. If it is given, an element is
            reduced only with those that have its label.
        levels: The number of times that a run-time length may still be cut into blocks.
    """
    length, identity = x.shape[axis], tensors.identity(kind, x.dtype)

    def term(values: Expr, i: Sequence[Size], source: Size, wanted: Expr, position: Size) -> Expr:
        """Return `values` at `source` if that is wanted and `position` is in element i's run, else the identity."""
        if runs is not None:
            run, other_run = (tensors.broadcast_at(runs, replaced(i, axis, index)) for index in (i[axis], position))
            wanted &= apply("eq", run, other_run)
        return select(wanted, values[replaced(i, axis, source)], identity)

    is_short = length <= 4 * _BLOCK if isinstance(length, int) else not levels
    if is_short:
        return tensors.reduce(kind, x.shape, [length], lambda i, r: term(x, i, r[0], ~below(i[axis], r[0]), r[0]))
    blocks = (length + (_BLOCK - 1)) // _BLOCK

    def in_block(i: Sequence[Size], r: Sequence[Size]) -> Expr:
        start, position = i[axis] * _BLOCK, i[axis + 1]
        return term(
            x, (*i[:axis], start + position, *i[axis + 2 :]), start + r[0], ~below(position, r[0]), start + r[0]
        )

    def end(i: Sequence[Size]) -> Sequence[Size]:
        return replaced(i, axis, i[axis] * _BLOCK + (_BLOCK - 1))

    def to_end(i: Sequence[Size], r: Sequence[Size]) -> Expr:
        """Return a term of a block's total. The last block may reach past the end, but nothing reads its total."""
        position = i[axis] * _BLOCK + r[0]
        return term(x, end(i), position, below(0, 1), position)

    within = tensors.reduce(kind, replaced(x.shape, axis, blocks, _BLOCK), [_BLOCK], in_block)
    totals = tensors.reduce(kind, replaced(x.shape, axis, blocks), [_BLOCK], to_end)
    last_runs = None if runs is None else compute(replaced(runs.shape, axis, blocks), lambda *i: runs[end(i)])
    carried = scanned(kind, totals, axis, last_runs, levels - 1)

    def element(*i: Size) -> Expr:
        block = i[axis] // _BLOCK
        before = term(carried, i, block - 1, below(0, block), block * _BLOCK - 1)
        return combined(kind, before, within[replaced(i, axis, block, i[axis] % _BLOCK)])

    return tensors.compute(x.shape, element)


def _cumulative(kind: str, out: OutputSpec, x: Value, dim: int, **_: object) -> Value:
    """Lower a running sum or product along `dim`. A float32 one is accumulated in float64."""
    x = converted(x, out.dtype)
    if isinstance(x, Complex) and kind == "prod":
        raise InputError("a running product must be of real numbers")

    def along(part: Expr) -> Expr:
        dtype = "float64" if part.dtype == "float32" else compute_dtype(part.dtype)  # as eager accumulates
        return scanned(kind, tensors.converted(part, dtype), dim % len(part.shape))

    return converted(each_part(along, x), out.dtype) if x.shape else x


lowering("cumsum")(functools.partial(_cumulative, "sum"))
lowering("cumprod")(functools.partial(_cumulative, "prod"))
