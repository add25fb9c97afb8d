"""The knobs of a depthwise convolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tilewright.search_space.cpu.blocking import distinct
from tilewright.search_space.cpu.costs import FAR_BYTES_PER_CYCLE, FMA_LATENCY, FMA_PER_CYCLE, L2_BYTES_PER_CYCLE
from tilewright.search_space.cpu.loops import access_lines, axes_text
from tilewright.search_space.cpu.steps import Setting, StepSpace, span
from tilewright.search_space.integers import ceil_div, round_up
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.ir.expressions import Expr, Size, const, nodes, rewrite, substitute, variables_of
from tilewright.search_space.ir.program import cost
from tilewright.search_space.passes.sliding import SlidingSum
from tilewright.search_space.space import Cost, Knob, Knobs

# A longer row of taps is walked by a loop, and no longer held in registers.
MOST_TAPS = 9
_TILE_CYCLES = 10  # to begin and end one tile
_EXPOSED_SHARE = 0.2  # the share of a transfer's time, from L2 or beyond, that arithmetic does not hide


class SlidingSpace(StepSpace):
    """The space of a sliding sum.

    A task has a block of rows and columns, and `block_n` vectors of filters. A tile is some `pixels` of one row. With
    `staged`, the patch that the block reads is first copied into L1 for each vector, padded and as float32.

    Attributes:
        terms: The number of products in one sum.
        held: The number of taps whose weights are held in registers at a time.
        transposed: True if the output is contiguous along its columns.
    """

    def __init__(self, step: SlidingSum, setting: Setting) -> None:
        super().__init__(setting)
        self.step = step
        *batch, self.rows, self.columns, n = (max(self.value(extent), 1) for extent in step.axes.values())
        self.batch, self.vectors = math.prod(batch), ceil_div(n, self.lanes)
        self.terms = step.down.taps * step.across.taps * step.group
        self.held = step.across.taps if step.across.taps <= MOST_TAPS else 1
        writes = [access for access in accesses(step.epilogue) if access.write]
        self.transposed = all(stride(access.offset, "column") == 1 for access in writes)

    def knobs(self) -> Sequence[Knob]:
        # This rough time only chooses the thread counts. It allows 4 cycles to finish each vector of results.
        cycles = self.batch * self.rows * self.columns * self.vectors * (self.terms / FMA_PER_CYCLE + 4)
        small = self.step.group == 1 and self.terms <= MOST_TAPS and not self.transposed
        return [
            Knob("threads", lambda _: self.thread_counts(cycles)),
            Knob("staged", lambda _: [0, 1] if small else [1]),
            Knob("pixels", self._pixels),
            Knob("columns", self._columns),
            Knob("rows", self._rows),
            Knob("block_n", self._block_n),
        ]

    def patch_vectors(self, rows: int, columns: int) -> int:
        """Return the vectors of input that a block of these rows and columns reads, for one vector of filters."""
        return self.step.down.reach(rows) * self.step.across.reach(columns) * self.step.group

    @functools.cached_property
    def interior(self) -> tuple[Expr, list[Size]]:
        """The image's expression away from its borders, and the sizes that are not negative wherever that form holds.

        Each of those sizes moves evenly along one axis, so it is enough to test two corners of a tile.
        """
        middle = {"y": self.step.down.reach(self.rows) // 2, "x": self.step.across.reach(self.columns) // 2}
        known, conditions = dict[Expr, Expr | Size](), list[Size]()
        for node in (node for node in nodes(self.step.image) if node.op in ("clamp", "negative")):
            even = node.variables in ({"x"}, {"y"}) and isinstance(stride(node.value, min(node.variables)), int)
            if even and node.op == "negative":
                holds = self.value(substitute(node.value, middle)) < 0
                known[node] = const(holds, "bool")
                conditions.append(-1 - node.value if holds else node.value)
            elif even and not variables_of((node.low, node.high)):
                known[node] = node.value
                conditions += [node.value - node.low, node.high - node.value]
        return rewrite(self.step.image, lambda node: node, known), list(dict.fromkeys(conditions))

    def _block_n(self, knobs: Knobs) -> Sequence[int]:
        lengths = (4, 16, 1) if knobs["staged"] else (32, 16)
        return distinct(ceil_div(self.vectors, ceil_div(self.vectors, length)) for length in lengths)

    def _pixels(self, knobs: Knobs) -> Sequence[int]:
        most = min(self.hardware.vector.registers - self.held - 2, 16)
        lengths = (most, min(most, 8)) if knobs["staged"] else (min(most, 8), 4)
        return distinct(ceil_div(self.columns, ceil_div(self.columns, n)) for n in lengths)

    def _columns(self, knobs: Knobs) -> Sequence[int]:
        lengths = (32, 16, 64) if self.rows > 1 and knobs["staged"] else (128, 256)
        counts = (ceil_div(self.columns, length) for length in lengths)
        return distinct(round_up(ceil_div(self.columns, count), knobs["pixels"]) for count in counts)

    def _rows(self, knobs: Knobs) -> Sequence[int]:
        """Return the choices for a task's number of rows. A staged patch is sized by the L1 cache."""

        def most(budget: int) -> int:
            fitting = (n for n in range(1, 65) if self.patch_vectors(n, knobs["columns"]) * 4 * self.lanes <= budget)
            return ceil_div(self.rows, ceil_div(self.rows, max(fitting, default=1)))

        if not knobs["staged"]:
            return distinct(ceil_div(self.rows, count * knobs["threads"]) for count in (4, 1, 16))
        return distinct(most(self.hardware.l1 * quarters // 4) for quarters in (3, 2, 6))

    def cost(self, knobs: Knobs) -> Cost:
        """Model a candidate's time as the sum of multiplying, staging, finishing, and misses in L1 and L2."""
        step, pixels, rows, columns = self.step, knobs["pixels"], knobs["rows"], knobs["columns"]
        blocks = self.batch * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)
        tiles = self.batch * self.rows * ceil_div(self.columns, pixels)
        patch = self.patch_vectors(rows, columns)
        loads = step.across.reach(int(pixels)) / self.held + 1 if self.held > 1 else pixels + 1
        compute = tiles * (self.terms * max(pixels / FMA_PER_CYCLE, loads / 2, FMA_LATENCY) + _TILE_CYCLES)
        # Copying a vector of the patch or a tap takes 2 cycles, and finishing a vector 3, beside their arithmetic.
        staging = blocks * (patch * (2 + cost(step.image) / 2 / step.group) + 2 * self.terms)
        finishing = self.batch * self.rows * self.columns * (3 + cost(step.epilogue) / 2)
        over_l1 = patch * 4 * self.lanes / self.hardware.l1
        spilled = (
            tiles * self.terms * loads * 4 * self.lanes / L2_BYTES_PER_CYCLE * _EXPOSED_SHARE if over_l1 > 1 else 0
        )
        far = blocks * patch * 4 * self.lanes / FAR_BYTES_PER_CYCLE * _EXPOSED_SHARE / knobs["block_n"]
        if not knobs["staged"]:
            # This is the share of tiles at the image's edge. A load takes half a cycle, and more in those tiles.
            border = 1 - max(1 - 2 / self.rows, 0) * max(1 - 2 * pixels / self.columns, 0)
            reading = tiles * self.terms * loads * (0.5 + border * (1 + cost(step.image) / 2))
            staging, finishing, spilled, far = reading + blocks * 2 * self.terms, finishing / 2, 0, 0
        work = (compute + staging + finishing + spilled + far) * self.vectors
        tasks = blocks * ceil_div(self.vectors, knobs["block_n"])
        features = {
            "compute_share": compute * self.vectors / work,
            "packing_share": staging * self.vectors / work,
            "panel_over_l1": over_l1,
            "threaded": knobs["threads"] > 1,
            "tasks_per_thread": tasks / knobs["threads"],
            "pack_x": knobs["staged"],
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
