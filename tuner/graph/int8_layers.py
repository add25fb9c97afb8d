"""The layers of a calibrated model as steps, with what was fused into them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.fx import Node

from tilewright.graph.layers import Arguments, Layer, LayerPart, OverImages, WeightView
from tilewright.ops.tensors.int8 import Int8Tensors
from tilewright.runtime.kernel import Kernel


@dataclass(frozen=True)
class Codes:
    """The buffers of a `Quantizer`."""

    multiplier: WeightView
    offset: WeightView

    @classmethod
    def of(cls, node: Node) -> Self | None:
        """Those that a node quantises or dequantises with."""
        multiplier, offset = map(WeightView.of, node.args[1:3])
        return cls(multiplier, offset) if multiplier and offset else None


@dataclass(frozen=True, kw_only=True)
class Int8Part(LayerPart):
    """Its bias is the module's shift, but for the columns `unshifted`. The result is then multiplied by the `gains`:
    numbers, and vectors."""

    scale: WeightView
    gains: tuple[float | WeightView, ...] = ()
    unshifted: range = range(0)


@dataclass(frozen=True, kw_only=True)
class Int8Step(Layer):
    """Attributes:
    offset: That of x's codes.
    output, residual: How the result and the residual are held, if as codes.
    """

    parts: tuple[Int8Part, ...]
    offset: WeightView
    output: Codes | None = None
    residual: Codes | None = None

    @property
    def weight_sources(self) -> tuple[WeightView, ...]:
        """All of its sources, since its kernel's constants are packed together."""
        own = (each for part in self.parts for each in (part.weight, part.bias, part.scale, *part.gains))
        ends = (each for codes in (self.output, self.residual) if codes for each in (codes.multiplier, codes.offset))
        return (*(each for each in own if isinstance(each, WeightView)), self.offset, *ends)

    @property
    def sources(self) -> tuple[WeightView, ...]:
        return self.weight_sources

    @property
    def variant(self) -> Any:
        numbers = tuple(tuple(gain for gain in part.gains if isinstance(gain, float)) for part in self.parts)
        return self.op, numbers, tuple(part.unshifted for part in self.parts), super().variant

    def pack(self, kernel: Kernel, arguments: Arguments, device: torch.device | None) -> Sequence[torch.Tensor]:
        return kernel.code.pack(self._constants(arguments), device)

    def __call__(self, arguments: Arguments, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        residual = residual if residual is None else self._like_result(residual)
        result: torch.Tensor = Int8Tensors(self.op).baseline()(x, residual=residual, **self._constants(arguments))
        return result

    def _like_result(self, residual: torch.Tensor) -> torch.Tensor:
        return residual.reshape(-1, self.width)

    def _constants(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        """Those of its operator."""

        def vector(source: Any) -> torch.Tensor:
            return source.read(arguments).flatten().double()  # type: ignore[no-any-return]

        weight, zeros, scales, shifts = self.weight(arguments), vector(self.offset).floor(), [], []
        for part in self.parts:
            gain = torch.ones((), dtype=torch.float64)
            for each in part.gains:
                gain = gain * (each if isinstance(each, float) else vector(each))
            scales.append(vector(part.scale) * gain)
            shifts.append(vector(part.bias) * gain)
            shifts[-1][part.unshifted.start : part.unshifted.stop] = 0
        scale, shift = self._normalised(torch.cat(scales), torch.cat(shifts), arguments)
        groups = getattr(self.op, "groups", 1)
        by_channel = weight.reshape(groups, self.width // groups, weight.shape[1], -1).sum(3, dtype=torch.float64)
        vectors = {"scale": scale, "shift": shift - scale * (by_channel @ zeros.view(groups, -1, 1)).flatten()}
        if self.output:
            vectors |= {"multiplier": vector(self.output.multiplier), "offset": vector(self.output.offset)}
        if self.residual:
            steps = 1 / vector(self.residual.multiplier)
            vectors |= {"residual_scale": steps, "residual_shift": -vector(self.residual.offset).floor() * steps}
        if self.op.folds:
            vectors = _folded(vectors, self.op.steps)
        zero = {"zero": zeros.to(torch.uint8)} if any(getattr(self.op, "padding", ())) else {}
        return {"weight": weight, **zero, **{name: each.float() for name, each in vectors.items()}}

    def _normalised(self, scale: torch.Tensor, shift: torch.Tensor, _: Arguments) -> tuple[torch.Tensor, torch.Tensor]:
        return scale, shift

    def with_gain(self, gain: float | WeightView) -> Self:
        (part,) = self.parts
        return dataclasses.replace(self, parts=(dataclasses.replace(part, gains=(*part.gains, gain)),))


@dataclass(frozen=True, kw_only=True)
class Int8Convolution(Int8Step, OverImages):
    """A batch norm is folded into its scales, and leaves its codes as they are."""

    @property
    def weight_sources(self) -> tuple[WeightView, ...]:
        return (*super().weight_sources, *(self.norm.sources if self.norm else ()))

    def weight(self, arguments: Arguments) -> Any:
        return super().weight(arguments).unsqueeze(2) if self.one_axis else super().weight(arguments)

    def _like_result(self, residual: torch.Tensor) -> torch.Tensor:
        return residual.unsqueeze(2) if self.one_axis else residual

    def _normalised(
        self, scale: torch.Tensor, shift: torch.Tensor, arguments: Arguments
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.norm is None:
            return scale, shift
        return scale * self.norm.factors(arguments), self.norm.applied(shift, arguments)


def _folded(vectors: dict[str, torch.Tensor], steps: Sequence[str]) -> dict[str, torch.Tensor]:
    multiplier, offset = vectors["multiplier"], vectors["offset"]
    shift = vectors["shift"] + vectors.get("residual_shift", 0)
    folded = {"scale": vectors["scale"] * multiplier, "shift": shift * multiplier + offset}
    if "residual" in steps:
        folded["residual_scale"] = vectors.get("residual_scale", 1) * multiplier
    if "relu6" in steps:
        folded["highest"] = 6 * multiplier + offset
    return folded | ({"lowest": offset} if {"relu", "relu6"}.intersection(steps) else {})
