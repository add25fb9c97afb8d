"""The options of a saved model's `generate`, under transformers' names and with its defaults."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from tilewright.errors import InputError

# These options of transformers change no token at any value.
_IDLE = frozenset(
    (
        # They matter only without a prompt, or say where the settings came from.
        *("bos_token_id", "decoder_start_token_id", "transformers_version"),
        # They choose how transformers computes the same result.
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
        *("compile_config", "disable_compile", "continuous_batching_config", "renormalize_logits"),
        # They tune speculative decoding, which keeps the model's own distribution.
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_lookbehind", "target_lookbehind", "assistant_early_exit", "speculation_type", "use_mtp"),
        *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
        # They tune beam search, which `num_beams` turns on.
        *("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty"),
    )
)
# These are not supported, and are off at these values.
_OFF_AT: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p"), (1,)),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("output_scores", "output_attentions", "output_hidden_states"), (False,)),
    **dict.fromkeys(("remove_invalid_values", "token_healing", "is_assistant", "synced_gpus"), (False,)),
    "min_length": (0, 1),  # a prompt has at least one token
}
# These are not supported, and are off while they are empty.
_OFF_IF_EMPTY = (
    *("begin_suppress_tokens", "bad_words_ids", "force_words_ids", "constraints", "sequence_bias", "stop_strings"),
    *("logits_processor", "stopping_criteria"),
)
_ONLY_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")

_LOWEST_INTEGERS = {"max_new_tokens": 1, "max_length": 1, "min_new_tokens": 0, "top_k": 0, "seed": 0}
_TOKEN_LISTS = ("eos_token_id", "suppress_tokens")


@runtime_checkable
class Streamer(Protocol):
    """Receives the prompt, then each step's tokens, and at last a call of `end`."""

    def put(self, tokens: object, /) -> None: ...

    def end(self) -> None: ...


@dataclass(frozen=True)
class Options:
    """The supported options of one call."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress_tokens: tuple[int, ...] = ()
    seed: int | None = None
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    streamer: Streamer | None = None
    cache: object = None
    return_dict_in_generate: bool = False
    output_logits: bool = False


_SUPPORTED = frozenset(field.name for field in dataclasses.fields(Options))


def checked(passed: Mapping[str, object], defaults: Mapping[str, object]) -> Options:
    """Combine the caller's options with the model's own, and refuse any that would be ignored. None turns one off."""
    passed = {name.replace("past_key_values", "cache"): value for name, value in passed.items()}
    if passed.get("max_length") is not None:
        passed.setdefault("max_new_tokens", None)
    chosen = {**defaults, **passed}
    if not chosen.get("do_sample"):
        # Nothing reads these then. The caller's own supported ones stay, so that a wrong value is still named.
        for name in _ONLY_FOR_SAMPLING:
            if name not in passed or name not in _SUPPORTED:
                chosen.pop(name, None)
    if "top_k" in chosen and chosen["top_k"] is None:
        chosen["top_k"] = 0
    for name, value in chosen.items():
        if name not in _SUPPORTED and not _changes_nothing(name, value):
            origin = "" if name in passed else f", which the model's configuration sets; pass {name}=None"
            raise InputError(f"generate does not support {name}{origin}")
    values = {name: _value(name, value) for name, value in chosen.items() if name in _SUPPORTED and value is not None}
    options = Options(**values)  # type: ignore[arg-type]  # `_value` has checked each by its name
    if options.do_sample and not options.temperature:
        raise InputError("temperature must be positive; for the likeliest token, pass do_sample=False")
    return options


def _changes_nothing(name: str, value: object) -> bool:
    if value is None or name in _IDLE:
        return True
    if name in _OFF_IF_EMPTY:
        return isinstance(value, Sized) and len(value) == 0
    return isinstance(value, numbers.Real) and value in _OFF_AT.get(name, ())


def _value(name: str, value: object) -> object:
    """Return a supported option's value as the type of its field."""
    if name in (*_TOKEN_LISTS, "pad_token_id") and hasattr(value, "tolist"):
        value = value.tolist()
    if name in _TOKEN_LISTS:
        return tuple(_integer(name, token, 0) for token in (value if isinstance(value, list | tuple) else [value]))
    if name in _LOWEST_INTEGERS or name == "pad_token_id":
        return _integer(name, value, _LOWEST_INTEGERS.get(name))
    if name == "streamer" and not isinstance(value, Streamer):
        raise InputError(f"streamer must have put and end, as those of transformers do; not a {type(value).__name__}")
    default = getattr(Options, name)
    if isinstance(default, bool) and not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return _number(name, value) if isinstance(default, float) else value


def _number(name: str, value: object) -> float:
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if name in ("top_p", "min_p"):
        if not 0 <= number <= 1:
            raise InputError(f"{name} must be from 0 to 1, not {value!r}")
    elif not (0 < number < math.inf or (name == "temperature" and number == 0)):
        raise InputError(f"{name} must be a positive number, not {value!r}")
    return number


def _integer(name: str, value: object, lowest: int | None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        integer = int(value)
        if abs(integer) < 2**63 and (lowest is None or integer >= lowest):
            return integer
    limit = "" if lowest is None else f" of at least {lowest}"
    raise InputError(f"{name} must be an integer{limit}, not {value!r}")
