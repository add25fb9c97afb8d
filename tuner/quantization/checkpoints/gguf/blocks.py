"""Converts GGUF's blocks to the portable layout. Codes, scales and factors are only moved, so weights stay exact."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.weights.bits import pack_bits
from tilewright.search_space.weight_formats import WeightFormat

_WEIGHTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class BlockType:
    """A block type is one of GGUF's ways to store a group of weights.

    Attributes:
        fields: The size in bytes of each part of a block, in order. "scale" and "zero" are float16.
        codes: The function that extracts the codes from the blocks' parts.
        factors: For a K-quant, the function that extracts the subgroups' factors from the part "factors".
    """

    format: WeightFormat
    fields: dict[str, int]
    codes: Callable[[dict[str, Tensor]], Tensor]
    factors: Callable[[Tensor], Tensor] | None = None

    def weight(self, rows: Tensor) -> QuantizedWeight:
        """Return the weight whose rows are stored as these rows of bytes."""
        k = rows.shape[1] // sum(self.fields.values()) * (self.format.group_size or 0)
        pieces = list(map(self._tensors, rows.split(max(_WEIGHTS_AT_ONCE // k, 1))))
        tensors = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
        return QuantizedWeight(self.format, (len(rows), k), **tensors)

    def _tensors(self, rows: Tensor) -> dict[str, Tensor]:
        """Split rows of GGUF blocks, given as bytes, into the codes, scales, zeros and factors of the weight."""
        sizes, form = list(self.fields.values()), self.format
        parts = dict(zip(self.fields, rows.reshape(-1, sum(sizes)).split(sizes, dim=1), strict=True))
        tensors = {"codes": pack_bits(self.codes(parts).reshape(len(rows), -1), form.codes.bits)}
        tensors["scales"] = _halves(parts["scale"])
        if "zero" in parts:  # a K-quant's is subtracted, and any other is added
            tensors["zeros"] = _halves(parts["zero"]) if self.factors else -_halves(parts["zero"])
        if self.factors:
            tensors["factors"] = self.factors(parts["factors"]).to(getattr(torch, form.factor_dtype))
        return {name: tensor.reshape(len(rows), -1) for name, tensor in tensors.items()}


def _halves(pairs: Tensor) -> Tensor:
    return pairs.flatten().clone().view(torch.float16)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpack fields of `bits` bits. Each `run` of bytes gives the lowest field of all its bytes, and then the next."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=2).flatten(1)


def _codes(*low: int, high: tuple[int, int] | None = None) -> Callable[[dict[str, Tensor]], Tensor]:
    """Return a function that joins each code's low and high part. Both are given as `_fields`' bits and run."""

    def joined(parts: dict[str, Tensor]) -> Tensor:
        codes = _fields(parts["low"], *low)
        return codes if high is None else codes | _fields(parts["high"], *high) << low[0]

    return joined


def _signed_sixes(data: Tensor) -> Tensor:
    """Unpack sixteen signed factors of six bits. The low four bits of all of them come first."""
    return (_fields(data[:, :8], 4, 8) | _fields(data[:, 8:], 2, 4) << 4).short() - 32


def _pairs_of_sixes(data: Tensor) -> Tensor:
    """Unpack the six-bit factors of eight scales and eight zeros, and put each pair into one int16.

    Four of each lie in the first eight bytes. The other four of each have a nibble in the last four bytes, and their
    top bits above the first ones.
    """
    first, nibbles = data[:, :8].unflatten(1, (2, 4)), _fields(data[:, 8:], 4, 4).unflatten(1, (2, 4))
    scales, zeros = torch.cat([first & 63, nibbles | first >> 6 << 4], dim=2).short().unbind(1)
    return scales | zeros << 8


def _format(dtype: str, subgroup_size: int | None = None) -> WeightFormat:
    zeros, group = "rescale" if dtype.startswith("u") else "none", 256 if subgroup_size else 32
    return WeightFormat(dtype, group, zeros=zeros, scale_dtype="float16", subgroup_size=subgroup_size)


_SCALE_AND_ZERO = {"scale": 2, "zero": 2}
TYPES = {
    "Q4_0": BlockType(_format("int4"), {"scale": 2, "low": 16}, _codes(4, 16)),
    "Q4_1": BlockType(_format("uint4"), {**_SCALE_AND_ZERO, "low": 16}, _codes(4, 16)),
    "Q5_0": BlockType(_format("int5"), {"scale": 2, "high": 4, "low": 16}, _codes(4, 16, high=(1, 1))),
    "Q5_1": BlockType(_format("uint5"), {**_SCALE_AND_ZERO, "high": 4, "low": 16}, _codes(4, 16, high=(1, 1))),
    "Q8_0": BlockType(_format("int8"), {"scale": 2, "low": 32}, lambda parts: parts["low"] ^ 128),
    "IQ4_NL": BlockType(_format("iq4_nl"), {"scale": 2, "low": 16}, _codes(4, 16)),
    "Q2_K": BlockType(_format("uint2", 16), {"factors": 16, "low": 64, **_SCALE_AND_ZERO}, _codes(2, 32), torch.clone),
    "Q3_K": BlockType(
        _format("int3", 16),
        {"high": 32, "low": 64, "factors": 12, "scale": 2},
        _codes(2, 32, high=(1, 32)),
        _signed_sixes,
    ),
    "Q4_K": BlockType(
        _format("uint4", 32), {**_SCALE_AND_ZERO, "factors": 12, "low": 128}, _codes(4, 32), _pairs_of_sixes
    ),
    "Q5_K": BlockType(
        _format("uint5", 32),
        {**_SCALE_AND_ZERO, "factors": 12, "high": 32, "low": 128},
        _codes(4, 32, high=(1, 32)),
        _pairs_of_sixes,
    ),
    "Q6_K": BlockType(
        _format("int6", 16),
        {"low": 128, "high": 64, "factors": 16, "scale": 2},
        _codes(4, 64, high=(2, 32)),
        torch.clone,
    ),
}
