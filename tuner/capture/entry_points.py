"""Entry points over declared state, as functions of torch tensors that can be run in eager and captured."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from tilewright.capture.ahead_of_time import Captured, capture
from tilewright.errors import InputError
from tilewright.runtime.saved.description import EntryPointData, InputData, StateDeclaration, TensorAxis
from tilewright.runtime.saved.inputs import Input
from tilewright.search_space.arguments import dtype_of


@dataclass(frozen=True)
class EntryPointDefinition:
    """An entry point as its author defines it. `EntryPointData` describes the fields other than `function`.

    Attributes:
        function: The computation, which takes a dictionary of the state that it `reads` and the inputs as keywords.
            It assigns what it `writes` in that dictionary, and appends with `ops.aten.caches.APPENDED`.
    """

    function: Callable[..., object]
    inputs: Sequence[Input]
    reads: Sequence[str] = ()
    writes: Sequence[str] = ()
    new_positions: TensorAxis | None = None
    all_positions: TensorAxis | None = None


class StatefulEntryPoint:
    """An entry point of a module, bound to the declarations of its state.

    Attributes:
        names: The names of the tensors that it takes: its inputs, and then the state that it reads.
        data: The entry point's part of the manifest.
    """

    def __init__(
        self, name: str, model: torch.nn.Module, definition: EntryPointDefinition, state: Mapping[str, StateDeclaration]
    ) -> None:
        _check_definition(name, definition, state)
        self.name, self.model, self._definition, self._state = name, model, definition, state
        self.names = [*(tensor.name for tensor in definition.inputs), *definition.reads]
        self.data = EntryPointData(
            inputs=[input_data(tensor) for tensor in definition.inputs],
            reads=list(definition.reads),
            writes=list(definition.writes),
            new_positions=definition.new_positions,
            all_positions=definition.all_positions,
        )

    def call(self, tensors: Sequence[torch.Tensor]) -> tuple[object, list[torch.Tensor]]:
        """Return the result, and the new values of the state that the entry point writes."""
        definition = self._definition
        by_name = dict(zip(self.names, tensors, strict=True))
        state = {name: by_name.pop(name) for name in definition.reads}
        for name in state.keys() & definition.writes:  # so that the function may also write to it in place
            state[name] = state[name].clone()
        before = dict(state)
        result = definition.function(state, **by_name)
        for name, tensor in state.items():
            if name not in definition.writes and tensor is not before.get(name):
                raise InputError(f"{self.name} assigns the state {name}, and does not declare that it writes it")
        for name in definition.writes:
            self._check_new_value(name, state.get(name))
        return result, [state[name] for name in definition.writes]

    def capture(self, tensors: Sequence[torch.Tensor]) -> Captured:
        """Capture the graph at the sizes of these tensors. Every axis that is declared free is left to run time."""
        inputs = self._definition.inputs
        shapes = [*(tensor.shape for tensor in inputs), *(self._state[name]["shape"] for name in self.data["reads"])]
        free = [(index, axis) for index, shape in enumerate(shapes) for axis in range(len(shape)) if not shape[axis]]
        captured = capture(self, tensors, free)
        if differing := set(captured.updated) ^ {index for index, tensor in enumerate(inputs) if tensor.updated}:
            raise InputError(f"{self.name} must write to {self.names[min(differing)]} only if it declares so")
        assert captured.result["kind"] == "tuple"
        result, _ = captured.result["parts"]  # the new values of the state are no part of the result
        return dataclasses.replace(captured, result=result)

    def _check_new_value(self, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is None:
            raise InputError(f"{self.name} declares that it writes the state {name}, and does not assign it")
        dtype, shape = self._state[name]["dtype"], self._state[name]["shape"]
        extents = zip(tensor.shape, shape, strict=False)
        fits = tensor.ndim == len(shape) and all(fixed is None or extent == fixed for extent, fixed in extents)
        if not fits or dtype_of(tensor.dtype) != dtype:
            raise InputError(
                f"the state {name} is declared as {dtype} {tuple(shape)}, "
                f"but {self.name} writes {dtype_of(tensor.dtype)} {tuple(tensor.shape)}"
            )


def input_data(tensor: Input) -> InputData:
    """Return an input as the manifest has it."""
    return InputData(name=tensor.name, dtype=tensor.dtype, shape=list(tensor.shape), updated=tensor.updated)


def _check_definition(name: str, definition: EntryPointDefinition, state: Mapping[str, StateDeclaration]) -> None:
    """Refuse an entry point whose use of the state contradicts the declarations."""
    if unknown := [used for used in (*definition.reads, *definition.writes) if used not in state]:
        raise InputError(f"{name} uses the state {unknown[0]}, which is not declared")
    if shared := [tensor.name for tensor in definition.inputs if tensor.name in state]:
        raise InputError(f"{shared[0]} names both an input of {name} and a state")
    read_kinds = {state[used]["kind"] for used in definition.reads}
    written_kinds = {state[used]["kind"] for used in definition.writes}
    if "appended" in written_kinds:
        raise InputError(f"{name} must list appended state in reads, and not in writes")
    if "appended" in read_kinds and definition.all_positions is None:
        raise InputError(f"{name} reads appended state, so it needs all_positions")
    if "overwritten" in written_kinds and definition.new_positions is None:
        raise InputError(f"{name} overwrites state, so it needs new_positions")
    appended = [declared for declared, declaration in state.items() if declaration["kind"] == "appended"]
    if definition.new_positions is not None and (unread := [used for used in appended if used not in definition.reads]):
        raise InputError(f"{name} advances the state, so it must append to {unread[0]}")
