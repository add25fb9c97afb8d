"""What each torch operator does with a sparse value. One that is not here runs in torch."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from tilewright import ops, torch_compat
from tilewright.dynamo.sparse import products
from tilewright.dynamo.sparse.products import alike
from tilewright.dynamo.sparse.steps import Rule, SparseStep
from tilewright.ops.sparse.matrix import Matrix, Pattern, Style, ravel, swapped

PRODUCTS = ("matmul", "mm", "bmm", "mv", torch_compat.aten_sparse_mm.__name__)
SCALED_PRODUCTS = ("addmm", torch_compat.aten_sparse_addmm.__name__)
# f(0) = 0, whatever the other arguments are.
ZERO_PRESERVING = (
    *("abs", "neg", "relu", "leaky_relu", "gelu", "silu", "sign", "sgn", "sqrt", "square", "expm1", "log1p", "erf"),
    *("sin", "sinh", "asin", "asinh", "tan", "tanh", "atan", "atanh", "ceil", "floor", "round", "trunc"),
    *("conj_physical", "deg2rad", "rad2deg"),
)


def rule_for(target: Any) -> Rule | None:
    if not isinstance(target, torch_compat.OpOverload) or target.namespace != "aten":
        return None
    if (name := torch_compat.operator_name(target)) in ZERO_PRESERVING or target is torch.ops.aten.to.dtype:
        return functools.partial(_on_values, target)
    return None if torch_compat.overload_name(target) in ("reduce", "dtype", "dim_dtype", "out") else _RULES.get(name)


def _on_values(function: Any, _: SparseStep, x: Any, *args: Any, **kwargs: Any) -> Any:
    return x.with_values(function(x.values, *args, **kwargs)) if isinstance(x, Matrix) else NotImplemented


def _is_scalar(x: Any) -> bool:
    return isinstance(x, numbers.Number) or (isinstance(x, torch.Tensor) and not x.ndim)


def _fits(a: Matrix, b: Any) -> bool:
    if isinstance(b, Matrix) or _is_scalar(b):
        return bool(isinstance(b, Matrix) and a.shape == b.shape)
    return b.ndim <= a.ndim and all(own in (1, full) for own, full in zip(b.shape[::-1], a.shape[::-1], strict=False))


def _promoted(a: Matrix, b: Any) -> list[Any]:
    dtype = torch.promote_types(a.dtype, b.dtype)
    return [
        x if x.dtype == dtype else x.with_values(x.values.to(dtype)) if isinstance(x, Matrix) else x.to(dtype)
        for x in (a, b)
    ]


def _multiply(step: SparseStep, a: Any, b: Any) -> Any:
    a, b = (a, b) if isinstance(a, Matrix) else (b, a)
    if not isinstance(a, Matrix):
        return NotImplemented
    if _is_scalar(b) or (isinstance(b, Matrix) and a.pattern is b.pattern):
        return a.with_values(a.values * (b.values if isinstance(b, Matrix) else b))
    if not (_fits(a, b) and alike(*(pair := _promoted(a, b)))):
        return NotImplemented
    return step.run(lambda: ops.sparse_multiply(*pair), dict(zip("ab", pair, strict=True)))


def _add(sign: int, step: SparseStep, a: Any, b: Any, *, alpha: Any = 1) -> Any:
    """Adding a constant fills the tensor, so torch does it on a dense one."""
    matrix, other = (a, b) if isinstance(a, Matrix) else (b, a)
    if not (isinstance(matrix, Matrix) and _fits(matrix, other) and alike(*(pair := _promoted(matrix, other)))):
        return NotImplemented
    if sign * alpha != 1:
        x = pair[place := int(matrix is a)]
        pair[place] = x.with_values(x.values * (sign * alpha)) if isinstance(x, Matrix) else x * (sign * alpha)
    return step.run(lambda: ops.sparse_add(*pair), dict(zip("ab", pair, strict=True)))


def _divide(step: SparseStep, a: Any, b: Any, **options: Any) -> Any:
    return _on_values(torch.div, step, a, b, **options) if _is_scalar(b) and b != 0 else NotImplemented


def _power(step: SparseStep, a: Any, exponent: Any) -> Any:
    positive = isinstance(exponent, int | float) and exponent > 0
    return _on_values(torch.pow, step, a, exponent) if positive else NotImplemented


def _sum(step: SparseStep, a: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dtype is not None or not (isinstance(a, Matrix) and alike(a) and a.ndim):
        return NotImplemented
    axes = {axis % a.ndim for axis in dim or range(a.ndim)}
    result = step.run(lambda: ops.sparse_sum(a, dim, keepdim=keepdim), {"a": a})
    # As in torch, a sum over all the sparse axes is dense.
    dense = isinstance(result, Matrix) and not keepdim and axes >= set(range(a.ndim - a.style.dense_axes))
    return result.to_dense() if dense else result


def _select(_: SparseStep, a: Any, dim: int, index: int) -> Any:
    if not isinstance(a, Matrix):
        return NotImplemented
    dim, own = dim % a.ndim, a.style
    shape, sparse_axes = a.shape[:dim] + a.shape[dim + 1 :], a.ndim - own.dense_axes

    def make() -> tuple[Pattern, torch.Tensor]:
        coordinates = a.pattern.derived(Pattern.coordinates, a.pattern.coordinates)
        (kept,) = (coordinates[dim] == index % a.shape[dim]).nonzero(as_tuple=True)
        return Pattern(shape, ravel([c[kept] for c in coordinates[:dim] + coordinates[dim + 1 :]], shape, kept)), kept

    pattern, kept = a.pattern.derived((_select, dim, index), make)
    batched = own.layout != torch.sparse_coo and dim < sparse_axes - 2
    result = Matrix(
        pattern, a.values[kept], own if batched else Style(dense_axes=own.dense_axes - (dim >= sparse_axes))
    )
    return result.to_dense() if sparse_axes == 1 and dim == 0 else result


def _stack(_: SparseStep, parts: Sequence[Any], dim: int = 0) -> Any:
    if not all(isinstance(part, Matrix) and part.dtype == parts[0].dtype for part in parts):
        return NotImplemented
    first = parts[0]
    count, dim = torch.Size(first.shape).numel(), dim % (first.ndim + 1)
    keys = torch.cat([part.pattern.keys + number * count for number, part in enumerate(parts)])
    style = Style(dense_axes=first.style.dense_axes)
    stacked = Matrix(Pattern((len(parts), *first.shape), keys), torch.cat([part.values for part in parts]), style)
    return stacked.permuted((*range(1, dim + 1), 0, *range(dim + 1, first.ndim + 1)))


def _structural(function: Any) -> Rule:
    return lambda _, a, *args, **kwargs: function(a, *args, **kwargs) if isinstance(a, Matrix) else NotImplemented


def _linear(step: SparseStep, x: Any, weight: Any, bias: Any = None, *, epilogue: str | None = None) -> Any:
    return products.product(step, x, weight, bias, transpose=True, epilogue=epilogue)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(PRODUCTS, products.product),
    **dict.fromkeys(SCALED_PRODUCTS, products.scaled_product),
    "linear": _linear,
    "sparse_sampled_addmm": products.sampled_addmm,
    "mul": _multiply,
    "add": functools.partial(_add, 1),
    "sub": functools.partial(_add, -1),
    "div": _divide,
    "pow": _power,
    **dict.fromkeys(("sum", torch_compat.aten_sparse_sum.__name__), _sum),
    "select": _select,
    "stack": _stack,
    **dict.fromkeys(("clone", "detach", "alias", "coalesce"), _structural(lambda a, **_: a)),
    "dropout": _structural(lambda a, _, train: NotImplemented if train else a),
    "to_dense": _structural(lambda a, dtype=None, **_: a.to_dense().to(dtype or a.dtype)),
    **dict.fromkeys(("t", "numpy_T"), _structural(lambda a: a.permuted(tuple(reversed(range(a.ndim)))))),
    "mT": _structural(Matrix.transposed),
    "transpose": _structural(lambda a, first, second: a.permuted(swapped(a.ndim, first, second))),
    "permute": _structural(lambda a, axes: a.permuted(tuple(axis % a.ndim for axis in axes))),
}
