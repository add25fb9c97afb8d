"""Fits a checkpoint and a model of transformers to each other, where they hold the same weights in other places."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import re
from typing import Any

import torch
from torch.nn import Module

from tilewright.errors import InputError
from tilewright.graph.low_bit.operators import traces_nodes
from tilewright.quantization.checkpoints.checkpoint import Checkpoint
from tilewright.quantization.swapping import Unit, swap

_STACKED = {"gate_up_proj", "down_proj"}
_EXPERT_LAYERS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Experts(torch.nn.ModuleList):
    """A mixture of experts that each have linear layers of their own. It replaces one that stacks their weights."""

    def __init__(self, stacked: Any) -> None:
        """Make empty linear layers for each expert in `stacked`, a module that holds all their weights in stacks."""
        count, hidden, inner = stacked.down_proj.shape

        def layer(k: int, n: int) -> Module:
            return torch.nn.Linear(k, n, bias=False, device="meta", dtype=stacked.down_proj.dtype)

        sizes = {"gate_proj": (hidden, inner), "up_proj": (hidden, inner), "down_proj": (inner, hidden)}
        super().__init__(
            torch.nn.ModuleDict({name: layer(*size) for name, size in sizes.items()}) for _ in range(count)
        )
        # Each family has its own way from the gate's and the up projection's results to the activation. The copy that
        # provides it has None for each parameter.
        self._gated = copy.deepcopy(stacked, dict.fromkeys(map(id, stacked.parameters())))._apply_gate
        self.train(stacked.training)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Return each token's weighted sum over its experts. `chosen` and `weights` have a row for each token."""
        if traces_nodes():  # a plan has no branches, so there every expert runs
            shares = (torch.where(chosen == number, weights, 0).sum(-1, keepdim=True) for number in range(len(self)))
            terms = (torch.where(share != 0, self._run(n, x) * share, 0) for n, share in enumerate(shares))
            return functools.reduce(torch.add, terms).to(x.dtype)
        result = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == number)
            result.index_add_(0, tokens, (self._run(number, x[tokens]) * weights[tokens, ranks, None]).to(x.dtype))
        return result

    def _run(self, number: int, x: torch.Tensor) -> torch.Tensor:
        gate, up, down = map(self[number].get_submodule, ("gate_proj", "up_proj", "down_proj"))
        result: torch.Tensor = down(self._gated(torch.cat([gate(x), up(x)], -1)))
        return result


class ScaledActivation(Module):
    """An activation function whose result is divided by a scale for each channel.

    AWQ scales the inputs of a layer, and needs this where it has no weight before the layer to fold the scales into.
    """

    scales: torch.Tensor

    def __init__(self, act: Module, scales: torch.Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", torch.ones(scales.shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        activated: torch.Tensor = self.act(x)
        return activated / self.scales.to(x.dtype)


def adapt(checkpoint: Checkpoint, model: Module, undo: contextlib.ExitStack) -> None:
    """Rename the checkpoint's tensors, and give the model the modules that they need. `undo` removes those again."""
    if checkpoint.foreign is not None and hasattr(model, "base_model_prefix"):
        _rename(checkpoint, model)
    new: dict[str, Module] = {}
    for name, module in model.named_modules():
        parameters = {key for key, _ in module.named_parameters()}
        if parameters == _STACKED and any(key.startswith(f"{name}.0.") for key in checkpoint.tensors):
            new[name] = Experts(module)
        elif not parameters and not module.state_dict() and f"{name}.scales" in checkpoint.tensors:
            new[name] = ScaledActivation(module, checkpoint.tensors[f"{name}.scales"])
    if new:
        swap(model, [Unit(new)], undo)


def _rename(checkpoint: Checkpoint, model: Any) -> None:
    """Give the checkpoint's tensors the names that they have in the model.

    Files keep the names of transformers 4, and transformers knows where each weight has gone since.
    """
    loading = importlib.import_module("transformers.core_model_loading")
    mapping = importlib.import_module("transformers.conversion_mapping")
    rules = [rule for rule in mapping.get_model_conversion_mapping(model) if isinstance(rule, loading.WeightRenaming)]
    state, layers = model.state_dict(), set(checkpoint.layers)
    modules = dict(model.named_modules(remove_duplicate=False))

    def renamed(key: str) -> str:
        """Return the model's name for one of the checkpoint's tensors."""
        owner, _, part = key.rpartition(".")
        if key in state or (owner in layers and owner in modules):
            return key
        if owner in layers and part != "weight":
            return f"{renamed(f'{owner}.weight').removesuffix('.weight')}.{part}"
        new_key: str = loading.rename_source_key(key, rules, [], model.base_model_prefix, state)[0]
        if ".experts." not in new_key:
            return new_key
        return re.sub(r"(?<=\d\.)w[123](?=\.weight$)", lambda match: _EXPERT_LAYERS[match[0]], new_key)

    tensors: dict[str, torch.Tensor] = {}
    for key, tensor in checkpoint.tensors.items():
        name = renamed(key)
        if tensors.setdefault(name, tensor) is not tensor:
            raise InputError(f"it has {name} under two names")
    checkpoint.tensors = tensors
