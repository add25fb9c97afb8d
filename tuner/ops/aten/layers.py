"""Lowerings of matrix products, convolution, pooling and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.aten.reductions import mean
from tilewright.ops.aten.registry import Complex, OutputSpec, at, cast, compute, converted, each_part, lowering
from tilewright.ops.aten.transposed import transposed_convolution
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import REALS, Expr, Size, compute_dtype, index_atom
from tilewright.search_space.ir.library import IR


def _product(a: Any, b: Any) -> Any:
    if not isinstance(a, Complex):
        return IR.matmul(a, b)
    rr, ii, ri, ir = (
        IR.matmul(x, y) for x, y in ((a.real, b.real), (a.imag, b.imag), (a.real, b.imag), (a.imag, b.real))
    )
    return compute(rr.shape, lambda *i: Complex(rr[i] - ii[i], ri[i] + ir[i]))


def _shaped(x: Any, *shape: Size) -> Any:
    return each_part(lambda part: tensors.reshaped(part, shape), x)


lowering("mm", "bmm", torch_compat.aten_int_mm)(lambda out, a, b: converted(_product(a, b), out.dtype))


@lowering("mv", "dot")
def _with_vector(out: OutputSpec, a: Any, b: Any) -> Any:
    matrix = a if len(a.shape) == 2 else _shaped(a, 1, *a.shape)
    return converted(_shaped(_product(matrix, _shaped(b, *b.shape, 1)), *out.shape), out.dtype)


@lowering("addmm", "baddbmm")
def _addmm(out: OutputSpec, bias: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    sums = _product(a, b)

    def element(*i: Size) -> Any:
        value = sums[i] if alpha == 1 else sums[i] * cast(alpha, sums.dtype)
        added = cast(at(bias, i), sums.dtype)
        # With beta = 0 even a NaN is ignored.
        return cast(value if beta == 0 else value + (added if beta == 1 else added * cast(beta, sums.dtype)), out.dtype)

    return compute(out.shape, element)


@lowering("convolution")
def _convolution(
    out: OutputSpec,
    x: Expr,
    weight: Expr,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _: Any,
    groups: int,
) -> Any:
    if len(x.shape) > 4 or isinstance(x, Complex):
        raise InputError("a convolution must be real, and over one or two axes")
    if len(x.shape) == 3:
        x, weight = (_shaped(each, *each.shape[:2], 1, each.shape[2]) for each in (x, weight))
        stride, padding, dilation = [1, *stride], [0, *padding], [1, *dilation]
    window = _pair(stride), _pair(padding), _pair(dilation)
    if transposed:
        sums = transposed_convolution(x, weight, groups, (1, *out.shape[2:])[-2:], *window)
    else:
        sums = IR.conv2d(x, weight, groups, *window)
    return converted(_shaped(IR.biased(sums, bias, 1), *out.shape), out.dtype)


def _pair(values: Any) -> list[int]:
    return [values, values] if isinstance(values, int) else [values[0], values[-1]]


def _pooled(kind: str, out: OutputSpec, x: Expr, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Expr:
    kernel, stride, padding, dilation = map(_pair, (kernel, stride or kernel, padding, dilation))
    reach = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(out.shape[-2:], stride, kernel, dilation, strict=True)]
    fill = cast(tensors.identity(kind, compute_dtype(x.dtype)), x.dtype)
    source = tensors.padded(x, [*[0] * (len(x.shape) - 2), *padding], [*x.shape[:-2], *reach], fill)

    def term(i: Sequence[Size], r: Sequence[Size]) -> Expr:
        return source[(*i[:-2], *(i[axis] * stride[axis] + r[axis] * dilation[axis] for axis in (-2, -1)))]

    return tensors.reduce(kind, out.shape, kernel, term)


@lowering("max_pool2d_with_indices")
def _max_pool(
    out: OutputSpec, x: Expr, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, _: bool = False
) -> Any:
    return (converted(_pooled("max", out, x, kernel, stride, padding, dilation), out.dtype),)


@lowering("avg_pool2d")
def _avg_pool(
    out: OutputSpec,
    x: Expr,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    _: bool = False,
    padded: bool = True,
    divisor: Any = None,
) -> Any:
    if x.dtype not in REALS:
        raise InputError("average pooling needs floats")
    sums = _pooled("sum", out, x, kernel, stride, padding, 1)

    def counted(place: Size, extent: Size, size: int, step: int, pad: int) -> Size:
        low, high = (-pad, extent + pad) if padded else (0, extent)
        return index_atom("clamp", place * step - pad + size, low, high) - index_atom(
            "clamp", place * step - pad, low, high
        )

    def element(*i: Size) -> Any:
        counts = map(counted, i[-2:], x.shape[-2:], *map(_pair, (kernel, stride or kernel, padding)))
        return cast(sums[i] / cast(divisor or math.prod(counts), sums.dtype), out.dtype)

    return compute(out.shape, element)


@lowering(torch_compat.aten_adaptive_avg_pool2d)
def _adaptive_avg_pool(out: OutputSpec, x: Expr, size: Sequence[int]) -> Any:
    if any(extent % count != 0 for extent, count in zip(x.shape[-2:], size, strict=True)):
        raise InputError(
            f"adaptive pooling needs an output size that divides the input's, not {size} of {x.shape[-2:]}"
        )
    windows = _shaped(x, *x.shape[:-2], size[0], x.shape[-2] // size[0], size[1], x.shape[-1] // size[1])
    return converted(_shaped(mean(converted(windows, compute_dtype(x.dtype)), (-3, -1)), *out.shape), out.dtype)


@lowering(torch_compat.aten_scaled_dot_product_flash_attention_for_cpu)
def _attention(
    out: OutputSpec,
    q: Expr,
    k: Expr,
    v: Expr,
    dropout: float = 0,
    causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    if (
        dropout
        or q.dtype == "float64"
        or not all(isinstance(n, int) for x in (q, k, v) for n in (x.shape[1], x.shape[3]))
    ):
        raise InputError("attention needs no dropout, at most 32-bit floats, and fixed numbers of heads and features")
    return (converted(IR.scaled_dot_product(q, k, v, attn_mask, causal, scale), out.dtype),)
