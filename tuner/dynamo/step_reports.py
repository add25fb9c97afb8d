"""What ran where in a compiled model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.dynamo import backend as backends
from tilewright.dynamo.compiled import Forward
from tilewright.dynamo.served import ServedGraph
from tilewright.errors import InputError
from tilewright.graph.facts import module_of
from tilewright.graph.printing import description


def steps(model: Any) -> Iterator[tuple[str, str | None, str, int, float]]:
    """Each step's operator, reason, module, calls and seconds."""
    for step in (step for graph in _graphs_of(model)[0] for step in graph.steps() if step.calls):
        name = str(step.call.kernel.op) if step.call else description(step.node)
        yield name, step.reason, module_of(step.node), step.calls, step.seconds


def refusals(model: Any) -> list[str]:
    """Why whole graphs ran in torch."""
    graphs, reasons = _graphs_of(model)
    return list(dict.fromkeys(filter(None, (*reasons, *(graph.refusal for graph in graphs)))))


def _graphs_of(model: Any) -> tuple[Sequence[ServedGraph], list[str]]:
    forward = getattr(model, "forward", model)
    if isinstance(forward, Forward):
        return forward.backend.graphs, [reason for reason, _ in forward.backend.refusals]
    if not torch_compat.is_compiled(forward):
        raise InputError(
            "expected a model from tilewright.compile or load_model, or from torch.compile with backend='tilewright'"
        )
    graphs = [graph for backend in backends.shared.values() for graph in backend.graphs]
    refusals = [refusal for backend in backends.shared.values() for refusal in backend.refusals]
    if isinstance(model, torch.nn.Module) and (own := set(map(id, (*model.parameters(), *model.buffers())))):
        graphs = [graph for graph in graphs if graph.owners & own]
        refusals = [refusal for refusal in refusals if refusal[1] & own]
    return graphs, [reason for reason, _ in refusals]
