"""The base class and the softmax arithmetic that both attention kernels share."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tvm import tirx

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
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
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import (
    Expr,
    fixed,
    nodes,
    rewrite,
)
from tilewright.search_space.ir.nests import slot
from tilewright.search_space.space import Knobs
from tilewright.search_space.specs import DTYPE_BYTES


def larger(a: TirExpr, b: TirExpr) -> TirExpr:
    """Return the larger score. A NaN may be lost here, but it still reaches the result through its own weight."""
    return tirx.Select(a > b, a, b)


def finite(largest: TirExpr) -> TirExpr:
    """Return what is subtracted from the scores: the largest, or 0 while that is −∞ because every key is masked."""
    return let(tirx.Select(largest > like(largest, -math.inf), largest, like(largest, 0)))


def reciprocal(total: TirExpr) -> TirExpr:
    """Return 1 / total, or 0 for a query that saw no key."""
    return let(tirx.Select(tirx.EQ(total, like(total, 0)), total, like(total, 1) / total))


def filled(elements: int, lanes: int, value: float) -> Memory:
    """Allocate a float32 array on the stack, and fill it with `value`."""
    memory = Memory.stack("float32", elements)
    with loop(0, elements // lanes) as v:
        memory.store(v * lanes, like(zeros("float32", lanes), value), lanes)
    return memory


class Attention:
    """The base class of the attention kernels, which loads and prefetches keys and values block by block."""

    def __init__(self, scope: Scope, space: AttentionSpace, knobs: Knobs) -> None:
        self.step = step = space.attention
        self.multiplier = Multiplier(space.instruction(knobs), space.hardware.vector)
        self.space = space
        self.knobs, self.lanes, self.depth, self.out = knobs, scope.lanes, space.depth, space.out
        self.axes = {**step.axes, "kv_head": step.axes["head"] // step.group, "key": step.keys, "depth": step.depth}
        self.batch, self.heads, self.queries, self.keys = (
            let(scope.index(self.axes[n])) for n in ("batch", "head", "query", "key")
        )
        self.cached = let(scope.index(step.cached))

    def effects(self, result: Expr) -> tuple[Expr, ...]:
        """Return the step's effects, with `result` in place of slot 0."""
        return rewrite(self.step.effects, lambda node: node, {slot(0, "float32"): result})

    def _vector(self, scope: Scope, operand: Expr, axis: str, start: int) -> TirExpr:
        left = fixed(self.axes[axis]) - start
        values = Values(scope.at(**{axis: start}), axis, left if left < self.lanes else None)
        value = values(operand)
        return value if values.count is None else let(tirx.Select(values.mask, value, like(value, 0)))

    def _load(self, scope: Scope, operand: Expr, axis: str, start: int, key: TirExpr) -> TirExpr:
        """Return a vector of a key or a value, and prefetch one of the next block."""
        self._fetch(self._ahead(scope, key), operand, axis, start)
        return self._vector(scope.at(key=key), operand, axis, start)

    def _ahead(self, scope: Scope, key: TirExpr) -> Scope:
        return scope.at(key=key + self.knobs["block_k"])

    def _fetch(self, scope: Scope, operand: Expr, axis: str, start: int) -> None:
        for read in (node for node in nodes(operand) if node.op == "read" and stride(node.offset, axis) == 1):
            if start * DTYPE_BYTES[read.dtype] % CACHE_LINE == 0:
                scope.memories[read.buffer].prefetch(scope.at(**{axis: start}).index(read.offset), 2)

    def seen_by(self, queries: TirExpr) -> TirExpr:
        """Return the number of keys that this many of the first queries see."""
        return opaque(maximum(minimum(queries + self.cached, self.keys), 0)) if self.step.causal else self.keys

    def blocks(self, first: TirExpr, stop: TirExpr) -> Iterator[Span]:
        """Loop over the blocks of a range of keys, and yield each one's span."""
        with loop(0, ceil_steps(stop - first, self.knobs["block_k"])) as number:
            start = let(number * self.knobs["block_k"] + first)
            yield start, let(minimum(start + self.knobs["block_k"], stop))
