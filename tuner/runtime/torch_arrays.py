"""torch's tensors, as a plan's executor makes and views them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import Error, OutOfMemory
from tilewright.ops.packing import memory
from tilewright.runtime import sharing

# Asking for a writable pointer would count as a write to a weight. Kernels write only to tensors made for them.
address: Callable[[Any], int] = torch_compat.read_only_address


def sharing_cpus() -> contextlib.AbstractContextManager[None]:
    return sharing.TorchLimit(torch.get_num_threads())


def empty(shape: Sequence[int], strides: Sequence[int], dtype: str, device: str) -> torch.Tensor:
    try:
        return memory.for_result(torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device))
    except RuntimeError:
        if device != "cpu":  # callers of a GPU catch torch's own error, and retry with less
            raise
        raise OutOfMemory.wanting(math.prod(shape) * getattr(torch, dtype).itemsize) from None


def view(owner: torch.Tensor, offset: int, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    return owner.as_strided(shape, strides, owner.storage_offset() + offset // owner.itemsize)


def laid_out(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], dtype: str) -> torch.Tensor:
    """torch's operators only mostly keep to the strides of their fake tensors."""
    if list(tensor.shape) != shape or tensor.dtype != getattr(torch, dtype):
        raise Error(f"an operator gave {tensor.dtype} {list(tensor.shape)}, but was traced as {dtype} {shape}")
    own = list(tensor.stride())
    if own == strides or all(n == 1 or a == b for n, a, b in zip(shape, own, strides, strict=True)):
        return tensor
    return empty(shape, strides, dtype, str(tensor.device)).copy_(tensor)
