"""This module has a program's operations in torch, each with a bound on how far a correct kernel may be from it.

Floats are held in float64 and rounded to their dtype after each step. An error of None means exact.
Where an operation jumps, as a comparison or a rounding does, the bound covers both sides of the jump.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from tilewright.search_space.ir.expressions import COMPARISONS, HALVES, REALS


def _fmod(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Compute fmod with NumPy for floats, since torch's vector loop gives a NaN where the quotient overflows."""
    if a.dtype not in (torch.float32, torch.float64):
        return torch.fmod(a, b)
    import numpy as np  # a host that only serves bundles does not need it

    with np.errstate(all="ignore"):
        return torch.as_tensor(np.fmod(a.numpy(force=True), b.numpy(force=True)), device=a.device)


FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "neg", "abs", *COMPARISONS)},
    **{name: getattr(torch, name) for name in ("floor", "ceil", "round", "trunc", "sqrt", "pow", "sin", "cos")},
    **{name: getattr(torch, name) for name in ("exp", "expm1", "log", "log2", "log10", "erf", "tanh")},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "fmod": _fmod,
    "log1p": lambda x: torch.where(x.abs() < torch.finfo(x.dtype).tiny, x, x.log1p()),  # torch loses a subnormal
    "min": torch.minimum,
    "max": torch.maximum,
    "floordiv": functools.partial(torch.div, rounding_mode="floor"),
    "truncdiv": functools.partial(torch.div, rounding_mode="trunc"),
}
# The error that an operation's own rounding may add, in units of the dtype's epsilon. It includes the reference's.
_ROUNDINGS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "sqrt"), 1),
    **dict.fromkeys(("exp", "expm1", "log", "log2", "log10", "log1p", "tanh", "sin", "cos", "pow"), 5),
    "erf": 8,
}


class Bounded(NamedTuple):
    """A tensor, with a bound on the absolute error of each element. The error is None if the values are exact."""

    value: torch.Tensor
    error: torch.Tensor | None = None

    @property
    def slack(self) -> torch.Tensor:
        """The error as a tensor, which is zero for exact values."""
        return torch.zeros((), dtype=torch.float64) if self.error is None else self.error


def gap(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return the absolute differences in float64.

    Equal infinities differ by 0, and so do two NaNs. A NaN and a number differ by infinity.
    """
    same = (a == b) | (a.isnan() & b.isnan())
    return (a.double() - b.double()).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def rounded(value: torch.Tensor, error: torch.Tensor | None, dtype: str, roundings: float) -> Bounded:
    """Round a float result to its dtype, and add the error of this many roundings to its bound."""
    if dtype not in REALS or not roundings:
        return Bounded(value, error)
    limits = torch.finfo(getattr(torch, dtype))
    rounding_error = value.abs().nan_to_num_(0, 0).add_(limits.tiny).mul_(roundings * limits.eps)
    return Bounded(
        value.to(getattr(torch, dtype)).double(), rounding_error if error is None else rounding_error + error
    )


def converted(x: Bounded, dtype: str) -> Bounded:
    """Cast to another dtype, and carry the error bound over."""

    def convert(value: torch.Tensor) -> torch.Tensor:
        result = (value.float() if dtype in HALVES else value).to(getattr(torch, dtype))
        return result.double() if dtype in REALS else result

    if x.error is not None and dtype == "bool":
        return Bounded(convert(x.value), ((x.value.double().abs() <= x.error) & (x.error > 0)).double())
    if x.error is not None and not x.value.is_floating_point():
        return Bounded(convert(x.value), x.error if dtype in REALS else _unbounded_where(x.error > 0))
    return _monotonic(convert, x)


def floored(x: Bounded, dtype: torch.dtype) -> Bounded:
    """Return the values rounded down, as a cast to codes does, and held in `dtype`."""
    return _monotonic(lambda value: value.to(dtype).floor(), x)


def selected(condition: Bounded, a: Bounded, b: Bounded) -> Bounded:
    """Choose between `a` and `b`. Where the condition is uncertain, the bound covers both."""
    value = torch.where(condition.value, a.value, b.value)
    if all(x.error is None for x in (condition, a, b)):
        return Bounded(value)
    error = torch.where(condition.value, a.slack, b.slack)
    if condition.error is not None:
        error = torch.where(condition.error > 0, gap(a.value, b.value) + a.slack + b.slack, error)
    return Bounded(value, error)


def computed(op: str, dtype: str, *operands: Bounded) -> Bounded:
    """Apply an operation to operands of this dtype, and bound the result's error."""
    value, error = FUNCTIONS[op](*(x.value for x in operands)), None
    if any(x.error is not None for x in operands):
        error = _propagated_error(op, dtype, value, *operands)
    return rounded(value, error, dtype, _ROUNDINGS.get(op, 0))


def _propagated_error(op: str, dtype: str, value: torch.Tensor, a: Bounded, b: Bounded | None = None) -> torch.Tensor:
    """Return the error that the operands' errors cause in `value`, before the operation's own rounding."""
    if b is None:
        return a.slack if op in ("neg", "abs", "not", "sin", "cos") else _monotonic(FUNCTIONS[op], a).slack
    both = a.slack + b.slack
    if op in COMPARISONS:
        return ((gap(a.value, b.value) <= both) & (both > 0)).double()
    if op in ("min", "max") or dtype == "bool":
        return torch.maximum(a.slack, b.slack)
    if dtype not in REALS:
        return _unbounded_where(both > 0)
    if op in ("add", "sub"):
        return both
    if op == "mul":
        from_b = (a.value.abs() * b.slack).nan_to_num_(0, math.inf)
        from_a = ((b.value.abs() + b.slack) * a.slack).nan_to_num_(0, math.inf)
        return from_b + from_a
    corners = (FUNCTIONS[op](a.value + i * a.slack, b.value + j * b.slack) for i in (-1, 1) for j in (-1, 1))
    error = functools.reduce(torch.maximum, (gap(corner, value) for corner in corners))
    singular = a if op == "pow" else b  # the result has a pole where this operand is 0
    return error.masked_fill(singular.value.abs() < singular.slack, math.inf)


def _monotonic(function: Callable[[torch.Tensor], torch.Tensor], x: Bounded) -> Bounded:
    """Apply a function that only rises, whose error is therefore largest at an end of the operand's interval."""
    value = function(x.value)
    if x.error is None:
        return Bounded(value)
    return Bounded(value, torch.maximum(*(gap(function(x.value + sign * x.error), value) for sign in (-1, 1))))


def _unbounded_where(unsure: torch.Tensor) -> torch.Tensor:
    return torch.where(unsure, math.inf, 0).double()


def summed(
    total: torch.Tensor, magnitudes: torch.Tensor, error: torch.Tensor | None, terms: int, dtype: str
) -> Bounded:
    """Bound the error of a sum of `terms` numbers, whose absolute values add up to `magnitudes`.

    Roundings add in quadrature. A partial sum is about as large as the total or, where terms cancel, as `magnitudes`
    over the root of their number.
    """
    rounding_error = (magnitudes * 2 + total.abs() * math.sqrt(terms)).nan_to_num_(0, 0) * torch.finfo(
        getattr(torch, dtype)
    ).eps
    return rounded(total, rounding_error if error is None else rounding_error + error, dtype, 1)
