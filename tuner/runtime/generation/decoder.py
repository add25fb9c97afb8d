"""A saved language model's steps: a prompt in pieces, and then one token at a time."""

from __future__ import annotations

import functools
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import InputError
from tilewright.runtime.generation.cache import Cache
from tilewright.runtime.saved import numpy_arrays
from tilewright.runtime.saved.graph import SavedGraph
from tilewright.runtime.saved.numpy_arrays import Array
from tilewright.runtime.saved.stepping import Stepper

# A prompt goes through in pieces of about this many rows, which bounds the memory between kernels.
_ROWS, _FEWEST_TOKENS = 256, 16
_PREPARED_STEPS = 64


class Decoder:
    """Runs a language model's steps over a cache.

    Attributes:
        context: The most tokens that the model takes, if it has a limit.
        defaults: The model's own options for `generate`.
        owner: Identifies the model to the caches that it makes.
    """

    def __init__(self, data: Any, owner: str, graphs: Sequence[SavedGraph], execute: Any, replay: Any) -> None:
        self._replay = replay
        self.context: int | None = data["context"]
        self.defaults: Mapping[str, Any] = data["defaults"]
        self.graphs, self.dtype, self._kinds, self._execute = graphs, data["dtype"], data["caches"], execute
        self.owner = f"{owner} {self.dtype}"

    def cache_for(self, batch: int, tokens: int = 0) -> Cache:
        dtype = numpy_arrays.dtype_of(self.dtype)
        shapes = [(slots, tokens + 1, batch, *kind) for slots, *kind in self._kinds]
        return Cache(self.owner, [numpy_arrays.allocate(shape, dtype) for shape in shapes])

    def logits(self, ids: Array, mask: Array, cache: Cache, first: int) -> Iterator[Array]:
        """Prefill the tokens before `first` that the cache lacks, then yield the logits of each step.

        The caller puts each new token into `ids` before it asks for the next logits.
        """
        positions, stop, cache.ids, cache.mask = positions_of(mask), first, ids, mask
        while stop <= ids.shape[1]:
            cache.reserve(stop)
            stops = range(stop, min(stop + _PREPARED_STEPS, ids.shape[1] + 1, cache.stores[0].shape[1]))
            if cache.length + 1 == stop > 1 and (stepper := self._steppers[len(ids) == 1]):
                for logits in stepper.run(ids, positions, mask, cache.stores, stops):
                    cache.length, stop = stop, stop + 1
                    yield logits
            if stop in stops:
                piece = max(_ROWS // len(ids), _FEWEST_TOKENS)
                for left in range(-((cache.length - stop) // piece), 0, -1):
                    end = cache.length - (cache.length - stop) // left
                    logits = self._step(step_inputs(ids, positions, mask, cache, cache.length, end))
                    cache.length = end
                stop += 1
                yield logits

    @functools.cached_property
    def _steppers(self) -> list[Stepper | None]:
        """For several rows, and for one."""
        native = [graph for graph in self.graphs if graph.executor.only_tape]
        found = (next((g for g in native if [alone, True, False] in g.data["ones"]), None) for alone in (False, True))
        return [Stepper(graph, self._replay) if graph else None for graph in found]

    def _step(self, tensors: Sequence[Array]) -> Array:
        shapes = tuple([tensor.shape for tensor in tensors])
        ones = ones_of(shapes)
        for graph in self.graphs:
            if ones in graph.data["ones"] and (numbers := graph.numbers(shapes)):
                return self.run(graph, tensors, numbers)
        broken = next((text for graph in self.graphs for text in graph.broken_limits(shapes)), "other sizes")
        raise InputError(f"generate has come to {shapes[2][1]} tokens, but the model was saved for {broken}")

    def run(self, graph: SavedGraph, tensors: Sequence[Array], numbers: array[int]) -> Array:
        if not graph.data["operators"]:
            return np.asarray(self._execute(graph, tensors, numbers)[0])
        torch = sys.modules["torch"]
        own = list(map(torch.from_numpy, tensors))
        own[3:] = [store.view(getattr(torch, self.dtype)) for store in own[3:]]
        return np.asarray(self._execute(graph, own, numbers)[0])


def positions_of(mask: Array) -> Array:
    return np.where(mask, mask.cumsum(axis=1) - 1, 0)


def step_inputs(ids: Array, positions: Array, mask: Array, cache: Cache, start: int, stop: int) -> list[Array]:
    return [*map(np.ascontiguousarray, (ids[:, start:stop], positions[:, start:stop], mask[:, :stop])), *cache.stores]


def ones_of(shapes: Sequence[Sequence[int]]) -> list[bool]:
    """Whether the batch, the new tokens and all tokens number 1. A graph serves the cases that it was checked in."""
    return [shapes[0][0] == 1, shapes[0][1] == 1, shapes[2][1] == 1]
