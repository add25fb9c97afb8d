"""Turns a model's linear layers and convolutions into int8 ones, from calibration inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.quantization.calibration.budget import Budget
from tilewright.quantization.int8 import fitting, observing
from tilewright.quantization.int8.modules import CONVOLUTIONS, Unit, padding_of
from tilewright.quantization.int8.savings import LEAST_SAVING, savings
from tilewright.quantization.plain_layers import swap, weight_of
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.int8 import MOST_TERMS
from tilewright.search_space.specs import FLOATS

Module = torch.nn.Module

_NO_SAVING = "int8 would save no time on this CPU"


def calibrated(model: Module, layers: Mapping[str, Module], budget: Budget) -> tuple[list[Unit], dict[str, str]]:
    """Return the layers that become int8, and the others by name, each with the reason. The model is left as it is."""
    wide = {name: reason for name, layer in layers.items() if (reason := _obstacle(layer))}
    names = {layer: name for name, layer in layers.items() if name not in wide}
    observed = observing.observe(model, names, budget.fitted)
    called = {layer for readers in observed for layer in readers.layers}
    for name in (name for name, layer in layers.items() if layer not in called):
        wide.setdefault(name, "calibration never called it")
    if not observed:
        name, reason = next(iter(wide.items()))
        raise InputError(f"no layer can be quantised; {name}: {reason}")

    units, saved = [], []
    for readers, saving in zip(observed, savings(observed), strict=True):
        if saving >= LEAST_SAVING:
            units.append(_unit(model, layers, readers))
            saved.append(saving)
        else:
            wide |= {name: _NO_SAVING for name, layer in layers.items() if layer in readers.layers}

    def install_some(places: Collection[int], undo: contextlib.ExitStack) -> None:
        install(model, [units[place] for place in places], undo)

    reasons = budget.widened(install_some, saved, lambda share: f"about {share:.2%} of the layers' time in floats")
    wide |= {name: reason for place, reason in reasons.items() for name in units[place].layers}
    kept = [unit for place, unit in enumerate(units) if place not in reasons]
    return kept, {name: wide[name] for name in layers if name in wide}


def _unit(model: Module, layers: Mapping[str, Module], readers: observing.Readers) -> Unit:
    weights: Any = [
        layer.weight.detach() if isinstance(layer, CONVOLUTIONS) else weight_of(layer) for layer in readers.layers
    ]
    host = next((name for name, module in model.named_modules() if module is readers.host), None)
    quantizer, made = fitting.fitted(readers.layers, weights, readers.channels, host)
    new = dict(zip(readers.layers, made, strict=True))
    return Unit(quantizer, {name: new[layer] for name, layer in layers.items() if layer in new})


def install(model: Module, units: Sequence[Unit], undo: contextlib.ExitStack) -> None:
    for unit in units:
        swap(model, unit.layers, undo)
        for handle in unit.hook(model):
            undo.callback(handle.remove)


def _obstacle(layer: Any) -> str | None:
    weight = layer.weight.detach()
    if not weight.is_cpu or dtype_of(weight.dtype) not in FLOATS:
        return f"its weight is {dtype_of(weight.dtype)} on {weight.device}"
    if not (weight.numel() and weight.isfinite().all()):
        return "its weight is empty or not finite"
    if isinstance(layer, CONVOLUTIONS) and padding_of(layer) is None:
        return "its padding is not as many zeros on both sides"
    terms = (weight if isinstance(layer, CONVOLUTIONS) else weight_of(layer))[0].numel()  # type: ignore[index]
    return f"a sum of {terms} products could overflow an int32" if terms > MOST_TERMS else None
