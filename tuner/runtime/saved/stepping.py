"""Steps of one token, prepared many at a time. The weights evict the interpreter from the caches, so the little that
a plan's executor does for each call would take a tenth of a small model's time."""

from __future__ import annotations

import ctypes
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.runtime.plan import arena
from tilewright.runtime.plan.plan import OperandStorage
from tilewright.runtime.saved import numpy_arrays
from tilewright.runtime.saved.graph import SavedGraph
from tilewright.runtime.saved.numpy_arrays import Array


class Stepper:
    """For a graph that is all kernels. `replay` takes a `Replay` of runtime/tape.c and a call's numbers."""

    def __init__(self, graph: SavedGraph, replay: Callable[[int, int], int]) -> None:
        tape, steps = graph.executor.only_tape, graph.executor.plan.steps
        assert tape and graph.executor.plan.outputs[0].storage == OperandStorage.OBJECT
        self._graph, self._tape, self._replay = graph, tape, replay
        self._weights = array("q", itertools.chain(*graph.weights))
        # An embedding's kernel reads little of its weight, and is the one with a weight that can fail.
        whole = [step.operands[0].index if _streams(step) else None for step in steps]
        later = itertools.accumulate(reversed(whole), lambda after, own: after if own is None else own, initial=-1)
        self._upcoming = array("q", reversed([*later][:-1]))

    def run(self, ids: Array, positions: Array, mask: Array, stores: Sequence[Array], stops: range) -> Iterator[Array]:
        """For each stop, the logits of the token before it, in the same array. It reads that token only then. It ends
        early at a step that fails or that the graph does not serve."""
        graph, tape, plan, batch = self._graph, self._tape, self._graph.executor.plan, len(ids)
        calls = [((batch, 1), (batch, 1), (batch, stop), *(store.shape for store in stores)) for stop in stops]
        if (rows := graph.numbers_for_each(calls)) is None:
            return
        token, position = (np.empty(batch, np.int64) for _ in range(2))
        seen = mask[:, : stops[-1]].flatten()
        objects = dict(enumerate((token, position, seen, *stores)))
        for new in tape.new:
            objects[new.object] = numpy_arrays.empty(*_layout(rows.max(axis=0), new), new.dtype, "cpu")
        output = plan.outputs[0]
        logits = numpy_arrays.view(objects[output.index], rows[0, output.layout], *_layout(rows[0], output))

        block = arena.take(int(rows[:, plan.arena].max()))
        bases = array("q", (block.address, *(numpy_arrays.address(objects[index]) for index in tape.bases)))
        words = ctypes.cast(ctypes.c_char_p(tape.words), ctypes.c_void_p).value or 0
        arrays = graph.table.addresses, bases, graph.executor.seconds, self._upcoming, self._weights
        prepared = array("q", (words, *(each.buffer_info()[0] for each in arrays), 0))
        flags = (rows[:, [step.flag or 0 for step in tape.flagged]].astype(np.int64) + block.address).tolist()
        numbers = range(numpy_arrays.address(rows), numpy_arrays.address(rows) + rows.nbytes, rows.strides[0])
        replay, address, flag_at = self._replay, prepared.buffer_info()[0], ctypes.c_int32.from_address
        try:
            for stop, own, places in zip(stops, numbers, flags, strict=True):
                token[:], position[:] = ids[:, stop - 1], positions[:, stop - 1]
                if batch > 1:
                    seen[: batch * stop] = mask[:, :stop].ravel()
                if replay(address, own) or any(map(flag_at, places)):
                    return
                graph.executor.counter[0] += 1
                yield logits
        finally:
            arena.give_back(block)


def _streams(step: Any) -> bool:
    return bool(step.operands[0].storage == OperandStorage.PACKED and step.flag is None)


def _layout(numbers: Array, tensor: Any) -> tuple[list[int], list[int]]:
    """Its shape and its strides."""
    shape, strides = numbers[tensor.layout + 1 :][: 2 * tensor.rank].reshape(2, tensor.rank).tolist()
    return shape, strides
