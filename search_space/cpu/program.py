"""The space of a tensor program on the CPU: the spaces of its steps, side by side."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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
from tilewright.search_space.space import Cost, Knob, Knobs, Space, Workload, identity


class _Part(Space):
    """One step's space, by itself."""

    def __init__(self, workload: Workload, step: StepSpace) -> None:
        self._step = step
        self._cost = functools.cache(lambda own: step.cost(dict(own)))
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        return self._step.knobs()

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        return [self._cost(identity(knobs))]

    def layout(self, knobs: Knobs) -> dict[str, int]:
        return {}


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
        super().__init__(workload)

    @functools.cached_property
    def _parts(self) -> list[_Part]:
        return [_Part(self.workload, step) for step in self.steps]

    def declare_knobs(self) -> Sequence[Knob]:
        def choices(number: int, place: int) -> Callable[[Knobs], Any]:
            knobs = self._parts[number].knobs
            names = {self._name(number, knob.name): knob.name for knob in knobs[:place]}
            cached = functools.cache(
                lambda *values: knobs[place].choices(dict(zip(names.values(), values, strict=True)))
            )
            return lambda chosen: cached(*map(chosen.__getitem__, names))

        parts = enumerate(self._parts)
        return [
            Knob(self._name(i, k.name), choices(i, place)) for i, part in parts for place, k in enumerate(part.knobs)
        ]

    @functools.cached_property
    def analytic_best(self) -> Knobs:
        """The steps' times add up, so each is chosen alone."""
        return {self._name(i, name): v for i, part in enumerate(self._parts) for name, v in part.analytic_best.items()}

    def neighbours(self, knobs: Knobs) -> Iterator[Knobs]:
        for number, part in enumerate(self._parts):
            for own in part.neighbours(self.own(number, knobs)):
                yield {**knobs, **{self._name(number, name): value for name, value in own.items()}}

    def own(self, number: int, knobs: Knobs) -> Knobs:
        """One step's knobs, under their plain names."""
        return {knob.name: knobs[self._name(number, knob.name)] for knob in self._parts[number].knobs}

    def _name(self, number: int, name: str) -> str:
        return f"{number}.{name}" if len(self.steps) > 1 else name

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        steps = [cost for number, part in enumerate(self._parts) for cost in part.costs(self.own(number, knobs))]
        return steps or [Cost("loops", 1, {})]  # its outputs may all be empty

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
