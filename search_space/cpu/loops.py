"""The knobs of a plain loop nest. The access analysis proposes the vector axis and the tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tilewright.search_space.cpu.blocking import ceil_div, distinct, round_up
from tilewright.search_space.cpu.costs import FAR_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE
from tilewright.search_space.cpu.steps import Setting, StepSpace, span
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

# The `vector` knob's name for each pass's own best axis.
INNER = "inner"
# A value of this many instructions that two passes compute is worth keeping between them.
_WORTH_KEEPING = 6
_ITEM_ELEMENTS = 2048
_ITEM_CYCLES, _ROW_CYCLES, _FOLD_CYCLES = 20, 3, 30


def transposable(found: Access, vector: str, block: str | None) -> bool:
    """Whether a read that is strided along the vector axis is contiguous along the block axis."""
    regular = stride(found.offset, vector) not in (None, 0, 1, -1, 2)
    direct = not any(node.op in ("checked", "slot") for node in nodes(found.offset))
    return block is not None and not found.write and regular and direct and stride(found.offset, block) == 1


class LoopSpace(StepSpace):
    def __init__(self, nest: Nest, setting: Setting) -> None:
        super().__init__(setting)
        self.nest = nest
        self.extents = {name: self.extent(extent) for name, extent in nest.axes.items()}
        self.reduces = any(each.axes for each in nest.passes)
        self.block_axis = functools.cache(self._block_axis)
        self._work = functools.cache(self._vector_work)
        visits = ((each, {**self.extents, **self._extents_of(each)}) for each in nest.passes)
        moved = {a.buffer: access.moved_bytes(a, extents) for each, extents in visits for a in accesses(each.effects)}
        self.bytes = sum(moved.values())

    def extent(self, size: Size) -> int:
        """A part's extent depends on its number. The first is whole."""
        return max(self.value(substitute(size, dict.fromkeys(variables_of(size), 0))), 1)

    def knobs(self) -> Sequence[Knob]:
        return [
            Knob("vector", self._vector),
            Knob("threads", lambda knobs: self.thread_counts(self._work(knobs["vector"]) + self.bytes / 32)),
            Knob("tile", self._tile),
            Knob("unroll", self._unroll),
            Knob("keep", lambda knobs: [1, 0] if knobs["vector"] == INNER and self.shared else [0]),
            Knob("tasks", self._tasks),
        ]

    def inner_axis(self, each: Pass) -> str:
        """The axis that a pass is vectorised along when the pointwise axes are not."""
        return min(reversed(list(each.axes)), key=lambda name: self._pass_work(each, name, None))

    def _block_axis(self, vector: str) -> str | None:
        """The pointwise axis of the loop just outside the vector's."""
        others = [name for name in self.nest.axes if name != vector]
        if self.reduces:
            return others[-1] if others else None
        found = accesses(self.nest.effects)
        return max(reversed(others), key=lambda name: sum(transposable(a, vector, name) for a in found), default=None)

    def transposes(self, vector: str) -> bool:
        return not self.reduces and any(
            transposable(a, vector, self.block_axis(vector)) for a in accesses(self.nest.effects)
        )

    def block(self, knobs: Knobs) -> int:
        """Steps of the block axis in one item of work, enough to pay for finding the item's place."""
        vector, axis = knobs["vector"], self.block_axis(knobs["vector"])
        if axis is None or self.transposes(vector):
            return 1 if axis is None else self.lanes
        per_step = max(math.prod(self._extents_of(each).values()) for each in self.nest.passes) * max(knobs["tile"], 1)
        others = math.prod(self.extents.values()) // self.extents[axis] // max(knobs["tile"], 1)
        for_threads = max(self.extents[axis] * max(others, 1) // (8 * knobs["threads"]), 1)
        return int(min(ceil_div(_ITEM_ELEMENTS, per_step), for_threads, self.extents[axis]))

    def items(self, knobs: Knobs) -> dict[str, tuple[int, Size]]:
        """For each pointwise axis, the length of an item along it and their number."""
        lengths = {self.block_axis(knobs["vector"]): self.block(knobs), knobs["vector"]: knobs["tile"]}
        steps = {name: lengths.get(name, 1) for name in self.nest.axes}
        return {n: (step, index_atom("quotient", self.nest.axes[n] + (step - 1), step)) for n, step in steps.items()}

    @functools.cached_property
    def shared(self) -> list[tuple[Expr, int]]:
        """Costly values that several passes over the same axes compute, each with the first such pass."""
        found: dict[Expr, int] = {}
        passes = self.nest.passes
        for first, each in enumerate(passes):
            fixed = all(isinstance(extent, int) or not extent.variables for extent in each.axes.values())
            if not (each.axes and fixed and 4 * math.prod(self._extents_of(each).values()) <= self.hardware.l2):
                continue
            later = {node for other in passes[first + 1 :] if other.axes == each.axes for node in nodes(other.effects)}
            both = [
                n
                for n in nodes(each.effects)
                if n in later and n.variables >= set(each.axes) and n.dtype[:5] == "float"
            ]
            inside = {part for node in (*both, *found) for part in nodes(node.args)}
            found |= {n: first for n in both if n not in inside and n not in found and cost(n) >= _WORTH_KEEPING}
        return list(found.items())

    def _extents_of(self, each: Pass) -> dict[str, int]:
        return {name: self.extent(extent) for name, extent in each.axes.items()}

    def _vector(self, _: Knobs) -> Sequence[str]:
        varying = variables_of(tuple(extent for each in self.nest.passes for extent in each.axes.values()))
        options = [name for name in reversed(list(self.nest.axes)) if name not in varying]
        options = sorted([INNER, *options] if self.reduces or not options else options, key=self._work)
        return [name for name in options if self._work(name) <= 2 * self._work(options[0])][:3]

    def _tile(self, knobs: Knobs) -> Sequence[int]:
        vector, threads = knobs["vector"], knobs["threads"]
        if vector == INNER:
            return [0]
        extent = self.extents[vector]
        rest = math.prod(self.extents.values()) // extent
        if self.transposes(vector):
            lengths = [128, 32, 512]
        elif self.reduces:
            # Its slots should stay in L1, and so should the data that later passes read again.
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
        repeated = ([e for e in each.effects if e.op != "fold" or e.kind != "set"] for each in self.nest.passes)
        costliest = max(sum(map(cost, effects)) for effects in repeated)
        if self.transposes(knobs["vector"]):
            return [1]
        return [4, 2, 1] if costliest <= 30 else [2, 1] if costliest <= 150 else [1]

    def _tasks(self, knobs: Knobs) -> Sequence[int]:
        """For each thread."""
        items = math.prod(self.value(count) for _, count in self.items(knobs).values())
        if knobs["threads"] == 1:
            return [1]
        return distinct(
            max(min(count, ceil_div(items, knobs["threads"])), 1 + 3 * self.setting.dynamic) for count in (4, 16, 1)
        )

    def _access_work(self, found: Access, vector: str, block: str | None) -> float:
        """In cycles for one vector."""
        step = stride(access.once_a_vector(found.offset, vector, self.lanes), vector)
        if step in (0, 1):
            return 0.5 + found.write
        if step == 2 or (not found.write and (step == -1 or transposable(found, vector, block))):
            return 4
        irregular = any(
            len(atoms) > 1 or atoms[0].op != "var" for atoms in terms_of(found.offset) if vector in variables_of(atoms)
        )
        # The ends of a padded or joined axis get loops of their own, which are contiguous.
        if irregular and all(
            node.op in ("var", "sym", "clamp") for node in nodes(found.offset) if vector in node.variables
        ):
            return 2
        return self.lanes * (3 if step is None else 1 + found.write)

    def _pass_work(self, each: Pass, vector: str, block: str | None) -> float:
        extents = {**self.extents, **self._extents_of(each)}
        per_vector = cost(each.effects) / 2 + sum(self._access_work(a, vector, block) for a in accesses(each.effects))
        rows = math.prod(extents.values()) / extents.get(vector, 1)
        folds = sum(effect.op == "fold" for effect in each.effects)
        if vector in each.axes:
            return float(
                rows * (ceil_div(extents[vector], self.lanes) * per_vector + _ROW_CYCLES)
                + folds * _FOLD_CYCLES * math.prod(self.extents.values())
            )
        return float(rows * (ceil_div(extents.get(vector, 1), self.lanes) * (per_vector + 0.3 * folds) + _ROW_CYCLES))

    def _vector_work(self, vector: str) -> float:
        def axis(each: Pass) -> str:
            return self.inner_axis(each) if vector == INNER and each.axes else vector

        block = None if self.reduces else self.block_axis(vector)
        return sum(self._pass_work(each, axis(each), block) for each in self.nest.passes) + 1

    def cost(self, knobs: Knobs) -> Cost:
        vector, tile, threads = knobs["vector"], knobs["tile"], knobs["threads"]
        items = max(math.prod(self.value(count) for _, count in self.items(knobs).values()), 1)
        compute = (
            self._work(vector) * (1 + 0.2 / knobs["unroll"]) * (0.8 if knobs["keep"] else 1) + items * _ITEM_CYCLES
        )
        far = self.bytes > threads * self.hardware.l2
        memory = self.bytes / (FAR_BYTES_PER_CYCLE if far else L2_BYTES_PER_CYCLE)
        if tile and tile < self.extents[vector]:
            memory *= 1 + 64 / tile  # each short run restarts the prefetcher
        revisited = max(tile, 1) * self.bytes / math.prod(self.extents.values()) * (len(self.nest.passes) > 2)
        memory *= 1 + (revisited > self.hardware.l2)
        tasks = min(items, threads * knobs["tasks"])
        cycles = span(max(compute, memory) + 0.2 * min(compute, memory), tasks, threads)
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
        for number, each in enumerate(self.nest.passes):
            extents = {**self.extents, **self._extents_of(each)}
            if found := accesses(each.effects):
                lines.append(f"  pass {number}" + (f" over {axes_text(each.axes)}" if each.axes else ""))
                lines += access_lines(found, extents)
        return lines


def axes_text(axes: Any) -> str:
    return ", ".join(f"{name}={extent}" for name, extent in axes.items())


def access_lines(found: Sequence[Access], extents: dict[str, int]) -> list[str]:
    lines = []
    for each in found:
        best = access.contiguous_axis(each, extents)
        how = "along no axis" if best is None else f"along {best[0]}" + (f" tiled by {best[1]}" if best[1] != 1 else "")
        lines.append(f"    {'write' if each.write else 'read'} {each.buffer}[{each.offset}]: contiguous {how}")
    scores = access.contiguous_bytes(found, extents)
    return [*lines, f"    contiguous bytes, with writes counted twice: {axes_text(scores)}"] if scores else lines
