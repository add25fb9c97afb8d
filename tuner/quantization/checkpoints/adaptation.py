"""Fits a checkpoint and a model of transformers to each other, where they hold the same weights in other places."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import re
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.graph.low_bit.operators import traces_nodes
from tilewright.quantization.checkpoints.files import Checkpoint
from tilewright.quantization.plain_layers import swap

Module = torch.nn.Module

_STACKED = {"gate_up_proj", "down_proj"}
_EXPERT_LAYERS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Experts(torch.nn.ModuleList):
    """A mixture whose experts have linear layers of their own, in place of one that stacks their weights."""

    def __init__(self, stacked: Any) -> None:
        count, hidden, inner = stacked.down_proj.shape

        def layer(k: int, n: int) -> Module:
            return torch.nn.Linear(k, n, bias=False, device="meta", dtype=stacked.down_proj.dtype)

        sizes = {"gate_proj": (hidden, inner), "up_proj": (hidden, inner), "down_proj": (inner, hidden)}
        super().__init__(torch.nn.ModuleDict({name: layer(*own) for name, own in sizes.items()}) for _ in range(count))
        # Each family has its own way from the two halves to the activation.
        self._gated = copy.deepcopy(stacked, dict.fromkeys(map(id, stacked.parameters())))._apply_gate
        self.train(stacked.training)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Each row of `chosen` and of `weights` has one token's experts."""
        if traces_nodes():  # a plan has no branches, so there every expert runs
            shares = (torch.where(chosen == number, weights, 0).sum(-1, keepdim=True) for number in range(len(self)))
            terms = (torch.where(share != 0, self._run(n, x) * share, 0) for n, share in enumerate(shares))
            return functools.reduce(torch.add, terms).to(x.dtype)
        result = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            tokens, places = torch.where(chosen == number)
            result.index_add_(0, tokens, (self._run(number, x[tokens]) * weights[tokens, places, None]).to(x.dtype))
        return result

    def _run(self, number: int, x: torch.Tensor) -> Any:
        expert: Any = self[number]
        return expert.down_proj(self._gated(torch.cat([expert.gate_proj(x), expert.up_proj(x)], -1)))


class ScaledActivation(Module):
    """AWQ scales the inputs of a layer that follows an activation, and has no weight before it to fold that into."""

    scales: torch.Tensor

    def __init__(self, act: Module, scales: torch.Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", torch.ones(scales.shape))

    def forward(self, x: torch.Tensor) -> Any:
        return self.act(x) / self.scales.to(x.dtype)


def adapt(checkpoint: Checkpoint, model: Module, undo: contextlib.ExitStack) -> None:
    """Closing `undo` puts the model back as it was."""
    if checkpoint.settings is not None and hasattr(model, "base_model_prefix"):
        _rename(checkpoint, model)
    new: dict[str, Module] = {}
    for name, module in model.named_modules():
        parameters = {own for own, _ in module.named_parameters()}
        if parameters == _STACKED and any(key.startswith(f"{name}.0.") for key in checkpoint.tensors):
            new[name] = Experts(module)
        elif not parameters and not module.state_dict() and f"{name}.scales" in checkpoint.tensors:
            new[name] = ScaledActivation(module, checkpoint.tensors[f"{name}.scales"])
    if new:
        swap(model, new, undo)


def _rename(checkpoint: Checkpoint, model: Any) -> None:
    """transformers keeps the names of its fourth version in files, and knows where each weight has gone since."""
    loading, mapping = (
        importlib.import_module(f"transformers.{x}") for x in ("core_model_loading", "conversion_mapping")
    )
    rules = [rule for rule in mapping.get_model_conversion_mapping(model) if isinstance(rule, loading.WeightRenaming)]
    state, modules, layers = (
        model.state_dict(),
        dict(model.named_modules(remove_duplicate=False)),
        set(checkpoint.layers),
    )

    def renamed(key: str) -> str:
        owner, _, part = key.rpartition(".")
        if key in state or (owner in layers and owner in modules):
            return key
        if owner in layers and part != "weight":
            return f"{renamed(f'{owner}.weight').removesuffix('.weight')}.{part}"
        found = loading.rename_source_key(key, rules, [], model.base_model_prefix, state)[0]
        return (
            re.sub(r"(?<=\d\.)w[123](?=\.weight$)", lambda old: _EXPERT_LAYERS[old[0]], found)
            if ".experts." in found
            else found
        )

    tensors: dict[str, torch.Tensor] = {}
    for key, tensor in checkpoint.tensors.items():
        if tensors.setdefault(name := renamed(key), tensor) is not tensor:
            raise InputError(f"it has {name} under two names")
    checkpoint.tensors = tensors
