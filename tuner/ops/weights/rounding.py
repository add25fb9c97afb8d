"""From a float weight to codes, by rounding to the nearest level of a grid that spans each group or is searched for."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.ops.weights.bits import pack_bits
from tilewright.ops.weights.validation import expect
from tilewright.search_space.specs import FLOATS
from tilewright.search_space.weight_formats import CodeType, WeightFormat

_SOURCES = (*FLOATS, "float64", "float8_e4m3fn", "float8_e5m2", "int8", "uint8", "int16", "int32", "int64")
_SHARES = (1, 1.04, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8)  # of a group's range, that a search tries


def quantize(weight: object, form: WeightFormat, importance: torch.Tensor | None = None) -> dict[str, Any]:
    """The arguments of a `QuantizedWeight`. With the `importance` of each input, scales and zeros are searched for."""
    values = expect("weight", weight, _SOURCES, ("n", "k")).float()
    (n, k), (lowest, highest) = values.shape, form.codes.span
    least, most = map(float, values.aminmax())
    if form.act_order:
        raise InputError("an order of the inputs comes from calibration, so from_float cannot give act_order")
    if form.subgroup_size:
        raise InputError("weights with subgroups are read from GGUF files, and cannot be made from floats")
    if not (math.isfinite(least) and math.isfinite(most)):
        raise InputError("weight holds a NaN or an infinity")
    if form.scales == "none" and form.zeros != "none":
        raise InputError('from_float cannot fit zeros with scales="none"')
    if form.scales == "none" and (least < lowest or most > highest):
        raise InputError(f"{form.dtype} with no scales holds {lowest:g} to {highest:g}, not {least:g} to {most:g}")
    if form.zeros == "none" and least < 0 <= lowest:
        raise InputError(f'{form.dtype} with zeros="none" cannot hold negative weights')

    def in_groups(matrix: torch.Tensor) -> list[torch.Tensor]:
        if form.scales == "tensor":
            return [matrix.expand(n, k).reshape(1, 1, -1)]
        size = form.group_size or k
        whole, short = matrix[:, : k - k % size], matrix[:, k - k % size :]
        return [part for part in (whole.reshape(len(matrix), k // size, size), short[:, None]) if part.numel()]

    parts = in_groups(values)
    if importance is None or form.scales == "none":
        grids = [_grid(*_range(part, form), form) for part in parts]
    else:
        grids = [_searched(*pair, form) for pair in zip(parts, in_groups(importance[None]), strict=True)]
    rounded = zip(*((codes_of(part, *grid, form), *grid) for part, grid in zip(parts, grids, strict=True)), strict=True)
    codes, scales, zeros = (torch.cat([part.flatten(1) for part in column], dim=1) for column in rounded)
    return {
        "format": form,
        "shape": (n, k),
        "codes": pack_bits(codes.reshape(n, k), form.codes.bits),
        "scales": None if form.scales == "none" else scales,
        "zeros": None if form.zeros == "none" else zeros,
    }


def codes_of(values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, form: WeightFormat) -> torch.Tensor:
    scale = scales.float()
    levels = (values + zeros).div_(scale) if form.zeros == "rescale" else (values / scale).add_(zeros)
    return _nearest(levels, form.codes)


def values_of(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, form: WeightFormat) -> torch.Tensor:
    kind = form.codes
    levels = codes.float().sub_(kind.offset) if kind.integer else torch.tensor(kind.levels, device="cpu")[codes.int()]
    return levels.mul_(scales).sub_(zeros) if form.zeros == "rescale" else levels.sub_(zeros).mul_(scales)


def _searched(groups: torch.Tensor, importance: torch.Tensor, form: WeightFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """The grid of each group with the least weighted squared error. A smaller one clips the extremes, and is finer for
    the rest. Signed integers have one more level below 0 than above, which a negative scale gives to the other side."""
    low, high = _range(groups, form)
    signs = (1, -1) if form.zeros == "none" and -form.codes.span[0] > form.codes.span[1] else (1,)
    best: list[torch.Tensor] = []
    for sign, share in itertools.product(signs, _SHARES):
        scales, zeros = _grid(low * share, high * share, form) if sign > 0 else _grid(-high * share, -low * share, form)
        grid = scales * sign, zeros, form
        error = values_of(codes_of(groups, *grid), *grid).sub_(groups)
        found = [*grid[:2], error.square_().mul_(importance).sum(-1, keepdim=True)]
        best = [torch.where(found[2] < best[2], *pair) for pair in zip(found, best, strict=True)] if best else found
    return best[0], best[1]


def _grid(low: torch.Tensor, high: torch.Tensor, form: WeightFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and zeros whose levels span these ranges."""
    lowest, highest = form.codes.span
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
    return scales, zeros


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
