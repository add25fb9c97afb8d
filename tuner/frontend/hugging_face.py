"""Models of the transformers library, by name, folder or configuration. No code that comes with one is run."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from tilewright.errors import InputError

_AUDIO_SAMPLES = 80_000  # five seconds at 16 kHz


def optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"this needs the package {name}: install Tilewright with its extra 'models'") from None


def skeleton(settings: Mapping[str, Any]) -> Any:
    """The model for a configuration, with parameters that have no memory yet."""
    transformers = optional("transformers")
    # The name of an attention may be that of code to download.
    kept = {k: v for k, v in settings.items() if k != "quantization_config" and "_implementation" not in k}

    def without_memory(_: Any, __: str, parameter: Any) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    try:
        config = transformers.AutoConfig.for_model(**kept)
        with torch.nn.modules.module.register_module_parameter_registration_hook(without_memory):
            return _class_of(config)._from_config(config, dtype=torch.float32).eval()
    except Exception as error:  # it checks a configuration in many ways
        raise InputError(f"transformers cannot build a model from the configuration: {_first_line(error)}") from None


def pretrained(name: str, dtype: torch.dtype, head: bool = True) -> Any:
    """Without its `head`, it is what `AutoModel` loads."""
    transformers = optional("transformers")
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = _class_of(config) if head else transformers.MODEL_MAPPING[type(config)]
        return kind.from_pretrained(name, dtype=dtype, trust_remote_code=False).eval()
    except Exception as error:
        raise InputError(f"cannot load the model {name!r}: {_first_line(error)}") from None


def preprocessor(name: str, model: Any) -> Any:
    """Its tokenizer or feature extractor, or None if the model comes without one, or with one that needs more
    packages."""
    transformers = optional("transformers")
    kinds = {"input_ids": "AutoTokenizer", "pixel_values": "AutoImageProcessor"}
    try:
        kind = getattr(transformers, kinds.get(model.main_input_name, "AutoFeatureExtractor"))
        path = Path(name)
        source = (path.parent, {"gguf_file": path.name}) if path.is_file() else (name, {})
        found = kind.from_pretrained(source[0], trust_remote_code=False, **source[1])
        # Where there are no files, transformers makes a tokenizer of special tokens alone.
        return None if hasattr(found, "all_special_ids") and len(found) <= len(found.all_special_ids) else found
    except Exception:
        return None


def example_inputs(
    model: Any, length: int, names: Collection[str] | None = None, side: Any = None
) -> dict[str, torch.Tensor]:
    """Random inputs for a batch of one. `names` are those that its tokenizer gives, and `side` is that of an image."""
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


def _class_of(config: Any) -> Any:
    transformers = optional("transformers")
    found = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    return transformers.MODEL_MAPPING[type(config)]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
