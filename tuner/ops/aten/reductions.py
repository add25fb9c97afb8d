"""This module lowers reductions, and the operators that normalise by one."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import overload

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.aten.registry import (
    Complex,
    OutputSpec,
    Value,
    at,
    cast,
    cast_like,
    compute,
    converted,
    each_part,
    lowering,
)
from tilewright.search_space.ir import expressions, tensors
from tilewright.search_space.ir.expressions import Expr, Size, apply, compute_dtype, fixed
from tilewright.search_space.ir.moments import Moments
from tilewright.search_space.ir.tensors import placed

aten = torch.ops.aten
# A complex product is written out factor by factor.
_MOST_COMPLEX_FACTORS = 256

# The axes that a reduction names. None and an empty list both mean all of them.
_Dims = int | Sequence[int] | None


def _axes(x: Value, dims: _Dims) -> list[int]:
    rank = len(x.shape)
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


@overload
def _reduce(kind: str, x: Expr, dims: _Dims, term: Callable[[Sequence[Size]], Expr] | None = None) -> Expr: ...
@overload
def _reduce(kind: str, x: Value, dims: _Dims) -> Value: ...
def _reduce(kind: str, x: Value, dims: _Dims, term: Callable[[Sequence[Size]], Expr] | None = None) -> Value:
    """Reduce x over `dims`, and keep those axes with extent 1.

    `term`, if given, takes the indices of an element of x, and returns the value to reduce in its place.
    """
    axes = _axes(x, dims)
    shape, over = placed(x.shape, axes, [1] * len(axes)), [x.shape[axis] for axis in axes]
    return each_part(
        lambda part: tensors.reduce(kind, shape, over, lambda i, r: (term or part.__getitem__)(placed(i, axes, r))), x
    )


def _count(x: Value, dims: _Dims) -> Size:
    return math.prod(x.shape[axis] for axis in _axes(x, dims))


def _as_result(out: OutputSpec, reduced: Value) -> Value:
    """Give a reduction the result's dtype and shape, which differs from its own only by axes of extent 1."""
    result_axes = [axis for axis, extent in enumerate(out.shape) if extent != 1]
    reduced_axes = [axis for axis, extent in enumerate(reduced.shape) if extent != 1]

    def element(*i: Size) -> Value:
        indices = placed([0] * len(reduced.shape), reduced_axes, [i[axis] for axis in result_axes])
        return cast(reduced[indices], out.dtype)

    return compute(out.shape, element)


def mean(x: Value, dims: _Dims) -> Value:
    """Return the mean over `dims`, and keep those axes with extent 1."""
    total, count = _reduce("sum", x, dims), _count(x, dims)
    return each_part(lambda part: compute(part.shape, lambda *i: part[i] / cast_like(count, part)), total)


def _reduction(kind: str, out: OutputSpec, x: Value, dim: _Dims = None, keepdim: bool = False, **_: object) -> Value:
    return _as_result(out, _reduce(kind, converted(x, out.dtype), dim))


lowering("sum")(functools.partial(_reduction, "sum"))
lowering("amax", aten.max.default)(functools.partial(_reduction, "max"))
lowering("amin", aten.min.default)(functools.partial(_reduction, "min"))


@lowering("any")
def _any(out: OutputSpec, x: Value, dim: _Dims = None, keepdim: bool = False, kind: str = "max") -> Value:
    flags = converted(x, "bool")
    if dim == []:  # unlike the other reductions, any and all then reduce no axis
        return converted(flags, out.dtype)
    return _as_result(out, _reduce(kind, flags, dim))


lowering("all")(functools.partial(_any, kind="min"))


@lowering("mean")
def _mean(out: OutputSpec, x: Value, dim: _Dims = None, keepdim: bool = False, **_: object) -> Value:
    return _as_result(out, mean(converted(x, compute_dtype(out.dtype)), dim))


@lowering("prod")
def _prod(out: OutputSpec, x: Value, dim: _Dims = None, keepdim: bool = False, **_: object) -> Value:
    """Lower a product. A complex one is written out factor by factor, so it must be short and of fixed length."""
    x, axes, count = converted(x, out.dtype), _axes(x, dim), _count(x, dim)
    if not isinstance(x, Complex):
        return _reduction("prod", out, x, dim)
    if not isinstance(count, int) or count > _MOST_COMPLEX_FACTORS:
        raise InputError(f"a complex product may have up to {_MOST_COMPLEX_FACTORS} factors, not {count}")
    factor_indices = list(itertools.product(*(range(fixed(x.shape[axis])) for axis in axes)))

    def element(*i: Size) -> Complex:
        if not factor_indices:
            return cast_like(1, x)
        return functools.reduce(operator.mul, (x[placed(i, axes, inner)] for inner in factor_indices))

    return _as_result(out, compute(placed(x.shape, axes, [1] * len(axes)), element))


@lowering(aten.var_mean.correction)
def _var_mean(
    out: OutputSpec,
    x: Expr,
    dim: _Dims = None,
    *,
    correction: Size | float | None = None,
    keepdim: bool = False,
    root: bool = False,
) -> tuple[Value, ...]:
    """Return the variance and the mean. With `root`, the standard deviation takes the variance's place."""
    if isinstance(x, Complex):
        raise InputError("a variance must be of real numbers")
    moments = Moments(tensors.converted(x, compute_dtype(x.dtype)), _axes(x, dim))

    def spread(*i: Size) -> Expr:
        variance = moments.variance(i, 1 if correction is None else correction)
        return apply("sqrt", variance) if root else variance

    return tuple(
        _as_result(out, compute(moments.shape, statistic)) for statistic in (spread, lambda *i: moments.mean(i))
    )


lowering(aten.var.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
lowering(aten.std.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs, root=True)[0])


@lowering(aten.max.dim)
def _max_along(out: OutputSpec, x: Expr, dim: int, keepdim: bool = False, kind: str = "max") -> tuple[Value, Value]:
    """Return the largest value along an axis, and the first index at which it or a NaN stands."""
    best, axis = _reduce(kind, x, dim), next(iter(_axes(x, dim)), None)

    def index_if_best(i: Sequence[Size]) -> Expr:
        value = cast_like(x[i], best)
        is_best = apply("eq", value, at(best, i)) | apply("ne", value, value)
        return apply("max", cast(0 if axis is None else i[axis], "int64"), cast(~is_best, "int64") * (2**62))

    return _as_result(out, best), _as_result(OutputSpec(out.shape, "int64"), _reduce("min", x, dim, index_if_best))


lowering(aten.min.dim)(functools.partial(_max_along, kind="min"))


@lowering("argmax")
def _argmax(out: OutputSpec, x: Expr, dim: int | None = None, keepdim: bool = False, kind: str = "max") -> Value:
    flat = x if dim is not None else tensors.reshaped(x, [math.prod(x.shape)])
    return _max_along(out, flat, dim or 0, kind=kind)[1]


lowering("argmin")(functools.partial(_argmax, kind="min"))


@lowering(torch_compat.aten_softmax)
def _softmax(out: OutputSpec, x: Expr, dim: int, _half_to_float: bool, log: bool = False) -> Value:
    """Lower softmax, or with `log` its logarithm. The largest element is subtracted first, so exp cannot overflow."""
    x = tensors.converted(x, compute_dtype(x.dtype))
    largest = _reduce("max", x, dim)
    total = _reduce("sum", x, dim, lambda i: apply("exp", x[i] - at(largest, i)))

    def element(*i: Size) -> Value:
        shifted = x[i] - at(largest, i)
        return shifted - apply("log", at(total, i)) if log else apply("exp", shifted) * (1 / at(total, i))

    return converted(compute(out.shape, element), out.dtype)


lowering(torch_compat.aten_log_softmax)(functools.partial(_softmax, log=True))


def _normalised(x: Expr, dims: _Dims, eps: float) -> tuple[Expr, Expr, Expr]:
    """Return x normalised over `dims`, its mean, and the reciprocal of its standard deviation."""
    moments = Moments(tensors.converted(x, compute_dtype(x.dtype)), _axes(x, dims))
    return (
        compute(x.shape, lambda *i: moments.normalised(i, eps)),
        compute(moments.shape, lambda *i: moments.mean(i)),
        compute(moments.shape, lambda *i: moments.scale(i, eps)),
    )


def _affine(
    out: OutputSpec,
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    channel: Callable[[Sequence[Size]], Sequence[Size]],
) -> Value:
    """Return x · weight + bias. `channel` turns the indices of an element of x into those of its weight and bias."""

    def element(*i: Size) -> Value:
        value = x[i] if weight is None else x[i] * cast_like(at(weight, channel(i)), x)
        return cast(value if bias is None else value + cast_like(at(bias, channel(i)), x), out.dtype)

    return compute(out.shape, element)


@lowering("native_layer_norm")
def _layer_norm(
    out: OutputSpec, x: Expr, shape: Sequence[Size], weight: Expr | None, bias: Expr | None, eps: float
) -> tuple[Value, ...]:
    """Lower layer norm over the last axes. Return the result, the mean and the reciprocal standard deviation."""
    result, centre, scale = _normalised(x, range(len(x.shape) - len(shape), len(x.shape)), eps)
    return _affine(out, result, weight, bias, lambda i: i), centre, scale


@lowering("native_group_norm")
def _group_norm(
    out: OutputSpec,
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    n: Size,
    c: Size,
    area: Size,
    groups: int,
    eps: float,
) -> tuple[Value, ...]:
    """Lower group norm, by normalising x as (n, groups, channels of a group, area). Its statistics follow."""
    result, centre, scale = _normalised(tensors.reshaped(x, (n, groups, c // groups, area)), (2, 3), eps)
    statistics = (tensors.reshaped(statistic, (n, groups)) for statistic in (centre, scale))
    return _affine(out, tensors.reshaped(result, out.shape), weight, bias, lambda i: i[1:2]), *statistics


@lowering("native_batch_norm")
def _batch_norm(
    out: OutputSpec,
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    running_mean: Expr | None,
    running_var: Expr | None,
    training: bool,
    _momentum: float,
    eps: float,
) -> tuple[Value, ...]:
    """Lower batch norm with the running statistics or, in training mode without any, with those of the batch."""
    if training and running_mean is not None:
        raise InputError("batch norm in training mode changes its running statistics; call eval() first")
    dtype = compute_dtype(x.dtype)
    if training:
        result, *statistics = _normalised(x, [0, *range(2, len(x.shape))], eps)
        statistics = [tensors.reshaped(statistic, x.shape[1:2]) for statistic in statistics]
        return _affine(out, result, weight, bias, lambda i: i[1:2]), *statistics
    assert running_mean is not None and running_var is not None
    scale = compute(running_var.shape, lambda c: 1 / apply("sqrt", expressions.cast(running_var[c], dtype) + eps))
    result = compute(x.shape, lambda *i: (cast_like(x[i], scale) - cast_like(running_mean[i[1]], scale)) * scale[i[1]])
    return (_affine(out, result, weight, bias, lambda i: i[1:2]),)


@lowering(torch_compat.aten_native_batch_norm_legit.no_stats)
def _batch_norm_with_no_history(
    out: OutputSpec, x: Expr, weight: Expr | None, bias: Expr | None, _training: bool, _momentum: float, eps: float
) -> tuple[Value, ...]:
    """Lower a batch norm that has no running statistics, which is also what an instance norm becomes."""
    return _batch_norm(out, x, weight, bias, None, None, True, 0, eps)


@lowering(torch_compat.aten_native_batch_norm_legit_no_training)
def _inference_batch_norm(
    out: OutputSpec,
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    running_mean: Expr | None,
    running_var: Expr | None,
    _momentum: float,
    eps: float,
) -> tuple[Value, ...]:
    return _batch_norm(out, x, weight, bias, running_mean, running_var, False, 0, eps)
