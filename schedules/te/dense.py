"""Matrix products, convolution, attention and the steps of an epilogue. All tensors of one call have one dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from tvm import te, tirx

from tilewright.search_space.ir.tensors import AFTER_CACHE

# A function that makes a constant of the dtype that an activation is computed in.
_Constant: TypeAlias = Callable[[float], tirx.Expr]

_NORMAL_SERIES = (
    0.397870354,
    -6.45545028e-2,
    8.7637247e-3,
    -8.1219328e-4,
    4.77643946e-5,
    -1.58884915e-6,
    2.25885845e-8,
)


def matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """Multiply (…, m, k) by (…, k, n)."""
    k = te.reduce_axis((0, a.shape[-1]), "k")

    def element(*i: tirx.Expr) -> tirx.Expr:
        *batch, m, n = i
        return te.sum(a(*batch, m, k) * b(*batch, k, n), axis=k)

    return te.compute((*a.shape[:-1], b.shape[-1]), element, "product")


def conv2d(x: te.Tensor, weight: te.Tensor, groups: tirx.Expr, filters: tirx.Expr, *window: tirx.Expr) -> te.Tensor:
    """Convolve `x` with `weight`, both in torch's order of axes.

    Each group has `filters`. `window` is the stride, the padding and the dilation, each down and across.
    """
    (batch, channels, *image), (_, inputs, *kernel) = x.shape, weight.shape
    stride, padding, dilation = window[:2], window[2:4], window[4:]
    frame = [image[axis] + 2 * padding[axis] for axis in range(2)]
    size = [(frame[axis] - dilation[axis] * (kernel[axis] - 1) - 1) // stride[axis] + 1 for axis in range(2)]

    def framed(n: tirx.Expr, c: tirx.Expr, row: tirx.Expr, column: tirx.Expr) -> tirx.Expr:
        row, column = row - padding[0], column - padding[1]
        inside = tirx.all(row >= 0, row < image[0], column >= 0, column < image[1])
        return tirx.if_then_else(inside, x[n, c, row, column], tirx.const(0, x.dtype))

    def element(n: tirx.Expr, group: tirx.Expr, f: tirx.Expr, row: tirx.Expr, column: tirx.Expr) -> tirx.Expr:
        at = row * stride[0] + down * dilation[0], column * stride[1] + across * dilation[1]
        term = padded(n, group * inputs + c, *at) * weight[group * filters + f, c, down, across]
        return te.sum(term, axis=[down, across, c])

    padded = te.compute((batch, channels, *frame), framed, "padded")
    down, across, c = (te.reduce_axis((0, n), name) for n, name in zip((*kernel, inputs), "yxc", strict=True))
    sums = te.compute((batch, groups, filters, *size), element, "product")
    shape = (batch, groups * filters, *size)
    return te.compute(shape, lambda n, f, row, column: sums[n, f // filters, f % filters, row, column], "filtered")


def framed(x: te.Tensor, fill: te.Tensor, down: tirx.Expr, across: tirx.Expr) -> te.Tensor:
    """Pad images with a border, in which each channel has its own value from `fill`."""
    batch, channels, height, width = x.shape

    def element(n: tirx.Expr, c: tirx.Expr, row: tirx.Expr, column: tirx.Expr) -> tirx.Expr:
        row, column = row - down, column - across
        inside = tirx.all(row >= 0, row < height, column >= 0, column < width)
        return tirx.if_then_else(inside, x[n, c, row, column], fill[c])

    return te.compute((batch, channels, height + 2 * down, width + 2 * across), element, "framed")


def attention(q: te.Tensor, k: te.Tensor, v: te.Tensor, bias: te.Tensor | None, causal: int, scale: float) -> te.Tensor:
    """Return softmax(scale · q·kᵀ + bias)·v, over tensors of (batch, heads, length, depth).

    k and v may have fewer heads. A causal query sees the keys up to its own number, and one that sees none gives zeros.
    With `AFTER_CACHE`, queries and keys are both numbered from the end.
    """
    cached = k.shape[2] - q.shape[2] if causal == AFTER_CACHE else 0
    group, rows, unseen = q.shape[1] // k.shape[1], q.shape[:3], tirx.const(-math.inf, q.dtype)
    d, j0, j1, j2 = (te.reduce_axis((0, n), "r") for n in (q.shape[3], *[k.shape[2]] * 3))

    def score(b: tirx.Expr, h: tirx.Expr, i: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
        value = sums[b, h, i, j] * scale if bias is None else sums[b, h, i, j] * scale + bias[b, h, i, j]
        return tirx.Select(i + cached < j, unseen, value) if causal else value

    def result(b: tirx.Expr, h: tirx.Expr, i: tirx.Expr, o: tirx.Expr) -> tirx.Expr:
        return tirx.Select(total[b, h, i] == 0, tirx.const(0, q.dtype), mixed[b, h, i, o] / total[b, h, i])

    shape = (*rows, k.shape[2])
    sums = te.compute(shape, lambda b, h, i, j: te.sum(q[b, h, i, d] * k[b, h // group, j, d], d), "product")
    scores = te.compute(shape, score, "scores")
    largest = te.compute(rows, lambda b, h, i: te.max(scores[b, h, i, j0], j0), "largest")  # at least the least float
    weights = te.compute(shape, lambda b, h, i, j: te.exp(scores[b, h, i, j] - largest[b, h, i]), "weights")
    total = te.compute(rows, lambda b, h, i: te.sum(weights[b, h, i, j1], j1), "total")
    shape = (*rows, v.shape[3])
    mixed = te.compute(shape, lambda b, h, i, o: te.sum(weights[b, h, i, j2] * v[b, h // group, j2, o], j2), "mixed")
    return te.compute(shape, result, "attention")


def mask_bias(mask: te.Tensor) -> te.Tensor:
    """Return what a boolean mask adds to the scores: 0 where it is true, and else −∞."""
    seen, unseen = tirx.const(0, "float32"), tirx.const(-math.inf, "float32")
    return te.compute(mask.shape, lambda *i: tirx.Select(mask(*i), seen, unseen), "mask_bias")


def add(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return te.compute(a.shape, lambda *i: a(*i) + b(*i), "add")


def multiply(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    return te.compute(a.shape, lambda *i: a(*i) * b(*i), "multiply")


def saturate(x: te.Tensor, lowest: te.Tensor, highest: te.Tensor) -> te.Tensor:
    """Clamp `x` between two tensors. A NaN becomes `lowest`."""

    def element(*i: tirx.Expr) -> tirx.Expr:
        raised = tirx.Select(lowest(*i) < x(*i), x(*i), lowest(*i))
        return tirx.Select(raised < highest(*i), raised, highest(*i))

    return te.compute(x.shape, element, "saturate")


def at_least(x: te.Tensor, lowest: te.Tensor) -> te.Tensor:
    """Raise `x` to `lowest`. A NaN stays a NaN."""
    return te.compute(x.shape, lambda *i: tirx.Select(x(*i) < lowest(*i), lowest(*i), x(*i)), "at_least")


def at_most(x: te.Tensor, highest: te.Tensor) -> te.Tensor:
    """Lower `x` to `highest`. A NaN stays a NaN."""
    return te.compute(x.shape, lambda *i: tirx.Select(highest(*i) < x(*i), highest(*i), x(*i)), "at_most")


def _activation(formula: Callable[[tirx.Expr, _Constant], tirx.Expr]) -> Callable[[te.Tensor], te.Tensor]:
    """Turn `formula(x, c)` into a function of a tensor. `x` is an element, and `c` makes a constant of its dtype."""
    return lambda x: te.compute(x.shape, lambda *i: formula(x(*i), lambda n: tirx.const(n, x.dtype)), formula.__name__)


@_activation
def relu(x: tirx.Expr, c: _Constant) -> tirx.Expr:
    return tirx.Select(x < c(0), c(0), x)  # max(NaN, 0) would be 0


@_activation
def gelu(x: tirx.Expr, c: _Constant) -> tirx.Expr:
    return x * c(0.5) * (te.erf(x * c(math.sqrt(0.5))) + c(1))


@_activation
def gelu_coarse(x: tirx.Expr, c: _Constant) -> tirx.Expr:
    """Approximate GELU to within 2e-4 in half the instructions, for a result that is rounded to a byte.

    The series is a minimax fit of the normal distribution, which reaches 0 and 1 at ∓4.
    """
    near = _clamped(x, c(-4), c(4))
    series = c(_NORMAL_SERIES[-1])
    for coefficient in reversed(_NORMAL_SERIES[:-1]):
        series = series * (near * near) + c(coefficient)
    return x * (series * near + c(0.5))


@_activation
def gelu_tanh(x: tirx.Expr, c: _Constant) -> tirx.Expr:
    """Compute GELU's tanh form as x / (1 + exp(−2u)), which unlike 1 + tanh(u) does not cancel for negative u."""
    scale = -2 * math.sqrt(2 / math.pi)
    return x / (te.exp(x * (x * x * c(scale * 0.044715) + c(scale))) + c(1))


@_activation
def silu(x: tirx.Expr, c: _Constant) -> tirx.Expr:
    return x / (te.exp(x * c(-1)) + c(1))


@_activation
def relu6(x: tirx.Expr, c: _Constant) -> tirx.Expr:
    return _clamped(x, c(0), c(6))


@_activation
def hardswish(x: tirx.Expr, c: _Constant) -> tirx.Expr:
    return x * _clamped(x + c(3), c(0), c(6)) * c(1 / 6)


def _clamped(x: tirx.Expr, low: tirx.Expr, high: tirx.Expr) -> tirx.Expr:
    """Clamp a value. A NaN stays a NaN."""
    raised = tirx.Select(x < low, low, x)
    return tirx.Select(high < raised, high, raised)
