"""A quantised model as it was read from its files, whichever program wrote them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypedDict

import torch

from tilewright.errors import InputError
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.quantization.quantized_linear import take_weight
from tilewright.transformers_compat import optional


class ForeignLayout(Protocol):
    """A foreign layout says how another program stores low-bit layers."""

    @property
    def marker(self) -> str:
        """The name of a tensor that each low-bit layer has, and no other."""

    @property
    def activations(self) -> str | None:
        """The type that the layers are meant to round their inputs to, if the files say so."""

    def take_weight(self, tensors: dict[str, torch.Tensor], layer: str, k: int) -> QuantizedWeight:
        """Remove the tensors of a layer with `k` inputs from `tensors`, and return its weight."""


class Arithmetic(TypedDict):
    """The type that a low-bit layer rounds its inputs to, and the dtype of the floats that it takes."""

    activations: str
    dtype: str


class StoredUnit(TypedDict):
    """The int8 layers that share a quantizer: its host's name, and the float dtype of each layer by name."""

    host: str | None
    layers: dict[str, str]


@dataclass
class Checkpoint:
    """A checkpoint holds a model's settings and tensors. Loading removes the tensors that it has used.

    Attributes:
        config, generation: The contents of transformers' config.json and generation_config.json.
        arithmetic: In Tilewright's own format, each low-bit layer's arithmetic by the layer's name.
        calibrated: In Tilewright's own format, the int8 layers with fixed steps.
        foreign: In another program's format, how that stores low-bit layers.
        embeddings: For each low-bit embedding, the name of the layer whose weight it reads.
    """

    config: Mapping[str, Any] | None
    generation: Mapping[str, Any] | None
    tensors: dict[str, torch.Tensor]
    arithmetic: Mapping[str, Arithmetic] = field(default_factory=dict)
    calibrated: Sequence[StoredUnit] = ()
    foreign: ForeignLayout | None = None
    embeddings: Mapping[str, str] = field(default_factory=dict)

    @property
    def layers(self) -> list[str]:
        """The names of the low-bit layers."""
        if self.foreign is None:
            return list(self.arithmetic)
        suffix = f".{self.foreign.marker}"
        return [key.removesuffix(suffix) for key in self.tensors if key.endswith(suffix)]

    def take_weight(self, layer: str, k: int) -> QuantizedWeight:
        """Remove the tensors of a layer with `k` inputs, and return its weight."""
        if self.foreign is None:
            return take_weight(self.tensors, f"{layer}.")
        return self.foreign.take_weight(self.tensors, layer, k)


def read_safetensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return a file's tensors and its metadata."""
    safetensors = optional("safetensors")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
