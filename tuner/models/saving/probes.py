"""The sizes at which a saved model is compared with eager."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import sympy
import torch

from tilewright.capture.ahead_of_time import Captured
from tilewright.capture.examples import Axis, Extents
from tilewright.errors import InputError
from tilewright.graph.facts import value
from tilewright.graph.fake_tensors import expression, is_view

# Every subset of the free sizes is checked at extent 1, so their number is limited.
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
    """Yield extents near `base`, then extents of 1, and then some far ones.

    Args:
        groups: The axes that are resized together.
        graphs: The graph for `base`. The caller appends one wherever a probe finds another path through the model.
        images: The sides of images, which are of no use at a few pixels.
    """
    base, traced = dict(base), graphs[0].extents
    yield Probe(base, needed=True)
    yield Probe({}, needed=True)
    groups = [group for group in groups if not all(isinstance(traced[axis], int) for axis in group)]

    # Each group gets an extent on each of the paths that it is seen to choose between, as odd and even lengths.
    paths = [[base[group[0]]] for group in groups]
    for group, extents in zip(groups, paths, strict=True):
        usual = base[group[0]]
        for extent in sorted({max(usual - 1, 2), usual + 3, 2} - {usual}, reverse=True):
            graphs_before = len(graphs)
            yield Probe(base | dict.fromkeys(group, extent), needed=extent > 2 or group[0] not in images)
            if len(graphs) > graphs_before:
                extents.append(extent)
    combinations = [
        base | {axis: extent for group, extent in zip(groups, chosen, strict=True) for axis in group}
        for chosen in itertools.islice(itertools.product(*paths), _MOST_COMBINED_PATHS)
    ]
    for combination in combinations[1:]:
        yield Probe(combination, needed=True)

    # torch traces as if every size were at least 2, and what follows from that fails first where the others are least.
    unit_groups = [group for group in groups if group[0] not in images]
    least = base | {axis: 2 for group in unit_groups for axis in group}
    for axes in _unions(unit_groups):
        for start in (*combinations, least):
            yield Probe(start | dict.fromkeys(axes, 1), needed=True)
    # The graph may have separate symbols for the axes of one group, and then one of them alone can be 1.
    by_symbol: dict[sympy.Expr | int, list[Axis]] = {}
    for axis in itertools.chain(*unit_groups):
        by_symbol.setdefault(traced[axis], []).append(axis)
    for axes in _unions(list(by_symbol.values())):
        if any(0 < len(axes.intersection(group)) < len(group) for group in unit_groups):
            yield Probe(base | dict.fromkeys(axes, 1), needed=False)

    work = _Work(graphs[0])
    budget = max(_FAR_ELEMENTS, _FAR_FACTOR * work.elements(base))
    for group in groups:
        for far in _far_extents(work, least, group, base[group[0]], budget):
            yield Probe(far, needed=False)


class _Work:
    """Counts the elements that a graph computes at any extents."""

    def __init__(self, captured: Captured) -> None:
        self._symbols = captured.symbols
        # The copies of a repeated call share their fake tensors, so each of those is looked at once.
        calls = [node for node in captured.traced.nodes if node.op == "call_function"]
        counts = Counter(id(value(node)) for node in calls)
        self._shapes: Counter[tuple[sympy.Expr | int, ...]] = Counter()
        for identity, node in {id(value(node)): node for node in calls}.items():
            if isinstance(value(node), torch.Tensor) and not is_view(node):
                self._shapes[tuple(map(expression, value(node).shape))] += counts[identity]

    def elements(self, extents: Extents) -> int:
        numbers = {symbol: sympy.Integer(extents[axis]) for axis, symbol in self._symbols.items()}
        sizes = {size: int(sympy.sympify(size).xreplace(numbers)) for size in set(itertools.chain(*self._shapes))}
        return sum(count * math.prod(sizes[size] for size in shape) for shape, count in self._shapes.items())


def _far_extents(work: _Work, least: Extents, group: Sequence[Axis], extent: int, budget: float) -> list[Extents]:
    """Return large extents of one group: the largest within the budget of elements, a quarter of that, and so on.

    They show a branch that left no guard, because the model skips it while it is traced.
    """
    doublings: list[Extents] = []
    while (extent := 2 * extent + 1) < _FARTHEST_EXTENT:
        extents = {**least, **dict.fromkeys(group, extent)}
        if work.elements(extents) > budget:
            break
        doublings.append(extents)
    return doublings[::-2]


def _unions(groups: Sequence[list[Axis]]) -> Iterator[set[Axis]]:
    """Yield each union of groups. The smallest come first, since a graph for one size of 1 often serves with more."""
    if len(groups) > MOST_FREE_SIZES:
        raise InputError(
            f"the inputs have {len(groups)} free sizes, and the most is {MOST_FREE_SIZES}; name fewer in dynamic"
        )
    for count in range(1, len(groups) + 1):
        yield from (set().union(*chosen) for chosen in itertools.combinations(groups, count))
