"""This module defines loop nests, the form that a tensor program has once its operators are fused.

A nest has outer *pointwise* axes, whose iterations (*points*) are independent. At each point it runs its *passes* in
order, and each pass is a loop over reduction axes. Buffers are read and written at flat offsets.

The statements of a pass are its *effects*: `write(buffer, offset, value)` stores a value, and `fold(slot, kind, value)`
reduces it into a *slot*. A slot is a numbered accumulator with one value for each point, which later passes read. A
softmax over rows, for example, has one pointwise axis and three passes: fold the maximum, fold the sum, and write.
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
# A variable that stands for all of a nest's pointwise axes. A read of a slot has no index but this one, which shows
# that its value differs from point to point.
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
        """Every expression that the nest evaluates."""
        return self.effects


@dataclass(frozen=True)
class Repair(Nest):
    """A nest that recomputes the few results that an earlier step flagged, such as Winograd's outlying tiles.

    In most calls nothing is flagged. The nest is vectorised along its last axis.

    Attributes:
        condition: The condition under which a point is computed. It does not depend on the last axis.
        flags: The name of a buffer of `flag_count` booleans. If none is set, the whole nest can be skipped.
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
    keys: Size  # the number of keys
    depth: Size  # the length of a query or a key
    group: int  # query heads for each head of k and v
    q: Expr
    k: Expr
    v: Expr
    bias: Expr | None
    causal: int  # 0 for no mask, 1 to align the queries with the first keys, or AFTER_CACHE for the last keys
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


def split(axes: Axes, tree: Tree, context: Axes) -> tuple[dict[str, Size], Tree]:
    """Split axes for as long as that removes a division from `tree`, and return the new axes and tree.

    For example, `p // 8` splits p into pa and pb with p = 8·pa + pb, and so becomes pa. `tree` is an expression or a
    tuple of them, and `context` has the extents of the other variables.
    """
    axes = dict(axes)
    while True:
        tree = simplify(tree, ranges_of({**context, **axes}))
        divisions = [node for node in nodes(tree) if node.op in ("quotient", "remainder")]
        tiles = ((name, tiling(node, name)) for node in divisions for name in axes if name in node.variables)
        for name, tile in tiles:
            count = None if tile is None else exact_quotient(axes[name], tile)
            if tile is not None and count is not None and count != 1:
                parts = {f"{name}a": count, f"{name}b": tile}
                unsplit, axes = axes, {}
                for axis, extent in unsplit.items():
                    axes |= parts if axis == name else {axis: extent}
                tree = substitute(tree, {name: variable(f"{name}a") * tile + variable(f"{name}b")})
                break
        else:
            return axes, tree


def merged(axes: Axes, tree: Tree) -> tuple[dict[str, Size], Tree]:
    """Merge each pair of axes that `tree` uses only as `outer * extent + inner`, and return the new axes and tree."""
    axes = dict(axes)
    while True:
        for outer, inner in ((a, b) for a in axes for b in axes if a != b):
            without_outer = substitute(tree, {outer: 0})
            if substitute(without_outer, {inner: variable(outer) * axes[inner] + variable(inner)}) == tree:
                axes[inner], tree = axes.pop(outer) * axes[inner], without_outer
                break
        else:
            return axes, tree


def in_memory_order(axes: Axes, effects: Iterable[Expr], estimate: SizeEstimate) -> dict[str, Size]:
    """Sort the axes so that the one with the longest strides in memory comes first."""
    all_accesses = accesses(effects)

    def typical_stride(name: str) -> float:
        """Return the mean log of the strides along an axis, in which a write counts twice as much as a read."""
        strides = [(stride(access.offset, name), 2 if access.write else 1) for access in all_accesses]
        logs = [
            (math.log(abs(estimate(step)) + 1), weight) for step, weight in strides if step is not None and step != 0
        ]
        return sum(log * weight for log, weight in logs) / sum(weight for _, weight in logs) if logs else 0

    return {name: axes[name] for name in sorted(axes, key=typical_stride, reverse=True)}


def renamed(axes: Axes, tree: Tree, names: Sequence[str]) -> tuple[dict[str, Size], Tree]:
    """Give the axes these names, in order, and return the new axes and tree."""
    new_names = dict(zip(axes, names, strict=False))
    return {new_names[old]: axes[old] for old in axes}, substitute(
        tree, {old: variable(name) for old, name in new_names.items()}
    )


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
