"""Stores and restores the int8 layers of a calibrated model. Their tensors are those of the state dict."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.nn import Module

from tilewright.errors import InputError
from tilewright.quantization.checkpoints.checkpoint import StoredUnit
from tilewright.quantization.int8.modules import (
    CONVOLUTIONS,
    Int8Layer,
    Quantizer,
    channel_shape,
    float_weight,
    unit_of,
)
from tilewright.quantization.plain_layers import weight_of
from tilewright.quantization.swapping import Unit
from tilewright.search_space.arguments import dtype_of, one_of
from tilewright.search_space.specs import FLOATS


def stored_units(modules: Mapping[str, Module]) -> list[StoredUnit]:
    """Describe the int8 layers among a model's named modules, grouped by the quantizer that they share."""
    units: dict[Quantizer, dict[str, str]] = {}
    for name, module in modules.items():
        if name and isinstance(module, Int8Layer):
            units.setdefault(module.quantizer, {})[name] = dtype_of(module.float_dtype)
    return [StoredUnit(host=quantizer.host, layers=layers) for quantizer, layers in units.items()]


def take_unit(stored: StoredUnit, tensors: dict[str, torch.Tensor], model: Module, dtype: torch.dtype | None) -> Unit:
    """Make a unit's layers, and remove their tensors from `tensors`. The model is left as it is."""

    def take(key: str, shape: tuple[int, ...], wanted: torch.dtype = torch.float32) -> torch.Tensor:
        if (tensor := tensors.pop(key, None)) is None:
            raise InputError(f"{key} is missing")
        if (tensor.shape, tensor.dtype) != (shape, wanted):
            raise InputError(f"{key} is {tensor.dtype} {tuple(tensor.shape)}, and the model needs {wanted} {shape}")
        return tensor.clone()

    quantizer, layers = None, {}
    if stored["host"] is not None:
        _module(model, stored["host"])
    for name, stored_dtype in stored["layers"].items():
        old = _module(model, name)
        if type(old) not in CONVOLUTIONS and weight_of(old) is None:
            raise InputError(f"{name} is a {type(old).__name__} in the model, not a float linear layer or convolution")
        weight = float_weight(old)
        input_shape = _vector_shape(weight, weight.shape[1] * getattr(old, "groups", 1))
        multiplier, offset = (take(f"{name}.quantizer.{key}", input_shape) for key in ("multiplier", "offset"))
        quantizer = quantizer or Quantizer(multiplier, offset, stored["host"])
        codes = take(f"{name}.codes", tuple(weight.shape), torch.int8)
        scale, shift = (take(f"{name}.{key}", _vector_shape(weight, len(weight))) for key in ("scale", "shift"))
        layers[name] = Int8Layer(old, quantizer, codes, scale, shift)
        layers[name].float_dtype = dtype or getattr(torch, one_of("dtype", stored_dtype, FLOATS))
    if not layers:
        raise InputError("it lists a quantizer with no layer")
    return unit_of(layers)


def _vector_shape(weight: torch.Tensor, channels: int) -> tuple[int, ...]:
    return tuple(channels if extent < 0 else extent for extent in channel_shape(weight))


def _module(model: Module, name: str) -> Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise InputError(f"the model has no module {name}") from None
