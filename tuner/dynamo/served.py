"""Serves one ATen graph of a compiled model: it chooses kernels for each call's sizes, and runs their plan."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from tilewright import torch_compat
from tilewright.capture import tracing_lock
from tilewright.dynamo import invariants
from tilewright.dynamo.plans import Choices, GraphPlan, Precomputed, PreparedCall, ServedStep
from tilewright.graph.fake_tensors import Unsupported
from tilewright.graph.lowering import sizes
from tilewright.graph.lowering.catalog import Candidates
from tilewright.graph.lowering.choices import InTorch, KernelCall
from tilewright.graph.lowering.sizes import SizeTable
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.pipeline import run_passes
from tilewright.runtime.plan.driver import StepFailed, UnsupportedSizes
from tilewright.runtime.plan.sizes import SizeEvaluator

# A `Choose` tells what can run a step. A `Chooser` makes one for each graph, from the records that exist at the time.
Choose = Callable[[Node], Candidates | KernelCall | InTorch]
Chooser = Callable[[], Choose]

_REMEMBERED_SIZES = 1024
# These two bound the memory that a graph's precomputed tensors take, and the time lost if its weights keep changing.
_MOST_PRECOMPUTATIONS = 8
_MOST_PRECOMPUTED_BYTES = 8 << 20
_UNFIT = "a tensor was empty, or of a size that its kernel was not traced for"


class PlanOptions(NamedTuple):
    """The options by which a graph's plans are made. `GraphPlan` describes the last two members."""

    chooser: Chooser
    release_weights: bool
    waits: bool


@torch_compat.boxed
class ServedGraph:
    """A graph with a plan for each way in which the sizes of its calls divide the steps between kernels and torch.

    A plan is made in the first call that needs it, since that traces, and a trace cannot be nested in torch's own.

    Args:
        weights: The positions of the inputs that are parameters or buffers.
        report: Is called whenever the graph has made a plan, or has run in torch as a whole.

    Attributes:
        weights: The positions of the inputs that are weights.
        rewritten: The graph after the passes, or None if it runs in torch at every size.
        refusal: Why the whole graph last ran in torch, if it ever did.
        last_call: When Dynamo last called the graph, by `time.perf_counter`.
        owners: The id of one weight of each instance of the model that the graph has served.
        read_sizes: Takes a call's inputs, and returns the values of the graph's run-time sizes.
    """

    def __init__(
        self, module: GraphModule, weights: Collection[int], options: PlanOptions, report: Callable[[ServedGraph], None]
    ) -> None:
        self._eager: Callable[..., Sequence[object]] = module.forward
        self._options, self._report = options, report
        self.weights, self._first_weight = weights, min(weights, default=None)
        self._literals: list[torch.Tensor] = []
        self._candidates: _StepCandidates | None = None
        self._plans: dict[Hashable, GraphPlan] = {}
        self._plans_by_sizes: dict[tuple[int, ...], GraphPlan] = {}
        self._split_plans: dict[GraphPlan, _SplitPlan | None] = {}
        self._precomputations_left = _MOST_PRECOMPUTATIONS
        self.rewritten: ModelGraph | None = None
        self.refusal: str | None = None
        self.last_call = 0.0
        self.owners: set[int] = set()
        try:
            rewritten = run_passes(ModelGraph.with_weights(module, weights))
            self.rewritten, self.read_sizes = rewritten, sizes.reader(SizeTable(rewritten).reads)
        except Unsupported as reason:
            self.refusal = str(reason)

    def __call__(self, inputs: list[object]) -> Sequence[object]:
        """Run the graph on the plan for this call's sizes, or in eager if there is no plan or a step fails."""
        self.last_call = time.perf_counter()
        if self._first_weight is not None:
            self.owners.add(id(inputs[self._first_weight]))
        try:
            if self.rewritten is None:
                raise Unsupported(self.refusal)
            call_sizes = self.read_sizes(inputs)
            plan = self._plans_by_sizes.get(call_sizes) or self._plan_at(call_sizes)
            return plan.run([*inputs, *self._literals])
        except (Unsupported, UnsupportedSizes) as reason:
            self.refusal = str(reason) if isinstance(reason, Unsupported) else _UNFIT
            self._report(self)
        except StepFailed:  # torch reports the cause, such as an index out of range, in its own way
            pass
        return self._eager(*inputs)

    def prepared_call(self, inputs: Sequence[object]) -> PreparedCall | None:
        """Prepare calls with the sizes and the weights of one that has just run. Return None if it ran no kernel."""
        plan = self._plans_by_sizes.get(self.read_sizes(inputs)) if self.rewritten else None
        if plan is None or not plan.has_kernels:
            return None
        if self._precomputations_left > 0 and (split := self._split_plan(plan)):
            self._precomputations_left -= 1
            with contextlib.suppress(StepFailed, UnsupportedSizes):
                precomputed = Precomputed(split.prologue, [*inputs, *self._literals])
                if sum(tensor.nbytes for tensor in precomputed.tensors) <= _MOST_PRECOMPUTED_BYTES:
                    return PreparedCall(split.rest, inputs, [*self._literals, *precomputed.tensors], precomputed)
        return PreparedCall(plan, inputs, self._literals)

    def steps(self) -> Iterator[ServedStep]:
        """Yield the steps of all plans."""
        parts = (part for split in list(self._split_plans.values()) for part in split or ())
        for plan in (*self._plans.values(), *parts):
            yield from plan.steps()

    @property
    def calls(self) -> int:
        """Count the calls that a plan has served."""
        rests = (split.rest for split in list(self._split_plans.values()) if split)
        return sum(plan.driver.calls for plan in (*self._plans.values(), *rests))

    @property
    def has_kernels(self) -> bool:
        """Tell whether any step of any plan has a kernel."""
        return any(plan.has_kernels for plan in list(self._plans.values()))

    def _plan_at(self, call_sizes: tuple[int, ...]) -> GraphPlan:
        """Return the plan for sizes that are not in the cache. Sizes that choose the same kernels share a plan."""
        candidates = self._candidates or self._find_candidates()
        if (numbers := candidates.evaluator.evaluate(call_sizes)) is None:
            raise Unsupported(_UNFIT)
        key = candidates.plan_key(numbers)
        if key not in self._plans:
            with self._tracing() as graph:
                if key not in self._plans:
                    self._plans[key] = self._new_plan(graph, candidates.choices(numbers))
            self._report(self)
        if len(self._plans_by_sizes) >= _REMEMBERED_SIZES:
            self._plans_by_sizes.clear()
        plan = self._plans_by_sizes[call_sizes] = self._plans[key]
        return plan

    def _find_candidates(self) -> _StepCandidates:
        with self._tracing() as graph:
            if self._candidates is None:
                self.rewritten, self._literals = invariants.without_literals(graph)
                self._candidates = _StepCandidates(self.rewritten, self._options.chooser())
            return self._candidates

    def _split_plan(self, plan: GraphPlan) -> _SplitPlan | None:
        """Return the plan in two parts, if it spends much of each call on what depends only on weights and sizes."""
        if plan not in self._split_plans:
            with self._tracing(), contextlib.suppress(Unsupported):
                if self._split_plans.setdefault(plan) is None and (split := invariants.split_at_invariants(plan.graph)):
                    self._split_plans[plan] = _SplitPlan(*(self._new_plan(part, plan.choices) for part in split))
        return self._split_plans[plan]

    def _new_plan(self, graph: ModelGraph, choices: Choices) -> GraphPlan:
        return GraphPlan(graph, choices, self._options.release_weights, self._options.waits)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[ModelGraph]:
        """Yield the graph under the tracing lock. If the block finds it unsupported, torch runs it from then on."""
        with tracing_lock.lock, torch.inference_mode(False), torch.no_grad():
            try:
                if self.rewritten is None:
                    raise Unsupported(self.refusal)
                yield self.rewritten
            except Unsupported as reason:
                self.rewritten, self.refusal = None, str(reason)
                raise


class _SplitPlan(NamedTuple):
    """The plans of the two parts of an `invariants.Split`."""

    prologue: GraphPlan
    rest: GraphPlan


class _SizedCandidates(NamedTuple):
    """A step's candidates, and for each of them the index of its size among the numbers of a call."""

    candidates: Candidates
    size_indices: tuple[int, ...]

    def choice(self, numbers: Sequence[int]) -> KernelCall | InTorch:
        return self.candidates.at([numbers[index] for index in self.size_indices])


class _StepCandidates:
    """The kernels that can run each step of a graph.

    Attributes:
        evaluator: Computes, from the sizes of a call, the numbers that the choices depend on.
    """

    def __init__(self, graph: ModelGraph, choose: Choose) -> None:
        table = SizeTable(graph)
        self._fixed: dict[str, KernelCall | InTorch] = {}
        self._sized: dict[str, _SizedCandidates] = {}
        # Steps with the same candidates at the same sizes choose alike. `generate` meets new sizes at every token.
        distinct: dict[Hashable, _SizedCandidates] = {}
        for node in graph.steps:
            if isinstance(offer := choose(node), Candidates):
                indices = tuple(table.index_of(table.product(option.sizes)) for option in offer.options)
                sized = self._sized[node.name] = _SizedCandidates(offer, indices)
                distinct.setdefault((indices, *(option.op for option in offer.options)), sized)
            else:
                self._fixed[node.name] = offer
        self._distinct = list(distinct.values())
        self.evaluator = SizeEvaluator(table.sizes())

    def plan_key(self, numbers: Sequence[int]) -> Hashable:
        """Return a value that is equal for two calls if they make the same choices."""
        choices = (sized.choice(numbers) for sized in self._distinct)
        return tuple(choice if isinstance(choice, InTorch) else choice.kernel for choice in choices)

    def choices(self, numbers: Sequence[int]) -> Choices:
        """Return what runs each step in a call."""
        return self._fixed | {name: sized.choice(numbers) for name, sized in self._sized.items()}
