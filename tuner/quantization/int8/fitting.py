"""This module chooses each channel's quantisation step for an activation, and rounds the weights that read it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.quantization.int8.modules import Int8Layer, Quantizer, channel_shape, float_weight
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


def fit(layers: Sequence[Module], channels: Channels, host: str | None) -> list[Int8Layer]:
    """Return the int8 forms of layers that read one tensor. They share a quantizer, which is fitted to `channels`."""
    weights = [float_weight(layer) for layer in layers]
    grouped = [_by_group(weight, getattr(layer, "groups", 1)) for layer, weight in zip(layers, weights, strict=True)]
    low, high = _covered_range(channels)
    powers = _SMOOTHING if weights[0].ndim == 2 else _WINDOW_SMOOTHING
    steps = _best_steps(high - low, grouped, channels.variance.float(), powers)
    shape = channel_shape(weights[0])
    quantizer = Quantizer((1 / steps).view(shape), (_zero_points(low, high, steps) + 0.5).view(shape), host)
    return [
        _round_layer(layer, grouped_weight, quantizer, steps, channels.mean.float())
        for layer, grouped_weight in zip(layers, grouped, strict=True)
    ]


def _covered_range(channels: Channels) -> tuple[Tensor, Tensor]:
    """Return the lowest and the highest value of each channel that must have a code of one byte."""
    low, high = channels.low.double(), channels.high.double()
    if channels.count < _ENOUGH_VALUES:
        reach = _DEVIATIONS * channels.variance.sqrt()
        high = high.maximum(channels.mean + reach)
        if low.min() < 0:  # otherwise the tensor is taken to be never negative, as after a ReLU
            low = low.minimum(channels.mean - reach)
    return low, high


def _best_steps(ranges: Tensor, weights: Sequence[Tensor], variance: Tensor, powers: Sequence[float]) -> Tensor:
    """Return the step of each channel that gives the layers the least error.

    A channel with a larger step has larger weights to make up for it. So outliers move from the activations into the
    weights, as in SmoothQuant, as far as that lowers the error.
    """
    widest = float(ranges.max()) or 1.0
    ranges = ranges.clamp(min=max(_LEAST_RANGE * float(ranges.median()), widest * 1e-6))
    weight_sizes = torch.stack([weight.abs().amax((1, 3)).flatten() for weight in weights]).amax(0).double()
    weight_sizes = weight_sizes.clamp(min=_LEAST_RANGE * float(weight_sizes.median()) or 1)
    candidates = []
    for power in powers:
        for weight_power in (0, 1 - power):
            proportions = ranges**power / weight_sizes**weight_power
            candidates.append((proportions * (ranges / proportions).max() / _LARGEST_CODE).float())
    return min(candidates, key=lambda steps: sum(_noise(weight, steps, variance) for weight in weights))


def _zero_points(low: Tensor, high: Tensor, steps: Tensor) -> Tensor:
    """Place each channel's range among the codes that fit in a byte.

    That changes no result, but codes that spill cost time. So the spare codes lie on both sides, though not far below
    the whole tensor's range, which an activation function may bound.
    """
    spare = _LARGEST_CODE - (high - low) / steps
    below = torch.minimum(spare / 2, (low - _UNDERSHOOT * low.min()) / steps)
    return (below - low / steps).round().float()


def _by_group(weight: Tensor, groups: int) -> Tensor:
    """Return the weight in float32, with the axes group, filter, channel and tap."""
    return weight.float().reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _along_channels(vector: Tensor, weight: Tensor) -> Tensor:
    return vector.view(len(weight), 1, -1, 1)


def _scales(scaled: Tensor) -> Tensor:
    largest = scaled.abs().amax((2, 3), keepdim=True)
    return torch.where(largest > 0, largest / 127, 1)


def _noise(weight: Tensor, steps: Tensor, variance: Tensor) -> float:
    """Return twelve times the variance that rounding both the inputs and the weight adds to the results."""
    scaled = weight * _along_channels(steps, weight)
    spread = _along_channels(variance / steps**2, weight).sum(2, keepdim=True) * weight.shape[3]
    return float(scaled.square().sum() + (scaled.abs().amax((2, 3), keepdim=True).square() * spread).sum() / 127**2)


def _round_layer(layer: Module, grouped: Tensor, quantizer: Quantizer, steps: Tensor, mean: Tensor) -> Int8Layer:
    """Round the layer's weight. The bias takes up what that does to the mean result."""
    weight = float_weight(layer)
    scaled = grouped * _along_channels(steps, grouped)
    scales = _scales(scaled)
    codes = (scaled / scales).round()
    shift = ((scaled - codes * scales) * _along_channels(mean / steps, grouped)).sum((2, 3)).flatten()
    if isinstance(layer.bias, Tensor):
        shift += layer.bias.detach()
    shape = channel_shape(weight)
    codes = codes.to(torch.int8).reshape(weight.shape).contiguous()
    return Int8Layer(layer, quantizer, codes, scales.view(shape), shift.view(shape))
