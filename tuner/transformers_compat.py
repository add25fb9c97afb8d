"""This module imports transformers and its companions on demand, and builds its models from their settings.

No code that comes with a model is run, and nothing in transformers is patched.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import textwrap
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, NoReturn

import torch

from tilewright.errors import InputError

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

_SUMMARY_CHARACTERS = 400


def _refuse_save_pretrained(*args: object, **kwargs: object) -> NoReturn:
    """Raise the error for `save_pretrained`. Pickled models name this function."""
    raise InputError(
        "the model has a low-bit layer, which from_pretrained cannot load; "
        "use tilewright.save_quantized and tilewright.load_quantized"
    )


class RefusesSavePretrained:
    """This is a base class for layers that `from_pretrained` would replace by float ones with random weights.

    `save_pretrained` has no hook for refusing a model. But before it writes any weights, it asks every module for the
    names of its tied weights, which nothing else asks of a layer. So the layer refuses there, whichever model holds it.
    """

    _tied_weights_keys = SimpleNamespace(keys=_refuse_save_pretrained)


def guard_save_pretrained(model: torch.nn.Module, undo: contextlib.ExitStack) -> None:
    """Make each transformers model in `model` that holds such a layer refuse before it writes anything.

    By the time that a layer refuses, config.json has been replaced. In the folder of a quantised checkpoint, the new
    one would lack the `quantization_config` without which the weights cannot be read.
    """
    model_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for module in model.modules():
        is_unguarded = isinstance(module, model_class) and "save_pretrained" not in vars(module)
        if is_unguarded and any(isinstance(layer, RefusesSavePretrained) for layer in module.modules()):
            vars(module)["save_pretrained"] = _refuse_save_pretrained
            undo.callback(delattr, module, "save_pretrained")


def optional(name: str) -> ModuleType:
    """Import a package that comes with the extra `models`, or raise an error that says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"this needs the package {name}: install Tilewright with its extra 'models'") from None


def skeleton(settings: Mapping[str, object]) -> PreTrainedModel:
    """Build the model for a configuration, with parameters that have no memory yet."""
    refuse_own_code(settings)
    transformers = optional("transformers")
    # Settings such as attn_implementation are dropped, since they may name code to download.
    kept_settings = {
        key: value for key, value in settings.items() if key != "quantization_config" and "_implementation" not in key
    }

    def without_memory(_: torch.nn.Module, __: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    try:
        config = transformers.AutoConfig.for_model(**kept_settings)
        with torch.nn.modules.module.register_module_parameter_registration_hook(without_memory):  # type: ignore[arg-type]
            return declared_class(config)._from_config(config, dtype=torch.float32).eval()
    except InputError:
        raise
    except Exception as error:  # transformers checks a configuration in many ways
        raise InputError(f"transformers cannot build a model from the configuration: {summary(error)}") from None


def refuse_own_code(settings: Mapping[str, object]) -> None:
    """Refuse a configuration that names code of its own. Such code may differ from a stock class of the same name."""
    if classes := settings.get("auto_map"):
        named = ", ".join(sorted(set(map(str, classes.values())))) if isinstance(classes, dict) else classes
        raise InputError(
            f"its auto_map names code of its own ({named}), which is never run; "
            "if transformers' own class computes the same, remove auto_map from config.json in a copy"
        )


def declared_class(config: PretrainedConfig) -> type[PreTrainedModel]:
    """Return the class that a configuration's `architectures` names, or that of `AutoModel` if it names none."""
    transformers = optional("transformers")
    if not config.architectures:
        # timm declares a head by its number of classes.
        has_timm_head = config.model_type == "timm_wrapper" and config.num_labels
        default_class: type[PreTrainedModel] = (
            transformers.TimmWrapperForImageClassification
            if has_timm_head
            else transformers.MODEL_MAPPING[type(config)]
        )
        return default_class
    name = config.architectures[0]
    model_class = getattr(transformers, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        raise InputError(
            f"its architectures names {name}, a class that transformers {transformers.__version__} does not have; "
            "correct that name, or make the model in Python"
        )
    return model_class


def summary(error: Exception) -> str:
    """Return the start of another library's message on one line. Its advice often follows its first line."""
    return textwrap.shorten(str(error), _SUMMARY_CHARACTERS, placeholder=" …") or type(error).__name__
