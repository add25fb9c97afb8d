"""A saved language model's steps, and the cache of keys and values that they update."""

from __future__ import annotations

import functools
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import InputError
from tilewright.saved import numpy_arrays
from tilewright.saved.graph import SavedGraph
from tilewright.saved.numpy_arrays import Array
from tilewright.saved.stepping import Stepper

# A prompt goes through in pieces of about this many rows, which bounds the memory between kernels.
_ROWS, _FEWEST_TOKENS = 256, 16
_PREPARED_STEPS = 64


class Cache:
    """The keys and values of the tokens so far. `generate` takes it back for a next turn.

    Attributes:
        stores: Each is (slots, capacity, batch, heads, depth).
        ids, mask: It holds the keys of the first `length` of these tokens.
    """

    def __init__(self, owner: str, stores: list[Array]) -> None:
        self.owner, self.stores = owner, stores
        self.ids = self.mask = np.empty((stores[0].shape[2], 0), np.int64)
        self.length = 0

    def __repr__(self) -> str:
        return f"<Cache of {self.ids.shape[0]}×{self.length} tokens>"

    def get_seq_length(self) -> int:
        return self.length

    def keep_shared(self, ids: Array, mask: Array) -> None:
        """Forget all but the first tokens that a prompt has too. Its last one must run."""
        most = min(self.length, ids.shape[1] - 1)
        same = ((self.ids[:, :most] == ids[:, :most]) & (self.mask[:, :most] == mask[:, :most])).all(axis=0)
        self.length = most if same.all() else int(same.argmin())

    def reserve(self, needed: int) -> None:
        """A graph is traced with room to spare, so there always is some."""
        if needed >= self.stores[0].shape[1]:
            capacity, kept = needed + max(needed // 8, 256), self.length
            for place, old in enumerate(self.stores):
                self.stores[place] = np.empty((len(old), capacity, *old.shape[2:]), old.dtype)
                self.stores[place][:, :kept] = old[:, :kept]


class Decoder:
    """Attributes:
    context: The most tokens that the model takes, if it has a limit.
    defaults: The model's own options for `generate`.
    """

    def __init__(self, data: Any, owner: str, graphs: Sequence[SavedGraph], execute: Any, replay: Any) -> None:
        self._replay = replay
        self.context: int | None = data["context"]
        self.defaults: Mapping[str, Any] = data["defaults"]
        self.graphs, self.dtype, self._kinds, self._execute = graphs, data["dtype"], data["caches"], execute
        self.owner = f"{owner} {self.dtype}"

    def cache_for(self, batch: int, tokens: int = 0) -> Cache:
        dtype = numpy_arrays.dtype_of(self.dtype)
        return Cache(self.owner, [np.empty((slots, tokens + 1, batch, *kind), dtype) for slots, *kind in self._kinds])

    def logits(self, ids: Array, mask: Array, cache: Cache, first: int) -> Iterator[Array]:
        """Those of the token before `first`, and then of each next, which the caller has put into `ids` by then. The
        cache holds tokens from their start, and gains the rest."""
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
