"""What the driver asks of a micro-kernel, and what it tells one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.schedules.cpu.emit import Expr, let, minimum, when
from tilewright.schedules.cpu.gemm.intrinsics import Multiplier
from tilewright.schedules.cpu.loops.values import Scope
from tilewright.search_space.cpu.blocking import Task, round_up
from tilewright.search_space.cpu.gemm.base import ContractionSpace
from tilewright.search_space.ir.expressions import terms_of
from tilewright.search_space.layouts.panels import Strip
from tilewright.search_space.space import Knobs

Cells = Sequence[tuple[Expr, Expr]]  # sums, each with its offset in a tile whose rows are a whole panel wide


@dataclass(frozen=True)
class Position:
    """What the loops around a statement have fixed.

    Attributes:
        next_task: The one that this thread will most likely take. It may lie past the end.
        start, stop: A block of the sum, in the unit of the knob `block_k`.
        first, last: Whether it is that of the task.
        panel, strip: A panel, and its kind.
        tile, rows: A tile's number, and the rows that it has.
    """

    scope: Scope
    task: Task
    next_task: Task
    start: Expr = None
    stop: Expr = None
    first: Expr = None
    last: Expr = None
    panel: Expr = None
    strip: Any = None
    tile: Expr = None
    rows: Expr = None

    @property
    def place(self) -> Expr:
        """The tile's number within its task."""
        return let(self.tile - self.task.tiles[0])

    @property
    def column(self) -> Expr:
        strip: Strip = self.strip
        return let((self.panel - strip.first) * strip.columns + strip.column)


class Microkernel(ABC):
    """Emits the code for one tile over one block. `order` has the loops within a task, outermost first: "k" over
    blocks, "n" over panels and "m" over tiles."""

    order: str

    def __init__(self, scope: Scope, space: ContractionSpace, knobs: Knobs) -> None:
        self.contraction, self.knobs, self.lanes = space.contraction, knobs, scope.lanes
        self.rows: int = knobs["rows"]
        self.width: int = knobs["vectors"] * scope.lanes
        self.m, self.n = (let(scope.index(self.contraction.axes[name])) for name in "mn")
        self.instruction = space.instruction(knobs)
        self.unit = Multiplier(self.instruction, space.hardware.vector)
        self.tuned = space.grid(knobs)
        self.tiles_per_task = self.tuned.tiles // self.tuned.parts_m

    def prepare(self, scope: Scope) -> None:  # noqa: B027 (each of these five may have nothing to do)
        """Before any task."""

    def scratch(self, scope: Scope) -> Scope:
        """With the memory that one task needs."""
        return scope

    def stage_lhs(self, at: Position) -> None:  # noqa: B027
        """Once for each block, before its tiles."""

    def stage_rhs(self, at: Position) -> None:  # noqa: B027
        """Once for each block of a panel, before its tiles."""

    def complete(self, at: Position, place: Expr) -> None:  # noqa: B027
        """After a tile's sums over one block were stored at `place`."""

    @abstractmethod
    def multiply(self, at: Position) -> Iterator[Cells]:
        """A tile's sums over one block. The driver stores each list where it is yielded."""

    def heights(self, at: Position) -> Iterator[int]:
        """Each height that the tile can have gets its own code, so that no edge computes in vain."""
        m, granule = self.contraction.axes["m"], self.instruction.rows if self.instruction.tile_registers else 1
        step = math.gcd(self.rows, *terms_of(m).values())
        exact = [self.rows * (m >= self.rows), m % self.rows] if isinstance(m, int) else range(self.rows, 0, -step)
        heights = list(dict.fromkeys(round_up(height, granule) for height in exact if height))
        for height in heights:
            with when(len(heights) == 1 or (at.rows + (granule - 1)) // granule == height // granule):
                yield height

    def columns(self, at: Position) -> tuple[Expr, Expr]:
        """The panel's first column, and its stop."""
        first = at.column
        return first, first + at.strip.columns if isinstance(self.n, int) else let(minimum(first + self.width, self.n))

    def cells(self, sums: Sequence[Sequence[Expr]]) -> Cells:
        return [(r * self.width + v * self.lanes, value) for r, row in enumerate(sums) for v, value in enumerate(row)]
