"""Prepares the native call of a saved model, for inputs like some that have passed its checks. See runtime/model.c."""

from __future__ import annotations

import ctypes
import functools
import operator
import sys
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.runtime.loader import Launcher
from tilewright.runtime.plan.executor import ConstantTable, Executor
from tilewright.runtime.plan.plan import OperandStorage
from tilewright.runtime.saved import structures
from tilewright.runtime.saved.inputs import Signature, is_torch
from tilewright.runtime.saved.structures import Structure

_MOST_SHORTCUTS, _MOST_OUTPUTS = 1024, 16
# A call that needs more takes so long that Python's part does not show, and it gains from the arena's huge pages.
_LARGEST_ARENA = 1 << 20


class Shortcuts:
    """`call` is the model's. It hands whatever has no shortcut to `general`."""

    def __init__(
        self, launcher: Launcher, signature: Signature, general: Callable[..., Any], threads: int | None
    ) -> None:
        self._launcher, self._threads, self._usable = launcher, threads or 0, bool(signature.names)
        self._known: dict[bytes, tuple[Any, ...]] = {}
        state = general, self._known, signature.names, signature.positional_count, np.ndarray
        self.call, self._key = launcher.make_model(state)

    def add(
        self,
        executor: Executor,
        numbers: array[int],
        table: ConstantTable,
        structure: Structure,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        """After a call that took its inputs as they were. It needs a plan of kernels alone, whose outputs are whole
        tensors that those wrote."""
        plan, tape, values = executor.plan, executor.only_tape, numbers + table.layouts
        if not (self._usable and tape and len(outputs) <= _MOST_OUTPUTS and numbers[plan.arena] <= _LARGEST_ARENA):
            return
        written = sorted((OperandStorage.OBJECT, new.object, new.layout, new.rank) for new in tape.new)
        if sorted(plan.outputs) != written or not (makers := [_maker(output) for output in outputs]):
            return
        if is_torch(inputs[0]):
            self._launcher.bind_torch()
        if None in makers or (key := self._key(np.ndarray, *inputs)) is None:
            return
        places = [*range(len(inputs)), *(output.index for output in plan.outputs)]
        flags = [numbers[step.flag or 0] for step in tape.flagged]
        words = ctypes.cast(ctypes.c_char_p(tape.words), ctypes.c_void_p).value or 0
        pointers = (each.buffer_info()[0] for each in (values, table.addresses, executor.seconds, executor.counter))
        counts = numbers[plan.arena], self._threads, len(tape.bases), len(flags)
        header = array("q", (words, *pointers, *counts, *map(places.index, tape.bases), *flags))
        if len(self._known) >= _MOST_SHORTCUTS:
            self._known.clear()
        # The key holds the addresses of NumPy's dtypes, so those stay alive with it.
        kept = values, [each.dtype for each in inputs]
        self._known[key] = header.tobytes(), tuple(makers), *_finish(structure), kept


def _maker(like: Any) -> Callable[[], Any] | None:
    if is_torch(like):
        empty = sys.modules["torch"].empty_strided
        return functools.partial(empty, like.shape, like.stride(), dtype=like.dtype, device=like.device)
    return functools.partial(np.empty, like.shape, like.dtype) if like.flags.c_contiguous else None


def _finish(structure: Structure) -> tuple[tuple[Any, ...], Callable[..., Any]]:
    """The usual structures are made without the interpreter."""
    kind, content = structure
    if kind == "tensor":
        return (), operator.itemgetter(0)
    if kind == "tuple" and all(part[0] == "tensor" for part in content):
        return (), tuple
    if kind in ("fields", "dict"):
        keys = tuple(key for key, part in content if part[0] == "tensor")
        absent = tuple(key for key, part in content if kind == "fields" and part == ["value", None])
        if len(keys) + len(absent) == len(content):
            return keys, structures.fields_without(absent) if kind == "fields" else dict
    return (), functools.partial(structures.rebuilt, structure)
