"""Turns a model's linear layers and convolutions into int8 ones, from calibration inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch.nn import Module

from tilewright.errors import InputError
from tilewright.quantization.batches import InputBatch
from tilewright.quantization.int8 import fitting, observing
from tilewright.quantization.int8.modules import CONVOLUTIONS, float_weight, padding_of, unit_of
from tilewright.quantization.int8.observing import Readers
from tilewright.quantization.int8.savings import LEAST_SAVING, savings
from tilewright.quantization.method import Alternative
from tilewright.quantization.swapping import Unit
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.int8 import MOST_TERMS
from tilewright.search_space.specs import FLOATS


class FixedStepMethod:
    """The fixed-step method calibrates a step for each channel of a tensor. A unit is the layers that read it."""

    def __init__(self, model: Module, layers: Mapping[str, Module]) -> None:
        self._model, self._layers = model, layers
        self._savings: dict[Unit, float] = {}
        self.left_out = {name: reason for name, layer in layers.items() if (reason := _obstacle(layer))}
        self.fallbacks = [self._in_floats]

    def observe(self, batches: Sequence[InputBatch]) -> list[tuple[Readers, float]]:
        """Return the layers that would be faster in int8, with the share of the time that each group saves."""
        names = {layer: name for name, layer in self._layers.items() if name not in self.left_out}
        observed = observing.observe(self._model, names, batches)
        called = {layer for readers in observed for layer in readers.layers}
        for name, layer in self._layers.items():
            if layer not in called:
                self.left_out.setdefault(name, "calibration never called it")
        if not observed:
            name, reason = next(iter(self.left_out.items()))
            raise InputError(f"no layer can be quantised; {name}: {reason}")
        faster = []
        for readers, saving in zip(observed, savings(observed), strict=True):
            if saving >= LEAST_SAVING:
                faster.append((readers, saving))
            else:
                slower = (name for name, layer in self._layers.items() if layer in readers.layers)
                self.left_out |= dict.fromkeys(slower, "int8 would save no time on this CPU")
        return faster

    def fit(self, observation: tuple[Readers, float]) -> Unit:
        readers, saving = observation
        host = next((name for name, module in self._model.named_modules() if module is readers.host), None)
        new_layers = dict(zip(readers.layers, fitting.fit(readers.layers, readers.channels, host), strict=True))
        unit = unit_of({name: new_layers[layer] for name, layer in self._layers.items() if layer in new_layers})
        self._savings[unit] = saving
        return unit

    def _in_floats(self, unit: Unit) -> Alternative:
        saving = self._savings[unit]
        return Alternative(None, saving, f"about {saving:.2%} of the layers' time in floats")


def _obstacle(layer: Module) -> str | None:
    """Return why the layer cannot be int8, or None if it can."""
    weight = float_weight(layer)
    if not weight.is_cpu or dtype_of(weight.dtype) not in FLOATS:
        return f"its weight is {dtype_of(weight.dtype)} on {weight.device}"
    if not (weight.numel() and weight.isfinite().all()):
        return "its weight is empty or not finite"
    if isinstance(layer, CONVOLUTIONS) and padding_of(layer) is None:
        return "its padding is not as many zeros on both sides"
    terms = weight[0].numel()
    return f"a sum of {terms} products could overflow an int32" if terms > MOST_TERMS else None
