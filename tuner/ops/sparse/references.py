"""Exact results of the sparse operators, from lists of coordinates. They share no code with the packing."""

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
    """Complex numbers come as pairs. A sparse result has its `keys`, and then only the values there."""

    values: torch.Tensor
    tolerance: torch.Tensor
    keys: torch.Tensor | None


def expected(op: SparseOperator, formula: Callable[..., Entries], inputs: Mapping[str, Any]) -> Expected:
    """The same formula on the inputs' magnitudes gives the size of what is summed."""
    dtype = getattr(torch, op.output.dtype)
    wide = torch.int64 if op.dtype in INTEGERS else torch.complex128 if dtype.is_complex else torch.float64

    def computed(convert: Any) -> Entries:
        operands = {
            n: x.with_values(convert(x.values)) if isinstance(x, Matrix) else convert(x) for n, x in inputs.items()
        }
        return formula(op, **operands)

    value, keys = computed(lambda tensor: tensor.to(wide))
    keys = keys if isinstance(op.output, SparseSpec) else None
    if wide == torch.int64:
        return Expected(value.to(dtype), torch.zeros(()).expand(value.shape), keys)
    size = computed(lambda tensor: tensor.to(wide).abs())[0]
    if isinstance(op, WithEpilogue) and op.steps:
        residual = inputs.get("residual")
        value, size = epilogues.finish(op.steps, value, residual), size if residual is None else size + residual.abs()
    if dtype.is_complex:
        value, size = torch.view_as_real(value), torch.stack([size, size], -1)
    if op.dtype in FLOATS:
        return Expected(value, epilogues.tolerance(size, value, op.dtype), keys)
    return Expected(value, size.mul_(12 * torch.finfo(dtype).eps), keys)


def add(op: Pointwise, a: Matrix, b: Matrix | torch.Tensor) -> Entries:
    if isinstance(b, Matrix):
        return _merged(torch.cat([a.pattern.keys, b.pattern.keys]), torch.cat([a.values, b.values]))
    return b.expand(op.shape).flatten().index_add(0, a.pattern.keys, a.values).view(op.shape), None


def multiply(op: Pointwise, a: Matrix, b: Matrix | torch.Tensor) -> Entries:
    keys = a.pattern.keys
    if isinstance(b, Matrix):
        own, theirs = torch.isin(keys, b.pattern.keys), torch.isin(b.pattern.keys, keys)
        return a.values[own] * b.values[theirs], keys[own]
    return a.values * b.expand(op.shape)[_coordinates(a)], keys


def summed(op: SparseSum, a: Matrix) -> Entries:
    places = torch.zeros_like(a.pattern.keys)
    for axis, coordinate in enumerate(_coordinates(a)):
        places = places if axis in op.axes else places * op.shape[axis] + coordinate
    return _merged(places, a.values) if isinstance(op.output, SparseSpec) else (a.values.sum(), None)


def _coordinates(matrix: Matrix, shape: tuple[int, ...] | None = None) -> tuple[torch.Tensor, ...]:
    return torch.unravel_index(matrix.pattern.keys, [max(extent, 1) for extent in shape or matrix.shape])


def _triples(matrix: Matrix) -> tuple[torch.Tensor, ...]:
    return _coordinates(matrix, (math.prod(matrix.shape[:-2]), *matrix.shape[-2:]))


def _merged(keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    distinct, places = keys.unique(return_inverse=True)
    return values.new_zeros(len(distinct)).index_add_(0, places, values), distinct


def spmm(op: Spmm, a: Matrix, x: torch.Tensor, bias: torch.Tensor | None = None, **_: Any) -> Entries:
    number, *sides = _triples(a)
    row, column = sides[::-1] if op.flipped else sides
    x = x.T.contiguous() if op.right else x.flatten(0, -2)
    indices = torch.stack([number * op.sides[0] + row, number * op.sides[1] + column])
    value = torch.sparse_coo_tensor(indices, a.values, (op.rows, op.columns), check_invariants=True) @ x
    value = value.T if op.right else value.view(op.output.shape_at(x.shape[1]))
    return value if bias is None else value + bias, None


def sddmm(op: Sddmm, s: Matrix, a: torch.Tensor, b: torch.Tensor) -> Entries:
    number, row, column = _triples(s)
    a, b = a.reshape(op.rows, op.k), b.mT.reshape(op.columns, op.k).contiguous()
    pairs = torch.stack([number * op.sides[0] + row, number * op.sides[1] + column])
    dots = [(a[i] * b[j]).sum(1) for i, j in pairs.split(max(_CHUNK // max(op.k, 1), 1), 1)]
    return torch.cat(dots) * s.values, s.pattern.keys


def spgemm(op: Spgemm, a: Matrix, b: Matrix) -> Entries:
    (number, row, inner), (other_number, other_inner, column) = _triples(a), _triples(b)
    theirs, own = other_number * op.sides[1] + other_inner, number * op.sides[1] + inner
    first, stop = (torch.searchsorted(theirs, own, right=side) for side in (False, True))
    results = []
    for chunk in torch.arange(len(own)).split(max(_CHUNK * len(own) // max(int((stop - first).sum()), 1), 1)):
        counts = (stop - first)[chunk]
        i = chunk.repeat_interleave(counts)
        j = first[i] + torch.arange(len(i)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
        keys = (number[i] * op.sides[0] + row[i]) * op.other[-1] + column[j]
        results.append(_merged(keys, a.values[i] * b.values[j]))
    values, keys = map(torch.cat, zip(*results, strict=True))
    return _merged(keys, values)
