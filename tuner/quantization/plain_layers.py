"""Finds a model's plain float layers: those that compute just what their class is known to."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence

import torch
from torch.nn import Module

from tilewright import torch_compat
from tilewright.errors import InputError


def weight_of(module: Module) -> torch.Tensor | None:
    """Return the (n, k) weight of a plain linear layer, or None. A subclass may compute something else."""
    kind = f"{type(module).__module__}.{type(module).__name__}"
    if type(module) is torch.nn.Linear or kind == "transformers.models.falcon.modeling_falcon.FalconLinear":
        return module.get_parameter("weight").detach()
    return module.get_parameter("weight").detach().T if kind == "transformers.pytorch_utils.Conv1D" else None


def window_ranks(model: object) -> set[int]:
    """Return the number of axes of a batched input, for each of the model's convolutions, quantised or not."""
    modules = model.modules() if isinstance(model, Module) else ()
    windows = (getattr(module, "kernel_size", None) for module in modules if hasattr(module, "groups"))
    return {2 + len(window) for window in windows if isinstance(window, tuple)}


def plain_layers(model: Module, skip: Sequence[str], other_types: tuple[type, ...] = ()) -> dict[str, Module]:
    """Return by name the model's linear layers and its layers of exactly the `other_types`, but those to `skip`.

    A layer with hooks is left out, since they would be lost with it.
    """
    layers = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if (weight_of(module) is not None or type(module) in other_types) and not torch_compat.has_forward_hooks(module)
    }
    for pattern in skip:
        if not isinstance(pattern, str) or not fnmatch.filter(layers, pattern):
            raise InputError(
                f"skip={pattern!r} matches no linear layer; they have names such as {next(iter(layers), None)}"
            )
    skipped = {name for pattern in skip for name in fnmatch.filter(layers, pattern)}
    if len(skipped) == len(layers):
        raise InputError("the model has no float linear layer left to quantise")
    return {name: layer for name, layer in layers.items() if name not in skipped}
