"""The cache of keys and values that a saved language model's steps update in place."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from tilewright.errors import InputError
from tilewright.runtime.saved import numpy_arrays
from tilewright.runtime.saved.numpy_arrays import Array

_State = tuple[str, list[Array], Array, Array]


class Cache:
    """The keys and values of the tokens so far. `generate` takes it back for a next turn.

    The first `length` tokens are always whole, so a call that fails or is interrupted leaves a cache that can be used.
    Any copy, shallow or deep or pickled, has memory of its own.

    Attributes:
        owner: Identifies the model that computed them.
        stores: Each is (slots, capacity, batch, heads, depth).
        ids, mask: It holds the keys of the first `length` of these tokens.
    """

    def __init__(self, owner: str, stores: list[Array]) -> None:
        self.owner, self.stores = owner, stores
        self.ids = self.mask = np.empty((stores[0].shape[2], 0), np.int64)
        self.length = 0
        self._in_use = False
        # It guards `_in_use` and is held while copying, so that many threads may fork one cache.
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<Cache of {self.ids.shape[0]}×{self.length} tokens>"

    def get_seq_length(self) -> int:
        return self.length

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
        most = min(self.length, ids.shape[1] - 1)
        same = ((self.ids[:, :most] == ids[:, :most]) & (self.mask[:, :most] == mask[:, :most])).all(axis=0)
        self.length = most if same.all() else int(same.argmin())

    def reserve(self, needed: int) -> None:
        """Make room for more than this many tokens, since a graph is traced with room to spare."""
        if needed >= self.stores[0].shape[1]:
            self.stores = self._copied_stores(needed + max(needed // 8, 256))

    def __getstate__(self) -> _State:
        with self._lock:
            self._refuse_if_in_use()
            ids, mask = self.ids[:, : self.length].copy(), self.mask[:, : self.length].copy()
            return self.owner, self._copied_stores(self.length + 1), ids, mask

    def __setstate__(self, state: _State) -> None:
        owner, stores, ids, mask = state
        Cache.__init__(self, owner, stores)
        self.ids, self.mask, self.length = ids, mask, ids.shape[1]

    def __deepcopy__(self, memo: object) -> Cache:
        """Fork the cache. The state is a copy already, which `copy.deepcopy` would copy again."""
        fork = Cache.__new__(Cache)
        fork.__setstate__(self.__getstate__())
        return fork

    def _copied_stores(self, capacity: int) -> list[Array]:
        copies = [numpy_arrays.allocate((len(store), capacity, *store.shape[2:]), store.dtype) for store in self.stores]
        for copy, store in zip(copies, self.stores, strict=True):
            copy[:, : self.length] = store[:, : self.length]
        return copies

    def _refuse_if_in_use(self) -> None:
        if self._in_use:
            raise InputError("the cache is in use by another generate; fork it beforehand with copy.deepcopy")
