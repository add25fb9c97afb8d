"""One step of a causal language model, as a function of tensors. It goes through transformers' interfaces for caches
and for attention, so it knows no architecture."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from transformers import masking_utils

from tilewright.graph.fake_tensors import Unsupported
from tilewright.ops.aten import caches
from tilewright.quantization.quantized_linear import QuantizedLinear

_ATTENTION = "tilewright"
# What attention may be given and ignore. The mask holds a sliding window already.
_WITHOUT_EFFECT = ("sliding_window", "position_ids", "use_cache", "cache_position", "logits_to_keep")


class Step:
    """It takes token ids and their positions, a mask of all tokens so far, and the caches, and gives the last token's
    logits. A cache is (slots, capacity, batch, heads, depth), and there is one for each kind of slot.

    Attributes:
        fused: Whether attention is `cached_attention`, or else the model's own arithmetic.
        kinds: The number of slots for each number of heads and depth. A layer has one for keys and one for values.
        dtype: Of the caches.
    """

    def __init__(self, model: Any, dtype: torch.dtype | None) -> None:
        self.model, self._parameters = model, inspect.signature(model.forward).parameters
        self._keyword = next((name for name in ("cache", "past_key_values") if name in self._parameters), "")
        if not self._keyword:
            raise Unsupported("it takes no cache of keys and values")
        ids, recorded = torch.zeros(1, 2, dtype=torch.int64), transformers.DynamicCache()
        model(input_ids=ids, use_cache=True, **{self._keyword: recorded})
        self._slots: dict[int, list[tuple[tuple[int, int], int]]] = {}
        self.kinds: Counter[tuple[int, int]] = Counter()
        layers = {number: layer for number, layer in enumerate(recorded.layers) if layer.get_seq_length()}
        if not layers:
            raise Unsupported("it keeps no keys and values")
        for number, layer in layers.items():
            for kind in (tuple(x.shape[1::2]) for x in (layer.keys, layer.values)):
                self._slots.setdefault(number, []).append((kind, self.kinds[kind]))
                self.kinds[kind] += 1
        self.dtype = own = next(iter(layers.values())).values.dtype
        self.fused = model.is_backend_compatible()
        try:
            self(*self.inputs(1, 2, 2))
        except Unsupported:
            self.fused = False
        low_bit = any(isinstance(module, QuantizedLinear) for module in model.modules())
        self.dtype = dtype or (torch.float16 if low_bit and self.fused and own == torch.float32 else own)

    def inputs(self, batch: int, tokens: int, keys: int) -> list[torch.Tensor]:
        """Of no meaning."""
        ids, positions = (torch.zeros(batch, tokens, dtype=torch.int64) for _ in range(2))
        stores = (torch.zeros(n, keys + 5, batch, *kind, dtype=self.dtype) for kind, n in self.kinds.items())
        return [ids, positions, torch.ones(batch, keys, dtype=torch.bool), *stores]

    def __call__(self, ids: Any, positions: Any, mask: Any, *stores: torch.Tensor) -> torch.Tensor:
        batches = (positions.shape[0], mask.shape[0], *(store.shape[2] for store in stores))
        # Asking tells a tracer that these sizes are one.
        if positions.shape[1] != ids.shape[1] or any(batch != ids.shape[0] for batch in batches):
            raise Unsupported("the inputs of a step disagree")
        by_kind, keys = dict(zip(self.kinds, stores, strict=True)), mask.shape[1]

        def windows(layer: int) -> list[torch.Tensor]:
            return [by_kind[kind][slot].narrow(0, 0, keys).movedim(0, 2) for kind, slot in self._slots[layer]]

        optional = {"position_ids": positions, "logits_to_keep": 1}
        given = {name: value for name, value in optional.items() if name in self._parameters}
        given[self._keyword] = _Cache(windows, keys - ids.shape[1], keys, widens=not self.fused)
        with _attending(self.model.config) if self.fused else contextlib.nullcontext():
            result = self.model(input_ids=ids, attention_mask=mask, use_cache=True, return_dict=True, **given)
        logits: torch.Tensor = result.logits[:, -1]
        return logits.float()


class _Cache(transformers.DynamicCache):  # type: ignore[misc]
    def __init__(self, windows: Any, before: Any, after: Any, widens: bool) -> None:
        super().__init__()
        self._windows, self._before, self._after, self._widens = windows, before, after, widens

    def update(self, keys: Any, values: Any, layer_idx: int, *_: Any, **__: Any) -> Sequence[torch.Tensor]:
        pairs = zip(self._windows(layer_idx), (keys, values), strict=True)
        whole = [(caches.APPENDED(window, new.to(window.dtype)), new.dtype) for window, new in pairs]
        return [each.to(dtype) if self._widens else each for each, dtype in whole]

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._before

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[Any, int]:
        return self._after, 0


@contextlib.contextmanager
def _attending(config: Any) -> Iterator[None]:
    before, config._attn_implementation = config._attn_implementation, _ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = before


def _bias(*, mask_function: Any, attention_mask: Any, **others: Any) -> torch.Tensor:
    """What is added to the scores. Attention is causal by itself."""
    if mask_function is masking_utils.causal_mask_function:
        seen = attention_mask[:, None, None]
    else:
        # A kernel takes no size that may be 0, so the offset of the queries is a tensor.
        offset = torch.zeros(1, dtype=torch.int64) + others["kv_length"] - others["q_length"]
        others |= {"allow_is_causal_skip": False, "q_offset": offset}
        seen = masking_utils.sdpa_mask(mask_function=mask_function, attention_mask=None, **others)
        seen = seen & attention_mask[:, None, None]
    return torch.where(seen, 0.0, -math.inf)


def _attention(module: Any, q: Any, k: Any, v: Any, bias: Any, scaling: Any = None, **others: Any) -> Any:
    unknown = [name for name, value in others.items() if name not in _WITHOUT_EFFECT and not _is_off(name, value)]
    if unknown or bias is None:
        raise Unsupported(f"its attention takes {', '.join(unknown) or 'no mask'}")
    scale = q.shape[3] ** -0.5 if scaling is None else float(scaling)
    return caches.CACHED_ATTENTION(q, k, v, bias, scale).transpose(1, 2), None


def _is_off(name: str, value: Any) -> bool:
    plain = isinstance(value, bool | int | float)
    return value is None or (plain and (bool(value) if name in ("is_causal", "return_dict") else not value))


transformers.AttentionInterface.register(_ATTENTION, _attention)
transformers.AttentionMaskInterface.register(_ATTENTION, _bias)
