"""Makes a model's low-bit layers, with calibration inputs or without."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.weights import compensating, rounding
from tilewright.quantization.calibration.batches import Batch
from tilewright.quantization.calibration.budget import Budget
from tilewright.quantization.plain_layers import swap, weight_of
from tilewright.quantization.quantized_embedding import QuantizedEmbedding, scale_of
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.search_space.weight_formats import WeightFormat

Module = torch.nn.Module

# The inputs' moments take k² floats for each layer. The model is run once for each set of layers that fit in this.
_MOMENT_BYTES = 2 << 30


def replacement(
    layer: Module, weight: QuantizedWeight, bias: Any, dtype: Any, activations: str | None, db: Any
) -> QuantizedLinear:
    made = QuantizedLinear(weight, bias, activations=activations, dtype=dtype, db=db, fallback=True)
    return made.train(layer.training)


def low_bit(
    model: Module, layers: Mapping[str, Module], form: WeightFormat, budget: Budget | None, activations: Any, db: Any
) -> tuple[dict[str, Module], dict[str, str]]:
    """The new layers by name, and why each that lacks the format does. It leaves the model as it is."""
    names = {layer: name for name, layer in reversed([*layers.items()])}
    plain = functools.partial(_made, names, activations, db)
    moments = _moments(model, names, budget.fitted) if budget else ((layer, None) for layer in names)
    made: dict[Module, Module] = {layer: plain(layer, form, own) for layer, own in moments}
    wide: dict[Module, str] = {}

    def chooser(units: Sequence[Module], narrow: Mapping[Module, Module], others: Mapping[Module, Module]) -> Any:
        def install(places: Collection[int], undo: contextlib.ExitStack) -> None:
            chosen = {**others, **{units[place]: narrow[units[place]] for place in places}}
            swap(model, {name: chosen[layer] for name, layer in layers.items() if layer in chosen}, undo)

        return install

    def widen(budget: Budget, wider: Mapping[Module, Module], what: str) -> None:
        """A decoding step takes as long as its weights take to read, so bytes stand for time."""
        units = list(made)
        saved = [max(_bytes(wider.get(layer, layer)) - _bytes(made[layer]), 1) for layer in units]
        for place, reason in budget.widened(chooser(units, made, wider), saved, _megabytes).items():
            wide[layer := units[place]] = f"it is {what}; {reason}"
            made.pop(layer)
            made.update({layer: wider[layer]} if wider else {})

    if budget and budget.most is not None:
        if form.codes.bits < 8:
            eight = WeightFormat("int8", form.group_size, scale_dtype=form.scale_dtype)
            widen(budget, {layer: plain(layer, eight, None) for layer in made}, "int8")
        widen(budget, {}, "float")
    new: dict[str, Module] = {name: made[layer] for name, layer in layers.items() if layer in made}
    return new, {name: wide[layer] for name, layer in layers.items() if layer in wide}


def shared_tables(model: Any, wanted: Any, layers: WeightFormat, activations: Any, db: Any) -> dict[str, Module]:
    """The low-bit embedding by its name, and a head that shares its weight. Their rows are rounded each for itself,
    since what compensates a head's errors would spoil them as embeddings."""
    if not hasattr(model, "get_input_embeddings") or isinstance(model.get_input_embeddings(), QuantizedEmbedding):
        raise InputError("embeddings is for a model of transformers whose token embeddings are floats")
    old, names = model.get_input_embeddings(), {module: name for name, module in model.named_modules()}
    scale, head = scale_of(old), model.get_output_embeddings()
    tied = head is not None and weight_of(head) is not None and head.weight is old.weight
    table = head if tied else torch.nn.Linear(1, 1, bias=False, device="meta").train(old.training)
    table.weight = old.weight
    if not isinstance(wanted, WeightFormat):
        wanted = WeightFormat(wanted, layers.group_size, scale_dtype=layers.scale_dtype)
    made = _made({table: names[old]}, activations if tied else None, db, table, wanted, None)
    return {names[old]: QuantizedEmbedding(made, scale, tied=tied), **({names[head]: made} if tied else {})}


def _made(
    names: Mapping[Module, str], activations: Any, db: Any, layer: Module, form: WeightFormat, moments: Any
) -> QuantizedLinear:
    weight: Any = weight_of(layer)
    try:
        if moments is not None:
            found = compensating.quantize(weight.cpu(), form, moments)
        else:  # at 8 bits, clipping gains nothing
            found = rounding.quantize(weight, form, torch.ones(weight.shape[1]) if form.codes.bits < 8 else None)
        return replacement(layer, QuantizedWeight(**found), getattr(layer, "bias", None), weight.dtype, activations, db)
    except InputError as error:
        raise InputError(f"{names[layer]}: {error}") from None


def _moments(model: Module, names: Mapping[Module, str], batches: Sequence[Batch]) -> Iterator[tuple[Module, Any]]:
    """Each layer with the sum of x·xᵀ over its inputs, or with None if it was never called."""
    left = {layer: weight.shape[1] for layer in names if (weight := weight_of(layer)) is not None}
    while left:
        sums: dict[Module, Any] = {}
        while left and sum(4 * k * k for k in sums.values()) < _MOMENT_BYTES:
            layer, sums[layer] = left.popitem()
        sums = dict.fromkeys(sums)
        for batch in batches:
            with contextlib.ExitStack() as hooks:
                for layer in sums:
                    hooks.enter_context(layer.register_forward_pre_hook(_adder(sums, names, batch), with_kwargs=True))
                batch.run(model)
        while sums:
            yield sums.popitem()


def _adder(sums: dict[Module, Any], names: Mapping[Module, str], batch: Batch) -> Callable[..., None]:
    def add(layer: Module, args: Any, kwargs: Any) -> None:
        x = (*args, *kwargs.values())[0]
        if not x.isfinite().all():
            raise InputError(f"on {batch.name}, the input of {names[layer]} is not finite")
        rows = x.reshape(-1, x.shape[-1]).float().cpu()
        with torch.autocast("cpu", enabled=False):
            sums[layer] = rows.T @ rows if sums[layer] is None else sums[layer].addmm_(rows.T, rows)

    return add


def _bytes(layer: Module) -> int:
    if isinstance(layer, QuantizedLinear):
        return layer.low_bit_weight.unpack().nbytes
    return layer.get_parameter("weight").nbytes


def _megabytes(count: float) -> str:
    return f"{count / 1e6:.3g} MB"
