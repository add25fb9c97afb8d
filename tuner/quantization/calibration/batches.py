"""Calibration inputs: checking them, and running a model on one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.capture import requests
from tilewright.errors import InputError
from tilewright.torch_compat import pytree

MOST_BATCHES = 4096


@dataclass(frozen=True)
class Batch:
    name: str  # for errors
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: torch.nn.Module) -> torch.Tensor:
        """The first float output."""
        try:
            with requests.evaluating(model):
                return first_float(model(*requests.copied(self.args), **requests.copied(self.kwargs)))
        except InputError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in self.tensors().items())
            raise InputError(f"the model fails on {self.name} ({shapes}): {error!r}"[:2000]) from error

    def tensors(self) -> dict[str, torch.Tensor]:
        given = {**{f"argument {place}": each for place, each in enumerate(self.args)}, **self.kwargs}
        leaves = pytree.tree_flatten_with_path(given)[0]
        return {f"{path[0].key}{pytree.keystr(path[1:])}": leaf for path, leaf in leaves if torch.is_tensor(leaf)}


def checked_batches(calibration: Any) -> list[Batch]:
    if isinstance(calibration, torch.Tensor | Mapping | str | bytes) or not isinstance(calibration, Iterable):
        raise InputError(
            f"calibration must be a list of batches, not a {type(calibration).__name__}; "
            "a batch is a tensor, a tuple of arguments or a dictionary of keywords"
        )
    # They are copied as they come, since a loader may use one buffer for all.
    given = list(map(requests.copied, itertools.islice(calibration, MOST_BATCHES + 1)))
    if not 0 < len(given) <= MOST_BATCHES:
        raise InputError(f"calibration has over {MOST_BATCHES} batches" if given else "calibration is empty")
    batches = [Batch(f"calibration[{n}]", *requests.example_call(each, None)) for n, each in enumerate(given)]
    for batch, each in zip(batches, given, strict=True):
        if not (tensors := batch.tensors()):
            raise InputError(f"{batch.name} is a {type(each).__name__} with no torch tensor in it")
        for name, tensor in tensors.items():
            if not tensor.numel():
                raise InputError(f"{name} of {batch.name} is empty: its shape is {tuple(tensor.shape)}")
            # An additive mask hides a place with −∞.
            if not (tensor.isfinite() | (tensor.isneginf() & ("mask" in name))).all():
                raise InputError(f"{name} of {batch.name} is not finite")
    return batches


def first_float(result: Any) -> torch.Tensor:
    leaves = pytree.tree_leaves(result)
    floats = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel()]
    if not floats:
        raise InputError("the model returns no float tensor to compare")
    return next((leaf for leaf in floats if leaf.ndim), floats[0])  # a loss may come first
