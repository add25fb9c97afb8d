"""The knobs that cut any contraction into tasks, with choices derived from the hardware and the shape."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence

from tilewright.search_space.contraction import Contraction
from tilewright.search_space.cpu.blocking import BALANCE, Grid, busy_share, distinct, unevenness
from tilewright.search_space.cpu.costs import FAR_BYTES_PER_CYCLE, LAUNCH_CYCLES, STRAGGLER_SHARE
from tilewright.search_space.cpu.loops import access_lines, axes_text
from tilewright.search_space.cpu.steps import Setting, StepSpace
from tilewright.search_space.instructions import INSTRUCTIONS, Instruction
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.ir.access import accesses, moved_bytes, stride
from tilewright.search_space.ir.expressions import Size
from tilewright.search_space.layouts.base import Layout, Layouts, Omitted
from tilewright.search_space.layouts.code_panels import CodePanels
from tilewright.search_space.layouts.panels import Panels
from tilewright.search_space.space import Knob, Knobs, Value

Blocking = tuple[int, int, int]  # slices of k, and the row tiles and the panels of a task


class ContractionSpace(StepSpace):
    """The base class of the spaces of contractions. m, n, k and `batch` are the extents at the tuned size.

    The knobs that all of them have are:
        dot: The instruction that multiplies.
        rows, vectors: The height and the width of a tile of sums in registers.
        slices: The parts into which threads cut k.
        block_m, block_n: The most row tiles and the most panels in a task.
        block_k: The length of k that a tile sums in one visit.
        outer: The axis that the threads divide.

    Attributes:
        transposed: True if the output is contiguous along m, and so is finished in vectors along m.
        shared_layout: True if other sizes read the packed constant too, which then fixes the knobs that shape it.
    """

    def __init__(self, contraction: Contraction, setting: Setting) -> None:
        super().__init__(setting)
        self.contraction, axes = contraction, contraction.axes
        self.m, self.smallest_m = max(self.value(axes["m"]), 1), max(setting.smallest(axes["m"]), 1)
        self.n, self.k = self.value(axes["n"]), self.value(math.prod(contraction.depth.values()))
        self.batch = self.value(math.prod(contraction.batch.values()))
        self.shared_layout = setting.dynamic and contraction.source is not None
        touched, extents = accesses(contraction.epilogue), {name: self.value(extent) for name, extent in axes.items()}
        self.epilogue_bytes = sum(moved_bytes(access, extents) for access in touched)
        along = {axis for axis in "mn" for access in touched if access.write and stride(access.offset, axis) == 1}
        self.transposed = along == {"m"} and 2 * self.m > self.lanes
        self._blockings: dict[tuple[Value, ...], list[Blocking]] = {}

    @abstractmethod
    def panels(self, knobs: Knobs) -> Panels | CodePanels:
        """Return the panels into which the candidate cuts the right side."""

    @abstractmethod
    def chunk(self, knobs: Knobs) -> int:
        """Return the granule of k, in the unit of `extent`. Blocks and slices begin at multiples of it."""

    @property
    @abstractmethod
    def extent(self) -> Size:
        """The length of the sum, in the unit of the knob `block_k`."""

    @abstractmethod
    def _packed(self, knobs: Knobs) -> Layout:
        """Return the layout of the packed constant, with the constant stage that computes it."""

    @abstractmethod
    def _blocks(self, knobs: Knobs) -> list[tuple[int, int]]:
        """Return each (block_m, block_n) that fits the caches."""

    def instruction(self, knobs: Knobs) -> Instruction:
        return INSTRUCTIONS[knobs["dot"]]

    def layouts(self, knobs: Knobs) -> Layouts:
        if (source := self.contraction.source) is None:
            return {}
        return {source.buffer: self._packed(knobs), **dict.fromkeys(source.omitted, Omitted())}

    def grid(self, knobs: Knobs) -> Grid:
        tiles, panels = ceil_div(self.m, knobs["rows"]), max(self.panels(knobs).count, 1)
        blocks = knobs["block_m"], knobs["block_n"], knobs["slices"]
        return Grid(tiles, panels, self._chunks(knobs), *blocks, knobs.get("outer", "m"), self.batch)

    def span(self, work: float, knobs: Knobs) -> tuple[float, float]:
        """Return the cycles until the threads have done `work`, and the ratio of their total time to the work."""
        grid, threads = self.grid(knobs), knobs["threads"]
        task, width = work / grid.count, knobs["vectors"] * self.lanes
        largest = task * unevenness(self.m / knobs["rows"], grid.parts_m)
        largest *= unevenness(max(self.n, 1) / width, grid.parts_n)
        span = (ceil_div(grid.count, threads) - 1) * task + largest
        # Cores never run quite alike, and the last task cannot be stolen.
        cycles = span + (LAUNCH_CYCLES + STRAGGLER_SHARE * task if threads > 1 else 0)
        if grid.slices > 1:  # each slice's partial sums are read back and added up
            cycles += grid.slices * self.m * self.n * 4 / FAR_BYTES_PER_CYCLE
        return cycles, span * threads / work

    def describe(self, knobs: Knobs) -> list[str]:
        product = self.contraction
        extents = {name: self.value(extent) for name, extent in {**product.axes, **product.depth}.items()}
        side = type(product.source).__name__.lower() if product.source else "staged by each task"
        title = f"a product over {axes_text(product.axes)}, summed over {axes_text(product.depth)}; vectors along n"
        return [
            title,
            f"  by {knobs['dot']}; the right side is {side}",
            *access_lines(accesses(product.expressions), extents),
        ]

    def _task_knobs(self) -> list[Knob]:
        """Return the three knobs of a `Blocking`. Each offers the values that complete a balanced blocking."""
        names = ("slices", "block_m", "block_n")

        def choices_at(position: int) -> Callable[[Knobs], list[int]]:
            def choices(knobs: Knobs) -> list[int]:
                earlier = tuple(knobs[name] for name in names[:position])
                blockings = self._balanced(knobs)
                return distinct(blocking[position] for blocking in blockings if blocking[:position] == earlier)

            return choices

        return [Knob(name, choices_at(position)) for position, name in enumerate(names)]

    def _outer(self, knobs: Knobs) -> Sequence[str]:
        grid = self.grid(knobs)
        return ["m", "n"] if grid.parts_m > 1 and grid.parts_n > 1 else ["m"]

    def _chunks(self, knobs: Knobs) -> int:
        return int(max(ceil_div(self.value(self.extent), self.chunk(knobs)), 1))

    def _balanced(self, knobs: Knobs) -> list[Blocking]:
        """Return the blockings that keep the threads busy."""
        if (key := tuple(knobs[name] for name in ("threads", "dot", "vectors", "rows"))) not in self._blockings:
            threads, count, chunks = knobs["threads"], max(self.panels(knobs).count, 1), self._chunks(knobs)
            tiles, slices = [ceil_div(m, knobs["rows"]) for m in (self.m, self.smallest_m)], [1]
            # Slicing k adds a pass over the output, so it is for outputs too small to share.
            fixed = isinstance(self.extent, int) and isinstance(self.contraction.axes["n"], int)
            if tiles[1] * count < 8 * threads and threads > 1 and fixed and not self.contraction.batch:
                divisors = [d for d in range(2, threads + 1) if threads % d == 0]
                slices += [d for d in (*divisors, 4 * threads) if d <= chunks]
            shares = {
                (s, m, n): min(busy_share(Grid(t, count, chunks, m, n, s, "m", self.batch), threads) for t in tiles)
                for s in slices
                for m, n in self._blocks(knobs)
            }
            self._blockings[key] = [
                blocking for blocking, share in shares.items() if share >= BALANCE * self._best(blocking, shares)
            ]
        return self._blockings[key]

    def _best(self, _: Blocking, shares: dict[Blocking, float]) -> float:
        """Return the share of busy time that a blocking is compared with."""
        return max(shares.values())

    def _even_rows(self, most: int, instruction: Instruction) -> list[int]:
        """Return the tile heights that cut m into the fewest tiles and into one more, in whole instructions."""
        counts = (ceil_div(self.m, most) + extra for extra in (0, 1))
        return [ceil_div(self.m, count * instruction.rows) * instruction.rows for count in counts]
