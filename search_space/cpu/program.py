"""The space of a tensor program on the CPU: the spaces of its steps, side by side."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.search_space.cpu.attention import AttentionSpace
from tilewright.search_space.cpu.loops import LoopSpace
from tilewright.search_space.cpu.product import ProductSpace
from tilewright.search_space.cpu.steps import Setting, StepSpace
from tilewright.search_space.operators.programs import ProgramOperator
from tilewright.search_space.programs.access import stride
from tilewright.search_space.programs.expressions import nodes, substitute
from tilewright.search_space.programs.nests import Attention, Product
from tilewright.search_space.programs.plan import Step, plan
from tilewright.search_space.programs.simplify import evaluate
from tilewright.search_space.space import Knob, Knobs, Space, Workload, identity


class ProgramSpace(Space):
    """With several steps, each knob's name starts with its step's number."""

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
        self._cost = functools.cache(lambda number, own: self.steps[number].cost(dict(own)))
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        def choices(number: int, knob: Knob) -> Callable[[Knobs], Any]:
            earlier = [other.name for other in self.steps[number].knobs()]
            earlier = earlier[: earlier.index(knob.name)]
            cached = functools.cache(lambda values: knob.choices(dict(zip(earlier, values, strict=True))))
            return lambda knobs: cached(tuple(knobs[self._name(number, name)] for name in earlier))

        return [Knob(self._name(i, k.name), choices(i, k)) for i, step in enumerate(self.steps) for k in step.knobs()]

    def own(self, number: int, knobs: Knobs) -> Knobs:
        """One step's knobs, under their plain names."""
        prefix = self._name(number, "")
        return {name.removeprefix(prefix): value for name, value in knobs.items() if name.startswith(prefix)}

    def _name(self, number: int, name: str) -> str:
        return f"{number}.{name}" if len(self.steps) > 1 else name

    def estimate(self, knobs: Knobs) -> float:
        return float(1 + sum(self._cost(i, identity(self.own(i, knobs))).cycles for i in range(len(self.steps))))

    def features(self, knobs: Knobs) -> list[float]:
        costs = (self._cost(i, identity(self.own(i, knobs))) for i in range(len(self.steps)))
        return [math.log(self.estimate(knobs)), *(feature for cost in costs for feature in cost.features)]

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

    def describe(self, knobs: Knobs) -> list[str]:
        return [line for number, step in enumerate(self.steps) for line in step.describe(self.own(number, knobs))]


def _space_of(step: Step, setting: Setting, packable: set[str]) -> StepSpace:
    if isinstance(step, Product):
        return ProductSpace(step, setting, packable)
    return AttentionSpace(step, setting) if isinstance(step, Attention) else LoopSpace(step, setting)
