"""The rules for matrix products with a sparse operand or a sparse result."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from tilewright import ops
from tilewright.graph.sparse.steps import Declined, Operand, Runner
from tilewright.ops.sparse import baselines
from tilewright.ops.sparse.matrix import Matrix
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.sparse import DTYPES, Sddmm, Spmm


def have_kernel_dtype(*operands: object) -> bool:
    """Tell whether all operands are tensors of one dtype, and sparse kernels take that dtype."""
    dtypes = {operand.dtype if isinstance(operand, Matrix | torch.Tensor) else None for operand in operands}
    dtype = dtypes.pop()
    return not dtypes and dtype is not None and dtype_of(dtype) in DTYPES


def spmm(runner: Runner, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None = None) -> Operand:
    """Multiply a sparse matrix and a dense tensor. The step's operator says in which order, and with which epilogue."""
    op = runner.op
    assert isinstance(op, Spmm)
    operands: dict[str, Operand] = {"a": matrix, "x": x} if bias is None else {"a": matrix, "x": x, "bias": bias}
    return runner.apply(lambda: op, operands, lambda _: spmm_in_torch(op, matrix, x, bias))


def spmm_in_torch(op: Spmm, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Compute what the operator's kernel would, in the layout that torch is fastest on."""
    a = matrix.derived((baselines.operand, op.flipped), functools.partial(baselines.operand, op, matrix))
    if not op.right:
        return baselines.spmm(op)(a, x, bias).contiguous()
    batch = x.shape[:-1]
    return baselines.spmm(op)(a, x.reshape(math.prod(batch), x.shape[-1]), bias).reshape(*batch, op.rows).contiguous()


def product(runner: Runner, a: Operand, b: Operand) -> Operand:
    """Compute a @ b where `spmm` cannot: both are sparse, one has a batch, or the dense one is a vector."""
    if not have_kernel_dtype(a, b):
        raise Declined
    if isinstance(a, Matrix) and isinstance(b, Matrix):
        if a.ndim < 2 or b.shape[:-1] != (*a.shape[:-2], a.shape[-1]):
            raise Declined
        return runner.apply(lambda: ops.spgemm(a, b), {"a": a, "b": b})
    matrix, x = (a, b) if isinstance(a, Matrix) else (b, a)
    assert isinstance(matrix, Matrix) and isinstance(x, torch.Tensor)
    if matrix.ndim < 2:
        raise Declined
    return _batched_product(runner, matrix, x, is_right=matrix is b)


def _batched_product(runner: Runner, matrix: Matrix, x: torch.Tensor, is_right: bool) -> torch.Tensor:
    """Kernels take a batch only on the left side, so x @ matrix is computed as (matrixᵀ @ xᵀ)ᵀ."""

    def multiply(columns: torch.Tensor) -> torch.Tensor:
        result = runner.apply(
            lambda: ops.spmm(matrix, columns.shape[-1], transpose=is_right),
            {"a": matrix, "x": columns},
            lambda op: spmm_in_torch(op, matrix, columns),
        )
        assert isinstance(result, torch.Tensor)
        return result

    batch = matrix.shape[:-2]
    if x.ndim == 1:
        return multiply(x.expand(*batch, -1).unsqueeze(-1)).squeeze(-1)
    if is_right:
        x = x.mT
    if torch.broadcast_shapes(batch, x.shape[:-2]) == batch:
        result = multiply(x.expand(*batch, -1, -1))
    elif not batch:  # The batch of x joins its columns.
        rows_first = x.movedim(-2, 0)
        result = multiply(rows_first.flatten(1)).unflatten(1, rows_first.shape[1:]).movedim(0, -2)
    else:
        raise Declined
    return (result.mT if is_right else result).contiguous()


def sampled_product(s: torch.Tensor, a: torch.Tensor, b: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Compute s * (a @ b) in torch, with the dense product reshaped to `shape`."""
    return s * (a @ b).reshape(shape)


def sddmm(runner: Runner, s: Matrix, a: torch.Tensor, b: torch.Tensor, shape: Sequence[int]) -> Matrix:
    """Compute `sampled_product` at the elements of s alone. torch has flattened the batch axes of a and b."""
    *batch, rows, _ = shape
    a = a.reshape(*batch, rows, a.shape[-1])
    return _sampled(runner, s, a, b if b.ndim == 2 else b.reshape(*batch, *b.shape[-2:]))


def sampled_addmm(runner: Runner, s: Operand, a: Operand, b: Operand, *, beta: float = 1, alpha: float = 1) -> Matrix:
    """Compute alpha * (a @ b) + beta * s at the elements of s, as `torch.sparse.sampled_addmm` does."""
    if not isinstance(s, Matrix) or isinstance(a, Matrix) or isinstance(b, Matrix):
        raise Declined
    pattern = s.derived(torch.ones_like, lambda: s.with_values(torch.ones_like(s.values)))
    dots = _sampled(runner, pattern, a, b).values
    return s.with_values(dots * alpha + beta * s.values if beta else dots * alpha)


def _sampled(runner: Runner, s: Matrix, a: torch.Tensor, b: torch.Tensor) -> Matrix:
    """Return `s * (a @ b)` at the non-zeros of s (SDDMM), or raise `Declined` if no kernel takes these operands."""
    if not have_kernel_dtype(s, a, b) or min(s.ndim, a.ndim, b.ndim) < 2:
        raise Declined
    batch = s.shape[:-2]
    if (a.shape[-2], b.shape[-1]) != s.shape[-2:] or torch.broadcast_shapes(batch, a.shape[:-2], b.shape[:-2]) != batch:
        raise Declined
    a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)

    def in_torch(op: Sddmm) -> Matrix:
        result = baselines.sddmm(op)(s.derived(baselines.operand, lambda: baselines.operand(op, s)), a, b)
        return s.with_values((result if result.layout == torch.strided else result.values()).to(s.dtype))

    result = runner.apply(lambda: ops.sddmm(s, a.shape[-1]), {"s": s, "a": a, "b": b}, in_torch)
    assert isinstance(result, Matrix)
    return result
