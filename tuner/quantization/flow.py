"""`quantize`: swaps a model's layers for low-bit ones."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.capture import requests
from tilewright.errors import InputError
from tilewright.graph.weights import eviction
from tilewright.ops.reference.error_bounds import gap
from tilewright.quantization.calibration.batches import Batch, checked_batches
from tilewright.quantization.calibration.budget import Budget, relative_change
from tilewright.quantization.calibration.low_bit import low_bit, shared_tables
from tilewright.quantization.int8.calibration import calibrated, install
from tilewright.quantization.int8.modules import CONVOLUTIONS
from tilewright.quantization.plain_layers import plain_layers, swap, weight_of
from tilewright.quantization.quantized_embedding import QuantizedEmbedding
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.search_space.weight_formats import WeightFormat

Module = torch.nn.Module


@dataclass(frozen=True)
class Report:
    """What `quantize` did. `error`, `largest_error` and `agreement` compare the first float output on the sample
    inputs, if there were any.

    Attributes:
        layers: The names of those that were swapped.
        float_bytes, quantized_bytes: Of their weights.
        error: The norm of the change over that of the output.
        largest_error: The largest change of an element.
        agreement: The share of rows whose largest element stayed in its place. For logits, the same prediction.
        wide: With calibration, the layers that did not get the format, each with the reason.
    """

    layers: tuple[str, ...]
    float_bytes: int
    quantized_bytes: int
    error: float | None = None
    largest_error: float | None = None
    agreement: float | None = None
    wide: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        sizes = (
            f"{len(self.layers)} layers, from {self.float_bytes / 1e6:.4g} MB to {self.quantized_bytes / 1e6:.4g} MB"
        )
        if self.error is None:
            return sizes
        change = f"the output changed by {self.error:.2%}, and by at most {self.largest_error:.3g}"
        summary = f"{sizes}; {change}; {self.agreement:.1%} of its rows kept their largest element"
        return "\n".join([summary, *(f"{name} stays wide: {reason}" for name, reason in self.wide.items())])


def quantize(
    model: Module,
    dtype: str | WeightFormat,
    group_size: int | None = None,
    *,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    activations: str | None = None,
    skip: Iterable[str] = (),
    db: str | os.PathLike[str] | None = None,
    calibration: Iterable[Any] | None = None,
    max_error: float | None = None,
    embeddings: str | WeightFormat | None = None,
) -> Report:
    """Swap each `nn.Linear` and GPT-2's `Conv1D` for a low-bit layer, in place. If it fails, nothing changes.

    Args:
        dtype, group_size: As for `QuantizedWeight.from_float`.
        args, kwargs: Sample inputs, on which the report compares the outputs. Default: some of `calibration`.
        activations: As for `tilewright.ops.quantized_linear`.
        skip: Names of layers to keep, with `*` for any text.
        db: Where the layers find their kernels outside `tilewright.compile`. With none there, they run untuned.
        calibration: Batches of real inputs, each a tensor, a tuple of arguments or a dictionary of keywords. For "int8"
            with int8 activations and no groups, the activations get fixed steps, convolutions are quantised too, and
            layers that would be no faster stay in floats.
            For any other format, the weights are rounded so that their errors cancel on such inputs.
        max_error: The most that the report's `error` may be, on a quarter of the batches that nothing is fitted to.
            The layers that cost the most error for the time that they save stay wider.
        embeddings: A format for the token embeddings of a transformers model, and for a head that is tied to them,
            which then share one weight. A dtype gets the layers' groups. Default: the embeddings stay floats.
    """
    if not isinstance(model, Module) or weight_of(model) is not None or isinstance(model, CONVOLUTIONS):
        raise InputError("expected a torch module that holds linear layers; for a single one, use QuantizedLinear")
    form, skip = WeightFormat.of(dtype, group_size), [skip] if isinstance(skip, str) else list(skip)
    _refuse_budget(calibration is not None, max_error)
    fixed = calibration is not None and (form, activations) == (WeightFormat("int8"), "int8")
    originals, samples, budget = plain_layers(model, skip, CONVOLUTIONS if fixed else ()), [], None
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as undo:
        if calibration is not None:
            budget = Budget(model, checked_batches(calibration), max_error)
            samples = budget.checks
        if args is not None or kwargs is not None:
            given = Batch("the sample inputs", *requests.example_call(() if args is None else args, kwargs))
            samples = [(given, given.run(model))]
        tables = {} if embeddings is None else shared_tables(model, embeddings, form, activations, db)
        others = {name: layer for name, layer in originals.items() if name not in tables}
        originals |= {name: model.get_submodule(name) for name in tables}
        swap(model, tables, undo)
        if budget and fixed:
            units, wide = calibrated(model, others, budget)
            install(model, units, undo)
        else:
            made, wide = low_bit(model, others, form, budget, activations, db)
            swap(model, made, undo)
        change = _change([y for _, y in samples], [batch.run(model) for batch, _ in samples]) if samples else ()
        undo.pop_all()
    swapped = {name: layer for name, layer in originals.items() if model.get_submodule(name) is not layer}
    float_bytes = quantized_bytes = 0
    for layer, new in {layer: model.get_submodule(name) for name, layer in swapped.items()}.items():
        if isinstance(new, QuantizedEmbedding) and not any(new.children()):  # its head counts for both
            continue
        own = [
            each.low_bit_weight.unpack() for each in new.modules() if isinstance(each, QuantizedLinear)
        ] or new.buffers(False)
        float_bytes += layer.get_parameter("weight").nbytes
        quantized_bytes += sum(each.nbytes for each in own)
        eviction.evict(layer.get_parameter("weight"))
    return Report(tuple(swapped), float_bytes, quantized_bytes, *change, wide=wide)  # type: ignore[misc]


def _refuse_budget(calibrated: bool, max_error: Any) -> None:
    if max_error is not None and not calibrated:
        raise InputError("max_error needs calibration inputs to measure the error on")
    real = isinstance(max_error, numbers.Real) and not isinstance(max_error, bool)
    if max_error is not None and not (real and 0 < max_error < math.inf):
        raise InputError(f"max_error must be a positive number, such as 0.02 for 2%, not {max_error!r}")


def _change(before: Sequence[torch.Tensor], after: Sequence[torch.Tensor]) -> tuple[float, float, float]:
    pairs = list(zip(before, after, strict=True))
    agreement = torch.cat([(a.argmax(-1) == b.argmax(-1)).flatten() for a, b in pairs]).double().mean()
    largest = torch.stack([gap(a, b).max() for a, b in pairs]).max()
    return relative_change(before, after), float(largest), float(agreement)
