"""The other ways to multiply by a sparse matrix: torch's blocks, SciPy, and dense torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from tilewright.benchmark.passes import Pass, over
from tilewright.ops.sparse import baselines
from tilewright.ops.tensors.base import Constants, Tensors
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.sparse import Sddmm, Spmm

_MOST_DENSE_ELEMENTS = 1 << 27


def blocks(op: Operator, copies: Sequence[Constants], variables: Tensors) -> Pass | None:
    """Multiply in torch's BSR layout, if the matrix consists of square blocks."""
    if not _usable(op) or not isinstance(op, Spmm):
        return None
    if (side := op.structure.block) == 1 or op.rows % side or op.columns % side:
        return None

    def multiply(a: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return torch.mv(a, x[:, 0]).unsqueeze(1) if x.shape[1] == 1 else a @ x

    return _spmm(op, copies, variables, lambda a: a.to_sparse_bsr((side, side)), multiply)


def scipy(op: Operator, copies: Sequence[Constants], variables: Tensors) -> Pass | None:
    if not _usable(op) or not isinstance(op, Spmm):
        return None
    from scipy import sparse

    def convert(a: torch.Tensor) -> sparse.csr_array:
        return sparse.csr_array((a.values().numpy(), a.col_indices().numpy(), a.crow_indices().numpy()), a.shape)

    return _spmm(op, copies, variables, convert, lambda a, x: torch.from_numpy(a @ x.numpy()))


def dense(op: Operator, copies: Sequence[Constants], variables: Tensors) -> Pass | None:
    """Return torch's dense product as a peer of spmm or sddmm, or None if the operator is another or too large."""
    if not _usable(op) or not isinstance(op, Spmm | Sddmm) or op.rows * op.columns > _MOST_DENSE_ELEMENTS:
        return None
    if isinstance(op, Spmm):
        multiply = (lambda a, x: torch.nn.functional.linear(x.T, a).T) if op.right else torch.matmul
        return _spmm(op, copies, variables, torch.Tensor.to_dense, multiply)
    a, b, keys = variables["a"], variables["b"], copies[0]["s"].pattern.keys
    return over([lambda s=copy["s"]: (a @ b).view(-1).index_select(0, keys).mul_(s.values) for copy in copies])


def _usable(op: Operator) -> bool:
    return isinstance(op, Spmm | Sddmm) and op.dtype in ("float32", "float64") and op.structure.nnz > 0


def _spmm(
    op: Spmm,
    copies: Sequence[Constants],
    variables: Tensors,
    convert: Callable[[torch.Tensor], object],
    multiply: Callable[..., torch.Tensor],
) -> Pass:
    """Return a pass of torch's baseline with another product. `convert` brings each CSR matrix into that one's form."""
    run, converted = baselines.spmm(op, multiply), [{**c, "a": convert(baselines.operand(op, c["a"]))} for c in copies]
    return over([lambda copy=copy: run(**copy, **variables) for copy in converted])
