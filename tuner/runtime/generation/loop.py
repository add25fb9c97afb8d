"""The loop of a saved language model's `generate`, with the checks of its arguments."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping

import numpy as np

from tilewright.errors import Error, InputError
from tilewright.runtime.generation.cache import Cache
from tilewright.runtime.generation.decoder import Decoder
from tilewright.runtime.generation.options import Options, checked
from tilewright.runtime.generation.sampling import Sampler
from tilewright.runtime.saved import numpy_arrays, structures
from tilewright.runtime.saved.inputs import Tensor, is_torch
from tilewright.runtime.saved.numpy_arrays import Array

_USUAL_NEW_TOKENS = 20
# For a model that states no context.
_MOST_TOKENS = 1 << 24


class Generated(structures.Fields):
    """The result of `generate` with `return_dict_in_generate`. Its cache has both names that transformers has used."""

    __slots__ = ()
    absent = ("scores", "logits", "attentions", "hidden_states")

    def __missing__(self, name: str) -> Cache:
        if name != "past_key_values":
            raise KeyError(name)
        return self.past_key_values

    @property
    def past_key_values(self) -> Cache:
        cache: Cache = self["cache"]
        return cache


def generate(
    decoder: Decoder, input_ids: object, attention_mask: object, passed: dict[str, object]
) -> Tensor | Generated:
    """Return the prompt and its continuation, as torch tensors if the prompt is one, or else as NumPy arrays.

    Args:
        passed: The caller's other keyword arguments.
    """
    if input_ids is None:
        input_ids = passed.pop("inputs", None)
    options = checked(passed, decoder.defaults)
    prompt = _matrix("input_ids", input_ids).astype(np.int64)
    start = prompt.shape[1]
    end = _greatest_length(decoder, start, options, passed)
    ids = _extended(prompt, end, 0)
    mask = _extended(_prompt_mask(attention_mask, prompt, options), end, 1)
    cache = _cache(decoder, options.cache, len(ids))

    def returned(array: Array) -> Tensor:
        """Return a copy of the array, of the prompt's type."""
        copy: Tensor = sys.modules["torch"].from_numpy(array.copy()) if is_torch(input_ids) else array.copy()
        return copy

    sampler, streamer = Sampler(options, mask, is_torch(input_ids)), options.streamer
    padding = next(iter(options.eos_token_id), 0) if options.pad_token_id is None else options.pad_token_id
    rows = range(len(ids))
    ended_rows: set[int] = set()
    all_logits = []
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
                ids[:, length] = [padding if row in ended_rows else token for row, token in enumerate(tokens)]
                ended_rows.update(row for row, token in enumerate(tokens) if token in options.eos_token_id)
                if streamer is not None:
                    streamer.put(returned(ids[:, length]))
                if len(ended_rows) == len(ids):
                    break
    finally:  # another thread may be waiting for the end, and may then take the cache
        if streamer is not None:
            streamer.end()
    sequences = returned(ids[:, : length + 1])
    if not options.return_dict_in_generate:
        return sequences
    if options.output_logits:
        return Generated(sequences=sequences, logits=tuple(all_logits), cache=cache)
    return Generated(sequences=sequences, cache=cache)


def _not_finite(decoder: Decoder) -> Error:
    message = "the model's logits are not finite"
    if any(declaration["dtype"] == "float16" for declaration in decoder.declarations.values()):
        message += "; its keys may be too large for float16, so save it with cache_dtype float32"
    return Error(message)


def _extended(matrix: Array, length: int, filler: int) -> Array:
    """Return a copy of the matrix whose rows are filled up to `length`."""
    extended = numpy_arrays.allocate((len(matrix), length), matrix.dtype)
    extended[:, : matrix.shape[1]] = matrix
    extended[:, matrix.shape[1] :] = filler
    return extended


def _matrix(name: str, value: object) -> Array:
    """Return the argument called `name` as an array of (batch, tokens)."""
    try:
        array = np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from None
    kinds = "iu" if name == "input_ids" else "iubf"
    if array.ndim != 2 or not array.size or array.dtype.kind not in kinds:
        actual = f"{array.dtype} of shape {array.shape}" if array.ndim else repr(value)[:60]
        raise InputError(f"{name} must be integers of shape (batch, tokens), with at least one of each; not {actual}")
    return array


def _prompt_mask(attention_mask: object, prompt: Array, options: Options) -> Array:
    """Return the caller's mask as booleans. Without one, padding is told by its token, as in transformers."""
    if attention_mask is None:
        told_apart = options.pad_token_id is not None and options.pad_token_id not in options.eos_token_id
        mask = prompt != options.pad_token_id if told_apart else np.ones(prompt.shape, bool)
    else:
        mask = _matrix("attention_mask", attention_mask)
        if mask.shape != prompt.shape or ((mask != 0) & (mask != 1)).any():
            raise InputError(f"attention_mask must be zeros and ones of shape {prompt.shape}, as input_ids has")
    if not mask[:, -1].all():
        cause = "input_ids ends in pad_token_id" if attention_mask is None else "attention_mask ends in 0"
        raise InputError(f"a row of {cause}; pad on the left, as with the tokenizer's padding_side='left'")
    return np.asarray(mask, bool)


def _greatest_length(decoder: Decoder, start: int, options: Options, passed: Mapping[str, object]) -> int:
    """Return the most tokens of the result. The last one goes through no step, so it needs no room in the context."""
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
    if end > context + 1 and passed.get(name):
        raise InputError(f"{name}={passed[name]}, with a prompt of {start}, passes the model's context of {context}")
    return min(end, context + 1)


def _cache(decoder: Decoder, cache: object, batch: int) -> Cache:
    """Return the caller's cache, once it is checked, or else a new one."""
    if cache is None:
        return decoder.cache_for(batch)
    if not isinstance(cache, Cache) or not decoder.owns(cache):
        raise InputError(
            "past_key_values must be the cache that this model's generate gave with return_dict_in_generate=True"
        )
    if cache.state.batch != batch:
        raise InputError(f"past_key_values has {cache.state.batch} rows, and input_ids {batch}")
    return cache
