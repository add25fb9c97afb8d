"""This module applies a product's epilogue in torch, and says how far a result may lie from the exact one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu6": F.relu6,
    "hardswish": F.hardswish,
}
_EPSILON = torch.finfo(torch.float32).eps


def finish(steps: Sequence[str], value: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    """Apply the steps of an epilogue to `value`, in order."""
    for step in steps:
        value = _ACTIVATIONS[step](value) if step != "residual" or residual is None else value + residual
    return value


def truncation(k: int) -> float:
    """Return the error that tensor cores add to a sum of k products, as a share of ‖x‖·‖w‖.

    They truncate their sum after each 16 terms, so those k/16 errors all have one sign. Each is up to ε times a sum
    that is, at four deviations, 4/√k of ‖x‖·‖w‖.
    """
    return float(k**0.5 / 4 * _EPSILON)


def tolerance(magnitude: torch.Tensor, expected: torch.Tensor, dtype: str) -> torch.Tensor:
    """Return the largest error allowed in each element of a product with an epilogue.

    `magnitude` is ‖x‖·‖w‖ plus the magnitude of whatever else is added, for x of mean zero. It is overwritten.
    """
    # Each of k additions rounds a sum of about sqrt(k) terms' size, and the errors add in
    # quadrature: a fifth of ε·‖x‖·‖w‖. The rest covers the epilogue's roundings.
    rounding = torch.finfo(getattr(torch, dtype))
    return magnitude.mul_(6 * _EPSILON).add_(expected.abs().add_(rounding.tiny), alpha=0.51 * rounding.eps)
