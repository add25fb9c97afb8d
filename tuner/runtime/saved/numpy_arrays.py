"""This module is the driver's `TensorLibrary` for NumPy. bfloat16, which NumPy lacks, is held as uint16."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import OutOfMemory
from tilewright.runtime.plan.driver import QuickAllocator

Array = np.ndarray[Any, Any]  # of any shape and dtype
NUMPY_TYPE = np.ndarray


def dtype_of(name: str) -> np.dtype[np.generic]:
    """Return the NumPy dtype that holds elements of this type."""
    return np.dtype("uint16" if name == "bfloat16" else name)


def address(array: Array) -> int:
    """Return the address of the array's first element."""
    return int(array.ctypes.data)


def sharing_cpus() -> contextlib.AbstractContextManager[None]:
    """Return a context that does nothing, since a plan runs no operator of NumPy's."""
    return contextlib.nullcontext()


def quick_allocator(dtype: str, device: str) -> QuickAllocator:
    """Return a native function that allocates a contiguous array of a shape."""
    return QuickAllocator(np.empty, dtype_of(dtype))


def empty(shape: Sequence[int], strides: Sequence[int], dtype: str, device: str) -> Array:
    """Return an uninitialised array with these strides, as a view of a flat one."""
    last = sum(stride * (extent - 1) for extent, stride in zip(shape, strides, strict=True))
    return view(allocate([last + 1 if math.prod(shape) else 0], dtype_of(dtype)), 0, shape, strides)


def allocate(shape: Sequence[int], dtype: np.dtype[np.generic]) -> Array:
    """Return `np.empty`, or raise our own error for a size that does not fit."""
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):  # NumPy raises the latter past the address space
        raise OutOfMemory.for_size(math.prod(shape) * dtype.itemsize) from None


def view(owner: Array, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """Return a view that starts `offset` bytes into a contiguous array, or into one that `empty` made."""
    memory = owner.base if isinstance(owner.base, np.ndarray) and not owner.flags.c_contiguous else owner
    return np.ndarray(shape, owner.dtype, memory, offset, [stride * owner.itemsize for stride in strides])


def laid_out(tensor: Array, shape: Sequence[int], strides: Sequence[int], dtype: str) -> Array:
    """Raise an error, since only an operator's result needs this."""
    raise TypeError("a plan with an operator runs on torch's tensors")


def widened(halves: Array) -> Array:
    """Convert bfloat16 to float32, which holds it exactly."""
    return (halves.astype(np.uint32) << 16).view(np.float32)
