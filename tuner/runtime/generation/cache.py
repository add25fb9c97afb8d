"""The cache that a saved language model's `generate` returns, and takes back for a next turn."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import numpy as np

from tilewright.errors import InputError
from tilewright.migrations import saved_models
from tilewright.runtime.saved.description import StateDeclaration
from tilewright.runtime.saved.numpy_arrays import Array
from tilewright.runtime.saved.state import State


class CacheOwner(NamedTuple):
    """Identifies the model that computed a cache.

    Attributes:
        weights: The name of the model's file of weights, which holds their digest.
        computation: A digest of a step's kernels and plan, or None if the cache does not record it. Models with equal
            weights compute other keys if they differ in a setting, such as a norm's epsilon.
    """

    weights: str
    computation: str | None


class _PickledCache(TypedDict):
    """A cache as plain data. The length of `ids` is that of the state."""

    owner: tuple[str, str | None]
    declarations: dict[str, StateDeclaration]
    tensors: dict[str, Array]
    capacity: int
    ids: Array
    mask: Array


class Cache:
    """The model's state after some tokens, together with those tokens.

    A call that fails or is interrupted leaves a cache that can be used. Any copy, shallow or deep or pickled, continues
    apart from the original.

    Attributes:
        ids: The token ids of the last call. The state has taken in the first `state.length` of them.
        mask: The attention mask of those tokens.
    """

    def __init__(self, owner: CacheOwner, state: State) -> None:
        self.owner, self.state = owner, state
        self.ids = self.mask = np.empty((state.batch, 0), np.int64)
        self._in_use = False
        # The lock guards `_in_use` and is held while copying, so that many threads may fork one cache.
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<Cache of {self.state.batch}×{self.state.length} tokens>"

    def get_seq_length(self) -> int:
        """Return how many tokens the cache holds, as transformers' caches do."""
        return self.state.length

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep the cache for one call. A second is refused, since waiting would hang a streamer that re-enters."""
        is_ours = False
        try:
            with self._lock:
                self._refuse_if_in_use()
                self._in_use = is_ours = True
            yield
        finally:
            if is_ours:
                self._in_use = False

    def keep_shared(self, ids: Array, mask: Array) -> None:
        """Forget all but the first tokens that a prompt has too. The prompt's last token must run, for its logits."""
        most = min(self.state.length, ids.shape[1] - 1)
        same = ((self.ids[:, :most] == ids[:, :most]) & (self.mask[:, :most] == mask[:, :most])).all(axis=0)
        self.state.truncate(most if same.all() else int(same.argmin()))

    def __getstate__(self) -> _PickledCache:
        with self._lock:
            self._refuse_if_in_use()
            state = self.state.fork()
            return _PickledCache(
                owner=(self.owner.weights, self.owner.computation),
                declarations=dict(state.declarations),
                tensors=state.tensors,
                capacity=state.capacity,
                ids=self.ids[:, : state.length].copy(),
                mask=self.mask[:, : state.length].copy(),
            )

    def __setstate__(self, stored: object) -> None:
        pickled: _PickledCache = saved_models.upgraded_cache(stored)
        batch, length = pickled["ids"].shape
        state = State(pickled["declarations"], batch)
        state.tensors, state.capacity, state.length = pickled["tensors"], pickled["capacity"], length
        Cache.__init__(self, CacheOwner(*pickled["owner"]), state)
        self.ids, self.mask = pickled["ids"], pickled["mask"]

    def __deepcopy__(self, memo: object) -> Cache:
        """Fork the cache. `__getstate__` makes a copy already, which `copy.deepcopy` would copy again."""
        fork = Cache.__new__(Cache)
        fork.__setstate__(self.__getstate__())
        return fork

    def _refuse_if_in_use(self) -> None:
        if self._in_use:
            raise InputError("the cache is in use by another generate; fork it beforehand with copy.deepcopy")
