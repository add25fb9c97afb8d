"""This module has the random inputs and the baseline of a calibrated model's int8 layers."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F

from tilewright.ops import codes
from tilewright.ops.reference import epilogues
from tilewright.ops.tensors.programs import Distribution, ProgramTensors, Sizes
from tilewright.search_space.ir.expressions import CODES
from tilewright.search_space.operators.int8 import Int8Conv2d, Int8Linear
from tilewright.search_space.operators.named import LAYOUTS

# The range of each vector's random values. The scale is then divided by the typical size of a sum.
_RANGES = {
    "scale": (0.5, 1.5),
    "residual_scale": (0.005, 0.01),
    "multiplier": (20, 50),
    "offset": (40, 130),
    "lowest": (0, 60),
    "highest": (150, 255),
}
_PRODUCT_SIZE = 147 * 74  # the root mean squares of a random uint8 and a random int8


class Int8Tensors(ProgramTensors):
    """The tensor side of `Int8Linear` and `Int8Conv2d`."""

    op: Int8Linear | Int8Conv2d

    def baseline(self) -> Callable[..., torch.Tensor]:
        """Return the layer in float32, as an uncompiled model computes it."""
        op = self.op
        conv = op if isinstance(op, Int8Conv2d) else None

        def run(
            x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None = None, **vectors: torch.Tensor
        ) -> torch.Tensor:
            """Compute the layer in float32 from its codes, and round the result to the operator's dtype."""
            if conv is not None:  # the vectors run along the channels
                vectors = {name: vector.view(-1, 1, 1) for name, vector in vectors.items()}
            values = codes.plain(x).float()
            if conv is None:
                sums = F.linear(values, weight.float())
            else:
                if "zero" in vectors:  # the padding holds the zero point
                    padding = [conv.padding[1]] * 2 + [conv.padding[0]] * 2
                    values = F.pad(values - vectors["zero"], padding) + vectors["zero"]
                sums = F.conv2d(values, weight.float(), None, conv.stride, 0, conv.dilation, conv.groups)
            if residual is not None:
                residual = codes.plain(residual)
                if "residual_scale" in vectors:
                    residual = residual * vectors["residual_scale"] + vectors.get("residual_shift", 0)
            steps = [step for step in op.steps if step == "residual" or not op.folds]
            result = epilogues.finish(steps, sums * vectors["scale"] + vectors["shift"], residual)
            if "multiplier" in vectors:
                result = result * vectors["multiplier"] + vectors["offset"]
            if op.dtype == CODES:
                if "lowest" in vectors:
                    result = result.clamp_(min=vectors["lowest"], max=vectors.get("highest"))
                return codes.encode(result, codes.empty_codes(result, (0, 1) if conv is None else LAYOUTS[conv.layout]))
            if op.dtype == "uint8":
                result = (
                    result.nan_to_num_(0).clamp_(min=vectors.get("lowest", 0)).clamp_(max=vectors.get("highest", 255))
                )
            return result.to(getattr(torch, op.dtype))

        return run

    def sample(self, size: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
        """Return inputs whose results hardly ever spill, as a model's ordinary ones do."""
        tensors = super().sample(size, generator)
        if self.op.dtype == CODES:
            for name in tensors.keys() & {"scale", "residual_scale"}:
                tensors[name] /= 8
            if "multiplier" in tensors:
                tensors["multiplier"] /= 2
        return tensors

    def _draw_inputs(
        self, sizes: Sizes, distribution: Distribution, generator: torch.Generator
    ) -> dict[str, torch.Tensor]:
        """Draw inputs whose scales, shifts and bounds are sized so that the results spread over the codes' range."""
        tensors = super()._draw_inputs(sizes, distribution, generator)
        for name in (name for name in _RANGES if name in tensors):
            tensors[name].uniform_(*_RANGES[name], generator=generator)
        tensors["scale"] /= _PRODUCT_SIZE * tensors["weight"][0].numel() ** 0.5
        if self.op.folds:  # as they would be with a multiplier and an offset
            for name in tensors.keys() & {"scale", "residual_scale"}:
                tensors[name] *= 40
            tensors["shift"] += 100
        if self.op.dtype == CODES and "highest" in tensors:
            tensors["highest"][::2] *= 2  # so that a check sees results spill after a ReLU6 too
        return tensors
