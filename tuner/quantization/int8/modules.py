"""The torch modules of a calibrated model. No buffer has one axis: a compiled model would compare it in every call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright.errors import InputError
from tilewright.graph.int8_operators import CONVOLUTION, DEQUANTIZE, LINEAR, QUANTIZE
from tilewright.quantization import save_guard
from tilewright.search_space.ir.codes import ESCAPE

Module = torch.nn.Module
CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d)
_WINDOW = ("in_channels", "out_channels", "kernel_size", "stride", "dilation", "groups", "padding_mode")


def channel_shape(weight: Tensor) -> tuple[int, ...]:
    """That of a vector which is broadcast over a layer's input or result."""
    return (1, -1) if weight.ndim == 2 else (-1, *[1] * (weight.ndim - 2))


def padding_of(layer: Any) -> tuple[int, ...] | None:
    """A convolution's, if it is as many zeros on both sides."""
    if layer.padding_mode != "zeros":
        return None
    if not isinstance(layer.padding, str):
        return tuple(layer.padding)
    spans = zip(layer.kernel_size, layer.dilation, strict=True)
    totals = [(taps - 1) * apart * (layer.padding == "same") for taps, apart in spans]
    return None if any(total % 2 for total in totals) else tuple(total // 2 for total in totals)


class Quantizer(Module):
    """Rounds a tensor to codes, with a step and a zero point for each channel. Layers that read one tensor share it.

    Within the calibrated range a code fits in a byte. Outside it, the code is as large as it needs to be.

    Attributes:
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

    def forward(self, x: Tensor) -> Any:
        return QUANTIZE(x.detach(), self.multiplier, self.offset)

    def round_input(self, _: Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """A hook for the block that hands its input to a convolution. Its residual connection then reads the same
        codes, and no float tensor has to be stored beside them."""
        if not args:
            return None
        return DEQUANTIZE(self(args[0]), self.multiplier, self.offset, args[0].dtype), *args[1:]


class Int8Layer(Module):
    """A linear layer or a convolution: scale · Σ (x's codes − their zero points) · `codes` + shift.

    Args:
        like: The layer that it replaces. Models read its sizes and its weight's dtype.
    """

    codes: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, like: Any, quantizer: Quantizer, codes: Tensor, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.quantizer, self.float_dtype = quantizer, like.weight.dtype
        for name, tensor in (("codes", codes), ("scale", scale), ("shift", shift)):
            self.register_buffer(name, tensor)
        if codes.ndim == 2:
            self.out_features, self.in_features = codes.shape
            self._transposed = not isinstance(like, torch.nn.Linear)  # as GPT-2's Conv1D is
        else:
            vars(self).update({name: getattr(like, name) for name in _WINDOW}, padding=padding_of(like))
        self.train(like.training)
        save_guard.refuse_saving(Int8Layer)

    @property
    def weight(self) -> Tensor:
        """What its codes stand for, as a new tensor."""
        groups = getattr(self, "groups", 1)
        codes = self.codes.reshape(groups, -1, self.codes.shape[1], self.codes[0, 0].numel())
        values = codes * self.scale.view(groups, -1, 1, 1) * self.quantizer.multiplier.view(groups, 1, -1, 1)
        weight = values.view(self.codes.shape).to(self.float_dtype)
        return weight.T if weight.ndim == 2 and self._transposed else weight

    @property
    def bias(self) -> Tensor:
        return self.shift.flatten().to(self.float_dtype)

    def forward(self, input: Tensor) -> Any:
        if not (x := input).is_floating_point():
            raise InputError(f"an int8 layer takes floats, not {x.dtype}")
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        constants = self.quantizer.offset, self.codes, self.scale, self.shift, dtype
        if self.codes.ndim == 2:
            codes = self.quantizer(x if x.ndim > 1 else x[None]).reshape(-1, x.shape[-1])
            return LINEAR(codes, *constants).view(*x.shape[:-1], self.out_features)
        batched = x.ndim == self.codes.ndim
        codes = self.quantizer(x if batched else x[None])
        result = CONVOLUTION(codes, *constants, self.stride, self.padding, self.dilation, self.groups)
        return result if batched else result[0]

    def extra_repr(self) -> str:
        return "×".join(map(str, self.codes.shape))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        save_guard.refuse_saving(Int8Layer)


@dataclass(frozen=True)
class Unit:
    """Layers that read one tensor, and so become int8 together. A layer is listed under each of its names."""

    quantizer: Quantizer
    layers: Mapping[str, Int8Layer]

    def hook(self, model: Module) -> Sequence[Any]:
        """Returns the handles."""
        host = self.quantizer.host
        return [] if host is None else [model.get_submodule(host).register_forward_pre_hook(self.quantizer.round_input)]
