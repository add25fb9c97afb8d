"""Transcendental functions as float32 polynomials that vectorise. LLVM would call libm for each lane.

The coefficients are minimax fits of the relative error. Comparisons are written so that a NaN
passes through every clamp.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tilewright.schedules.cpu.emit import Expr, let

# (exp(r) − 1 − r) / r² on |r| ≤ ln(2) / 2.
_EXP = (0.49999994, 0.16666521, 0.04166839, 0.008368736, 0.001381456)
# erf(x) = x · P(x²) / Q(x²) up to _ERF_ONE, past which erf rounds to 1.
_ERF_P = (1.1283791, 0.19040419, 0.052748445, 0.0037655274, 0.000284882, 2.05012e-06)
_ERF_Q = (1.0, 0.50207406, 0.11410819, 0.014969034, 0.0011625164, 3.809202e-05)
_ERF_ONE = 3.92
# The high part of ln(2) has 9 bits, so its product with any exponent is exact.
_LN2_HIGH = 355 / 512
# Adding 1.5 · 2^23 rounds to an integer, and leaves that integer in the low bits.
_ROUND = 12582912.0
_ROUND_BITS = 0x4B400000


def exp(x: Expr) -> Expr:
    x = _clamp(let(x), -104.0, 89.0)  # 0 and infinity, in float32
    shifted = let(x * (1 / math.log(2)) + _ROUND)
    exponent = let(tirx.reinterpret("int32", shifted) - _ROUND_BITS)
    whole = let(exponent.astype("float32"))
    r = let(whole * (_LN2_HIGH - math.log(2)) + (whole * -_LN2_HIGH + x))
    # Two factors, since 2^exponent itself may overflow or be subnormal.
    half = let(exponent >> 1)
    return let((_horner(_EXP, r) * (r * r) + r + 1.0) * _power_of_two(half) * _power_of_two(exponent - half))


def erf(x: Expr) -> Expr:
    x = let(x)
    square = let(x * x)
    ratio = x * _horner(_ERF_P, square) / _horner(_ERF_Q, square)
    return let(tirx.Select(x > _ERF_ONE, _float(1), tirx.Select(x < -_ERF_ONE, _float(-1), ratio)))


FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {"tirx.exp": exp, "tirx.erf": erf}


def _float(value: float) -> Expr:
    return tirx.const(value, "float32")


def _clamp(x: Expr, low: float, high: float) -> Expr:
    x = let(tirx.Select(x < low, _float(low), x))
    return let(tirx.Select(x > high, _float(high), x))


def _horner(coefficients: Sequence[float], x: Expr) -> Expr:
    value = _float(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


def _power_of_two(exponent: Expr) -> Expr:
    return tirx.reinterpret("float32", (exponent + 127) << 23)
