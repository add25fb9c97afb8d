"""Entry points that pass state to each other. They are checked on scenarios: calls that follow each other."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from tilewright.capture.ahead_of_time import Captured
from tilewright.capture.entry_points import EntryPointDefinition, StatefulEntryPoint
from tilewright.errors import Error, InputError
from tilewright.models.saving import checking
from tilewright.models.saving.writer import CapturedEntryPoint, Mismatch, Trial
from tilewright.runtime.saved import inputs
from tilewright.runtime.saved.description import FORWARD, StateDeclaration
from tilewright.runtime.saved.entry_points import EntryPoint
from tilewright.runtime.saved.graph import SavedGraph, Shapes
from tilewright.runtime.saved.state import State

_NARROW_DTYPES = ("float16", "bfloat16")


class Call(NamedTuple):
    """A call of an entry point in a scenario.

    Attributes:
        expected: The result by a reference that keeps no state. Without it, the reference is the entry point's own
            function in eager, and the new state is compared too.
    """

    entry_point: str
    inputs: Sequence[torch.Tensor]
    expected: torch.Tensor | None = None


class Scenario(NamedTuple):
    """Calls that start on an empty state for `batch` rows."""

    batch: int
    calls: Sequence[Call]


class StatefulGroup:
    """Entry points of a module over declared state. All of its methods must run under `evaluating`.

    The saved model serves only the sets of unit axes that the scenarios have. The first call of an entry point that has
    no graph yet is captured, so it should have no free size of 1.

    Attributes:
        functions: Each entry point as a function of torch tensors.
        tolerance: The relative distance from eager that rounding explains.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        state: Mapping[str, StateDeclaration],
        definitions: Mapping[str, EntryPointDefinition],
        scenarios: Sequence[Scenario] = (),
    ) -> None:
        if FORWARD in definitions:
            raise InputError(f"{FORWARD} is the model's own call, and cannot name another entry point")
        self.state, self._scenarios = state, scenarios
        self.functions = {name: StatefulEntryPoint(name, model, definitions[name], state) for name in definitions}
        self.entry_points = {
            name: CapturedEntryPoint(name, function.data, function.names) for name, function in self.functions.items()
        }
        is_narrow = any(declaration["dtype"] in _NARROW_DTYPES for declaration in state.values())
        self.tolerance = checking.NARROW if is_narrow else checking.FLOAT32

    def scenarios(self) -> Sequence[Scenario]:
        """Return the calls that the entry points are checked on."""
        return self._scenarios

    def trials(self) -> Iterator[Trial]:
        for scenario in self.scenarios():
            # With the least room that a state can have, the last call shows that no graph needs more.
            room = sum(self.new_positions(call) for call in scenario.calls)
            state = State(self.state, scenario.batch, room)
            for call in scenario.calls:
                trial = _StatefulTrial(self, call, state)
                yield trial
                state = trial.state_after

    def settle(self) -> None:
        if uncalled := [name for name, entry_point in self.entry_points.items() if not entry_point.graphs]:
            raise InputError(f"no scenario calls the entry point {uncalled[0]}")

    def final_trials(self) -> Iterator[Trial]:
        return self.trials()

    def new_positions(self, call: Call) -> int:
        """Return how many positions the call adds to the state."""
        axis = self.functions[call.entry_point].data["new_positions"]
        return 0 if axis is None else call.inputs[axis[0]].shape[axis[1]]


class _StatefulTrial:
    """A call on the state that the saved model itself has computed so far.

    Attributes:
        state_after: The state that the last verified call has left.
    """

    def __init__(self, group: StatefulGroup, call: Call, state: State) -> None:
        self._group, self._call, self._state = group, call, state
        self._function = group.functions[call.entry_point]
        self.entry_point, self.is_needed, self.state_after = call.entry_point, True, state
        arrays = [state.read(name) for name in self._function.data["reads"]]
        self.shapes: Shapes = (*(tuple(tensor.shape) for tensor in call.inputs), *(array.shape for array in arrays))

    def runs_in_eager(self) -> bool:
        return True

    def capture(self) -> Captured:
        return self._function.capture(self._tensors(self._state))

    def verify(self, entry_point: EntryPoint, graph: SavedGraph | None) -> None:
        state, arguments = self._fork(), [tensor.clone() for tensor in self._call.inputs]
        try:
            result = entry_point.run(arguments, state, graph)
        except (Error, IndexError, RuntimeError) as error:
            raise Mismatch(str(error)) from None
        outcome = self._outcome(result, arguments, state)
        if difference := checking.difference(self._expected, outcome, self._group.tolerance):
            raise Mismatch(difference)
        self.state_after = state

    @functools.cached_property
    def _expected(self) -> list[tuple[str, object]]:
        if self._call.expected is not None:
            return self._outcome(self._call.expected, self._call.inputs, self._state)
        state, data = self._fork(), self._function.data
        tensors = self._tensors(state)
        result, new_values = self._function.call(tensors)
        arrays = {name: inputs.viewed_in_numpy(x) for name, x in zip(data["writes"], new_values, strict=True)}
        state.advance(self._group.new_positions(self._call), arrays)
        return self._outcome(result, tensors[: len(data["inputs"])], state)

    def _outcome(self, result: object, arguments: Sequence[torch.Tensor], state: State) -> list[tuple[str, object]]:
        """Return all that is compared after a call."""
        outcome = checking.flattened(result, arguments, self._function.names[: len(arguments)])
        if self._call.expected is None:
            for name in sorted(state.tensors):
                outcome.append((f"the state {name}", inputs.viewed_in_torch(state.filled(name), self._dtype(name))))
        return outcome

    def _tensors(self, state: State) -> list[torch.Tensor]:
        """Return copies of the inputs, and then views of the state that the call reads."""
        views = [inputs.viewed_in_torch(state.read(name), self._dtype(name)) for name in self._function.data["reads"]]
        return [*(tensor.clone() for tensor in self._call.inputs), *views]

    def _fork(self) -> State:
        return self._state.fork(room=self._state.capacity - 1)

    def _dtype(self, name: str) -> str:
        return self._group.state[name]["dtype"]
