"""This pass speeds up the padding of an image of a few channels.

A pixel is then less than a vector, but between the borders a whole row is one run of memory.
"""

from __future__ import annotations

from tilewright.search_space.ir.expressions import Expr, Size, nodes, substitute, variable
from tilewright.search_space.ir.nests import Axes, Nest, Pass, merged
from tilewright.search_space.ir.simplify import ranges_of, simplify

_MOST_CHANNELS = 7


def with_borders_apart(nest: Nest) -> Nest:
    """Split a nest that pads a few-channel image of run-time width into a pass for each border and one for the rest.

    Any other nest is returned as it is. One thread takes a whole image, which is a small copy beside the convolution
    that follows.
    """
    if len(nest.passes) != 1 or nest.passes[0].axes or len(nest.axes) < 3:
        return nest
    *_, down, across, channel = nest.axes
    channels = nest.axes[channel]
    if not isinstance(channels, int) or channels > _MOST_CHANNELS or isinstance(nest.axes[across], int):
        return nest
    axes, effects = {name: nest.axes[name] for name in (down, across, channel)}, nest.passes[0].effects
    outer, passes = {name: extent for name, extent in nest.axes.items() if name not in axes}, []

    def part(axis: str, start: Size, length: Size) -> tuple[Axes, tuple[Expr, ...]]:
        part_axes = {**axes, axis: length}
        return part_axes, simplify(
            substitute(effects, {axis: variable(axis) + start}), ranges_of({**outer, **part_axes})
        )

    for axis in (down, across):
        clamps = [node for node in nodes(effects) if node.op == "clamp" and axis in node.variables]
        if len(clamps) != 1:
            continue
        first, length = variable(axis) - clamps[0].value + clamps[0].low, clamps[0].high - clamps[0].low + 1
        rest = axes[axis] - first - length
        if isinstance(first, int) and isinstance(rest, int) and min(first, rest) >= 0:
            passes += [Pass(*part(axis, start, n)) for start, n in ((0, first), (first + length, rest)) if n]
            axes, effects = part(axis, first, length)  # type: ignore[assignment]
    return Nest(outer, (*passes, Pass(*merged(axes, effects)))) if passes else nest
