"""From a float weight to codes, by rounding to the nearest level. It uses no calibration data."""

from __future__ import annotations

import math
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.ops.weights.bits import pack_bits
from tilewright.ops.weights.validation import expect
from tilewright.search_space.operators.base import FLOATS
from tilewright.search_space.operators.weight_formats import CodeType, WeightFormat

_SOURCES = (*FLOATS, "float64", "float8_e4m3fn", "float8_e5m2", "int8", "uint8", "int16", "int32", "int64")


def quantize(weight: object, form: WeightFormat) -> dict[str, Any]:
    """The arguments of a `QuantizedWeight`."""
    values = expect("weight", weight, _SOURCES, ("n", "k")).float()
    (n, k), (lowest, highest) = values.shape, form.codes.span
    least, most = map(float, values.aminmax())
    if form.act_order:
        raise InputError("an order of the inputs comes from calibration, so from_float cannot give act_order")
    if not (math.isfinite(least) and math.isfinite(most)):
        raise InputError("weight holds a NaN or an infinity")
    if form.scales == "none" and form.zeros != "none":
        raise InputError('from_float cannot fit zeros with scales="none"')
    if form.scales == "none" and (least < lowest or most > highest):
        raise InputError(f"{form.dtype} with no scales holds {lowest:g} to {highest:g}, not {least:g} to {most:g}")
    if form.zeros == "none" and least < 0 <= lowest:
        raise InputError(f'{form.dtype} with zeros="none" cannot hold negative weights')

    size = form.group_size or k
    whole, short = values[:, : k - k % size], values[:, k - k % size :]
    parts = (
        [values.reshape(1, 1, -1)] if form.scales == "tensor" else [whole.reshape(n, k // size, size), short[:, None]]
    )
    rounded = zip(*(_round(part, form) for part in parts if part.numel()), strict=True)
    codes, scales, zeros = (torch.cat([part.flatten(1) for part in column], dim=1) for column in rounded)
    return {
        "format": form,
        "shape": (n, k),
        "codes": pack_bits(codes.reshape(n, k), form.codes.bits),
        "scales": None if form.scales == "none" else scales,
        "zeros": None if form.zeros == "none" else zeros,
    }


def _round(groups: torch.Tensor, form: WeightFormat) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, scales and zeros of (rows, groups, size)."""
    lowest, highest = form.codes.span
    low, high = _range(groups, form)
    if form.scales == "none":
        wanted = torch.ones_like(high)
    elif form.zeros == "none":
        wanted = torch.maximum(high / highest, low / lowest) if lowest else high / highest
    else:
        wanted = (high - low) / (highest - lowest)
    wanted = torch.where(wanted > 0, wanted, 1)
    # Rounded up, so that the ends of the range still have a code.
    scales = wanted.to(getattr(torch, form.scale_dtype))
    scales = torch.where(scales < wanted, scales.nextafter(torch.full_like(scales, math.inf)), scales)
    scale = scales.float()

    zero = lowest * scale - low if form.zeros == "rescale" else lowest - low / scale
    zero = zero.round().clamp(0, highest) if form.zeros == "quantized" else zero * (form.zeros != "none")
    zeros = zero.to(getattr(torch, form.zero_dtype))
    if not (scales.isfinite().all() and zeros.isfinite().all()):
        raise InputError(f"the weight's scales or zeros are too large for {form.scale_dtype}")
    levels = (groups + zeros).div_(scale) if form.zeros == "rescale" else (groups / scale).add_(zeros)
    return _nearest(levels, form.codes), scales, zeros


def _range(groups: torch.Tensor, form: WeightFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """What the lowest and the highest level should stand for. With two or three levels, the extremes
    would leave most weights far from any, so those are the means of what they replace."""

    def mean(values: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        total = (values * chosen).sum(-1, keepdim=True, dtype=torch.float64)
        return (total / chosen.sum(-1, keepdim=True).clamp(min=1)).float()

    low, high = groups.aminmax(dim=-1, keepdim=True)
    if form.dtype == "ternary" and form.zeros == "none":
        sizes = groups.abs()
        high = mean(sizes, sizes > 0.7 * sizes.mean(-1, keepdim=True))
        return -high, high
    if form.codes.bits == 1:
        middle = groups.mean(-1, keepdim=True).clamp(low, high)
        low, high = mean(groups, groups <= middle), mean(groups, groups >= middle)
    # A quantized zero is a code, so 0 must be in range. So must it be where the values are nearly
    # constant, or their zero would be a vast number of tiny steps.
    with_zero = (high - low <= high.abs() / 128) | (form.zeros == "quantized")
    return torch.where(with_zero, low.clamp(max=0), low), torch.where(with_zero, high.clamp(min=0), high)


def _nearest(values: torch.Tensor, codes: CodeType) -> torch.Tensor:
    if codes.integer:
        return values.round_().clamp_(*codes.span).add_(codes.offset).to(torch.uint8)
    by_level = {level: code for code, level in reversed(list(enumerate(codes.levels))) if not math.isnan(level)}
    levels = values.new_tensor(sorted(by_level))
    places = torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2, out_int32=True)
    return values.new_tensor([by_level[level] for level in sorted(by_level)], dtype=torch.uint8)[places]
