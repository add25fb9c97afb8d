"""This module lowers transposed convolution, in which each pixel adds a window of products to the output."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import Expr, Size, below, fixed, select
from tilewright.search_space.ir.library import IR

# An output's terms are written out if there are at most this many, and are otherwise a reduction.
_MOST_UNROLLED = 16


@dataclass(frozen=True)
class _Axis:
    """An axis of the image. Tap t of pixel p lands on the output p · stride + t · dilation − padding."""

    pixels: Size
    taps: Size
    stride: int
    padding: int
    dilation: int

    @property
    def terms(self) -> Size:
        """The most taps that can land on one output. With a dilation, each tap is tried."""
        return -(-self.taps // self.stride) if self.dilation == 1 else self.taps

    def source(self, output: Size, term: Size) -> tuple[Size, Size, Expr]:
        """Return the pixel and the tap of one of an output's terms, and whether that term exists."""
        position = output + self.padding
        if self.dilation == 1:
            pixel, tap = position // self.stride - term, position % self.stride + term * self.stride
            lands = below(tap, self.taps)
        else:
            pixel, tap = (position - term * self.dilation) // self.stride, term
            lands = below((position - term * self.dilation) % self.stride, 1)
        return pixel, tap, lands & ~below(pixel, 0) & below(pixel, self.pixels)


def transposed_convolution(
    x: Expr,
    weight: Expr,
    groups: int,
    extents: Sequence[Size],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Expr:
    """Return the sums, in the dtype that they are accumulated in. `extents` are the output's height and width."""
    axes = list(map(_Axis, x.shape[2:], weight.shape[2:], stride, padding, dilation))
    if all(axis.stride == 1 for axis in axes):
        return _as_plain(x, weight, groups, extents, axes)
    products = _products(IR.widened(x), IR.widened(weight), groups)
    filters = weight.shape[1]

    def term(indices: Sequence[Size], terms: Sequence[Size]) -> Expr:
        image, feature, *outputs = indices
        pixels, taps, exists = zip(*map(_Axis.source, axes, outputs, terms), strict=True)
        return select(
            exists[0] & exists[1], products[(feature // filters, image, *pixels, *taps, feature % filters)], 0
        )

    def unrolled(*indices: Size) -> Expr:
        return functools.reduce(operator.add, (term(indices, t) for t in itertools.product(*map(range, counts))))

    shape, counts = (x.shape[0], groups * filters, *extents), [fixed(axis.terms) for axis in axes]
    if math.prod(counts) <= _MOST_UNROLLED:
        return tensors.compute(shape, unrolled)
    return tensors.reduce("sum", shape, counts, term)


def _as_plain(x: Expr, weight: Expr, groups: int, extents: Sequence[Size], axes: Sequence[_Axis]) -> Expr:
    """Compute a transposed convolution of stride 1 as a plain one of a padded image with flipped filters.

    That makes the algorithms of plain convolution available to it.
    """
    channels, filters, *window = weight.shape
    channels //= groups

    def tap(feature: Size, channel: Size, row: Size, column: Size) -> Expr:
        flipped = window[0] - 1 - row, window[1] - 1 - column
        return weight[(feature // filters * channels + channel, feature % filters, *flipped)]

    spans = [axis.dilation * (axis.taps - 1) for axis in axes]
    before = [span - axis.padding for span, axis in zip(spans, axes, strict=True)]
    image = tensors.padded(x, [0, 0, *before], [*x.shape[:2], *map(operator.add, extents, spans)], 0)
    taps = tensors.compute([groups * filters, channels, *window], tap)
    sums: Expr = IR.conv2d(image, taps, groups, [1, 1], [0, 0], [axis.dilation for axis in axes])
    return sums


def _products(x: Expr, weight: Expr, groups: int) -> Expr:
    """Multiply each pixel by each tap. The axes are group, image, row, column, tap row, tap column and filter."""
    channels, filters, *window = weight.shape
    channels //= groups

    def term(indices: Sequence[Size], inner: Sequence[Size]) -> Expr:
        group, image, row, column, down, across, feature = indices
        channel = group * channels + inner[0]
        return x[image, channel, row, column] * weight[channel, feature, down, across]

    return tensors.reduce("sum", (groups, x.shape[0], *x.shape[2:], *window, filters), [channels], term)
