"""Has a compiled model's steps add to transformers' own cache in place, where that would copy itself to grow.

Between calls the cache is an ordinary one, whose tensors merely have room behind them. A token is only ever written
past the end of all that was handed out, so no option of `generate` and no copy of a cache can tell.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from tilewright.ops.aten import caches

_LEAST_ROOM = 128
# The keys and values that each layer was last given.
_GIVEN: weakref.WeakKeyDictionary[Any, tuple[torch.Tensor, ...]] = weakref.WeakKeyDictionary()


class _Growing(DynamicLayer):  # type: ignore[misc]
    """While it is `waiting`, its tensors end in the place of the next token."""

    waiting: bool
    keys: torch.Tensor
    values: torch.Tensor

    def get_seq_length(self) -> Any:
        return self.keys.shape[2] - 1 if self.waiting else self.keys.shape[2]

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        if self.waiting:
            self.waiting = False
            if keys.shape[2] == 1 and (keys.dtype, values.dtype) == (self.keys.dtype, self.values.dtype):
                return caches.APPENDED(self.keys, keys), caches.APPENDED(self.values, values)
            self.keys, self.values = self.keys[:, :, :-1], self.values[:, :, :-1]
        return super().update(keys, values, *args, **kwargs)


@contextlib.contextmanager
def in_place(cache: Any) -> Iterator[None]:
    """For a call with one new token in each row. If that fails, the layers that it did not reach stay as they were."""
    before = {layer: (layer.keys, layer.values) for layer in cache.layers if _can_grow(layer)}
    try:
        for layer, tensors in before.items():
            pairs = zip(tensors, _GIVEN.pop(layer, (None, None)), strict=True)
            layer.keys, layer.values = _GIVEN[layer] = tuple([_longer(old, old is own) for old, own in pairs])
            layer.__class__, layer.waiting = _Growing, True
        yield
    finally:
        for layer, tensors in before.items():
            if vars(layer).pop("waiting", True):
                layer.keys, layer.values = tensors
            layer.__class__ = DynamicLayer


def _can_grow(layer: Any) -> bool:
    tensors = (layer.keys, layer.values) if type(layer) is DynamicLayer else [None]
    return all(
        type(x) is torch.Tensor and x.ndim == 4 and x.is_cpu and x.numel() and not x.requires_grad for x in tensors
    )


def _longer(old: torch.Tensor, ours: bool) -> torch.Tensor:
    batch, heads, length, depth = old.shape
    token = batch * heads * depth
    shape, strides = (batch, heads, length + 1, depth), (heads * depth, depth, token, 1)
    if not (ours and (length + 1) * token * old.itemsize <= old.untyped_storage().nbytes()):
        with torch.inference_mode(False):
            room = torch.empty((length + max(length // 4, _LEAST_ROOM)) * token, dtype=old.dtype, device="cpu")
            old = room.as_strided(old.shape, strides).copy_(old)
    return old.as_strided(shape, strides).detach()
