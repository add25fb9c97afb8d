"""A kernel's machine code, for callers that have checked and laid out its operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from tilewright.errors import Error
from tilewright.ops.packing import constants, memory
from tilewright.runtime import dlpack
from tilewright.runtime.loader import Launcher
from tilewright.search_space.layouts.base import Layouts
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.space import Knobs

if TYPE_CHECKING:
    from tilewright.runtime.portable import Libraries

Maker = Callable[[], torch.Tensor]


class KernelFailed(Error):
    """Its code refused to run, or could not."""


@dataclass(frozen=True)
class Variant:
    """The code tuned for one size."""

    size: int
    knobs: Knobs
    address: int
    layouts: Layouts
    timing: Sequence[float] = ()  # its seconds and torch's, when it was tuned


class Code:
    """An operator's variants. `layouts` are the smallest size's, and those of all if the operator shares them.
    A candidate that is being tuned has no `libraries`."""

    def __init__(
        self, op: Operator, launcher: Launcher, variants: Sequence[Variant], libraries: Libraries | None = None
    ) -> None:
        self.op, self.launcher, self.variants = op, launcher, sorted(variants, key=lambda variant: variant.size)
        self.layouts, self.libraries = self.variants[0].layouts, libraries

    def variant(self, size: int) -> Variant:
        return next((v for v in self.variants if v.size >= size), self.variants[-1])

    def pack(self, given: Mapping[str, Any], device: torch.device | None = None) -> tuple[torch.Tensor, ...]:
        """The constants as the code takes them, on the GPU if one is given."""
        with torch.device("cpu"):
            packed = constants.pack(self.op, given, self.layouts)
        return tuple(dlpack.compact(memory.moved(tensor, device)) for tensor in packed)

    def call(self, size: int, tensors: Sequence[Any]) -> Maker | None:
        """On a GPU its scratch memory is torch's, which knows the streams and the graphs that use it. Returns what
        allocates that, if it took any."""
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
    """The quickest way to allocate a contiguous tensor."""
    return for_results(functools.partial(torch.empty_like, like.new_empty(()).expand(shape)), like, shape)


def for_results(make: Maker, like: torch.Tensor, shape: Sequence[int]) -> Maker:
    """Only a large result pays for a call of Python's."""
    return make if math.prod(shape) * like.itemsize < memory.FRESH_BYTES else lambda: memory.for_result(make())
