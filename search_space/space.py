"""A search space: knobs whose choices depend on the knobs before them.

Each constraint is stated by leaving a choice out, so every path through the knobs is a legal
candidate, and a knob that would change nothing has one choice.
"""

from __future__ import annotations

import functools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.search_space.hardware import Hardware
from tilewright.search_space.layouts.base import Layouts
from tilewright.search_space.operators.base import Operator

Value = int | str
KnobsId = tuple[tuple[str, Value], ...]  # the hashable form of knobs, which `identity` returns
Knobs = Mapping[str, Any]  # each value is a `Value`, of the type that the knob's own space knows


@dataclass(frozen=True)
class Workload:
    """A workload is what one search tunes: an operator at one size, for a machine and a thread count."""

    op: Operator
    size: int
    hardware: Hardware
    threads: int


@dataclass(frozen=True)
class Knob:
    """A knob is one choice in a schedule.

    `choices` maps the values of the earlier knobs to this knob's values, the default first. Where it gives none, the
    candidate lacks this knob.
    """

    name: str
    choices: Callable[[Knobs], Sequence[Value]]


@dataclass(frozen=True)
class Cost:
    """The analytic time of one step of a candidate, and what the learned model sees of that step.

    A feature means the same wherever its name appears, and is relative to the hardware where it can be:
    a share of the work, of a cache or of the registers. What is learned then carries over to other shapes and machines.
    """

    kind: str
    cycles: float
    features: Mapping[str, float]


def identity(knobs: Knobs) -> KnobsId:
    """Return a hashable form of `knobs`."""
    return tuple(sorted(knobs.items()))


class Space(ABC):
    """The candidates of one workload."""

    # Raise it when a knob is renamed, added or dropped, when a choice is dropped or changes its meaning, or when a plan
    # changes its steps. `migrations.knobs` says which records of the earlier version still time the same kernel.
    version: ClassVar[int]

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.knobs = tuple(self.declare_knobs())

    @abstractmethod
    def declare_knobs(self) -> Sequence[Knob]:
        """Return the knobs, each after those that its choices depend on."""

    @abstractmethod
    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        """Return the cost of each step. All candidates have the same steps, and their times add up."""

    def least_cycles(self) -> Sequence[float]:
        """Return each step's analytic time at its best."""
        return [cost.cycles for cost in self.costs(self.analytic_best)]

    def estimate(self, knobs: Knobs) -> float:
        """Return the analytic time of a candidate, in cycles. Only its order among candidates matters."""
        return sum(cost.cycles for cost in self.costs(knobs))

    def obeys_roofline(self, knobs: Knobs) -> bool:
        """Return False if the candidate's arithmetic can outrun the peak that records name."""
        return True

    def note(self, knobs: Knobs, log: str) -> bool:
        """Learn from the compiler's log of a candidate, and return whether that changes any costs."""
        return False

    def layouts(self, knobs: Knobs) -> Layouts:
        """Return the layouts in which the candidate wants its constants packed."""
        return {}

    def flags(self, knobs: Knobs) -> frozenset[str]:
        """Return the CPU flags that the candidate's code needs."""
        return self.workload.hardware.vector.flags

    def describe(self, knobs: Knobs) -> list[str]:
        """Return what the space found out about the operator, as lines for people to read."""
        return []

    def candidate(self, knobs: Knobs) -> Knobs | None:
        """Return the candidate that has exactly these knobs, or None. Knobs from a file are built only through this."""
        nearest = self.nearest(knobs)
        return nearest if nearest == knobs else None

    def __iter__(self) -> Iterator[Knobs]:
        return self._completions({})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, knobs: Knobs) -> bool:
        return self.nearest(knobs) == knobs

    def sample(self, rng: random.Random) -> Knobs:
        """Return a random candidate: each knob in turn is uniform over its choices."""
        return self._choose(lambda _, choices: rng.choice(choices))

    def nearest(self, wanted: Knobs) -> Knobs:
        """Return the candidate most like `wanted`. Knobs that `wanted` lacks take their defaults."""
        return self._choose(lambda name, choices: _closest(wanted.get(name), choices))

    def neighbours(self, knobs: Knobs) -> Iterator[Knobs]:
        """Yield the candidates that differ in one knob, and in what that change forces on later ones."""
        for knob in self.knobs:
            for value in knob.choices(knobs):
                if value != knobs[knob.name]:
                    yield self.nearest({**knobs, knob.name: value})

    @functools.cached_property
    def analytic_best(self) -> Knobs:
        """The best candidate by the analytic model alone, found by a descent on `estimate` from several starts."""
        rng = random.Random(0)
        starts = sorted((self.sample(rng) for _ in range(64)), key=self.estimate)[:3]
        return min(map(self._descend, [self.nearest({}), *starts]), key=self.estimate)

    def _descend(self, knobs: Knobs) -> Knobs:
        # On a tie `min` keeps the first, which ends the descent.
        while (better := min([knobs, *self.neighbours(knobs)], key=self.estimate)) is not knobs:
            knobs = better
        return knobs

    def _choose(self, pick: Callable[[str, Sequence[Value]], Value]) -> Knobs:
        chosen: dict[str, Value] = {}
        for knob in self.knobs:
            if choices := knob.choices(chosen):
                chosen[knob.name] = pick(knob.name, choices)
        return chosen

    def _completions(self, chosen: dict[str, Value], position: int = 0) -> Iterator[Knobs]:
        """Yield every candidate that extends `chosen`, which settles the knobs before `position`."""
        if position == len(self.knobs):
            yield chosen
            return
        knob = self.knobs[position]
        for longer in [{**chosen, knob.name: value} for value in knob.choices(chosen)] or [chosen]:
            yield from self._completions(longer, position + 1)


def _closest(wanted: object, choices: Sequence[Value]) -> Value:
    """Return `wanted` if it is a choice, else the choice nearest in ratio to a number, and else the default."""
    if wanted in choices:
        return choices[choices.index(wanted)]
    if isinstance(wanted, int) and wanted >= 0 and isinstance(choices[0], int):
        return min(choices, key=lambda choice: abs(math.log(int(choice) + 1) - math.log(wanted + 1)))
    return choices[0]
