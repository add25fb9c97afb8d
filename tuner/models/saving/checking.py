"""Compares a saved model's results with eager's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.runtime.saved import structures

# The relative distance that rounding explains. A wrong graph is off by far more.
FLOAT32, NARROW = 2e-3, 0.15
# Unrelated results lie further apart than this.
WIDEST = 0.7
# That between two runs of eager that add in another order.
SUMS = 1e-5
# Rounding may also turn a near tie, and with it an index.
_OTHER_INTEGERS = 0.02


def flattened(result: Any, inputs: Sequence[torch.Tensor], names: Sequence[str]) -> list[tuple[str, Any]]:
    """All that a call leaves behind: its result's tensors and numbers, and its inputs."""
    leaves: list[tuple[str, Any]] = []
    structures.described(result, "the result", lambda item: type(item) is int or torch.is_tensor(item), leaves)
    return [*leaves, *zip(names, inputs, strict=True)]


def difference(expected: Sequence[tuple[str, Any]], found: Sequence[tuple[str, Any]], tolerance: float) -> str | None:
    if len(expected) != len(found):
        return f"it gives {len(found)} values, and eager {len(expected)}"
    for (name, wanted), (_, own) in zip(expected, found, strict=True):
        wanted, own = torch.as_tensor(wanted), torch.as_tensor(own)
        if (wanted.shape, wanted.dtype) != (own.shape, own.dtype):
            return f"{name} is {own.dtype} {tuple(own.shape)}, and in eager {wanted.dtype} {tuple(wanted.shape)}"
        if not (wanted.is_floating_point() or wanted.is_complex()):
            if (share := float((wanted != own).sum()) / max(wanted.numel(), 1)) > _OTHER_INTEGERS:
                return f"{share:.0%} of {name} differs from eager"
        elif not (error := relative_error(wanted, own)) <= tolerance:
            return f"{name} differs from eager by {error:.2g} of its size"
    return None


def unsteadiness(one: Sequence[tuple[str, Any]], other: Sequence[tuple[str, Any]]) -> float:
    """A tolerance, from two runs of eager that only round differently. Unrelated results still lie outside it."""
    pairs = ((a, b) for (_, a), (_, b) in zip(one, other, strict=True) if torch.is_tensor(a) and a.is_floating_point())
    return min(3 * max((relative_error(*pair) for pair in pairs), default=0), WIDEST)


def relative_error(wanted: torch.Tensor, own: torch.Tensor) -> float:
    """Infinities and NaNs must be in the same places. Elements of a mask's size, such as -1e38, are compared apart, or
    they would hide all others."""
    wanted, own = (
        torch.view_as_real(x.resolve_conj()).double() if x.is_complex() else x.double() for x in (wanted, own)
    )
    usual = wanted.abs() < 1e8
    if not torch.allclose(own[~usual], wanted[~usual], rtol=0.05, equal_nan=True):
        return float("inf")
    distance = float((own[usual] - wanted[usual]).norm())
    return distance and distance / max(float(wanted[usual].norm()), 1e-4 * wanted.numel() ** 0.5)
