"""The options of a saved model's `generate`, under transformers' names and with its defaults."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.errors import InputError

# Those of transformers that are not supported, at the values that turn them off.
_OFF = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "length_penalty"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "diversity_penalty"), 0),
    **dict.fromkeys(("early_stopping", "output_scores", "output_attentions", "output_hidden_states"), False),
    "use_cache": True,
}
# In a model's configuration, these change no token.
_IDLE = ("bos_token_id", "transformers_version", "use_cache", "cache_implementation", "decoder_start_token_id")
_COUNTS = {"max_new_tokens": 1, "max_length": 1, "min_new_tokens": 0, "top_k": 0, "seed": 0, "pad_token_id": -(2**63)}


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    streamer: Any = None
    cache: Any = None
    return_dict_in_generate: bool = False
    output_logits: bool = False


def defaults_of(configuration: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in configuration.items() if name not in _IDLE and not name.startswith("_")}


def checked(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
    """None turns an option off."""
    given = {name.replace("past_key_values", "cache"): value for name, value in given.items()}
    if given.get("max_length") is not None:
        given.setdefault("max_new_tokens", None)
    known, chosen = {field.name for field in dataclasses.fields(Options)}, {**defaults, **given}
    chosen |= {"top_k": 0} if chosen.get("top_k", 0) is None else {}
    for name, value in chosen.items():
        off = value is None or (isinstance(value, numbers.Real) and name in _OFF and value == _OFF[name])
        if name not in known and not off:
            origin = "" if name in given else f", which the model's configuration sets; pass {name}=None"
            raise InputError(f"generate does not support {name}{origin}")
    own = {name: _value(name, value) for name, value in chosen.items() if name in known and value is not None}
    if (options := Options(**own)).do_sample and not options.temperature:
        raise InputError("temperature must be positive; for the likeliest token, pass do_sample=False")
    return options


def _value(name: str, value: Any) -> Any:
    value = value.tolist() if name.endswith("token_id") and hasattr(value, "tolist") else value
    if name == "eos_token_id":
        return tuple(_count(name, each, 0) for each in (value if isinstance(value, list | tuple) else [value]))
    if name in _COUNTS:
        return _count(name, value, _COUNTS[name])
    if name == "streamer" and not (hasattr(value, "put") and hasattr(value, "end")):
        raise InputError(f"streamer must have put and end, as those of transformers do; not a {type(value).__name__}")
    kind = type(getattr(Options, name))
    if kind is bool and not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    if kind is float:
        real, share = isinstance(value, numbers.Real) and not isinstance(value, bool), name.endswith("_p")
        if not (real and 0 <= value < math.inf and (value <= 1 if share else value or name == "temperature")):
            raise InputError(f"{name} must be {'from 0 to 1' if share else 'a positive number'}, not {value!r}")
        return float(value)
    return value


def _count(name: str, value: Any, lowest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not lowest <= int(value) < 2**63:
        raise InputError(f"{name} must be an integer{f' of at least {lowest}' * (lowest >= 0)}, not {value!r}")
    return int(value)
