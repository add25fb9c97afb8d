"""The baselines are what a torch user would write for each sparse operator, in torch's fastest layout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tilewright.ops.reference import epilogues
from tilewright.ops.sparse.matrix import Matrix, Style
from tilewright.ops.sparse.results import to_torch
from tilewright.ops.sparse.storage import plain_rows, widened
from tilewright.search_space.operators.sparse import (
    Pointwise,
    Sddmm,
    SparseOperator,
    SparseProduct,
    SparseSum,
    Spgemm,
    Spmm,
)

# torch multiplies compressed matrices of these dtypes only.
_CSR_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def operand(op: SparseOperator, matrix: Matrix) -> torch.Tensor:
    """Convert a sparse operand to the layout that its baseline takes.

    A product's batch lies along the diagonal of one matrix.
    """
    if not isinstance(op, SparseProduct):
        return as_coo(matrix)
    matrix = matrix.transposed() if op.flipped else matrix
    batch = math.prod(op.batch)
    shape = batch * matrix.shape[-2], batch * matrix.shape[-1]
    parts = *plain_rows(matrix.pattern), matrix.values.clone()
    rows = torch.sparse_csr_tensor(*parts, shape, check_invariants=False)
    return rows if matrix.dtype in _CSR_DTYPES else rows.to_sparse_coo()


def as_coo(matrix: Matrix) -> torch.Tensor:
    """Return a matrix as a coalesced COO tensor."""
    return to_torch(Matrix(matrix.pattern, matrix.values, Style()))


def _product(a: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.mv(a, x[:, 0]).unsqueeze(1) if x.shape[1] == 1 and not a.is_sparse else a @ x


def spmm(op: Spmm, multiply: Callable[[Any, torch.Tensor], torch.Tensor] = _product) -> Callable[..., torch.Tensor]:
    """Return the baseline of `Spmm`. `multiply` computes a product with the sparse matrix on its left."""

    def run(
        a: object, x: torch.Tensor, bias: torch.Tensor | None = None, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        value = multiply(a, x.T if op.right else x.flatten(0, -2))
        value = value.T if op.right else value.view(op.output.shape_at(x.shape[-1]))
        return epilogues.finish(op.steps, value if bias is None else value.add_(bias), residual)

    return run


def sddmm(op: Sddmm) -> Callable[..., torch.Tensor]:
    """Return torch's sampled product: gathered dot products for a COO operand, and else `sampled_addmm`."""

    def run(s: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        a, b = a.reshape(op.rows, op.k), b.mT.reshape(op.columns, op.k)
        if s.is_sparse:
            rows, columns = s.indices()
            return (a[rows] * b[columns]).sum(1) * s.values()
        result: torch.Tensor = torch.sparse.sampled_addmm(s, a, b.T, beta=0)
        result.values().mul_(s.values())
        return result

    return run


def spgemm(_: Spgemm) -> Callable[..., torch.Tensor]:
    return lambda a, b: torch.sparse.mm(a, b) if a.dtype in _CSR_DTYPES else torch.sparse.mm(a.float(), b.float())


def add(op: Pointwise) -> Callable[..., torch.Tensor]:
    """Return the baseline of `SparseAdd`. It widens halves, since torch cannot add two sparse tensors of float16."""
    return lambda a, b: widened(b) + widened(a) if b.is_sparse else b.expand(op.shape) + a


def multiply(_: Pointwise) -> Callable[..., torch.Tensor]:
    return lambda a, b: a * b


def summed(op: SparseSum) -> Callable[..., torch.Tensor]:
    return lambda a: a.sum(op.axes, keepdim=op.keepdim) if len(op.axes) < a.ndim else a.values().sum()
