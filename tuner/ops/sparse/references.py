"""This module computes the sparse operators' exact results from coordinates. It shares no code with the packing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.ops.reference import epilogues
from tilewright.ops.sparse.matrix import Matrix
from tilewright.search_space.operators.epilogue import WithEpilogue
from tilewright.search_space.operators.sparse import (
    INTEGERS,
    Pointwise,
    Sddmm,
    SparseOperator,
    SparseSpec,
    SparseSum,
    Spgemm,
    Spmm,
)
from tilewright.search_space.specs import FLOATS

Entries = tuple[torch.Tensor, torch.Tensor | None]  # values, and their keys if the result is sparse

_CHUNK = 1 << 22  # numbers that are gathered at a time


@dataclass(frozen=True)
class Expected:
    """The expected result of a sparse operator.

    Attributes:
        values: The result's elements, or its stored ones if it is sparse. Complex numbers come as pairs.
        tolerance: The largest error allowed in each value.
        keys: The keys of a sparse result, or None for a dense one.
    """

    values: torch.Tensor
    tolerance: torch.Tensor
    keys: torch.Tensor | None


def expected(op: SparseOperator, formula: Callable[..., Entries], inputs: Mapping[str, Any]) -> Expected:
    """Evaluate an operator's formula in the widest dtype, and work out the tolerance.

    The tolerance comes from the same formula on the inputs' absolute values, which gives the size of what is summed.
    """
    dtype = getattr(torch, op.output.dtype)
    if op.dtype in INTEGERS:
        exact_dtype = torch.int64
    elif dtype.is_complex:
        exact_dtype = torch.complex128
    else:
        exact_dtype = torch.float64

    def evaluate(convert: Callable[[torch.Tensor], torch.Tensor]) -> Entries:
        operands = {
            name: x.with_values(convert(x.values)) if isinstance(x, Matrix) else convert(x)
            for name, x in inputs.items()
        }
        return formula(op, **operands)

    value, keys = evaluate(lambda tensor: tensor.to(exact_dtype))
    keys = keys if isinstance(op.output, SparseSpec) else None
    if exact_dtype == torch.int64:
        return Expected(value.to(dtype), torch.zeros(()).expand(value.shape), keys)
    magnitude = evaluate(lambda tensor: tensor.to(exact_dtype).abs())[0]
    if isinstance(op, WithEpilogue) and op.steps:
        residual = inputs.get("residual")
        value, magnitude = (
            epilogues.finish(op.steps, value, residual),
            magnitude if residual is None else magnitude + residual.abs(),
        )
    if dtype.is_complex:
        value, magnitude = torch.view_as_real(value), torch.stack([magnitude, magnitude], -1)
    if op.dtype in FLOATS:
        return Expected(value, epilogues.tolerance(magnitude, value, op.dtype), keys)
    return Expected(value, magnitude.mul_(12 * torch.finfo(dtype).eps), keys)


def add(op: Pointwise, a: Matrix, b: Matrix | torch.Tensor) -> Entries:
    if isinstance(b, Matrix):
        return _merged(torch.cat([a.pattern.keys, b.pattern.keys]), torch.cat([a.values, b.values]))
    return b.expand(op.shape).flatten().index_add(0, a.pattern.keys, a.values).view(op.shape), None


def multiply(op: Pointwise, a: Matrix, b: Matrix | torch.Tensor) -> Entries:
    """Return the entries of a pointwise product: at the keys that both have if b is sparse, and else at a's."""
    keys = a.pattern.keys
    if isinstance(b, Matrix):
        shared_in_a, shared_in_b = torch.isin(keys, b.pattern.keys), torch.isin(b.pattern.keys, keys)
        return a.values[shared_in_a] * b.values[shared_in_b], keys[shared_in_a]
    return a.values * b.expand(op.shape)[_coordinates(a)], keys


def summed(op: SparseSum, a: Matrix) -> Entries:
    """Return the entries of a sparse tensor's sum over `op.axes`."""
    keys = torch.zeros_like(a.pattern.keys)
    for axis, coordinate in enumerate(_coordinates(a)):
        if axis not in op.axes:
            keys = keys * op.shape[axis] + coordinate
    return _merged(keys, a.values) if isinstance(op.output, SparseSpec) else (a.values.sum(), None)


def _coordinates(matrix: Matrix, shape: tuple[int, ...] | None = None) -> tuple[torch.Tensor, ...]:
    return torch.unravel_index(matrix.pattern.keys, [max(extent, 1) for extent in shape or matrix.shape])


def _triples(matrix: Matrix) -> tuple[torch.Tensor, ...]:
    """Return each stored element's matrix within the batch, its row and its column."""
    return _coordinates(matrix, (math.prod(matrix.shape[:-2]), *matrix.shape[-2:]))


def _merged(keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Add up the values that have equal keys, and return the sums with their keys."""
    distinct, positions = keys.unique(return_inverse=True)
    return values.new_zeros(len(distinct)).index_add_(0, positions, values), distinct


def spmm(op: Spmm, a: Matrix, x: torch.Tensor, bias: torch.Tensor | None = None, **_: object) -> Entries:
    """Return the dense result of spmm, from a COO matrix that has the batch along its diagonal."""
    batch, *sides = _triples(a)
    row, column = sides[::-1] if op.flipped else sides
    x = x.T.contiguous() if op.right else x.flatten(0, -2)
    indices = torch.stack([batch * op.sides[0] + row, batch * op.sides[1] + column])
    value = torch.sparse_coo_tensor(indices, a.values, (op.rows, op.columns), check_invariants=True) @ x
    value = value.T if op.right else value.view(op.output.shape_at(x.shape[1]))
    return value if bias is None else value + bias, None


def sddmm(op: Sddmm, s: Matrix, a: torch.Tensor, b: torch.Tensor) -> Entries:
    """Return the values and keys of sddmm, from dot products of rows that are gathered a chunk at a time."""
    batch, row, column = _triples(s)
    a, b = a.reshape(op.rows, op.k), b.mT.reshape(op.columns, op.k).contiguous()
    pairs = torch.stack([batch * op.sides[0] + row, batch * op.sides[1] + column])
    dots = [(a[i] * b[j]).sum(1) for i, j in pairs.split(max(_CHUNK // max(op.k, 1), 1), 1)]
    return torch.cat(dots) * s.values, s.pattern.keys


def spgemm(op: Spgemm, a: Matrix, b: Matrix) -> Entries:
    """Multiply each element of `a` by the row of `b` that its column names, a chunk at a time, and merge the terms."""
    (batch, row, inner), (other_batch, other_inner, column) = _triples(a), _triples(b)
    b_rows, a_columns = other_batch * op.sides[1] + other_inner, batch * op.sides[1] + inner
    first, stop = (torch.searchsorted(b_rows, a_columns, right=side) for side in (False, True))
    results = []
    for chunk in torch.arange(len(a_columns)).split(
        max(_CHUNK * len(a_columns) // max(int((stop - first).sum()), 1), 1)
    ):
        counts = (stop - first)[chunk]
        i = chunk.repeat_interleave(counts)
        j = first[i] + torch.arange(len(i)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
        keys = (batch[i] * op.sides[0] + row[i]) * op.other[-1] + column[j]
        results.append(_merged(keys, a.values[i] * b.values[j]))
    values, keys = map(torch.cat, zip(*results, strict=True))
    return _merged(keys, values)
