"""Makes a compiled model's steps add to transformers' cache in place. By itself, that cache copies itself to grow.

Between calls the cache is an ordinary one, whose tensors merely have room behind them. A token is only ever written
past the end of all that was handed out, so no option of `generate` and no copy of a cache can tell.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from tilewright.ops.aten import caches

_LEAST_SPARE_TOKENS = 128
# This holds the keys and values that each layer last got from here. Only those are known to have room behind them.
_handed_out: weakref.WeakKeyDictionary[DynamicLayer, tuple[torch.Tensor, ...]] = weakref.WeakKeyDictionary()


class _GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """A cache's layer during one step. While it is `waiting`, its tensors end in an empty slot for the new token."""

    waiting: bool
    keys: torch.Tensor
    values: torch.Tensor

    def get_seq_length(self) -> int:
        return self.keys.shape[2] - 1 if self.waiting else self.keys.shape[2]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: object, **kwargs: object) -> object:
        if self.waiting:
            self.waiting = False
            if keys.shape[2] == 1 and (keys.dtype, values.dtype) == (self.keys.dtype, self.values.dtype):
                return caches.APPENDED(self.keys, keys), caches.APPENDED(self.values, values)
            self.keys, self.values = self.keys[:, :, :-1], self.values[:, :, :-1]
        return super().update(keys, values, *args, **kwargs)


@contextlib.contextmanager
def in_place(cache: DynamicCache) -> Iterator[None]:
    """Prepare the cache for a call with one new token in each row. Layers that the call does not reach are restored."""
    before = {layer: (layer.keys, layer.values) for layer in cache.layers if _can_grow(layer)}
    try:
        for layer, tensors in before.items():
            pairs = zip(tensors, _handed_out.pop(layer, (None, None)), strict=True)
            longer = tuple(_one_token_longer(tensor, may_have_room=tensor is last) for tensor, last in pairs)
            layer.keys, layer.values = _handed_out[layer] = longer
            layer.__class__, layer.waiting = _GrowingLayer, True
        yield
    finally:
        for layer, tensors in before.items():
            if vars(layer).pop("waiting", True):
                layer.keys, layer.values = tensors
            layer.__class__ = DynamicLayer


def _can_grow(layer: DynamicLayer) -> bool:
    if type(layer) is not DynamicLayer:
        return False
    tensors = layer.keys, layer.values
    return all(
        type(x) is torch.Tensor and x.ndim == 4 and x.is_cpu and x.numel() and not x.requires_grad for x in tensors
    )


def _one_token_longer(old: torch.Tensor, may_have_room: bool) -> torch.Tensor:
    """Return keys or values with a slot for one more token. They are copied only if their storage has no room."""
    batch, heads, length, depth = old.shape
    token = batch * heads * depth
    shape, strides = (batch, heads, length + 1, depth), (heads * depth, depth, token, 1)
    if not (may_have_room and (length + 1) * token * old.itemsize <= old.untyped_storage().nbytes()):
        with torch.inference_mode(False):
            room = torch.empty((length + max(length // 4, _LEAST_SPARE_TOKENS)) * token, dtype=old.dtype, device="cpu")
            old = room.as_strided(old.shape, strides).copy_(old)
    return old.as_strided(shape, strides).detach()
