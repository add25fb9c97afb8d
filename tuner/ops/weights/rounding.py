"""This module quantises a float weight by rounding to the nearest level.

A group's scale and zero are called its grid. A grid spans the group's range, or is searched for.
"""

from __future__ import annotations

import itertools
import math

import torch

from tilewright.errors import InputError
from tilewright.ops.weights.bits import pack_bits
from tilewright.ops.weights.fields import WeightFields
from tilewright.ops.weights.validation import expect
from tilewright.search_space.specs import FLOATS
from tilewright.search_space.weight_formats import CodeType, WeightFormat

_SOURCE_DTYPES = (*FLOATS, "float64", "float8_e4m3fn", "float8_e5m2", "int8", "uint8", "int16", "int32", "int64")
# A search tries grids that span these shares of a group's range.
_SHARES = (1, 1.04, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8)


def quantize(weight: object, form: WeightFormat, importance: torch.Tensor | None = None) -> WeightFields:
    """Return the arguments of a `QuantizedWeight`. Given each input's `importance`, search for the best grids."""
    values = expect("weight", weight, _SOURCE_DTYPES, ("n", "k")).float()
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
        """Split a matrix into its whole groups and its short last one, each of shape (rows, groups, size)."""
        if form.scales == "tensor":
            return [matrix.expand(n, k).reshape(1, 1, -1)]
        size = form.group_size or k
        whole, short = matrix[:, : k - k % size], matrix[:, k - k % size :]
        return [part for part in (whole.reshape(len(matrix), k // size, size), short[:, None]) if part.numel()]

    parts = in_groups(values)
    if importance is None or form.scales == "none":
        grids = [_grid(*_range(part, form), form) for part in parts]
    else:
        grids = [_best_grid(*pair, form) for pair in zip(parts, in_groups(importance[None]), strict=True)]
    codes = torch.cat([codes_of(part, *grid, form).flatten(1) for part, grid in zip(parts, grids, strict=True)], dim=1)
    scales = torch.cat([part_scales.flatten(1) for part_scales, _ in grids], dim=1)
    zeros = torch.cat([part_zeros.flatten(1) for _, part_zeros in grids], dim=1)
    return {
        "format": form,
        "shape": (n, k),
        "codes": pack_bits(codes.reshape(n, k), form.codes.bits),
        "scales": None if form.scales == "none" else scales,
        "zeros": None if form.zeros == "none" else zeros,
        "order": None,
    }


def codes_of(values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, form: WeightFormat) -> torch.Tensor:
    """Return the nearest code for each value."""
    scale = scales.float()
    levels = (values + zeros).div_(scale) if form.zeros == "rescale" else (values / scale).add_(zeros)
    return _nearest(levels, form.codes)


def values_of(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, form: WeightFormat) -> torch.Tensor:
    """Return the value that each code stands for."""
    code_type = form.codes
    levels = (
        codes.float().sub_(code_type.offset)
        if code_type.integer
        else torch.tensor(code_type.levels, device="cpu")[codes.int()]
    )
    return levels.mul_(scales).sub_(zeros) if form.zeros == "rescale" else levels.sub_(zeros).mul_(scales)


def _best_grid(groups: torch.Tensor, importance: torch.Tensor, form: WeightFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each group's scale and zero with the least weighted squared error.

    A smaller grid clips the extremes, and is finer for the rest. Signed integers have one more level below 0 than
    above, which a negative scale gives to the other side.
    """
    low, high = _range(groups, form)
    signs = (1, -1) if form.zeros == "none" and -form.codes.span[0] > form.codes.span[1] else (1,)
    best: list[torch.Tensor] = []  # the scales, the zeros and their loss
    for sign, share in itertools.product(signs, _SHARES):
        scales, zeros = _grid(low * share, high * share, form) if sign > 0 else _grid(-high * share, -low * share, form)
        grid = scales * sign, zeros, form
        error = values_of(codes_of(groups, *grid), *grid).sub_(groups)
        loss = error.square_().mul_(importance).sum(-1, keepdim=True)
        candidate = [*grid[:2], loss]
        if best:
            best = [torch.where(loss < best[2], new, old) for new, old in zip(candidate, best, strict=True)]
        else:
            best = candidate
    return best[0], best[1]


def _grid(low: torch.Tensor, high: torch.Tensor, form: WeightFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scales and zeros whose levels span the ranges from `low` to `high`."""
    lowest, highest = form.codes.span
    if form.scales == "none":
        exact = torch.ones_like(high)
    elif form.zeros == "none":
        exact = torch.maximum(high / highest, low / lowest) if lowest else high / highest
    else:
        exact = (high - low) / (highest - lowest)
    exact = torch.where(exact > 0, exact, 1)
    # The scales are rounded up, so that the ends of the range still have a code.
    scales = exact.to(getattr(torch, form.scale_dtype))
    scales = torch.where(scales < exact, scales.nextafter(torch.full_like(scales, math.inf)), scales)
    scale = scales.float()

    zero = lowest * scale - low if form.zeros == "rescale" else lowest - low / scale
    if form.zeros == "quantized":
        zero = zero.round().clamp(0, highest)
    elif form.zeros == "none":
        zero = zero * 0  # a zero that is not finite stays so, and is reported below
    zeros = zero.to(getattr(torch, form.zero_dtype))
    if not (scales.isfinite().all() and zeros.isfinite().all()):
        raise InputError(f"the weight's scales or zeros are too large for {form.scale_dtype}")
    return scales, zeros


def _range(groups: torch.Tensor, form: WeightFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the values that each group's lowest and highest level should stand for.

    These are usually the group's extremes. With two or three levels, the extremes would leave most weights far from any
    level, so each level is the mean of the weights that it replaces.
    """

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
    """Return the code of the level nearest to each value. `values` may be overwritten."""
    if codes.integer:
        return values.round_().clamp_(*codes.span).add_(codes.offset).to(torch.uint8)
    by_level = {level: code for code, level in reversed(list(enumerate(codes.levels))) if not math.isnan(level)}
    levels = values.new_tensor(sorted(by_level))
    nearest = torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2, out_int32=True)
    return values.new_tensor([by_level[level] for level in sorted(by_level)], dtype=torch.uint8)[nearest]
