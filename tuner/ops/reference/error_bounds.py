"""A program's operations in torch, each with a bound on how far a correct kernel may be from it.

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
    """torch's vector loop gives a NaN where the quotient overflows."""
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
# What an operation's own rounding may add, in units of the dtype's epsilon. It includes the reference's.
_ROUNDINGS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "sqrt"), 1),
    **dict.fromkeys(("exp", "expm1", "log", "log2", "log10", "log1p", "tanh", "sin", "cos", "pow"), 5),
    "erf": 8,
}


class Bounded(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor | None = None

    @property
    def slack(self) -> torch.Tensor:
        return torch.zeros((), dtype=torch.float64) if self.error is None else self.error


def gap(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """0 between equal infinities and between NaNs, and infinite between a NaN and a number."""
    same = (a == b) | (a.isnan() & b.isnan())
    return (a.double() - b.double()).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def rounded(value: torch.Tensor, error: torch.Tensor | None, dtype: str, roundings: float) -> Bounded:
    if dtype not in REALS or not roundings:
        return Bounded(value, error)
    limits = torch.finfo(getattr(torch, dtype))
    own = value.abs().nan_to_num_(0, 0).add_(limits.tiny).mul_(roundings * limits.eps)
    return Bounded(value.to(getattr(torch, dtype)).double(), own if error is None else own + error)


def converted(x: Bounded, dtype: str) -> Bounded:
    def convert(value: torch.Tensor) -> torch.Tensor:
        result = (value.float() if dtype in HALVES else value).to(getattr(torch, dtype))
        return result.double() if dtype in REALS else result

    if x.error is not None and dtype == "bool":
        return Bounded(convert(x.value), ((x.value.double().abs() <= x.error) & (x.error > 0)).double())
    if x.error is not None and not x.value.is_floating_point():
        return Bounded(convert(x.value), x.error if dtype in REALS else _anything(x.error > 0))
    return _at_the_ends(convert, x)


def floored(x: Bounded, dtype: torch.dtype) -> Bounded:
    """Return the values rounded down, as a cast to codes does, and held in `dtype`."""
    return _at_the_ends(lambda value: value.to(dtype).floor(), x)


def selected(condition: Bounded, a: Bounded, b: Bounded) -> Bounded:
    value = torch.where(condition.value, a.value, b.value)
    if all(x.error is None for x in (condition, a, b)):
        return Bounded(value)
    error = torch.where(condition.value, a.slack, b.slack)
    if condition.error is not None:
        error = torch.where(condition.error > 0, gap(a.value, b.value) + a.slack + b.slack, error)
    return Bounded(value, error)


def computed(op: str, dtype: str, *operands: Bounded) -> Bounded:
    """`dtype` is that of the operands."""
    value, error = FUNCTIONS[op](*(x.value for x in operands)), None
    if any(x.error is not None for x in operands):
        error = _carried(op, dtype, value, *operands)
    return rounded(value, error, dtype, _ROUNDINGS.get(op, 0))


def _carried(op: str, dtype: str, value: torch.Tensor, a: Bounded, b: Bounded | None = None) -> torch.Tensor:
    if b is None:
        return a.slack if op in ("neg", "abs", "not", "sin", "cos") else _at_the_ends(FUNCTIONS[op], a).slack
    both = a.slack + b.slack
    if op in COMPARISONS:
        return ((gap(a.value, b.value) <= both) & (both > 0)).double()
    if op in ("min", "max") or dtype == "bool":
        return torch.maximum(a.slack, b.slack)
    if dtype not in REALS:
        return _anything(both > 0)
    if op in ("add", "sub"):
        return both
    if op == "mul":
        return sum(
            (x * y).nan_to_num_(0, math.inf) for x, y in ((a.value.abs(), b.slack), (b.value.abs() + b.slack, a.slack))
        )  # type: ignore[return-value]
    corners = (FUNCTIONS[op](a.value + i * a.slack, b.value + j * b.slack) for i in (-1, 1) for j in (-1, 1))
    error = functools.reduce(torch.maximum, (gap(corner, value) for corner in corners))
    pole = (a if op == "pow" else b).value.abs() < (a if op == "pow" else b).slack
    return error.masked_fill(pole, math.inf)


def _at_the_ends(function: Callable[[torch.Tensor], torch.Tensor], x: Bounded) -> Bounded:
    """For a function that only rises."""
    value = function(x.value)
    if x.error is None:
        return Bounded(value)
    return Bounded(value, torch.maximum(*(gap(function(x.value + sign * x.error), value) for sign in (-1, 1))))


def _anything(unsure: torch.Tensor) -> torch.Tensor:
    return torch.where(unsure, math.inf, 0).double()


def summed(total: torch.Tensor, sizes: torch.Tensor, error: torch.Tensor | None, terms: int, dtype: str) -> Bounded:
    """`sizes` is the sum of the terms' magnitudes. Roundings add in quadrature, and a partial sum is
    about as large as the total or, where terms cancel, as `sizes` over the root of their number."""
    own = (sizes * 2 + total.abs() * math.sqrt(terms)).nan_to_num_(0, 0) * torch.finfo(getattr(torch, dtype)).eps
    return rounded(total, own if error is None else own + error, dtype, 1)
