"""The rules that compute ATen operators on sparse tensors. An operator with no rule is left to torch."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright import ops, torch_compat
from tilewright.graph.sparse import products
from tilewright.graph.sparse.products import have_kernel_dtype
from tilewright.graph.sparse.steps import Declined, Operand, Rule, Runner
from tilewright.ops.sparse.matrix import Matrix, Pattern, Style, ravel, swapped

aten = torch.ops.aten

PRODUCTS = (aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default)
# These map 0 to 0, whatever their other arguments are, so they can be computed on the stored values alone.
_ZERO_PRESERVING = (
    *("abs", "neg", "relu", "leaky_relu", "gelu", "silu", "sign", "sgn", "sqrt", "expm1", "log1p", "erf"),
    *("sin", "sinh", "asin", "asinh", "tan", "tanh", "atan", "atanh", "ceil", "floor", "round", "trunc"),
    *("conj_physical", "deg2rad", "rad2deg"),
)


def rule_for(function: object) -> Rule | None:
    """Return the rule for an ATen operator, if it has one."""
    if not isinstance(function, torch_compat.OpOverload) or function.namespace != "aten":
        return None
    name = torch_compat.operator_name(function).removeprefix("_")
    if name in _ZERO_PRESERVING:
        return functools.partial(_on_values, function)
    return products.product if function in PRODUCTS else _RULES.get(name)


def _sparse(operand: object) -> Matrix:
    if not isinstance(operand, Matrix):
        raise Declined
    return operand


def _is_scalar(operand: object) -> bool:
    return isinstance(operand, numbers.Number) or (isinstance(operand, torch.Tensor) and not operand.ndim)


def _on_values(function: Callable[..., torch.Tensor], _: Runner, a: object, *args: Any, **kwargs: Any) -> Matrix:
    matrix = _sparse(a)
    return matrix.with_values(function(matrix.values, *args, **kwargs))


def _cast(_: Runner, a: Matrix, dtype: torch.dtype | None = None, **options: object) -> Matrix:
    return a.with_values(a.values.to(dtype or a.dtype))


def _divide(runner: Runner, a: Operand, b: Operand | float, **options: object) -> Matrix:
    if not _is_scalar(b) or b == 0:
        raise Declined
    return _on_values(torch.div, runner, a, b, **options)


def _power(runner: Runner, a: Operand, exponent: Operand | float) -> Matrix:
    if not (isinstance(exponent, int | float) and exponent > 0):
        raise Declined
    return _on_values(torch.pow, runner, a, exponent)


def _pointwise_operands(matrix: Matrix, other: Operand | float) -> tuple[Matrix, Operand]:
    """Return two operands in their common dtype, if a kernel takes them: the second must broadcast to the first."""
    if isinstance(other, Matrix):
        fits = matrix.shape == other.shape
    elif isinstance(other, torch.Tensor) and 0 < other.ndim <= matrix.ndim:
        fits = all(extent in (1, full) for extent, full in zip(other.shape[::-1], matrix.shape[::-1], strict=False))
    else:
        raise Declined
    dtype = torch.promote_types(matrix.dtype, other.dtype)
    matrix = _matrix_as(matrix, dtype)
    other = _matrix_as(other, dtype) if isinstance(other, Matrix) else other.to(dtype)
    if not (fits and have_kernel_dtype(matrix, other)):
        raise Declined
    return matrix, other


def _matrix_as(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    return matrix if matrix.dtype == dtype else matrix.with_values(matrix.values.to(dtype))


def _multiply(runner: Runner, a: Operand | float, b: Operand | float) -> Operand:
    matrix, other = (a, b) if isinstance(a, Matrix) else (_sparse(b), a)
    if isinstance(other, Matrix):
        if matrix.pattern is other.pattern:
            return matrix.with_values(matrix.values * other.values)
    elif _is_scalar(other):
        return matrix.with_values(matrix.values * other)
    first, second = _pointwise_operands(matrix, other)
    return runner.apply(lambda: ops.sparse_multiply(first, second), {"a": first, "b": second})


def _add(sign: int, runner: Runner, a: Operand | float, b: Operand | float, *, alpha: float = 1) -> Operand:
    """Compute a + sign * alpha * b. Adding a constant fills the tensor, so that is declined."""
    first, second = _pointwise_operands(a, b) if isinstance(a, Matrix) else _pointwise_operands(_sparse(b), a)
    if (factor := sign * alpha) != 1:
        if not isinstance(a, Matrix):
            first = first.with_values(first.values * factor)
        else:
            second = second.with_values(second.values * factor) if isinstance(second, Matrix) else second * factor
    return runner.apply(lambda: ops.sparse_add(first, second), {"a": first, "b": second})


def _sum(
    runner: Runner, a: Matrix, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: object = None
) -> Operand:
    if dtype is not None or not (have_kernel_dtype(a) and a.ndim):
        raise Declined
    axes = {axis % a.ndim for axis in dim or range(a.ndim)}
    result = runner.apply(lambda: ops.sparse_sum(a, dim, keepdim=keepdim), {"a": a})
    # As in torch, a sum over all the sparse axes is dense.
    is_dense = not keepdim and axes >= set(range(a.ndim - a.style.dense_axes))
    return result.to_dense() if is_dense else result


def _select(_: Runner, a: Matrix, dim: int, index: int) -> Operand:
    dim, style = dim % a.ndim, a.style
    shape, sparse_axes = a.shape[:dim] + a.shape[dim + 1 :], a.ndim - style.dense_axes

    def select_pattern() -> tuple[Pattern, torch.Tensor]:
        coordinates = a.pattern.derived(Pattern.coordinates, a.pattern.coordinates)
        (kept,) = (coordinates[dim] == index % a.shape[dim]).nonzero(as_tuple=True)
        remaining = [axis[kept] for axis in coordinates[:dim] + coordinates[dim + 1 :]]
        return Pattern(shape, ravel(remaining, shape, kept)), kept

    pattern, kept = a.pattern.derived((_select, dim, index), select_pattern)
    is_batch_axis = style.layout != torch.sparse_coo and dim < sparse_axes - 2
    if not is_batch_axis:
        style = Style(dense_axes=style.dense_axes - 1 if dim >= sparse_axes else style.dense_axes)
    result = Matrix(pattern, a.values[kept], style)
    return result.to_dense() if sparse_axes == 1 and dim == 0 else result


def _stack(_: Runner, operands: Sequence[Operand], dim: int = 0) -> Matrix:
    parts = list(map(_sparse, operands))
    first = parts[0]
    if any(part.dtype != first.dtype for part in parts):
        raise Declined
    elements, dim = torch.Size(first.shape).numel(), dim % (first.ndim + 1)
    keys = torch.cat([part.pattern.keys + number * elements for number, part in enumerate(parts)])
    style = Style(dense_axes=first.style.dense_axes)
    stacked = Matrix(Pattern((len(parts), *first.shape), keys), torch.cat([part.values for part in parts]), style)
    return stacked.permuted((*range(1, dim + 1), 0, *range(dim + 1, first.ndim + 1)))


def _same(_: Runner, a: Matrix, **options: object) -> Matrix:
    """Return the operand for a copy or an alias of it, since a `Matrix` never changes."""
    return a


def _to_dense(_: Runner, a: Matrix) -> torch.Tensor:
    return a.to_dense()


_RULES: dict[str, Rule] = {
    "sparse_sampled_addmm": products.sampled_addmm,
    "mul": _multiply,
    "add": functools.partial(_add, 1),
    "sub": functools.partial(_add, -1),
    "div": _divide,
    "pow": _power,
    "sum": _sum,
    "select": _select,
    "stack": _stack,
    "to_copy": _cast,
    "to_dense": _to_dense,
    **dict.fromkeys(("clone", "detach", "alias"), _same),
    "t": lambda _, a: a.permuted(tuple(reversed(range(a.ndim)))),
    "transpose": lambda _, a, first, second: a.permuted(swapped(a.ndim, first, second)),
    "permute": lambda _, a, axes: a.permuted(tuple(axis % a.ndim for axis in axes)),
}
