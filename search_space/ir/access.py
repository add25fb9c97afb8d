"""Access analysis finds the axis along which each read and write of a loop nest is contiguous."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.search_space.ir.expressions import (
    Expr,
    Size,
    Tree,
    exact_quotient,
    index_atom,
    nodes,
    polynomial,
    rewrite,
    substitute,
    terms_of,
    variable,
)
from tilewright.search_space.specs import DTYPE_BYTES

# The name of the variable that holds the index of a vector's first lane.
FIRST_LANE = "first_lane"


@dataclass(frozen=True)
class Access:
    """An access is one read or write of a buffer."""

    """One read or write of a buffer."""
    buffer: str
    offset: Size  # in elements
    dtype: str
    write: bool


def accesses(effects: Iterable[Expr]) -> list[Access]:
    """Return every read and write in the effects."""
    memory_nodes = (node for node in nodes(tuple(effects)) if node.op in ("read", "write"))
    return [Access(node.buffer, node.offset, node.dtype, node.op == "write") for node in memory_nodes]


def stride(offset: Size, axis: str) -> Size | None:
    """Return how far a step along `axis` moves the offset, or None if that is not the same everywhere."""
    terms = []
    for atoms, factor in terms_of(offset).items():
        if along_axis := [atom for atom in atoms if axis in atom.variables]:
            others = tuple(atom for atom in atoms if axis not in atom.variables)
            if len(along_axis) > 1 or along_axis[0].op != "var" or any(atom.variables for atom in others):
                return None
            terms.append((others, factor))
    return polynomial(terms)


def tiling(offset: Size | Expr, axis: str) -> Size | None:
    """Return the number of steps along `axis` after which a division in the offset changes, or None if none does.

    For example, (32·p) // 2048 changes once in 64 values of p.
    """
    for node in nodes(offset):
        step = stride(node.left, axis) if node.op in ("quotient", "remainder") else None
        if step is not None and step != 0:
            if isinstance(step, int) and isinstance(node.right, int):
                step = math.gcd(step, node.right)
            tile = exact_quotient(node.right, step)
            if tile is not None and tile != 1:
                return tile
    return None


def contiguous_axis(access: Access, axes: Iterable[str]) -> tuple[str, Size] | None:
    """Return the axis along which the access moves by one element, and the number of steps that such a move takes.

    That number is 1 for a plain contiguous axis. The result is None if no axis is contiguous.
    """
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


def _steady_divisions(item: object, axis: str, lanes: int) -> list[Expr]:
    """Return the divisions whose result cannot change within an aligned vector along `axis`."""
    steady = []
    for node in nodes(item):
        if node.op != "quotient" or not isinstance(node.right, int) or axis not in node.variables:
            continue
        step = stride(node.left, axis)
        if (
            isinstance(step, int)
            and step > 0
            and node.left == step * variable(axis)
            and node.right % (step * lanes) == 0
        ):
            steady.append(node)
    return steady


def once_a_vector(item: Tree, axis: str, lanes: int) -> Tree:
    """Rewrite the divisions that are the same in all lanes of a vector to use `FIRST_LANE`, so that they are scalar."""
    steady = _steady_divisions(item, axis, lanes)
    scalar = {n: index_atom("quotient", substitute(n.left, {axis: variable(FIRST_LANE)}), n.right) for n in steady}
    return rewrite(item, lambda node: node, scalar) if scalar else item


def common_split(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """Return the coarsest shape whose axes can be merged into each of `shapes`, or None if there is none.

    For example, (12, 2) and (2, 12) share (2, 6, 2).
    """
    if len({math.prod(shape) for shape in shapes}) != 1 or 0 in shapes[0]:
        return None
    cuts = sorted({math.prod(shape[:axis]) for shape in shapes for axis in range(len(shape) + 1)})
    if any(later % earlier for earlier, later in itertools.pairwise(cuts)):
        return None
    return tuple(later // earlier for earlier, later in itertools.pairwise(cuts))


def contiguous_bytes(all_accesses: Iterable[Access], extents: Mapping[str, int]) -> dict[str, int]:
    """Return, for each axis, the bytes that are moved contiguously along it.

    A write counts twice, since a scattered write also reads its cache lines.
    """
    scores = dict.fromkeys(extents, 0)
    for access in all_accesses:
        if best := contiguous_axis(access, extents):
            scores[best[0]] += moved_bytes(access, extents) * (2 if access.write else 1)
    return scores


def moved_bytes(access: Access, extents: Mapping[str, int]) -> int:
    """Return the bytes that an access touches over all the axes that its offset depends on."""
    used = () if isinstance(access.offset, int) else access.offset.variables
    return math.prod(extents.get(axis, 1) for axis in used) * DTYPE_BYTES[access.dtype]
