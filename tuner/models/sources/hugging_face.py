"""Tells the kinds of transformers' models apart, and makes example inputs for them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Collection
from typing import Any

import torch

from tilewright.errors import InputError

_AUDIO_SAMPLES = 80_000  # five seconds at 16 kHz


def example_inputs(
    model: Any, length: int, names: Collection[str] | None = None, side: Any = None
) -> dict[str, torch.Tensor]:
    """Make random inputs for a batch of one.

    Args:
        names: The inputs that the model's tokenizer gives.
        side: The side of an image, or its height and width. Default: the configuration's.
    """
    config, kind, generator = model.config, model.main_input_name, torch.Generator().manual_seed(0)
    if kind == "input_ids":
        length = min(length, getattr(config, "max_position_embeddings", None) or length)
        ids = torch.randint(min(config.get_text_config().vocab_size, 1000), (1, length), generator=generator)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        typed = getattr(config, "type_vocab_size", 0) > 1 if names is None else "token_type_ids" in names
        if typed and "token_type_ids" in inspect.signature(model.forward).parameters:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        return inputs
    if kind == "pixel_values":
        side = getattr(config, "image_size", 224) if side is None else side
        shape = (1, getattr(config, "num_channels", 3), *(side if isinstance(side, list | tuple) else (side, side)))
    elif kind == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
    elif kind == "input_values":
        shape = (1, _AUDIO_SAMPLES)
    else:
        raise InputError(f"cannot make up {kind} for {type(model).__name__}; give real inputs to tilewright.tune_model")
    return {kind: torch.randn(shape, generator=generator).to(model.dtype)}


def generates(model: Any) -> bool:
    """Whether it is a causal language model."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    known: Any = isinstance(model, kind) and model
    return bool(known and known.can_generate() and not known.config.is_encoder_decoder)


def needs_decoder_inputs(model: Any) -> bool:
    """Whether it is an encoder and a decoder that takes tokens of its own. A detector's decoder takes none."""
    if not model.config.is_encoder_decoder or "decoder_input_ids" not in inspect.signature(model.forward).parameters:
        return False
    return bool(model.can_generate() or model is model.base_model)


def is_sentence_model(model: Any) -> bool:
    """Whether it is a `SentenceTransformer` or a `CrossEncoder`."""
    library = sys.modules.get("sentence_transformers")
    return library is not None and isinstance(model, library.SentenceTransformer | library.CrossEncoder)
