"""Defines a step of a causal language model as an entry point over a cache of keys and values.

The step goes through transformers' interfaces for caches and for attention, so it knows no architecture. Importing this
module registers an attention there, which a model uses only while its configuration names it.
"""

from __future__ import annotations

import contextlib
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers import masking_utils

from tilewright.capture.entry_points import EntryPointDefinition
from tilewright.graph.fake_tensors import Unsupported
from tilewright.ops.aten import caches
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.runtime.saved.description import StateDeclaration
from tilewright.runtime.saved.inputs import Input
from tilewright.search_space.arguments import dtype_of

_ATTENTION = "tilewright"
# Attention may be given these arguments and ignore them. The mask holds a sliding window already.
_WITHOUT_EFFECT = ("sliding_window", "position_ids", "use_cache", "cache_position", "logits_to_keep")
_SPARE_POSITIONS = 5


class _Slot(NamedTuple):
    """The storage of one layer's keys or values: the name of a state, and an index on its first axis."""

    state: str
    row: int


class LanguageStep:
    """Computes the last token's logits from new token ids, their positions, and a mask of all tokens so far.

    Keys and values with the same number of heads and the same depth share one appended state, whose shape is
    (slots, capacity, batch, heads, depth). A layer has a slot for its keys and a slot for its values.

    Args:
        cache_dtype: The dtype of the state. By default it is the model's own, but float16 in place of float32 for a
            model with low-bit layers.

    Attributes:
        state: The declarations of the state, by its names.
    """

    def __init__(self, model: transformers.PreTrainedModel, cache_dtype: torch.dtype | None) -> None:
        self._model, self._parameters = model, inspect.signature(model.forward).parameters
        self._cache_keyword = next((name for name in ("cache", "past_key_values") if name in self._parameters), "")
        if not self._cache_keyword:
            raise Unsupported("it takes no cache of keys and values")
        recorded = transformers.DynamicCache()
        model(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=True, **{self._cache_keyword: recorded})
        layers = {number: layer for number, layer in enumerate(recorded.layers) if layer.get_seq_length()}
        if not layers:
            raise Unsupported("it keeps no keys and values")
        self._slots: dict[int, list[_Slot]] = {number: [] for number in layers}
        slot_counts: Counter[tuple[int, int]] = Counter()
        for number, layer in layers.items():
            for _, heads, _, depth in (layer.keys.shape, layer.values.shape):
                self._slots[number].append(_Slot(_state_name(heads, depth), slot_counts[heads, depth]))
                slot_counts[heads, depth] += 1

        model_dtype = next(iter(layers.values())).values.dtype
        self.state = _declarations(slot_counts, model_dtype)
        # If the model cannot use `cached_attention`, its own arithmetic runs over the same cache.
        self._uses_cached_attention = model.is_backend_compatible()
        try:
            ids, positions, mask, *stores = self.dummy_tensors(1, 2, 2)
            self(dict(zip(self.state, stores, strict=True)), ids, positions, mask)
        except Unsupported:
            self._uses_cached_attention = False
        is_low_bit = any(isinstance(module, QuantizedLinear) for module in model.modules())
        if cache_dtype is None and is_low_bit and self._uses_cached_attention and model_dtype == torch.float32:
            cache_dtype = torch.float16
        self.state = _declarations(slot_counts, cache_dtype or model_dtype)

    def definition(self, new_tokens: int | None) -> EntryPointDefinition:
        """Return the entry point for this many new tokens in each row, or for any number."""
        inputs = [
            Input("input_ids", "int64", (None, new_tokens)),
            Input("position_ids", "int64", (None, new_tokens)),
            Input("attention_mask", "bool", (None, None)),
        ]
        return EntryPointDefinition(self, inputs, reads=list(self.state), new_positions=(0, 1), all_positions=(2, 1))

    def dummy_tensors(self, batch: int, new_tokens: int, all_tokens: int) -> list[torch.Tensor]:
        """Return dummy inputs and state for tracing and timing."""
        ids, positions = (torch.zeros(batch, new_tokens, dtype=torch.int64) for _ in range(2))
        tensors = [ids, positions, torch.ones(batch, all_tokens, dtype=torch.bool)]
        for declaration in self.state.values():
            slots, _, _, heads, depth = (extent or 0 for extent in declaration["shape"])
            dtype = getattr(torch, declaration["dtype"])
            tensors.append(torch.zeros(slots, all_tokens + _SPARE_POSITIONS, batch, heads, depth, dtype=dtype))
        return tensors

    def __call__(
        self,
        state: Mapping[str, torch.Tensor],
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        attention_mask: torch.Tensor,
    ) -> torch.Tensor:
        """Run the model on the new tokens with `state` as its cache, and return the last token's float32 logits."""
        batch, new_tokens = input_ids.shape
        batches = (position_ids.shape[0], attention_mask.shape[0], *(store.shape[2] for store in state.values()))
        # The comparisons tell a tracer that these sizes are equal.
        if position_ids.shape[1] != new_tokens or any(other != batch for other in batches):
            raise Unsupported("the inputs of a step disagree")
        all_tokens = attention_mask.shape[1]
        # One call for all slots is traced much faster than one for each.
        unbound = {name: caches.window(store, all_tokens).unbind() for name, store in state.items()}
        windows = {layer: [unbound[slot.state][slot.row] for slot in slots] for layer, slots in self._slots.items()}
        optional = {"position_ids": position_ids, "logits_to_keep": 1}
        arguments = {name: value for name, value in optional.items() if name in self._parameters}
        arguments[self._cache_keyword] = _StateAsCache(
            windows, all_tokens - new_tokens, all_tokens, widens=not self._uses_cached_attention
        )
        with _using_cached_attention(self._model.config) if self._uses_cached_attention else contextlib.nullcontext():
            result = self._model(
                input_ids=input_ids, attention_mask=attention_mask, use_cache=True, return_dict=True, **arguments
            )
        logits: torch.Tensor = result.logits[:, -1]
        return logits.float()


def _state_name(heads: int, depth: int) -> str:
    return f"cache_{heads}x{depth}"


def _declarations(slot_counts: Mapping[tuple[int, int], int], dtype: torch.dtype) -> dict[str, StateDeclaration]:
    return {
        _state_name(heads, depth): StateDeclaration(
            kind="appended", dtype=dtype_of(dtype), shape=[slots, None, None, heads, depth], batch_axis=2, length_axis=1
        )
        for (heads, depth), slots in slot_counts.items()
    }


class _StateAsCache(transformers.DynamicCache):  # type: ignore[misc]
    """Presents appended state to a model as one of transformers' caches.

    Args:
        windows: The keys and the values of each layer, by its index, with room for the new tokens at their ends.
        widens: Whether to return keys and values in the dtype that they came in, which a model's own attention needs.
    """

    def __init__(
        self, windows: Mapping[int, list[torch.Tensor]], old_tokens: int, all_tokens: int, widens: bool
    ) -> None:
        super().__init__()
        self._windows, self._old_tokens, self._all_tokens, self._widens = windows, old_tokens, all_tokens, widens

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: object, **__: object
    ) -> list[torch.Tensor]:
        updated = []
        for window, new in zip(self._windows[layer_idx], (keys, values), strict=True):
            whole = caches.APPENDED(window, new.to(window.dtype))
            updated.append(whole.to(new.dtype) if self._widens else whole)
        return updated

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._old_tokens

    def get_mask_sizes(self, *_: object, **__: object) -> tuple[int, int]:
        return self._all_tokens, 0


@contextlib.contextmanager
def _using_cached_attention(config: transformers.PretrainedConfig) -> Iterator[None]:
    before, config._attn_implementation = config._attn_implementation, _ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = before


def _bias(*, mask_function: Callable[..., object], attention_mask: torch.Tensor, **others: Any) -> torch.Tensor:
    """Return what is added to the attention scores. The attention is causal by itself."""
    seen = attention_mask[:, None, None]
    if mask_function is not masking_utils.causal_mask_function:
        # A kernel takes no size that may be 0, so the offset of the queries is a tensor.
        offset = torch.zeros(1, dtype=torch.int64) + others["kv_length"] - others["q_length"]
        others |= {"allow_is_causal_skip": False, "q_offset": offset}
        seen = masking_utils.sdpa_mask(mask_function=mask_function, attention_mask=None, **others) & seen
    return torch.where(seen, 0.0, -math.inf)


def _attention(
    module: torch.nn.Module,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
    scaling: float | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    """Compute attention with `cached_attention`, or refuse an argument that would change the result."""
    unknown = [name for name, value in others.items() if name not in _WITHOUT_EFFECT and not _is_off(name, value)]
    if unknown or bias is None:
        raise Unsupported(f"its attention takes {', '.join(unknown) or 'no mask'}")
    scale = q.shape[3] ** -0.5 if scaling is None else float(scaling)
    return caches.CACHED_ATTENTION(q, k, v, bias, scale).transpose(1, 2), None


def _is_off(name: str, value: object) -> bool:
    """Tell whether an argument of attention has the value that leaves plain causal attention."""
    if not isinstance(value, bool | int | float):
        return value is None
    return bool(value) if name in ("is_causal", "return_dict") else not value


transformers.AttentionInterface.register(_ATTENTION, _attention)
transformers.AttentionMaskInterface.register(_ATTENTION, _bias)
