"""What both kinds of attention kernel share."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tvm import tirx

from tilewright.schedules.cpu.emit import (
    Expr,
    Memory,
    ceil_steps,
    let,
    like,
    loop,
    maximum,
    minimum,
    opaque,
    zeros,
)
from tilewright.schedules.cpu.gemm.intrinsics import Multiplier
from tilewright.schedules.cpu.loops.sweeps import Span
from tilewright.schedules.cpu.loops.values import Scope, Values
from tilewright.search_space.cpu.attention import AttentionSpace
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.ir import expressions as source
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import nodes, rewrite
from tilewright.search_space.ir.nests import slot
from tilewright.search_space.operators.base import DTYPE_BYTES
from tilewright.search_space.space import Knobs


def larger(a: Expr, b: Expr) -> Expr:
    """A NaN may be lost here. It still reaches the result through its own weight."""
    return tirx.Select(a > b, a, b)


def finite(largest: Expr) -> Expr:
    """What is subtracted from the scores: not −∞, while every key so far is masked."""
    return let(tirx.Select(largest > like(largest, -math.inf), largest, like(largest, 0)))


def reciprocal(total: Expr) -> Expr:
    return let(tirx.Select(tirx.EQ(total, like(total, 0)), total, like(total, 1) / total))


def filled(elements: int, lanes: int, value: float) -> Memory:
    memory = Memory.stack("float32", elements)
    with loop(0, elements // lanes) as v:
        memory.store(v * lanes, like(zeros("float32", lanes), value), lanes)
    return memory


class Attention:
    def __init__(self, scope: Scope, space: AttentionSpace, knobs: Knobs) -> None:
        self.a = a = space.attention
        self.unit = Multiplier(space.instruction(knobs), space.hardware.vector)
        self.space = space
        self.knobs, self.lanes, self.depth, self.out = knobs, scope.lanes, space.depth, space.out
        self.axes = {**a.axes, "kv_head": a.axes["head"] // a.group, "key": a.keys, "depth": a.depth}
        self.batch, self.heads, self.queries, self.keys = (
            let(scope.index(self.axes[n])) for n in ("batch", "head", "query", "key")
        )
        self.cached = let(scope.index(a.cached))

    def effects(self, result: source.Expr) -> tuple[source.Expr, ...]:
        effects: tuple[source.Expr, ...] = rewrite(self.a.effects, lambda node: node, {slot(0, "float32"): result})
        return effects

    def _vector(self, scope: Scope, operand: source.Expr, axis: str, start: int) -> Expr:
        left = self.axes[axis] - start
        values = Values(scope.at(**{axis: start}), axis, left if left < self.lanes else None)
        value = values(operand)
        return value if values.count is None else let(tirx.Select(values.mask, value, like(value, 0)))

    def _load(self, scope: Scope, operand: source.Expr, axis: str, start: int, key: Expr) -> Expr:
        """A vector of a key or a value. It also fetches one of the next block."""
        self._fetch(self._ahead(scope, key), operand, axis, start)
        return self._vector(scope.at(key=key), operand, axis, start)

    def _ahead(self, scope: Scope, key: Expr) -> Scope:
        return scope.at(key=key + self.knobs["block_k"])

    def _fetch(self, scope: Scope, operand: source.Expr, axis: str, start: int) -> None:
        for each in (node for node in nodes(operand) if node.op == "read" and stride(node.offset, axis) == 1):
            if start * DTYPE_BYTES[each.dtype] % CACHE_LINE == 0:
                scope.memories[each.buffer].prefetch(scope.at(**{axis: start}).index(each.offset), 2)

    def seen_by(self, queries: Expr) -> Expr:
        """The number of keys that so many of the first queries see."""
        return opaque(maximum(minimum(queries + self.cached, self.keys), 0)) if self.a.causal else self.keys

    def blocks(self, first: Expr, stop: Expr) -> Iterator[Span]:
        with loop(0, ceil_steps(stop - first, self.knobs["block_k"])) as number:
            start = let(number * self.knobs["block_k"] + first)
            yield start, let(minimum(start + self.knobs["block_k"], stop))
