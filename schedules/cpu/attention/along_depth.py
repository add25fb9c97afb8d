"""Attention for one query at a time, as in a step of decoding."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.attention.softmax import Attention, filled, finite, larger, reciprocal
from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    ceil_steps,
    digits,
    fold_lanes,
    lane_sums,
    let,
    like,
    loop,
    minimum,
    opaque,
    pair_sums,
    splat,
    tasks,
    zeros,
)
from tilewright.schedules.cpu.loops.sweeps import Span, sweep
from tilewright.schedules.cpu.loops.values import Scope, Values
from tilewright.schedules.cpu.vector_math import exp_of_weight
from tilewright.search_space.cpu.blocking import share
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.integers import round_up
from tilewright.search_space.ir.expressions import symbol, variable
from tilewright.search_space.ir.nests import read

_QUAD = 4  # keys whose products are summed into one vector
# Fewer results than this are joined faster than a second thread wakes.
_PARALLEL_RESULTS = 1 << 13


class AlongDepth(Attention):
    """The kernel whose vectors run along the depth. The heads of a tile share each key and value that is loaded.

    For each of a task's heads, its `state` has a row with three parts: the results so far (`outs` floats), the largest
    score in every lane of a vector, and a vector of sums of weights.
    """

    def emit(self, scope: Scope) -> None:
        """Emit the tasks, and if threads take slices of the keys, a second loop that joins their states."""
        lanes, slices, space = self.lanes, self.knobs["slices"], self.space
        self.multiplier = dataclasses.replace(self.multiplier, ordered=self.multiplier.isa.name == "avx2")
        self.depths, self.outs = round_up(self.depth, lanes), round_up(self.out, lanes)
        self.row = round_up(self.outs + 2 * lanes, CACHE_LINE // 4)
        self.task_heads = space.heads if space.has_all_heads(self.knobs) else self.knobs["heads"]
        counts, size = [self.batch, self.queries, space.heads // self.task_heads, slices], self.task_heads * self.row
        total = let(math.prod(counts))
        shared = Memory.workspace("float32", total * size) if slices > 1 else None
        with tasks(total, self.knobs["threads"]) as number:
            batch, query, block, part = digits(number, counts)
            state, start = (shared, let(number * size)) if shared else (Memory.workspace("float32", size), 0)
            here = scope.at(batch=batch, query=query)
            first = let(block * self.task_heads)
            seen = self.seen_by(query + 1)
            ends = share(ceil_steps(seen, lanes), slices, part)
            self._task(here.having(state=state), start, first, *(opaque(minimum(end * lanes, seen)) for end in ends))
            if not shared:
                self._finish(here.having(state=state), 0, first)
        if shared:
            large = space.batch * space.queries * space.heads * self.out >= _PARALLEL_RESULTS
            with tasks(let(self.batch * self.queries), self.knobs["threads"] if large else 1) as number:
                batch, query = digits(number, counts[:2])
                here = scope.at(batch=batch, query=query).having(state=shared)
                self._finish(here, let(number * (slices * size)), 0)

    def _task(self, scope: Scope, start: TirExpr, first: TirExpr, *keys: TirExpr) -> None:
        """Emit one task, for the heads from `first` on and a span of `keys`. Its state begins at `start`.

        For each block of keys and each tile of heads it multiplies q by k, turns the scores into weights, and adds the
        weighted values.
        """
        lanes, heads, block, state = self.lanes, self.knobs["heads"], self.knobs["block_k"], scope.memories["state"]
        scope = scope.having(
            queries=Memory.workspace("float32", self.task_heads * self.depths),
            quads=Memory.stack("float32", heads * block // _QUAD * lanes),
            scores=Memory.stack("float32", heads * block),
        )
        if self.space.has_all_heads(self.knobs):
            self._fetch_first_block(scope, *keys)
        with loop(0, self.task_heads) as head:
            for at in range(0, self.depth, lanes):
                q = self._vector(scope.at(head=first + head), self.step.q * self.step.scale, "depth", at)
                scope.memories["queries"].store(head * self.depths + at, q, lanes)
            for at in range(0, self.outs + 2 * lanes, lanes):
                value = -math.inf if at == self.outs else 0
                state.store(start + head * self.row + at, like(zeros("float32", lanes), value), lanes)
        factors = Memory.stack("float32", heads * lanes)
        for span in self.blocks(*keys):
            with self.multiplier.declare(), loop(0, self.task_heads // heads) as tile:
                head, rows = let(tile * heads), let(start + tile * (heads * self.row))
                here = scope.at(kv_head=opaque((first + head) // self.step.group), tile=tile, **{"key.start": span[0]})
                self._products(here, span, let(head * self.depths))
                with loop(0, heads) as h:
                    factor = self._weights(here.at(head=first + head + h), span, h, let(rows + h * self.row))
                    factors.store(h * lanes, factor, lanes)
                for at in range(0, self.out, self.knobs["vectors"] * lanes):
                    self._add_values(here, span, at, rows, factors)

    def _ahead(self, scope: Scope, key: TirExpr) -> Scope:
        """Return the key and head to prefetch while `key` is read.

        Between them, a block's tiles fetch the next block in the order in which a cache stores it. Memory is twice as
        fast that way.
        """
        if not self.space.has_all_heads(self.knobs):
            return super()._ahead(scope, key)
        start, tile = (scope.index(symbol(name)) for name in ("key.start", "tile"))
        shared, tiles = self.task_heads // self.step.group, self.step.group // self.knobs["heads"]
        position = (tile * self.knobs["block_k"] + (key - start)) // tiles
        return scope.at(key=start + self.knobs["block_k"] + position // shared, kv_head=position % shared)

    def _fetch_first_block(self, scope: Scope, first: TirExpr, stop: TirExpr) -> None:
        for operand, axis, length in ((self.step.k, "depth", self.depth), (self.step.v, "out", self.out)):
            with (
                loop(first, minimum(first + self.knobs["block_k"], stop)) as key,
                loop(0, self.task_heads // self.step.group) as head,
            ):
                T.evaluate(0)
                for at in range(0, length, self.lanes):
                    self._fetch(scope.at(key=key, kv_head=head), operand, axis, at)

    def _products(self, scope: Scope, keys: Span, queries_at: TirExpr) -> None:
        """Store the products of q and a block of keys in `quads`, with their lanes yet to be summed.

        Keys past the end repeat the last.
        """
        lanes, heads, memories = self.lanes, self.knobs["heads"], scope.memories
        fits = (_QUAD + 1) * heads < self.space.hardware.vector.registers

        def tile(rows: Sequence[TirExpr]) -> list[list[TirExpr]]:
            """Return each head's products with the keys at `rows`, with two keys folded into each vector."""
            sums: list[list[TirExpr]] = [[zeros("float32", lanes)] * len(rows) for _ in range(heads)]
            for at in range(0, self.depth, lanes):
                qs = [let(memories["queries"].load(queries_at + (h * self.depths + at), lanes)) for h in range(heads)]
                for r, key in enumerate(rows):
                    k = let(self._load(scope, self.step.k, "depth", at, key))
                    for head_sums, q in zip(sums, qs, strict=True):
                        head_sums[r] = let(self.multiplier.step(head_sums[r], q, k))
            return [
                [pair_sums(head_sums[r], head_sums[r + 1], 0) for r in range(0, len(rows), 2)] for head_sums in sums
            ]

        with loop(0, ceil_steps(keys[1] - keys[0], lanes) * (lanes // _QUAD)) as quad:
            rows = [opaque(minimum(keys[0] + quad * _QUAD + r, keys[1] - 1)) for r in range(_QUAD)]
            pairs = tile(rows) if fits else map(operator.add, tile(rows[:2]), tile(rows[2:]))
            for h, (a, b) in enumerate(pairs):
                memories["quads"].store((h * self.knobs["block_k"] // _QUAD + quad) * lanes, pair_sums(a, b, 1), lanes)

    def _weights(self, scope: Scope, keys: Span, head: TirExpr, row: TirExpr) -> TirExpr:
        """Store one head's weights in `scores`, and return the factor by which its results so far must be rescaled."""
        lanes, (quads, scores, state) = self.lanes, (scope.memories[name] for name in ("quads", "scores", "state"))
        count, start = ceil_steps(keys[1] - keys[0], lanes), let(head * self.knobs["block_k"])
        before, cell = let(state.load(row + self.outs, lanes)), Memory.stack("float32", lanes)
        cell.store(0, before, lanes)
        with loop(0, count) as v:
            first, at = let(v * lanes + keys[0]), let((start + v * lanes) * (lanes // _QUAD))
            values = Values(scope.at(key=first), "key", let(minimum(keys[1] - first, lanes)))
            score = lane_sums([let(quads.load(at + n * lanes, lanes)) for n in range(lanes // _QUAD)], level=2)
            score = score if self.step.bias is None else score + values(self.step.bias)
            score = let(tirx.Select(values.mask, score, like(score, -math.inf)))
            scores.store(start + v * lanes, score, lanes)
            cell.store(0, larger(score, let(cell.load(0, lanes))), lanes)
        after = opaque(splat(fold_lanes(cell.load(0, lanes), lanes, larger), lanes))
        state.store(row + self.outs, after, lanes)
        shift = finite(after)
        factor = exp_of_weight(before - shift)
        cell.store(0, state.load(row + (self.outs + lanes), lanes) * factor, lanes)
        with loop(0, count) as v:
            weight = exp_of_weight(scores.load(start + v * lanes, lanes) - shift)
            scores.store(start + v * lanes, weight, lanes)
            cell.store(0, cell.load(0, lanes) + weight, lanes)
        state.store(row + (self.outs + lanes), cell.load(0, lanes), lanes)
        return factor

    def _add_values(self, scope: Scope, keys: Span, first: int, rows: TirExpr, factors: Memory) -> None:
        """Rescale some vectors of the tile's results, from column `first` on, and add a block's weighted values."""
        lanes, state, heads = self.lanes, scope.memories["state"], range(self.knobs["heads"])
        starts = range(first, min(first + self.knobs["vectors"] * lanes, self.out), lanes)
        sums = {(head, start): Memory.stack("float32", lanes) for head in heads for start in starts}
        for (head, start), register in sums.items():
            so_far = state.load(rows + (head * self.row + start), lanes)
            register.store(0, so_far * factors.load(head * lanes, lanes), lanes)
        with loop(0, keys[1] - keys[0]) as key:
            scores = scope.memories["scores"]
            weights = [let(splat(scores.load(key + head * self.knobs["block_k"]), lanes)) for head in heads]
            for start in starts:
                value = let(self._load(scope, self.step.v, "out", start, keys[0] + key))
                for head in heads:
                    cell = sums[head, start]
                    cell.store(0, self.multiplier.step(cell.load(0, lanes), weights[head], value), lanes)
        for (head, start), register in sums.items():
            state.store(rows + (head * self.row + start), register.load(0, lanes), lanes)

    def _finish(self, scope: Scope, start: TirExpr, first: TirExpr) -> None:
        """Join the slices in a fixed order, and write the results."""
        lanes, state, slices = self.lanes, scope.memories["state"], self.knobs["slices"]
        with loop(0, self.task_heads) as head:
            row, step = let(start + head * self.row), self.task_heads * self.row
            results, largest, total = (filled(n, lanes, x) for n, x in ((self.outs, 0), (lanes, -math.inf), (lanes, 0)))
            with loop(0, slices) as part:
                part_largest = let(state.load(row + part * step + self.outs, lanes))
                largest.store(0, larger(part_largest, let(largest.load(0, lanes))), lanes)
            shift = finite(let(largest.load(0, lanes)))
            with loop(0, slices) as part:
                at = let(row + part * step)
                factor = exp_of_weight(state.load(at + self.outs, lanes) - shift)
                total.store(0, state.load(at + (self.outs + lanes), lanes) * factor + total.load(0, lanes), lanes)
                for v in range(0, self.outs, lanes):
                    results.store(v, state.load(at + v, lanes) * factor + results.load(v, lanes), lanes)
            total.store(0, reciprocal(let(fold_lanes(total.load(0, lanes), lanes, operator.add))))
            result = read("results", variable("out"), "float32") * read("total", 0, "float32")
            here = scope.at(head=first + head).having(results=results, total=total)
            sweep(here, self.axes, "out", (0, self.out), self.effects(result), 1)
