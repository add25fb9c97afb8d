"""The knobs of a depthwise convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.search_space.cpu.blocking import ceil_div, distinct, round_up
from tilewright.search_space.cpu.costs import FAR_BYTES_PER_CYCLE, FMA_LATENCY, FMA_PER_CYCLE, L2_BYTES_PER_CYCLE
from tilewright.search_space.cpu.loops import access_lines, axes_text
from tilewright.search_space.cpu.steps import Setting, StepSpace, span
from tilewright.search_space.ir.access import accesses
from tilewright.search_space.ir.program import cost
from tilewright.search_space.ir.sliding import SlidingSum
from tilewright.search_space.space import Cost, Knob, Knobs

# A longer row of taps is walked by a loop, and no longer held in registers.
MOST_TAPS = 9


class SlidingSpace(StepSpace):
    """A task has a block of rows and columns, and `block_n` vectors of filters. For each vector it copies the patch
    that the block reads into L1, padded and as float32. A tile is some `pixels` of one row."""

    def __init__(self, step: SlidingSum, setting: Setting) -> None:
        super().__init__(setting)
        self.step = step
        *batch, self.rows, self.columns, n = (max(self.value(extent), 1) for extent in step.axes.values())
        self.batch, self.vectors = math.prod(batch), ceil_div(n, self.lanes)
        self.terms = step.down.taps * step.across.taps * step.group
        self.held = step.across.taps if step.across.taps <= MOST_TAPS else 1

    def knobs(self) -> Sequence[Knob]:
        cycles = self.batch * self.rows * self.columns * self.vectors * (self.terms / FMA_PER_CYCLE + 4)
        return [
            Knob("threads", lambda _: self.thread_counts(cycles)),
            Knob("pixels", self._pixels),
            Knob("columns", self._columns),
            Knob("rows", self._rows),
            Knob("block_n", lambda _: distinct(ceil_div(self.vectors, ceil_div(self.vectors, n)) for n in (4, 16, 1))),
        ]

    def patch_vectors(self, rows: int, columns: int) -> int:
        return int(self.step.down.reach(rows) * self.step.across.reach(columns) * self.step.group)

    def _pixels(self, _: Knobs) -> Sequence[int]:
        most = min(self.hardware.vector.registers - self.held - 2, 16)
        return distinct(ceil_div(self.columns, ceil_div(self.columns, n)) for n in (most, min(most, 8)))

    def _columns(self, knobs: Knobs) -> Sequence[int]:
        lengths = (32, 16, 64) if self.rows > 1 else (128, 256)
        counts = (ceil_div(self.columns, length) for length in lengths)
        return distinct(round_up(ceil_div(self.columns, count), knobs["pixels"]) for count in counts)

    def _rows(self, knobs: Knobs) -> Sequence[int]:
        def most(budget: int) -> int:
            fitting = (n for n in range(1, 65) if self.patch_vectors(n, knobs["columns"]) * 4 * self.lanes <= budget)
            return ceil_div(self.rows, ceil_div(self.rows, max(fitting, default=1)))  # type: ignore[no-any-return]

        return distinct(most(self.hardware.l1 * quarters // 4) for quarters in (3, 2, 6))

    def cost(self, knobs: Knobs) -> Cost:
        step, pixels, rows, columns = self.step, knobs["pixels"], knobs["rows"], knobs["columns"]
        blocks = self.batch * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)
        tiles = self.batch * self.rows * ceil_div(self.columns, pixels)
        patch = self.patch_vectors(rows, columns)
        loads = step.across.reach(pixels) / self.held + 1 if self.held > 1 else pixels + 1
        compute = tiles * (self.terms * max(pixels / FMA_PER_CYCLE, loads / 2, FMA_LATENCY) + 10)
        staging = blocks * (patch * (2 + cost(step.image) / 2 / step.group) + 2 * self.terms)
        finishing = self.batch * self.rows * self.columns * (3 + cost(step.epilogue) / 2)
        over_l1 = patch * 4 * self.lanes / self.hardware.l1
        spilled = tiles * self.terms * loads * 4 * self.lanes / L2_BYTES_PER_CYCLE * 0.2 * (over_l1 > 1)
        far = blocks * patch * 4 * self.lanes / FAR_BYTES_PER_CYCLE * 0.2 / knobs["block_n"]
        work = (compute + staging + finishing + spilled + far) * self.vectors
        tasks = blocks * ceil_div(self.vectors, knobs["block_n"])
        features = {
            "compute_share": compute * self.vectors / work,
            "packing_share": staging * self.vectors / work,
            "panel_over_l1": over_l1,
            "threaded": knobs["threads"] > 1,
            "tasks_per_thread": tasks / knobs["threads"],
            "rows": pixels,
            "block_rows": rows,
            "block_vectors": knobs["block_n"],
            "window": self.terms,
        }
        return Cost("sliding", span(work, tasks, knobs["threads"]), features)

    def describe(self, knobs: Knobs) -> list[str]:
        step = self.step
        extents = {name: self.value(extent) for name, extent in step.axes.items()}
        title = f"a {step.down.taps}×{step.across.taps} window over {axes_text(step.axes)}; vectors along n"
        return [title, *access_lines(accesses(step.expressions), extents)]
