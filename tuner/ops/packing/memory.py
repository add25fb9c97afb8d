"""Storage for packed constants and for results."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Mapping

import torch

from tilewright import torch_compat

_HUGE_PAGE = 2 << 20
# From this size glibc always maps fresh pages, where it would reuse a smaller block.
FRESH_BYTES = 32 << 20
_memcmp = ctypes.CDLL(None).memcmp  # several times faster than torch.equal, and a NaN equals itself
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def allocate(elements: int, dtype: torch.dtype) -> torch.Tensor:
    """Zeros, on huge pages where they fill one. Weights are streamed whole, and small pages would stop
    the hardware prefetcher and miss the TLB every 4 KiB."""
    size = elements * dtype.itemsize
    if size < _HUGE_PAGE:
        return torch.zeros(elements, dtype=dtype, device="cpu")
    # The slack for alignment is never touched, so it takes no memory.
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -torch.frombuffer(pages, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel without transparent huge pages
        pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    # Its storage has no slack, which torch.export would save too.
    return torch.frombuffer(pages, dtype=dtype, count=elements, offset=start)


def for_result(tensor: torch.Tensor) -> torch.Tensor:
    """A new tensor, to be given huge pages if it has fresh ones. A fault for every 4 KiB can take longer than the
    kernel that fills them."""
    if tensor.nbytes >= FRESH_BYTES and tensor.is_cpu:
        start = tensor.data_ptr() + -tensor.data_ptr() % _HUGE_PAGE
        size = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


def moved(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    """On `device` with the same strides, or with None as it is."""
    if device is None or tensor.device == device:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device).copy_(tensor)


def all_moved(tensors: Mapping[str, torch.Tensor], device: torch.device | None) -> dict[str, torch.Tensor]:
    return {name: moved(tensor, device) for name, tensor in tensors.items()}


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Tell whether two contiguous CPU tensors are equal. Ask for no writable pointer, which would count as a write."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return not (a.numel() and _memcmp(torch_compat.read_only_address(a), torch_compat.read_only_address(b), a.nbytes))


def duplicate(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu:
        return tensor.clone()
    return allocate(tensor.numel(), tensor.dtype).view(tensor.shape).copy_(tensor)
