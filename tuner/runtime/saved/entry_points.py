"""Selects and runs the graphs of a saved model's entry points."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import InputError
from tilewright.runtime.plan.driver import StepFailed, UnsupportedSizes
from tilewright.runtime.saved import inputs, numpy_arrays, structures
from tilewright.runtime.saved.description import EntryPointData, GraphData, StateDeclaration, UnitAxes
from tilewright.runtime.saved.direct_call import DirectCall
from tilewright.runtime.saved.graph import SavedGraph, Shapes, import_torch
from tilewright.runtime.saved.inputs import Input, Tensor, is_torch
from tilewright.runtime.saved.numpy_arrays import Array
from tilewright.runtime.saved.state import State

_REMEMBERED_SHAPES = 1024


class EntryPoint:
    """A named way to call a saved model. Any number of threads may call it, each with a state of its own.

    Attributes:
        inputs: The tensors that the caller passes.
        data: The entry point's part of the manifest.
        direct_call: The model's native call, if this is the entry point that it runs. The first call prepares it.
    """

    def __init__(
        self,
        name: str,
        data: EntryPointData,
        declarations: Mapping[str, StateDeclaration],
        graphs: Sequence[GraphData],
        open_graph: Callable[[GraphData], SavedGraph],
    ) -> None:
        self.name, self.data = name, data
        self.inputs = [Input(x["name"], x["dtype"], tuple(x["shape"]), x["updated"]) for x in data["inputs"]]
        self.direct_call: DirectCall | None = None
        self._declarations, self._graph_data, self._open_graph = declarations, graphs, open_graph
        # The graphs take these: the inputs, and then the state.
        self._tensors = self.inputs + [
            Input(state, declarations[state]["dtype"], tuple(declarations[state]["shape"])) for state in data["reads"]
        ]
        self._updated = [index for index, tensor in enumerate(self.inputs) if tensor.updated]
        self._has_state = bool(data["reads"] or data["writes"])
        self._selected: dict[Shapes, SavedGraph] = {}

    @functools.cached_property
    def graphs(self) -> list[SavedGraph]:
        """The graphs, which are opened when the entry point is first used."""
        return [self._open_graph(graph) for graph in self._graph_data]

    @property
    def was_used(self) -> bool:
        return "graphs" in vars(self)

    def unit_axes(self, shapes: Shapes) -> UnitAxes:
        """Return the free axes that have extent 1, given the shapes of the inputs and of the state that is read."""
        return [
            [index, axis]
            for index, (tensor, shape) in enumerate(zip(self._tensors, shapes, strict=True))
            for axis, fixed in enumerate(tensor.shape)
            if fixed is None and shape[axis] == 1
        ]

    def select(self, shapes: Shapes) -> SavedGraph:
        """Return the first graph that was checked for such shapes."""
        if selected := self._selected.get(shapes):
            return selected
        inputs.check_shapes(self._tensors, shapes)
        unit_axes = self.unit_axes(shapes)
        for graph in self.graphs:
            if unit_axes in graph.data["unit_axes"] and graph.serves(shapes):
                if len(self._selected) >= _REMEMBERED_SHAPES:
                    self._selected.clear()
                self._selected[shapes] = graph
                return graph
        free_shapes = [
            f"{tensor.name} has shape {tuple(shape)}"
            for tensor, shape in zip(self._tensors, shapes, strict=True)
            if None in tensor.shape
        ]
        broken = self.graphs[0].broken_limits(shapes)
        cause = f"was saved for {broken[0]}" if broken else "does not run at these sizes"
        raise InputError(f"{', '.join(free_shapes)}, but the model {cause}")

    def run(
        self,
        arguments: Sequence[Tensor],
        state: State | None = None,
        graph: SavedGraph | None = None,
        keep_team: bool = False,
    ) -> Any:
        """Run on tensors in the order of `inputs`, and return the result in the model's own structure.

        The state and the updated inputs change only after every step has succeeded.

        Args:
            graph: The graph to run in place of the selected one, even at unit axes that it was not checked at.
            keep_team: Keep the threads awake from one kernel to the next, which pays if the kernels are short.
        """
        tensors = inputs.as_numpy(self.inputs, arguments) or inputs.as_torch(self.inputs, arguments)
        shapes = tuple([tensor.shape for tensor in tensors])
        state_arrays, new_positions = [], 0
        if self._has_state:
            if state is None or state.declarations != self._declarations:
                raise InputError(f"{self.name} needs a state that this model made")
            new_positions = self._make_room(state, shapes)
            state_arrays = [state.read(name) for name in self.data["reads"]]
            shapes += tuple([tensor.shape for tensor in state_arrays])
        graph = graph or self.select(shapes)
        if graph.data["operators"] and not is_torch(tensors[0]):
            import_torch(graph.data)
            tensors = inputs.as_torch(self.inputs, arguments)
        if self._updated:
            inputs.check_updated(self.inputs, arguments)
        in_torch = is_torch(tensors[0])
        if in_torch:
            dtypes = (self._declarations[name]["dtype"] for name in self.data["reads"])
            tensors += map(inputs.viewed_in_torch, state_arrays, dtypes)
        else:
            tensors += state_arrays
        outputs = graph.run(tensors, keep_team)

        if self.direct_call and not self._has_state:
            self.direct_call.prepare(self.graphs, in_torch)
        for index in graph.borrowed:
            outputs[index] = outputs[index].clone() if in_torch else outputs[index].copy()
        first_input = len(outputs) - len(self._updated)
        first_state = first_input - len(self.data["writes"])
        results = outputs[:first_state]
        if not in_torch:
            for index in graph.halves:
                if index < first_state:
                    results[index] = numpy_arrays.widened(results[index])
        elif not any(map(is_torch, arguments)):
            results = list(map(_to_numpy, results))
        if state is not None and self._has_state:
            new_values = [_as_state(output, outputs[:first_state]) for output in outputs[first_state:first_input]]
            state.advance(new_positions, dict(zip(self.data["writes"], new_values, strict=True)))
        for index, output in zip(self._updated, outputs[first_input:], strict=True):
            _assign(arguments[index], output)
        return structures.rebuilt(graph.data["result"], results)

    def _make_room(self, state: State, shapes: Shapes) -> int:
        """Grow the state for a call with inputs of these shapes, and return how many positions the call adds."""
        inputs.check_shapes(self.inputs, shapes)
        new_positions = self._new_positions(shapes)
        if self.data["all_positions"] is not None:
            index, axis = self.data["all_positions"]
            if shapes[index][axis] != state.length + new_positions:
                raise InputError(
                    f"{self.inputs[index].name} has {shapes[index][axis]} positions, "
                    f"but the state has {state.length} and the call adds {new_positions}"
                )
            state.reserve(state.length + new_positions)
        return new_positions

    def run_steps(self, calls: Iterable[Sequence[Array]], state: State) -> Iterator[Any]:
        """Yield what `run` returns for each of a sequence of short calls, such as the steps of decoding.

        The calls take contiguous NumPy arrays, whose shapes change only as the positions so far grow. The weights
        evict the interpreter from the caches, so checking each call would take a tenth of a small model's time. Most
        calls therefore go straight to the driver, which still checks the graph's limits.
        """
        remaining = iter(calls)
        arguments = next(remaining, None)
        while arguments is not None:
            result = self.run(arguments, state, keep_team=True)
            state_tensors, state_arrays = state.tensors, [state.read(name) for name in self.data["reads"]]
            shapes = tuple([tensor.shape for tensor in (*arguments, *state_arrays)])
            graph = self._graph_for_next_steps(shapes)
            yield result
            arguments = next(remaining, None)
            if graph is None:
                continue
            bound_plan, structure = graph.bound_plan(in_torch=False, keep_team=True), graph.data["result"]
            added = self._new_positions(shapes)
            while arguments is not None and state.tensors is state_tensors and state.length + added < state.capacity:
                try:
                    outputs = bound_plan.run([*arguments, *state_arrays])
                except (UnsupportedSizes, StepFailed):  # `run` picks another graph, or says what is wrong
                    break
                state.length += added
                yield structures.rebuilt(structure, outputs)
                arguments = next(remaining, None)

    def _graph_for_next_steps(self, shapes: Shapes) -> SavedGraph | None:
        """Return the graph of a call if the next ones have the same unit axes, and need nothing but the driver."""
        if self.data["all_positions"] is not None:
            index, axis = self.data["all_positions"]
            if shapes[index][axis] == 1:
                return None
        if self._updated or self.data["writes"]:
            return None
        graph = self.select(shapes)
        return None if graph.needs_python(in_torch=False) else graph

    def _new_positions(self, shapes: Shapes) -> int:
        if self.data["new_positions"] is None:
            return 0
        index, axis = self.data["new_positions"]
        return shapes[index][axis]


def _as_state(output: Tensor, results: Sequence[object]) -> Array:
    """Return an output as a contiguous array that shares no memory with the results, which the caller may change."""
    new_value = inputs.viewed_in_numpy(output)
    arrays = (inputs.viewed_in_numpy(result) for result in results if inputs.is_tensor(result))
    if new_value.flags.c_contiguous and not any(np.may_share_memory(new_value, result) for result in arrays):
        return new_value
    return new_value.copy()


def _to_numpy(output: object) -> object:
    """Convert a torch tensor for a caller who passed NumPy arrays. NumPy has no bfloat16, so that becomes float32."""
    if not is_torch(output):
        return output
    return (output.float() if str(output.dtype) == "torch.bfloat16" else output).numpy(force=True)


def _assign(target: Tensor, source: Tensor) -> None:
    if is_torch(target):
        assert is_torch(source)
        with sys.modules["torch"].inference_mode(target.is_inference()):
            target.detach().copy_(source)
    else:
        np.asarray(target)[...] = _to_numpy(source)
