"""Turns a model's linear layers and convolutions into int8 ones, from calibration inputs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.frontend.int8 import budget, fitting, observing
from tilewright.frontend.int8.batches import Batch
from tilewright.frontend.int8.modules import CONVOLUTIONS, Unit, padding_of
from tilewright.frontend.swapping import swap, weight_of
from tilewright.ops.reference.error_bounds import gap
from tilewright.search_space.operators.base import FLOATS, dtype_of
from tilewright.search_space.operators.int8 import MOST_TERMS

Module = torch.nn.Module

_HELD_OUT = 4  # one batch in this many
# A layer's own error is measured on as many batches as give this many rows of output, but on no more than four.
_SENSITIVITY_ROWS, _SENSITIVITY_BATCHES = 64, 4


class Calibration:
    """Leaves the model as it is.

    Attributes:
        units: The layers that become int8.
        wide: The others by name, each with the reason.
        checks: The batches to measure the error on. With `max_error`, nothing was fitted to them.
    """

    def __init__(
        self, model: Module, layers: Mapping[str, Module], batches: Sequence[Batch], max_error: float | None, db: Any
    ) -> None:
        self._model, self._layers = model, layers
        self._fitted, self.checks = batches, batches[::_HELD_OUT]
        if max_error is not None:
            if len(batches) < 2:
                raise InputError("max_error needs at least 2 calibration batches, since some are held out to check it")
            self._fitted = [batch for place, batch in enumerate(batches) if place % _HELD_OUT]
        self.wide = {name: reason for name, layer in layers.items() if (reason := _obstacle(layer))}
        names = {layer: name for name, layer in layers.items() if name not in self.wide}
        readers = observing.observe(model, names, self._fitted)
        self.units = list(map(self._unit, readers))
        called = {name for unit in self.units for name in unit.layers}
        self.wide |= {name: "calibration never called it" for name in layers if name not in {*called, *self.wide}}
        if not self.units:
            name, reason = next(iter(self.wide.items()))
            raise InputError(f"no layer can be quantised; {name}: {reason}")
        if max_error is not None:
            self._keep_within(max_error, readers, budget.Savings(db))

    def _unit(self, readers: observing.Readers) -> Unit:
        weights: Any = [
            layer.weight.detach() if isinstance(layer, CONVOLUTIONS) else weight_of(layer) for layer in readers.layers
        ]
        host = next((name for name, module in self._model.named_modules() if module is readers.host), None)
        quantizer, made = fitting.fitted(readers.layers, weights, readers.channels, host)
        new = dict(zip(readers.layers, made, strict=True))
        return Unit(quantizer, {name: new[layer] for name, layer in self._layers.items() if layer in new})

    def _keep_within(self, most: float, readers: Sequence[observing.Readers], savings: budget.Savings) -> None:
        expected = {batch.name: batch.run(self._model) for batch in self.checks}
        few: list[Batch] = []
        for batch in self._fitted[:_SENSITIVITY_BATCHES]:
            if sum(math.prod(expected[each.name].shape[:-1]) for each in few) < _SENSITIVITY_ROWS:
                few.append(batch)
                expected[batch.name] = batch.run(self._model)

        def error_of(places: Collection[int], held_out: bool) -> float:
            batches = self.checks if held_out else few
            with self._trying([self.units[place] for place in places]):
                found = [batch.run(self._model) for batch in batches]
            return relative_change([expected[batch.name] for batch in batches], found)

        saved = [
            sum(savings(layer, each.channels.shapes, len(self._fitted)) for layer in set(unit.layers.values()))
            for unit, each in zip(self.units, readers, strict=True)
        ]
        reasons = budget.widened(saved, error_of, most)
        self.wide |= {name: reasons[place] for place in sorted(reasons) for name in self.units[place].layers}
        self.units = [unit for place, unit in enumerate(self.units) if place not in reasons]

    @contextlib.contextmanager
    def _trying(self, units: Sequence[Unit]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            install(self._model, units, undo)
            yield


def install(model: Module, units: Sequence[Unit], undo: contextlib.ExitStack) -> None:
    for unit in units:
        swap(model, unit.layers, undo)
        for handle in unit.hook(model):
            undo.callback(handle.remove)


def relative_change(before: Sequence[torch.Tensor], after: Sequence[torch.Tensor]) -> float:
    """The norm of the change over that of the outputs. An infinity, as of a masked score, must stay one."""
    change = sum(float(gap(a, b).square_().sum()) for a, b in zip(before, after, strict=True))
    size = sum(float(a.double().nan_to_num(0, 0, 0).square_().sum()) for a in before)
    return change and ((change / size) ** 0.5 if size else math.inf)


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
