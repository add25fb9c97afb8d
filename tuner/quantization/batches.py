"""Checks calibration inputs, and runs a model on them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewright.eager.calls import copied, evaluating, example_call
from tilewright.errors import InputError
from tilewright.torch_compat import pytree

MOST_BATCHES = 4096


@dataclass(frozen=True)
class InputBatch:
    """A batch holds the arguments of one call of a model. Error messages call it by `name`."""

    name: str
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def run(self, model: torch.nn.Module) -> torch.Tensor:
        """Call the model on a copy of the arguments, and return its first float output."""
        try:
            with evaluating(model):
                return _first_float(model(*copied(self.args), **copied(self.kwargs)))
        except InputError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in self.tensors().items())
            raise InputError(f"the model fails on {self.name} ({shapes}): {error!r}"[:2000]) from error

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the tensors among the arguments, by the names that error messages give them."""
        arguments = {f"argument {index}": value for index, value in enumerate(self.args)} | self.kwargs
        leaves = pytree.tree_flatten_with_path(arguments)[0]
        return {f"{path[0].key}{pytree.keystr(path[1:])}": leaf for path, leaf in leaves if torch.is_tensor(leaf)}


class Sample(NamedTuple):
    """A batch with the first float output that the model gave for it before its layers were swapped."""

    batch: InputBatch
    output: torch.Tensor


def checked_batches(calibration: object) -> list[InputBatch]:
    """Copy the user's calibration inputs into batches, and refuse any that cannot be fitted to."""
    if isinstance(calibration, torch.Tensor | Mapping | str | bytes) or not isinstance(calibration, Iterable):
        raise InputError(
            f"calibration must be a list of batches, not a {type(calibration).__name__}; "
            "a batch is a tensor, a tuple of arguments or a dictionary of keywords"
        )
    # They are copied as they come, since a loader may use one buffer for all.
    inputs = list(map(copied, itertools.islice(calibration, MOST_BATCHES + 1)))
    if not 0 < len(inputs) <= MOST_BATCHES:
        raise InputError(f"calibration has over {MOST_BATCHES} batches" if inputs else "calibration is empty")
    batches = [InputBatch(f"calibration[{index}]", *example_call(item, None)) for index, item in enumerate(inputs)]
    for batch, item in zip(batches, inputs, strict=True):
        if not (tensors := batch.tensors()):
            raise InputError(f"{batch.name} is a {type(item).__name__} with no torch tensor in it")
        for name, tensor in tensors.items():
            if not tensor.numel():
                raise InputError(f"{name} of {batch.name} is empty: its shape is {tuple(tensor.shape)}")
            # An additive mask hides a position with −∞.
            if not (tensor.isfinite() | (tensor.isneginf() & ("mask" in name))).all():
                raise InputError(f"{name} of {batch.name} is not finite")
    return batches


def _first_float(result: object) -> torch.Tensor:
    leaves = pytree.tree_leaves(result)
    floats = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel()]
    if not floats:
        raise InputError("the model returns no float tensor to compare")
    return next((leaf for leaf in floats if leaf.ndim), floats[0])  # a loss may come first
