"""This module makes operators from a caller's sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from tilewright.errors import InputError
from tilewright.ops.sparse.matrix import Matrix, swapped
from tilewright.ops.sparse.reader import is_sparse, read
from tilewright.ops.sparse.structure import Samples, summary
from tilewright.search_space.arguments import dtype_of, flag
from tilewright.search_space.operators.sparse import Pointwise, SparseOperator, SparseSum, Spgemm, Spmm

_Operator = TypeVar("_Operator", bound=SparseOperator)


def operator(kind: type[_Operator], a: object, *others: Matrix, **fields: Any) -> _Operator:
    """Make an operator of class `kind` for the sparse operand `a`, and any `others`.

    The operator's structure summarises the pattern in the orientation in which its kernel traverses it.
    """
    matrix = read(a, "the sparse operand")
    patterns = [matrix.pattern, *(other.pattern for other in others)]
    traversed = matrix.pattern
    if issubclass(kind, Spmm) and matrix.ndim > 1 and (fields.get("side") == "right") != fields["transpose"]:
        traversed = traversed.permuted(swapped(matrix.ndim, -2, -1))[0]
    return kind(matrix.shape, dtype_of(matrix.dtype), summary(traversed), **fields, samples=Samples(patterns))


def with_other(kind: type[_Operator], a: object, b: Any) -> _Operator:
    """Make an operator of two operands. `b` may be dense, unless the operator is a product."""
    assert issubclass(kind, Pointwise | Spgemm)
    matrix = read(a, "a")
    sparse = kind is Spgemm or is_sparse(b) or isinstance(b, Matrix) or hasattr(b, "tocoo")
    other = read(b, "b") if sparse else b
    if not hasattr(other, "shape"):
        raise InputError(f"b must be a tensor, not a {type(b).__name__}")
    if dtype_of(other.dtype) != dtype_of(matrix.dtype):
        raise InputError(f"a and b must have one dtype, not {dtype_of(matrix.dtype)} and {dtype_of(other.dtype)}")
    if not sparse:
        return operator(kind, matrix, other=tuple(other.shape))
    return operator(kind, matrix, other, other=other.shape, other_structure=summary(other.pattern))


def summed(a: object, dim: int | Sequence[int] | None, keepdim: bool) -> SparseSum:
    """Make the sum over `dim`. As in torch, None and an empty sequence both mean all axes."""
    matrix = read(a, "a")
    if dim is None:
        axes: tuple[int, ...] = ()
    else:
        axes = tuple(dim) if isinstance(dim, Sequence) else (dim,)
    return operator(SparseSum, matrix, axes=axes or tuple(range(matrix.ndim)), keepdim=flag("keepdim", keepdim))
