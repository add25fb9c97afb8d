"""`quantize` and the flow behind it: observe, fit, keep within the budget of error, and swap."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping

import torch
from torch.nn import Module

from tilewright.eager.calls import example_call
from tilewright.errors import InputError
from tilewright.graph.weights import eviction
from tilewright.quantization import report
from tilewright.quantization.batches import InputBatch, Sample, checked_batches
from tilewright.quantization.budget import ErrorBudget
from tilewright.quantization.int8.method import FixedStepMethod
from tilewright.quantization.int8.modules import CONVOLUTIONS
from tilewright.quantization.low_bit import DatabasePath, LowBitMethod, embedding_unit
from tilewright.quantization.method import Observation, QuantizationMethod
from tilewright.quantization.plain_layers import plain_layers, weight_of
from tilewright.quantization.recipe import Recipe
from tilewright.quantization.report import Report
from tilewright.quantization.swapping import Unit, swap
from tilewright.search_space.weight_formats import WeightFormat


def quantize(
    model: Module,
    dtype: str | WeightFormat,
    group_size: int | None = None,
    *,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    activations: str | None = None,
    skip: Iterable[str] = (),
    db: str | os.PathLike[str] | None = None,
    calibration: Iterable[object] | None = None,
    max_error: float | None = None,
    embeddings: str | WeightFormat | None = None,
) -> Report:
    """Swap each `nn.Linear` and GPT-2's `Conv1D` for a low-bit layer, in place. If it fails, nothing changes.

    Args:
        dtype, group_size: The format of the weights, as for `QuantizedWeight.from_float`.
        args, kwargs: Sample inputs, on which the report compares the outputs. Default: some of `calibration`.
        activations: The type that the layers round their inputs to, as for `tilewright.ops.quantized_linear`.
        skip: Names of layers to keep, with `*` for any text.
        db: The database of the layers' kernels outside `tilewright.compile`. With none there, they run untuned.
        calibration: Batches of real inputs, each a tensor, a tuple of arguments or a dictionary of keywords. For "int8"
            with int8 activations and no groups, the activations get fixed steps, convolutions are quantised too, and
            layers that would be no faster stay in floats.
            For any other format, the weights are rounded so that their errors cancel on such inputs.
        max_error: The most that the report's `error` may be, on a quarter of the batches that nothing is fitted to.
            The layers that cost the most error for the time that they save stay wider.
        embeddings: A format for the token embeddings of a transformers model, and for a head that is tied to them,
            which then share one weight. A dtype gets the layers' groups. Default: the embeddings stay floats.
    """
    recipe = Recipe.of(
        dtype,
        group_size,
        activations=activations,
        embeddings=embeddings,
        skip=skip,
        calibrated=calibration is not None,
        max_error=max_error,
    )
    sample_batch = None
    if args is not None or kwargs is not None:
        sample_batch = InputBatch("the sample inputs", *example_call(() if args is None else args, kwargs))
    return apply_recipe(model, recipe, calibration, db, sample_batch)


def apply_recipe(
    model: Module,
    recipe: Recipe,
    calibration: Iterable[object] | None,
    db: DatabasePath,
    sample_batch: InputBatch | None = None,
) -> Report:
    """Quantise the model in place. If that fails, nothing changes.

    Args:
        calibration: The batches of real inputs that a calibrated recipe needs.
        sample_batch: The inputs on which the report compares the outputs. Default: some of `calibration`.
    """
    if not isinstance(model, Module) or weight_of(model) is not None or isinstance(model, CONVOLUTIONS):
        raise InputError("expected a torch module that holds linear layers; for a single one, use QuantizedLinear")
    originals = plain_layers(model, recipe.skip, CONVOLUTIONS if recipe.has_fixed_steps else ())
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as undo:
        budget = ErrorBudget(model, checked_batches(calibration) if recipe.calibrated else [], recipe.max_error)
        samples = [Sample(sample_batch, sample_batch.run(model))] if sample_batch else budget.checks

        # The embeddings go first, so that the other layers are fitted to what they will read.
        tables = embedding_unit(model, recipe.embeddings, recipe.activations, db) if recipe.embeddings else Unit({})
        layers = {name: layer for name, layer in originals.items() if name not in tables.layers}
        originals |= {name: model.get_submodule(name) for name in tables.layers}
        swap(model, [tables], undo)

        if recipe.has_fixed_steps:
            units, reasons = _make_units(FixedStepMethod(model, layers), budget)
        else:
            units, reasons = _make_units(LowBitMethod(model, layers, recipe, db), budget)
        swap(model, units, undo)
        change = report.output_change(model, samples)
        undo.pop_all()
    swapped = {name: layer for name, layer in originals.items() if model.get_submodule(name) is not layer}
    sizes = report.weight_sizes({layer: model.get_submodule(name) for name, layer in swapped.items()})
    for weight in {layer.get_parameter("weight") for layer in swapped.values()}:
        eviction.evict(weight)
    return Report(tuple(swapped), *sizes, *change, wide={name: reasons[name] for name in layers if name in reasons})


def _make_units(method: QuantizationMethod[Observation], budget: ErrorBudget) -> tuple[list[Unit], dict[str, str]]:
    """Return the units to swap in, and the reason for each layer that does not get the recipe's format."""
    units = [method.fit(observation) for observation in method.observe(budget.fitting_batches)]
    reasons = dict(method.left_out)
    for fallback in method.fallbacks if budget.max_error is not None else ():
        alternatives = {unit: fallback(unit) for unit in units}
        for unit, reason in budget.units_to_widen(alternatives).items():
            reasons |= dict.fromkeys(unit.layers, reason)
            units.remove(unit)
            if wider := alternatives[unit].unit:
                units.append(wider)
    return units, reasons
