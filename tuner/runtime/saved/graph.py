"""One of a saved model's graphs, ready to run."""

from __future__ import annotations

import functools
import math
import sys
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.plan.executor import ConstantTable, Executor
from tilewright.runtime.plan.plan import OperandStorage, Plan
from tilewright.runtime.plan.sizes import SizeProgram, everywhere
from tilewright.runtime.saved import numpy_arrays
from tilewright.runtime.saved.description import GraphData
from tilewright.runtime.saved.numpy_arrays import Array
from tilewright.runtime.saved.weights import Constant

Shapes = tuple[Sequence[int], ...]


class SavedGraph:
    """A plan, with the calls that it serves and all that it names."""

    def __init__(self, data: GraphData, kernels: Any, replay: Any, weights: Any, constants: Sequence[Constant]) -> None:
        self.data, plan = data, Plan.from_data(data["plan"])
        own = [constants[number] for number in data["constants"]]
        start = numpy_arrays.address(weights)
        self.table = ConstantTable([start + each.offset for each in own], [each.length for each in own])
        operators = [_Operator(each) for each in data["operators"]]
        self.executor = Executor(plan, [kernels[number] for number in data["kernels"]], operators, replay)
        self.constants = _Constants(weights, own, in_torch=False), _Constants(weights, own, in_torch=True)
        self.weights = [(start + each.offset, each.bytes) for each in own]
        self.limits = SizeProgram.from_data(data["limits"])
        # An output on an input's or a constant's memory is copied.
        inputs = data["inputs"]
        self.borrowed = [
            n
            for n, (home, index, *_) in enumerate(plan.outputs)
            if home == OperandStorage.CONSTANT or (home != OperandStorage.NUMBER and index < inputs)
        ]
        self.halves = [place for place, dtype in enumerate(data["dtypes"]) if dtype == "bfloat16"]

    def broken_limits(self, shapes: Shapes) -> list[str]:
        held = self.limits.evaluate(_read(self.limits, shapes)) or [0] * len(self.limits.numbers)
        return [text for text, place in self.data["rules"] if not held[place]]

    def numbers(self, shapes: Shapes) -> array[int] | None:
        return None if self.broken_limits(shapes) else self.executor.numbers(_read(self.executor.plan.sizes, shapes))

    def numbers_for_each(self, calls: Sequence[Shapes]) -> Array | None:
        """A row for each call, which ends in the layouts of the constants. None unless it serves them all."""

        def swept(sizes: SizeProgram) -> list[Any] | None:
            columns = zip(*(_read(sizes, shapes) for shapes in calls), strict=True)
            return sizes.sweep([list(column) if len(set(column)) > 1 else column[0] for column in columns])

        held, numbers = swept(self.limits), swept(self.executor.plan.sizes)
        if held is None or numbers is None or not all(everywhere(held[place]) for _, place in self.data["rules"]):
            return None
        first = [each[0] if type(each) is list else each for each in numbers]
        rows = np.tile(np.concatenate([np.array(first, np.int64), self.table.layouts]), (len(calls), 1))
        if varying := {place: each for place, each in enumerate(numbers) if type(each) is list}:
            rows.T[list(varying)] = list(varying.values())
        return rows


class _Constants:
    """A graph's constants as flat tensors, made when they are read."""

    def __init__(self, weights: Any, constants: Sequence[Constant], in_torch: bool) -> None:
        self._weights, self._constants, self._in_torch = weights, constants, in_torch

    def __getitem__(self, place: int) -> Any:
        constant = self._constants[place]
        content = self._weights[constant.offset : constant.offset + constant.bytes]
        if not self._in_torch:
            return content.view(numpy_arrays.dtype_of(constant.dtype))
        torch = sys.modules["torch"]
        return torch.from_numpy(content).view(getattr(torch, constant.dtype))


def _read(sizes: SizeProgram, shapes: Shapes) -> list[int]:
    """Inputs are contiguous."""
    return [shapes[n][axis] if field == "shape" else math.prod(shapes[n][axis + 1 :]) for n, field, axis in sizes.reads]


def import_torch(graph: GraphData) -> None:
    try:
        import torch  # noqa: F401
    except ImportError:
        names = {step["operator"]: None for step in graph["steps"] if step["reason"]}
        raise Error(f"the model needs torch, which is not installed, for {', '.join(names)}") from None


class _Operator:
    """An ATen graph, which is read in its first call."""

    def __init__(self, data: list[Any]) -> None:
        self._data = data

    @functools.cached_property
    def _function(self) -> Any:
        from tilewright.ops.aten import graphs

        return graphs.replayed(self._data, sys.modules["torch"].device("cpu"))

    def __call__(self, *operands: Any) -> Any:
        return self._function(*operands)
