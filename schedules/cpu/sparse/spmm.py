"""This module emits the product of a sparse matrix and a dense one, x, in the storage format that the knobs choose.

A format that pads with zeros would turn an infinity or a NaN in x into wrong NaNs. Such a kernel first scans x, and
falls back to plain CSR if it is not finite.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    ceil_steps,
    extent_of,
    function_of,
    let,
    loop,
    minimum,
    tasks,
    when,
)
from tilewright.schedules.cpu.gemm.dense import DenseMicrokernel
from tilewright.schedules.cpu.gemm.driver import emit_contraction
from tilewright.schedules.cpu.loops.values import Scope
from tilewright.schedules.cpu.sparse import rows, spmv
from tilewright.schedules.cpu.sparse.numbers import Cursor, Indices, Sum, steps, totals
from tilewright.schedules.cpu.sparse.tiles import Operands, Tiles
from tilewright.search_space.cpu.gemm.dense import DenseSpace
from tilewright.search_space.cpu.sparse_products import SpmmSpace
from tilewright.search_space.ir.expressions import substitute, variable
from tilewright.search_space.space import Knobs

_EXACT = ("exact_starts", "exact_columns", "exact_values")
_SCAN = 1 << 14  # elements of x in one task


def schedule(space: SpmmSpace, knobs: Knobs) -> tirx.PrimFunc:
    """Return the kernel. If its storage is padded with zeros, it first checks that x is finite."""
    op, dense = space.op, knobs["format"] == "dense"
    padded = dense or knobs["height"] > 1
    names = ["weight"] if dense else list(rows.TENSORS)
    if padded:
        names += _EXACT
    if op.bias:
        names.append("bias")

    def body(size: TirExpr, tensors: Mapping[str, TirExpr]) -> None:
        """Emit the product. A matrix that is padded with zeros takes an exact path if x is not all finite."""
        operands = Operands(space, size, tensors)

        def product() -> None:
            if dense:
                return _dense(space, operands, Memory.of(tensors["weight"], op.dtype))
            matrix = rows.Rows(op, space.segments(knobs), tensors)
            emit = spmv.emit if space.single else Tiles.emit
            return emit(space, knobs, operands, matrix)

        if not padded:
            return product()
        # A padding zero times an infinity would be NaN, where the matrix has no element at all.
        unsafe = Memory.workspace("int32", 1)
        unsafe.store(0, T.int32(0))
        with when(extent_of(tensors["exact_values"], 0) > 0):
            _find_non_finite(space, operands, unsafe)
        with T.If(unsafe.load(0) == 0):
            with T.Then():
                product()
            with T.Else():
                return _exact(space, operands, tensors)

    return function_of([*names, *(spec.name for spec in (*op.variables, op.output))], body)


def _find_non_finite(space: SpmmSpace, operands: Operands, flag: Memory) -> None:
    """Set `flag` if x has an infinity or a NaN, which alone make its product with zeros a NaN."""
    numbers, total = operands.numbers, let(operands.n * space.op.columns)
    with tasks(let(ceil_steps(total, _SCAN)), space.workload.threads) as task:
        position, stop, products = Cursor(task * _SCAN), let(minimum(task * _SCAN + _SCAN, total)), []
        for lanes in (4 * space.lanes, 1):
            product = Sum(numbers, numbers.zeros(lanes))
            with steps(position, stop, lanes) as at:
                product.add_product(numbers.load(operands.x, at, lanes), numbers.zeros(lanes))
            products.append(totals([product.get()])[0])
        with when(T.Not(products[0] == products[1])):  # two zeros, unless one is NaN
            flag.store(0, T.int32(1))


def _exact(space: SpmmSpace, operands: Operands, tensors: Mapping[str, TirExpr]) -> None:
    """Emit the product over plain compressed rows, one number at a time. It multiplies by no padding."""
    op, numbers, n = space.op, operands.numbers, operands.n
    starts, columns = Indices(tensors["exact_starts"]), Indices(tensors["exact_columns"])
    values = numbers.computed_array(tensors["exact_values"])
    with tasks(op.rows, space.workload.threads) as row, loop(0, n) as j:
        total = Sum(numbers, numbers.zeros(1))
        with loop(starts[row], starts[row + 1]) as at:
            x_at = j * op.columns + columns[at] if op.right else columns[at] * n + j
            total.add_product(numbers.load(values, at), numbers.load(operands.x, x_at))
        operands.finish(total.get(), *((j, row) if op.right else (row, j)))


def _dense(space: SpmmSpace, operands: Operands, weight: Memory) -> None:
    """Emit the product as a dense linear layer, after transposing x if it is on the right of the matrix."""
    op, n, x = space.op, operands.n, operands.x
    if not (op.right or space.single):
        x = operands.numbers.workspace(n * op.columns)
        with (
            tasks(let(ceil_steps(n, 8)), space.workload.threads) as task,
            loop(0, op.columns) as k,
            loop(task * 8, minimum(task * 8 + 8, n)) as j,
        ):
            x.store(j * op.columns + k, operands.x.load(k * n + j))
    ((step, knobs),) = space.dense.steps(space.dense.analytic_best)
    assert isinstance(step, DenseSpace) and operands.epilogue is not None
    at = {"place": step.contraction.epilogue[0].offset, "column": variable("n" if op.right else "m")}
    step = DenseSpace(
        dataclasses.replace(step.contraction, epilogue=(substitute(operands.epilogue, at),)), step.setting
    )
    scope = Scope(space.lanes, {**operands.memories, "x": x, "weight": weight}, {"size": n})
    emit_contraction(DenseMicrokernel, scope, step, knobs)
