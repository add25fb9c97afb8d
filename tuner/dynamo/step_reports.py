"""Collects what ran where in a compiled model, for `explain`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from tilewright import torch_compat
from tilewright.dynamo import backend as backends
from tilewright.dynamo.backend import Refusal
from tilewright.dynamo.compiled import Forward
from tilewright.dynamo.served import ServedGraph
from tilewright.errors import InputError
from tilewright.graph.facts import module_of
from tilewright.graph.printing import description
from tilewright.runtime.plan.step_times import StepTime


def step_times(model: object) -> Iterator[StepTime]:
    """Yield each step of the model that has run."""
    graphs, _ = _graphs_and_refusals(model)
    for step in (step for graph in graphs for step in graph.steps() if step.calls):
        operator = str(step.call.kernel.op) if step.call else description(step.node)
        yield StepTime(operator, step.reason, module_of(step.node), step.calls, step.seconds)


def refusals(model: object) -> list[str]:
    """List the reasons for which whole graphs of the model ran in torch."""
    graphs, refused = _graphs_and_refusals(model)
    reasons = (*(refusal.reason for refusal in refused), *(graph.refusal for graph in graphs))
    return list(dict.fromkeys(filter(None, reasons)))


def _graphs_and_refusals(model: object) -> tuple[Sequence[ServedGraph], Sequence[Refusal]]:
    """Return the graphs that a compiled model was served on, and the refusals of its other graphs."""
    forward = getattr(model, "forward", model)
    if isinstance(forward, Forward):
        return forward.backend.graphs, forward.backend.refusals
    if not torch_compat.is_compiled(forward):
        raise InputError(
            "expected a model from tilewright.compile or load_model, or from torch.compile with backend='tilewright'"
        )
    # The models of `torch.compile` share their back ends, so this one's graphs are known by the weights that they read.
    graphs = [graph for backend in backends.shared.values() for graph in backend.graphs]
    refused = [refusal for backend in backends.shared.values() for refusal in backend.refusals]
    if isinstance(model, torch.nn.Module) and (weight_ids := set(map(id, (*model.parameters(), *model.buffers())))):
        graphs = [graph for graph in graphs if graph.owners & weight_ids]
        refused = [refusal for refusal in refused if refusal.input_ids & weight_ids]
    return graphs, refused
