"""Tensors described element by element, as in TE. A tensor's axes are i0, i1, …, and what it reduces r0, r1, …"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence

from tilewright.errors import InputError
from tilewright.search_space.ir.expressions import (
    HALVES,
    REALS,
    Expr,
    Size,
    below,
    cast,
    const,
    integer_range,
    nodes,
    select,
    symbol,
    variable,
)
from tilewright.search_space.ir.simplify import flatten, unflatten

# Each reduction's operation. For bool, "max" is any and "min" is all.
REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def axes(prefix: str, extents: Sequence[Size]) -> dict[str, Size]:
    """Name the axes of these extents: the prefix, followed by the axis's number."""
    return {f"{prefix}{number}": extent for number, extent in enumerate(extents)}


def indices(prefix: str, extents: Sequence[Size]) -> tuple[Size, ...]:
    """Return the variables of the axes that `axes` names, with 0 for an axis of extent 1."""
    return tuple(0 if extent == 1 else variable(name) for name, extent in axes(prefix, extents).items())


def placeholder(name: str, shape: Sequence[Size], dtype: str, strides: Sequence[Size]) -> Expr:
    return Expr("input", dtype, tuple(shape), name, tuple(strides))


def flat_input(name: str, dtype: str) -> Expr:
    """Return an operand's memory as a one-axis tensor, as a constant stage reads it. It is as long as what is bound."""
    return placeholder(name, [symbol(f"{name}.length")], dtype, [1])


def compute(shape: Sequence[Size], element: Callable[..., Expr]) -> Expr:
    """Return the tensor whose element at some indices is `element(*indices)`."""
    body = _value(element(*indices("i", shape)))
    return Expr("compute", body.dtype, tuple(shape), body)


def reduce(
    kind: str, shape: Sequence[Size], over: Sequence[Size], term: Callable[[tuple[Size, ...], tuple[Size, ...]], Expr]
) -> Expr:
    """Return the tensor that holds the sum, prod, max or min of `term(indices, inner)` for all `inner` within `over`.

    Halves are reduced in float32, and the result stays float32.
    """
    if kind not in REDUCTIONS:
        raise InputError(f"a reduction is one of {', '.join(REDUCTIONS)}, not {kind!r}")
    body = _value(term(indices("i", shape), indices("r", over)))
    body = cast(body, "float32") if body.dtype in HALVES else body
    if body.dtype == "bool":
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    if math.prod(over) in (0, 1):
        return Expr("compute", body.dtype, tuple(shape), body if math.prod(over) else identity(kind, body.dtype))
    return Expr("reduce", body.dtype, tuple(shape), body, kind, tuple(over))


# A value of `causal`, beside 0 and 1: the queries are aligned with the last keys, and not with the first.
AFTER_CACHE = 2


def attention(q: Expr, k: Expr, v: Expr, bias: Expr | None, causal: int, scale: float, *, narrow: bool) -> Expr:
    """Return the node that stands for `attention` of schedules/te/dense.py, over float32 tensors.

    With `narrow`, the tensors hold values of bfloat16, and a kernel may round the softmax's weights to that.
    """
    shape = (*q.shape[:3], v.shape[3])
    marker = (1,) if narrow else ()
    return Expr("attention", "float32", shape, q, k, v, bias, int(causal), const(scale, "float32"), *marker)


def identity(kind: str, dtype: str) -> Expr:
    """Return the value with which a reduction of this kind starts."""
    low, high = (-math.inf, math.inf) if dtype in REALS else integer_range(dtype)
    return const({"sum": 0, "prod": 1, "max": low, "min": high}[kind], dtype)


def converted(tensor: Expr, dtype: str) -> Expr:
    return tensor if tensor.dtype == dtype else compute(tensor.shape, lambda *i: cast(tensor[i], dtype))


def permuted(tensor: Expr, order: Sequence[int]) -> Expr:
    return compute(
        [tensor.shape[axis] for axis in order], lambda *i: tensor[[i[order.index(a)] for a in range(len(i))]]
    )


def padded(tensor: Expr, before: Sequence[Size], shape: Sequence[Size], fill: Expr | float) -> Expr:
    """Return a tensor of `shape` that holds `tensor` at the offsets `before`, and `fill` around it."""

    def element(*indices: Size) -> Expr:
        inner = [index - shift for index, shift in zip(indices, before, strict=True)]
        inside = [~below(i, 0) for i, shift in zip(inner, before, strict=True) if shift != 0]
        inside += [
            below(i, n)
            for i, n, shift, size in zip(inner, tensor.shape, before, shape, strict=True)
            if size - shift != n
        ]
        return select(functools.reduce(operator.and_, inside), tensor[inner], fill) if inside else tensor[inner]

    return compute(shape, element)


def reshaped(tensor: Expr, shape: Sequence[Size]) -> Expr:
    """Return the elements of `tensor`, in row-major order, as a tensor of `shape`."""
    if tuple(shape) == tensor.shape:
        return tensor
    if math.prod(shape) == 0:
        return compute(shape, lambda *_: const(0, tensor.dtype))

    def element(*at: Size) -> Expr:
        """Return the element of `tensor` that has the same row-major position as these indices in `shape`."""
        # Axes that both shapes have at their ends keep their indices, which keeps the arithmetic small.
        old, new, before, after = list(tensor.shape), list(shape), list[Size](), list[Size]()
        rest = list(at)
        while old and new and old[0] == new[0]:
            del old[0], new[0]
            before.append(rest.pop(0))
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
            after.insert(0, rest.pop())
        return tensor[(*before, *unflatten(flatten(rest, new), old), *after)]

    return compute(shape, element)


def broadcast_at(tensor: Expr, at: Sequence[Size]) -> Expr:
    """Return the element that broadcasting puts at these indices."""
    trailing = at[len(at) - len(tensor.shape) :]
    return tensor[[0 if extent == 1 else index for index, extent in zip(trailing, tensor.shape, strict=True)]]


def placed(items: Sequence[Size], axes: Sequence[int], new: Sequence[Size]) -> list[Size]:
    """Return a list of indices or extents in which those at `axes` are replaced by `new`."""
    return [new[axes.index(axis)] if axis in axes else item for axis, item in enumerate(items)]


def is_computed_from(item: Expr, inputs: Collection[str]) -> bool:
    """Return whether a tensor or a value is computed from some of these inputs, and from no other."""
    read = {node.name for node in nodes(item, into_tensors=True) if node.op == "input"}
    return bool(read) and read.issubset(inputs)


def _value(body: object) -> Expr:
    if not isinstance(body, Expr):
        raise InputError(f"an element must be a value, such as cast(0, dtype), not a {type(body).__name__}")
    return body
