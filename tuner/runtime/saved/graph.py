"""Opens one of a saved model's graphs, and runs it with the native driver."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import Error, InputError
from tilewright.runtime.plan.devices import CpuDevice
from tilewright.runtime.plan.driver import BoundPlan, ConstantExtent, ConstantTable, Driver, StepFailed
from tilewright.runtime.plan.encoding import KernelCode
from tilewright.runtime.plan.plan import OperandStorage, Plan
from tilewright.runtime.plan.sizes import SizeEvaluator, SizeProgram
from tilewright.runtime.saved import numpy_arrays
from tilewright.runtime.saved.description import GraphData
from tilewright.runtime.saved.inputs import Tensor, is_torch
from tilewright.runtime.saved.numpy_arrays import Array
from tilewright.runtime.saved.weights import Constant

Shapes = tuple[Sequence[int], ...]

_FAILURES = {1: "an index is out of range", 2: "an integer is divided by zero"}


class SavedGraph:
    """A plan with its kernels and constants, and with the limits on the sizes that it serves.

    Args:
        kernels: The variants of each of the model's kernels, as pairs of a size and an address.
        weights: The bytes of the model's file of weights.
        constants: The model's constants, which lie in `weights`.

    Attributes:
        borrowed: The indices of the outputs that lie on an input's or a constant's memory, and so must be copied.
        halves: The indices of the outputs in bfloat16, which NumPy lacks.
    """

    def __init__(
        self,
        data: GraphData,
        kernels: Sequence[Sequence[tuple[int, int]]],
        cpu: CpuDevice,
        weights: Array,
        constants: Sequence[Constant],
    ) -> None:
        """Decode the graph's plan, and make its driver, which is guarded by the graph's limits and rules."""
        self.data, self._weights, self._threads = data, weights, cpu.settings.threads
        self._constants = [constants[index] for index in data["constants"]]
        plan, self._limits = Plan.from_data(data["plan"]), SizeProgram.from_data(data["limits"])
        rules = [self._limits.numbers[index] for _, index in data["rules"]]
        self._guard = self._limits._replace(conditions=[*self._limits.conditions, *rules], numbers=[])
        code = [KernelCode(kernels[index], cpu) for index in data["kernels"]]
        self.driver = Driver(plan, code, list(map(_Operator, data["operators"])), self._guard, contiguous_inputs=True)
        self.borrowed = [
            position
            for position, (storage, index, *_) in enumerate(plan.outputs)
            if storage == OperandStorage.CONSTANT or (storage != OperandStorage.NUMBER and index < data["inputs"])
        ]
        self.halves = [position for position, dtype in enumerate(data["dtypes"]) if dtype == "bfloat16"]
        self._bound_plans: dict[tuple[bool, bool], BoundPlan] = {}

    def serves(self, shapes: Shapes) -> bool:
        """Tell whether inputs of these shapes meet the graph's limits and its plan's conditions."""
        return all(_evaluate(evaluator, shapes) is not None for evaluator in self._evaluators)

    def broken_limits(self, shapes: Shapes) -> list[str]:
        """Return the text of each limit that inputs of these shapes break."""
        truths = _evaluate(SizeEvaluator(self._limits), shapes)
        return [text for text, index in self.data["rules"] if truths is None or not truths[index]]

    def needs_python(self, in_torch: bool) -> bool:
        """Tell whether a call has work besides the driver's: operators to run, or outputs to copy or to convert."""
        return bool(self.driver.operators or self.borrowed or (self.halves and not in_torch))

    def run(self, tensors: Sequence[Tensor], keep_team: bool = False) -> list[Any]:
        """Run on contiguous tensors of one library, and return the outputs. `Driver.bind` explains `keep_team`.

        Raises:
            UnsupportedSizes: The graph does not serve these shapes.
        """
        # Between the operators of a plan, its runs of kernels are too short to gather a team for.
        bound_plan = self.bound_plan(is_torch(tensors[0]), keep_team and not self.driver.operators)
        try:
            if not self.driver.operators:
                return bound_plan.run(tensors)
            from tilewright.runtime import torch_arrays  # operators run in torch

            with torch_arrays.thread_limit(self._threads):  # the driver limits only the kernels
                return bound_plan.run(tensors)
        except StepFailed as failure:
            step = self.data["steps"][failure.step.timer]
            where = f"{_FAILURES.get(failure.kind)} in {step['module'] or step['operator']}"
            raise InputError(f"{where}: check the values of {' and '.join(step['inputs']) or 'the inputs'}") from None

    def bound_plan(self, in_torch: bool, keep_team: bool = False) -> BoundPlan:
        """Return the plan with its constants, for torch's tensors or for NumPy's."""
        if (in_torch, keep_team) not in self._bound_plans:
            self._bound_plans[in_torch, keep_team] = self._bind(in_torch, keep_team)
        return self._bound_plans[in_torch, keep_team]

    def _bind(self, in_torch: bool, keep_team: bool) -> BoundPlan:
        start = numpy_arrays.address(self._weights)
        extents = [ConstantExtent(start + offset, size, length) for offset, size, length, _ in self._constants]
        table = ConstantTable(extents, functools.partial(_constant, self._weights, self._constants, in_torch))
        if not in_torch:
            return self.driver.bind(table, numpy_arrays, keep_team)
        from tilewright.runtime import torch_arrays  # it loads torch

        return self.driver.bind(table, torch_arrays, keep_team)

    @functools.cached_property
    def _evaluators(self) -> list[SizeEvaluator]:
        return [SizeEvaluator(self._guard), SizeEvaluator(self.driver.plan.sizes._replace(numbers=[]))]


def _constant(weights: Array, constants: Sequence[Constant], in_torch: bool, index: int) -> object:
    """Return a constant as a flat tensor on the memory of the weights."""
    constant = constants[index]
    content = weights[constant.offset : constant.offset + constant.bytes]
    if not in_torch:
        return content.view(numpy_arrays.dtype_of(constant.dtype))
    torch = sys.modules["torch"]
    return torch.from_numpy(content).view(getattr(torch, constant.dtype))


def _evaluate(evaluator: SizeEvaluator, shapes: Shapes) -> Sequence[int] | None:
    """Evaluate a size program for contiguous inputs of these shapes."""
    values = [
        shapes[index][axis] if field == "shape" else math.prod(shapes[index][axis + 1 :])
        for index, field, axis in evaluator.program.reads
    ]
    return evaluator.evaluate(values)


def import_torch(graph: GraphData) -> None:
    """Import torch for a graph that has operator steps, or raise an error that names them."""
    try:
        import torch  # noqa: F401
    except ImportError:
        names = {step["operator"]: None for step in graph["steps"] if step["reason"]}
        raise Error(f"the model needs torch, which is not installed, for {', '.join(names)}") from None


class _Operator:
    """An operator step's function. Its ATen graph is read in the first call."""

    def __init__(self, data: list[object]) -> None:
        self._data = data

    @functools.cached_property
    def _function(self) -> Callable[..., object]:
        from tilewright.ops.aten import graphs  # it loads torch

        function: Callable[..., object] | None = graphs.replayed(self._data, sys.modules["torch"].device("cpu"))
        if function is None:
            raise Error("the model was saved with an operator that this release of torch does not have")
        return function

    def __call__(self, *operands: object) -> object:
        return self._function(*operands)
