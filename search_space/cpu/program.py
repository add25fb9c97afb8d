"""The space of a dense operator on a CPU: the spaces of the steps of its plans."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.search_space.contraction import Contraction, Decoded
from tilewright.search_space.cpu.attention import AttentionSpace
from tilewright.search_space.cpu.gemm.base import ContractionSpace
from tilewright.search_space.cpu.gemm.dense import DenseSpace
from tilewright.search_space.cpu.gemm.low_bit import LowBitSpace
from tilewright.search_space.cpu.loops import LoopSpace
from tilewright.search_space.cpu.repair import RepairSpace
from tilewright.search_space.cpu.sliding import SlidingSpace
from tilewright.search_space.cpu.steps import Setting, StepSpace
from tilewright.search_space.instructions import LOOKUP, Instruction
from tilewright.search_space.ir.nests import AttentionNest, Repair
from tilewright.search_space.ir.simplify import estimator
from tilewright.search_space.layouts.base import Layouts
from tilewright.search_space.operators.planned import PlannedOperator
from tilewright.search_space.passes.plan import DIRECT, ProgramStep
from tilewright.search_space.passes.sliding import SlidingSum
from tilewright.search_space.space import Knobs, Workload
from tilewright.search_space.stepped import SteppedSpace


class ProgramSpace(SteppedSpace[StepSpace]):
    """The space of an operator that is planned as steps. Each algorithm is one of its plans."""

    version = 2

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, PlannedOperator)
        self.op, self.plans = workload.op, workload.op.plans(workload.threads)
        self.algorithms = self._spaces_at(workload, workload.size)
        super().__init__(workload)

    def offered(self) -> Sequence[str]:
        return self._offered

    @functools.cached_property
    def _offered(self) -> list[str]:
        """The algorithms to try. All sizes read one packing of the constants, so the largest size decides for all."""
        if len(self.op.sizes) == 1 or len(self.plans) == 1:
            return list(self.plans)

        def cycles(step: StepSpace) -> float:
            knobs: dict[str, int | str] = {}
            for knob in step.knobs():
                knobs[knob.name] = knob.choices(knobs)[0]
            return step.cost(knobs).cycles

        spaces = self._spaces_at(self.workload, self.op.sizes[-1])
        return [min(spaces, key=lambda algorithm: sum(map(cycles, spaces[algorithm])))]

    def layouts(self, knobs: Knobs) -> Layouts:
        return {
            name: layout
            for step, step_knobs in self._contractions(knobs)
            for name, layout in step.layouts(step_knobs).items()
        }

    def flags(self, knobs: Knobs) -> frozenset[str]:
        isa = self.workload.hardware.isa
        return super().flags(knobs).union(*(instruction.flags[isa] for instruction in self._instructions(knobs)))

    def obeys_roofline(self, knobs: Knobs) -> bool:
        peak = ("int8", "uint8", "int16") if self.op.arithmetic == "int8" else ("float32",)
        usual = (
            instruction.operands in peak and instruction.rows == 1 and instruction is not LOOKUP
            for instruction in self._instructions(knobs)
        )
        return self.algorithm(knobs) == DIRECT and all(usual)

    def _contractions(self, knobs: Knobs) -> list[tuple[ContractionSpace, Knobs]]:
        return [(step, step_knobs) for step, step_knobs in self.steps(knobs) if isinstance(step, ContractionSpace)]

    def _instructions(self, knobs: Knobs) -> list[Instruction]:
        steps = self.steps(knobs)
        return [
            step.instruction(step_knobs)
            for step, step_knobs in steps
            if isinstance(step, ContractionSpace | AttentionSpace)
        ]

    def _spaces_at(self, workload: Workload, size: int) -> dict[str, list[StepSpace]]:
        points = [estimator(self.op.hints(tuned)) for tuned in self.op.sizes] if self.op.dynamic else []
        setting = Setting(workload.hardware, workload.threads, estimator(self.op.hints(size)), points)
        return {name: [_space_of(step, setting) for step in plan.steps] for name, plan in self.plans.items()}


def _space_of(step: ProgramStep, setting: Setting) -> StepSpace:
    if isinstance(step, Contraction):
        return (LowBitSpace if isinstance(step.source, Decoded) else DenseSpace)(step, setting)
    if isinstance(step, Repair):
        return RepairSpace(step, setting)
    if isinstance(step, SlidingSum):
        return SlidingSpace(step, setting)
    return AttentionSpace(step, setting) if isinstance(step, AttentionNest) else LoopSpace(step, setting)
