"""Puts a model's entry points into a draft, and checks each of their graphs against eager."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from tilewright.capture.ahead_of_time import Captured
from tilewright.eager.calls import at_threads
from tilewright.errors import Error
from tilewright.models.saving.draft import Draft
from tilewright.models.saving.target_variant import TargetVariant
from tilewright.runtime.saved.description import EntryPointData, ModelDescription, StateDeclaration, UnitAxes
from tilewright.runtime.saved.entry_points import EntryPoint
from tilewright.runtime.saved.graph import SavedGraph, Shapes
from tilewright.runtime.saved_model import SavedModel


class Mismatch(Exception):
    """Raised when a graph's outcome differs from eager's. The message says how."""


class CheckFailed(Error):
    """The error for a trial on which no graph of an entry point agrees with eager.

    Attributes:
        cause: The shapes of the trial's inputs, and the difference.
    """

    def __init__(self, trial: Trial, difference: object) -> None:
        shapes = " and ".join(str(tuple(shape)) for shape in trial.shapes)
        self.cause = f"it fails its check on inputs of shape {shapes}: {difference}"
        super().__init__(f"the model was not saved, since {self.cause}")


@dataclass
class CapturedEntryPoint:
    """An entry point with the graphs that were captured for it so far.

    Attributes:
        tensor_names: The names of its inputs, and then those of the state that it reads.
        traced_at: The unit axes that each graph was captured at. A graph that is wrong even there is not saved.
    """

    name: str
    data: EntryPointData
    tensor_names: Sequence[str]
    graphs: list[Captured] = field(default_factory=list)
    traced_at: list[UnitAxes] = field(default_factory=list)

    def add(self, graph: Captured, unit_axes: UnitAxes) -> None:
        self.graphs.append(graph)
        self.traced_at.append(unit_axes)


class Trial(Protocol):
    """A call of an entry point, at which the saved model is compared with eager.

    Attributes:
        shapes: The shapes of the inputs, and then those of the state that the call reads.
        is_needed: Whether the saved model must serve the call. Otherwise it may refuse it, but must not be wrong.
    """

    entry_point: str
    shapes: Shapes
    is_needed: bool

    def runs_in_eager(self) -> bool:
        """Tell whether the model itself takes this call."""

    def verify(self, entry_point: EntryPoint, graph: SavedGraph | None) -> None:
        """Make the call on this graph, or else on the selected one, and raise `Mismatch` if eager differs."""

    def capture(self) -> Captured:
        """Capture a graph at the sizes of this call."""


class EntryPointGroup(Protocol):
    """Entry points that are checked together, because they pass state to each other."""

    @property
    def state(self) -> Mapping[str, StateDeclaration]: ...

    @property
    def entry_points(self) -> Mapping[str, CapturedEntryPoint]: ...

    def trials(self) -> Iterator[Trial]:
        """Yield the calls that decide which graphs are saved. Each is dealt with before the next is asked for."""

    def settle(self) -> None:
        """Bring the entry points' data up to date, once all graphs are captured."""

    def final_trials(self) -> Iterator[Trial]:
        """Yield the calls that are made on every target variant, as a user would make them."""


class ModelWriter:
    """Builds up the description of a draft, one group of entry points at a time.

    Args:
        description: The model with no entry point yet.
        variants: The graphs are chosen on the first of these, and the others get the same ones.
    """

    def __init__(self, draft: Draft, description: ModelDescription, variants: Sequence[TargetVariant]) -> None:
        self.description = description
        self._draft, self._variants = draft, variants
        self._served: SavedModel | None = None  # the first variant, until it gets another graph

    def add(self, group: EntryPointGroup, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Add the group with graphs for all of its trials. If that fails, the description stays as it was.

        Args:
            meanwhile: Work to do while another thread writes the group's weights, which the checks must wait for.
        """
        before, first = self.description, self._variants[0]
        try:
            self._describe(before, group)
            for entry_point in group.entry_points.values():
                for captured in entry_point.graphs:
                    first.add(entry_point.name, captured, entry_point.tensor_names)
            with at_threads(max(torch.get_num_threads() - 1, 1)):  # the writing thread needs a core too
                meanwhile()
            self._cover(group)
            group.settle()
            self._describe(before, group)
            for variant in self._variants[1:]:
                for name, entry_point in group.entry_points.items():
                    for captured, checked in zip(entry_point.graphs, first.data["graphs"][name], strict=True):
                        variant.add(name, captured, entry_point.tensor_names)["unit_axes"] = checked["unit_axes"]
            for variant in self._variants:
                served = self._open(variant)
                for trial in group.final_trials():
                    _require(trial, served.entry_points[trial.entry_point], None)
        except Error:
            self.description = before
            for variant in self._variants:
                for name in group.entry_points:
                    variant.data["graphs"].pop(name, None)
            raise

    def _describe(self, description: ModelDescription, group: EntryPointGroup) -> None:
        added = {name: entry_point.data for name, entry_point in group.entry_points.items()}
        self.description = description.copy()
        self.description["entry_points"] = {**description["entry_points"], **added}
        self.description["state"] = {**description["state"], **group.state}
        self._served = None

    def _cover(self, group: EntryPointGroup) -> None:
        """Find a graph that agrees with eager on each trial, and capture one more wherever none does."""
        refuted: list[tuple[str, int, UnitAxes]] = []  # an entry point's graph, and unit axes at which it is wrong
        for trial in group.trials():
            name, captured = trial.entry_point, group.entry_points[trial.entry_point]
            served = self._entry_point(name)
            unit_axes = served.unit_axes(trial.shapes)
            candidates = [
                (index, graph)
                for index, graph in enumerate(served.graphs)
                if (name, index, unit_axes) not in refuted and graph.serves(trial.shapes)
            ]
            if not (candidates or trial.is_needed) or not trial.runs_in_eager():
                continue
            for index, graph in candidates:
                checked = graph.data["unit_axes"]
                try:
                    trial.verify(served, graph)
                except Mismatch as mismatch:
                    if unit_axes == captured.traced_at[index]:
                        raise CheckFailed(trial, mismatch) from None
                    refuted.append((name, index, unit_axes))
                    if unit_axes in checked:
                        checked.remove(unit_axes)
                else:
                    if unit_axes not in checked:
                        checked.append(unit_axes)
                    break
            else:
                if trial.is_needed:
                    self._capture_for(trial, captured, unit_axes)

    def _capture_for(self, trial: Trial, captured: CapturedEntryPoint, unit_axes: UnitAxes) -> None:
        captured.add(trial.capture(), unit_axes)
        self._variants[0].add(captured.name, captured.graphs[-1], captured.tensor_names)["unit_axes"] = [unit_axes]
        self._served = None
        served = self._entry_point(captured.name)
        if not served.graphs[-1].serves(trial.shapes):
            raise CheckFailed(trial, "torch traced it for other sizes")
        _require(trial, served, served.graphs[-1])

    def _entry_point(self, name: str) -> EntryPoint:
        self._served = self._served or self._open(self._variants[0])
        return self._served.entry_points[name]

    def _open(self, variant: TargetVariant) -> SavedModel:
        self._draft.finish_writing()
        return SavedModel(self._draft.folder, self.description, variant.data, None, mmap=True)


def _require(trial: Trial, entry_point: EntryPoint, graph: SavedGraph | None) -> None:
    try:
        trial.verify(entry_point, graph)
    except Mismatch as mismatch:
        raise CheckFailed(trial, mismatch) from None
