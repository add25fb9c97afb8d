"""From GGUF's blocks to the portable layout. Codes, scales and factors are only moved, so every weight stays exact."""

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
    """Attributes:
    fields: The bytes of each part of a block, in order. "scale" and "zero" are float16.
    codes, factors: From a block's parts.
    """

    format: WeightFormat
    fields: dict[str, int]
    codes: Callable[[dict[str, Tensor]], Tensor]
    factors: Callable[[Tensor], Tensor] | None = None

    def weight(self, rows: Tensor) -> QuantizedWeight:
        """From the bytes of each row."""
        k = rows.shape[1] // sum(self.fields.values()) * (self.format.group_size or 0)
        pieces = list(map(self._tensors, rows.split(max(_WEIGHTS_AT_ONCE // k, 1))))
        tensors = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
        return QuantizedWeight(self.format, (len(rows), k), **tensors)

    def _tensors(self, rows: Tensor) -> dict[str, Tensor]:
        sizes, form = list(self.fields.values()), self.format
        parts = dict(zip(self.fields, rows.reshape(-1, sum(sizes)).split(sizes, dim=1), strict=True))
        found = {"codes": pack_bits(self.codes(parts).reshape(len(rows), -1), form.codes.bits)}
        found["scales"] = _halves(parts["scale"])
        if "zero" in parts:  # a K-quant's is subtracted, and any other is added
            found["zeros"] = _halves(parts["zero"]) if self.factors else -_halves(parts["zero"])
        if self.factors:
            found["factors"] = self.factors(parts["factors"]).to(getattr(torch, form.factor_dtype))
        return {name: tensor.reshape(len(rows), -1) for name, tensor in found.items()}


def _halves(pairs: Tensor) -> Tensor:
    return pairs.flatten().clone().view(torch.float16)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes gives the lowest field of all of them, and then the next."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=2).flatten(1)


def _codes(*low: int, high: tuple[int, int] | None = None) -> Callable[[dict[str, Tensor]], Tensor]:
    """The bits and the run of the low part of each code, and those of its high part."""

    def joined(parts: dict[str, Tensor]) -> Tensor:
        codes = _fields(parts["low"], *low)
        return codes if high is None else codes | _fields(parts["high"], *high) << low[0]

    return joined


def _signed_sixes(data: Tensor) -> Tensor:
    """Sixteen, with their low four bits first."""
    return (_fields(data[:, :8], 4, 8) | _fields(data[:, 8:], 2, 4) << 4).short() - 32


def _pairs_of_sixes(data: Tensor) -> Tensor:
    """Four scales and four zeros lie in the first eight bytes. The other four of each have a nibble in the last four
    bytes, and their top bits above the first ones."""
    first, nibbles = data[:, :8].unflatten(1, (2, 4)), _fields(data[:, 8:], 4, 4).unflatten(1, (2, 4))
    scales, zeros = torch.cat([first & 63, nibbles | first >> 6 << 4], dim=2).short().unbind(1)
    return scales | zeros << 8


def _format(dtype: str, subgroup_size: int | None = None) -> WeightFormat:
    zeros, group = "rescale" if dtype.startswith("u") else "none", 256 if subgroup_size else 32
    return WeightFormat(dtype, group, zeros=zeros, scale_dtype="float16", subgroup_size=subgroup_size)


_BOTH = {"scale": 2, "zero": 2}
TYPES = {
    "Q4_0": BlockType(_format("int4"), {"scale": 2, "low": 16}, _codes(4, 16)),
    "Q4_1": BlockType(_format("uint4"), {**_BOTH, "low": 16}, _codes(4, 16)),
    "Q5_0": BlockType(_format("int5"), {"scale": 2, "high": 4, "low": 16}, _codes(4, 16, high=(1, 1))),
    "Q5_1": BlockType(_format("uint5"), {**_BOTH, "high": 4, "low": 16}, _codes(4, 16, high=(1, 1))),
    "Q8_0": BlockType(_format("int8"), {"scale": 2, "low": 32}, lambda parts: parts["low"] ^ 128),
    "IQ4_NL": BlockType(_format("iq4_nl"), {"scale": 2, "low": 16}, _codes(4, 16)),
    "Q2_K": BlockType(_format("uint2", 16), {"factors": 16, "low": 64, **_BOTH}, _codes(2, 32), torch.clone),
    "Q3_K": BlockType(
        _format("int3", 16),
        {"high": 32, "low": 64, "factors": 12, "scale": 2},
        _codes(2, 32, high=(1, 32)),
        _signed_sixes,
    ),
    "Q4_K": BlockType(_format("uint4", 32), {**_BOTH, "factors": 12, "low": 128}, _codes(4, 32), _pairs_of_sixes),
    "Q5_K": BlockType(
        _format("uint5", 32),
        {**_BOTH, "factors": 12, "high": 32, "low": 128},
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
