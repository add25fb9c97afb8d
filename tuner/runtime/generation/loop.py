"""A saved language model's `generate`."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.errors import Error, InputError
from tilewright.runtime.generation.cache import Cache
from tilewright.runtime.generation.decoder import Decoder
from tilewright.runtime.generation.options import Options, checked
from tilewright.runtime.generation.sampling import Sampler
from tilewright.runtime.saved import numpy_arrays, structures
from tilewright.runtime.saved.inputs import is_torch
from tilewright.runtime.saved.numpy_arrays import Array

_USUAL_NEW_TOKENS = 20
# For a model that states no context.
_MOST_TOKENS = 1 << 24


class Generated(structures.Fields):
    """The result with `return_dict_in_generate`. transformers has had two names for the cache."""

    __slots__ = ()
    absent = ("scores", "logits", "attentions", "hidden_states")

    def __missing__(self, name: str) -> Any:
        if name != "past_key_values":
            raise KeyError(name)
        return self["cache"]

    @property
    def past_key_values(self) -> Any:
        return self["cache"]


def generate(decoder: Decoder, input_ids: Any, attention_mask: Any, given: dict[str, Any]) -> Any:
    """Return the prompt and its continuation, as torch tensors if the prompt is one, or else as NumPy arrays."""
    input_ids = given.pop("inputs", None) if input_ids is None else input_ids
    options, prompt = checked(given, decoder.defaults), _matrix("input_ids", input_ids).astype(np.int64)
    start, end = prompt.shape[1], _end(decoder, prompt.shape[1], options, given)
    ids, mask = _extended(prompt, end, 0), _extended(_mask(attention_mask, prompt, options), end, 1)
    cache = _cache(decoder, options.cache, len(ids))

    def returned(array: Array) -> Any:
        return sys.modules["torch"].from_numpy(array.copy()) if is_torch(input_ids) else array.copy()

    sampler, streamer, all_logits = Sampler(options, mask, is_torch(input_ids)), options.streamer, []
    padding = next(iter(options.eos_token_id), 0) if options.pad_token_id is None else options.pad_token_id
    ended, rows = set[int](), range(len(ids))
    try:
        with cache.claimed():
            cache.keep_shared(prompt, mask)
            if streamer is not None:
                streamer.put(returned(prompt))
            for length, logits in enumerate(decoder.logits(ids[:, :-1], mask[:, :-1], cache, start), start):
                best = logits.argmax(axis=1).tolist()  # a NaN counts as the largest
                if not all(map(math.isfinite, map(logits.item, rows, best))):
                    raise _not_finite(decoder)
                if options.output_logits:
                    all_logits.append(returned(logits))
                tokens = best if sampler.is_plain else sampler(logits, ids[:, :length], length - start).tolist()
                ids[:, length] = [padding if row in ended else token for row, token in enumerate(tokens)]
                ended.update(row for row, token in enumerate(tokens) if token in options.eos_token_id)
                if streamer is not None:
                    streamer.put(returned(ids[:, length]))
                if len(ended) == len(ids):
                    break
    finally:  # another thread may be waiting for the end, and may then take the cache
        if streamer is not None:
            streamer.end()
    sequences = returned(ids[:, : length + 1])
    if not options.return_dict_in_generate:
        return sequences
    return Generated(sequences=sequences, **{"logits": tuple(all_logits)} if all_logits else {}, cache=cache)


def _not_finite(decoder: Decoder) -> Error:
    message = "the model's logits are not finite"
    if any(declaration["dtype"] == "float16" for declaration in decoder.declarations.values()):
        message += "; its keys may be too large for float16, so save it with cache_dtype float32"
    return Error(message)


def _extended(matrix: Array, length: int, filler: int) -> Array:
    extended = numpy_arrays.allocate((len(matrix), length), matrix.dtype)
    extended[:, : matrix.shape[1]] = matrix
    extended[:, matrix.shape[1] :] = filler
    return extended


def _matrix(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from None
    kinds = "iu" if name == "input_ids" else "iubf"
    if array.ndim != 2 or not array.size or array.dtype.kind not in kinds:
        found = f"{array.dtype} of shape {array.shape}" if array.ndim else repr(value)[:60]
        raise InputError(f"{name} must be integers of shape (batch, tokens), with at least one of each; not {found}")
    return array


def _mask(given: Any, prompt: Array, options: Options) -> Array:
    if given is None:
        told_apart = options.pad_token_id is not None and options.pad_token_id not in options.eos_token_id
        mask = prompt != options.pad_token_id if told_apart else np.ones(prompt.shape, bool)
    elif (mask := _matrix("attention_mask", given)).shape != prompt.shape or ((mask != 0) & (mask != 1)).any():
        raise InputError(f"attention_mask must be zeros and ones of shape {prompt.shape}, as input_ids has")
    if not mask[:, -1].all():
        cause = "input_ids ends in pad_token_id" if given is None else "attention_mask ends in 0"
        raise InputError(f"a row of {cause}; pad on the left, as with the tokenizer's padding_side='left'")
    return np.asarray(mask, bool)


def _end(decoder: Decoder, start: int, options: Options, given: Mapping[str, Any]) -> int:
    """Return the most tokens of the result. The last one goes through no step, so it needs no place in the context."""
    context = decoder.context or _MOST_TOKENS
    if start > context:
        raise InputError(f"input_ids has {start} tokens, and the model's context is {context}")
    if options.max_new_tokens:
        name, end = "max_new_tokens", start + options.max_new_tokens
    else:
        # transformers' default ends the whole result within the context.
        name, end = "max_length", options.max_length or min(start + _USUAL_NEW_TOKENS, context)
    if end <= start:
        raise InputError(f"input_ids has {start} tokens, and max_length is {end}; give max_new_tokens")
    if end > context + 1 and given.get(name):
        raise InputError(f"{name}={given[name]}, with a prompt of {start}, passes the model's context of {context}")
    return min(end, context + 1)


def _cache(decoder: Decoder, given: object, batch: int) -> Cache:
    if given is None:
        return decoder.cache_for(batch)
    if not isinstance(given, Cache) or not decoder.owns(given):
        raise InputError(
            "past_key_values must be the cache that this model's generate gave with return_dict_in_generate=True"
        )
    if given.state.batch != batch:
        raise InputError(f"past_key_values has {given.state.batch} rows, and input_ids {batch}")
    return given
