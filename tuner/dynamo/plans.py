"""The plans of a compiled graph, together with the packed weights that they run on."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from tilewright.capture import tracing_lock
from tilewright.graph.facts import facts
from tilewright.graph.lowering.assembly import lower
from tilewright.graph.lowering.choices import VOLATILE_PATTERN, InTorch, KernelCall
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.sparse.steps import SparseStep
from tilewright.graph.weights.changes import FixedStamp
from tilewright.graph.weights.packing import Constants, Packer
from tilewright.runtime import torch_arrays
from tilewright.runtime.plan.driver import BoundPlan, StepFailed, UnsupportedSizes
from tilewright.torch_compat import frames

Choices = Mapping[str, KernelCall | InTorch]  # what runs each step, by the name of the step's node


@dataclass(frozen=True)
class ServedStep:
    """A step of one plan, with its time in all calls so far.

    Attributes:
        call: The step's kernel, or None if it has none.
        in_torch: Why torch runs the step, or None if its kernel does.
    """

    node: Node
    call: KernelCall | None
    in_torch: InTorch | None
    calls: int
    seconds: float

    @property
    def reason(self) -> str | None:
        """Say in words why torch runs the step, if it does."""
        return self.in_torch.reason if self.in_torch else None


class GraphPlan:
    """A graph, lowered with one choice of kernel for each step. It serves every instance of the model's class.

    Args:
        release_weights: Move each weight out of memory once it is packed.
        waits: Wait for each step on a GPU, so that its time is known.
    """

    def __init__(self, graph: ModelGraph, choices: Choices, release_weights: bool, waits: bool) -> None:
        self.graph, self.choices = graph, choices
        calls = {node: choice for node in graph.steps if isinstance(choice := choices[node.name], KernelCall)}
        lowered = lower(graph, calls)
        self._steps = lowered.steps
        self.has_kernels = bool(calls)
        self.driver, self.packer = lowered.driver(waits), Packer(lowered, release_weights)

    def run(self, inputs: Sequence[object]) -> Sequence[object]:
        """Return the graph's outputs. Pack the weights first if they are new or have changed."""
        return self.bound_to(self.packer.constants(inputs)).run(inputs)

    def bound_to(self, constants: Constants) -> BoundPlan:
        """Return the plan, ready to run on constants from its own packer."""
        if constants.bound_plan is None:
            constants.bound_plan = self.driver.bind(constants.table, torch_arrays)
        return constants.bound_plan

    def steps(self) -> Iterator[ServedStep]:
        """Yield the plan's steps in order."""
        for node, seconds in zip(self._steps, self.driver.seconds, strict=True):
            choice = self.choices[node.name]
            call, in_torch = (None, choice) if isinstance(choice, InTorch) else (choice, None)
            if isinstance(node.target, SparseStep) and node.target.history.is_volatile:
                in_torch = VOLATILE_PATTERN
            yield ServedStep(node, call, in_torch, self.driver.calls, seconds)


class Precomputed:
    """The results of a prologue for one call's sizes, which hold until one of the weights that it read changes."""

    def __init__(self, prologue: GraphPlan, inputs: Sequence[object]) -> None:
        pairs = zip(prologue.graph.placeholders, inputs, strict=True)
        read = (weight for node, weight in pairs if node.users and facts(node).is_weight)
        self._weights = [weight for weight in read if isinstance(weight, torch.Tensor)]
        self._stamp = FixedStamp(self._weights)
        # While the storages live, no other tensor can get their addresses.
        self._storages = [weight.untyped_storage() for weight in self._weights]
        with frames.without_autocast():
            self.tensors = [tensor for tensor in prologue.run(inputs) if isinstance(tensor, torch.Tensor)]

    def is_current(self) -> bool:
        """Tell whether the weights are unchanged."""
        return self._stamp.is_current(self._weights)


class PreparedCall:
    """A plan with its packed weights, for calls that have the same sizes and the very same weights.

    Args:
        inputs: The inputs of one such call, without the `further_inputs`.
        further_inputs: The tensors that the plan takes after the inputs of Dynamo's graph.
        precomputed: The results of a prologue, if those are among the further inputs.
    """

    def __init__(
        self,
        plan: GraphPlan,
        inputs: Sequence[object],
        further_inputs: Sequence[torch.Tensor],
        precomputed: Precomputed | None = None,
    ) -> None:
        self.further_inputs, self._precomputed = further_inputs, precomputed
        self._weights = plan.packer.weights(inputs)
        plan.bound_to(constants := plan.packer.constants(inputs))
        self._constants = weakref.ref(constants)  # they must leave memory once the weights are packed again
        self._calls_torch = bool(plan.driver.operators)

    def run(self, inputs: Sequence[object]) -> Sequence[object] | None:
        """Return the graph's outputs, or None if a weight has changed or a step has failed."""
        constants = self._constants()
        if constants is None or constants.bound_plan is None or not constants.stamp.is_current(self._weights):
            return None
        if self._precomputed is not None and not self._precomputed.is_current():
            return None
        try:
            if not self._calls_torch:  # a trace in another thread cannot disturb kernels
                return constants.bound_plan.run(inputs)
            with frames.without_autocast():  # the graph has autocast's casts already
                outputs: Sequence[object] = tracing_lock.lock.call(constants.bound_plan.run, inputs)
            return outputs
        except (StepFailed, UnsupportedSizes):
            return None
