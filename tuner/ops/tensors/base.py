"""The tensor side of an operator family: test cases, their reference, and torch's own way."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.ops.packing import memory
from tilewright.search_space.cpu.blocking import MAX_ROWS
from tilewright.search_space.operators.base import Operator

Tensors = Mapping[str, torch.Tensor]
Constants = Mapping[str, Any]  # tensors and quantised weights


@dataclass(frozen=True)
class Case:
    """Inputs, the float64 result for them, and how far each element of a kernel's may lie from it."""

    variables: Tensors
    expected: torch.Tensor
    tolerance: torch.Tensor
    more: tuple[tuple[torch.Tensor, torch.Tensor], ...] = ()  # the same for further outputs
    like: tuple[torch.Tensor, ...] = ()  # tensors with the outputs' shapes and strides, if not contiguous

    @property
    def results(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(self.expected, self.tolerance), *self.more]


class TensorSide(ABC):
    """Cases and references are always on the CPU. `gpu` is where the kernel and the baseline run, if not there."""

    gpu: torch.device | None = None

    def __init__(self, op: Operator) -> None:
        self.op = op

    @abstractmethod
    def baseline(self) -> Callable[..., Any]:
        """What a torch user would write. It takes the inputs by name."""

    def eager_calls(self, copies: Sequence[Constants], variables: Tensors) -> list[functools.partial[Any]]:
        """For each copy of the constants, torch's call in its most direct form."""
        baseline = self.baseline()
        return [functools.partial(baseline, **variables, **self._placed(copy)) for copy in copies]

    def _placed(self, constants: Constants) -> Tensors:
        return memory.all_moved(self.for_baseline(constants), self.gpu)

    def confirm(self, size: int) -> None:  # noqa: B027 (most families need none)
        """Check the reference itself, in the process that described the operator."""

    def for_baseline(self, constants: Constants) -> Tensors:
        """Private copies of the constants, as the baseline takes them."""
        return {name: tensor.clone() for name, tensor in constants.items()}

    @abstractmethod
    def showcase(self, size: int, generator: torch.Generator) -> tuple[Constants, Tensors, torch.Tensor]:
        """Constants and inputs for a benchmark, and the result from which everyone's error is taken."""

    def variant(self, constants: Constants, number: int) -> Constants:
        """Constants like these that differ for each number. Those for 0 are equal to them."""
        return {name: tensor.roll(number) for name, tensor in constants.items()}


class DenseSide(TensorSide):
    """Each constant packs into one tensor, and one set of them serves all cases."""

    @abstractmethod
    def cases(self, size: int, generator: torch.Generator) -> tuple[Constants, list[Case]]:
        """Random constants, and cases over them that reach all the code of a kernel tuned at `size`."""

    def outlier_cases(self, size: int, constants: Constants, case: Case) -> list[Case]:
        """Return variants of the first case with a few huge or non-finite inputs, if the operator has an algorithm
        that could spread those to outputs that do not read them."""
        return []

    def sample(self, size: int, generator: torch.Generator) -> dict[str, Any]:
        """Random values for those inputs that cannot hold just any numbers."""
        return {}

    def showcase(self, size: int, generator: torch.Generator) -> tuple[Constants, Tensors, torch.Tensor]:
        constants, cases = self.cases(size, generator)
        case = next(case for case in cases if case.expected.shape == self.op.output.shape_at(size))
        return constants, {name: tensor.contiguous() for name, tensor in case.variables.items()}, case.expected


def sizes_to_check(op: Operator, size: int) -> list[int]:
    """A run-time m has a tile for every height, and more blocks past its tuned size."""
    return sorted({size, *range(1, MAX_ROWS + 1), 2 * size + 1}) if op.dynamic else [size]
