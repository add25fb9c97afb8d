"""Attention with an online softmax: each block of keys updates a query's largest score, the sum of its
weights, and its weighted values."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.schedules.cpu.emit import (
    Expr,
    Memory,
    bits_as,
    ceil_steps,
    constants,
    digits,
    fold_lanes,
    index,
    lane_sums,
    let,
    like,
    loop,
    minimum,
    opaque,
    splat,
    tasks,
    when,
    zeros,
)
from tilewright.schedules.cpu.gemm.intrinsics import Multiplier
from tilewright.schedules.cpu.gemm.tiles import LhsRows, RegisterTile
from tilewright.schedules.cpu.loops.sweeps import Span, sweep, sweep_rows
from tilewright.schedules.cpu.loops.values import Scope, Values
from tilewright.schedules.cpu.vector_math import exp_of_narrow_weight, exp_of_weight
from tilewright.search_space.cpu.attention import AttentionSpace
from tilewright.search_space.cpu.blocking import round_up, share
from tilewright.search_space.ir import expressions as source
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import rewrite, symbol, variable
from tilewright.search_space.ir.nests import read, slot, write
from tilewright.search_space.ir.ranges import narrowed
from tilewright.search_space.space import Knobs

_KEY = variable("key") - symbol("key.start")
_QUERY = variable("query") - symbol("query.start")


def emit_attention(scope: Scope, space: AttentionSpace, knobs: Knobs) -> None:
    (_AlongQueries if knobs["vector"] == "query" else _AlongDepth)(scope, space, knobs).emit(scope)


def _larger(a: Expr, b: Expr) -> Expr:
    """A NaN may be lost here. It still reaches the result through its own weight."""
    return tirx.Select(a > b, a, b)


def _finite(largest: Expr) -> Expr:
    """What is subtracted from the scores: not −∞, while every key so far is masked."""
    return let(tirx.Select(largest > like(largest, -math.inf), largest, like(largest, 0)))


def _reciprocal(total: Expr) -> Expr:
    return let(tirx.Select(tirx.EQ(total, like(total, 0)), total, like(total, 1) / total))


def _filled(elements: int, lanes: int, value: float) -> Memory:
    memory = Memory.stack("float32", elements)
    with loop(0, elements // lanes) as v:
        memory.store(v * lanes, like(zeros("float32", lanes), value), lanes)
    return memory


def _word(low: Expr, high: Expr, *, rounds: bool = False) -> Expr:
    """Two floats as bfloat16, in the bits of one."""
    a, b = (bits_as("uint32", x) + tirx.const(0x8000 * rounds, "uint32") for x in (low, high))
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

    def __call__(self, first: Expr, count: int) -> Iterator[Sequence[Expr]]:
        at = let(first * self.stride + self.start)
        for step in range(0, count * self.stride, self.stride):
            yield [let(self.memory.load(at + (step + v * self.lanes), self.lanes)) for v in range(self.vectors)]


class _Attention:
    def __init__(self, scope: Scope, space: AttentionSpace, knobs: Knobs) -> None:
        self.a = a = space.attention
        self.unit = Multiplier(space.instruction(knobs), space.hardware.vector)
        self.space = space
        self.knobs, self.lanes, self.depth, self.out = knobs, scope.lanes, space.depth, space.out
        self.axes = {**a.axes, "kv_head": a.axes["head"] // a.group, "key": a.keys, "depth": a.depth}
        self.batch, self.heads, self.queries, self.keys = (
            let(scope.index(self.axes[n])) for n in ("batch", "head", "query", "key")
        )

    def effects(self, result: source.Expr) -> tuple[source.Expr, ...]:
        effects: tuple[source.Expr, ...] = rewrite(self.a.effects, lambda node: node, {slot(0, "float32"): result})
        return effects

    def _vector(self, scope: Scope, operand: source.Expr, axis: str, start: int) -> Expr:
        left = self.axes[axis] - start
        values = Values(scope.at(**{axis: start}), axis, left if left < self.lanes else None)
        value = values(operand)
        return value if values.count is None else let(tirx.Select(values.mask, value, like(value, 0)))

    def block_of(self, number: Expr, seen: Expr) -> Span:
        start = let(number * self.knobs["block_k"])
        return start, let(minimum(start + self.knobs["block_k"], seen))


class _AlongQueries(_Attention):
    """For the scores, queries lie in the lanes: q is transposed, k is read in place, and softmax needs no sum across
    lanes. For the results they are the rows of a tile, and a block of v is copied into its panel.

    In bfloat16, the buffers of q, of the weights and of v hold words, each with two steps of its sum.
    """

    def emit(self, scope: Scope) -> None:
        lanes, vectors = self.lanes, self.knobs["vectors"]
        self.width, self.outs = vectors * lanes, round_up(self.out, lanes)
        self.packing = self.unit.instruction.packing
        self.score = _KEY * self.width + _QUERY
        # The blocks of queries differ by at most a vector, so that little of the last is idle.
        total = ceil_steps(self.queries, lanes)
        counts = [self.batch, self.heads, ceil_steps(total, vectors)]
        with tasks(let(math.prod(counts)), self.knobs["threads"]) as number:
            batch, head, block = digits(number, counts)
            first, stop = (opaque(end) for end in share(total, counts[-1], block))
            queries = let(first * lanes), let(minimum(stop * lanes, self.queries))
            self.whole = vectors == 1 or let(index(stop - first) >= vectors)
            kv_head = opaque(head // self.a.group)
            self._task(scope.at(batch=batch, head=head, kv_head=kv_head, **{"query.start": queries[0]}), queries)

    def _task(self, scope: Scope, queries: Span) -> None:
        lanes, width, block = self.lanes, self.width, self.knobs["block_k"]
        rows = round_up(width, self.space.result_tile[0])
        scope = scope.having(
            queries=_filled(self.depth * width, lanes, 0),
            scores=Memory.stack("float32", (round_up(block, self.knobs["rows"]) + 2) * width),
            values=Memory.workspace("float32", (block + 1) * self.outs),
            results=_filled(rows * self.outs, lanes, 0),
            largest=_filled(width, lanes, -math.inf),
            total=_filled(width, lanes, 0),
            factors=_filled(round_up(rows, lanes), lanes, 0),
        )
        self._stage_queries(scope, queries)
        seen = let(minimum(queries[1], self.keys)) if self.a.causal else self.keys
        with loop(0, ceil_steps(seen, block)) as step:
            keys = self.block_of(step, seen)
            here = scope.at(**{"key.start": keys[0]})
            for vectors, wanted in self._widths():
                with when(wanted):
                    self._scores(here, keys, queries, vectors)
                    self._weights(here, keys, queries[0], vectors)
            self._stage_values(here, keys)
            self._add_values(here, keys, queries)
        total = scope.memories["total"]
        for at in range(0, width, lanes):
            total.store(at, _reciprocal(let(total.load(at, lanes))), lanes)
        result = read("results", _QUERY * self.outs + variable("out"), "float32") * read("total", _QUERY, "float32")
        sweep_rows(scope, self.axes, "query", queries, "out", (0, self.out), self.out, self.effects(result))

    def _widths(self) -> list[tuple[int, Expr]]:
        vectors = self.knobs["vectors"]
        return [(1, True)] if vectors == 1 else [(vectors, self.whole), (vectors - 1, tirx.Not(self.whole))]

    def _stage_queries(self, scope: Scope, queries: Span) -> None:
        """Scaled, unless that would round them."""
        width, lanes, memory = self.width, self.lanes, scope.memories["queries"]
        q = self.a.q * self.a.scale if self.packing == 1 else self.a.q
        copy = write("queries", variable("depth") * width + _QUERY, q)
        sweep_rows(scope, self.axes, "depth", (0, self.depth), "query", queries, width, [copy])
        if self.packing == 2:
            with loop(0, self.depth // 2) as pair:
                for at in range(0, width, lanes):
                    halves = (memory.load(pair * (2 * width) + (at + row), lanes) for row in (0, width))
                    memory.store(pair * width + at, _word(*halves), lanes)

    def _keys(self, scope: Scope, keys: Span) -> tuple[Memory, Expr, Expr, Expr]:
        """A block of k: its memory, its start, and its strides along the keys and the steps of a sum."""
        k = narrowed(self.a.k) if self.packing == 2 else self.a.k
        steps = [stride(k.offset, name) for name in ("key", "depth")] if k.op == "read" else [None]
        if None not in steps:
            start, per_key, per_depth = map(scope.at(key=keys[0], depth=0).index, (k.offset, *steps))
            return scope.memories[k.buffer], let(start), let(per_key), let(per_depth * self.packing)
        scope = scope.having(block=Memory.workspace("float32", self.knobs["block_k"] * self.depth))
        copy = write("block", _KEY * self.depth + variable("depth"), k)
        sweep_rows(scope, self.axes, "key", keys, "depth", (0, self.depth), self.depth, [copy])
        return scope.memories["block"], 0, self.depth, 1

    def _scores(self, scope: Scope, keys: Span, queries: Span, vectors: int) -> None:
        memory, start, per_key, per_step = self._keys(scope, keys)
        rows, count, scores = self.knobs["rows"], let(keys[1] - keys[0]), scope.memories["scores"]
        with loop(0, ceil_steps(count, rows)) as number:
            starts = [let(start + minimum(number * rows + r, count - 1) * per_key) for r in range(rows)]
            tile = RegisterTile.of(self.unit, rows, vectors, unroll=2)
            panel = _Words(scope.memories["queries"], 0, self.width, vectors, self.lanes)
            tile.add(LhsRows(memory, starts, per_step), panel, self.depth // self.packing)
            for r, sums in enumerate(tile.sums()):
                for v, value in enumerate(sums):
                    value = value if self.packing == 1 else value * like(value, float(self.a.scale.number))
                    scores.store(number * (rows * self.width) + (r * self.width + v * self.lanes), value, self.lanes)
        if self.a.bias is not None:
            biased = write("scores", self.score, read("scores", self.score, "float32") + self.a.bias)
            sweep_rows(scope, self.axes, "key", keys, "query", queries, self.width, [biased])

    def _weights(self, scope: Scope, keys: Span, first_query: Expr, vectors: int) -> None:
        """Turn the scores into weights, and note in `factors` what the results so far must be multiplied by."""
        lanes, width, packing, count = self.lanes, self.width, self.packing, let(keys[1] - keys[0])
        scores, largest, total, factors = (scope.memories[name] for name in ("scores", "largest", "total", "factors"))
        columns = range(0, vectors * lanes, lanes)
        running = [Memory.stack("float32", lanes) for _ in columns]
        for at, cell in zip(columns, running, strict=True):
            cell.store(0, largest.load(at, lanes), lanes)
        with loop(0, count) as key:
            for at, cell in zip(columns, running, strict=True):
                score = let(scores.load(key * width + at, lanes))
                if self.a.causal:
                    ahead = splat(index(minimum(keys[0] + key - first_query, width)).astype("int32"), lanes)
                    lane = constants("int32", range(at, at + lanes))
                    score = let(tirx.Select(lane < ahead, like(score, -math.inf), score))
                    scores.store(key * width + at, score, lanes)
                cell.store(0, _larger(score, let(cell.load(0, lanes))), lanes)
        shifts = [_finite(let(cell.load(0, lanes))) for cell in running]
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
        """A last word repeats the last key, whose second weight is 0."""
        memory, packing = scope.memories["values"], self.packing
        with loop(0, ceil_steps(keys[1] - keys[0], packing)) as step:
            rows = [scope.at(key=minimum(keys[0] + step * packing + r, keys[1] - 1)) for r in range(packing)]
            for start in range(0, self.out, self.lanes):
                parts = [self._vector(row, self.a.v, "out", start) for row in rows]
                memory.store(step * self.outs + start, parts[0] if packing == 1 else _word(*parts), self.lanes)

    def _add_values(self, scope: Scope, keys: Span, queries: Span) -> None:
        (rows, most), lanes, memories = self.space.result_tile, self.lanes, scope.memories
        results, live = memories["results"], let(queries[1] - queries[0])
        for start in range(0, self.outs, most * lanes):
            vectors = min(most, (self.outs - start) // lanes)
            with loop(0, ceil_steps(live, rows)) as number:
                first = let(number * rows)
                tile = RegisterTile.of(self.unit, rows, vectors, unroll=2)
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


class _AlongDepth(_Attention):
    """One query of a few heads, which share each key and value that is loaded."""

    def emit(self, scope: Scope) -> None:
        lanes, heads = self.lanes, self.knobs["heads"]
        self.depths, self.outs = round_up(self.depth, lanes), round_up(self.out, lanes)
        counts = [self.batch, ceil_steps(self.heads, heads), self.queries]
        with tasks(let(math.prod(counts)), self.knobs["threads"]) as number:
            batch, block, query = digits(number, counts)
            self.first = first = let(block * heads)
            own = variable("head") - symbol("head.start")
            scope = scope.at(batch=batch, query=query, kv_head=opaque(first // self.a.group), **{"head.start": first})
            scope = scope.having(
                queries=_filled(heads * self.depths, lanes, 0),
                scores=Memory.stack("float32", heads * self.knobs["block_k"]),
                results=_filled(heads * self.outs, lanes, 0),
            )
            largest, total, factors = (_filled(heads * lanes, lanes, value) for value in (-math.inf, 0, 0))
            scaled = write("queries", own * self.depths + variable("depth"), self.a.q * self.a.scale)
            sweep_rows(scope, self.axes, "head", (first, first + heads), "depth", (0, self.depth), self.depth, [scaled])

            seen = let(minimum(query + 1, self.keys)) if self.a.causal else self.keys
            with loop(0, ceil_steps(seen, self.knobs["block_k"])) as step:
                keys = self.block_of(step, seen)
                self._scores(scope, keys)
                with loop(0, heads) as head:
                    factors.store(head * lanes, self._weights(scope, keys, head, largest, total), lanes)
                for start in range(0, self.out, self.knobs["vectors"] * lanes):
                    self._add_values(scope, keys, start, factors)

            with loop(0, heads) as head:
                factors.store(0, _reciprocal(let(fold_lanes(total.load(head * lanes, lanes), lanes, operator.add))))
                result = read("results", own * self.outs + variable("out"), "float32") * read("factor", 0, "float32")
                sweep(
                    scope.at(head=first + head).having(factor=factors),
                    self.axes,
                    "out",
                    (0, self.out),
                    self.effects(result),
                    1,
                )

    def _scores(self, scope: Scope, keys: Span) -> None:
        lanes, starts = self.lanes, range(0, self.depth, self.lanes)
        with loop(0, ceil_steps(keys[1] - keys[0], lanes)) as number, loop(0, self.knobs["heads"]) as head:
            first = let(number * lanes + keys[0])
            q = [let(scope.memories["queries"].load(head * self.depths + start, lanes)) for start in starts]
            products = []
            for lane in range(lanes):
                there = scope.at(key=minimum(first + lane, keys[1] - 1))
                terms = (
                    part * self._vector(there, self.a.k, "depth", start) for part, start in zip(q, starts, strict=True)
                )
                products.append(let(functools.reduce(lambda total, term: term + total, terms)))
            values = Values(scope.at(key=first, head=self.first + head), "key", let(minimum(keys[1] - first, lanes)))
            scores = lane_sums(products) if self.a.bias is None else lane_sums(products) + values(self.a.bias)
            at = head * self.knobs["block_k"] + number * lanes
            scope.memories["scores"].store(at, tirx.Select(values.mask, scores, like(scores, -math.inf)), lanes)

    def _weights(self, scope: Scope, keys: Span, head: Expr, largest: Memory, total: Memory) -> Expr:
        lanes, scores, own = self.lanes, scope.memories["scores"], let(head * self.lanes)
        count, start = ceil_steps(keys[1] - keys[0], lanes), let(head * self.knobs["block_k"])
        before = let(largest.load(own, lanes))
        with loop(0, count) as v:
            largest.store(
                own, _larger(let(scores.load(start + v * lanes, lanes)), let(largest.load(own, lanes))), lanes
            )
        after = opaque(splat(fold_lanes(largest.load(own, lanes), lanes, _larger), lanes))
        largest.store(own, after, lanes)
        shift = _finite(after)
        factor = exp_of_weight(before - shift)
        total.store(own, total.load(own, lanes) * factor, lanes)
        with loop(0, count) as v:
            weight = exp_of_weight(scores.load(start + v * lanes, lanes) - shift)
            scores.store(start + v * lanes, weight, lanes)
            total.store(own, total.load(own, lanes) + weight, lanes)
        return factor

    def _add_values(self, scope: Scope, keys: Span, first: int, factors: Memory) -> None:
        lanes, results, heads = self.lanes, scope.memories["results"], range(self.knobs["heads"])
        starts = range(first, min(first + self.knobs["vectors"] * lanes, self.out), lanes)
        sums = {(head, start): Memory.stack("float32", lanes) for head in heads for start in starts}
        for (head, start), register in sums.items():
            register.store(0, results.load(head * self.outs + start, lanes) * factors.load(head * lanes, lanes), lanes)
        with loop(0, keys[1] - keys[0]) as key:
            weights = [
                let(splat(scope.memories["scores"].load(key + head * self.knobs["block_k"]), lanes)) for head in heads
            ]
            for start in starts:
                value = self._vector(scope.at(key=keys[0] + key), self.a.v, "out", start)
                for head in heads:
                    sums[head, start].store(0, weights[head] * value + sums[head, start].load(0, lanes), lanes)
        for (head, start), register in sums.items():
            results.store(head * self.outs + start, register.load(0, lanes), lanes)
