"""The time that a layer saves in int8."""

from __future__ import annotations

import functools
import math
import statistics
import warnings
from collections import Counter
from typing import Any

import torch

from tilewright.frontend.int8.modules import Int8Layer
from tilewright.measure import timing
from tilewright.search_space.operators.base import Operator, dtype_of
from tilewright.search_space.operators.int8 import Int8Conv2d, Int8Linear
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.named import Conv2d
from tilewright.serving.loading import load

_TIMING_SECONDS, _ROUNDS = 0.05, 5
# An isolated timing cannot tell less than this share of a layer's time from nothing.
_LEAST_SAVING = 0.05


class Savings:
    """Times each distinct layer in int8 and in float, at the shape that it most often had."""

    def __init__(self, db: Any) -> None:
        self._db, self._between = db, functools.cache(self._measured)

    def __call__(self, layer: Int8Layer, shapes: Counter[tuple[int, ...]], batches: int) -> float:
        """The seconds that it saves in a batch."""
        autocast = torch.is_autocast_enabled("cpu")
        dtype = dtype_of(torch.get_autocast_dtype("cpu") if autocast else layer.float_dtype)
        wide, narrow = _operators(layer, shapes.most_common(1)[0][0], dtype)
        return self._between(wide, narrow) * shapes.total() / batches

    def _measured(self, *both: Operator) -> float:
        with warnings.catch_warnings(), torch.autocast("cpu", enabled=False):
            warnings.filterwarnings("ignore", "(?s).*using the default schedule")
            calls = list(map(self._call, both))
        wide, narrow = map(statistics.median, timing.interleave(calls, _TIMING_SECONDS, _ROUNDS))
        return max(wide - narrow, _LEAST_SAVING * wide)

    def _call(self, op: Operator) -> timing.Call:
        def ones(spec: Any) -> torch.Tensor:
            shape, strides = spec.shape_at(op.sizes[0]), spec.strides_at(op.sizes[0])
            return torch.empty_strided(shape, strides, dtype=getattr(torch, spec.dtype)).fill_(1)

        layer = load(op, self._db, fallback=True).bind(**{spec.name: ones(spec) for spec in op.constants})
        return functools.partial(layer, *map(ones, op.variables))


def _operators(layer: Any, shape: tuple[int, ...], dtype: str) -> tuple[Operator, Operator]:
    if layer.codes.ndim == 2:
        sizes = math.prod(shape[:-1]), layer.out_features, layer.in_features
        return Linear(*sizes, dtype=dtype), Int8Linear(*sizes, dtype=dtype)
    axes = layer.codes.ndim - 2
    window = (("kernel_size", 1), ("stride", 1), ("padding", 0), ("dilation", 1))
    pairs = [(neutral, *getattr(layer, name))[-2:] for name, neutral in window]
    height, width = (1, *shape[-axes:])[-2:]
    fields: Any = (
        math.prod(shape[: -axes - 1]),
        layer.in_channels,
        height,
        width,
        layer.out_channels,
        *pairs,
        layer.groups,
    )
    return Conv2d(*fields, layout="nhwc", dtype=dtype), Int8Conv2d(*fields, layout="nhwc", dtype=dtype)  # type: ignore[misc]
