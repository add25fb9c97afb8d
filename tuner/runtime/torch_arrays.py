"""This module is the driver's `TensorLibrary` for torch."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from tilewright import torch_compat
from tilewright.errors import Error, OutOfMemory
from tilewright.ops.packing import memory
from tilewright.runtime import openmp, sharing
from tilewright.runtime.plan.driver import QuickAllocator

NUMPY_TYPE = None
# Asking for a writable pointer would count as a write to a weight. Kernels write only to tensors made for them.
address: Callable[[torch.Tensor], int] = torch_compat.read_only_address


def sharing_cpus() -> contextlib.AbstractContextManager[None]:
    """Return a context in which torch's operators use no more threads than have a CPU."""
    return sharing.TorchLimit(torch.get_num_threads())


@contextlib.contextmanager
def thread_limit(threads: int) -> Iterator[None]:
    """Set the calling thread's count in OpenMP for a while. A count of 0 leaves it as it is."""
    before = torch.get_num_threads()  # in a new thread, this first sets the count to torch's
    openmp.runtime().omp_set_num_threads(threads or before)
    try:
        yield
    finally:
        openmp.runtime().omp_set_num_threads(before)


def quick_allocator(dtype: str, device: str) -> QuickAllocator:
    """Return a native function that allocates a tensor from its shape and its strides."""
    allocate = functools.partial(torch.empty_strided, dtype=getattr(torch, dtype), device=torch.device(device))
    return QuickAllocator(allocate)


def empty(shape: Sequence[int], strides: Sequence[int], dtype: str, device: str) -> torch.Tensor:
    """Return an uninitialised tensor, which is on huge pages if it is large."""
    try:
        return memory.for_result(torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device))
    except RuntimeError:
        if device != "cpu":  # callers of a GPU catch torch's own error, and retry with less
            raise
        raise OutOfMemory.for_size(math.prod(shape) * getattr(torch, dtype).itemsize) from None


def view(owner: torch.Tensor, offset: int, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """Return a view that starts `offset` bytes after the first element of `owner`."""
    return owner.as_strided(shape, strides, owner.storage_offset() + offset // owner.itemsize)


def laid_out(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], dtype: str) -> torch.Tensor:
    """Return an operator's result with the traced strides, which torch's operators do not always keep to."""
    if list(tensor.shape) != shape or tensor.dtype != getattr(torch, dtype):
        raise Error(f"an operator gave {tensor.dtype} {list(tensor.shape)}, but was traced as {dtype} {shape}")
    actual_strides = list(tensor.stride())
    axes = zip(shape, actual_strides, strides, strict=True)
    if actual_strides == strides or all(extent == 1 or actual == traced for extent, actual, traced in axes):
        return tensor
    return empty(shape, strides, dtype, str(tensor.device)).copy_(tensor)
