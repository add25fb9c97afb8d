"""The sizes at which a saved model is compared with eager."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from tilewright.capture.ahead_of_time import Captured
from tilewright.capture.examples import Axis, Extents
from tilewright.errors import InputError
from tilewright.graph.facts import value
from tilewright.graph.fake_tensors import expression, is_view

# Each set of them is checked at extent 1.
MOST_FREE_SIZES = 8
_MOST_COMBINED_PATHS = 16
_FARTHEST_EXTENT = 10_000
# A far probe may compute this many elements, or this many times the example's if that is more.
_FAR_ELEMENTS, _FAR_FACTOR = 1 << 25, 2.5


class Probe(NamedTuple):
    """Extents to compare at. If the probe is `needed`, the saved model must run there, provided that eager does."""

    extents: Extents
    needed: bool


def probes(
    base: Extents, groups: Sequence[list[Axis]], graphs: Sequence[Captured], images: Collection[Axis]
) -> Iterator[Probe]:
    """Yield extents near `base`, those of 1, and some far ones.

    Args:
        groups: The axes that are resized together.
        graphs: The graph for `base`. The caller appends one wherever a probe finds another path through the model.
        images: The sides of images, which are of no use at a few pixels.
    """
    base, traced = dict(base), graphs[0].extents
    yield from (Probe(base, True), Probe({}, True))
    groups = [group for group in groups if not all(isinstance(traced[axis], int) for axis in group)]
    # For each group, an extent on each of the paths that it was seen to choose between, as odd and even lengths.
    paths = [[base[group[0]]] for group in groups]
    for group, extents in zip(groups, paths, strict=True):
        for extent in sorted({max(base[group[0]] - 1, 2), base[group[0]] + 3, 2} - {base[group[0]]}, reverse=True):
            known = len(graphs)
            yield Probe(base | dict.fromkeys(group, extent), extent > 2 or group[0] not in images)
            if len(graphs) > known:
                extents.append(extent)
    others = [group for group in groups if group[0] not in images]
    # torch traces as if every size were at least 2, and what follows from that fails first where the others are least.
    least = base | {axis: 2 for group in others for axis in group}
    starts = [
        base | {axis: extent for group, extent in zip(groups, chosen, strict=True) for axis in group}
        for chosen in itertools.islice(itertools.product(*paths), _MOST_COMBINED_PATHS)
    ]
    yield from (Probe(start, True) for start in starts[1:])
    for axes in _unions(others):
        yield from (Probe(start | dict.fromkeys(axes, 1), True) for start in (*starts, least))
    by_symbol: dict[Any, list[Axis]] = {}
    for axis in (axis for group in others for axis in group):
        by_symbol.setdefault(traced[axis], []).append(axis)
    for axes in _unions(list(by_symbol.values())):
        if any(0 < len(axes.intersection(group)) < len(group) for group in others):
            yield Probe(base | dict.fromkeys(axes, 1), False)
    budget = max(_FAR_ELEMENTS, _FAR_FACTOR * _elements(graphs[0], base))
    for group in groups:
        yield from (Probe(far, False) for far in _far(graphs[0], least, group, base[group[0]], budget))


def _far(graph: Captured, least: Extents, group: Sequence[Axis], extent: int, budget: float) -> list[Extents]:
    """Return ever larger extents of one group, as far as the budget of elements allows.

    They show a branch that left no guard, because the model skips it while it is traced.
    """
    found: list[Extents] = []
    while (extent := 2 * extent + 1) < _FARTHEST_EXTENT:
        if _elements(graph, extents := {**least, **dict.fromkeys(group, extent)}) > budget:
            break
        found.append(extents)
    return found[::-2]


def _elements(graph: Captured, extents: Extents) -> int:
    """Count the elements that the graph computes at these extents."""
    numbers = {symbol: sympy.Integer(extents[axis]) for axis, symbol in graph.symbols.items()}
    nodes = (node for node in graph.aten.graph.nodes if node.op == "call_function" and not is_view(node))
    shapes = [list(map(expression, value(node).shape)) for node in nodes if isinstance(value(node), torch.Tensor)]
    sizes = {size: int(sympy.sympify(size).xreplace(numbers)) for size in {size for shape in shapes for size in shape}}
    return sum(math.prod(sizes[size] for size in shape) for shape in shapes)


def _unions(groups: Sequence[list[Axis]]) -> Iterator[set[Axis]]:
    """The smallest first, since a graph for one size of 1 often serves with more."""
    if len(groups) > MOST_FREE_SIZES:
        raise InputError(
            f"the inputs have {len(groups)} free sizes, and the most is {MOST_FREE_SIZES}; name fewer in dynamic"
        )
    for count in range(1, len(groups) + 1):
        yield from (set().union(*chosen) for chosen in itertools.combinations(groups, count))
