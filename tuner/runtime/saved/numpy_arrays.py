"""NumPy's arrays, as a plan's executor makes and views them. bfloat16, which NumPy lacks, is held as uint16."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import OutOfMemory

Array = np.ndarray[Any, Any]


def dtype_of(name: str) -> np.dtype[Any]:
    return np.dtype("uint16" if name == "bfloat16" else name)


def address(array: Array) -> int:
    return int(array.ctypes.data)


def sharing_cpus() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def empty(shape: Sequence[int], strides: Sequence[int], dtype: str, device: str) -> Array:
    """Flat, since kernels and `view` go by a plan's layouts."""
    last = sum(stride * (extent - 1) for extent, stride in zip(shape, strides, strict=True))
    return allocate([last + 1 if math.prod(shape) else 0], dtype_of(dtype))


def allocate(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Return `np.empty`, or raise our own error for a size that does not fit."""
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):  # NumPy raises the latter past the address space
        raise OutOfMemory.wanting(math.prod(shape) * dtype.itemsize) from None


def view(owner: Array, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    size = owner.itemsize
    return np.ndarray(shape, owner.dtype, owner, offset, [stride * size for stride in strides])


def laid_out(tensor: Array, shape: Sequence[int], strides: Sequence[int], dtype: str) -> Array:
    raise TypeError("a plan with an operator runs on torch's tensors")


def widened(halves: Array) -> Array:
    """bfloat16 as float32, which holds it exactly."""
    return (halves.astype(np.uint32) << 16).view(np.float32)
