"""The sizes at which a saved model is compared with eager."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tilewright.errors import InputError
from tilewright.frontend.saving.examples import Axis, Extents

# Each set of them is checked at extent 1.
MOST_FREE_SIZES = 8


def probes(
    base: Extents, groups: Sequence[list[Axis]], traced: Mapping[Axis, Any], images: Collection[Axis]
) -> Iterator[tuple[Extents, bool]]:
    """Extents near `base`, each with whether the model must run there if eager does.

    Args:
        groups: The axes that are resized together.
        traced: What tracing made of each axis: a number, or an expression that tells which must agree.
        images: The sides of images, which are of no use at a few pixels.
    """
    base = dict(base)
    yield from ((base, True), ({}, True))
    groups = [group for group in groups if not all(isinstance(traced[axis], int) for axis in group)]
    for group in groups:
        for extent in sorted({max(base[group[0]] - 1, 2), base[group[0]] + 3, 2} - {base[group[0]]}, reverse=True):
            yield base | dict.fromkeys(group, extent), extent > 2 or group[0] not in images
    groups = [group for group in groups if group[0] not in images]
    # torch traces as if every size were at least 2, and what follows from that fails first where the others are least.
    least = base | {axis: 2 for group in groups for axis in group}
    for axes in _unions(groups):
        yield from ((others | dict.fromkeys(axes, 1), True) for others in (base, least)[: 1 + (least != base)])
    by_symbol: dict[Any, list[Axis]] = {}
    for axis in (axis for group in groups for axis in group):
        by_symbol.setdefault(traced[axis], []).append(axis)
    for axes in _unions(list(by_symbol.values())):
        if any(0 < len(axes.intersection(group)) < len(group) for group in groups):
            yield base | dict.fromkeys(axes, 1), False


def _unions(groups: Sequence[list[Axis]]) -> Iterator[set[Axis]]:
    """The smallest first, since a graph for one size of 1 often serves with more."""
    if len(groups) > MOST_FREE_SIZES:
        raise InputError(
            f"the inputs have {len(groups)} free sizes, and the most is {MOST_FREE_SIZES}; name fewer in dynamic"
        )
    for count in range(1, len(groups) + 1):
        yield from (set().union(*chosen) for chosen in itertools.combinations(groups, count))
