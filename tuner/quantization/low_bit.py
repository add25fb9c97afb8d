"""Makes low-bit linear layers and embeddings, with calibration inputs or without."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.errors import InputError
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.weights import gptq, rounding
from tilewright.quantization.batches import InputBatch
from tilewright.quantization.method import Alternative
from tilewright.quantization.plain_layers import weight_of
from tilewright.quantization.quantized_embedding import QuantizedEmbedding, scale_of
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.quantization.recipe import Recipe, in_same_groups
from tilewright.quantization.swapping import Unit
from tilewright.search_space.weight_formats import WeightFormat

DatabasePath = str | os.PathLike[str] | None

# The inputs' moments take k² floats for each layer. The model is run once for each set of layers that fit in this.
_MOMENT_BYTES = 2 << 30


class LayerMoments(NamedTuple):
    """A float layer with the sum of x·xᵀ over its inputs, which is None if no input was seen."""

    layer: Module
    moments: Tensor | None


class LowBitMethod:
    """The low-bit method rounds each linear layer's weight by itself, so a unit is one layer.

    With calibration inputs, the weights are rounded so that their errors cancel on such inputs.
    """

    def __init__(self, model: Module, layers: Mapping[str, Module], recipe: Recipe, db: DatabasePath) -> None:
        self._model, self._layers, self._recipe, self._db = model, layers, recipe, db
        self._names: dict[Module, list[str]] = {}
        for name, layer in reversed([*layers.items()]):
            self._names.setdefault(layer, []).insert(0, name)
        self.left_out: Mapping[str, str] = {}
        self.fallbacks = [self._in_int8, self._in_floats] if recipe.weights.codes.bits < 8 else [self._in_floats]

    def observe(self, batches: Sequence[InputBatch]) -> Iterator[LayerMoments]:
        """Yield each layer with its moments. Only those of a few layers are held at a time."""
        if not batches:
            yield from (LayerMoments(layer, None) for layer in self._names)
            return
        remaining = list(self._names)
        while remaining:
            sums: dict[Module, Tensor | None] = {}
            moment_bytes = 0
            while remaining and moment_bytes < _MOMENT_BYTES:
                layer = remaining.pop()
                sums[layer] = None
                moment_bytes += 4 * _linear_weight(layer).shape[1] ** 2
            for batch in batches:
                with contextlib.ExitStack() as hooks:
                    add_input = functools.partial(self._add_input, sums, batch)
                    for layer in sums:
                        hooks.enter_context(layer.register_forward_pre_hook(add_input, with_kwargs=True))
                    batch.run(self._model)
            while sums:
                yield LayerMoments(*sums.popitem())

    def fit(self, observation: LayerMoments) -> Unit:
        return self._unit(observation.layer, self._recipe.weights, observation.moments)

    def _add_input(
        self,
        sums: dict[Module, Tensor | None],
        batch: InputBatch,
        layer: Module,
        args: tuple[Tensor, ...],
        kwargs: dict[str, Tensor],
    ) -> None:
        """Add xᵀx of a layer's input x to the layer's entry in `sums`."""
        x = (*args, *kwargs.values())[0]
        if not x.isfinite().all():
            raise InputError(f"on {batch.name}, the input of {self._names[layer][0]} is not finite")
        rows, total = x.reshape(-1, x.shape[-1]).float().cpu(), sums[layer]
        with torch.autocast("cpu", enabled=False):
            sums[layer] = rows.T @ rows if total is None else total.addmm_(rows.T, rows)

    def _unit(self, layer: Module, form: WeightFormat, moments: Tensor | None) -> Unit:
        names = self._names[layer]
        return Unit(dict.fromkeys(names, _round(names[0], layer, form, moments, self._recipe.activations, self._db)))

    def _in_int8(self, unit: Unit) -> Alternative:
        wider = self._unit(self._float_layer(unit), in_same_groups("int8", self._recipe.weights), None)
        return _alternative("int8", wider, _weight_bytes(_layer_of(wider)) - _weight_bytes(_layer_of(unit)))

    def _in_floats(self, unit: Unit) -> Alternative:
        return _alternative("float", None, _weight_bytes(self._float_layer(unit)) - _weight_bytes(_layer_of(unit)))

    def _float_layer(self, unit: Unit) -> Module:
        return self._layers[next(iter(unit.layers))]


def embedding_unit(model: Module, form: WeightFormat, activations: str | None, db: DatabasePath) -> Unit:
    """Return a low-bit embedding for a model of transformers, and the head if that shares its weight.

    Each row is rounded for itself, since what compensates a head's errors would spoil the rows as embeddings.
    """
    get_input: Callable[[], Module] | None = getattr(model, "get_input_embeddings", None)
    if get_input is None or isinstance(get_input(), QuantizedEmbedding):
        raise InputError("embeddings is for a model of transformers whose token embeddings are floats")
    get_output: Callable[[], Module | None] = getattr(model, "get_output_embeddings", lambda: None)
    embedding, head = get_input(), get_output()
    scale, names = scale_of(embedding), {module: name for name, module in model.named_modules()}
    name = names[embedding]
    if head is not None and weight_of(head) is not None and head.weight is embedding.weight:
        table = _round(name, head, form, None, activations, db)
        return Unit({name: QuantizedEmbedding(table, scale, tied=True), names[head]: table})
    as_linear = torch.nn.Linear(1, 1, bias=False, device="meta").train(embedding.training)
    as_linear.weight = embedding.get_parameter("weight")
    return Unit({name: QuantizedEmbedding(_round(name, as_linear, form, None, None, db), scale, tied=False)})


def replacement(
    layer: Module,
    weight: QuantizedWeight,
    bias: Tensor | None,
    dtype: str | torch.dtype,
    activations: str | None,
    db: DatabasePath,
) -> QuantizedLinear:
    """Return the low-bit layer that takes the place of `layer`. It runs untuned if `db` has no kernel for it."""
    new_layer = QuantizedLinear(weight, bias, activations=activations, dtype=dtype, db=db, fallback=True)
    return new_layer.train(layer.training)


def _round(
    name: str, layer: Module, form: WeightFormat, moments: Tensor | None, activations: str | None, db: DatabasePath
) -> QuantizedLinear:
    weight = _linear_weight(layer)
    try:
        if moments is not None:
            fields = gptq.quantize(weight.cpu(), form, moments)
        else:
            # Equal importances ask for a search of the best clipping, which gains nothing at 8 bits.
            fields = rounding.quantize(weight, form, torch.ones(weight.shape[1]) if form.codes.bits < 8 else None)
        bias = getattr(layer, "bias", None)
        return replacement(layer, QuantizedWeight(**fields), bias, weight.dtype, activations, db)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _alternative(label: str, wider: Unit | None, saved_bytes: int) -> Alternative:
    """Return an alternative whose saving is in bytes, since a decoding step lasts as long as reading its weights."""
    saving = max(saved_bytes, 1)
    return Alternative(wider, saving, f"{saving / 1e6:.3g} MB", label)


def _layer_of(unit: Unit) -> Module:
    return next(iter(unit.layers.values()))


def _linear_weight(layer: Module) -> Tensor:
    weight = weight_of(layer)
    assert weight is not None
    return weight


def _weight_bytes(layer: Module) -> int:
    if isinstance(layer, QuantizedLinear):
        return layer.low_bit_weight.unpack().nbytes
    return layer.get_parameter("weight").nbytes
