"""The space of a user's own knobs. Nothing is known of them, so the cost model sees only their values."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.search_space.operators.programs import Scheduled
from tilewright.search_space.space import Cost, Knob, Knobs, Space, Workload


class ScheduledSpace(Space):
    version = 1

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, Scheduled)
        self.choices = dict(workload.op.knobs)
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        return [Knob(name, lambda _, values=values: values) for name, values in self.choices.items()]  # type: ignore[misc]

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        """The first values are tried first."""
        places = {name: values.index(knobs[name]) for name, values in self.choices.items()}
        features = {f"own_{name}": knobs[name] if isinstance(knobs[name], int) else at for name, at in places.items()}
        return [Cost("scheduled", 1 + 0.01 * sum(places.values()), features)]
