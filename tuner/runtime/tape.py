"""Lists of kernel calls that run natively, and the memory for what they pass to each other. See tape.c."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tilewright.errors import Error
from tilewright.ops.packing import memory
from tilewright.runtime.kernel import Kernel

_idle: list[torch.Tensor] = []


class TapeTensor(NamedTuple):
    base: int
    start: int
    layout: int
    rank: int


class Frame(NamedTuple):
    """What one call gives all its tapes. All but the lists are addresses."""

    numbers: list[int]
    packed: list[torch.Tensor]
    values: int
    constants: int
    arena: int
    seconds: int


class Tape:
    """Base 0 is the arena, and the tensors that it is played with follow."""

    def __init__(self) -> None:
        self._words = array("q")

    def add(self, kernel: Kernel, timer: int, size: int, operands: Sequence[TapeTensor]) -> None:
        self._replay = kernel.code.launcher.replay
        self._words.extend((timer, size, len(kernel.code.variants), len(operands)))
        self._words.extend(word for variant in kernel.code.variants for word in (variant.size, variant.address))
        self._words.extend(word for operand in operands for word in operand)

    def player(self) -> Callable[..., None]:
        words, replay, address_of = self._words.tobytes() + bytes(32), self._replay, torch.Tensor.data_ptr

        def play(frame: Frame, *tensors: torch.Tensor) -> None:
            bases = array("q", (frame.arena, *map(address_of, tensors)))
            if replay(words, frame.values, frame.constants, bases.buffer_info()[0], frame.seconds):
                raise Error("a kernel could not get its scratch memory")

        return play


@contextmanager
def arena(size: int) -> Iterator[int]:
    """The address of `size` bytes, for this call alone. They are kept for the next, of whichever model."""
    try:
        block = _idle.pop()
    except IndexError:
        block = None
    if block is None or len(block) < size:
        del block
        block = memory.allocate(size + size // 4, torch.uint8)  # pages that are never touched cost nothing
    try:
        yield block.data_ptr()
    finally:
        _idle.append(block)
