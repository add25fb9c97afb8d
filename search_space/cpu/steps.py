"""What the spaces of a program's steps have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.search_space.cpu.blocking import CYCLES_PER_THREAD, ceil_div, distinct
from tilewright.search_space.cpu.linear_cost import LAUNCH_CYCLES, TASK_CYCLES
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.ir.expressions import Size
from tilewright.search_space.space import Cost, Knob, Knobs


@dataclass(frozen=True)
class Setting:
    """`value` gives a size at the tuned point, and `largest` at the last of the operator's points."""

    hardware: Hardware
    threads: int
    value: Callable[[Size], int]
    largest: Callable[[Size], int]
    dynamic: bool


class StepSpace(ABC):
    def __init__(self, setting: Setting) -> None:
        self.setting, self.hardware, self.value = setting, setting.hardware, setting.value
        self.lanes = setting.hardware.vector.lanes

    @abstractmethod
    def knobs(self) -> Sequence[Knob]: ...

    @abstractmethod
    def cost(self, knobs: Knobs) -> Cost: ...

    @abstractmethod
    def describe(self, knobs: Knobs) -> list[str]:
        """What the analysis found, for people."""

    def thread_counts(self, cycles: float) -> Sequence[int]:
        most = max(1, min(self.setting.threads, int(cycles / CYCLES_PER_THREAD)))
        if cycles / most > 20 * CYCLES_PER_THREAD and most <= 4:
            return [most]
        return distinct(max(most // divisor, 1) for divisor in (1, 2, 4))


def span(work: float, tasks: int, threads: int) -> float:
    """The cycles until `tasks` equal parts of `work` are done. The last cannot be stolen."""
    task = work / tasks + TASK_CYCLES
    return float(ceil_div(tasks, threads) * task + (LAUNCH_CYCLES + 0.1 * task if threads > 1 else 0))
