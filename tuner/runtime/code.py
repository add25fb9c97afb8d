"""Holds a kernel's machine code, for callers that have checked and laid out its operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.errors import Error
from tilewright.ops.packing import constants, memory
from tilewright.runtime import dlpack
from tilewright.runtime.bundle import BundleEntry
from tilewright.runtime.loader import Launcher
from tilewright.search_space.layouts.base import Layouts
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.space import Knobs

Maker = Callable[[], torch.Tensor]  # allocates one result
Layer = Callable[..., Any]  # takes the inputs that are not constants, and `out=`


class KernelFailed(Error):
    """A kernel's code refused to run, or could not."""


@dataclass(frozen=True)
class Variant:
    """The code tuned for one size."""

    size: int
    knobs: Knobs
    address: int
    layouts: Layouts
    timing: Sequence[float] = ()  # the variant's seconds and torch's, when it was tuned


@dataclass(frozen=True)
class Libraries:
    """The files of a bundle's entry, one after another. They are held in memory, since their folder may go."""

    entry: BundleEntry
    lengths: Sequence[int]
    content: torch.Tensor


class Code:
    """An operator's machine code, with one variant for each tuned size.

    Attributes:
        layouts: The layouts of the smallest size's constants. All variants have them if the operator shares them.
        libraries: The files that the code came from, or None for a candidate that is being tuned.
    """

    def __init__(
        self, op: Operator, launcher: Launcher, variants: Sequence[Variant], libraries: Libraries | None = None
    ) -> None:
        self.op, self.launcher, self.variants = op, launcher, sorted(variants, key=lambda variant: variant.size)
        self.layouts, self.libraries = self.variants[0].layouts, libraries

    def variant(self, size: int) -> Variant:
        """Return the variant that was tuned for the next size at or above this one, or else the largest."""
        return next((v for v in self.variants if v.size >= size), self.variants[-1])

    def pack(self, by_name: Mapping[str, object], device: torch.device | None = None) -> tuple[torch.Tensor, ...]:
        """Pack the constants as the code takes them, and move them to the GPU if one is given."""
        with torch.device("cpu"):
            packed = constants.pack(self.op, by_name, self.layouts)
        return tuple(dlpack.compact(memory.moved(tensor, device)) for tensor in packed)

    def call(self, size: int, tensors: Sequence[torch.Tensor]) -> Maker | None:
        """Run the variant for this size, and return the function that allocates its scratch memory, if it took any.

        On a GPU that memory comes from torch, which knows the streams and the graphs that use it.
        """
        address, scratch = self.variant(size).address, None
        try:
            if lacking := self.launcher.call(address, size, *tensors):
                scratch = maker(tensors[-1].new_empty((), dtype=torch.uint8), (lacking,))
                self.launcher.call(address, size, *tensors, scratch())
        except torch.OutOfMemoryError:
            raise
        except (MemoryError, RuntimeError) as error:
            raise KernelFailed(f"the kernel for {self.op} failed: {error}") from error
        return scratch


def maker(like: torch.Tensor, shape: Sequence[int]) -> Maker:
    """Return the quickest function that allocates a contiguous tensor with the dtype and the device of `like`."""
    return for_results(functools.partial(torch.empty_like, like.new_empty(()).expand(shape)), like, shape)


def for_results(make: Maker, like: torch.Tensor, shape: Sequence[int]) -> Maker:
    """Wrap `make` so that it asks for huge pages if the result is large. A small one would pay for the extra call."""
    return make if math.prod(shape) * like.itemsize < memory.FRESH_BYTES else lambda: memory.for_result(make())
