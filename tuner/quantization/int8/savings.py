"""Estimates the time that layers save in int8 on this CPU.

It asks the analytic model and times nothing, so it is quick and always gives the same answer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ops import registry
from tilewright.quantization.int8.modules import CONVOLUTIONS, float_weight, padding_of
from tilewright.quantization.int8.observing import Readers
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.cpu.costs import L2_BYTES_PER_CYCLE
from tilewright.search_space.hardware import Hardware, detect
from tilewright.search_space.ir.expressions import CODES
from tilewright.search_space.operators.int8 import Int8Conv2d, Int8Linear
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.named import Conv2d
from tilewright.search_space.operators.planned import PlannedOperator
from tilewright.search_space.space import Workload
from tilewright.search_space.specs import DTYPE_BYTES
from tilewright.search_space.stepped import ALGORITHM

# No measurement of a model would show a smaller share of its time.
LEAST_SAVING = 1e-4
_ROUNDING_CYCLES = 2  # for each vector, in a pass that no layer's epilogue makes


def savings(units: Sequence[Readers]) -> list[float]:
    """Return what each unit saves in int8, as a share of the time of all layers in floats. It may be negative."""
    hardware = detect()
    times = [_times(unit, hardware) for unit in units]
    total = sum(in_floats for in_floats, _ in times)
    return [(in_floats - in_int8) / total for in_floats, in_int8 in times]


def _times(unit: Readers, hardware: Hardware) -> tuple[float, float]:
    """Return the cycles of all calls of a unit in floats and in int8, at the shape that it most often had."""
    (shape, _), *_ = unit.channels.shapes.most_common(1)
    autocast = torch.is_autocast_enabled("cpu")
    dtype = dtype_of(torch.get_autocast_dtype("cpu") if autocast else unit.layers[0].get_parameter("weight").dtype)
    pairs = [_operators(layer, shape, dtype) for layer in unit.layers]
    in_floats, in_int8 = (sum(_cycles(op, hardware) for op in ops) for ops in zip(*pairs, strict=True))
    rounding = math.prod(shape) / hardware.vector.lanes * _ROUNDING_CYCLES
    if unit.follows_a_layer:
        if all(getattr(layer, "groups", 1) > 1 for layer in unit.layers):
            in_int8 = min(in_int8, in_floats)  # the model of a sliding sum counts the widening of codes, and no bytes
        # In floats it would break a chain of int8 layers: float tensors go in and out, and the result must be rounded.
        in_floats += 2 * math.prod(shape) * (DTYPE_BYTES[dtype] - 1) / L2_BYTES_PER_CYCLE + rounding
    else:
        in_int8 += rounding
    calls = unit.channels.shapes.total()
    return in_floats * calls, in_int8 * calls


@functools.lru_cache(maxsize=1024)
def _cycles(op: PlannedOperator, hardware: Hardware) -> float:
    """Return the time of the operator's best algorithm on one core, with the first choice for each knob."""
    space = registry.space_of(Workload(op, op.sizes[0], hardware, 1))
    return min(space.estimate(space.nearest({ALGORITHM: name})) for name in op.plans(1))


def _operators(layer: torch.nn.Module, shape: tuple[int, ...], dtype: str) -> tuple[PlannedOperator, PlannedOperator]:
    """Return the layer's operator in floats and in int8, for an input of this shape."""
    if not isinstance(layer, CONVOLUTIONS):
        m, (n, k) = math.prod(shape[:-1]), float_weight(layer).shape
        return Linear(m, n, k, dtype=dtype), Int8Linear(m, n, k, dtype, x_dtype=CODES)
    axes = len(layer.kernel_size)
    height, width = (1, *shape[-axes:])[-2:]
    fields: dict[str, Any] = {
        "batch": math.prod(shape[: -axes - 1]),
        "channels": layer.in_channels,
        "height": height,
        "width": width,
        "filters": layer.out_channels,
        "kernel": (1, *layer.kernel_size)[-2:],
        "stride": (1, *layer.stride)[-2:],
        "padding": (0, *(padding_of(layer) or ()))[-2:],
        "dilation": (1, *layer.dilation)[-2:],
        "groups": layer.groups,
        "layout": "nhwc",
        "dtype": dtype,
    }
    return Conv2d(**fields), Int8Conv2d(**fields, x_dtype=CODES)
