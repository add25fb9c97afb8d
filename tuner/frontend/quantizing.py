"""`quantize`: swaps a model's linear layers for low-bit ones."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.frontend.execution import releasing
from tilewright.frontend.quantized_linear import QuantizedLinear
from tilewright.frontend.tuning import requests
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.search_space.operators.weight_formats import WeightFormat
from tilewright.torch_compat import pytree

Module = torch.nn.Module


@dataclass(frozen=True)
class Report:
    """What `quantize` did. The last three compare the first float output on the sample inputs, if there were any.

    Attributes:
        layers: The names of those that were swapped.
        float_bytes, quantized_bytes: Of their weights.
        error: The norm of the change over that of the output.
        largest_error: The largest change of an element.
        agreement: The share of rows whose largest element stayed in its place. For logits, the same prediction.
    """

    layers: tuple[str, ...]
    float_bytes: int
    quantized_bytes: int
    error: float | None = None
    largest_error: float | None = None
    agreement: float | None = None

    def __str__(self) -> str:
        sizes = (
            f"{len(self.layers)} layers, from {self.float_bytes / 1e6:.4g} MB to {self.quantized_bytes / 1e6:.4g} MB"
        )
        if self.error is None:
            return sizes
        change = f"the output changed by {self.error:.2%}, and by at most {self.largest_error:.3g}"
        return f"{sizes}; {change}; {self.agreement:.1%} of its rows kept their largest element"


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
) -> Report:
    """Swap each `nn.Linear` and GPT-2's `Conv1D` for a `QuantizedLinear`, in place. If it fails, nothing changes.

    Args:
        dtype, group_size: As for `QuantizedWeight.from_float`.
        args, kwargs: Sample inputs, on which the report compares the outputs.
        activations: As for `tilewright.ops.quantized_linear`.
        skip: Names of layers to keep, with `*` for any text.
        db: Where the layers find their kernels outside `tilewright.compile`. With none there, they run untuned.
    """
    if not isinstance(model, Module) or weight_of(model) is not None:
        raise InputError("expected a torch module that holds linear layers; for a single one, use QuantizedLinear")
    form, originals = (
        WeightFormat.of(dtype, group_size),
        _chosen(model, [skip] if isinstance(skip, str) else list(skip)),
    )
    call = None if args is None and kwargs is None else requests.example_call(() if args is None else args, kwargs)
    before = None if call is None else _output(model, call)
    made: dict[Module, QuantizedLinear] = {}
    float_bytes = quantized_bytes = 0
    for name, layer in originals.items():
        if layer not in made and (weight := weight_of(layer)) is not None:
            try:
                rounded = QuantizedWeight.from_float(weight, form)
                made[layer] = replacement(layer, rounded, getattr(layer, "bias", None), weight.dtype, activations, db)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            float_bytes, quantized_bytes = float_bytes + weight.nbytes, quantized_bytes + rounded.nbytes
    swap(model, {name: made[layer] for name, layer in originals.items()})
    try:
        change = () if before is None else _change(before, _output(model, call))
    except BaseException:
        swap(model, originals)
        raise
    for layer, low_bit in made.items():
        low_bit._unbind()
        releasing.evict(layer.get_parameter("weight"))
    return Report(tuple(originals), float_bytes, quantized_bytes, *change)


def weight_of(module: Module) -> torch.Tensor | None:
    """The (n, k) weight of a plain linear layer. A subclass may compute something else."""
    if type(module) is torch.nn.Linear:
        return module.weight.detach()
    is_conv1d = (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")
    return module.get_parameter("weight").detach().T if is_conv1d else None


def replacement(
    layer: Module, weight: QuantizedWeight, bias: Any, dtype: Any, activations: str | None, db: Any
) -> QuantizedLinear:
    made = QuantizedLinear(weight, bias, activations=activations, dtype=dtype, db=db, fallback=True)
    return made.train(layer.training)


def swap(model: Module, layers: Mapping[str, Module]) -> None:
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    # These have a shortcut that reads their layers' weights instead of calling them.
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False


def _chosen(model: Module, skip: list[str]) -> dict[str, Module]:
    """A layer with hooks stays, since they would be lost."""
    found = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if weight_of(module) is not None and not torch_compat.has_forward_hooks(module)
    }
    for pattern in skip:
        if not isinstance(pattern, str) or not fnmatch.filter(found, pattern):
            raise InputError(
                f"skip={pattern!r} matches no linear layer; they have names such as {next(iter(found), None)}"
            )
    if not (chosen := {n: m for n, m in found.items() if not any(fnmatch.fnmatch(n, pattern) for pattern in skip)}):
        raise InputError("the model has no float linear layer left to quantise")
    return chosen


def _output(model: Module, call: Any) -> torch.Tensor:
    with requests.evaluating(model):
        leaves = pytree.tree_leaves(model(*requests.copied(call[0]), **requests.copied(call[1])))
    floats = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel()]
    if not floats:
        raise InputError("the model returns no float tensor to compare")
    return next((leaf for leaf in floats if leaf.ndim), floats[0]).double()  # a loss may come first


def _change(before: torch.Tensor, after: torch.Tensor) -> tuple[float, float, float]:
    agreement = (before.argmax(-1) == after.argmax(-1)).double().mean()
    return float((after - before).norm() / before.norm()), float((after - before).abs().max()), float(agreement)
