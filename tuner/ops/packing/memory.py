"""This module allocates, copies and compares the memory of packed constants and results."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

import torch

from tilewright import huge_pages, torch_compat

# From this size glibc always maps fresh pages, where it would reuse a smaller block.
FRESH_BYTES = 32 << 20
_memcmp = ctypes.CDLL(None).memcmp  # several times faster than torch.equal, and a NaN equals itself
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def allocate(elements: int, dtype: torch.dtype) -> torch.Tensor:
    """Return a vector of zeros, on huge pages where it fills one."""
    size = elements * dtype.itemsize
    if size < huge_pages.HUGE_PAGE:
        return torch.zeros(elements, dtype=dtype, device="cpu")
    return torch.frombuffer(huge_pages.allocate(size), dtype=dtype)


def for_result(tensor: torch.Tensor) -> torch.Tensor:
    """Ask for huge pages for a new tensor that is large enough to have fresh ones, and return the tensor."""
    if tensor.nbytes >= FRESH_BYTES and tensor.is_cpu:
        huge_pages.request(tensor.data_ptr(), tensor.nbytes)
    return tensor


def moved(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    """Return the tensor on `device`, with the same strides. If `device` is None, the tensor stays where it is."""
    if device is None or tensor.device == device:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device).copy_(tensor)


def all_moved(tensors: Mapping[str, torch.Tensor], device: torch.device | None) -> dict[str, torch.Tensor]:
    return {name: moved(tensor, device) for name, tensor in tensors.items()}


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Return whether two contiguous CPU tensors have the same bytes.

    This asks for no writable pointer, which would count as a write.
    """
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return not (a.numel() and _memcmp(torch_compat.read_only_address(a), torch_compat.read_only_address(b), a.nbytes))


def duplicate(tensor: torch.Tensor) -> torch.Tensor:
    """Return a private copy of a tensor. On the CPU it is contiguous, and on huge pages if it is large."""
    if not tensor.is_cpu:
        return tensor.clone()
    return allocate(tensor.numel(), tensor.dtype).view(tensor.shape).copy_(tensor)
