"""The space of a user's own knobs. Nothing is known of them, so the cost model sees only their values."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.search_space.operators.programs import Scheduled
from tilewright.search_space.space import Cost, Knob, Knobs, Space, Workload


class ScheduledSpace(Space):
    """Every combination of the values that the user listed for the knobs."""

    version = 1

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, Scheduled)
        self.choices = dict(workload.op.knobs)
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        return [self._knob(name) for name in self.choices]

    def _knob(self, name: str) -> Knob:
        return Knob(name, lambda _: self.choices[name])

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        """Return a cost that grows with each value's position in its list, so that first values are tried first."""
        positions = {name: values.index(knobs[name]) for name, values in self.choices.items()}
        features = {
            f"own_{name}": knobs[name] if isinstance(knobs[name], int) else position
            for name, position in positions.items()
        }
        return [Cost("scheduled", 1 + 0.01 * sum(positions.values()), features)]
