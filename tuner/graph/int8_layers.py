"""The layers of a calibrated model, which multiply int8 weights by activations that were rounded to codes."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch.fx import Node

from tilewright.graph.layers import Arguments, ImageLayer, Layer, LayerPart, WeightView
from tilewright.ops.tensors.int8 import Int8Tensors
from tilewright.runtime.kernel import Kernel
from tilewright.search_space.operators.int8 import Int8Conv2d, Int8Linear


@dataclass(frozen=True)
class CodeScaling:
    """The two vectors that round a tensor to codes: code = floor(value · multiplier + offset)."""

    multiplier: WeightView
    offset: WeightView

    @classmethod
    def of(cls, node: Node) -> Self | None:
        """Return the vectors that a node quantises or dequantises with, or None unless both are weights."""
        multiplier, offset = map(WeightView.of, node.args[1:3])
        return cls(multiplier, offset) if multiplier and offset else None


@dataclass(frozen=True, kw_only=True)
class CalibratedPart(LayerPart):
    """Holds the weights of an int8 layer of the model. Each channel of its result is (sum · scale + bias) · gains.

    Attributes:
        scale: The vector that turns the integer sums into values.
        gains: Numbers and vectors that the model multiplies the result by.
        unbiased: The columns whose bias is left out, because nothing downstream depends on it.
    """

    scale: WeightView
    gains: tuple[float | WeightView, ...] = ()
    unbiased: range = range(0)


@dataclass(frozen=True, kw_only=True)
class CalibratedLayer(Layer):
    """The base class of int8 layers. Their x is always codes.

    Attributes:
        offset: The offset that x was rounded with.
        output: The scaling with which the result is rounded to codes, or None if the result is floats.
        residual: The scaling of a residual that is read as codes, or None.
    """

    has_float_weight: ClassVar[bool] = False

    op: Int8Linear | Int8Conv2d
    parts: tuple[CalibratedPart, ...]
    offset: WeightView
    output: CodeScaling | None = None
    residual: CodeScaling | None = None

    @property
    def weight_sources(self) -> tuple[WeightView, ...]:
        """Return every weight that the layer reads, since all its kernel's constants are packed together."""
        sources: list[WeightView | float | None] = []
        for part in self.parts:
            sources += [part.weight, part.bias, part.scale, *part.gains]
        sources.append(self.offset)
        for scaling in filter(None, (self.output, self.residual)):
            sources += [scaling.multiplier, scaling.offset]
        return tuple(source for source in sources if isinstance(source, WeightView))

    @property
    def sources(self) -> tuple[WeightView, ...]:
        return self.weight_sources

    @property
    def variant(self) -> Hashable:
        numbers = tuple(tuple(gain for gain in part.gains if isinstance(gain, float)) for part in self.parts)
        return self.op, numbers, tuple(part.unbiased for part in self.parts), super().variant

    def weight(self, arguments: Arguments) -> torch.Tensor:
        return self._joined_weights(arguments)

    def pack(self, kernel: Kernel, arguments: Arguments, device: torch.device | None) -> Sequence[torch.Tensor]:
        return kernel.code.pack(self._constants(arguments), device)

    def __call__(self, arguments: Arguments, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        if residual is not None:
            residual = self._shaped_like_result(residual)
        result: torch.Tensor = Int8Tensors(self.op).baseline()(x, residual=residual, **self._constants(arguments))
        return result

    def _shaped_like_result(self, residual: torch.Tensor) -> torch.Tensor:
        return residual.reshape(-1, self.width)

    def _constants(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        """Compute the operator's constants. The vectors are worked out in float64, and rounded once."""
        weight, zero_points = self.weight(arguments), _vector(self.offset, arguments).floor()
        scale, shift = self._scale_and_shift(arguments)
        # The kernel multiplies the codes as they are, so the shift takes out what their zero points add to the sums.
        groups = self.op.groups if isinstance(self.op, Int8Conv2d) else 1
        weight_sums = weight.reshape(groups, self.width // groups, weight.shape[1], -1).sum(3, dtype=torch.float64)
        vectors = {"scale": scale, "shift": shift - scale * (weight_sums @ zero_points.view(groups, -1, 1)).flatten()}
        if self.output:
            vectors["multiplier"] = _vector(self.output.multiplier, arguments)
            vectors["offset"] = _vector(self.output.offset, arguments)
        if self.residual:
            step = 1 / _vector(self.residual.multiplier, arguments)
            vectors["residual_scale"] = step
            vectors["residual_shift"] = -_vector(self.residual.offset, arguments).floor() * step
        if self.op.folds:
            vectors = _with_rounding_folded(vectors, self.epilogue)
        constants = {"weight": weight}
        if isinstance(self.op, Int8Conv2d) and any(self.op.padding):
            constants["zero"] = zero_points.to(torch.uint8)
        return constants | {name: vector.float() for name, vector in vectors.items()}

    def _scale_and_shift(self, arguments: Arguments) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the factor and the summand that turn each channel's centred sum into the input of the epilogue."""
        scales, shifts = [], []
        for part in self.parts:
            gain = torch.ones((), dtype=torch.float64)
            for factor in part.gains:
                gain = gain * (_vector(factor, arguments) if isinstance(factor, WeightView) else factor)
            assert part.bias
            shift = _vector(part.bias, arguments) * gain
            shift[part.unbiased.start : part.unbiased.stop] = 0
            scales.append(_vector(part.scale, arguments) * gain)
            shifts.append(shift)
        return torch.cat(scales), torch.cat(shifts)


@dataclass(frozen=True, kw_only=True)
class CalibratedLinear(CalibratedLayer):
    """A linear layer of a calibrated model."""

    op: Int8Linear

    def with_gain(self, gain: float | WeightView) -> Self:
        """Return the layer with its result multiplied by a number, or by a vector along its channels."""
        (part,) = self.parts
        return dataclasses.replace(self, parts=(dataclasses.replace(part, gains=(*part.gains, gain)),))


@dataclass(frozen=True, kw_only=True)
class CalibratedConvolution(CalibratedLayer, ImageLayer):
    """A convolution of a calibrated model. A batch norm is folded into its scale and shift, and not into its weight."""

    op: Int8Conv2d

    @property
    def weight_sources(self) -> tuple[WeightView, ...]:
        return (*super().weight_sources, *(self.norm.sources if self.norm else ()))

    def weight(self, arguments: Arguments) -> torch.Tensor:
        return self._with_height(super().weight(arguments))

    def _shaped_like_result(self, residual: torch.Tensor) -> torch.Tensor:
        return self._with_height(residual)

    def _scale_and_shift(self, arguments: Arguments) -> tuple[torch.Tensor, torch.Tensor]:
        scale, shift = super()._scale_and_shift(arguments)
        if self.norm is None:
            return scale, shift
        return scale * self.norm.factors(arguments), self.norm.applied(shift, arguments)


def _vector(source: WeightView, arguments: Arguments) -> torch.Tensor:
    return source.read(arguments).flatten().double()


def _with_rounding_folded(vectors: dict[str, torch.Tensor], epilogue: Sequence[str]) -> dict[str, torch.Tensor]:
    """Fold the result's multiplier and offset into the other vectors. A ReLU or a ReLU6 becomes limits on the codes."""
    multiplier, offset = vectors["multiplier"], vectors["offset"]
    shift = vectors["shift"] + vectors.get("residual_shift", 0)
    folded = {"scale": vectors["scale"] * multiplier, "shift": shift * multiplier + offset}
    if "residual" in epilogue:
        folded["residual_scale"] = vectors.get("residual_scale", 1) * multiplier
    if "relu6" in epilogue:
        folded["highest"] = 6 * multiplier + offset
    if "relu" in epilogue or "relu6" in epilogue:
        folded["lowest"] = offset
    return folded
