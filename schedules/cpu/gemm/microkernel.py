"""The interface between the driver and a micro-kernel."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.schedules.cpu.emit import TirExpr, let, minimum, when
from tilewright.schedules.cpu.gemm.intrinsics import Multiplier
from tilewright.schedules.cpu.loops.values import Scope
from tilewright.search_space.cpu.blocking import Task
from tilewright.search_space.cpu.gemm.base import ContractionSpace
from tilewright.search_space.integers import round_up
from tilewright.search_space.ir.expressions import terms_of
from tilewright.search_space.layouts.panels import Strip
from tilewright.search_space.space import Knobs

Cells = Sequence[tuple[TirExpr, TirExpr]]  # sums, each with its offset in a tile whose rows are a whole panel wide


@dataclass(frozen=True)
class Position:
    """A position holds what the loops around a statement have fixed. What they have not fixed is None.

    Attributes:
        next_task: The task that this thread will most likely take next. It may lie past the end.
        start, stop: A block of the sum, in the unit of the knob `block_k`.
        first, last: The conditions that this block is the task's first, and its last.
        panel, strip: A panel's number, and the strip that it belongs to.
        tile, rows: A tile's number, and the rows that it has.
    """

    scope: Scope
    task: Task
    next_task: Task
    start: TirExpr = None
    stop: TirExpr = None
    first: TirExpr = None
    last: TirExpr = None
    panel: TirExpr = None
    panel_strip: Strip | None = None
    tile: TirExpr = None
    rows: TirExpr = None

    @property
    def strip(self) -> Strip:
        """The strip of the panel, which must have been fixed."""
        assert self.panel_strip is not None
        return self.panel_strip

    @property
    def index_in_task(self) -> TirExpr:
        """The tile's number within its task."""
        return let(self.tile - self.task.tiles[0])

    @property
    def column(self) -> TirExpr:
        """The panel's first column."""
        return let((self.panel - self.strip.first) * self.strip.columns + self.strip.column)


class Microkernel(ABC):
    """A micro-kernel emits the code for one tile over one block of k.

    `order` has the loops within a task, outermost first: "k" over blocks, "n" over panels and "m" over tiles.
    """

    order: str

    def __init__(self, scope: Scope, space: ContractionSpace, knobs: Knobs) -> None:
        self.contraction, self.knobs, self.lanes = space.contraction, knobs, scope.lanes
        self.rows: int = knobs["rows"]
        self.width: int = knobs["vectors"] * scope.lanes
        self.m, self.n = (let(scope.index(self.contraction.axes[name])) for name in "mn")
        self.instruction = space.instruction(knobs)
        self.multiplier = Multiplier(self.instruction, space.hardware.vector)
        self.tuned = space.grid(knobs)
        self.tiles_per_task = self.tuned.tiles // self.tuned.parts_m

    def prepare(self, scope: Scope) -> None:  # noqa: B027 (each of these five may have nothing to do)
        """Emit what must run before any task."""

    def scratch(self, scope: Scope) -> Scope:
        """Return the scope with the memory that one task needs."""
        return scope

    def stage_lhs(self, at: Position) -> None:  # noqa: B027
        """Emit what runs once for each block, before its tiles."""

    def stage_rhs(self, at: Position) -> None:  # noqa: B027
        """Emit what runs once for each block of a panel, before its tiles."""

    def complete(self, at: Position, sums_at: TirExpr) -> None:  # noqa: B027
        """Emit what follows once a tile's sums over one block were stored at `sums_at`."""

    @abstractmethod
    def multiply(self, at: Position) -> Iterator[Cells]:
        """Emit a tile's loop over one block, and yield its sums. The driver stores each list where it is yielded."""

    def heights(self, at: Position) -> Iterator[int]:
        """Yield each height that the tile can have, in a branch of its own, so that no edge computes in vain."""
        m, granule = self.contraction.axes["m"], self.instruction.rows if self.instruction.tile_registers else 1
        step = math.gcd(self.rows, *terms_of(m).values())
        exact = (
            [self.rows if m >= self.rows else 0, m % self.rows] if isinstance(m, int) else range(self.rows, 0, -step)
        )
        heights = list(dict.fromkeys(round_up(height, granule) for height in exact if height))
        for height in heights:
            with when(len(heights) == 1 or (at.rows + (granule - 1)) // granule == height // granule):
                yield height

    def columns(self, at: Position) -> tuple[TirExpr, TirExpr]:
        """Return the start and the stop of the panel's columns."""
        first = at.column
        return first, first + at.strip.columns if isinstance(self.n, int) else let(minimum(first + self.width, self.n))

    def cells(self, sums: Sequence[Sequence[TirExpr]]) -> Cells:
        return [(r * self.width + v * self.lanes, value) for r, row in enumerate(sums) for v, value in enumerate(row)]
