"""`explain`: what ran where in a compiled or a saved model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.records import text
from tilewright.runtime.saved_model import SavedModel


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
    """What has run so far in a model from `compile` or `load_model`, or from `torch.compile` with our back end."""
    if isinstance(model, SavedModel):
        found, whole = _saved_steps(model), []
    else:
        from tilewright.dynamo import step_reports  # it loads torch

        found, whole = step_reports.steps(model), step_reports.refusals(model)
    sites: dict[tuple[str, str | None], list[tuple[str, int, float]]] = {}  # each place's module, calls and seconds
    for name, reason, *place in found:
        sites.setdefault((name, reason), []).append(tuple(place))  # type: ignore[arg-type]
    total = sum(seconds for steps in sites.values() for _, _, seconds in steps) or 1
    entries = []
    for (name, reason), steps in sites.items():
        modules, counts, times = zip(*steps, strict=True)
        calls, seconds = sum(counts), sum(times)
        entries.append(
            ExplainedStep(name, tuple(dict.fromkeys(filter(None, modules))), calls, seconds, seconds / total, reason)
        )
    entries.sort(key=lambda entry: -entry.seconds)
    entries += [ExplainedStep("a whole graph, not timed", (), 0, 0, 0, reason) for reason in whole]
    return Explanation([e for e in entries if not e.reason], [e for e in entries if e.reason])


def _saved_steps(model: SavedModel) -> Iterator[tuple[str, str | None, str, int, float]]:
    used = [entry_point for entry_point in model.entry_points.values() if entry_point.was_used]
    for graph in (graph for entry_point in used for graph in entry_point.graphs if graph.driver.calls):
        for step, seconds in zip(graph.data["steps"], graph.driver.seconds, strict=True):
            name = step["operator"] + " (default schedule)" * step["default"]
            yield name, step["reason"], step["module"], graph.driver.calls, seconds
