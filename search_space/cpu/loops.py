"""The knobs of a plain loop nest. The access analysis proposes the vector axis and the tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from tilewright.search_space.cpu.blocking import distinct
from tilewright.search_space.cpu.costs import FAR_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE
from tilewright.search_space.cpu.steps import Setting, StepSpace, span
from tilewright.search_space.integers import ceil_div, round_up
from tilewright.search_space.ir import access
from tilewright.search_space.ir.access import Access, accesses, stride
from tilewright.search_space.ir.expressions import (
    Expr,
    Size,
    index_atom,
    nodes,
    substitute,
    terms_of,
    variables_of,
)
from tilewright.search_space.ir.nests import Nest, Pass
from tilewright.search_space.ir.program import cost
from tilewright.search_space.space import Cost, Knob, Knobs

# The value of the `vector` knob by which each pass takes its own best reduction axis.
INNER = "inner"
# A value of this many instructions that two passes compute is worth keeping between them.
_WORTH_KEEPING = 6
_ITEM_ELEMENTS = 2048  # the elements that pay for computing an item's indices
# The cycles to begin an item, to begin a row of vectors, and to fold a vector's lanes into one value.
_ITEM_CYCLES, _ROW_CYCLES, _FOLD_CYCLES = 20, 3, 30
_SLOT_CYCLES = 0.3  # for each fold of a vector into its slot, with vectors along a pointwise axis
_LOOP_SHARE = 0.2  # what a loop that is not unrolled adds to its work
_KEPT_SHARE = 0.8  # the share of the work that remains if values are kept between passes
_UNHIDDEN_SHARE = 0.2  # the share of the shorter of arithmetic and traffic that the longer does not hide


def transposable(read: Access, vector: str, block: str | None) -> bool:
    """Return whether a read that is strided along the vector axis is contiguous along the block axis."""
    regular = stride(read.offset, vector) not in (None, 0, 1, -1, 2)
    direct = not any(node.op in ("checked", "slot") for node in nodes(read.offset))
    return block is not None and not read.write and regular and direct and stride(read.offset, block) == 1


class LoopSpace(StepSpace):
    """The space of a loop nest. Threads share items, each a tile of the vector axis by a block of the block axis.

    The knobs are:
        vector: The pointwise axis along which vectors run, or `INNER`.
        tile: The length of an item along that axis.
        unroll: The vectors in one turn of the innermost loop.
        keep: 1 if the values in `shared` are kept between passes, and not computed again.
        tasks: The tasks for each thread.
    """

    def __init__(self, nest: Nest, setting: Setting) -> None:
        """Evaluate the nest's extents at the tuned size, and count the bytes that it moves, once for each buffer."""
        super().__init__(setting)
        self.nest = nest
        self.extents = {name: self.extent(extent) for name, extent in nest.axes.items()}
        self.reduces = any(nest_pass.axes for nest_pass in nest.passes)
        self.block_axis = functools.cache(self._block_axis)
        self._work = functools.cache(self._vector_work)
        visits = ((nest_pass, {**self.extents, **self._extents_of(nest_pass)}) for nest_pass in nest.passes)
        moved = {
            a.buffer: access.moved_bytes(a, extents)
            for nest_pass, extents in visits
            for a in accesses(nest_pass.effects)
        }
        self.bytes = sum(moved.values())

    def extent(self, size: Size) -> int:
        """Return an axis's extent at the tuned size.

        Where it depends on a part's number, take the first, a whole one.
        """
        return max(self.value(substitute(size, dict.fromkeys(variables_of(size), 0))), 1)

    def knobs(self) -> Sequence[Knob]:
        return [
            Knob("vector", self._vector),
            Knob(
                "threads",
                lambda knobs: self.thread_counts(self._work(knobs["vector"]) + self.bytes / L2_BYTES_PER_CYCLE),
            ),
            Knob("tile", self._tile),
            Knob("unroll", self._unroll),
            Knob("keep", lambda knobs: [1, 0] if knobs["vector"] == INNER and self.shared else [0]),
            Knob("tasks", self._tasks),
        ]

    def inner_axis(self, nest_pass: Pass) -> str:
        """Return the axis that a pass is vectorised along when the pointwise axes are not."""
        return min(reversed(list(nest_pass.axes)), key=lambda name: self._pass_work(nest_pass, name, None))

    def _block_axis(self, vector: str) -> str | None:
        """Return the pointwise axis of the loop just outside the vector's."""
        others = [name for name in self.nest.axes if name != vector]
        if self.reduces:
            return others[-1] if others else None
        touched = accesses(self.nest.effects)
        return max(reversed(others), key=lambda name: sum(transposable(a, vector, name) for a in touched), default=None)

    def transposes(self, vector: str) -> bool:
        """Return whether vectors along this axis need some read to be transposed in registers."""
        return not self.reduces and any(
            transposable(a, vector, self.block_axis(vector)) for a in accesses(self.nest.effects)
        )

    def block(self, knobs: Knobs) -> int:
        """Return the steps of the block axis in one item of work: enough to pay for computing the item's indices."""
        vector, axis = knobs["vector"], self.block_axis(knobs["vector"])
        if axis is None or self.transposes(vector):
            return 1 if axis is None else self.lanes
        per_step = max(math.prod(self._extents_of(nest_pass).values()) for nest_pass in self.nest.passes) * max(
            knobs["tile"], 1
        )
        others = math.prod(self.extents.values()) // self.extents[axis] // max(knobs["tile"], 1)
        for_threads = max(self.extents[axis] * max(others, 1) // (8 * knobs["threads"]), 1)
        return int(min(ceil_div(_ITEM_ELEMENTS, per_step), for_threads, self.extents[axis]))

    def items(self, knobs: Knobs) -> dict[str, tuple[int, Size]]:
        """Return, for each pointwise axis, the length of an item along it and the number of items."""
        lengths = {self.block_axis(knobs["vector"]): self.block(knobs), knobs["vector"]: knobs["tile"]}
        steps = {name: lengths.get(name, 1) for name in self.nest.axes}
        return {n: (step, index_atom("quotient", self.nest.axes[n] + (step - 1), step)) for n, step in steps.items()}

    @functools.cached_property
    def shared(self) -> list[tuple[Expr, int]]:
        """Costly values that several passes over the same axes compute, each with the first such pass."""
        kept: dict[Expr, int] = {}
        passes = self.nest.passes
        for number, current in enumerate(passes):
            fixed = all(isinstance(extent, int) or not extent.variables for extent in current.axes.values())
            if not (current.axes and fixed and 4 * math.prod(self._extents_of(current).values()) <= self.hardware.l2):
                continue
            alike = (other for other in passes[number + 1 :] if other.axes == current.axes)
            later = {node for other in alike for node in nodes(other.effects)}
            repeated = [
                node
                for node in nodes(current.effects)
                if node in later and node.variables >= set(current.axes) and node.dtype.startswith("float")
            ]
            # Only the outermost values are kept, and not their operands.
            inside = {part for node in (*repeated, *kept) for part in nodes(node.args)}
            for node in repeated:
                if node not in inside and node not in kept and cost(node) >= _WORTH_KEEPING:
                    kept[node] = number
        return list(kept.items())

    def _extents_of(self, nest_pass: Pass) -> dict[str, int]:
        return {name: self.extent(extent) for name, extent in nest_pass.axes.items()}

    def _vector(self, _: Knobs) -> Sequence[str]:
        varying = variables_of(tuple(extent for nest_pass in self.nest.passes for extent in nest_pass.axes.values()))
        options = [name for name in reversed(list(self.nest.axes)) if name not in varying]
        options = sorted([INNER, *options] if self.reduces or not options else options, key=self._work)
        return [name for name in options if self._work(name) <= 2 * self._work(options[0])][:3]

    def _tile(self, knobs: Knobs) -> Sequence[int]:
        """Return the choices for a tile's length along the vector axis, or 0 if vectors run along a reduction."""
        vector, threads = knobs["vector"], knobs["threads"]
        if vector == INNER:
            return [0]
        extent = self.extents[vector]
        rest = math.prod(self.extents.values()) // extent
        if self.transposes(vector):
            lengths = [128, 32, 512]
        elif self.reduces:
            # A tile's slots should stay in L1, and so should the data that later passes read again.
            lengths = [1024, 4096, 256, 64]
        else:
            lengths = [8192]
        counts = [ceil_div(extent, length) for length in lengths]
        counts = [round_up(count, threads) if rest * count < 8 * threads else count for count in counts]
        tiles = distinct(round_up(ceil_div(extent, count), self.lanes) for count in counts)
        # At another run-time size, a tile of the whole axis would be too short.
        return tiles if isinstance(self.nest.axes[vector], int) else distinct(max(tile, min(lengths)) for tile in tiles)

    def _unroll(self, knobs: Knobs) -> Sequence[int]:
        # What is set once for each point does not crowd the loops over its terms.
        repeated = (
            [e for e in nest_pass.effects if e.op != "fold" or e.kind != "set"] for nest_pass in self.nest.passes
        )
        costliest = max(sum(map(cost, effects)) for effects in repeated)
        if self.transposes(knobs["vector"]):
            return [1]
        if costliest <= 30:
            return [4, 2, 1]
        return [2, 1] if costliest <= 150 else [1]

    def _tasks(self, knobs: Knobs) -> Sequence[int]:
        """Return the choices for the number of tasks of each thread."""
        items = math.prod(self.value(count) for _, count in self.items(knobs).values())
        if knobs["threads"] == 1:
            return [1]
        least = 4 if self.setting.dynamic else 1
        return distinct(max(min(count, ceil_div(items, knobs["threads"])), least) for count in (4, 16, 1))

    def _access_work(self, target: Access, vector: str, block: str | None) -> float:
        """Estimate the cycles that an access takes for one vector."""
        step = stride(access.once_a_vector(target.offset, vector, self.lanes), vector)
        if step in (0, 1):  # one whole vector, or one element for all lanes
            return 1.5 if target.write else 0.5
        # Whole vectors are moved, and their lanes are shuffled.
        if step == 2 or (not target.write and (step == -1 or transposable(target, vector, block))):
            return 4
        irregular = any(
            len(atoms) > 1 or atoms[0].op != "var" for atoms in terms_of(target.offset) if vector in variables_of(atoms)
        )
        # The ends of a padded or joined axis get loops of their own, which are contiguous.
        if irregular and all(
            node.op in ("var", "sym", "clamp") for node in nodes(target.offset) if vector in node.variables
        ):
            return 2
        # Otherwise the lanes are moved one by one. With no even stride, each lane's offset is computed too.
        if step is None:
            return 3 * self.lanes
        return 2 * self.lanes if target.write else self.lanes

    def _pass_work(self, nest_pass: Pass, vector: str, block: str | None) -> float:
        """Estimate the cycles of arithmetic and accesses in one pass, with vectors along `vector`."""
        extents = {**self.extents, **self._extents_of(nest_pass)}
        per_vector = cost(nest_pass.effects) / 2 + sum(
            self._access_work(a, vector, block) for a in accesses(nest_pass.effects)
        )
        rows = math.prod(extents.values()) / extents.get(vector, 1)
        folds = sum(effect.op == "fold" for effect in nest_pass.effects)
        if vector in nest_pass.axes:
            return float(
                rows * (ceil_div(extents[vector], self.lanes) * per_vector + _ROW_CYCLES)
                + folds * _FOLD_CYCLES * math.prod(self.extents.values())
            )
        return float(
            rows * (ceil_div(extents.get(vector, 1), self.lanes) * (per_vector + _SLOT_CYCLES * folds) + _ROW_CYCLES)
        )

    def _vector_work(self, vector: str) -> float:
        def axis(nest_pass: Pass) -> str:
            return self.inner_axis(nest_pass) if vector == INNER and nest_pass.axes else vector

        block = None if self.reduces else self.block_axis(vector)
        return sum(self._pass_work(nest_pass, axis(nest_pass), block) for nest_pass in self.nest.passes) + 1

    def cost(self, knobs: Knobs) -> Cost:
        """Model a candidate's time as its arithmetic and its memory traffic, which mostly overlap."""
        vector, tile, threads = knobs["vector"], knobs["tile"], knobs["threads"]
        items = max(math.prod(self.value(count) for _, count in self.items(knobs).values()), 1)
        compute = (
            self._work(vector) * (1 + _LOOP_SHARE / knobs["unroll"]) * (_KEPT_SHARE if knobs["keep"] else 1)
            + items * _ITEM_CYCLES
        )
        far = self.bytes > threads * self.hardware.l2
        memory = self.bytes / (FAR_BYTES_PER_CYCLE if far else L2_BYTES_PER_CYCLE)
        if tile and tile < self.extents[vector]:
            memory *= 1 + 64 / tile  # each short run restarts the prefetcher
        # The bytes of one item, which a nest of several passes reads more than once.
        revisited = 0.0
        if len(self.nest.passes) > 2:
            revisited = max(tile, 1) * self.bytes / math.prod(self.extents.values())
        if revisited > self.hardware.l2:
            memory *= 2
        tasks = min(items, threads * knobs["tasks"])
        cycles = span(max(compute, memory) + _UNHIDDEN_SHARE * min(compute, memory), tasks, threads)
        # With few items in a task, the task that has one more decides the time.
        cycles *= ceil_div(items, tasks) * tasks / items if items < 4 * tasks else 1
        features = {
            "compute_share": compute / threads / cycles,
            "memory_share": memory / threads / cycles,
            "revisited_over_l1": revisited / self.hardware.l1,
            "along_reduction": vector == INNER,
            "reduces": self.reduces,
            "transposed": self.transposes(vector),
            "passes": len(self.nest.passes),
            "effects": len(self.nest.effects),
            "threaded": threads > 1,
            "tasks_per_thread": tasks / threads,
            "items_per_task": items / tasks,
            "tile_vectors": tile / self.lanes,
            "tile_share": tile and tile / self.extents[vector],
            **{name: knobs[name] for name in ("unroll", "keep")},
        }
        return Cost("loops", cycles, features)

    def describe(self, knobs: Knobs) -> list[str]:
        lines = [f"loops over {axes_text(self.nest.axes) or 'one point'}; vectors along {knobs['vector']}"]
        for number, nest_pass in enumerate(self.nest.passes):
            extents = {**self.extents, **self._extents_of(nest_pass)}
            if touched := accesses(nest_pass.effects):
                lines.append(f"  pass {number}" + (f" over {axes_text(nest_pass.axes)}" if nest_pass.axes else ""))
                lines += access_lines(touched, extents)
        return lines


def axes_text(axes: Mapping[str, Size]) -> str:
    return ", ".join(f"{name}={extent}" for name, extent in axes.items())


def access_lines(touched: Sequence[Access], extents: dict[str, int]) -> list[str]:
    """Describe each access and the axis along which it is contiguous, as lines for people to read."""
    lines = []
    for one in touched:
        best = access.contiguous_axis(one, extents)
        how = "along no axis" if best is None else f"along {best[0]}" + (f" tiled by {best[1]}" if best[1] != 1 else "")
        lines.append(f"    {'write' if one.write else 'read'} {one.buffer}[{one.offset}]: contiguous {how}")
    scores = access.contiguous_bytes(touched, extents)
    return [*lines, f"    contiguous bytes, with writes counted twice: {axes_text(scores)}"] if scores else lines
