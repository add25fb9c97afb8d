"""`explain` reports what ran where in a compiled or a saved model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilewright.records import text
from tilewright.runtime.plan.step_times import StepTime
from tilewright.runtime.saved_model import SavedModel


@dataclass(frozen=True)
class ExplainedStep:
    """An operator, summed over all the steps in which the model runs it.

    Attributes:
        modules: The paths of the modules that those steps are in.
        calls, seconds: The operator's runs and its time, over all calls of the model so far.
        share: The operator's part of the time in all operators.
        reason: Why torch ran the operator, or None if a kernel did.
    """

    operator: str
    modules: tuple[str, ...]
    calls: int
    seconds: float
    share: float
    reason: str | None


@dataclass(frozen=True, repr=False)
class Explanation:
    """The operators that kernels ran, and those that torch ran, each with the slowest first. It prints as a table."""

    tuned: list[ExplainedStep]
    fallback: list[ExplainedStep]

    def __repr__(self) -> str:
        rows = [
            {
                "runs in": "torch" if entry.reason else "kernel",
                "share": f"{entry.share:.1%}",
                "calls": entry.calls,
                "each": text.duration(entry.seconds / entry.calls) if entry.calls else None,
                "module": _first_and_count(entry.modules),
                "operator": entry.operator,
                "why": entry.reason,
            }
            for entry in (*self.tuned, *self.fallback)
        ]
        share = sum(entry.share for entry in self.tuned)
        total = f"{text.count(len(self.tuned), 'tuned kernel')}, with {share:.1%} of the time"
        return "\n".join([*text.table(rows), total]) if rows else "nothing has run yet; call the model first"


def explain(model: object) -> Explanation:
    """Report what has run so far in a model from `compile`, `load_model`, or `torch.compile` with our back end."""
    if isinstance(model, SavedModel):
        entries = _by_operator(_saved_step_times(model))
    else:
        from tilewright.dynamo import step_reports  # it loads torch

        entries = _by_operator(step_reports.step_times(model))
        entries += [ExplainedStep("a whole graph, not timed", (), 0, 0, 0, why) for why in step_reports.refusals(model)]
    return Explanation([entry for entry in entries if not entry.reason], [entry for entry in entries if entry.reason])


def _by_operator(step_times: Iterable[StepTime]) -> list[ExplainedStep]:
    """Sum the steps that run the same operator in the same way, and sort the sums with the slowest first."""
    groups: dict[tuple[str, str | None], list[StepTime]] = defaultdict(list)
    for step in step_times:
        groups[step.operator, step.reason].append(step)
    total = sum(step.seconds for steps in groups.values() for step in steps) or 1
    entries = []
    for (operator, reason), steps in groups.items():
        modules = tuple(dict.fromkeys(step.module for step in steps if step.module))
        calls, seconds = sum(step.calls for step in steps), sum(step.seconds for step in steps)
        entries.append(ExplainedStep(operator, modules, calls, seconds, seconds / total, reason))
    return sorted(entries, key=lambda entry: -entry.seconds)


def _saved_step_times(model: SavedModel) -> Iterator[StepTime]:
    used = [entry_point for entry_point in model.entry_points.values() if entry_point.was_used]
    for graph in (graph for entry_point in used for graph in entry_point.graphs if graph.driver.calls):
        for step, seconds in zip(graph.data["steps"], graph.driver.seconds, strict=True):
            operator = f"{step['operator']} (default schedule)" if step["default"] else step["operator"]
            yield StepTime(operator, step["reason"], step["module"], graph.driver.calls, seconds)


def _first_and_count(modules: tuple[str, ...]) -> str | None:
    """Name the first module, and count the others."""
    if len(modules) > 1:
        return f"{modules[0]} +{len(modules) - 1}"
    return modules[0] if modules else None
