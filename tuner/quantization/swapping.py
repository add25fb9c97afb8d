"""Puts new layers into a model, in a way that can be undone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch.nn import Module

from tilewright import transformers_compat

# These modules have a fast path that reads their layers' weights instead of calling them. Each setting turns it off.
_FAST_PATH_SETTINGS = {
    torch.nn.TransformerEncoderLayer: ("activation_relu_or_gelu", 0),
    torch.nn.TransformerEncoder: ("use_nested_tensor", False),
}

InputHook = Callable[[Module, tuple[torch.Tensor, ...]], tuple[torch.Tensor, ...] | None]


@dataclass(frozen=True, eq=False)
class Unit:
    """A unit is a set of new layers that enter a model together or not at all.

    Attributes:
        layers: The new layers by their names. A layer that the model holds in several places is listed under each.
        input_hooks: The forward pre-hooks that the layers need, by the name of the module that gets each.
    """

    layers: Mapping[str, Module]
    input_hooks: Mapping[str, InputHook] = field(default_factory=dict)


def swap(model: Module, units: Collection[Unit], undo: contextlib.ExitStack | None = None) -> None:
    """Put the units' layers and hooks into the model. Closing `undo` puts the model back as it was."""
    undo = undo or contextlib.ExitStack()

    def assign(owner: Module, name: str, value: object) -> None:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    for unit in units:
        for path, layer in unit.layers.items():
            parent, _, name = path.rpartition(".")
            assign(model.get_submodule(parent), name, layer)
        for path, hook in unit.input_hooks.items():
            undo.enter_context(model.get_submodule(path).register_forward_pre_hook(hook))
    for module in model.modules():
        for kind, setting in _FAST_PATH_SETTINGS.items():
            if isinstance(module, kind):
                assign(module, *setting)
    transformers_compat.guard_save_pretrained(model, undo)
