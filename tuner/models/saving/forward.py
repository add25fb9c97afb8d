"""The entry point `forward`: the model's example call, which is checked at the sizes of the probes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import torch

from tilewright.capture.ahead_of_time import Captured
from tilewright.capture.entry_points import input_data
from tilewright.capture.examples import Axis, Extents
from tilewright.errors import Error, InputError
from tilewright.graph.int8_layers import CalibratedLayer
from tilewright.models.saving import checking
from tilewright.models.saving.captured_model import CapturedModel
from tilewright.models.saving.probes import probes
from tilewright.models.saving.reference import Outcome
from tilewright.models.saving.writer import CapturedEntryPoint, Mismatch, Trial
from tilewright.runtime.saved.description import FORWARD, EntryPointData, StateDeclaration
from tilewright.runtime.saved.entry_points import EntryPoint
from tilewright.runtime.saved.graph import SavedGraph, Shapes
from tilewright.runtime.saved.inputs import Input
from tilewright.search_space.arguments import dtype_of

_MOST_REDRAWS = 3


class Forward:
    """The group that has `forward` alone."""

    def __init__(self, model: CapturedModel) -> None:
        self.example, self.reference, self.tolerance = model.example, model.reference, model.tolerance
        self.is_calibrated = any(isinstance(node.target, CalibratedLayer) for node in model.first.graph.nodes)
        self._model, self._first, self._free = model, model.first, model.free
        self._captured = CapturedEntryPoint(FORWARD, self._data(self._free), self.example.names)
        self._captured.add(self._first, [])
        self._on_example = _ResizedExample(self, {}, is_needed=True)  # it is made again on each target variant
        self.entry_points = {FORWARD: self._captured}
        self.state: Mapping[str, StateDeclaration] = {}

    def trials(self) -> Iterator[Trial]:
        tried: set[tuple[Shapes, bool]] = set()
        model = self._model
        for extents, is_needed in probes(model.base, model.groups, self._captured.graphs, self.example.image_axes):
            is_example = is_needed and self.example.shapes(extents) == self._on_example.shapes
            trial = self._on_example if is_example else _ResizedExample(self, extents, is_needed)
            if (trial.shapes, is_needed) not in tried:
                tried.add((trial.shapes, is_needed))
                yield trial

    def settle(self) -> None:
        """Fix each axis that every graph fixes at the example's extent."""
        graphs, example = self._captured.graphs, self.example
        free = [axis for axis in self._free if any(graph.extents[axis] != example.extent(axis) for graph in graphs)]
        if self._model.axes_are_named and (fixed := set(self._free) - set(free)):
            raise InputError(
                f"dynamic names {example.axis_name(min(fixed))}, but the model's graph is for one size of it"
            )
        self._captured.data = self._data(free)

    def final_trials(self) -> Iterator[Trial]:
        yield self._on_example

    def capture_like_first(self, extents: Extents) -> Captured:
        """Capture the model at other extents, where it must update the same inputs."""
        captured = self._model.graph_at(extents)
        if captured.updated != self._first.updated:
            raise InputError("the model cannot be saved: which inputs it updates in place depends on their sizes")
        return captured

    def _data(self, free: Sequence[Axis]) -> EntryPointData:
        inputs = []
        for index, (name, tensor) in enumerate(zip(self.example.names, self.example.tensors, strict=True)):
            shape = [None if (index, axis) in free else extent for axis, extent in enumerate(tensor.shape)]
            inputs.append(input_data(Input(name, dtype_of(tensor.dtype), shape, index in self._first.updated)))
        return EntryPointData(inputs=inputs, reads=[], writes=[], new_positions=None, all_positions=None)


class _ResizedExample:
    """A trial of `forward` on the example's tensors, cut or repeated to other extents."""

    def __init__(self, forward: Forward, extents: Extents, is_needed: bool) -> None:
        self._forward, self._extents = forward, extents
        self.entry_point, self.is_needed = FORWARD, is_needed
        self.shapes: Shapes = forward.example.shapes(extents)

    @functools.cached_property
    def _expected(self) -> Outcome:
        return self._forward.reference.at(self._extents)

    def runs_in_eager(self) -> bool:
        return not isinstance(self._expected, Exception)

    def capture(self) -> Captured:
        return self._forward.capture_like_first(self._extents)

    def verify(self, entry_point: EntryPoint, graph: SavedGraph | None) -> None:
        self._compare(entry_point, graph, self._expected, start=0)

    def _compare(self, entry_point: EntryPoint, graph: SavedGraph | None, expected: Outcome, start: int) -> None:
        """Compare with eager's outcome on the example, resized from the index `start` on."""
        assert not isinstance(expected, Exception)
        forward = self._forward
        tensors = forward.example.resized(self._extents, start)
        try:
            outcome = checking.flattened(entry_point.run(tensors, graph=graph), tensors, forward.example.names)
        except (Error, IndexError, RuntimeError) as error:
            raise Mismatch(str(error)) from None
        difference = checking.difference(expected, outcome, forward.tolerance)
        if difference and forward.is_calibrated:
            # On inputs unlike its calibration, a code that rounds the other way can move a result far. Eager in
            # another precision shows how far.
            with torch.autocast("cpu", enabled=not torch.is_autocast_enabled("cpu")):
                jostled = forward.reference.at(self._extents, start)
            if isinstance(jostled, Exception):
                raise Mismatch(difference)
            unsteadiness = checking.unsteadiness(expected, jostled)
            difference = checking.difference(expected, outcome, max(forward.tolerance, unsteadiness))
            if difference and unsteadiness == checking.WIDEST and start < _MOST_REDRAWS:
                # Eager does not agree with itself here, as where two logits are both near 0. Other values must decide.
                redrawn = forward.reference.at(self._extents, start + 1)
                if not isinstance(redrawn, Exception):
                    return self._compare(entry_point, graph, redrawn, start + 1)
        if difference:
            raise Mismatch(difference)
