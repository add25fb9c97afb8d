"""This module has the search space of a kernel that runs several steps in order, each with knobs of its own.

An *algorithm* is one such list of steps. A space may offer several, such as direct and Winograd convolution.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from tilewright.search_space.space import Cost, Knob, Knobs, Space, Value, Workload, identity


class KnobSet(Protocol):
    """The knobs and the analytic model of one step of an algorithm."""

    def knobs(self) -> Sequence[Knob]: ...

    def cost(self, knobs: Knobs) -> Cost: ...

    def describe(self, knobs: Knobs) -> list[str]: ...


AnyStep = TypeVar("AnyStep", bound=KnobSet)
ALGORITHM = "algorithm"
# The time that each step of an algorithm that was not chosen adds to a candidate.
_IDLE_CYCLES = 1e-3


class _Part(Space):
    """The space of one step by itself."""

    def __init__(self, workload: Workload, step: KnobSet) -> None:
        self._step = step
        self._cost = functools.cache(lambda pairs: step.cost(dict(pairs)))
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        return self._step.knobs()

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        return [self._cost(identity(knobs))]

    @property
    def best_cost(self) -> Cost:
        return self.costs(self.analytic_best)[0]


class SteppedSpace(Space, Generic[AnyStep]):
    """A space whose candidates are the knobs of several steps.

    With several `algorithms`, the first knob picks one, and a candidate has only that algorithm's knobs. With several
    steps, each knob's name starts with its step's number.
    """

    algorithms: Mapping[str, Sequence[AnyStep]]

    @functools.cached_property
    def _parts(self) -> dict[str, list[_Part]]:
        return {name: [_Part(self.workload, step) for step in steps] for name, steps in self.algorithms.items()}

    def offered(self) -> Sequence[str]:
        """Return the algorithms that a search tries."""
        return list(self.algorithms)

    def algorithm(self, knobs: Knobs) -> str:
        return str(knobs.get(ALGORITHM) or next(iter(self.algorithms)))

    def steps(self, knobs: Knobs) -> list[tuple[AnyStep, Knobs]]:
        """Return the candidate's steps, each with its knobs under their plain names."""
        return list(zip(self.algorithms[self.algorithm(knobs)], self._split(knobs), strict=True))

    def declare_knobs(self) -> Sequence[Knob]:
        """Return the knob that picks the algorithm, if there are several, and then the knobs of every step."""

        def prefixed(algorithm: str, prefix: str, knob: Knob, earlier: Sequence[Knob]) -> Knob:
            names = [earlier_knob.name for earlier_knob in earlier]
            cached = functools.cache(lambda *values: knob.choices(dict(zip(names, values, strict=True))))

            def choices(chosen: Knobs) -> Sequence[Value]:
                return cached(*(chosen[prefix + name] for name in names)) if self.algorithm(chosen) == algorithm else ()

            return Knob(prefix + knob.name, choices)

        offered = self.offered()
        knobs = [Knob(ALGORITHM, lambda _: offered)] if len(self.algorithms) > 1 else []
        for algorithm in offered:
            for prefix, part in self.parts(algorithm):
                knobs += [prefixed(algorithm, prefix, knob, part.knobs[:i]) for i, knob in enumerate(part.knobs)]
        return knobs

    @functools.cached_property
    def analytic_best(self) -> Knobs:
        return min(map(self._best_of, self.offered()), key=self.estimate)

    def neighbours(self, knobs: Knobs) -> Iterator[Knobs]:
        algorithm, step_knobs = self.algorithm(knobs), self._split(knobs)
        yield from (self._best_of(other) for other in self.offered() if other != algorithm)
        for (prefix, part), before in zip(self.parts(algorithm), step_knobs, strict=True):
            for after in part.neighbours(before):
                yield {**knobs, **{prefix + name: value for name, value in after.items()}}

    def candidate(self, knobs: Knobs) -> Knobs | None:
        """Return the candidate with these knobs, even of an algorithm that is not offered: a record may have it."""
        algorithm = self.algorithm(knobs)
        if algorithm in self.offered() or algorithm not in self.algorithms:
            return super().candidate(knobs)
        nearest: dict[str, Value] = {ALGORITHM: algorithm}
        for prefix, part in self.parts(algorithm):
            wanted = {knob.name: knobs.get(prefix + knob.name) for knob in part.knobs}
            nearest |= {prefix + name: value for name, value in part.nearest(wanted).items()}
        return nearest if nearest == knobs else None

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        """Return a cost for each step of every offered algorithm.

        The steps of those not chosen take next to no time.
        """
        chosen, costs = self.algorithm(knobs), list[Cost]()
        for algorithm in self.offered():
            if algorithm == chosen:
                costs += (
                    part.costs(step_knobs)[0]
                    for part, step_knobs in zip(self._parts[chosen], self._split(knobs), strict=True)
                )
            else:
                costs += (Cost(part.best_cost.kind, _IDLE_CYCLES, {}) for part in self._parts[algorithm])
        return costs or [Cost("loops", 1, {})]  # the program's outputs may all be empty

    def least_cycles(self) -> Sequence[float]:
        return [part.best_cost.cycles for algorithm in self.offered() for part in self._parts[algorithm]] or [1]

    def describe(self, knobs: Knobs) -> list[str]:
        return [line for step, step_knobs in self.steps(knobs) for line in step.describe(step_knobs)]

    def _best_of(self, algorithm: str) -> Knobs:
        """Return the analytically best candidate of an algorithm. The steps' times add up, so each is chosen alone."""
        knobs = {
            prefix + name: value for prefix, part in self.parts(algorithm) for name, value in part.analytic_best.items()
        }
        return {ALGORITHM: algorithm, **knobs} if len(self.algorithms) > 1 else knobs

    def parts(self, algorithm: str) -> list[tuple[str, Space]]:
        """Return the space of each step of an algorithm, with the prefix of its knobs' names."""
        parts = self._parts[algorithm]
        return [(f"{number}." if len(parts) > 1 else "", part) for number, part in enumerate(parts)]

    def _split(self, knobs: Knobs) -> list[Knobs]:
        prefixed = self.parts(self.algorithm(knobs))
        return [{knob.name: knobs[prefix + knob.name] for knob in part.knobs} for prefix, part in prefixed]
