"""Defines the four torch operators that a calibrated model is made of.

The graph's passes turn them into kernels. The implementations here serve eager mode, and compute in float32.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.errors import InputError


@torch.library.custom_op("tilewright::quantize", mutates_args=())
def _quantize(x: Tensor, multiplier: Tensor, offset: Tensor) -> Tensor:
    """Return the codes of x: whole numbers, which lie from 0 to 255 within the calibrated range and are never clipped.

    The offset is a zero point plus ½, so that rounding down gives the nearest code.
    """
    _require_float32(multiplier)
    return torch.empty_like(x, dtype=torch.float32).copy_(torch.addcmul(offset, x, multiplier).floor_())


@_quantize.register_fake
def _quantize_fake(x: Tensor, multiplier: Tensor, offset: Tensor) -> Tensor:
    return torch.empty_like(x, dtype=torch.float32)


@torch.library.custom_op("tilewright::dequantize", mutates_args=())
def _dequantize(codes: Tensor, multiplier: Tensor, offset: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values that the codes stand for."""
    return torch.empty_like(codes, dtype=dtype).copy_((codes - offset.floor()) / multiplier)


@_dequantize.register_fake
def _dequantize_fake(codes: Tensor, multiplier: Tensor, offset: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(codes, dtype=dtype)


@torch.library.custom_op("tilewright::int8_linear", mutates_args=())
def _linear(codes: Tensor, offset: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply the centred codes by an int8 weight, and scale and shift each column of the sums."""
    with torch.autocast("cpu", enabled=False):
        return torch.addcmul(shift, F.linear(codes - offset.floor(), weight.float()), scale).to(dtype)


@_linear.register_fake
def _linear_fake(
    codes: Tensor, offset: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, dtype: torch.dtype
) -> Tensor:
    _require_float32(scale)
    return codes.new_empty((codes.shape[0], weight.shape[0]), dtype=dtype)


@torch.library.custom_op("tilewright::int8_convolution", mutates_args=())
def _convolution(
    codes: Tensor,
    offset: Tensor,
    weight: Tensor,
    scale: Tensor,
    shift: Tensor,
    dtype: torch.dtype,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Convolve the centred codes with int8 filters, and scale and shift each channel of the sums."""
    convolve = F.conv2d if weight.ndim == 4 else F.conv1d
    with torch.autocast("cpu", enabled=False):
        sums = convolve(codes - offset.floor(), weight.float(), None, stride, padding, dilation, groups)
    return torch.addcmul(shift, sums, scale).to(dtype).contiguous()


@_convolution.register_fake
def _convolution_fake(
    codes: Tensor,
    offset: Tensor,
    weight: Tensor,
    scale: Tensor,
    shift: Tensor,
    dtype: torch.dtype,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    _require_float32(scale)
    axes = zip(codes.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    size = [
        (extent + 2 * border - spacing * (taps - 1) - 1) // step + 1 for extent, taps, step, border, spacing in axes
    ]
    return codes.new_empty((codes.shape[0], weight.shape[0], *size), dtype=dtype)


def _require_float32(scales: Tensor) -> None:
    if scales.dtype != torch.float32:
        raise InputError(f"the model was cast to {scales.dtype} after it was quantised; cast it first, or use autocast")


QUANTIZE, DEQUANTIZE, LINEAR, CONVOLUTION = (
    getattr(torch.ops.tilewright, name).default
    for name in ("quantize", "dequantize", "int8_linear", "int8_convolution")
)
