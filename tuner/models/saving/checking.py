"""Compares a saved model's results with eager's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tilewright.runtime.saved import structures

# The relative distances that rounding explains in float32 and in narrower types. A wrong graph is off by far more.
FLOAT32, NARROW = 2e-3, 0.15
# Unrelated results lie further apart than this.
WIDEST = 0.7
# Two runs of eager that add in different orders lie no further apart than this.
SUMS = 1e-5
# This share of an integer result may differ, since rounding may turn a near tie, and with it an index.
_OTHER_INTEGERS = 0.02
# Elements of at least this magnitude, such as a mask's -1e38, would hide the errors of all others.
_HUGE = 1e8
# Results are compared in pieces of this many elements, whose copies in float64 stay in the cache.
_PIECE = 1 << 16

NamedValue = tuple[str, object]  # a tensor or an integer, with its name for messages


def flattened(result: object, inputs: Sequence[torch.Tensor], names: Sequence[str]) -> list[NamedValue]:
    """List all that a call leaves behind: its result's tensors and integers, and its inputs."""
    leaves: list[NamedValue] = []
    structures.described(result, "the result", lambda item: type(item) is int or torch.is_tensor(item), leaves)
    return [*leaves, *zip(names, inputs, strict=True)]


def difference(expected: Sequence[NamedValue], actual: Sequence[NamedValue], tolerance: float) -> str | None:
    """Describe the first difference between two outcomes that rounding does not explain, or return None."""
    if len(expected) != len(actual):
        return f"it gives {len(actual)} values, and eager {len(expected)}"
    for (name, expected_value), (_, actual_value) in zip(expected, actual, strict=True):
        eager, ours = torch.as_tensor(expected_value), torch.as_tensor(actual_value)
        if (eager.shape, eager.dtype) != (ours.shape, ours.dtype):
            return f"{name} is {ours.dtype} {tuple(ours.shape)}, and in eager {eager.dtype} {tuple(eager.shape)}"
        if eager.is_floating_point() or eager.is_complex():
            error = relative_error(eager, ours)
            if not error <= tolerance:  # the error may be NaN
                return f"{name} differs from eager by {error:.2g} of its size"
        else:
            share = float((eager != ours).sum()) / max(eager.numel(), 1)
            if share > _OTHER_INTEGERS:
                return f"{share:.0%} of {name} differs from eager"
    return None


def unsteadiness(one: Sequence[NamedValue], other: Sequence[NamedValue]) -> float:
    """Return a tolerance from two runs of eager that only round differently. Unrelated results still lie outside it."""
    errors = [
        relative_error(first, second)
        for (_, first), (_, second) in zip(one, other, strict=True)
        if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor) and first.is_floating_point()
    ]
    return min(3 * max(errors, default=0), WIDEST)


def relative_error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Return the distance between two tensors, as a share of the expected one's norm.

    Infinities, NaNs and huge elements are compared apart. The error is infinite unless they are in the same places.
    """
    rows = [(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).reshape(-1) for x in (expected, actual)]
    squared_distance = squared_norm = 0.0
    for eager, ours in zip(rows[0].split(_PIECE), rows[1].split(_PIECE), strict=True):
        eager, ours = eager.double(), ours.double()
        squares = float(eager.dot(eager))
        if not squares < _HUGE**2:
            usual = eager.abs() < _HUGE
            if not torch.allclose(ours[~usual], eager[~usual], rtol=0.05, equal_nan=True):
                return math.inf
            eager, ours = eager[usual], ours[usual]
            squares = float(eager.dot(eager))
        residual = ours - eager
        squared_distance += float(residual.dot(residual))
        squared_norm += squares
    if squared_distance == 0:
        return 0.0
    return math.sqrt(squared_distance) / max(math.sqrt(squared_norm), 1e-4 * math.sqrt(len(rows[0])))
