"""The layers of a calibrated model in our own checkpoint. Their tensors are those of the state dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.quantization.int8.modules import CONVOLUTIONS, Int8Layer, Quantizer, Unit, channel_shape
from tilewright.quantization.plain_layers import weight_of
from tilewright.search_space.arguments import dtype_of, one_of
from tilewright.search_space.specs import FLOATS

Module = torch.nn.Module


def described(model: Module) -> list[dict[str, Any]]:
    """For each quantizer, its host and the float dtype of each layer that shares it."""
    units: dict[Quantizer, dict[str, str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if name and isinstance(module, Int8Layer):
            units.setdefault(module.quantizer, {})[name] = dtype_of(module.float_dtype)
    return [{"host": quantizer.host, "layers": layers} for quantizer, layers in units.items()]


def take_unit(entry: Mapping[str, Any], tensors: dict[str, torch.Tensor], model: Module, dtype: Any) -> Unit:
    """Its tensors leave `tensors`. The model is left as it is."""

    def take(key: str, shape: tuple[int, ...], wanted: torch.dtype = torch.float32) -> torch.Tensor:
        if (found := tensors.pop(key, None)) is None:
            raise InputError(f"{key} is missing")
        if (found.shape, found.dtype) != (shape, wanted):
            raise InputError(f"{key} is {found.dtype} {tuple(found.shape)}, and the model needs {wanted} {shape}")
        return found.clone()

    quantizer, layers = None, {}
    if entry["host"] is not None:
        _module(model, entry["host"])
    for name, own_dtype in entry["layers"].items():
        old = _module(model, name)
        if (weight := old.weight if type(old) in CONVOLUTIONS else weight_of(old)) is None:
            raise InputError(f"{name} is a {type(old).__name__} in the model, not a float linear layer or convolution")
        counts = weight.shape[1] * getattr(old, "groups", 1), len(weight)
        inputs, outputs = (tuple(count if n < 0 else n for n in channel_shape(weight)) for count in counts)
        multiplier, offset = (take(f"{name}.quantizer.{key}", inputs) for key in ("multiplier", "offset"))
        quantizer = quantizer or Quantizer(multiplier, offset, entry["host"])
        vectors = (take(f"{name}.{key}", outputs) for key in ("scale", "shift"))
        layers[name] = Int8Layer(old, quantizer, take(f"{name}.codes", tuple(weight.shape), torch.int8), *vectors)
        layers[name].float_dtype = dtype or getattr(torch, one_of("dtype", own_dtype, FLOATS))
    if quantizer is None:
        raise InputError("it lists a quantizer with no layer")
    return Unit(quantizer, layers)


def _module(model: Module, name: str) -> Any:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise InputError(f"the model has no module {name}") from None
