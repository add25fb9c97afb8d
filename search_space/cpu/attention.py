"""The knobs of attention. Keys are taken a block at a time, so memory is linear in the lengths."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.search_space.cpu.blocking import distinct
from tilewright.search_space.cpu.costs import (
    FAR_BYTES_PER_CYCLE,
    FMA_PER_CYCLE,
    ROW_LOAD_CYCLES,
    VECTOR_LOAD_CYCLES,
    tile_features,
)
from tilewright.search_space.cpu.loops import access_lines, axes_text
from tilewright.search_space.cpu.steps import Setting, StepSpace, span
from tilewright.search_space.instructions import Instruction, instructions_for
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.ir.nests import AttentionNest
from tilewright.search_space.ir.ranges import narrowed
from tilewright.search_space.ir.tensors import AFTER_CACHE
from tilewright.search_space.space import Cost, Knob, Knobs

_SOFTMAX_CYCLES = 10  # for one vector of scores
_KEY_CYCLES = 3  # for each key and head beside the products, with vectors along the depth
_L1_MISS_FACTOR = 1.03  # the slowdown of a task whose queries, scores and results do not fit L1


class AttentionSpace(StepSpace):
    """The space of an attention step. The knob `vector` picks one of two kernels.

    With "query", a task has a block of queries in its lanes, and softmax needs no sum across lanes. With "depth", a
    tile has one query of `heads` heads that share their keys. A task then has one tile or, with several `slices`, all
    heads over one part of the keys.
    """

    def __init__(self, attention: AttentionNest, setting: Setting) -> None:
        super().__init__(setting)
        self.attention = attention
        self.batch, self.heads, self.queries, self.out = map(self.value, attention.axes.values())
        self.keys, self.depth = self.value(attention.keys), self.value(attention.depth)

    def knobs(self) -> Sequence[Knob]:
        cycles = self.batch * self.heads * self.queries * self.keys * (self.depth + self.out) / self.lanes
        return [
            Knob("threads", lambda _: self.thread_counts(cycles)),
            Knob("vector", self._vector),
            Knob("slices", self._slices),
            Knob("heads", self._heads),
            Knob("vectors", self._vectors),
            Knob("rows", self._rows),
            Knob("block_k", self._block_k),
        ]

    def instruction(self, knobs: Knobs) -> Instruction:
        """Return the instruction that multiplies q by k. bfloat16 needs the keys in memory, as whole 32-bit words."""
        k = narrowed(self.attention.k)
        in_words = k.op == "read" and k.dtype == "bfloat16" and stride(k.offset, "depth") == 1 and self.depth % 2 == 0
        narrow = self.attention.narrow and in_words and stride(k.offset, "key") is not None
        return instructions_for("bfloat16" if narrow and knobs["vector"] == "query" else "float32", self.hardware)[0]

    @property
    def result_tile(self) -> tuple[int, int]:
        """The number of queries and of vectors in a register tile of the result."""
        registers, needed = self.hardware.vector.registers, ceil_div(self.out, self.lanes)
        vectors = ceil_div(needed, ceil_div(needed, registers // 8))
        return min((registers - 2) // vectors - 1, 8), vectors

    def _vector(self, _: Knobs) -> Sequence[str]:
        if self.queries <= 2:
            return ["depth"]
        return ["query", "depth"] if self.queries < self.lanes else ["query"]

    def _slices(self, knobs: Knobs) -> Sequence[int]:
        """Return the numbers of parts into which the keys may be cut.

        A KV cache has a token's heads side by side, so slices read it in order. A timing cannot show that gain, since
        only a whole model finds its cache in main memory, so with a cache there is no other choice.
        """
        if knobs["vector"] != "depth":
            return [1]
        return [knobs["threads"]] if self.attention.causal == AFTER_CACHE else distinct([1, knobs["threads"]])

    def has_all_heads(self, knobs: Knobs) -> bool:
        """Return whether one task takes all the heads."""
        return bool(knobs["slices"] > 1 or self.attention.causal == AFTER_CACHE)

    def _heads(self, knobs: Knobs) -> Sequence[int]:
        group = self.attention.group if knobs["vector"] == "depth" else 1
        return [heads for heads in (4, 3, 2, 1) if group % heads == 0]

    def _vectors(self, knobs: Knobs) -> Sequence[int]:
        """Return the choices for a tile's width in vectors, which must leave its sums room in the registers."""
        registers = self.hardware.vector.registers
        if knobs["vector"] == "depth":
            # The sums, a weight for each head, and a value.
            fitting = (min(n // knobs["heads"], 8) for n in (registers - knobs["heads"] - 1, registers // 2))
            needed = ceil_div(self.out, self.lanes)
            return distinct(min(needed, max(n, 1)) for n in fitting)
        needed = ceil_div(self.queries, self.lanes)
        return [v for v in (4, 3, 2, 1) if v <= needed and 5 * v < registers and (v > 1 or needed <= 2)]

    def _rows(self, knobs: Knobs) -> Sequence[int]:
        if knobs["vector"] == "depth":
            return [1]
        most = min((self.hardware.vector.registers - 1) // knobs["vectors"] - 1, 8)
        return distinct([most, 4 if most > 4 else most])

    def _block_k(self, knobs: Knobs) -> Sequence[int]:
        if knobs["vector"] == "depth":
            return [32] if self.attention.causal == AFTER_CACHE else [256, 64]
        # Whole tiles of keys, in blocks of about equal length.
        lengths = (ceil_div(self.keys, ceil_div(self.keys, length)) for length in (64, 128, 256))
        return distinct(ceil_div(max(length, 32), knobs["rows"]) * knobs["rows"] for length in lengths)

    def cost(self, knobs: Knobs) -> Cost:
        """Model the time of one task, from its two products, its softmax and its traffic, and then of all tasks."""
        heads, rows, vectors = self.batch * self.heads, knobs["rows"], knobs["vectors"]
        traffic = 4 * self.keys * (self.depth + self.out) / FAR_BYTES_PER_CYCLE
        if knobs["vector"] == "depth":
            tasks = heads // knobs["heads"] * self.queries
            task = max(knobs["heads"] * self.keys * ((self.depth + self.out) / self.lanes + _KEY_CYCLES), traffic)
            if self.has_all_heads(knobs):
                work, tasks = task * tasks, self.batch * self.queries * knobs["slices"]
                task = work / tasks
        else:
            blocks, width = ceil_div(self.queries, vectors * self.lanes), vectors * self.lanes
            tasks, packing = heads * blocks, self.instruction(knobs).packing
            vectors = ceil_div(self.queries, self.lanes) / blocks
            # This is the mean number of keys that a block of queries attends to.
            seen = (
                min(self.keys, max(self.value(self.attention.cached), 0) + (self.queries + width) / 2)
                if self.attention.causal
                else self.keys
            )
            # One step of a register tile takes at least 2 cycles, and a task has `sums` such steps.
            step = max(rows * vectors / FMA_PER_CYCLE, 2) + ROW_LOAD_CYCLES * rows + VECTOR_LOAD_CYCLES * vectors
            sums = seen * (self.depth + self.out) / rows / packing
            in_l1 = 4 * width * (knobs["block_k"] + self.depth + self.out) <= self.hardware.l1
            task = (sums * step + seen * vectors * _SOFTMAX_CYCLES) * (1 if in_l1 else _L1_MISS_FACTOR)
            # Each vector of queries costs 4 cycles for an element of q or of the result, and one pass over its results
            # for each block of keys. Each vector of v costs 2 cycles, and the blocks share the traffic.
            task += (
                vectors * (4 * (self.depth + self.out) + self.out * ceil_div(int(seen), knobs["block_k"]))
                + 2 * seen * self.out / self.lanes
                + traffic / blocks
            )
        cycles = span(task * tasks, tasks, knobs["threads"])
        panel_bytes = 4 * knobs["vectors"] * self.lanes * (knobs["block_k"] + self.depth + self.out)
        features = {
            **tile_features(self.keys, rows, knobs["vectors"], self.hardware),
            "along_reduction": knobs["vector"] == "depth",
            "threaded": knobs["threads"] > 1,
            "tasks_per_thread": tasks / knobs["threads"],
            "causal": bool(self.attention.causal),
            "heads": knobs["heads"],
            "depth": knobs["block_k"],
            "panel_over_l1": panel_bytes / self.hardware.l1,
        }
        return Cost("attention", cycles, features)

    def describe(self, knobs: Knobs) -> list[str]:
        step = self.attention
        axes = {**step.axes, "kv_head": step.axes["head"] // step.group, "key": step.keys, "depth": step.depth}
        all_accesses = accesses(step.expressions)
        title = f"attention over {axes_text(axes)}; vectors along {knobs['vector']}"
        return [title, *access_lines(all_accesses, {name: self.value(extent) for name, extent in axes.items()})]
