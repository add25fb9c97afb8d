"""Winograd's algorithm F(t × t, 3 × 3), after Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".

A tile of t × t outputs takes (t + 2)² products for each channel and filter, in place of 9t². The input tile and the
filter are evaluated at t + 2 points along each axis, multiplied there, and interpolated. That is three steps, and a
constant stage for the filters. A fourth step sums directly the rare tiles that this would get wrong: see outliers.py.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tilewright.search_space.contraction import Contraction
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.ir.expressions import (
    Expr,
    Size,
    below,
    cast,
    const,
    fixed,
    index_atom,
    nodes,
    rewrite,
    select,
    substitute,
    variable,
)
from tilewright.search_space.ir.nests import Axes, Nest, Pass, Repair, Table, fold, read, slot, write
from tilewright.search_space.ir.simplify import clamped, flatten, ranges_of, simplify, unflatten
from tilewright.search_space.passes import outliers
from tilewright.search_space.passes import winograd_transforms as transforms
from tilewright.search_space.passes.fusion import Root
from tilewright.search_space.passes.inlining import Inliner, MustStore
from tilewright.search_space.passes.winograd_transforms import POINTS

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
    """A convolution as the transform of its input, the products, the transform of those, and the repair."""

    steps: tuple[Nest, Contraction, Nest, Repair]
    scratch: dict[str, tuple[str, Size]]

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(expression for step in self.steps for expression in step.expressions)


def window_of(tensor: Expr, constants: Collection[str]) -> Window | None:
    """Return the tensor as a `Window` if it is such a convolution, with constant filters and float32 sums."""
    if tensor.op != "reduce" or (tensor.kind, tensor.dtype, tensor.body.op) != ("sum", "float32", "mul"):
        return None
    result_axes, inner = tensors.axes("i", tensor.shape), tensors.axes("r", tensor.over)
    offsets = [name for name, extent in inner.items() if extent == 3]
    channels = [name for name, extent in inner.items() if extent not in (1, 3)]
    weight, image = sorted(tensor.body.args, key=lambda side: not tensors.is_computed_from(side, constants))
    filters = [name for name in result_axes if name in weight.variables]
    if (len(offsets), len(channels), len(filters)) != (2, 1, 1) or not tensors.is_computed_from(weight, constants):
        return None
    if any(
        node.dtype not in ("float32", "bfloat16") for node in nodes(tensor, into_tensors=True) if node.op == "input"
    ):
        return None

    def slides(output: str, offset: str) -> bool:
        shifted = substitute(image, {output: variable(output) + variable(offset), offset: 0})
        return offset in image.variables and output != filters[0] and bool(shifted == image)

    outputs = [name for offset in offsets for name in result_axes if slides(name, offset)]
    sizes = (inner[channels[0]], result_axes[filters[0]])
    if len(set(outputs)) != 2 or len(outputs) != 2 or filters[0] in image.variables:
        return None
    if not all(isinstance(size, int) and size >= _LEAST_CHANNELS for size in sizes):
        return None
    return Window(image, weight, (outputs[0], outputs[1]), (offsets[0], offsets[1]), channels[0], filters[0])


def transformed(root: Root, windows: dict[Expr, Window], tile: int, inliner: Inliner) -> Transformed | None:
    """Return the steps for a root that is pointwise work on one of `windows`, and has its filters side by side."""
    tensor, placement, computed = root
    for sums, window in windows.items():
        if math.prod(sums.shape) != math.prod(tensor.shape) or (sums != tensor and sums in inliner.placements):
            continue
        at = tensors.indices("i", sums.shape)
        ranges = ranges_of(tensors.axes("i", sums.shape))
        if [n for n in sums.shape if n != 1] == [n for n in tensor.shape if n != 1]:
            moving = (index for index, extent in zip(at, sums.shape, strict=True) if extent != 1)
            indices = tuple(0 if extent == 1 else next(moving) for extent in tensor.shape)
        else:  # this does not simplify where an extent is a sum of sizes
            indices = simplify(unflatten(flatten(at, sums.shape), tensor.shape), ranges)
        element = simplify(inliner.element(tensor, indices, computed=computed), ranges)
        effect = write(placement.buffer, placement.offset(indices), placement.stored(element))
        along = [stride(access.offset, window.filter) for access in accesses([effect]) if access.write]
        if [node for node in nodes(element) if node.op == "load"] == [sums[at]] and along == [1]:
            epilogue = rewrite(effect, lambda node: node, {sums[at]: slot(0, "float32")})
            return _Steps(sums, window, tile, placement.buffer, inliner).build(epilogue)
    return None


class _Steps:
    """A builder of the four steps.

    The transformed input and the products lie tile by tile, then point by point, then channel by channel.
    """

    def __init__(self, sums: Expr, window: Window, tile: int, name: str, inliner: Inliner) -> None:
        """Divide the output into tiles, and declare the tables of the taps and of each channel's sum of squares."""
        self.window, self.tile, self.side, self.inliner = window, tile, tile + 2, inliner
        self.extents = tensors.axes("i", sums.shape) | tensors.axes("r", sums.over)
        self.channels, self.filters = fixed(self.extents[window.channel]), fixed(self.extents[window.filter])
        self.inputs, self.products, self.flags = f"{name}.inputs", f"{name}.products", f"{name}.flags"
        outer_axes = [name for name in tensors.axes("i", sums.shape) if name != window.filter]
        counts = [
            index_atom("quotient", self.extents[n] + tile - 1, tile) if n in window.outputs else self.extents[n]
            for n in outer_axes
        ]
        self.tiles = {f"p{number}": count for number, count in enumerate(counts) if count != 1}
        self.count = math.prod(counts)
        self.tile_indices = dict(zip(outer_axes, tensors.indices("p", counts), strict=True))
        self.number, self.lane = flatten(list(self.tile_indices.values()), counts), f"p{len(counts)}"

        down, across = window.offsets
        axes = {down: 3, across: 3, window.channel: self.channels, window.filter: self.filters}
        (weight,) = self._inlined((window.weight,), axes)
        self.taps = Table(f"{name}.taps", axes, {}, weight)
        others = {axis: extent for axis, extent in axes.items() if axis != window.channel}
        self.gains = Table(f"{name}.gains", {window.channel: self.channels}, others, weight * weight)

    def build(self, epilogue: Expr) -> Transformed:
        """Return the four steps, with one matrix product for each point of a tile, and their scratch buffers."""
        m, point = variable("m"), variable("down") * self.side + variable("across")
        contraction = Contraction(
            {"down": self.side, "across": self.side, "m": self.count, "n": self.filters},
            {"k0": self.channels},
            read(self.inputs, self._offset(m, point, self.channels) + variable("k0"), "float32"),
            self._filters(),
            "float32",
            (write(self.products, self._offset(m, point, self.filters) + variable("n"), slot(0, "float32")),),
            tables=(self.taps, self.gains),
        )
        scratch = {
            self.inputs: ("float32", self._offset(self.count, 0, self.channels)),
            self.products: ("float32", self._offset(self.count, 0, self.filters)),
            self.flags: ("bool", self.count),
        }
        return Transformed((self._input(), contraction, self._output(epilogue), self._repair(epilogue)), scratch)

    def _offset(self, tile: Size, point: Size, length: int) -> Size:
        return tile * (self.side**2 * length + _SKEW) + point * length

    def _pixel(self, down: Size, across: Size) -> dict[str, Size]:
        steps = zip(self.window.outputs, (down, across), strict=True)
        return self.tile_indices | {name: self.tile_indices[name] * self.tile + step for name, step in steps}

    def _image(self, down: Size, across: Size, channel: Size) -> Expr:
        """Return a pixel of the tile's input, before it is inlined."""
        window = self.window
        at = {**self._pixel(down, across), **dict.fromkeys(window.offsets, 0), window.channel: channel}
        return substitute(window.image, at)

    def _is_inside(self, down: Size, across: Size) -> Expr:
        """Return whether an output of the tile lies within the image."""
        at = self._pixel(down, across)
        rows, columns = (below(at[name], self.extents[name]) for name in self.window.outputs)
        return rows & columns

    def _input(self) -> Nest:
        """Transform each tile's pixels, and flag the tiles that hold an outlier."""
        inner, channel = {"r0": self.channels}, variable("r0")
        image = tuple(self._image(down, across, channel) for down in range(self.side) for across in range(self.side))
        pixels = self._inlined(image, {**self.tiles, **inner})
        if any(stride(access.offset, "r0") not in (0, 1) for access in accesses(pixels)):
            for source in (node.tensor for node in nodes(image) if node.op == "load"):
                if source.op == "compute" and source not in self.inliner.placements:
                    raise MustStore(source)
        values = transforms.along_both_axes(functools.partial(transforms.evaluated, POINTS[self.tile]), pixels)
        writes = [
            write(self.inputs, self._offset(self.number, point, self.channels) + channel, value)
            for point, value in enumerate(values)
        ]
        folds = outliers.energies(self.tile, pixels, self.gains.at(channel))
        flag = simplify(outliers.is_uneven(self.tile, self._is_inside), ranges_of(self.tiles))
        return Nest(self.tiles, (Pass(inner, (*folds, *writes)), Pass({}, (write(self.flags, self.number, flag),))))

    def _filters(self) -> Expr:
        """Transform the filters in float64, so that each value is rounded once."""
        window, points = self.window, transforms.signed(POINTS[self.tile])
        names = {window.filter: variable("n"), window.channel: variable("k0")}
        taps = (dict(zip(window.offsets, tap, strict=True)) for tap in itertools.product(range(3), repeat=2))
        weights = self._inlined(
            tuple(substitute(window.weight, names | tap) for tap in taps), {"n": self.filters, "k0": self.channels}
        )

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

    def _output(self, epilogue: Expr) -> Nest:
        """Interpolate each tile's products, and finish its outputs."""
        axes, lane = {**self.tiles, self.lane: self.filters}, variable(self.lane)
        offsets = (self._offset(self.number, point, self.filters) + lane for point in range(self.side**2))
        products = [read(self.products, offset, "float32") for offset in offsets]
        values = transforms.along_both_axes(functools.partial(transforms.interpolated, POINTS[self.tile]), products)
        points = itertools.product(range(self.tile), range(self.tile))
        return Nest(axes, (self._finished(epilogue, dict(zip(points, values, strict=True)), axes),))

    def _repair(self, epilogue: Expr) -> Repair:
        """Sum the outputs of the flagged tiles directly, a row of a tile at a time."""
        axes, inner = {**self.tiles, "row": self.tile, self.lane: self.filters}, {"r0": 3, "r1": self.channels}
        row, down, channel, lane = map(variable, ("row", "r0", "r1", self.lane))
        image = tuple(self._image(row + down, across, channel) for across in range(self.side))
        pixels = self._inlined(image, {**self.tiles, "row": self.tile, **inner})
        folds = []
        for column in range(self.tile):
            terms = (pixels[column + across] * self.taps.at(down, across, channel, lane) for across in range(3))
            folds.append(fold(column, "sum", functools.reduce(operator.add, terms)))
        sums: dict[tuple[Size, Size], Expr] = {(row, column): slot(column, "float32") for column in range(self.tile)}
        passes = Pass(inner, tuple(folds)), self._finished(epilogue, sums, axes)
        condition = read(self.flags, self.number, "bool") & self._is_inside(row, 0)
        return Repair(axes, passes, simplify(condition, ranges_of(axes)), self.flags, self.count)

    def _finished(self, epilogue: Expr, sums: Mapping[tuple[Size, Size], Expr], axes: Axes) -> Pass:
        """Return the pass that applies the epilogue to `sums`, which are by row and column within a tile.

        A pixel past the image's edge is written onto the last one, which is written after it.
        """
        effects, ranges = [], ranges_of(axes)
        for point, value in sums.items():
            at = {name: clamped(index, self.extents[name], ranges) for name, index in self._pixel(*point).items()}
            effect = simplify(substitute(epilogue, {**at, self.window.filter: variable(self.lane)}), ranges)
            effects.append(rewrite(effect, lambda node: node, {slot(0, "float32"): value}))
        return Pass({}, tuple(reversed(effects)))

    def _inlined(self, values: tuple[Expr, ...], axes: Axes) -> tuple[Expr, ...]:
        """Inline the values, and raise `MustStore` for any reduction that they read."""
        result = self.inliner.inlined(values, axes)
        for load in (node for node in nodes(result) if node.op == "load"):
            raise MustStore(load.tensor)
        return result
