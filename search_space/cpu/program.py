"""The space of a tensor program on the CPU: the spaces of its steps, side by side."""

from __future__ import annotations

import functools
from collections import Counter

from tilewright.search_space.cpu.attention import AttentionSpace
from tilewright.search_space.cpu.loops import LoopSpace
from tilewright.search_space.cpu.product import ProductSpace
from tilewright.search_space.cpu.steps import Setting, StepSpace
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import nodes, substitute
from tilewright.search_space.ir.nests import AttentionNest, Product
from tilewright.search_space.ir.plan import Step, plan
from tilewright.search_space.ir.simplify import evaluate
from tilewright.search_space.operators.programs import ProgramOperator
from tilewright.search_space.space import Knobs, Workload
from tilewright.search_space.stepped import SteppedSpace


class ProgramSpace(SteppedSpace[StepSpace]):
    version = 1

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, ProgramOperator)
        self.program = program = workload.op.program
        self.plan = plan(program, workload.threads)
        at = (
            functools.cache(functools.partial(evaluate, values=program.hints(s)))
            for s in (workload.size, max(program.points))
        )
        setting = Setting(workload.hardware, workload.threads, next(at), next(at), bool(program.symbols))
        # A constant that is read in one place can be laid out for that place.
        reads = Counter(n.args[0] for step in self.plan.steps for n in nodes(step.expressions) if n.op == "read")
        packable = {operand.name for operand in program.inputs if operand.constant and reads[operand.name] == 1}
        self.steps = [_space_of(step, setting, packable) for step in self.plan.steps]
        super().__init__(workload)

    def layout(self, knobs: Knobs) -> dict[str, int]:
        """A packed constant is a strided view of the original, (batch axes…, n, sum's axes…), with n
        then cut into panels of `width`."""
        layout: dict[str, int] = {}
        for number, step in enumerate(self.steps):
            if isinstance(step, ProductSpace) and step.packed is not None:
                (name, offset), product = step.packed.args, step.product
                batch = {axis: extent for axis, extent in product.batch.items() if axis in step.packed.variables}
                own = {"width": self.own(number, knobs)["vectors"] * step.lanes, "n_axis": len(batch)}
                own["offset"] = substitute(offset, dict.fromkeys(step.packed.variables, 0))
                for place, (axis, extent) in enumerate({**batch, "n": product.axes["n"], **product.depth}.items()):
                    own |= {f"extent{place}": extent, f"stride{place}": stride(offset, axis)}
                layout |= {f"{name}.{field}": value for field, value in own.items()}
        return layout


def _space_of(step: Step, setting: Setting, packable: set[str]) -> StepSpace:
    if isinstance(step, Product):
        return ProductSpace(step, setting, packable)
    return AttentionSpace(step, setting) if isinstance(step, AttentionNest) else LoopSpace(step, setting)
