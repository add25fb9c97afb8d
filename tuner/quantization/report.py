"""The report of what `quantize` did to a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn import Module

from tilewright.ops.reference.error_bounds import gap
from tilewright.quantization.batches import Sample
from tilewright.quantization.budget import relative_change
from tilewright.quantization.quantized_embedding import QuantizedEmbedding
from tilewright.quantization.quantized_linear import QuantizedLinear


@dataclass(frozen=True)
class Report:
    """A report says what `quantize` did.

    `error`, `largest_error` and `agreement` compare the first float output on the sample inputs, if there were any.

    Attributes:
        layers: The names of the layers that were swapped.
        float_bytes, quantized_bytes: The size of those layers' weights, before and after.
        error: The norm of the change over the norm of the output.
        largest_error: The largest change of an element.
        agreement: The share of rows whose largest element kept its position. For logits, that is the same prediction.
        wide: With calibration, the layers that did not get the format, each with the reason.
    """

    layers: tuple[str, ...]
    float_bytes: int
    quantized_bytes: int
    error: float | None = None
    largest_error: float | None = None
    agreement: float | None = None
    wide: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        sizes = (
            f"{len(self.layers)} layers, from {self.float_bytes / 1e6:.4g} MB to {self.quantized_bytes / 1e6:.4g} MB"
        )
        if self.error is None:
            return sizes
        change = f"the output changed by {self.error:.2%}, and by at most {self.largest_error:.3g}"
        summary = f"{sizes}; {change}; {self.agreement:.1%} of its rows kept their largest element"
        return "\n".join([summary, *(f"{name} stays wide: {reason}" for name, reason in self.wide.items())])


class OutputChange(NamedTuple):
    """An output change has the fields of a `Report` that compare outputs. They are None with no sample."""

    error: float | None = None
    largest_error: float | None = None
    agreement: float | None = None


def output_change(model: Module, samples: Sequence[Sample]) -> OutputChange:
    """Run the model on the samples, and compare its outputs with those that the samples hold."""
    if not samples:
        return OutputChange()
    before, after = [sample.output for sample in samples], [sample.batch.run(model) for sample in samples]
    pairs = list(zip(before, after, strict=True))
    agreement = torch.cat([(old.argmax(-1) == new.argmax(-1)).flatten() for old, new in pairs]).double().mean()
    largest = torch.stack([gap(old, new).max() for old, new in pairs]).max()
    return OutputChange(relative_change(before, after), float(largest), float(agreement))


def weight_sizes(replacements: Mapping[Module, Module]) -> tuple[int, int]:
    """Return the bytes of the float layers' weights, and the bytes of the weights of the layers that replace them."""
    float_bytes = quantized_bytes = 0
    for old, new in replacements.items():
        if isinstance(new, QuantizedEmbedding) and not any(new.children()):
            continue  # it shares its weight with the head, which counts for both
        low_bit_layers = [module for module in new.modules() if isinstance(module, QuantizedLinear)]
        float_bytes += old.get_parameter("weight").nbytes
        quantized_bytes += sum(layer.low_bit_weight.unpack().nbytes for layer in low_bit_layers)
        if not low_bit_layers:
            quantized_bytes += sum(buffer.nbytes for buffer in new.buffers(recurse=False))
    return float_bytes, quantized_bytes
