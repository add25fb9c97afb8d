"""The base class of the spaces of a program's steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.search_space.cpu.blocking import CYCLES_PER_THREAD, distinct, smallest_served
from tilewright.search_space.cpu.costs import LAUNCH_CYCLES, STRAGGLER_SHARE, TASK_CYCLES
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.ir.expressions import Size, SizeEstimate, fixed, nodes, substitute
from tilewright.search_space.space import Cost, Knob, Knobs


@dataclass(frozen=True)
class Setting:
    """The machine and the sizes for which a step is tuned.

    Attributes:
        value: A function that gives a size's value at the point that is tuned.
        points: Such a function for each tuned point of a dynamic operator. A static one has none.
    """

    hardware: Hardware
    threads: int
    value: SizeEstimate
    points: Sequence[SizeEstimate] = ()

    @property
    def dynamic(self) -> bool:
        return bool(self.points)

    def smallest(self, size: Size) -> int:
        """Return the least value of a size that the kernel must share out well among threads."""
        if isinstance(size, int):
            return size
        if is_pixels(size):  # images are served near the size that was tuned
            return max(self.value(size) // 4, least_value(size))
        return max(smallest_served([at(size) for at in self.points], self.value(size)), least_value(size))


def is_pixels(size: Size) -> bool:
    """Return whether a size depends on three run-time sizes, as the pixels of a batch of images do."""
    return len({node for node in nodes(size) if node.op == "sym"}) > 2


def least_value(size: Size) -> int:
    """Return the value of a size where every run-time size is 1."""
    return fixed(substitute(size, {node.name: 1 for node in nodes(size) if node.op == "sym"}))


class StepSpace(ABC):
    """The knobs and the analytic model of one step of a plan."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.hardware, self.value = setting, setting.hardware, setting.value
        self.lanes = setting.hardware.vector.lanes

    @abstractmethod
    def knobs(self) -> Sequence[Knob]: ...

    @abstractmethod
    def cost(self, knobs: Knobs) -> Cost: ...

    @abstractmethod
    def describe(self, knobs: Knobs) -> list[str]:
        """Return what the analysis found, as lines for people to read."""

    def thread_counts(self, cycles: float, plenty: int = 20) -> Sequence[int]:
        """Return the thread counts to try for this much work.

        Up to four threads that each have `plenty` times the least worthwhile work saturate nothing, so fewer are not
        tried.
        """
        most = max(1, min(self.setting.threads, int(cycles / CYCLES_PER_THREAD)))
        if cycles / most > plenty * CYCLES_PER_THREAD and most <= 4:
            return [most]
        return distinct(max(most // divisor, 1) for divisor in (1, 2, 4))


def span(work: float, tasks: int, threads: int) -> float:
    """Return the cycles until `tasks` equal parts of `work` are done. The last task cannot be stolen."""
    task = work / tasks + TASK_CYCLES
    return float(ceil_div(tasks, threads) * task + (LAUNCH_CYCLES + STRAGGLER_SHARE * task if threads > 1 else 0))
