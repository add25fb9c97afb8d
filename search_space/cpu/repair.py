"""The space of a repair. It does no work on the inputs that are timed, so it has one schedule and no knobs."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.search_space.cpu.loops import LoopSpace, axes_text
from tilewright.search_space.cpu.steps import Setting, StepSpace
from tilewright.search_space.integers import round_up
from tilewright.search_space.ir.nests import Repair
from tilewright.search_space.space import Cost, Knob, Knobs

# The sums of one item stay in L1. Flagged points lie close together, so only many small tasks share them out.
_LONGEST_TILE, _TASKS_PER_THREAD = 256, 64


class RepairSpace(StepSpace):
    """The space of a `Repair`.

    `schedule` holds the fixed knobs with which its `loops` run, in a call that needs them.
    """

    def __init__(self, repair: Repair, setting: Setting) -> None:
        super().__init__(setting)
        self.repair, self.loops = repair, LoopSpace(repair, setting)
        vector = list(repair.axes)[-1]
        self.schedule: Knobs = {
            "vector": vector,
            "threads": setting.threads,
            "tile": min(round_up(self.loops.extents[vector], self.lanes), _LONGEST_TILE),
            "unroll": 1,
            "keep": 0,
            "tasks": _TASKS_PER_THREAD,
        }

    def knobs(self) -> Sequence[Knob]:
        return []

    def cost(self, knobs: Knobs) -> Cost:
        """Return the cost of scanning the flags, at about a cycle each."""
        return Cost("loops", max(self.value(self.repair.flag_count), 1), {})

    def describe(self, knobs: Knobs) -> list[str]:
        return [f"loops over {axes_text(self.repair.axes)}, only where {self.repair.flags} is set"]
