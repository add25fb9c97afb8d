"""This module maps memory on transparent huge pages.

Weights and activations are streamed whole. Small pages would stop the hardware prefetcher and miss the TLB every 4 KiB,
and a fault for each fresh one can take longer than the kernel that fills it.
"""

from __future__ import annotations

import ctypes
import functools
import mmap

from tilewright.errors import OutOfMemory

HUGE_PAGE = 2 << 20


def allocate(size: int) -> memoryview:
    """Return `size` bytes of zeros that start on a huge page. They are unmapped with their last reference."""
    try:
        # The slack for alignment is never touched, so it takes no memory.
        pages = memoryview(mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    except (OSError, OverflowError):
        raise OutOfMemory.for_size(size) from None
    address = address_of(pages)
    start = -address % HUGE_PAGE
    request(address + start, size)
    return pages[start : start + size]


def address_of(memory: memoryview) -> int:
    """Return the address of writable memory that is not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def request(address: int, size: int) -> None:
    """Ask for huge pages wherever this memory fills one. A system that has none ignores the request.

    A last huge page that is not full is left out, since it would make each small model take 2 MiB.
    """
    start = address + -address % HUGE_PAGE
    length = (address + size - start) // HUGE_PAGE * HUGE_PAGE
    if length > 0:
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
