"""The sparse operators in TE. Each function gives the placeholders, and then the output.

A sparse operand is a list of keys, which are offsets in the flattened tensor, and one of values. TE cannot say which
elements a result stores, so each result is dense here. The kernels walk compressed storage, in TIR.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from tvm import te, tirx

from tilewright.errors import InputError
from tilewright.schedules.te import dense
from tilewright.schedules.te.library import TE
from tilewright.search_space.ir.expressions import compute_dtype
from tilewright.search_space.operators.sparse import Pointwise, Sddmm, SparseOperator, SparseSum, Spgemm, Spmm


class _Stored:
    """A sparse operand in TE. Each value of the reduction's `axis` picks one stored element: `value` at `indices`."""

    def __init__(self, op: SparseOperator, name: str, shape: Sequence[int]) -> None:
        """Declare the placeholders for a sparse tensor's keys and values, and unravel a key into `indices`."""
        if op.dtype.startswith("complex"):
            raise InputError(f"TE has no complex numbers, so {op} is defined by its TIR")
        count = te.var(f"{name}_count", "int64")
        keys, values = te.placeholder([count], "int64", f"{name}_keys"), te.placeholder([count], op.dtype, name)
        self.inputs, self.axis = [keys, values], te.reduce_axis((tirx.const(0, "int64"), count), "element")
        self.value = values[self.axis].astype(compute_dtype(op.output.dtype))
        self.indices = [keys[self.axis] // math.prod(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape)]

    def dense(self, shape: Sequence[int]) -> te.Tensor:
        return _scattered(shape, [self.axis], lambda *i: (zip(self.indices, i, strict=True), self.value))


def _scattered(
    shape: Sequence[tirx.Expr],
    axes: list[tirx.IterVar],
    term: Callable[..., tuple[Iterable[tuple[tirx.Expr, tirx.Expr]], tirx.Expr]],
) -> te.Tensor:
    """Return a dense tensor of sums over `axes`.

    `term(*indices)` gives pairs of indices and a value. The value is added to the element if all pairs are equal.
    """

    def element(*i: tirx.Expr) -> tirx.Expr:
        pairs, value = term(*i)
        meets = tirx.all(tirx.const(True, "bool"), *(a == b for a, b in pairs))
        return te.sum(tirx.if_then_else(meets, value, tirx.const(0, value.ty.dtype)), axes)

    return te.compute(tuple(shape), element, "sums")


def spmm(op: Spmm) -> list[te.Tensor]:
    """Define a sparse matrix times a dense one, on either side, with its bias and epilogue."""
    n: tirx.Expr = te.var("n", "int64") if op.dynamic else op.n
    a = _Stored(op, "a", op.shape)
    inputs = TE.placeholders({spec.name: (spec.shape_at(n), spec.dtype) for spec in op.inputs[1:]})
    row, column = a.indices[:-3:-1] if op.flipped else a.indices[-2:]

    def term(*i: tirx.Expr) -> tuple[Iterable[tuple[tirx.Expr, tirx.Expr]], tirx.Expr]:
        target, at = (i[1:], (i[0], column)) if op.right else (i[:-1], (*i[:-2], column, i[-1]))
        return zip((*a.indices[:-2], row), target, strict=True), a.value * inputs["x"][at].astype(
            compute_dtype(op.dtype)
        )

    sums = _scattered(op.output.shape_at(n), [a.axis], term)
    return [*a.inputs, *inputs.values(), op.finish(TE, sums, op.dtype, inputs.get("bias"), inputs.get("residual"))]


def sddmm(op: Sddmm) -> list[te.Tensor]:
    """Define a sampled product in TE: the whole dense product, scaled by the sparse operand's stored elements."""
    s, sums = _Stored(op, "s", op.shape), compute_dtype(op.dtype)
    a, b = TE.placeholders({spec.name: (spec.shape_at(), spec.dtype) for spec in op.variables}).values()
    dots = dense.matmul(TE.cast(a, sums), TE.cast(b, sums))
    result = _scattered(op.shape, [s.axis], lambda *i: (zip(s.indices, i, strict=True), s.value * dots[i]))
    return [*s.inputs, a, b, TE.cast(result, op.dtype)]


def spgemm(op: Spgemm) -> list[te.Tensor]:
    """Define a product of two sparse matrices in TE, as a sum over the pairs of elements whose indices match."""
    a, b = _Stored(op, "a", op.shape), _Stored(op, "b", op.other)

    def term(*i: tirx.Expr) -> tuple[Iterable[tuple[tirx.Expr, tirx.Expr]], tirx.Expr]:
        wanted = (*i[:-1], b.indices[-2], *i[:-2], i[-1])
        return zip((*a.indices, *b.indices[:-2], b.indices[-1]), wanted, strict=True), a.value * b.value

    return [*a.inputs, *b.inputs, TE.cast(_scattered(op.output.shape, [a.axis, b.axis], term), op.dtype)]


def add(op: Pointwise) -> list[te.Tensor]:
    a = _Stored(op, "a", op.shape)
    if op.other_structure:
        b = _Stored(op, "b", op.other)
        inputs, other = b.inputs, b.dense(op.shape)
    else:
        inputs, other = _broadcast(op)
    return [*a.inputs, *inputs, TE.cast(dense.add(a.dense(op.shape), other), op.dtype)]


def multiply(op: Pointwise) -> list[te.Tensor]:
    """Define the pointwise product of a sparse tensor with another, sparse or dense, in TE."""
    a = _Stored(op, "a", op.shape)
    if op.other_structure:
        b = _Stored(op, "b", op.other)
        inputs, indices, axes = b.inputs, a.indices + b.indices, [a.axis, b.axis]
        result = _scattered(op.shape, axes, lambda *i: (zip(indices, i + i, strict=True), a.value * b.value))
    else:
        inputs, other = _broadcast(op)
        result = _scattered(op.shape, [a.axis], lambda *i: (zip(a.indices, i, strict=True), a.value * other[i]))
    return [*a.inputs, *inputs, TE.cast(result, op.dtype)]


def summed(op: SparseSum) -> list[te.Tensor]:
    """Return the inputs and the result in TE of a sparse tensor's sum over `op.axes`."""
    a = _Stored(op, "a", op.shape)
    kept = [0 if axis in op.axes else at for axis, at in enumerate(a.indices) if op.keepdim or axis not in op.axes]
    result = _scattered(op.output.shape, [a.axis], lambda *i: (zip(kept, i, strict=True), a.value))
    return [*a.inputs, TE.cast(result, op.output.dtype)]


def _broadcast(op: Pointwise) -> tuple[list[te.Tensor], te.Tensor]:
    b, skipped = te.placeholder(op.other, op.dtype, "b"), len(op.shape) - len(op.other)

    def element(*i: tirx.Expr) -> tirx.Expr:
        return b(*(0 if n == 1 else at for at, n in zip(i[skipped:], op.other, strict=True))).astype(
            compute_dtype(op.dtype)
        )

    return [b], te.compute(op.shape, element, "broadcast")
