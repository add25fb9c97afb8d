"""The layers of a calibrated model on torch tensors: random inputs, and the baseline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.ops import codes
from tilewright.ops.reference import epilogues
from tilewright.ops.tensors.programs import ProgramTensors, Sizes
from tilewright.search_space.ir.expressions import CODES
from tilewright.search_space.operators.int8 import Int8Conv2d
from tilewright.search_space.operators.named import LAYOUTS

# The ends of each vector's random values. Those of the scale are over the size of a sum.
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
    op: Any

    def baseline(self) -> Callable[..., Any]:
        """In float32, as an uncompiled model computes it."""
        op, is_conv = self.op, isinstance(self.op, Int8Conv2d)

        def run(x: torch.Tensor, weight: torch.Tensor, residual: Any = None, **vectors: torch.Tensor) -> torch.Tensor:
            along = {name: vector.view(-1, 1, 1) if is_conv else vector for name, vector in vectors.items()}
            values, residual = codes.plain(x).float(), None if residual is None else codes.plain(residual)
            if "zero" in along:
                values = F.pad(values - along["zero"], [op.padding[1]] * 2 + [op.padding[0]] * 2) + along["zero"]
            if is_conv:
                sums = F.conv2d(values, weight.float(), None, op.stride, 0, op.dilation, op.groups)
            else:
                sums = F.linear(values, weight.float())
            if "residual_scale" in along:
                residual = residual * along["residual_scale"] + along.get("residual_shift", 0)
            steps = [step for step in op.steps if step == "residual" or not op.folds]
            result = epilogues.finish(steps, sums * along["scale"] + along["shift"], residual)
            if "multiplier" in along:
                result = result * along["multiplier"] + along["offset"]
            if op.dtype == CODES:
                result = result.clamp_(min=along["lowest"], max=along.get("highest")) if "lowest" in along else result
                return codes.encode(result, codes.empty_codes(result, LAYOUTS[op.layout] if is_conv else (0, 1)))
            if op.dtype == "uint8":
                result = result.nan_to_num_(0).clamp_(min=along.get("lowest", 0)).clamp_(max=along.get("highest", 255))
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

    def _drawn(self, sizes: Sizes, fill: Any, generator: torch.Generator) -> dict[str, torch.Tensor]:
        tensors = super()._drawn(sizes, fill, generator)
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
