"""Calls that torch decomposes into other arithmetic than eager's, in a way that no lowering repairs."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tilewright.errors import InputError


class Refusals(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if _rounds(func, args, kwargs) and not (result.is_floating_point() or result.is_complex()):
            raise InputError(f"{func.__name__} would round integers otherwise than eager; compute it in floats")
        return result


def _rounds(func: Any, args: Any, kwargs: Any) -> bool:
    """Eager blends bytes in fixed point, and has its own order of rounding where it spaces integers by a fraction."""
    if func is F.interpolate:
        return kwargs.get("mode") in ("linear", "bilinear", "bicubic", "trilinear")
    if func is torch.arange:
        return any(isinstance(x, float) and x % 1 for x in (*args, *kwargs.values()))
    if func is torch.linspace:
        given = dict(zip(names := ("start", "end", "steps"), args, strict=False)) | kwargs
        start, end, steps = (given[name] for name in names)
        plain = all(isinstance(x, int | float) for x in (start, end, steps))
        return not plain or bool(start % 1 or (end - start) % max(steps - 1, 1))
    return func is torch.logspace
