"""The CPU's memory for the tensors that kernels pass to each other.

Each running call has a block, which is kept for the next call of any model. Large blocks go back to the system soon
after the last call that needed them.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import NamedTuple

from tilewright import huge_pages
from tilewright.huge_pages import HUGE_PAGE

_LARGEST_SMALL_BLOCK = 32 << 20
# Fresh pages take about 0.1 s for each GiB, so a large block is kept while large calls follow each other.
_SECONDS_KEPT = 0.2


class MemoryBlock(NamedTuple):
    """A range of a device's memory, which is valid for as long as `owner` lives. devices.c reads its fields."""

    address: int
    size: int
    owner: object


def _capacity(size: int) -> int:
    """Return the size of a new block for a call that needs `size` bytes. Pages that are never touched cost nothing."""
    with_spare = max(size + size // 4, 1)
    return with_spare + -with_spare % HUGE_PAGE


def _new_block(size: int) -> MemoryBlock:
    memory = huge_pages.allocate(_capacity(size))
    return MemoryBlock(huge_pages.address_of(memory), len(memory), memory)


class _LargeBlocks:
    """Holds the idle large blocks. While there are any, a thread drops those that have been idle for too long."""

    def __init__(self) -> None:
        self._lock, self._sweeping = threading.Lock(), False
        self._idle: list[tuple[MemoryBlock, float]] = []  # each block, with the time at which it expires

    def take(self, size: int) -> MemoryBlock:
        with self._lock:
            for index, (block, _) in enumerate(self._idle):
                # A call that needs little of a block must not keep it from going back.
                if size <= block.size <= 4 * size:
                    del self._idle[index]
                    return block
            # Blocks that are too small would only add to the peak. The new block serves most of their calls.
            self._idle = [(block, expiry) for block, expiry in self._idle if not size // 3 <= block.size < size]
        return _new_block(size)

    def give_back(self, block: MemoryBlock) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # if no thread can be started, the block goes at once
            if not self._sweeping:
                threading.Thread(target=self._sweep, name="tilewright-arena", daemon=True).start()
                self._sweeping = True
            self._idle.append((block, time.monotonic() + _SECONDS_KEPT))

    def _sweep(self) -> None:
        while True:
            time.sleep(_SECONDS_KEPT / 4)
            with self._lock:
                self._idle = [(block, expiry) for block, expiry in self._idle if time.monotonic() < expiry]
                if not self._idle:
                    self._sweeping = False
                    return


# The idle small blocks. The native driver takes one that is large enough and leaves None in its slot, and later puts it
# back into an empty slot, all without calling Python. Python never hands these out, so a race can only drop a block.
idle_slots: list[MemoryBlock | None] = []
_large = _LargeBlocks()


def take(size: int) -> MemoryBlock:
    """Return a block of at least `size` bytes, for a call that found no idle small block which is large enough."""
    if _capacity(size) > _LARGEST_SMALL_BLOCK:
        return _large.take(size)
    for index, block in enumerate(idle_slots):
        if block is not None:  # the new block replaces this one
            idle_slots[index] = None
            break
    return _new_block(size)


def give_back(block: MemoryBlock) -> None:
    """Keep a block for a later call."""
    if block.size > _LARGEST_SMALL_BLOCK:
        _large.give_back(block)
        return
    try:
        idle_slots[idle_slots.index(None)] = block
    except ValueError:
        idle_slots.append(block)


def _forget_large_blocks() -> None:
    """Start afresh in a forked child, which has neither the sweeping thread nor any thread that held the lock."""
    global _large
    _large = _LargeBlocks()


os.register_at_fork(after_in_child=_forget_large_blocks)
