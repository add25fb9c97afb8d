"""`explain`: what ran where in a compiled model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.frontend import backend as backends
from tilewright.frontend.compiled import Forward
from tilewright.frontend.execution.served import ServedGraph, description
from tilewright.frontend.passes.fake_tensors import module_of
from tilewright.records import text


@dataclass(frozen=True)
class ExplainedStep:
    """One operator, in all the places where the model has it.

    Attributes:
        modules: The paths of those places.
        calls, seconds: Over all calls of the model so far.
        share: Of the time in all operators.
        reason: Why torch ran it, or None.
    """

    operator: str
    modules: tuple[str, ...]
    calls: int
    seconds: float
    share: float
    reason: str | None


@dataclass(frozen=True, repr=False)
class Explanation:
    """It prints as a table. Both lists start with what took the longest."""

    tuned: list[ExplainedStep]
    fallback: list[ExplainedStep]

    def __repr__(self) -> str:
        rows = [
            {
                "runs in": "torch" if entry.reason else "kernel",
                "share": f"{entry.share:.1%}",
                "calls": entry.calls,
                "each": text.duration(entry.seconds / entry.calls) if entry.calls else None,
                "module": entry.modules[0] + f" +{len(entry.modules) - 1}" * (len(entry.modules) > 1)
                if entry.modules
                else None,
                "operator": entry.operator,
                "why": entry.reason,
            }
            for entry in (*self.tuned, *self.fallback)
        ]
        share = sum(entry.share for entry in self.tuned)
        total = f"{text.count(len(self.tuned), 'tuned kernel')}, with {share:.1%} of the time"
        return "\n".join([*text.table(rows), total]) if rows else "nothing has run yet; call the model first"


def explain(model: Any) -> Explanation:
    """What has run so far in a model from `tilewright.compile`, or from `torch.compile` with our back end."""
    graphs, refusals = _graphs_of(model)
    sites: dict[tuple[str, str | None], list[tuple[str, int, float]]] = {}  # each place's module, calls and seconds
    for graph in graphs:
        for step in graph.steps() if graph.calls else ():
            name = str(step.call.kernel.op) if step.call else description(step.node)
            sites.setdefault((name, step.reason), []).append((module_of(step.node), graph.calls, step.seconds))
    forward = getattr(model, "forward", model)
    for own in forward.backend.sparse_steps if isinstance(forward, Forward) else ():
        if own.calls:
            sites.setdefault((own.text, own.reason), []).append(("", own.calls, own.seconds))
    total = sum(seconds for steps in sites.values() for _, _, seconds in steps) or 1
    entries = []
    for (name, reason), steps in sites.items():
        modules, counts, times = zip(*steps, strict=True)
        calls, seconds = sum(counts), sum(times)
        entries.append(
            ExplainedStep(name, tuple(dict.fromkeys(filter(None, modules))), calls, seconds, seconds / total, reason)
        )
    entries.sort(key=lambda entry: -entry.seconds)
    whole = dict.fromkeys(filter(None, (*refusals, *(graph.refusal for graph in graphs))))
    entries += [ExplainedStep("a whole graph, not timed", (), 0, 0, 0, reason) for reason in whole]
    return Explanation([e for e in entries if not e.reason], [e for e in entries if e.reason])


def _graphs_of(model: Any) -> tuple[Sequence[ServedGraph], list[str]]:
    forward = getattr(model, "forward", model)
    if isinstance(forward, Forward):
        return forward.backend.graphs, [reason for reason, _ in forward.backend.refusals]
    if not torch_compat.is_compiled(forward):
        raise InputError("expected a model from tilewright.compile, or from torch.compile with backend='tilewright'")
    graphs = [graph for backend in backends.shared.values() for graph in backend.graphs]
    refusals = [refusal for backend in backends.shared.values() for refusal in backend.refusals]
    if isinstance(model, torch.nn.Module) and (own := set(map(id, (*model.parameters(), *model.buffers())))):
        graphs = [graph for graph in graphs if graph.owners & own]
        refusals = [refusal for refusal in refusals if refusal[1] & own]
    return graphs, [reason for reason, _ in refusals]
