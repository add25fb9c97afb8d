"""This pass matches depthwise convolutions, and those in groups narrower than a vector, as sliding sums.

As matrix products they would leave most lanes idle, so each lane takes a filter and reads its own channels.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple, overload

from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.ir.expressions import (
    Expr,
    Size,
    cast,
    fixed,
    nodes,
    rewrite,
    substitute,
    variable,
    variables_of,
)
from tilewright.search_space.ir.nests import Axes, slot, write
from tilewright.search_space.ir.ranges import narrowed
from tilewright.search_space.ir.simplify import ranges_of, simplify, without_remainders
from tilewright.search_space.passes.fusion import Root
from tilewright.search_space.passes.inlining import Inliner, MustStore

_GROUP_WIDTHS = (1, 2, 4, 8)
_LEAST_FILTERS = 8
# float32 holds every sum of this many products of bytes.
_MOST_TERMS = 2**24 // (255 * 255)
_MOST_REACH = 64


class Slide(NamedTuple):
    """Along one axis, result i reads the inputs i · stride + tap · dilation."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1

    @overload
    def reach(self, results: int) -> int: ...

    @overload
    def reach(self, results: Size) -> Size: ...

    def reach(self, results: Size) -> Size:
        """Return how many inputs this many results read."""
        return (results - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class SlidingSum:
    """A depthwise step. At each point of `axes`, a window's sum of image · weight goes to slot 0 for the `epilogue`.

    Attributes:
        axes: The batch axes, "row", "column", and "n" for the filters.
        down, across: How the window slides along the rows and along the columns.
        group: The number of channels that a filter reads, which is also the number of filters that read them.
        image: The float32 input at the pixel "y", "x", and at channel "c" of the group of filter "n".
        weight: The float32 weight at "n", "c" and the taps "down" and "across".
    """

    axes: Axes
    down: Slide
    across: Slide
    group: int
    image: Expr
    weight: Expr
    epilogue: tuple[Expr, ...]

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.image, self.weight, *self.epilogue


@dataclass(frozen=True)
class Depthwise:
    """A sliding sum as it was matched among a program's tensors.

    Attributes:
        step: The step, which has no epilogue yet and still loads from tensors.
        at: The indices of the sum's own tensor, in the step's variables.
        filters: The axes of that tensor whose indices depend on n.
        channel: The axis of the image's tensor that has the channels.
    """

    step: SlidingSum
    at: tuple[Size, ...]
    filters: tuple[int, ...]
    channel: int


def depthwise_of(tensor: Expr) -> Depthwise | None:
    """Return the tensor as a sliding sum, or None if it is not one."""
    if tensor.op != "reduce" or (tensor.kind, tensor.body.op) != ("sum", "mul"):
        return None
    terms, sides = math.prod(tensor.over), tensor.body.args
    if not isinstance(terms, int) or terms > _MOST_TERMS:
        return None
    if tensor.dtype != "float32" and not (tensor.dtype == "int32" and all(map(_holds_bytes, sides))):
        return None
    return _matched(tensor, *sides) or _matched(tensor, *reversed(sides))


def _holds_bytes(value: Expr) -> bool:
    value = narrowed(value)
    if value.op == "select":
        return _holds_bytes(value.if_true) and _holds_bytes(value.if_false)
    if value.op == "load" and value.tensor.op == "compute":
        return _holds_bytes(value.tensor.body)
    return value.dtype in ("int8", "uint8")


def _matched(tensor: Expr, image: Expr, weight: Expr) -> Depthwise | None:
    """Match a sum of `image` · `weight` as a sliding sum, with the factors in these roles."""
    result_axes, inner = tensors.axes("i", tensor.shape), tensors.axes("r", tensor.over)
    filters = [name for name in result_axes if name in weight.variables]
    load = narrowed(image)
    if load.op != "load" or [name for name in filters if name in image.variables] != filters[:1] or not filters:
        return None
    width = math.prod(result_axes[name] for name in filters[1:])
    count = width * result_axes[filters[0]]
    if len(filters) > 2 or width not in _GROUP_WIDTHS or not isinstance(count, int) or count < _LEAST_FILTERS:
        return None
    n, names = variable("n"), dict[str, Size]()
    names |= dict(zip(filters, (n // width, n % width), strict=False))
    # Each index of the image moves along one axis of the result, and at most one of the sum.
    indices, moving, channel = list(load.indices), [], 0
    for position, index in ((position, index) for position, index in enumerate(indices) if not isinstance(index, int)):
        outputs, taps = ([name for name in axes if name in variables_of(index)] for axes in (result_axes, inner))
        steps = [stride(index, name) for name in (*outputs, *taps)]
        if len(outputs) != 1 or len(taps) > 1 or not all(isinstance(step, int) and step > 0 for step in steps):
            return None
        length = inner[taps[0]] if taps else 1
        if outputs != filters[:1]:
            moving.append((position, outputs[0], taps, Slide(length, *steps)))  # type: ignore[arg-type]
        elif length == width:
            names, channel = names | dict.fromkeys(taps, variable("c")), position
        else:
            return None
    slides = [Slide(), Slide(), *(slide for *_, slide in moving)]
    if max(slide.taps for slide in slides[-2:]) == 1 or any(slide.taps > 1 for slide in slides[:-2]):
        return None
    if any(slide.reach(2) > _MOST_REACH for slide in slides):
        return None
    axes: dict[str, Size] = {"row": 1}
    for (position, output, taps, slide), (name, pixel, tap) in zip(
        reversed(moving), (("column", "x", "across"), ("row", "y", "down")), strict=False
    ):
        indices[position] += variable(pixel) - variable(output) * slide.stride
        indices[position] -= sum(variable(tap_axis) * slide.dilation for tap_axis in taps)
        if output in names or variables_of(indices[position]) != {pixel}:
            return None
        names |= {output: variable(name), **dict.fromkeys(taps, variable(tap))}
        axes[name] = result_axes[output]
    at_pixel = substitute(load.tensor[indices], names)
    if any(name not in names for name, extent in inner.items() if extent != 1):
        return None
    if at_pixel.variables & {*axes, "down", "across"}:
        return None
    batch = {name: extent for name, extent in result_axes.items() if name not in names and extent != 1}
    axes = {**batch, "row": axes["row"], "column": axes["column"], "n": count}
    step = SlidingSum(axes, slides[-2], slides[-1], fixed(width), at_pixel, substitute(weight, names), ())
    at = substitute(tensors.indices("i", tensor.shape), names)
    return Depthwise(step, at, tuple(int(name[1:]) for name in filters), channel)


def sliding_sum(root: Root, matches: dict[Expr, Depthwise], inliner: Inliner) -> SlidingSum | None:
    """Return the step for a root that is pointwise work on one of the matched sums, and else None."""
    tensor, placement, computed = root
    for sums, depthwise in matches.items():
        step, ranges = depthwise.step, ranges_of(depthwise.step.axes)
        if sums != tensor and sums in inliner.placements:
            continue
        indices = _root_indices(tensor, sums, depthwise)
        if indices is None:
            continue
        element = simplify(inliner.element(tensor, indices, computed=computed), ranges)
        loads = [node for node in nodes(element) if node.op == "load"]
        if len(loads) != 1 or without_remainders(loads[0]) != without_remainders(simplify(sums[depthwise.at], ranges)):
            continue
        total = slot(0, "float32")
        known = {loads[0]: cast(total, sums.dtype), cast(loads[0], "float32"): total}
        stored = placement.stored(rewrite(element, lambda node: node, known))
        effect = without_remainders(write(placement.buffer, placement.offset(indices), stored))
        image, weight = (cast(side, "float32") for side in _sides(step, inliner))
        return dataclasses.replace(step, image=image, weight=weight, epilogue=(effect,))
    return None


def own_channel(step: SlidingSum, image: Expr) -> Expr:
    """Return the image at the channel whose index within its group is that of the filter."""
    return without_remainders(substitute(image, {"c": variable("n") % step.group}))


def _root_indices(tensor: Expr, sums: Expr, depthwise: Depthwise) -> list[Size] | None:
    """Return the indices of `tensor` in the step's variables, or None unless it has the sum's shape.

    It may differ from that shape by axes of 1, and by having the filters in one axis.
    """
    if tensor.shape == sums.shape:
        return list(depthwise.at)
    pairs = list(zip(sums.shape, depthwise.at, strict=True))
    pairs[depthwise.filters[0] : depthwise.filters[-1] + 1] = [(depthwise.step.axes["n"], variable("n"))]
    pairs = [pair for pair in pairs if pair[0] != 1]
    if [extent for extent, _ in pairs] != [extent for extent in tensor.shape if extent != 1]:
        return None
    indices = (index for _, index in pairs)
    return [0 if extent == 1 else next(indices) for extent in tensor.shape]


def _sides(step: SlidingSum, inliner: Inliner) -> tuple[Expr, Expr]:
    """Return the inlined image and weight. An image whose channels do not lie side by side must be stored first."""
    others = {name: extent for name, extent in step.axes.items() if name not in ("row", "column")}
    pixels = {"y": step.down.reach(step.axes["row"]), "x": step.across.reach(step.axes["column"])}
    taps = {"n": step.axes["n"], "c": step.group, "down": step.down.taps, "across": step.across.taps}
    image = inliner.inlined(step.image, others | pixels | {"c": step.group})
    weight = without_remainders(inliner.inlined(step.weight, taps))
    for load in (node for node in nodes((image, weight)) if node.op == "load"):
        raise MustStore(load.tensor)
    source = step.image.tensor
    apart = any(stride(access.offset, "n") not in (0, 1) for access in accesses([own_channel(step, image)]))
    if apart and source.op == "compute" and source not in inliner.placements:
        raise MustStore(source)
    return without_remainders(image), weight
