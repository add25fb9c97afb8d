"""Defines the two choices for a step of a graph: a kernel runs it, or torch does for a stated reason."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.graph.fake_tensors import Extent
from tilewright.runtime.kernel import Kernel


@dataclass(frozen=True)
class KernelCall:
    """The kernel of one step, and the kernel's run-time sizes at that step."""

    kernel: Kernel
    sizes: Sequence[Extent]


class Cause(enum.Enum):
    """The kinds of reason for which a step is left to torch."""

    NO_KERNEL = enum.auto()  # none was tuned, or none can be made
    TORCH_WAS_FASTER = enum.auto()
    MISMATCH = enum.auto()  # the step was tuned at another size or dtype
    OPERAND_MISMATCH = enum.auto()  # a group was tuned for other operands, and the reason can only list them all


@dataclass(frozen=True)
class InTorch:
    """The decision to leave a step to torch. `reason` explains it to the user."""

    reason: str
    cause: Cause = Cause.NO_KERNEL


NO_KERNEL = InTorch("Tilewright has no kernel for this operator here")
VOLATILE_PATTERN = InTorch("its pattern changes with every call, and packing it would cost more than the kernel saves")
