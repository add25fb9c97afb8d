"""Winograd's algorithm F(t × t, 3 × 3), after Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".

A tile of t × t outputs takes (t + 2)² products for each channel and filter, in place of 9t². The input tile and the
filter are evaluated at t + 2 points along each axis, multiplied there, and interpolated. That is three steps, and a
constant stage for the filters.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tilewright.search_space.contraction import Contraction
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.ir.expressions import (
    Expr,
    Size,
    below,
    cast,
    const,
    index_atom,
    nodes,
    rewrite,
    select,
    substitute,
    variable,
)
from tilewright.search_space.ir.fusion import Root
from tilewright.search_space.ir.inlining import Inliner, MustStore
from tilewright.search_space.ir.nests import Nest, Pass, read, slot, write
from tilewright.search_space.ir.simplify import clamped, flatten, ranges_of, simplify, unflatten

# By t: the points are 0, these with both signs, and infinity. Points near 1 and reciprocal to each other keep the
# error small, and these are exact in float32.
POINTS = {4: (Fraction(5, 8), Fraction(3, 2)), 2: (Fraction(1),)}
# With fewer channels or filters, the transforms cost more than they save.
_LEAST_CHANNELS = 16
# Rows of the transformed tensors are this much longer, so that they fall into different sets of the cache.
_SKEW = 16


@dataclass(frozen=True)
class Window:
    """A 3 × 3 convolution of stride 1: the two factors of its term, and the names of its axes."""

    image: Expr
    weight: Expr
    outputs: tuple[str, str]
    offsets: tuple[str, str]
    channel: str
    filter: str


@dataclass(frozen=True)
class Transformed:
    """A convolution as the transform of its input, the products, and the transform of those."""

    steps: tuple[Nest, Contraction, Nest]
    scratch: dict[str, tuple[str, Size]]

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(expression for step in self.steps for expression in step.expressions)


def window_of(tensor: Expr, constants: Collection[str]) -> Window | None:
    """The tensor as such a convolution, if it has constant filters and sums in float32."""
    if tensor.op != "reduce" or (tensor.kind, tensor.dtype, tensor.body.op) != ("sum", "float32", "mul"):
        return None
    own, inner = tensors.axes("i", tensor.shape), tensors.axes("r", tensor.over)
    offsets, channels = ([n for n, e in inner.items() if e != 1 and (e == 3) == wanted] for wanted in (True, False))
    weight, image = sorted(tensor.body.args, key=lambda side: not tensors.is_computed_from(side, constants))
    filters = [name for name in own if name in weight.variables]
    if (len(offsets), len(channels), len(filters)) != (2, 1, 1) or not tensors.is_computed_from(weight, constants):
        return None
    if any(
        node.dtype not in ("float32", "bfloat16") for node in nodes(tensor, into_tensors=True) if node.op == "input"
    ):
        return None

    def slides(output: str, offset: str) -> bool:
        shifted = substitute(image, {output: variable(output) + variable(offset), offset: 0})
        return offset in image.variables and output != filters[0] and bool(shifted == image)

    outputs = [name for offset in offsets for name in own if slides(name, offset)]
    sizes = (inner[channels[0]], own[filters[0]])
    if len(set(outputs)) != 2 or len(outputs) != 2 or filters[0] in image.variables:
        return None
    if not all(isinstance(size, int) and size >= _LEAST_CHANNELS for size in sizes):
        return None
    return Window(image, weight, (outputs[0], outputs[1]), (offsets[0], offsets[1]), channels[0], filters[0])


def transformed(root: Root, windows: dict[Expr, Window], tile: int, inliner: Inliner) -> Transformed | None:
    """The steps for a root that is pointwise work on one of `windows`, and is stored with its filters side by side."""
    tensor, placement, own = root
    for sums, window in windows.items():
        if math.prod(sums.shape) != math.prod(tensor.shape) or (sums != tensor and sums in inliner.placements):
            continue
        at = tensors.indices("i", sums.shape)
        ranges = ranges_of(tensors.axes("i", sums.shape))
        if [n for n in sums.shape if n != 1] == [n for n in tensor.shape if n != 1]:
            moving = (index for index, extent in zip(at, sums.shape, strict=True) if extent != 1)
            place = tuple(0 if extent == 1 else next(moving) for extent in tensor.shape)
        else:  # this does not simplify where an extent is a sum of sizes
            place = simplify(unflatten(flatten(at, sums.shape), tensor.shape), ranges)
        element = simplify(inliner.element(tensor, place, computed=own), ranges)
        effect = write(placement.buffer, placement.offset(place), placement.stored(element))
        along = [stride(access.offset, window.filter) for access in accesses([effect]) if access.write]
        if [node for node in nodes(element) if node.op == "load"] == [sums[at]] and along == [1]:
            epilogue = rewrite(effect, lambda node: node, {sums[at]: slot(0, "float32")})
            return _Steps(sums, window, tile, placement.buffer).made(inliner, epilogue)
    return None


class _Steps:
    """Builds the three steps. The transformed input and the products lie tile by tile, then point by point, then
    channel by channel."""

    def __init__(self, sums: Expr, window: Window, tile: int, name: str) -> None:
        self.window, self.tile, self.side = window, tile, tile + 2
        self.extents = tensors.axes("i", sums.shape) | tensors.axes("r", sums.over)
        self.inputs, self.products = f"{name}.inputs", f"{name}.products"
        own = [name for name in tensors.axes("i", sums.shape) if name != window.filter]
        counts = [
            index_atom("quotient", self.extents[n] + tile - 1, tile) if n in window.outputs else self.extents[n]
            for n in own
        ]
        self.tiles = {f"p{number}": count for number, count in enumerate(counts) if count != 1}
        self.places = dict(zip(own, tensors.indices("p", counts), strict=True))
        self.number, self.lane = flatten(list(self.places.values()), counts), f"p{len(counts)}"

    def made(self, inliner: Inliner, epilogue: Expr) -> Transformed:
        window, count = self.window, math.prod(self.tiles.values())
        channels, filters = self.extents[window.channel], self.extents[window.filter]
        m, point = variable("m"), variable("down") * self.side + variable("across")
        contraction = Contraction(
            {"down": self.side, "across": self.side, "m": count, "n": filters},
            {"k0": channels},
            read(self.inputs, self._offset(m, point, channels) + variable("k0"), "float32"),
            self._filters(inliner),
            "float32",
            (write(self.products, self._offset(m, point, filters) + variable("n"), slot(0, "float32")),),
        )
        sizes = {self.inputs: channels, self.products: filters}
        scratch = {name: ("float32", self._offset(count, 0, length)) for name, length in sizes.items()}
        return Transformed((self._input(inliner, channels), contraction, self._output(epilogue, filters)), scratch)

    def _offset(self, tile: Size, point: Size, length: int) -> Size:
        return tile * (self.side**2 * length + _SKEW) + point * length

    def _pixel(self, down: int, across: int) -> dict[str, Size]:
        steps = zip(self.window.outputs, (down, across), strict=True)
        return self.places | {name: self.places[name] * self.tile + step for name, step in steps}

    def _input(self, inliner: Inliner, channels: int) -> Nest:
        window, axes, lane = self.window, {**self.tiles, self.lane: channels}, variable(self.lane)
        image = substitute(window.image, {**dict.fromkeys(window.offsets, 0), window.channel: lane})
        points = itertools.product(range(self.side), repeat=2)
        pixels = _inlined(inliner, tuple(substitute(image, self._pixel(*point)) for point in points), axes)
        if any(stride(access.offset, self.lane) not in (0, 1) for access in accesses(pixels)):
            for source in (node.tensor for node in nodes(image) if node.op == "load"):
                if source.op == "compute" and source not in inliner.placements:
                    raise MustStore(source)
        values = enumerate(_along_both_axes(functools.partial(_evaluated, POINTS[self.tile]), pixels))
        effects = tuple(write(self.inputs, self._offset(self.number, p, channels) + lane, value) for p, value in values)
        return Nest(axes, (Pass({}, effects),))

    def _filters(self, inliner: Inliner) -> Expr:
        """In float64, so that each value is rounded once."""
        window, points = self.window, _signed(POINTS[self.tile])
        names = {window.filter: variable("n"), window.channel: variable("k0")}
        axes = {"n": self.extents[window.filter], "k0": self.extents[window.channel]}
        taps = (dict(zip(window.offsets, tap, strict=True)) for tap in itertools.product(range(3), repeat=2))
        weights = _inlined(inliner, tuple(substitute(window.weight, names | tap) for tap in taps), axes)

        def evaluated(axis: str, terms: Sequence[Expr]) -> Expr:
            total = []
            for power, term in enumerate(terms):
                factor = const(power == 2, "float64")  # at infinity
                for number, p in reversed(list(enumerate(points))):
                    value = const(p**power / math.prod(p - q for q in points if q != p), "float64")
                    factor = select(below(variable(axis), number + 1), value, factor)
                total.append(factor * cast(term, "float64"))
            return functools.reduce(operator.add, total)

        return cast(evaluated("down", [evaluated("across", weights[row : row + 3]) for row in (0, 3, 6)]), "float32")

    def _output(self, epilogue: Expr, filters: int) -> Nest:
        """A pixel past the image's edge is written onto the last one, which is written after it."""
        axes, lane = {**self.tiles, self.lane: filters}, variable(self.lane)
        offsets = (self._offset(self.number, point, filters) + lane for point in range(self.side**2))
        products = [read(self.products, offset, "float32") for offset in offsets]
        values = _along_both_axes(functools.partial(_interpolated, POINTS[self.tile]), products)
        effects, ranges = [], ranges_of(axes)
        for point, value in zip(itertools.product(range(self.tile), repeat=2), values, strict=True):
            at = {name: clamped(index, self.extents[name], ranges) for name, index in self._pixel(*point).items()}
            effect = simplify(substitute(epilogue, {**at, self.window.filter: lane}), ranges)
            effects.append(rewrite(effect, lambda node: node, {slot(0, "float32"): value}))
        return Nest(axes, (Pass({}, tuple(reversed(effects))),))


def _inlined(inliner: Inliner, values: tuple[Expr, ...], axes: dict[str, Size]) -> tuple[Expr, ...]:
    result: tuple[Expr, ...] = inliner.inlined(values, axes)
    for load in (node for node in nodes(result) if node.op == "load"):
        raise MustStore(load.tensor)
    return result


def _along_both_axes(transform: Callable[[Sequence[Expr]], list[Expr]], square: Sequence[Expr]) -> list[Expr]:
    side = math.isqrt(len(square))
    columns = [transform(square[column::side]) for column in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]


def _signed(points: Sequence[Fraction]) -> list[Fraction]:
    return [Fraction(0), *(sign * point for point in points for sign in (1, -1))]


def _evaluated(positive: Sequence[Fraction], pixels: Sequence[Expr]) -> list[Expr]:
    """For each point, the pixels weighted by the coefficients of the polynomial that vanishes at all others. Opposite
    points share the even and the odd part."""
    points, results = _signed(positive), []
    for point in (*points, None):
        coefficients = [Fraction(1)]
        for root in (other for other in points if other != point):
            coefficients = [
                a - root * b for a, b in zip([Fraction(), *coefficients], [*coefficients, Fraction()], strict=True)
            ]
        parts = []
        for parity in (0, 1):
            if terms := [(c, x) for c, x in list(zip(coefficients, pixels, strict=False))[parity::2] if c]:
                parts.append((lead := terms[-1][0], _sum([(c / lead, x) for c, x in terms])))
        results.append(_sum(parts))
    return results


def _interpolated(positive: Sequence[Fraction], products: Sequence[Expr]) -> list[Expr]:
    first, *pairs, last = products
    count = len(products) - 2
    parts = [
        [join(a, b) for a, b in zip(pairs[::2], pairs[1::2], strict=True)] for join in (operator.add, operator.sub)
    ]
    return [
        _sum(
            [
                *((point**power, part) for point, part in zip(positive, parts[power % 2], strict=True)),
                *[(1, first)] * (power == 0),
                *[(1, last)] * (power == count - 1),
            ]
        )
        for power in range(count)
    ]


def _sum(terms: Sequence[tuple[Any, Expr]]) -> Expr:
    """Of multiples. Those with a factor of 1 come first, so that each of the others takes one multiply-add."""
    multiples = [x if c == 1 else x * float(c) for c, x in sorted(terms, key=lambda term: term[0] != 1)]
    return functools.reduce(operator.add, multiples)
