"""This module lowers matrix products, convolution, pooling and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.aten.reductions import mean
from tilewright.ops.aten.registry import (
    Argument,
    Complex,
    OutputSpec,
    RealOrComplex,
    Value,
    at,
    cast,
    cast_like,
    compute,
    converted,
    each_part,
    lowering,
)
from tilewright.ops.aten.transposed import transposed_convolution
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import REALS, Expr, Size, compute_dtype, index_atom
from tilewright.search_space.ir.library import IR

# A size of a window: one number for both axes, or a number for each.
_PerAxis = int | Sequence[int]


def _product(a: RealOrComplex, b: RealOrComplex) -> RealOrComplex:
    """Return a @ b. A complex product is made of four real ones."""
    if not isinstance(a, Complex):
        return IR.matmul(a, b)
    rr, ii, ri, ir = (
        IR.matmul(x, y) for x, y in ((a.real, b.real), (a.imag, b.imag), (a.real, b.imag), (a.imag, b.real))
    )
    return Complex(
        tensors.compute(rr.shape, lambda *i: rr[i] - ii[i]), tensors.compute(rr.shape, lambda *i: ri[i] + ir[i])
    )


def _reshaped(x: RealOrComplex, *shape: Size) -> RealOrComplex:
    return each_part(lambda part: tensors.reshaped(part, shape), x)


lowering("mm", "bmm", torch_compat.aten_int_mm)(lambda out, a, b: converted(_product(a, b), out.dtype))


@lowering("mv", "dot")
def _with_vector(out: OutputSpec, a: RealOrComplex, b: RealOrComplex) -> Value:
    matrix = a if len(a.shape) == 2 else _reshaped(a, 1, *a.shape)
    return converted(_reshaped(_product(matrix, _reshaped(b, *b.shape, 1)), *out.shape), out.dtype)


@lowering("addmm", "baddbmm")
def _addmm(
    out: OutputSpec, bias: Value, a: RealOrComplex, b: RealOrComplex, *, beta: Argument = 1, alpha: Argument = 1
) -> Value:
    """Lower alpha · (a @ b) + beta · bias. If beta is 0 the bias is not read, so its NaNs do not spread."""
    sums = _product(a, b)

    def element(*i: Size) -> Value:
        value = sums[i] if alpha == 1 else sums[i] * cast_like(alpha, sums)
        if beta != 0:  # with beta = 0, even a NaN in the bias is ignored
            addend = cast_like(at(bias, i), sums)
            value = value + (addend if beta == 1 else addend * cast_like(beta, sums))
        return cast(value, out.dtype)

    return compute(out.shape, element)


@lowering("convolution")
def _convolution(
    out: OutputSpec,
    x: Expr,
    weight: Expr,
    bias: Expr | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
) -> Value:
    """Lower a plain or transposed convolution. One over a single axis becomes one over an image of height 1."""
    if len(x.shape) > 4 or isinstance(x, Complex):
        raise InputError("a convolution must be real, and over one or two axes")
    if len(x.shape) == 3:
        x, weight = (_reshaped(tensor, *tensor.shape[:2], 1, tensor.shape[2]) for tensor in (x, weight))
        stride, padding, dilation = [1, *stride], [0, *padding], [1, *dilation]
    window = _pair(stride), _pair(padding), _pair(dilation)
    if transposed:
        sums = transposed_convolution(x, weight, groups, (1, *out.shape[2:])[-2:], *window)
    else:
        sums = IR.conv2d(x, weight, groups, *window)
    return converted(_reshaped(IR.biased(sums, bias, 1), *out.shape), out.dtype)


def _pair(values: _PerAxis) -> list[int]:
    return [values, values] if isinstance(values, int) else [values[0], values[-1]]


def _pool(
    kind: str, out: OutputSpec, x: Expr, kernel: _PerAxis, stride: _PerAxis, padding: _PerAxis, dilation: _PerAxis
) -> Expr:
    """Reduce each window of the last two axes. The padding holds the reduction's identity."""
    kernel, stride, padding, dilation = map(_pair, (kernel, stride or kernel, padding, dilation))
    reach = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(out.shape[-2:], stride, kernel, dilation, strict=True)]
    fill = cast_like(tensors.identity(kind, compute_dtype(x.dtype)), x)
    source = tensors.padded(x, [*[0] * (len(x.shape) - 2), *padding], [*x.shape[:-2], *reach], fill)

    def term(i: Sequence[Size], r: Sequence[Size]) -> Expr:
        return source[(*i[:-2], *(i[axis] * stride[axis] + r[axis] * dilation[axis] for axis in (-2, -1)))]

    return tensors.reduce(kind, out.shape, kernel, term)


@lowering("max_pool2d_with_indices")
def _max_pool(
    out: OutputSpec,
    x: Expr,
    kernel: _PerAxis,
    stride: _PerAxis = (),
    padding: _PerAxis = 0,
    dilation: _PerAxis = 1,
    _ceil_mode: bool = False,
) -> tuple[Value]:
    return (converted(_pool("max", out, x, kernel, stride, padding, dilation), out.dtype),)


@lowering("avg_pool2d")
def _avg_pool(
    out: OutputSpec,
    x: Expr,
    kernel: _PerAxis,
    stride: _PerAxis = (),
    padding: _PerAxis = 0,
    _ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Value:
    """Lower average pooling. Each sum is divided by `divisor`, or else by its window's size after clipping."""
    if x.dtype not in REALS:
        raise InputError("average pooling needs floats")
    sums = _pool("sum", out, x, kernel, stride, padding, 1)

    def window_size(index: Size, extent: Size, size: int, step: int, pad: int) -> Size:
        low, high = (-pad, extent + pad) if count_include_pad else (0, extent)
        start = index * step - pad
        return index_atom("clamp", start + size, low, high) - index_atom("clamp", start, low, high)

    def element(*i: Size) -> Value:
        counts = map(window_size, i[-2:], x.shape[-2:], *map(_pair, (kernel, stride or kernel, padding)))
        return cast(sums[i] / cast_like(divisor or math.prod(counts), sums), out.dtype)

    return compute(out.shape, element)


@lowering(torch_compat.aten_adaptive_avg_pool2d)
def _adaptive_avg_pool(out: OutputSpec, x: Expr, size: Sequence[int]) -> Value:
    """Lower adaptive average pooling whose windows divide the image evenly, as a reshape and a mean."""
    if any(extent % count != 0 for extent, count in zip(x.shape[-2:], size, strict=True)):
        raise InputError(
            f"adaptive pooling needs an output size that divides the input's, not {size} of {x.shape[-2:]}"
        )
    windows = _reshaped(x, *x.shape[:-2], size[0], x.shape[-2] // size[0], size[1], x.shape[-1] // size[1])
    means = mean(converted(windows, compute_dtype(x.dtype)), (-3, -1))
    return converted(each_part(lambda part: _reshaped(part, *out.shape), means), out.dtype)


@lowering(torch_compat.aten_scaled_dot_product_flash_attention_for_cpu)
def _attention(
    out: OutputSpec,
    q: Expr,
    k: Expr,
    v: Expr,
    dropout: float = 0,
    causal: bool = False,
    *,
    attn_mask: Expr | None = None,
    scale: float | None = None,
) -> tuple[Value]:
    """Lower the attention's result, which is the first of the ATen operator's outputs."""
    if (
        dropout
        or q.dtype == "float64"
        or not all(isinstance(n, int) for x in (q, k, v) for n in (x.shape[1], x.shape[3]))
    ):
        raise InputError("attention needs no dropout, at most 32-bit floats, and fixed numbers of heads and features")
    return (converted(IR.scaled_dot_product(q, k, v, attn_mask, causal, scale), out.dtype),)
