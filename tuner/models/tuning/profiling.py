"""Runs a model in torch, step by step, to learn which operators it has, at which sizes, and what they cost."""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Node

from tilewright import torch_compat
from tilewright.capture.ahead_of_time import Captured
from tilewright.dynamo.backend import Backend, GraphFunction
from tilewright.dynamo.served import ServedGraph
from tilewright.errors import InputError
from tilewright.graph.facts import InputKind, module_of
from tilewright.graph.fake_tensors import Extent, hint, target_of
from tilewright.graph.lowering.catalog import Catalog, Settings
from tilewright.graph.lowering.choices import InTorch
from tilewright.graph.lowering.mismatches import OperatorFields
from tilewright.graph.lowering.operators import step_operator
from tilewright.graph.lowering.signatures import SizePoint
from tilewright.graph.lowering.sizes import SizeTable
from tilewright.graph.printing import description
from tilewright.models.saving.kernels import usable_options
from tilewright.models.tuning.repeated_blocks import ShortModel
from tilewright.runtime.plan.sizes import SizeEvaluator
from tilewright.search_space.operators.base import Operator

_MOST_SIZES = 4
# Sizes nearer than this factor share one tuning.
_SIZE_STEP = 2
_PROFILED = InTorch("it is being profiled")


@dataclass
class Site:
    """A distinct operator of a model, with all the steps that it stands for.

    Attributes:
        text: The operator in words, at the sizes that were traced.
        at: Makes the operator that is tuned at some values of its run-time sizes. It is None if there is no kernel.
        reason: Why the operator has no kernel, or None if it has one.
        modules: The paths of the modules that its steps are in, in order, as the keys.
        calls: How often it ran at each value of its run-time sizes.
        seconds: The time that torch took for all those calls.
    """

    text: str
    at: Callable[[Sequence[SizePoint]], Operator] | None
    reason: str | None = None
    target: str = "cpu"
    modules: dict[str, None] = field(default_factory=dict)
    calls: Counter[SizePoint] = field(default_factory=Counter)
    seconds: float = 0

    def operator(self) -> Operator:
        """Return the operator at the sizes to tune. Raise an InputError if it cannot be tuned."""
        if self.at is None:
            raise InputError(self.reason)
        return self.at(list(self.points()))

    def points(self) -> dict[SizePoint, int]:
        """Return the sizes to tune at, the smallest first, each with the number of calls that it would serve."""
        largest_first, factor = sorted(self.calls, key=math.prod, reverse=True), float(_SIZE_STEP)
        while True:
            served: dict[SizePoint, int] = defaultdict(int)
            tuned = largest_first[0]
            for point in largest_first:
                if math.prod(point) * factor <= math.prod(tuned):
                    tuned = point
                served[tuned] += self.calls[point]
            if len(served) <= _MOST_SIZES:
                return dict(reversed(served.items()))
            factor *= 1.5


@dataclass(frozen=True)
class _PlannedOperators(Settings):
    """Settings whose catalog lists operators that are yet to be tuned."""

    planned: Sequence[OperatorFields] = ()

    def operators(self, target: str = "cpu", hardware: str | None = None) -> list[OperatorFields]:
        return list(self.planned)


class _CountedStep(NamedTuple):
    """A step's site, and where its run-time sizes lie among the numbers of the graph's `SizeEvaluator`.

    Attributes:
        repeats: The number of steps in the user's model that this one stands for.
    """

    site: Site
    sizes: slice
    repeats: int


class _CountedGraph(NamedTuple):
    """The steps of a graph, with None for each that is not counted, and what computes their sizes."""

    steps: Sequence[_CountedStep | None]
    sizes: SizeEvaluator


class Profiler:
    """Has a back end run every step in torch, and adds its time and its sizes to its site.

    Args:
        short: The model that is traced. Each step counts once for each of the user's modules that it stands for.
        known: Sites that will be tuned anyway. A step that one of them can serve is not counted.

    Attributes:
        backend: The back end to compile the model with.
        weight: How many calls each call counts as. At 0 it only warms up.
    """

    def __init__(self, short: ShortModel, known: Iterable[Site] = ()) -> None:
        self._short = short
        settings = Settings(None, None, None, False)
        self.backend = Backend(settings, chooser=lambda: lambda _: _PROFILED, profiler=self._timed)
        self.sites: dict[Hashable, Site] = {}
        self.weight = 0
        self._known = _catalog_of(known)
        self._captured: dict[int, GraphFunction] = {}  # by the id of each `Captured`

    def time(self, captured: Captured, tensors: Sequence[torch.Tensor], weight: int = 1) -> None:
        """Run a graph that was captured ahead of time on these inputs, and count that as `weight` calls."""
        if id(captured) not in self._captured:
            traced = captured.traced
            self._captured[id(captured)] = self.backend.serve(traced.module, traced.positions(InputKind.WEIGHT))
        for self.weight in (0, weight):
            self._captured[id(captured)]([*tensors, *captured.constants])

    def add_untimed(self, graphs: Iterable[Captured], known: Iterable[Site]) -> None:
        """Add a site for each step of these graphs that no site serves yet, with one call at its traced sizes."""
        known = list(known)
        for captured in graphs:
            self._known = _catalog_of([*known, *self.sites.values()])
            before = set(map(id, self.sites.values()))
            for node in captured.graph.steps:
                site, sizes = self._site_of(node)
                if site is not None and id(site) not in before:
                    site.calls[tuple(max(hint(size), 2) for size in sizes)] += len(self._paths(node))

    def _timed(self, graph: ServedGraph) -> GraphFunction:
        """Return a function that runs the graph, and adds each step's time to the step's site."""
        counted: _CountedGraph | None = None

        def run(arguments: list[object]) -> Sequence[object]:
            nonlocal counted
            before = [step.seconds for step in graph.steps()]
            results = graph(arguments)
            after = [step.seconds for step in graph.steps()]
            if self.weight and after and graph.rewritten:
                counted = counted or self._counted(graph)
                numbers = counted.sizes.evaluate(graph.read_sizes(arguments))
                assert numbers is not None
                # A graph has steps only from its first call on.
                for step, start, end in zip(counted.steps, before or [0.0] * len(after), after, strict=True):
                    if step is not None:
                        count = self.weight * step.repeats
                        step.site.seconds += (end - start) * count
                        step.site.calls[tuple(max(size, 1) for size in numbers[step.sizes])] += count
            return results

        return torch_compat.boxed(run)

    def _counted(self, graph: ServedGraph) -> _CountedGraph:
        """Return each step's site, with the arithmetic that gives its run-time sizes from those of a call."""
        assert graph.rewritten
        table, steps = SizeTable(graph.rewritten), list[_CountedStep | None]()
        for step in graph.steps():
            site, sizes = self._site_of(step.node)
            start = table.index_of(*sizes)
            numbers = slice(start, start + len(sizes))
            steps.append(None if site is None else _CountedStep(site, numbers, len(self._paths(step.node))))
        return _CountedGraph(steps, SizeEvaluator(table.sizes()))

    def _paths(self, node: Node) -> list[str]:
        return self._short.real_paths(module_of(node))

    def _site_of(self, node: Node) -> tuple[Site | None, Sequence[Extent]]:
        """Return the step's site and its run-time sizes. It has no site if a known one serves it."""
        with torch.inference_mode(False):
            if usable_options(self._known, node):
                return None, ()
            step = step_operator(node)
        text, target = description(node), target_of(node)
        if isinstance(step, InTorch):
            site = self.sites.setdefault((text, step.reason, target), Site(text, None, step.reason, target))
        else:
            site = self.sites.setdefault((step.key, target), Site(text, step.at, None, target))
        site.modules |= dict.fromkeys(self._paths(node))
        return site, () if isinstance(step, InTorch) else step.sizes


def _catalog_of(sites: Iterable[Site]) -> Catalog:
    """Return the catalog that a database would have once these sites are tuned."""
    operators = []
    for site in sites:
        with contextlib.suppress(InputError), torch.inference_mode(False):
            operators.append(site.operator().to_dict())
    return Catalog(_PlannedOperators(None, None, None, False, operators))
