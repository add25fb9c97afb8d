"""Runs a model in torch, step by step, to learn which operators it has, at which sizes, and what they cost."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from tilewright import torch_compat
from tilewright.dynamo.backend import Backend
from tilewright.dynamo.served import Choose, ServedGraph
from tilewright.dynamo.sparse.steps import SparseStep
from tilewright.graph.facts import module_of
from tilewright.graph.fake_tensors import target_of
from tilewright.graph.lowering.catalog import Settings
from tilewright.graph.lowering.choices import NO_KERNEL, InTorch
from tilewright.graph.lowering.operators import step_operator
from tilewright.graph.lowering.signatures import SizePoint
from tilewright.graph.lowering.sizes import SizeTable
from tilewright.graph.printing import description
from tilewright.runtime.plan.sizes import SizeEvaluator
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.sparse import SparseOperator
from tilewright.search_space.specs import Dynamic

_MOST_SIZES = 4
# Sizes nearer than this factor share one tuning.
_SIZE_STEP = 2


@dataclass
class Site:
    """A distinct operator. `calls` counts each point of its run-time sizes."""

    make: Callable[[Sequence[SizePoint]], Operator] | str  # or why it cannot be tuned
    text: str
    target: str = "cpu"
    modules: dict[str, None] = field(default_factory=dict)
    calls: Counter[SizePoint] = field(default_factory=Counter)
    seconds: float = 0

    def points(self) -> dict[SizePoint, int]:
        """The points to tune at, each with the calls that it would serve."""
        ordered, step = sorted(self.calls, key=math.prod, reverse=True), float(_SIZE_STEP)
        while True:
            chosen: dict[SizePoint, int] = defaultdict(int)
            last = ordered[0]
            for point in ordered:
                last = point if math.prod(point) * step <= math.prod(last) else last
                chosen[last] += self.calls[point]
            if len(chosen) <= _MOST_SIZES:
                return dict(reversed(chosen.items()))
            step *= 1.5


class Profiler(Backend):
    """Each call counts `counting` times, and a step of it once for each of the `real_paths` of its module."""

    waits = True

    def __init__(self, real_paths: Callable[[str], list[str]] = lambda path: [path]) -> None:
        super().__init__(Settings(None, None, None, False), warns=False)
        self._real_paths = real_paths
        self.sites: dict[Any, Site] = {}
        self.counting = 0

    def chooser(self) -> Choose:
        return lambda _: InTorch("it is being profiled")

    def sparse_kernel(self, op: SparseOperator) -> InTorch:
        return InTorch("it is being profiled")

    def observe(self, step: SparseStep, seconds: float) -> None:
        if not self.counting:
            return
        op: Any = step.op

        def make(points: Sequence[SizePoint]) -> Any:
            return dataclasses.replace(op, n=Dynamic(*(size for (size,) in points))) if op.dynamic else op

        site = self.sites.setdefault(
            make([(1,)]) if op else step.text, Site(make if op else NO_KERNEL.reason, step.text)
        )
        site.modules[f"{step.__name__}_{self.sparse_steps.index(step)}"] = None
        site.seconds += seconds
        site.calls[op.sizes if op else ()] += 1

    def why_untuned(self) -> None:
        return None

    def dearest_first(self) -> list[Site]:
        return sorted(self.sites.values(), key=lambda site: -site.seconds)

    def serve(self, module: GraphModule, weights: Collection[int]) -> Callable[..., Any]:
        graph: Any = super().serve(module, weights)
        noted: list[Any] = []

        def run(arguments: list[Any]) -> Any:
            before = [step.seconds for step in graph.steps()]
            results = graph(arguments)
            before = before or [0.0 for _ in graph.steps()]  # it has steps only from its first call on
            if self.counting and before and graph.module:
                noted[:] = noted or self._sites_of(graph)
                numbers = noted[0].evaluate(graph.read(arguments))
                for step, earlier, (site, place, count, repeats) in zip(graph.steps(), before, noted[1], strict=True):
                    site.seconds += (step.seconds - earlier) * repeats * self.counting
                    site.calls[tuple(max(size, 1) for size in numbers[place : place + count])] += (
                        repeats * self.counting
                    )
            return results

        return torch_compat.boxed(run)

    def _sites_of(self, graph: ServedGraph) -> list[Any]:
        """A function from the graph's inputs to numbers, and for each step its site, its sizes among those, and its
        repeats."""
        assert graph.module
        numbers, found = SizeTable(graph.module), []
        for node in (step.node for step in graph.steps()):
            with torch.inference_mode(False):
                step = step_operator(node)
            text, target = description(node), target_of(node)
            if isinstance(step, InTorch):
                site = self.sites.setdefault((text, step.reason, target), Site(step.reason, text, target))
            else:
                site = self.sites.setdefault((step.key, target), Site(step.at, text, target))
            sizes = () if isinstance(step, InTorch) else step.sizes
            site.modules |= dict.fromkeys(paths := self._real_paths(module_of(node)))
            found.append((site, numbers.place(*sizes), len(sizes), len(paths)))
        return [SizeEvaluator(numbers.sizes()), found]
