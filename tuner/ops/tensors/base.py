"""The tensor side of an operator family is all that needs torch tensors: test cases, references and a baseline."""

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
# Each value is a tensor, a `QuantizedWeight` or a sparse `Matrix`. The operator's spec of that name says which.
Constants = Mapping[str, Any]


@dataclass(frozen=True)
class Case:
    """A test case: inputs, their result in float64, and how far a kernel's result may lie from it.

    Attributes:
        variables: The inputs that are not constants, by name.
        expected: The first output.
        tolerance: The largest error allowed in each element of the first output.
        more: The expected value and the tolerance of each further output.
        like: Meta tensors with the outputs' shapes and strides. It is empty if the only output is contiguous.
    """

    variables: Tensors
    expected: torch.Tensor
    tolerance: torch.Tensor
    more: tuple[tuple[torch.Tensor, torch.Tensor], ...] = ()
    like: tuple[torch.Tensor, ...] = ()

    @property
    def results(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The expected value and the tolerance of every output."""
        return [(self.expected, self.tolerance), *self.more]


class TensorSide(ABC):
    """The base class of each family's test cases and baseline. Cases and references are always on the CPU.

    Attributes:
        gpu: The device on which the kernel and the baseline run, or None for the CPU.
    """

    gpu: torch.device | None = None

    def __init__(self, op: Operator) -> None:
        self.op = op

    @abstractmethod
    def baseline(self) -> Callable[..., Any]:
        """Return the function that a torch user would write for the operator. It takes the inputs by name."""

    def eager_calls(self, copies: Sequence[Constants], variables: Tensors) -> list[functools.partial[Any]]:
        """Return torch's call, in its most direct form, for each copy of the constants."""
        baseline = self.baseline()
        return [functools.partial(baseline, **variables, **self._on_device(copy)) for copy in copies]

    def _on_device(self, constants: Constants) -> Tensors:
        return memory.all_moved(self.for_baseline(constants), self.gpu)

    def confirm(self, size: int) -> None:  # noqa: B027 (most families need none)
        """Check the reference itself, in the process that described the operator."""

    def for_baseline(self, constants: Constants) -> Tensors:
        """Return private copies of the constants, in the form that the baseline takes."""
        return {name: tensor.clone() for name, tensor in constants.items()}

    @abstractmethod
    def showcase(self, size: int, generator: torch.Generator) -> tuple[Constants, Tensors, torch.Tensor]:
        """Return constants and inputs for a benchmark, and the exact result against which errors are measured."""

    def variant(self, constants: Constants, number: int) -> Constants:
        """Return constants like these that differ for each `number`. Number 0 gives equal ones."""
        return {name: tensor.roll(number) for name, tensor in constants.items()}


class DenseSide(TensorSide):
    """The tensor side of a dense family. Each constant packs into one tensor, and all cases share the constants."""

    @abstractmethod
    def cases(self, size: int, generator: torch.Generator) -> tuple[Constants, list[Case]]:
        """Return random constants, and cases over them that reach all the code of a kernel tuned at `size`."""

    def outlier_cases(self, size: int, constants: Constants, case: Case) -> list[Case]:
        """Return variants of the first case with a few huge or non-finite inputs.

        Only operators with an algorithm that could spread such inputs to outputs that do not read them need these.
        """
        return []

    def sample(self, size: int, generator: torch.Generator) -> dict[str, Any]:
        """Return random values for those inputs that cannot hold just any numbers."""
        return {}

    def showcase(self, size: int, generator: torch.Generator) -> tuple[Constants, Tensors, torch.Tensor]:
        constants, cases = self.cases(size, generator)
        case = next(case for case in cases if case.expected.shape == self.op.output.shape_at(size))
        return constants, {name: tensor.contiguous() for name, tensor in case.variables.items()}, case.expected


def sizes_to_check(op: Operator, size: int) -> list[int]:
    """Return the sizes at which to check a kernel that was tuned at `size`.

    A kernel with a run-time m has a tile for every height, and runs more blocks past its tuned size.
    """
    return sorted({size, *range(1, MAX_ROWS + 1), 2 * size + 1}) if op.dynamic else [size]
