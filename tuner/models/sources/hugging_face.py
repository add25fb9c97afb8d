"""This module tells the kinds of transformers' models apart, and makes example inputs for them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch

from tilewright.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_AUDIO_SAMPLES = 80_000  # five seconds at 16 kHz


def example_inputs(
    model: PreTrainedModel,
    length: int,
    input_names: Collection[str] | None = None,
    image_size: int | Sequence[int] | None = None,
) -> dict[str, torch.Tensor]:
    """Make seeded random inputs for a batch of one text, image or recording.

    Args:
        length: The number of tokens in a text, if the model has that many positions.
        input_names: The inputs that the model's tokenizer gives.
        image_size: The side of an image, or its height and width. By default, the configuration gives it.
    """
    config, input_name, generator = model.config, model.main_input_name, torch.Generator().manual_seed(0)
    if input_name == "input_ids":
        length = min(length, getattr(config, "max_position_embeddings", None) or length)
        ids = torch.randint(min(config.get_text_config().vocab_size, 1000), (1, length), generator=generator)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if input_names is None:
            has_token_types = getattr(config, "type_vocab_size", 0) > 1
        else:
            has_token_types = "token_type_ids" in input_names
        if has_token_types and "token_type_ids" in inspect.signature(model.forward).parameters:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        return inputs
    if input_name == "pixel_values":
        size = getattr(config, "image_size", 224) if image_size is None else image_size
        height_and_width = size if isinstance(size, list | tuple) else (size, size)
        shape = (1, getattr(config, "num_channels", 3), *height_and_width)
    elif input_name == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
    elif input_name == "input_values":
        shape = (1, _AUDIO_SAMPLES)
    else:
        raise InputError(
            f"cannot make up {input_name} for {type(model).__name__}; give real inputs to tilewright.tune_model"
        )
    return {input_name: torch.randn(shape, generator=generator).to(model.dtype)}


def generates(model: object) -> bool:
    """Tell whether the model is a causal language model of transformers. This never imports transformers."""
    base_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base_class is None or not isinstance(model, base_class):
        return False
    return bool(model.can_generate() and not model.config.is_encoder_decoder)


def needs_decoder_inputs(model: PreTrainedModel) -> bool:
    """Tell whether the model has an encoder, and a decoder that needs tokens of its own.

    An object detector has a decoder too, but that one takes no tokens.
    """
    if not model.config.is_encoder_decoder or "decoder_input_ids" not in inspect.signature(model.forward).parameters:
        return False
    return bool(model.can_generate() or model is model.base_model)


def is_sentence_model(model: object) -> bool:
    """Tell whether the model is a `SentenceTransformer` or a `CrossEncoder`, without importing their library."""
    library = sys.modules.get("sentence_transformers")
    return library is not None and isinstance(model, library.SentenceTransformer | library.CrossEncoder)
