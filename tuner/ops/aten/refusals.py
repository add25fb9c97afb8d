"""This module refuses calls that torch decomposes into other arithmetic than eager's, which no lowering repairs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tilewright.errors import InputError


class Refusals(TorchFunctionMode):
    """A mode that raises `InputError` while tracing, for a call whose integer result would differ from eager's."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if _rounds_differently(func, args, kwargs) and not (result.is_floating_point() or result.is_complex()):
            raise InputError(f"{func.__name__} would round integers otherwise than eager; compute it in floats")
        return result


def _rounds_differently(func: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether this call, if its result is integers, rounds them differently in eager and when decomposed.

    Eager blends bytes in fixed point, and has its own order of rounding where it spaces integers by a fraction.
    """
    if func is F.interpolate:
        return kwargs.get("mode") in ("linear", "bilinear", "bicubic", "trilinear")
    if func is torch.arange:
        return any(isinstance(x, float) and x % 1 for x in (*args, *kwargs.values()))
    if func is torch.linspace:
        names = ("start", "end", "steps")
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        start, end, steps = (arguments[name] for name in names)
        plain = all(isinstance(x, int | float) for x in (start, end, steps))
        return not plain or bool(start % 1 or (end - start) % max(steps - 1, 1))
    return func is torch.logspace
