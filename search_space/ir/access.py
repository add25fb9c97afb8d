"""Access analysis: along which axis each read and write of a loop nest is contiguous."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.search_space.ir.expressions import (
    Expr,
    Size,
    exact_quotient,
    index_atom,
    nodes,
    polynomial,
    rewrite,
    substitute,
    terms_of,
    variable,
)
from tilewright.search_space.operators.base import DTYPE_BYTES

FIRST_LANE = "first_lane"


@dataclass(frozen=True)
class Access:
    buffer: str
    offset: Size  # in elements
    dtype: str
    write: bool


def accesses(effects: Iterable[Expr]) -> list[Access]:
    found = (node for node in nodes(tuple(effects)) if node.op in ("read", "write"))
    return [Access(node.buffer, node.offset, node.dtype, node.op == "write") for node in found]


def stride(offset: Size, axis: str) -> Size | None:
    """How far a step along `axis` moves the offset, or None if that is not the same everywhere."""
    terms = []
    for atoms, factor in terms_of(offset).items():
        if own := [atom for atom in atoms if axis in atom.variables]:
            others = tuple(atom for atom in atoms if axis not in atom.variables)
            if len(own) > 1 or own[0].op != "var" or any(atom.variables for atom in others):
                return None
            terms.append((others, factor))
    return polynomial(terms)


def tiling(offset: Size, axis: str) -> Size | None:
    """The tile after which a division in the offset steps: (32·p) // 2048 does so once in 64 of p."""
    for node in nodes(offset):
        step = stride(node.left, axis) if node.op in ("quotient", "remainder") else None
        if step is not None and step != 0:
            both_known = isinstance(step, int) and isinstance(node.right, int)
            tile = exact_quotient(node.right, math.gcd(step, node.right) if both_known else step)
            if tile is not None and tile != 1:
                return tile
    return None


def contiguous_axis(access: Access, axes: Iterable[str]) -> tuple[str, Size] | None:
    """The axis along which it steps by one, and the tile after which it does: 1 if no tiling is needed."""
    axes = list(axes)
    for axis in axes:
        if stride(access.offset, axis) == 1:
            return axis, 1
    for atoms, factor in terms_of(access.offset).items():
        if factor == 1 and len(atoms) == 1 and atoms[0].op == "quotient":
            for axis in axes:
                if (tile := tiling(polynomial([(atoms, 1)]), axis)) is not None:
                    return axis, tile
    return None


def _steady_divisions(item: Any, axis: str, lanes: int) -> list[Expr]:
    """The divisions that cannot change within an aligned vector along `axis`."""
    divisions = (n for n in nodes(item) if n.op == "quotient" and isinstance(n.right, int) and axis in n.variables)
    alone = (n for n in divisions if isinstance(step := stride(n.left, axis), int) and n.left == step * variable(axis))
    return [n for n in alone if (step := stride(n.left, axis)) and step > 0 and n.right % (step * lanes) == 0]


def once_a_vector(item: Any, axis: str, lanes: int) -> Any:
    """`item` with those divisions taken at the vector's first place, the variable `FIRST_LANE`."""
    steady = _steady_divisions(item, axis, lanes)
    moved = {n: index_atom("quotient", substitute(n.left, {axis: variable(FIRST_LANE)}), n.right) for n in steady}
    return rewrite(item, lambda node: node, moved) if moved else item


def common_split(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """The coarsest axes that every shape is a grouping of: (12, 2) and (2, 12) share (2, 6, 2)."""
    if len({math.prod(shape) for shape in shapes}) != 1 or 0 in shapes[0]:
        return None
    cuts = sorted({math.prod(shape[:axis]) for shape in shapes for axis in range(len(shape) + 1)})
    if any(later % earlier for earlier, later in itertools.pairwise(cuts)):
        return None
    return tuple(later // earlier for earlier, later in itertools.pairwise(cuts))


def contiguous_bytes(found: Iterable[Access], extents: Mapping[str, int]) -> dict[str, int]:
    """Each axis's score: the bytes that are moved contiguously along it. A write counts twice, since
    a scattered one also reads its lines."""
    scores = dict.fromkeys(extents, 0)
    for access in found:
        if best := contiguous_axis(access, extents):
            scores[best[0]] += moved_bytes(access, extents) * (1 + access.write)
    return scores


def moved_bytes(access: Access, extents: Mapping[str, int]) -> int:
    used = () if isinstance(access.offset, int) else access.offset.variables
    return math.prod(extents.get(axis, 1) for axis in used) * DTYPE_BYTES[access.dtype]
