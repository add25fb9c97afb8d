"""Attention with an online softmax: each block of keys updates a query's largest score, the sum of its
weights, and its weighted values."""

from __future__ import annotations

import functools
import math
import operator

from tvm import tirx

from tilewright.schedules.cpu.emit import (
    Expr,
    Memory,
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
    zeros,
)
from tilewright.schedules.cpu.gemm.intrinsics import Multiplier
from tilewright.schedules.cpu.gemm.tiles import LhsRows, RegisterTile, RhsPanel
from tilewright.schedules.cpu.loops.sweeps import Span, sweep, sweep_rows
from tilewright.schedules.cpu.loops.values import Scope, Values
from tilewright.schedules.cpu.vector_math import exp_of_weight
from tilewright.search_space.cpu.attention import AttentionSpace
from tilewright.search_space.cpu.blocking import round_up
from tilewright.search_space.instructions import INSTRUCTIONS
from tilewright.search_space.ir import expressions as source
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import rewrite, symbol, variable
from tilewright.search_space.ir.nests import read, slot, write
from tilewright.search_space.space import Knobs

_KEY = variable("key") - symbol("key.start")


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


class _Attention:
    def __init__(self, scope: Scope, space: AttentionSpace, knobs: Knobs) -> None:
        self.a = a = space.attention
        self.unit = Multiplier(INSTRUCTIONS["fma"], space.hardware.vector)
        self.knobs, self.lanes, self.depth, self.out = knobs, scope.lanes, space.depth, space.out
        self.axes = {**a.axes, "kv_head": a.axes["head"] // a.group, "key": a.keys, "depth": a.depth}
        self.batch, self.heads, self.queries, self.keys = (
            let(scope.index(self.axes[n])) for n in ("batch", "head", "query", "key")
        )

    def effects(self, result: source.Expr) -> tuple[source.Expr, ...]:
        effects: tuple[source.Expr, ...] = rewrite(self.a.effects, lambda node: node, {slot(0, "float32"): result})
        return effects

    def block_of(self, number: Expr, seen: Expr) -> Span:
        start = let(number * self.knobs["block_k"])
        return start, let(minimum(start + self.knobs["block_k"], seen))


class _AlongQueries(_Attention):
    """Queries lie in the lanes, so q and the result are transposed, and k and v are read in place."""

    def emit(self, scope: Scope) -> None:
        lanes, rows = self.lanes, self.knobs["rows"]
        self.width = width = self.knobs["vectors"] * lanes
        query = variable("query") - symbol("query.start")
        self.score = _KEY * width + query
        counts = [self.batch, self.heads, ceil_steps(self.queries, width)]
        with tasks(let(math.prod(counts)), self.knobs["threads"]) as number:
            batch, head, block = digits(number, counts)
            start = let(block * width)
            queries = start, let(minimum(start + width, self.queries))
            scope = scope.at(batch=batch, head=head, kv_head=opaque(head // self.a.group), **{"query.start": start})
            scope = scope.having(
                queries=_filled(self.depth * width, lanes, 0),
                scores=Memory.stack("float32", round_up(self.knobs["block_k"], rows) * width),
                results=_filled(round_up(self.out, rows) * width, lanes, 0),
            )
            largest, total = _filled(width, lanes, -math.inf), _filled(width, lanes, 0)
            scaled = write("queries", variable("depth") * width + query, self.a.q * self.a.scale)
            sweep_rows(scope, self.axes, "depth", (0, self.depth), "query", queries, width, [scaled])

            seen = let(minimum(queries[1], self.keys)) if self.a.causal else self.keys
            with loop(0, ceil_steps(seen, self.knobs["block_k"])) as step:
                keys = self.block_of(step, seen)
                here = scope.at(**{"key.start": keys[0]})
                self._scores(here, keys, queries)
                self._add_values(here, keys, self._weights(here, keys, start, largest, total))

            factors = [_reciprocal(let(total.load(at, lanes))) for at in range(0, width, lanes)]
            results = scope.memories["results"]
            with loop(0, self.out) as out:
                for v, factor in enumerate(factors):
                    results.store(out * width + v * lanes, results.load(out * width + v * lanes, lanes) * factor, lanes)
            effects = self.effects(read("results", variable("out") * width + query, "float32"))
            sweep_rows(scope, self.axes, "query", queries, "out", (0, self.out), self.out, effects)

    def _in_memory(self, scope: Scope, operand: source.Expr, axis: str, keys: Span) -> tuple[Memory, Expr, Expr, Expr]:
        """A block of k or v as float32: its memory, its start, and its strides along the keys and `axis`."""
        steps = [stride(operand.offset, name) for name in ("key", axis)] if operand.op == "read" else [None]
        if None not in steps:
            start = scope.at(**{"key": keys[0], axis: 0}).index(operand.offset)
            return scope.memories[operand.buffer], let(start), let(scope.index(steps[0])), let(scope.index(steps[1]))
        length = self.axes[axis]
        scope = scope.having(block=Memory.workspace("float32", self.knobs["block_k"] * length))
        sweep_rows(
            scope,
            self.axes,
            "key",
            keys,
            axis,
            (0, length),
            length,
            [write("block", _KEY * length + variable(axis), operand)],
        )
        return scope.memories["block"], 0, length, 1

    def _product(self, lhs: LhsRows, rhs: Memory, steps: Expr) -> list[list[Expr]]:
        """Rows of k or v times a panel that has the queries in its lanes."""
        vectors = self.knobs["vectors"]
        tile = RegisterTile.of(self.unit, len(lhs.starts), vectors, unroll=2)
        tile.add(lhs, RhsPanel(rhs, 0, self.width, vectors, "float32"), steps)
        return tile.sums()

    def _scores(self, scope: Scope, keys: Span, queries: Span) -> None:
        memory, start, per_key, per_depth = self._in_memory(scope, self.a.k, "depth", keys)
        rows, count, scores = self.knobs["rows"], let(keys[1] - keys[0]), scope.memories["scores"]
        with loop(0, ceil_steps(count, rows)) as number:
            starts = [let(start + minimum(number * rows + r, count - 1) * per_key) for r in range(rows)]
            sums = self._product(LhsRows(memory, starts, per_depth), scope.memories["queries"], self.depth)
            for r, values in enumerate(sums):
                for v, value in enumerate(values):
                    scores.store(number * (rows * self.width) + (r * self.width + v * self.lanes), value, self.lanes)
        if self.a.bias is not None:
            biased = write("scores", self.score, read("scores", self.score, "float32") + self.a.bias)
            sweep_rows(scope, self.axes, "key", keys, "query", queries, self.width, [biased])

    def _weights(self, scope: Scope, keys: Span, first_query: Expr, largest: Memory, total: Memory) -> list[Expr]:
        """Turn the scores into weights. Returns what the sums so far must be multiplied by."""
        lanes, scores, count = self.lanes, scope.memories["scores"], let(keys[1] - keys[0])
        columns = range(0, self.width, lanes)
        before = [let(largest.load(at, lanes)) for at in columns]
        with loop(0, count) as key:
            for at in columns:
                score = let(scores.load(key * self.width + at, lanes))
                if self.a.causal:
                    ahead = splat(index(minimum(keys[0] + key - first_query, self.width)).astype("int32"), lanes)
                    lane = constants("int32", range(at, at + lanes))
                    score = let(tirx.Select(lane < ahead, like(score, -math.inf), score))
                    scores.store(key * self.width + at, score, lanes)
                largest.store(at, _larger(score, let(largest.load(at, lanes))), lanes)
        shifts = [_finite(let(largest.load(at, lanes))) for at in columns]
        factors = [exp_of_weight(old - shift) for old, shift in zip(before, shifts, strict=True)]
        for at, factor in zip(columns, factors, strict=True):
            total.store(at, total.load(at, lanes) * factor, lanes)
        with loop(0, count) as key:
            for at, shift in zip(columns, shifts, strict=True):
                weight = exp_of_weight(scores.load(key * self.width + at, lanes) - shift)
                scores.store(key * self.width + at, weight, lanes)
                total.store(at, total.load(at, lanes) + weight, lanes)
        kept = Memory.stack("float32", self.width, volatile=True)  # the registers are needed for the tiles
        for at, factor in zip(columns, factors, strict=True):
            kept.store(at, factor, lanes)
        return [kept.load(at, lanes) for at in columns]

    def _add_values(self, scope: Scope, keys: Span, factors: list[Expr]) -> None:
        memory, start, per_key, per_out = self._in_memory(scope, self.a.v, "out", keys)
        rows, results, lanes = self.knobs["rows"], scope.memories["results"], self.lanes

        def add(first: Expr, height: int) -> None:
            starts = [let(start + first * per_out) + r * per_out for r in range(height)]
            sums = self._product(LhsRows(memory, starts, per_key), scope.memories["scores"], let(keys[1] - keys[0]))
            for v, factor in enumerate(map(let, factors)):
                for r in range(height):
                    at = first * self.width + (r * self.width + v * lanes)
                    results.store(at, results.load(at, lanes) * factor + sums[r][v], lanes)

        with loop(0, self.out // rows) as number:
            add(number * rows, rows)
        if self.out % rows:
            add(self.out - self.out % rows, self.out % rows)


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

    def _vector(self, scope: Scope, operand: source.Expr, axis: str, start: int) -> Expr:
        left = self.axes[axis] - start
        values = Values(scope.at(**{axis: start}), axis, left if left < self.lanes else None)
        value = values(operand)
        return value if values.count is None else let(tirx.Select(values.mask, value, like(value, 0)))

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
