"""One of a model's graphs, from torch's ATen form to calls."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilewright import torch_compat
from tilewright.capture import tracing_lock
from tilewright.dynamo.literals import with_literals_as_inputs
from tilewright.graph.fake_tensors import Unsupported
from tilewright.graph.lowering import sizes
from tilewright.graph.lowering.assembly import lower
from tilewright.graph.lowering.catalog import Candidates, Settings
from tilewright.graph.lowering.choices import VOLATILE_PATTERN, InTorch, KernelCall
from tilewright.graph.lowering.sizes import SizeTable
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.pipeline import run_passes
from tilewright.graph.sparse.steps import SparseStep
from tilewright.graph.weights.packing import Constants, Packer, packer_of
from tilewright.runtime import torch_arrays
from tilewright.runtime.plan.driver import BoundPlan, Driver, StepFailed, UnsupportedSizes
from tilewright.runtime.plan.sizes import SizeEvaluator
from tilewright.torch_compat import frames

Choose = Callable[[Node], Candidates | KernelCall | InTorch]

_REMEMBERED_SIZES = 1024
_UNFIT = "a tensor was empty, or of a size that its kernel was not traced for"


@dataclass(frozen=True)
class ServedStep:
    """A step in one plan. `in_torch` is why it runs in torch, or None if `call` has its kernel."""

    node: Node
    call: KernelCall | None
    in_torch: InTorch | None
    calls: int
    seconds: float

    @property
    def reason(self) -> str | None:
        return self.in_torch.reason if self.in_torch else None


@dataclass(frozen=True)
class _Planned:
    choices: Sequence[KernelCall | InTorch]
    driver: Driver
    packer: Packer
    _bound_plans: weakref.WeakKeyDictionary[Constants, BoundPlan] = field(default_factory=weakref.WeakKeyDictionary)

    def bound_to(self, constants: Constants) -> BoundPlan:
        """Return the plan with these constants. It is kept for as long as they are."""
        if (bound_plan := self._bound_plans.get(constants)) is None:
            bound_plan = self._bound_plans[constants] = self.driver.bind(constants.table, torch_arrays)
        return bound_plan


class PreparedCall:
    """A plan with its packed weights, for calls that have the same sizes and the very same weights.

    Attributes:
        literals: The inputs that follow the graph's own.
    """

    def __init__(self, planned: _Planned, arguments: list[object], literals: Sequence[torch.Tensor]) -> None:
        self.literals = literals
        self._planned = planned
        self._weights = planned.packer.weights(arguments)
        self._constants = weakref.ref(planned.packer.constants(arguments))  # it must go once it is packed again
        self._is_native = not planned.driver.operators

    def run(self, inputs: list[object]) -> Sequence[object] | None:
        """Return the graph's outputs, or None if a weight has changed or a step has failed."""
        constants = self._constants()
        if constants is None or not constants.stamp.is_current(self._weights):
            return None
        try:
            if self._is_native:
                return self._run(inputs, constants)
            with frames.without_autocast():  # the graph has autocast's casts already
                outputs: Sequence[object] = tracing_lock.lock.call(self._run, inputs, constants)
            return outputs
        except (StepFailed, UnsupportedSizes):
            return None

    def _run(self, inputs: list[object], constants: Constants) -> Sequence[object]:
        return self._planned.bound_to(constants).run(inputs)


@torch_compat.boxed
class ServedGraph:
    """It has a plan for each way in which its calls' sizes divide the steps between kernels and torch. A plan is made
    in the first call that needs it, since tracing cannot be nested in torch's own.

    Attributes:
        last_call: When it was last called, by `time.perf_counter`.
        refusal: Why the whole graph last ran in torch, if it did.
        owners: The ids of a weight of each instance that it has served.
        read: Takes a call's inputs, and gives the values of the graph's run-time sizes.
    """

    def __init__(
        self,
        module: GraphModule,
        weights: Collection[int],
        chooser: Callable[[], Choose],
        settings: Settings,
        report: Callable[[ServedGraph], None],
        waits: bool,
    ) -> None:
        self._waits = waits
        self._eager, self._chooser, self._release, self._report = (
            module.forward,
            chooser,
            settings.release_weights,
            report,
        )
        self._first_weight = min(weights, default=None)
        self._nodes: list[Node] = []
        self._literals: list[torch.Tensor] = []
        self._options: tuple[list[Any], SizeEvaluator] | None = None
        self._plans: dict[tuple[Any, ...], _Planned] = {}
        self._by_sizes: dict[tuple[int, ...], _Planned] = {}
        self.last_call, self.refusal = 0.0, None
        self.owners: set[int] = set()
        try:
            self.module: ModelGraph | None = run_passes(ModelGraph.with_weights(module, weights))
            self.read = sizes.reader(SizeTable(self.module).reads)
        except Unsupported as reason:
            self.module, self.refusal = None, str(reason)

    def __call__(self, arguments: list[Any]) -> Any:
        self.last_call = time.perf_counter()
        if self._first_weight is not None:
            self.owners.add(id(arguments[self._first_weight]))
        try:
            if self.module is None:
                raise Unsupported(self.refusal)
            planned = self._by_sizes.get(given := self.read(arguments)) or self._at(given)
            constants = planned.packer.constants(arguments)
            return planned.bound_to(constants).run([*arguments, *self._literals])
        except Unsupported as reason:
            self.refusal = str(reason)
            self._report(self)
        except UnsupportedSizes:
            self.refusal = _UNFIT
            self._report(self)
        except StepFailed:  # such as an index out of range, which torch now reports in its own way
            pass
        return self._eager(*arguments)

    def prepared_call(self, arguments: list[object]) -> PreparedCall | None:
        """Prepare calls with the sizes and the weights of one that has just run. Return None if it ran no kernel."""
        planned = self._by_sizes.get(self.read(arguments)) if self.module else None
        if planned is None or not any(isinstance(choice, KernelCall) for choice in planned.choices):
            return None
        return PreparedCall(planned, arguments, self._literals)

    def steps(self) -> Iterator[ServedStep]:
        for planned in list(self._plans.values()):
            driver = planned.driver
            for node, choice, seconds in zip(self._nodes, planned.choices, driver.seconds, strict=True):
                call, reason = (None, choice) if isinstance(choice, InTorch) else (choice, None)
                if isinstance(node.target, SparseStep) and node.target.history.is_volatile:
                    reason = VOLATILE_PATTERN
                yield ServedStep(node, call, reason, driver.calls, seconds)

    @property
    def calls(self) -> int:
        """How often its steps have run."""
        return sum(planned.driver.calls for planned in list(self._plans.values()))

    @property
    def tuned(self) -> bool:
        return any(step.call for step in self.steps())

    def _at(self, given: tuple[int, ...]) -> _Planned:
        options, arithmetic = self._options or self._under_lock(self._find_options)
        if (numbers := arithmetic.evaluate(given)) is None:
            raise Unsupported(_UNFIT)
        choices = [each.at(numbers) if isinstance(each, _Varying) else each for each in options]
        key = tuple(choice if isinstance(choice, InTorch) else choice.kernel for choice in choices)
        if key not in self._plans:
            self._under_lock(lambda: self._plan(key, choices))
            self._report(self)
        if len(self._by_sizes) >= _REMEMBERED_SIZES:
            self._by_sizes.clear()
        found = self._by_sizes[given] = self._plans[key]
        return found

    def _under_lock(self, function: Callable[[], Any]) -> Any:
        with tracing_lock.lock, torch.inference_mode(False), torch.no_grad():
            try:
                if self.module is None:
                    raise Unsupported(self.refusal)
                return function()
            except Unsupported as reason:
                self.module, self.refusal = None, str(reason)
                raise

    def _find_options(self) -> tuple[list[Any], SizeEvaluator]:
        assert self.module
        if self._options is None:
            self.module, self._literals = with_literals_as_inputs(self.module)
            choose, table = self._chooser(), SizeTable(self.module)
            self._nodes = self.module.steps
            found = map(choose, self._nodes)
            options = [_Varying(each, table) if isinstance(each, Candidates) else each for each in found]
            self._options = options, SizeEvaluator(table.sizes())
        return self._options

    def _plan(self, key: tuple[Any, ...], choices: Sequence[KernelCall | InTorch]) -> None:
        assert self.module
        if key not in self._plans:
            pairs = zip(self._nodes, choices, strict=True)
            calls = {node: choice for node, choice in pairs if isinstance(choice, KernelCall)}
            lowered = lower(self.module, calls)
            self._plans[key] = _Planned(choices, lowered.driver(self._waits), packer_of(lowered, self._release))


class _Varying:
    """A step's candidates, with the places of their sizes."""

    def __init__(self, candidates: Candidates, table: SizeTable) -> None:
        self._candidates = candidates
        self._places = [table.index_of(table.product(sizes)) for _, sizes in candidates.options]

    def at(self, numbers: Sequence[int]) -> KernelCall | InTorch:
        return self._candidates.at([numbers[place] for place in self._places])
