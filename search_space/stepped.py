"""A space made of several steps' spaces, side by side."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from tilewright.search_space.operators.programs import Traced
from tilewright.search_space.space import Cost, Knob, Knobs, Space, Workload, identity


class Step(Protocol):
    def knobs(self) -> Sequence[Knob]: ...

    def cost(self, knobs: Knobs) -> Cost: ...

    def describe(self, knobs: Knobs) -> list[str]: ...


AnyStep = TypeVar("AnyStep", bound=Step)


class _Part(Space):
    """One step's space, by itself."""

    def __init__(self, workload: Workload, step: Step) -> None:
        self._step = step
        self._cost = functools.cache(lambda own: step.cost(dict(own)))
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        return self._step.knobs()

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        return [self._cost(identity(knobs))]

    def layout(self, knobs: Knobs) -> dict[str, int]:
        return {}


class SteppedSpace(Space, Generic[AnyStep]):
    """With several steps, each knob's name starts with its step's number."""

    steps: Sequence[AnyStep]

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

    def adopt(self, knobs: Knobs, version: int) -> Knobs | None:
        """A traced program keeps its key when its lowering changes, which may change its steps and their choices."""
        candidate = super().adopt(knobs, version)
        if candidate is None and version == self.version and isinstance(self.workload.op, Traced):
            kinds = [{knob.name for knob in part.knobs} for part in self._parts]
            if knobs and all(set(step) in kinds for step in _by_step(knobs)):
                return self.migrate(knobs, version)
        return candidate

    def migrate(self, knobs: Knobs, version: int) -> Knobs:
        """Each step takes the knobs of the next recorded step of its kind, or else of the last."""
        left, wanted = _by_step(knobs), dict[str, Any]()
        for number, part in enumerate(self._parts):
            alike = [step for step in left if set(step) == {knob.name for knob in part.knobs}]
            wanted |= {self._name(number, name): value for step in alike[:1] for name, value in step.items()}
            if len(alike) > 1:
                left.remove(alike[0])
        return self.nearest({**knobs, **wanted})

    def own(self, number: int, knobs: Knobs) -> Knobs:
        """One step's knobs, under their plain names."""
        return {knob.name: knobs[self._name(number, knob.name)] for knob in self._parts[number].knobs}

    def _name(self, number: int, name: str) -> str:
        return f"{number}.{name}" if len(self.steps) > 1 else name

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        steps = [cost for number, part in enumerate(self._parts) for cost in part.costs(self.own(number, knobs))]
        return steps or [Cost("loops", 1, {})]  # its outputs may all be empty

    def describe(self, knobs: Knobs) -> list[str]:
        return [line for number, step in enumerate(self.steps) for line in step.describe(self.own(number, knobs))]


def _by_step(knobs: Knobs) -> list[dict[str, Any]]:
    steps: dict[str, dict[str, Any]] = {}
    for name, value in knobs.items():
        number, _, plain = name.rpartition(".")
        steps.setdefault(number, {})[plain] = value
    return [steps[number] for number in sorted(steps, key=lambda number: (len(number), number))]
