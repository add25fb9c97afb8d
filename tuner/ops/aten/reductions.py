"""Lowerings of reductions, and of the operators that normalise by one."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.aten.registry import Complex, OutputSpec, at, cast, compute, converted, each_part, lowering
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import Expr, Size, apply, compute_dtype, fixed
from tilewright.search_space.ir.moments import Moments
from tilewright.search_space.ir.tensors import placed

aten = torch.ops.aten
# A complex product is written out factor by factor.
_MOST_COMPLEX_FACTORS = 256


def _axes(x: Any, dims: Any) -> list[int]:
    rank = len(x.shape)
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


def folded(kind: str, x: Any, dims: Any, term: Callable[[Any], Expr] | None = None) -> Any:
    """A reduction that keeps its axes, with extent 1. `term` takes the indices of an element of x."""
    axes = _axes(x, dims)
    shape, over = placed(x.shape, axes, [1] * len(axes)), [x.shape[axis] for axis in axes]
    return each_part(
        lambda part: tensors.reduce(kind, shape, over, lambda i, r: (term or part.__getitem__)(placed(i, axes, r))), x
    )


def _count(x: Any, dims: Any) -> Size:
    return math.prod(x.shape[axis] for axis in _axes(x, dims))


def _finished(out: OutputSpec, kept: Any) -> Any:
    """Without the axes of extent 1 that the result lacks, and in its dtype."""
    places = [axis for axis, extent in enumerate(out.shape) if extent != 1]
    own = [axis for axis, extent in enumerate(kept.shape) if extent != 1]
    return compute(
        out.shape, lambda *i: cast(kept[placed([0] * len(kept.shape), own, [i[p] for p in places])], out.dtype)
    )


def _divided(total: Any, count: Any) -> Any:
    return each_part(lambda part: compute(part.shape, lambda *i: part[i] / cast(count, part.dtype)), total)


def mean(x: Any, dims: Any) -> Any:
    return _divided(folded("sum", x, dims), _count(x, dims))


def _reduction(kind: str, out: OutputSpec, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    return _finished(out, folded(kind, converted(x, out.dtype), dim))


lowering("sum")(functools.partial(_reduction, "sum"))
lowering("amax", aten.max.default)(functools.partial(_reduction, "max"))
lowering("amin", aten.min.default)(functools.partial(_reduction, "min"))


@lowering("any")
def _any(out: OutputSpec, x: Any, dim: Any = None, keepdim: bool = False, kind: str = "max") -> Any:
    return (
        converted(converted(x, "bool"), out.dtype)
        if dim == []
        else _finished(out, folded(kind, converted(x, "bool"), dim))
    )


lowering("all")(functools.partial(_any, kind="min"))


@lowering("mean")
def _mean(out: OutputSpec, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    return _finished(out, mean(converted(x, compute_dtype(out.dtype)), dim))


@lowering("prod")
def _prod(out: OutputSpec, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    x, axes, count = converted(x, out.dtype), _axes(x, dim), _count(x, dim)
    if not isinstance(x, Complex):
        return _reduction("prod", out, x, dim)
    if not isinstance(count, int) or count > _MOST_COMPLEX_FACTORS:
        raise InputError(f"a complex product may have up to {_MOST_COMPLEX_FACTORS} factors, not {count}")
    places = list(itertools.product(*(range(fixed(x.shape[axis])) for axis in axes)))

    def element(*i: Size) -> Any:
        return (
            functools.reduce(operator.mul, (x[placed(i, axes, place)] for place in places))
            if places
            else cast(1, x.dtype)
        )

    return _finished(out, compute(placed(x.shape, axes, [1] * len(axes)), element))


@lowering(aten.var_mean.correction)
def _var_mean(
    out: OutputSpec, x: Expr, dim: Any = None, *, correction: Any = None, keepdim: bool = False, root: bool = False
) -> Any:
    if isinstance(x, Complex):
        raise InputError("a variance must be of real numbers")
    moments = Moments(converted(x, compute_dtype(x.dtype)), _axes(x, dim))

    def spread(*i: Size) -> Expr:
        variance = moments.variance(i, 1 if correction is None else correction)
        return apply("sqrt", variance) if root else variance

    return tuple(_finished(out, compute(moments.shape, each)) for each in (spread, lambda *i: moments.mean(i)))


lowering(aten.var.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
lowering(aten.std.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs, root=True)[0])


@lowering(aten.max.dim)
def _max_along(out: OutputSpec, x: Expr, dim: int, keepdim: bool = False, kind: str = "max") -> Any:
    """The value, and the first place where it or a NaN stands."""
    best, axis = folded(kind, x, dim), next(iter(_axes(x, dim)), None)

    def place(i: Sequence[Size]) -> Expr:
        value = cast(x[i], best.dtype)
        found = apply("eq", value, at(best, i)) | apply("ne", value, value)
        return apply("max", cast(0 if axis is None else i[axis], "int64"), cast(~found, "int64") * (2**62))

    return _finished(out, best), _finished(OutputSpec(out.shape, "int64"), folded("min", x, dim, place))


lowering(aten.min.dim)(functools.partial(_max_along, kind="min"))


@lowering("argmax")
def _argmax(out: OutputSpec, x: Expr, dim: int | None = None, keepdim: bool = False, kind: str = "max") -> Any:
    flat = x if dim is not None else tensors.reshaped(x, [math.prod(x.shape)])
    return _max_along(out, flat, dim or 0, kind=kind)[1]


lowering("argmin")(functools.partial(_argmax, kind="min"))


@lowering(torch_compat.aten_softmax)
def _softmax(out: OutputSpec, x: Expr, dim: int, _: bool, log: bool = False) -> Any:
    x = converted(x, compute_dtype(x.dtype))
    largest = folded("max", x, dim)
    total = folded("sum", x, dim, lambda i: apply("exp", x[i] - at(largest, i)))

    def element(*i: Size) -> Any:
        shifted = x[i] - at(largest, i)
        return shifted - apply("log", at(total, i)) if log else apply("exp", shifted) * (1 / at(total, i))

    return converted(compute(out.shape, element), out.dtype)


lowering(torch_compat.aten_log_softmax)(functools.partial(_softmax, log=True))


def _normalised(x: Expr, dims: Any, eps: float) -> tuple[Expr, Expr, Expr]:
    """With the mean and the scale."""
    moments = Moments(converted(x, compute_dtype(x.dtype)), _axes(x, dims))
    return (
        compute(x.shape, lambda *i: moments.normalised(i, eps)),
        compute(moments.shape, lambda *i: moments.mean(i)),
        compute(moments.shape, lambda *i: moments.scale(i, eps)),
    )


def _affine(out: OutputSpec, x: Expr, weight: Any, bias: Any, place: Callable[[Sequence[Size]], Sequence[Size]]) -> Any:
    def element(*i: Size) -> Any:
        value = x[i] if weight is None else x[i] * cast(at(weight, place(i)), x.dtype)
        return cast(value if bias is None else value + cast(at(bias, place(i)), x.dtype), out.dtype)

    return compute(out.shape, element)


@lowering("native_layer_norm")
def _layer_norm(out: OutputSpec, x: Expr, shape: Sequence[Size], weight: Any, bias: Any, eps: float) -> Any:
    result, centre, scale = _normalised(x, range(len(x.shape) - len(shape), len(x.shape)), eps)
    return _affine(out, result, weight, bias, lambda i: i), centre, scale


@lowering("native_group_norm")
def _group_norm(
    out: OutputSpec, x: Expr, weight: Any, bias: Any, n: Size, c: Size, area: Size, groups: int, eps: float
) -> Any:
    result, centre, scale = _normalised(tensors.reshaped(x, (n, groups, c // groups, area)), (2, 3), eps)
    statistics = (tensors.reshaped(each, (n, groups)) for each in (centre, scale))
    return _affine(out, tensors.reshaped(result, out.shape), weight, bias, lambda i: i[1:2]), *statistics


@lowering("native_batch_norm")
def _batch_norm(
    out: OutputSpec, x: Expr, weight: Any, bias: Any, centre: Any, spread: Any, training: bool, _: float, eps: float
) -> Any:
    if training and centre is not None:
        raise InputError("batch norm in training mode changes its running statistics; call eval() first")
    dtype = compute_dtype(x.dtype)
    if training:
        result, *statistics = _normalised(x, [0, *range(2, len(x.shape))], eps)
        statistics = [tensors.reshaped(each, x.shape[1:2]) for each in statistics]
        return _affine(out, result, weight, bias, lambda i: i[1:2]), *statistics
    scale = compute(spread.shape, lambda c: 1 / apply("sqrt", cast(spread[c], dtype) + eps))
    result = compute(x.shape, lambda *i: (cast(x[i], dtype) - cast(centre[i[1]], dtype)) * scale[i[1]])
    return (_affine(out, result, weight, bias, lambda i: i[1:2]),)


@lowering(torch_compat.aten_native_batch_norm_legit.no_stats)
def _batch_norm_with_no_history(
    out: OutputSpec, x: Expr, weight: Any, bias: Any, _: bool, __: float, eps: float
) -> Any:
    """Also what an instance norm becomes."""
    return _batch_norm(out, x, weight, bias, None, None, True, 0, eps)


@lowering(torch_compat.aten_native_batch_norm_legit_no_training)
def _inference_batch_norm(
    out: OutputSpec, x: Expr, weight: Any, bias: Any, centre: Any, spread: Any, _: float, eps: float
) -> Any:
    return _batch_norm(out, x, weight, bias, centre, spread, False, 0, eps)
