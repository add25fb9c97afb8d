"""Rules for products with a sparse operand."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from tilewright import ops
from tilewright.dynamo.sparse.steps import SparseStep
from tilewright.graph import sparse_product
from tilewright.ops.reference import epilogues
from tilewright.ops.sparse import baselines
from tilewright.ops.sparse.matrix import Matrix
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.sparse import DTYPES, Spmm
from tilewright.search_space.specs import FLOATS, Dynamic


def alike(*operands: Any) -> bool:
    """Whether they are tensors of one dtype that kernels take."""
    dtypes = {x.dtype if isinstance(x, Matrix | torch.Tensor) else None for x in operands}
    return len(dtypes) == 1 and dtype_of(dtypes.pop()) in DTYPES


def product(
    step: SparseStep, a: Any, b: Any, bias: Any = None, *, transpose: bool = False, epilogue: str | None = None
) -> Any:
    """epilogue(a @ b + bias), with b transposed if `transpose` is set. It never declines."""
    if transpose and isinstance(b, torch.Tensor) and b.ndim == 2:
        b, transpose = b.T, False
    matrix = a if isinstance(a, Matrix) else b
    x = b if matrix is a else a
    value: Any = NotImplemented
    if alike(a, b) and isinstance(matrix, Matrix) and matrix.ndim > 1 and x.ndim:
        if isinstance(x, Matrix):
            b = b.transposed() if transpose and b.ndim > 1 else b
            if b.shape[:-1] == (*a.shape[:-2], a.shape[-1]):
                value = step.run(lambda: ops.spgemm(a, b), {"a": a, "b": b})
            transpose = False
        elif matrix.ndim == 2 and (matrix is b or x.ndim == 2):
            fused = dtype_of(x.dtype) in FLOATS and (bias is None or (alike(x, bias) and type(bias) is not Matrix))
            width = matrix.shape[not transpose] if matrix is b else x.shape[1]
            if fused and (bias is None or bias.shape == (width,)):
                return _spmm(step, matrix, x, matrix is b, transpose, bias, epilogue)
            value = _spmm(step, matrix, x, matrix is b, transpose, None, None)
        elif not transpose:
            value = _batched(step, matrix, x, matrix is b)
    if value is NotImplemented:
        value = step.in_torch(torch.nn.functional.linear if transpose else torch.matmul, a, b)
    if bias is not None:
        value = step.in_torch(torch.add, bias, value)
    return step.in_torch(epilogues.finish, [epilogue], value, None) if epilogue else value


def scaled_product(step: SparseStep, c: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if isinstance(c, Matrix) or isinstance(a, Matrix) == isinstance(b, Matrix):
        return NotImplemented
    if alpha == beta == 1:
        return product(step, a, b, c)
    value = product(step, a, b) * alpha
    return value + beta * c if beta else value


def sampled(step: SparseStep, s: Any, a: Any, b: Any) -> Any:
    """s * (a @ b). It never declines."""
    value = _sddmm(step, s, a, b)
    return step.in_torch(torch.mul, s, step.in_torch(torch.matmul, a, b)) if value is NotImplemented else value


def sampled_addmm(step: SparseStep, s: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    ones = s.derived(torch.ones_like, lambda: s.with_values(torch.ones_like(s.values))) if type(s) is Matrix else s
    if (dots := _sddmm(step, ones, a, b)) is NotImplemented:
        return NotImplemented
    return s.with_values(dots.values * alpha + beta * s.values if beta else dots.values * alpha)


def _sddmm(step: SparseStep, s: Any, a: Any, b: Any) -> Any:
    dense = not (isinstance(a, Matrix) or isinstance(b, Matrix))
    if not (isinstance(s, Matrix) and dense and alike(s, a, b) and min(s.ndim, a.ndim, b.ndim) > 1):
        return NotImplemented
    batch = s.shape[:-2]
    if (a.shape[-2], b.shape[-1]) != s.shape[-2:] or torch.broadcast_shapes(batch, a.shape[:-2], b.shape[:-2]) != batch:
        return NotImplemented
    a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)

    def instead(op: Any) -> Matrix:
        result = baselines.sddmm(op)(s.derived(baselines.operand, lambda: baselines.operand(op, s)), a, b)
        return s.with_values((result if result.layout == torch.strided else result.values()).to(s.dtype))

    return step.run(lambda: ops.sddmm(s, a.shape[-1]), {"s": s, "a": a, "b": b}, instead)


def _batched(step: SparseStep, matrix: Matrix, x: torch.Tensor, right: bool) -> torch.Tensor:
    """Either operand has a batch, or x is a vector."""
    if x.ndim == 1:
        return _spmm(step, matrix, x.expand(*matrix.shape[:-2], -1).unsqueeze(-1), False, right).squeeze(-1)
    x, batch = x.mT if right else x, matrix.shape[:-2]
    if torch.broadcast_shapes(batch, x.shape[:-2]) == batch:
        value = _spmm(step, matrix, x.expand(*batch, -1, -1), False, right)
    elif not batch:  # the batch of x joins its columns
        wide = x.movedim(-2, 0)
        value = _spmm(step, matrix, wide.flatten(1), False, right).unflatten(1, wide.shape[1:]).movedim(0, -2)
    else:
        return NotImplemented  # type: ignore[no-any-return]
    return (value.mT if right else value).contiguous()


def _spmm(
    step: SparseStep,
    matrix: Matrix,
    x: torch.Tensor,
    right: bool,
    transpose: bool,
    bias: torch.Tensor | None = None,
    epilogue: str | None = None,
) -> torch.Tensor:
    def make() -> Spmm:
        n = Dynamic(max(math.prod(x.shape[:-1]), 1)) if right else x.shape[-1]
        side = "right" if right else "left"
        return ops.spmm(matrix, n, side=side, transpose=transpose, bias=bias is not None, epilogue=epilogue)

    instead = functools.partial(sparse_product.in_torch, matrix=matrix, x=x, bias=bias)
    result: torch.Tensor = step.run(make, {"a": matrix, "x": x, **({} if bias is None else {"bias": bias})}, instead)
    return result
