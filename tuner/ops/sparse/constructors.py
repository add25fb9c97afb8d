"""Operators from callers' sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from tilewright.errors import InputError
from tilewright.ops.sparse.matrix import Matrix, swapped
from tilewright.ops.sparse.reading import is_sparse, read
from tilewright.ops.sparse.structure import Samples, summary
from tilewright.search_space.arguments import dtype_of, flag
from tilewright.search_space.operators.sparse import Pointwise, SparseOperator, SparseSum, Spgemm, Spmm

Made = TypeVar("Made", bound=SparseOperator)


def operator(kind: type[Made], a: Any, *others: Matrix, **fields: Any) -> Made:
    matrix = read(a, "the sparse operand")
    patterns = [matrix.pattern, *(other.pattern for other in others)]
    walked = matrix.pattern
    if issubclass(kind, Spmm) and matrix.ndim > 1 and (fields.get("side") == "right") != fields["transpose"]:
        walked = walked.permuted(swapped(matrix.ndim, -2, -1))[0]
    return kind(matrix.shape, dtype_of(matrix.dtype), summary(walked), **fields, samples=Samples(patterns))


def with_other(kind: type[Made], a: Any, b: Any) -> Made:
    """`b` may be dense, unless this is a product."""
    assert issubclass(kind, Pointwise | Spgemm)
    matrix, sparse = read(a, "a"), kind is Spgemm or is_sparse(b) or isinstance(b, Matrix) or hasattr(b, "tocoo")
    other = read(b, "b") if sparse else b
    if not hasattr(other, "shape"):
        raise InputError(f"b must be a tensor, not a {type(b).__name__}")
    if dtype_of(other.dtype) != dtype_of(matrix.dtype):
        raise InputError(f"a and b must have one dtype, not {dtype_of(matrix.dtype)} and {dtype_of(other.dtype)}")
    if not sparse:
        return operator(kind, matrix, other=tuple(other.shape))
    return operator(kind, matrix, other, other=other.shape, other_structure=summary(other.pattern))


def summed(a: Any, dim: int | Sequence[int] | None, keepdim: bool) -> SparseSum:
    matrix, axes = read(a, "a"), () if dim is None else tuple(dim) if isinstance(dim, Sequence) else (dim,)
    return operator(SparseSum, matrix, axes=axes or tuple(range(matrix.ndim)), keepdim=flag("keepdim", keepdim))
