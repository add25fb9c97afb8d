"""The memory for what kernels pass to each other. Each running call has a block, which is kept for the next call of any
model. Large blocks go back to the system soon after the last call that needed them."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import threading
import time

from tilewright.errors import OutOfMemory

HUGE_PAGE = 2 << 20
_LARGEST_SMALL_BLOCK = 32 << 20
# Fresh pages take about 0.1 s for each GiB, so a large block is kept while large calls follow each other.
_SECONDS_KEPT = 0.2


def _capacity(size: int) -> int:
    """Return the size of a new block for a call that needs `size` bytes. Pages that are never touched cost nothing."""
    return size + size // 4


class Block:
    """Anonymous memory that starts on a huge page. It is unmapped with its last reference."""

    def __init__(self, size: int) -> None:
        self.size = _capacity(size)
        self.idle_since = 0.0
        try:
            self._pages = mmap.mmap(-1, self.size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError):
            raise OutOfMemory.wanting(size) from None
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self.address = first + -first % HUGE_PAGE
        with contextlib.suppress(OSError):  # a kernel without transparent huge pages
            self._pages.madvise(mmap.MADV_HUGEPAGE)


class _LargeBlocks:
    """The idle large blocks. While there are any, a thread drops those that have been idle for too long."""

    def __init__(self) -> None:
        self._lock, self._sweeping = threading.Lock(), False
        self._idle: list[Block] = []

    def take(self, size: int) -> Block:
        with self._lock:
            for block in self._idle:
                # A call that needs little of a block must not keep it from going back.
                if size <= block.size <= 4 * size:
                    self._idle.remove(block)
                    return block
            # Those that are too small would only add to the peak. The new block serves most of their calls.
            self._idle = [block for block in self._idle if not size // 3 <= block.size < size]
        return Block(size)

    def give_back(self, block: Block) -> None:
        block.idle_since = time.monotonic()
        with self._lock, contextlib.suppress(RuntimeError):  # with no thread to be had, the block goes at once
            if not self._sweeping:
                threading.Thread(target=self._sweep, name="tilewright-arena", daemon=True).start()
                self._sweeping = True
            self._idle.append(block)

    def _sweep(self) -> None:
        while True:
            time.sleep(_SECONDS_KEPT / 4)
            with self._lock:
                self._idle = [block for block in self._idle if time.monotonic() < block.idle_since + _SECONDS_KEPT]
                if not self._idle:
                    self._sweeping = False
                    return


_small: list[Block] = []
_large = _LargeBlocks()


def take(size: int) -> Block:
    if _capacity(size) > _LARGEST_SMALL_BLOCK:
        return _large.take(size)
    try:
        block = _small.pop()
    except IndexError:
        return Block(size)
    return block if size <= block.size else Block(size)


def give_back(block: Block) -> None:
    if block.size > _LARGEST_SMALL_BLOCK:
        _large.give_back(block)
    else:
        _small.append(block)


def _forget_large_blocks() -> None:
    """A forked child has neither the sweeping thread nor, perhaps, the thread that held the lock."""
    global _large
    _large = _LargeBlocks()


os.register_at_fork(after_in_child=_forget_large_blocks)
