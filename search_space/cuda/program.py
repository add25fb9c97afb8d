"""The space of a tensor program on a GPU: a kernel for each of its loop nests."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import InputError
from tilewright.search_space.cuda.device import CudaSpace, Work
from tilewright.search_space.cuda.loops import CudaLoopSpace
from tilewright.search_space.ir.nests import Nest
from tilewright.search_space.ir.simplify import estimator
from tilewright.search_space.operators.programs import ProgramOperator
from tilewright.search_space.passes.plan import DIRECT, plan
from tilewright.search_space.space import Knobs, Workload
from tilewright.search_space.stepped import SteppedSpace

# Planned as for this many threads, a long reduction is cut into enough parts for a large card's multiprocessors.
_WIDTH = 64


class CudaProgramSpace(CudaSpace, SteppedSpace[CudaLoopSpace]):
    """The space of a program on a GPU. Matrix products are loop nests like any other, and attention is refused."""

    version = 2

    def __init__(self, workload: Workload) -> None:
        """Plan the program as plain loop nests, and make a space for each. Refuse a program with attention."""
        assert isinstance(workload.op, ProgramOperator)
        self.program = workload.op.program
        self.plan = plan(self.program, _WIDTH, contractions=False)
        nests = [step for step in self.plan.steps if isinstance(step, Nest)]
        if len(nests) < len(self.plan.steps):
            raise InputError(f"{workload.op} has attention in it, which has no CUDA schedule")
        value = estimator({**self.program.hints(workload.size), "part": 0})
        steps = [CudaLoopSpace(f"step{number}", nest, workload.hardware, value) for number, nest in enumerate(nests)]
        self.algorithms = {DIRECT: steps}
        super().__init__(workload)

    def works(self, knobs: Knobs) -> Sequence[Work]:
        return [step.work(step_knobs) for step, step_knobs in self.steps(knobs)]
