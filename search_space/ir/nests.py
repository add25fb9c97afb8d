"""Loop nests: a program's work on shared pointwise and reduction axes, as flat reads and writes.

An effect is `write(buffer, offset, value)`, or `fold(slot, kind, value)`, which reduces into a slot. A slot
has one value for each point of the pointwise axes, and later passes read it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.search_space.ir.access import accesses, stride, tiling
from tilewright.search_space.ir.expressions import (
    Expr,
    Size,
    SizeEstimate,
    Tree,
    exact_quotient,
    fixed,
    nodes,
    substitute,
    variable,
)
from tilewright.search_space.ir.simplify import flatten, ranges_of, simplify, without_remainders
from tilewright.search_space.ir.tensors import AFTER_CACHE

Axes = Mapping[str, Size]  # extents, outermost first
# A variable that stands for all of a nest's pointwise axes.
EVERY_POINT = "@"


def read(buffer: str, offset: Size, dtype: str) -> Expr:
    return Expr("read", dtype, buffer, offset)


def write(buffer: str, offset: Size, value: Expr) -> Expr:
    return Expr("write", value.dtype, buffer, offset, value)


def slot(number: int, dtype: str) -> Expr:
    """Return a read of the slot of this number."""
    return Expr("slot", dtype, number, variable(EVERY_POINT))


def fold(number: int, kind: str, value: Expr) -> Expr:
    """Return the effect that reduces `value` into a slot. The kind is a reduction, or "set", which stores the value."""
    return Expr("fold", value.dtype, number, kind, value)


@dataclass(frozen=True)
class Pass:
    """A pass is one loop over reduction axes (there may be none), whose body has these effects."""

    axes: Axes
    effects: tuple[Expr, ...]


@dataclass(frozen=True)
class Nest:
    """A loop nest, which runs its passes in order at each point of the pointwise `axes`."""

    axes: Axes
    passes: tuple[Pass, ...]

    @property
    def effects(self) -> tuple[Expr, ...]:
        return tuple(effect for nest_pass in self.passes for effect in nest_pass.effects)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.effects


@dataclass(frozen=True)
class Repair(Nest):
    """A nest that overwrites a few results of an earlier step, and in most calls none. Vectors run along its last axis.

    Attributes:
        condition: The condition under which a point is computed. It does not depend on the last axis.
        flags: The name of a buffer of `flag_count` booleans. While all are false, so is the condition.
    """

    condition: Expr
    flags: str
    flag_count: Size

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *self.effects, self.condition


@dataclass(frozen=True)
class Table:
    """A dense float32 buffer that depends on constants alone.

    At each point of `axes` it holds the sum of `value` over the axes `summed`, of which there may be none.
    """

    buffer: str
    axes: Axes
    summed: Axes
    value: Expr

    @property
    def elements(self) -> int:
        return fixed(math.prod(self.axes.values()))

    def at(self, *indices: Size) -> Expr:
        """Return a read of one element."""
        return read(self.buffer, flatten(indices, list(self.axes.values())), "float32")

    def as_nest(self) -> Nest:
        """Return the nest that fills the table, for a kernel that must do so in each call."""
        offset = self.at(*map(variable, self.axes)).offset
        if not self.summed:
            return Nest(self.axes, (Pass({}, (write(self.buffer, offset, self.value),)),))
        total = Pass(self.summed, (fold(0, "sum", self.value),))
        return Nest(self.axes, (total, Pass({}, (write(self.buffer, offset, slot(0, "float32")),))))


@dataclass(frozen=True)
class AttentionNest:
    """Attention as one step. Its result goes to slot 0, and then `effects` store it.

    `axes` are "batch", "head", "query" and "out". The operands also use the variables "kv_head", "key" and "depth".
    """

    axes: Axes
    keys: Size
    depth: Size
    group: int  # query heads for each head of k and v
    q: Expr
    k: Expr
    v: Expr
    bias: Expr | None
    causal: int
    scale: Expr
    narrow: bool  # whether it may multiply in bfloat16
    effects: tuple[Expr, ...]

    @property
    def cached(self) -> Size:
        """The number of cached keys, which come before the first query's own key."""
        return self.keys - self.axes["query"] if self.causal == AFTER_CACHE else 0

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.q, self.k, self.v, *([] if self.bias is None else [self.bias]), *self.effects


def split(axes: Axes, item: Tree, context: Axes) -> tuple[dict[str, Size], Tree]:
    """Split axes for as long as that removes a division from `item`, and return the new axes and item.

    `context` has the extents of the other variables.
    """
    axes = dict(axes)
    while True:
        item = simplify(item, ranges_of({**context, **axes}))
        divisions = [node for node in nodes(item) if node.op in ("quotient", "remainder")]
        tiles = ((name, tiling(node, name)) for node in divisions for name in axes if name in node.variables)
        for name, tile in tiles:
            count = None if tile is None else exact_quotient(axes[name], tile)
            if tile is not None and count is not None and count != 1:
                parts = {f"{name}a": count, f"{name}b": tile}
                unsplit, axes = axes, {}
                for axis, extent in unsplit.items():
                    axes |= parts if axis == name else {axis: extent}
                item = substitute(item, {name: variable(f"{name}a") * tile + variable(f"{name}b")})
                break
        else:
            return axes, item


def merged(axes: Axes, item: Tree) -> tuple[dict[str, Size], Tree]:
    """Merge each pair of axes that everything in `item` walks as one, and return the new axes and item."""
    axes = dict(axes)
    while True:
        for outer, inner in ((a, b) for a in axes for b in axes if a != b):
            joined = substitute(item, {outer: 0})
            if substitute(joined, {inner: variable(outer) * axes[inner] + variable(inner)}) == item:
                axes[inner], item = axes.pop(outer) * axes[inner], joined
                break
        else:
            return axes, item


def in_memory_order(axes: Axes, effects: Iterable[Expr], estimate: SizeEstimate) -> dict[str, Size]:
    """Sort the axes so that the one with the longest strides in memory comes first."""
    all_accesses = accesses(effects)

    def typical_stride(name: str) -> float:
        steps = [(stride(access.offset, name), 2 if access.write else 1) for access in all_accesses]
        logs = [(math.log(abs(estimate(step)) + 1), weight) for step, weight in steps if step is not None and step != 0]
        return sum(log * weight for log, weight in logs) / sum(weight for _, weight in logs) if logs else 0

    return {name: axes[name] for name in sorted(axes, key=typical_stride, reverse=True)}


def renamed(axes: Axes, item: Tree, names: Sequence[str]) -> tuple[dict[str, Size], Tree]:
    """Give the axes these names, in order, and return the new axes and item."""
    new = dict(zip(axes, names, strict=False))
    return {new[old]: axes[old] for old in axes}, substitute(item, {old: variable(name) for old, name in new.items()})


def normalised(nest: Nest, estimate: SizeEstimate) -> Nest:
    """Return the nest with as few axes as possible, in memory order, named p0, p1, … and in each pass r0, r1, …"""
    passes = []
    for nest_pass in nest.passes:
        axes, effects = merged(nest_pass.axes, without_remainders(nest_pass.effects))
        axes = in_memory_order(axes, effects, estimate)
        passes.append(Pass(*renamed(axes, effects, [f"r{i}" for i in range(len(axes))])))
    axes, all_effects = merged(nest.axes, tuple(nest_pass.effects for nest_pass in passes))
    axes = in_memory_order(axes, (effect for effects in all_effects for effect in effects), estimate)
    axes, all_effects = renamed(axes, all_effects, [f"p{i}" for i in range(len(axes))])
    return Nest(
        axes, tuple(Pass(nest_pass.axes, effects) for nest_pass, effects in zip(passes, all_effects, strict=True))
    )
