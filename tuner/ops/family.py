"""The tensor side of an operator family: packing, the reference, and torch's own way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from tilewright.search_space.operators.base import Operator

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    """Inputs, the float64 result for them, and how far each element of a kernel's may lie from it."""

    variables: Tensors
    expected: torch.Tensor
    tolerance: torch.Tensor


class TensorSide(ABC):
    def __init__(self, op: Operator) -> None:
        self.op = op

    @abstractmethod
    def pack(self, constants: Tensors, layout: Mapping[str, int]) -> Tensors:
        """Private copies of the constants, as a kernel with this layout reads them."""

    @abstractmethod
    def cases(self, size: int, generator: torch.Generator) -> tuple[Tensors, list[Case]]:
        """Random constants, and cases over them that reach all the code of a kernel tuned at `size`."""

    @abstractmethod
    def baseline(self) -> Callable[..., torch.Tensor]:
        """What a torch user would write. It takes the inputs by name."""
