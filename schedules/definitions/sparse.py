"""Products of a sparse and a dense operand in TE, over compressed rows."""

from __future__ import annotations

from typing import Any

from tvm import te, tirx

from tilewright.errors import InputError
from tilewright.schedules.definitions.linear import Contraction, with_steps
from tilewright.search_space.operators.base import FLOATS
from tilewright.search_space.operators.sparse import Sddmm, SparseOperator, Spmm


def define(op: SparseOperator, n: Any = None) -> Contraction:
    """`n` is the variable for a size that is left to run time."""
    if isinstance(op, Spmm | Sddmm) and not op.dtype.startswith("complex"):
        return _spmm(op, te.var("n", "int64") if n is None else n) if isinstance(op, Spmm) else _sddmm(op)
    raise InputError(f"TE cannot express {op}, so it is defined by its TIR")


def _spmm(op: Spmm, size: Any) -> Contraction:
    n, nnz = size if op.dynamic else op.sizes[0], te.var("nnz", "int64")
    wide = "float32" if op.dtype in FLOATS else op.dtype

    def ordered(own: Any, along_n: Any) -> tuple[Any, Any]:
        return (along_n, own) if op.right else (own, along_n)

    shape = ordered(op.rows, n)
    inputs = _placeholders(
        ("starts", [op.rows + 1], "int32"),
        ("columns", [nnz], "int32"),
        ("values", [nnz], op.dtype),
        ("x", ordered(op.columns, n), op.dtype),
        *[("bias", shape[1:], op.dtype)] * op.bias,
        *[("residual", shape, op.dtype)] * ("residual" in op.steps),
    )
    starts, columns, values, x = list(inputs.values())[:4]
    k = te.reduce_axis((0, op.columns), "k")  # a row has at most this many elements

    def term(row: Any, j: Any) -> Any:
        at = starts[row] + k
        value = values[at].astype(wide) * x[ordered(columns[at], j)].astype(wide)
        return tirx.if_then_else(at < starts[row + 1], value, tirx.const(0, wide))

    def biased(i: Any, j: Any) -> Any:
        return product[i, j] + inputs["bias"][j].astype(wide) if op.bias else product[i, j]

    product = te.compute(shape, lambda i, j: te.sum(term(*ordered(i, j)), axis=k), "product")
    return with_steps(inputs, product, te.compute(shape, biased, "biased"), op.steps, op.dtype)


def _sddmm(op: Sddmm) -> Contraction:
    nnz, wide = te.var("nnz", "int64"), "float32" if op.dtype in FLOATS else op.dtype
    inputs = _placeholders(
        ("rows", [nnz], "int32"),
        ("columns", [nnz], "int32"),
        ("values", [nnz], op.dtype),
        ("a", [op.rows, op.k], op.dtype),
        ("b", [op.k, op.columns], op.dtype),
    )
    rows, columns, values, a, b = inputs.values()
    k = te.reduce_axis((0, op.k), "k")
    dots = te.compute([nnz], lambda p: te.sum(a[rows[p], k].astype(wide) * b[k, columns[p]].astype(wide), k), "dots")
    scaled = te.compute([nnz], lambda p: dots[p] * values[p].astype(wide), "scaled")
    return Contraction(inputs, dots, [scaled], te.compute([nnz], lambda p: scaled[p].astype(op.dtype), "out"))


def _placeholders(*operands: tuple[str, Any, str]) -> dict[str, Any]:
    return {name: te.placeholder(list(shape), dtype, name) for name, shape, dtype in operands}
