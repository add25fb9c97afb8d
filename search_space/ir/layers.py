"""Matrix products, convolution and attention as tensors, for the named operators and the traced ones alike."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import HALVES, Expr, Size, apply, below, cast, const, select
from tilewright.search_space.ir.tensors import broadcast_at, compute, converted, reduce


def wide(dtype: str) -> str:
    """What sums and chains of steps are computed in."""
    return "float32" if dtype in HALVES else dtype


def activate(name: str, x: Expr) -> Expr:
    if name == "relu":
        return select(x < 0, 0, x)
    if name == "gelu":
        return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)
    if name == "gelu_tanh":
        # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), which does not cancel for negative u.
        scale = -2 * math.sqrt(2 / math.pi)
        return x / (apply("exp", x * (x * x * (scale * 0.044715) + scale)) + 1)
    assert name == "silu"
    return x / (apply("exp", -x) + 1)


def with_epilogue(tensor: Expr, steps: Sequence[str], residual: Expr | None, dtype: str) -> Expr:
    def element(*indices: Size) -> Expr:
        value = tensor[indices]
        for step in steps:
            value = (
                value + cast(residual[indices], value.dtype)
                if residual is not None and step == "residual"
                else activate(step, value)
            )
        return cast(value, dtype)

    return compute(tensor.shape, element)


def matmul(a: Expr, b: Expr) -> Expr:
    """(…, m, k) by (…, k, n), with the same batch axes. The result of halves is float32."""
    a, b = (converted(side, wide(side.dtype)) for side in (a, b))
    return reduce(
        "sum", (*a.shape[:-1], b.shape[-1]), a.shape[-1:], lambda i, r: a[(*i[:-1], r[0])] * b[(*i[:-2], r[0], i[-1])]
    )


def padded(tensor: Expr, before: Sequence[Size], shape: Sequence[Size], fill: Expr | float) -> Expr:
    """`tensor`, moved by `before` within a tensor of `shape`."""

    def element(*indices: Size) -> Expr:
        own = [index - shift for index, shift in zip(indices, before, strict=True)]
        edges = [~below(i, 0) for i, shift in zip(own, before, strict=True) if shift != 0]
        edges += [
            below(i, n) for i, n, shift, size in zip(own, tensor.shape, before, shape, strict=True) if size - shift != n
        ]
        return select(functools.reduce(operator.and_, edges), tensor[own], fill) if edges else tensor[own]

    return compute(shape, element)


def windows(extent: Size, kernel: int, stride: int, padding: int, dilation: int) -> Size:
    return (extent + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def conv2d(
    x: Expr,
    weight: Expr,
    bias: Expr | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
) -> Expr:
    """In torch's order of axes, whatever the operands' strides. The result of halves is float32."""
    (batch, channels, height, width), (filters, per_group, *kernel) = x.shape, weight.shape
    size = list(map(windows, (height, width), kernel, stride, padding, dilation))
    dtype = wide(x.dtype)
    # If the padded image is stored, a product wants its channels last: a window's row is then one run of
    # memory. A depthwise convolution has no product, and keeps its layout.
    order = (0, 2, 3, 1) if channels_last or per_group != 1 or filters != groups else (0, 1, 2, 3)
    shape, before = (batch, channels, height + 2 * padding[0], width + 2 * padding[1]), (0, 0, *padding)
    source = padded(
        converted(tensors.permuted(x, order), dtype), [before[a] for a in order], [shape[a] for a in order], 0
    )
    weight = converted(weight, dtype)

    def term(i: Sequence[Size], r: Sequence[Size]) -> Expr:
        n, group, f, *place = i
        y, x = (place[axis] * stride[axis] + r[axis] * dilation[axis] for axis in range(2))
        at = n, group * per_group + r[2], y, x
        return source[[at[axis] for axis in order]] * weight[group * (filters // groups) + f, r[2], r[0], r[1]]

    sums = reduce("sum", (batch, groups, filters // groups, *size), (*kernel, per_group), term)
    result = tensors.reshaped(sums, (batch, filters, *size))
    return result if bias is None else compute(result.shape, lambda *i: result[i] + cast(bias[i[1]], dtype))


def attention(q: Expr, k: Expr, v: Expr, mask: Expr | None, causal: bool, scale: float | None) -> Expr:
    """As torch's `scaled_dot_product_attention`, on four axes. The result is float32."""

    def bias(*indices: Size) -> Expr:
        assert mask is not None
        value = broadcast_at(mask, indices)
        return select(value, const(0, "float32"), -math.inf) if mask.dtype == "bool" else cast(value, "float32")

    factor = const(q.shape[3] ** -0.5 if scale is None else scale, "float32")
    added = None if mask is None else compute((*q.shape[:3], k.shape[2]), bias)
    q, k, v = (converted(operand, "float32") for operand in (q, k, v))
    return tensors.attention(q, k, v, added, causal, factor)


def attention_in_stages(node: Expr) -> Expr:
    """What an attention node means, with all its scores written out."""
    shape, q, k, v, bias, causal, scale = node.args
    group, keys = q.shape[1] // k.shape[1], k.shape[2]
    sums = reduce(
        "sum", (*shape[:3], keys), q.shape[3:], lambda i, r: q[(*i[:3], r[0])] * k[i[0], i[1] // group, i[3], r[0]]
    )

    def score(*i: Size) -> Expr:
        value = sums[i] * scale if bias is None else sums[i] * scale + bias[i]
        return select(below(i[2], i[3]), -math.inf, value) if causal else value

    scores = compute(sums.shape, score)
    largest = reduce("max", shape[:3], [keys], lambda i, r: scores[(*i, *r)])
    weights = compute(sums.shape, lambda *i: apply("exp", scores[i] - largest[i[:3]]))
    total = reduce("sum", shape[:3], [keys], lambda i, r: weights[(*i, *r)])
    mixed = reduce("sum", shape, [keys], lambda i, r: weights[(*i[:3], *r)] * v[i[0], i[1] // group, r[0], i[3]])
    return compute(shape, lambda *i: select(apply("eq", largest[i[:3]], -math.inf), 0, mixed[i] / total[i[:3]]))
