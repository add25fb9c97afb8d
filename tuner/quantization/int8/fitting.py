"""Chooses the steps of a tensor's channels, and rounds the weights that read it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.quantization.int8.modules import Int8Layer, Quantizer, channel_shape
from tilewright.quantization.int8.observing import Channels
from tilewright.search_space.ir.codes import ESCAPE

# How far each channel's step follows its own range, and not the tensor's. At 1 nothing would be left for the values
# that calibration did not see. A convolution's channels detect features, so their ranges vary more with the input.
_SMOOTHING, _WINDOW_SMOOTHING = (0, 0.25, 0.5, 0.625, 0.75), (0, 0.25, 0.5)
# A channel that calibration found almost silent still gets this share of the median range.
_LEAST_RANGE = 0.25
# The extremes of fewer values understate a channel's range, so it also covers this many standard deviations.
_ENOUGH_VALUES, _DEVIATIONS = 1024, 4.5
_LARGEST_CODE = ESCAPE - 1
# Spare codes reach down to this multiple of the tensor's lowest value, and no further.
_UNDERSHOOT = 1.25


def fitted(
    layers: Sequence[Any], weights: Sequence[Tensor], channels: Channels, host: str | None
) -> tuple[Quantizer, list[Int8Layer]]:
    """A channel with a larger step has larger weights to make up for it. So outliers move from the activations into the
    weights, as in SmoothQuant, as far as that lowers the layers' error."""
    grouped = [_by_group(weight, getattr(layer, "groups", 1)) for layer, weight in zip(layers, weights, strict=True)]
    low, high = channels.low.double(), channels.high.double()
    if channels.count < _ENOUGH_VALUES:
        reach = _DEVIATIONS * channels.variance.sqrt()
        low, high = low.minimum((channels.mean - reach) * (low.min() < 0)), high.maximum(channels.mean + reach)
    widest = float((high - low).max()) or 1.0
    ranges = (high - low).clamp(min=max(_LEAST_RANGE * float((high - low).median()), widest * 1e-6))
    sizes = torch.stack([weight.abs().amax((1, 3)).flatten() for weight in grouped]).amax(0).double()
    sizes = sizes.clamp(min=_LEAST_RANGE * float(sizes.median()) or 1)
    powers = _SMOOTHING if weights[0].ndim == 2 else _WINDOW_SMOOTHING
    options = (ranges**power / sizes ** (balance * (1 - power)) for power in powers for balance in (0, 1))
    candidates = [(each * (ranges / each).max() / _LARGEST_CODE).float() for each in options]
    steps = min(candidates, key=lambda steps: sum(_noise(each, steps, channels.variance.float()) for each in grouped))
    zeros = _zero_points(low, high, steps)
    shape = channel_shape(weights[0])
    quantizer = Quantizer((1 / steps).view(shape), (zeros + 0.5).view(shape), host)
    made = zip(layers, weights, grouped, strict=True)
    return quantizer, [_rounded(*each, quantizer, steps, channels.mean.float()) for each in made]


def _zero_points(low: Tensor, high: Tensor, steps: Tensor) -> Tensor:
    """Place each channel's range among the codes that fit in a byte. That changes no result, but codes that spill cost
    time. So the spare codes lie on both sides, though not far below the whole tensor's range, which an activation may
    bound."""
    spare = _LARGEST_CODE - (high - low) / steps
    below = torch.minimum(spare / 2, (low - _UNDERSHOOT * low.min()) / steps)
    return (below - low / steps).round().float()


def _by_group(weight: Tensor, groups: int) -> Tensor:
    """By group, filter, channel and tap."""
    return weight.float().reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _along_channels(vector: Tensor, weight: Tensor) -> Tensor:
    return vector.view(len(weight), 1, -1, 1)


def _scales(scaled: Tensor) -> Tensor:
    largest = scaled.abs().amax((2, 3), keepdim=True)
    return torch.where(largest > 0, largest / 127, 1)


def _noise(weight: Tensor, steps: Tensor, variance: Tensor) -> float:
    """Twelve times the variance that rounding both sides adds to the results."""
    scaled = weight * _along_channels(steps, weight)
    spread = _along_channels(variance / steps**2, weight).sum(2, keepdim=True) * weight.shape[3]
    return float(scaled.square().sum() + (scaled.abs().amax((2, 3), keepdim=True).square() * spread).sum() / 127**2)


def _rounded(
    layer: Any, weight: Tensor, grouped: Tensor, quantizer: Quantizer, steps: Tensor, mean: Tensor
) -> Int8Layer:
    """The bias takes up what rounding the weights does to the mean result."""
    scaled = grouped * _along_channels(steps, grouped)
    scales = _scales(scaled)
    codes = (scaled / scales).round()
    shift = ((scaled - codes * scales) * _along_channels(mean / steps, grouped)).sum((2, 3)).flatten()
    if layer.bias is not None:
        shift += layer.bias.detach()
    shape = channel_shape(weight)
    codes = codes.to(torch.int8).reshape(weight.shape).contiguous()
    return Int8Layer(layer, quantizer, codes, scales.view(shape), shift.view(shape))
