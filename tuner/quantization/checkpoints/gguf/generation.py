"""The settings for `generate` that a GGUF file gives, under transformers' names."""

from __future__ import annotations

from tilewright.errors import InputError
from tilewright.quantization.checkpoints.gguf.metadata import Metadata
from tilewright.quantization.checkpoints.gguf.vocabulary import Vocabulary

Settings = dict[str, bool | int | float | list[int] | None]


def generation_settings(metadata: Metadata, vocabulary: Vocabulary) -> Settings:
    """Return the contents of a `generation_config.json` for the file."""
    settings: Settings = {
        "bos_token_id": vocabulary.roles.get("bos"),
        "eos_token_id": vocabulary.ends or None,
        "pad_token_id": vocabulary.roles.get("padding"),
    }
    suppressed = metadata.items("tokenizer.ggml.suppress_tokens", int)
    if suppressed := [token for token in suppressed if 0 <= token < len(vocabulary.spellings)]:
        settings["suppress_tokens"] = suppressed
    keys = metadata.under("general.sampling")
    settings |= _sampling(keys) | _penalty(keys)
    keys.accept("mirostat", 0)
    keys.accept("xtc_probability", 0)
    keys.ignore("mirostat_tau", "mirostat_eta", "xtc_threshold")  # they tune the two samplers that are off
    keys.refuse_the_rest()
    return settings


def _sampling(keys: Metadata) -> Settings:
    """Return the sampler's settings. A file that has any of them asks for sampling, unless its temperature is 0."""
    settings: Settings = {}
    if "top_k" in keys:
        settings["top_k"] = max(keys.get("top_k", 0), 0)
    for name in ("top_p", "min_p"):
        if name in keys:
            settings[name] = share = _decimal(keys.get(name, 0.0))
            if not 0 <= share <= 1:
                raise InputError(f"{keys.prefix}{name} must be from 0 to 1, not {share}")
    if "temp" in keys:
        if keys.get("temp", 1.0) <= 0:
            return {}
        settings["temperature"] = _decimal(keys.positive("temp"))
    return settings | {"do_sample": True} if settings else {}


def _penalty(keys: Metadata) -> Settings:
    """Return the penalty for repeating a token. It covers the whole text, which the file calls a window of -1."""
    penalty = _decimal(keys.positive("penalty_repeat", 1.0))
    if keys.get("penalty_last_n", -1) == 0 or penalty == 1:
        return {}
    keys.accept("penalty_last_n", -1)
    return {"repetition_penalty": penalty}


def _decimal(value: float) -> float:
    """Return the short decimal that the file has rounded to float32."""
    return float(f"{value:.7g}")
