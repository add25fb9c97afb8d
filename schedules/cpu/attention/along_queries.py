"""Attention for many queries."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.schedules.cpu.attention.softmax import Attention, filled, finite, larger, reciprocal
from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    bits_as,
    ceil_steps,
    constants,
    digits,
    index,
    let,
    like,
    loop,
    maximum,
    minimum,
    opaque,
    splat,
    tasks,
    when,
)
from tilewright.schedules.cpu.gemm.tiles import LhsRows, RegisterTile
from tilewright.schedules.cpu.loops.sweeps import Span, sweep_rows
from tilewright.schedules.cpu.loops.values import Scope, Values
from tilewright.schedules.cpu.vector_math import exp_of_narrow_weight, exp_of_weight
from tilewright.search_space.cpu.blocking import share
from tilewright.search_space.integers import round_up
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import symbol, variable
from tilewright.search_space.ir.nests import read, write
from tilewright.search_space.ir.ranges import narrowed

_KEY = variable("key") - symbol("key.start")
_QUERY = variable("query") - symbol("query.start")


def _word(low: TirExpr, high: TirExpr, *, rounds: bool = False) -> TirExpr:
    """Pack two floats as bfloat16 into the bits of one float32."""
    a, b = (bits_as("uint32", x) + tirx.const(0x8000 if rounds else 0, "uint32") for x in (low, high))
    return bits_as("float32", (a >> like(a, 16)) | (b & like(b, 0xFFFF0000)))


@dataclass(frozen=True)
class _Words:
    """A right side that is some of the vectors in each row of a buffer."""

    memory: Memory
    start: int
    stride: int
    vectors: int
    lanes: int
    steps: int = 1

    def __call__(self, first: TirExpr, count: int) -> Iterator[Sequence[TirExpr]]:
        at = let(first * self.stride + self.start)
        for step in range(0, count * self.stride, self.stride):
            yield [let(self.memory.load(at + (step + v * self.lanes), self.lanes)) for v in range(self.vectors)]


class AlongQueries(Attention):
    """The kernel for many queries.

    For the scores, queries lie in the lanes: q is transposed, k is read in place, and softmax needs no sum across
    lanes. For the results, queries are the rows of a tile, and a block of v is copied into its panel.

    In bfloat16, the buffers of q, of the weights and of v hold words, each with two steps of its sum.
    """

    def emit(self, scope: Scope) -> None:
        """Emit the tasks, each of which takes one block of one head's queries."""
        lanes, vectors = self.lanes, self.knobs["vectors"]
        self.width, self.outs = vectors * lanes, round_up(self.out, lanes)
        self.packing = self.multiplier.instruction.packing
        self.score = _KEY * self.width + _QUERY
        # The blocks of queries differ by at most a vector, so that little of the last is idle.
        total = ceil_steps(self.queries, lanes)
        counts = [self.batch, self.heads, ceil_steps(total, vectors)]
        with tasks(let(math.prod(counts)), self.knobs["threads"]) as number:
            batch, head, block = digits(number, counts)
            first, stop = (opaque(end) for end in share(total, counts[-1], block))
            queries = let(first * lanes), let(minimum(stop * lanes, self.queries))
            self.whole = vectors == 1 or let(index(stop - first) >= vectors)
            kv_head = opaque(head // self.step.group)
            self._task(scope.at(batch=batch, head=head, kv_head=kv_head, **{"query.start": queries[0]}), queries)

    def _task(self, scope: Scope, queries: Span) -> None:
        """Emit one task.

        For each block of keys it computes scores, turns them into weights, and adds the weighted values.
        """
        lanes, width, block = self.lanes, self.width, self.knobs["block_k"]
        rows = round_up(width, self.space.result_tile[0])
        scope = scope.having(
            queries=filled(self.depth * width, lanes, 0),
            scores=Memory.stack("float32", (round_up(block, self.knobs["rows"]) + 2) * width),
            values=Memory.workspace("float32", (block + 1) * self.outs),
            results=filled(rows * self.outs, lanes, 0),
            largest=filled(width, lanes, -math.inf),
            total=filled(width, lanes, 0),
            factors=filled(round_up(rows, lanes), lanes, 0),
        )
        self._stage_queries(scope, queries)
        for keys in self.blocks(0, self.seen_by(queries[1])):
            here = scope.at(**{"key.start": keys[0]})
            for vectors, wanted in self._widths():
                with when(wanted):
                    self._scores(here, keys, queries, vectors)
                    self._weights(here, keys, let(queries[0] + self.cached), vectors)
            self._stage_values(here, keys)
            self._add_values(here, keys, queries)
        total = scope.memories["total"]
        for at in range(0, width, lanes):
            total.store(at, reciprocal(let(total.load(at, lanes))), lanes)
        result = read("results", _QUERY * self.outs + variable("out"), "float32") * read("total", _QUERY, "float32")
        sweep_rows(scope, self.axes, "query", queries, "out", (0, self.out), self.out, self.effects(result))

    def _widths(self) -> list[tuple[int, TirExpr]]:
        """Return each number of vectors that a task's queries may fill, with the condition under which they do."""
        vectors = self.knobs["vectors"]
        return [(1, True)] if vectors == 1 else [(vectors, self.whole), (vectors - 1, tirx.Not(self.whole))]

    def _stage_queries(self, scope: Scope, queries: Span) -> None:
        """Transpose the task's queries into scratch memory.

        They are scaled on the way, unless that would round them.
        """
        width, lanes, memory = self.width, self.lanes, scope.memories["queries"]
        q = self.step.q * self.step.scale if self.packing == 1 else self.step.q
        copy = write("queries", variable("depth") * width + _QUERY, q)
        sweep_rows(scope, self.axes, "depth", (0, self.depth), "query", queries, width, [copy])
        if self.packing == 2:
            with loop(0, self.depth // 2) as pair:
                for at in range(0, width, lanes):
                    halves = (memory.load(pair * (2 * width) + (at + row), lanes) for row in (0, width))
                    memory.store(pair * width + at, _word(*halves), lanes)

    def _keys(self, scope: Scope, keys: Span) -> tuple[Memory, TirExpr, TirExpr, TirExpr]:
        """Return a block of k: its memory, its start, and its strides along the keys and along the steps of a sum."""
        k = narrowed(self.step.k) if self.packing == 2 else self.step.k
        steps = [stride(k.offset, name) for name in ("key", "depth")] if k.op == "read" else [None]
        if None not in steps:
            start, per_key, per_depth = map(scope.at(key=keys[0], depth=0).index, (k.offset, *steps))
            return scope.memories[k.buffer], let(start), let(per_key), let(per_depth * self.packing)
        depths = round_up(self.depth, self.lanes)
        block = Memory.workspace("float32", self.knobs["block_k"] * depths)
        with loop(*keys) as key:
            for at in range(0, self.depth, self.lanes):
                block.store((key - keys[0]) * depths + at, self._load(scope, k, "depth", at, key), self.lanes)
        return block, 0, depths, 1

    def _scores(self, scope: Scope, keys: Span, queries: Span, vectors: int) -> None:
        """Store the scaled and biased products of a block of keys and the task's queries in `scores`, a row a key."""
        memory, start, per_key, per_step = self._keys(scope, keys)
        rows, count, scores = self.knobs["rows"], let(keys[1] - keys[0]), scope.memories["scores"]
        by_key = (
            None if self.step.bias is None or "query" in self.step.bias.variables else self.step.bias
        )  # as padding is
        with loop(0, ceil_steps(count, rows)) as number:
            starts = [let(start + minimum(number * rows + r, count - 1) * per_key) for r in range(rows)]
            tile = RegisterTile.of(self.multiplier, rows, vectors, unroll=2)
            panel = _Words(scope.memories["queries"], 0, self.width, vectors, self.lanes)
            tile.add(LhsRows(memory, starts, per_step), panel, self.depth // self.packing)
            for r, sums in enumerate(tile.sums()):
                if by_key is not None:
                    there = scope.at(key=minimum(number * rows + r, count - 1) + keys[0])
                    bias = let(splat(Values(there)(by_key), self.lanes))
                for v, value in enumerate(sums):
                    value = value if self.packing == 1 else value * like(value, float(self.step.scale.number))
                    value = value if by_key is None else value + bias
                    scores.store(number * (rows * self.width) + (r * self.width + v * self.lanes), value, self.lanes)
        if self.step.bias is not None and by_key is None:
            biased = write("scores", self.score, read("scores", self.score, "float32") + self.step.bias)
            sweep_rows(scope, self.axes, "key", keys, "query", queries, self.width, [biased])

    def _weights(self, scope: Scope, keys: Span, first_query: TirExpr, vectors: int) -> None:
        """Turn the scores into weights, and note in `factors` what the results so far must be multiplied by."""
        lanes, width, packing, count = self.lanes, self.width, self.packing, let(keys[1] - keys[0])
        scores, largest, total, factors = (scope.memories[name] for name in ("scores", "largest", "total", "factors"))
        columns = range(0, vectors * lanes, lanes)
        running = [Memory.stack("float32", lanes) for _ in columns]
        for at, cell in zip(columns, running, strict=True):
            cell.store(0, largest.load(at, lanes), lanes)
        if self.step.causal:  # every query sees the keys up to the first query's own
            with loop(opaque(minimum(maximum(first_query + 1 - keys[0], 0), count)), count) as key:
                ahead = let(splat(index(minimum(keys[0] + key - first_query, width)).astype("int32"), lanes))
                for at in columns:
                    score, unseen = (
                        scores.load(key * width + at, lanes),
                        constants("int32", range(at, at + lanes)) < ahead,
                    )
                    scores.store(key * width + at, tirx.Select(unseen, like(score, -math.inf), score), lanes)
        with loop(0, count) as key:
            for at, cell in zip(columns, running, strict=True):
                cell.store(0, larger(let(scores.load(key * width + at, lanes)), let(cell.load(0, lanes))), lanes)
        shifts = [finite(let(cell.load(0, lanes))) for cell in running]
        for at, cell, shift in zip(columns, running, shifts, strict=True):
            factor = exp_of_weight(largest.load(at, lanes) - shift)
            factors.store(at, factor, lanes)
            largest.store(at, cell.load(0, lanes), lanes)
            cell.store(0, total.load(at, lanes) * factor, lanes)
            scores.store(count * width + at, like(shift, -math.inf), lanes)  # it completes a last word
        exp = exp_of_weight if packing == 1 else exp_of_narrow_weight
        with loop(0, ceil_steps(count, packing)) as step:
            for at, cell, shift in zip(columns, running, shifts, strict=True):
                weights = [exp(scores.load((step * packing + r) * width + at, lanes) - shift) for r in range(packing)]
                scores.store(step * width + at, weights[0] if packing == 1 else _word(*weights, rounds=True), lanes)
                cell.store(0, cell.load(0, lanes) + functools.reduce(operator.add, weights), lanes)
        for at, cell in zip(columns, running, strict=True):
            total.store(at, cell.load(0, lanes), lanes)

    def _stage_values(self, scope: Scope, keys: Span) -> None:
        """Copy a block of v into its panel. A last word repeats the last key, whose second weight is 0."""
        memory, packing = scope.memories["values"], self.packing
        with loop(0, ceil_steps(keys[1] - keys[0], packing)) as step:
            rows = [let(minimum(keys[0] + step * packing + r, keys[1] - 1)) for r in range(packing)]
            for start in range(0, self.out, self.lanes):
                parts = [self._load(scope, self.step.v, "out", start, key) for key in rows]
                memory.store(step * self.outs + start, parts[0] if packing == 1 else _word(*parts), self.lanes)

    def _add_values(self, scope: Scope, keys: Span, queries: Span) -> None:
        """Rescale the results so far, and add the product of a block's weights and values."""
        (rows, most), lanes, memories = self.space.result_tile, self.lanes, scope.memories
        results, live = memories["results"], let(queries[1] - queries[0])
        for start in range(0, self.outs, most * lanes):
            vectors = min(most, (self.outs - start) // lanes)
            with loop(0, ceil_steps(live, rows)) as number:
                first = let(number * rows)
                tile = RegisterTile.of(self.multiplier, rows, vectors, unroll=2)
                # Rows past the last query repeat it.
                weights = LhsRows(
                    memories["scores"], [let(minimum(first + r, live - 1)) for r in range(rows)], self.width
                )
                panel = _Words(memories["values"], start, self.outs, vectors, lanes)
                tile.add(weights, panel, ceil_steps(keys[1] - keys[0], self.packing))
                for r, sums in enumerate(tile.sums()):
                    factor = let(splat(memories["factors"].load(first + r), lanes))
                    for v, value in enumerate(sums):
                        at = first * self.outs + (r * self.outs + start + v * lanes)
                        results.store(at, results.load(at, lanes) * factor + value, lanes)
