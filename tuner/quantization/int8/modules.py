"""The torch modules of a calibrated model.

Every buffer has at least two axes, because a compiled model compares its vectors with their copies in every call.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.errors import InputError
from tilewright.graph.int8_operators import CONVOLUTION, DEQUANTIZE, LINEAR, QUANTIZE
from tilewright.quantization.plain_layers import weight_of
from tilewright.quantization.swapping import Unit
from tilewright.search_space.ir.codes import ESCAPE
from tilewright.transformers_compat import RefusesSavePretrained

CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d)
_CONVOLUTION_ATTRIBUTES = ("in_channels", "out_channels", "kernel_size", "stride", "dilation", "groups", "padding_mode")


def channel_shape(weight: Tensor) -> tuple[int, ...]:
    """Return the shape of a vector of channels that broadcasts over the input or the result of a weight's layer."""
    return (1, -1) if weight.ndim == 2 else (-1, *[1] * (weight.ndim - 2))


def float_weight(layer: Module) -> Tensor:
    """Return the weight of a plain linear layer or convolution, with the output channels first."""
    weight = weight_of(layer)
    return layer.get_parameter("weight").detach() if weight is None else weight


def padding_of(layer: torch.nn.Conv1d | torch.nn.Conv2d) -> tuple[int, ...] | None:
    """Return a convolution's padding along each axis, or None unless it is as many zeros on both sides."""
    if layer.padding_mode != "zeros":
        return None
    if not isinstance(layer.padding, str):
        return tuple(layer.padding)
    if layer.padding == "valid":
        return (0,) * len(layer.kernel_size)
    totals = [(taps - 1) * dilation for taps, dilation in zip(layer.kernel_size, layer.dilation, strict=True)]
    return None if any(total % 2 for total in totals) else tuple(total // 2 for total in totals)


class Quantizer(Module):
    """A quantizer rounds a tensor to codes, with a step and a zero point for each channel.

    Layers that read the same tensor share one. Within the calibrated range a code fits in a byte. Outside it, the code
    is as large as it needs to be, and is said to spill.

    Attributes:
        multiplier: The inverse of each channel's step.
        offset: Each channel's zero point plus 0.5, so that truncating rounds to the nearest code.
        host: The name of the module, if any, whose input it rounds: see `round_input`.
    """

    multiplier: Tensor
    offset: Tensor

    def __init__(self, multiplier: Tensor, offset: Tensor, host: str | None = None) -> None:
        super().__init__()
        self.register_buffer("multiplier", multiplier)
        # Where a zero point lies changes no result. But at `ESCAPE`, every 0 would spill.
        self.register_buffer("offset", offset.clamp(max=ESCAPE - 0.5))
        self.host = host

    def forward(self, x: Tensor) -> Tensor:
        codes: Tensor = QUANTIZE(x.detach(), self.multiplier, self.offset)
        return codes

    def round_input(self, _: Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        """Round the input of the host, as its forward pre-hook.

        The host is a block that hands its input to a convolution. Its residual connection then reads the same codes,
        and no float tensor has to be stored beside them.
        """
        if not args:
            return None
        return DEQUANTIZE(self(args[0]), self.multiplier, self.offset, args[0].dtype), *args[1:]


class Int8Layer(RefusesSavePretrained, Module):
    """A linear layer or a convolution: scale · Σ (x's codes − their zero points) · `codes` + shift.

    Args:
        like: The layer that it replaces. Models read its sizes and its weight's dtype.
    """

    codes: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, like: Module, quantizer: Quantizer, codes: Tensor, scale: Tensor, shift: Tensor) -> None:
        """Make the int8 form of the float layer `like`, whose attributes and training mode it takes over."""
        super().__init__()
        self.quantizer, self.float_dtype = quantizer, like.get_parameter("weight").dtype
        for name, tensor in (("codes", codes), ("scale", scale), ("shift", shift)):
            self.register_buffer(name, tensor)
        if isinstance(like, CONVOLUTIONS):
            vars(self).update({name: getattr(like, name) for name in _CONVOLUTION_ATTRIBUTES}, padding=padding_of(like))
        else:
            self.out_features, self.in_features = codes.shape
            self._transposed = not isinstance(like, torch.nn.Linear)  # as GPT-2's Conv1D is
        self.train(like.training)

    @property
    def weight(self) -> Tensor:
        """Return the float weight that the codes stand for, as a new tensor."""
        groups = getattr(self, "groups", 1)
        codes = self.codes.reshape(groups, -1, self.codes.shape[1], self.codes[0, 0].numel())
        values = codes * self.scale.view(groups, -1, 1, 1) * self.quantizer.multiplier.view(groups, 1, -1, 1)
        weight = values.view(self.codes.shape).to(self.float_dtype)
        return weight.T if weight.ndim == 2 and self._transposed else weight

    @property
    def bias(self) -> Tensor:
        return self.shift.flatten().to(self.float_dtype)

    def forward(self, input: Tensor) -> Tensor:
        """Quantise the input, and run the int8 product or convolution. The result has x's or autocast's dtype."""
        x = input  # callers may pass it by torch's name for it
        if not x.is_floating_point():
            raise InputError(f"an int8 layer takes floats, not {x.dtype}")
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        constants = self.quantizer.offset, self.codes, self.scale, self.shift, dtype
        if self.codes.ndim == 2:
            codes = self.quantizer(x if x.ndim > 1 else x[None]).reshape(-1, x.shape[-1])
            rows: Tensor = LINEAR(codes, *constants)
            return rows.view(*x.shape[:-1], self.out_features)
        batched = x.ndim == self.codes.ndim
        codes = self.quantizer(x if batched else x[None])
        result: Tensor = CONVOLUTION(codes, *constants, self.stride, self.padding, self.dilation, self.groups)
        return result if batched else result[0]

    def extra_repr(self) -> str:
        return "×".join(map(str, self.codes.shape))


def unit_of(layers: Mapping[str, Int8Layer]) -> Unit:
    """Return the unit of layers that share a quantizer, with the hook that the quantizer's host needs."""
    quantizer = next(iter(layers.values())).quantizer
    return Unit(layers, {} if quantizer.host is None else {quantizer.host: quantizer.round_input})
