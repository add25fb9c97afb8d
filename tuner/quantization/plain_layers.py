"""Finds a model's plain layers, and puts others in their places."""

from __future__ import annotations

import contextlib
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import InputError

Module = torch.nn.Module

# These have a shortcut that reads their layers' weights instead of calling them. Each setting turns it off.
_SHORTCUTS = {
    torch.nn.TransformerEncoderLayer: ("activation_relu_or_gelu", 0),
    torch.nn.TransformerEncoder: ("use_nested_tensor", False),
}


def weight_of(module: Module) -> torch.Tensor | None:
    """The (n, k) weight of a plain linear layer. A subclass may compute something else."""
    kind = f"{type(module).__module__}.{type(module).__name__}"
    if type(module) is torch.nn.Linear or kind == "transformers.models.falcon.modeling_falcon.FalconLinear":
        return module.get_parameter("weight").detach()
    return module.get_parameter("weight").detach().T if kind == "transformers.pytorch_utils.Conv1D" else None


def window_ranks(model: Any) -> set[int]:
    """The number of axes in a batch for each of its convolutions, quantised or not."""
    modules: Any = model.modules() if isinstance(model, Module) else ()
    windows = (getattr(each, "kernel_size", None) for each in modules if hasattr(each, "groups"))
    return {2 + len(window) for window in windows if isinstance(window, tuple)}


def plain_layers(model: Module, skip: Sequence[str], others: tuple[type, ...] = ()) -> dict[str, Module]:
    """Its linear layers, and those of just the `others` types. One with hooks stays, since they would be lost."""
    found = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if (weight_of(module) is not None or type(module) in others) and not torch_compat.has_forward_hooks(module)
    }
    for pattern in skip:
        if not isinstance(pattern, str) or not fnmatch.filter(found, pattern):
            raise InputError(
                f"skip={pattern!r} matches no linear layer; they have names such as {next(iter(found), None)}"
            )
    if not (chosen := {n: m for n, m in found.items() if not any(fnmatch.fnmatch(n, pattern) for pattern in skip)}):
        raise InputError("the model has no float linear layer left to quantise")
    return chosen


def swap(model: Module, layers: Mapping[str, Module], undo: contextlib.ExitStack | None = None) -> None:
    """Closing `undo` puts the model back as it was."""
    undo = undo or contextlib.ExitStack()

    def change(owner: Module, name: str, value: Any) -> None:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    for path, layer in layers.items():
        parent, _, name = path.rpartition(".")
        change(model.get_submodule(parent), name, layer)
    for module in model.modules():
        for kind, setting in _SHORTCUTS.items():
            if isinstance(module, kind):
                change(module, *setting)
