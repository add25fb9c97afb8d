"""Storage for packed constants, on huge pages. Weights are streamed whole, and small pages would stop
the hardware prefetcher and miss the TLB every 4 KiB."""

from __future__ import annotations

import contextlib
import mmap
import threading
import weakref

import torch

_HUGE_PAGE = 2 << 20
_SMALLEST = 64 << 10
# Weights follow each other through a region, so that small ones share huge pages. Its addresses are
# used once, and take memory only while they are.
_REGION = 64 << 20


class _Region:
    def __init__(self, size: int) -> None:
        self._pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._next = -torch.frombuffer(self._pages, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
        self._end = self._next + size
        self._advise(mmap.MADV_HUGEPAGE, self._next, size - size % _HUGE_PAGE)

    @property
    def room(self) -> int:
        return self._end - self._next

    def take(self, size: int) -> torch.Tensor:
        start, length = self._next, size + -size % mmap.PAGESIZE
        self._next += length
        view = memoryview(self._pages)[start : start + size]
        weakref.finalize(view, self._advise, mmap.MADV_DONTNEED, start, length).atexit = False
        return torch.frombuffer(view, dtype=torch.uint8)

    def _advise(self, advice: int, start: int, length: int) -> None:
        with contextlib.suppress(OSError):  # a kernel without transparent huge pages
            self._pages.madvise(advice, start, length)


_lock = threading.Lock()
_shared: _Region | None = None


def allocate(elements: int, dtype: torch.dtype) -> torch.Tensor:
    """Zeros."""
    global _shared
    size = elements * dtype.itemsize
    if size < _SMALLEST:
        return torch.zeros(elements, dtype=dtype, device="cpu")
    if size > _REGION // 8:
        return _Region(size).take(size).view(dtype)
    with _lock:
        if _shared is None or _shared.room < size:
            _shared = _Region(_REGION)
        return _shared.take(size).view(dtype)


def duplicate(tensor: torch.Tensor) -> torch.Tensor:
    return allocate(tensor.numel(), tensor.dtype).view(tensor.shape).copy_(tensor)
