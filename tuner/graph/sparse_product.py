"""A product with a sparse matrix that stays the same from call to call, as one operator of a dense graph.

Graphs cannot hold a sparse tensor, so a handle stands for it: a tensor whose one number finds the matrix.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import weakref
from typing import Any

import torch

from tilewright import ops
from tilewright.ops.sparse import baselines
from tilewright.ops.sparse.matrix import Matrix
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.sparse import Spmm
from tilewright.search_space.specs import FLOATS, Dynamic

_MATRICES: weakref.WeakValueDictionary[int, Matrix] = weakref.WeakValueDictionary()
# By their descriptions. Only the originals have the patterns that kernels are timed on.
_OPERATORS: weakref.WeakValueDictionary[str, Spmm] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def handle_of(matrix: Matrix) -> torch.Tensor:
    def make() -> torch.Tensor:
        _MATRICES[number := next(_numbers)] = matrix
        with torch.inference_mode(False):
            return torch.tensor(number)

    return matrix.derived(handle_of, make)


def matrix_of(handle: torch.Tensor) -> Matrix:
    return _MATRICES[int(handle)]


def fits(matrix: Matrix, x: Any, right: bool, transpose: bool) -> bool:
    """Whether `x @ matrix`, or else `matrix @ x`, can be this operator."""
    if not (isinstance(x, torch.Tensor) and x.dtype == matrix.dtype and dtype_of(x.dtype) in FLOATS):
        return False
    if matrix.ndim != 2 or 0 in matrix.shape or not (x.ndim > 0 if right else x.ndim == 2):
        return False
    inner = matrix.shape[right == transpose]
    return bool(x.shape[-1 if right else 0] == inner and (right or x.shape[1] > 0))


def operator_for(matrix: Matrix, x: torch.Tensor, right: bool, transpose: bool) -> tuple[Spmm, str]:
    """With its description. The caller keeps the operator and the matrix alive for as long as a graph names them."""
    op = ops.spmm(
        matrix, Dynamic(1) if right else int(x.shape[1]), side="right" if right else "left", transpose=transpose
    )
    described = json.dumps(op.to_dict())
    return _OPERATORS.setdefault(described, op), described


def described_operator(described: str) -> Spmm:
    return _OPERATORS[described]


def in_torch(op: Spmm, matrix: Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    a = matrix.derived((baselines.operand, op.flipped), functools.partial(baselines.operand, op, matrix))
    value = baselines.spmm(op)(a, x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) if op.right else x, bias)
    result: torch.Tensor = (value.reshape(*x.shape[:-1], op.rows) if op.right else value).contiguous()
    return result


@torch.library.custom_op("tilewright::sparse_product", mutates_args=())
def _product(x: torch.Tensor, handle: torch.Tensor, op: str) -> torch.Tensor:
    return in_torch(described_operator(op), matrix_of(handle), x, None)


@_product.register_fake
def _result(x: torch.Tensor, handle: torch.Tensor, op: str) -> torch.Tensor:
    own = described_operator(op)
    return x.new_empty((*x.shape[:-1], own.rows) if own.right else (own.rows, x.shape[1]))


OPERATOR = torch.ops.tilewright.sparse_product.default
