"""The memory for what kernels pass to each other. Each running call has a block, which is kept for the next of any
model."""

from __future__ import annotations

import contextlib
import ctypes
import mmap

HUGE_PAGE = 2 << 20
_ALWAYS_KEPT = 256 << 20  # a larger block goes once a call needs little of it


class Block:
    def __init__(self, size: int) -> None:
        self.size = size + size // 4  # pages that are never touched cost nothing
        self._pages = mmap.mmap(-1, self.size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self.address = first + -first % HUGE_PAGE
        with contextlib.suppress(OSError):  # a kernel without transparent huge pages
            self._pages.madvise(mmap.MADV_HUGEPAGE)


_idle: list[Block] = []
give_back = _idle.append


def take(size: int) -> Block:
    try:
        block = _idle.pop()
    except IndexError:
        return Block(size)
    return block if size <= block.size <= max(8 * size, _ALWAYS_KEPT) else Block(size)
