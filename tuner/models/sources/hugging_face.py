"""The classes of transformers' models, and example inputs for them. No code that comes with a model is run."""

from __future__ import annotations

import importlib
import inspect
import sys
import textwrap
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tilewright.errors import InputError

_AUDIO_SAMPLES = 80_000  # five seconds at 16 kHz
_SUMMARY_CHARACTERS = 400


def optional(name: str) -> Any:
    """Import a package of the extra `models`."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"this needs the package {name}: install Tilewright with its extra 'models'") from None


def skeleton(settings: Mapping[str, Any]) -> Any:
    """Build the model for a configuration, with parameters that have no memory yet."""
    refuse_own_code(settings)
    transformers = optional("transformers")
    # The name of an attention may be that of code to download.
    kept = {k: v for k, v in settings.items() if k != "quantization_config" and "_implementation" not in k}

    def without_memory(_: Any, __: str, parameter: Any) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    try:
        config = transformers.AutoConfig.for_model(**kept)
        with torch.nn.modules.module.register_module_parameter_registration_hook(without_memory):
            return declared_class(config)._from_config(config, dtype=torch.float32).eval()
    except InputError:
        raise
    except Exception as error:  # it checks a configuration in many ways
        raise InputError(f"transformers cannot build a model from the configuration: {summary(error)}") from None


def refuse_own_code(settings: Mapping[str, Any]) -> None:
    """Refuse a configuration that names code of its own. Such code may differ from a stock class of the same name."""
    if classes := settings.get("auto_map"):
        named = ", ".join(sorted(set(map(str, classes.values())))) if isinstance(classes, dict) else classes
        raise InputError(
            f"its auto_map names code of its own ({named}), which is never run; "
            "if transformers' own class computes the same, remove auto_map from config.json in a copy"
        )


def declared_class(config: Any) -> Any:
    """Return the class that a configuration's `architectures` names, or that of `AutoModel` if it names none."""
    transformers = optional("transformers")
    if not config.architectures:
        if config.model_type == "timm_wrapper" and config.num_labels:  # timm declares a head by its number of classes
            return transformers.TimmWrapperForImageClassification
        return transformers.MODEL_MAPPING[type(config)]
    name = config.architectures[0]
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise InputError(
            f"its architectures names {name}, a class that transformers {transformers.__version__} does not have; "
            "correct that name, or make the model in Python"
        )
    return found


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


def summary(error: Exception) -> str:
    """Return the start of another library's message on one line. Its advice often follows its first line."""
    return textwrap.shorten(str(error), _SUMMARY_CHARACTERS, placeholder=" …") or type(error).__name__
