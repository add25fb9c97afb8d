"""Transcendental functions as polynomials that vectorise. LLVM would call libm for each lane.

They take float32 or float64, as scalars or vectors. Comparisons are written so that a NaN passes
through every clamp. docs/programs.md states their errors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from tvm import tirx

from tilewright.schedules.cpu.emit import TirExpr, bits_as, lanes_in, let, like, opaque, vector_type


@dataclass(frozen=True)
class _Format:
    """The constants of one floating-point format."""

    name: str
    integer: str  # the integer dtype of the same width
    fraction_bits: int
    bias: int  # the exponent's bias
    exp_range: tuple[float, float]  # past which exp is 0 or infinity
    exp_series: Sequence[float]  # (exp(r) − 1 − r) / r² on |r| ≤ ln(2) / 2
    ln2_high: float  # so short that its product with any exponent is exact
    terms: int  # of the series for log, sin and cos

    @property
    def rounder(self) -> float:
        """The number whose addition rounds a float to an integer, and leaves that integer in the low bits."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def rounder_bits(self) -> int:
        return (2 * (self.bias + self.fraction_bits) + 1) << self.fraction_bits - 1

    @property
    def ln2_low(self) -> float:
        return float(_LN2 - Fraction(self.ln2_high))


_LN2 = Fraction("0.693147180559945309417232121458176568")
_LOG10_2 = Fraction("0.301029995663981195213738894724493027")
_LOG10_2_HIGH = 19728 / 2**16  # so short that its product with any exponent is exact
_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529")
# The float32 series is a minimax fit of the relative error. The others are Taylor's.
_SINGLE = _Format(
    "float32",
    "int32",
    23,
    127,
    (-104, 89),
    (0.49999994, 0.16666521, 0.04166839, 0.008368736, 0.001381456),
    355 / 512,
    4,
)
_DOUBLE = _Format(
    "float64",
    "int64",
    52,
    1023,
    (-746, 710),
    [1 / math.factorial(n) for n in range(2, 14)],
    round(_LN2 * 2**32) / 2**32,
    10,
)
_EXP2_CUBIC = (1.0, 0.6932829, 0.2422110, 0.0550089)  # on |x| ≤ ½
# erf(x) = x · P(x²) / Q(x²) up to _ERF_ONE, past which erf rounds to 1.
_ERF_P = (1.1283791, 0.19040419, 0.052748445, 0.0037655274, 0.000284882, 2.05012e-06)
_ERF_Q = (1.0, 0.50207406, 0.11410819, 0.014969034, 0.0011625164, 3.809202e-05)
_ERF_ONE = 3.92
# π/2 is subtracted in parts of 33 bits, whose products with a count under 2^20 are exact.
LARGEST_ANGLE = 1e6


def _format(x: TirExpr) -> _Format:
    return _DOUBLE if x.ty.dtype.bits == 64 else _SINGLE


def _cast(x: TirExpr, dtype: str) -> TirExpr:
    return x.astype(vector_type(dtype, lanes_in(x)))


def _rounded(x: TirExpr) -> tuple[TirExpr, TirExpr]:
    """Return the nearest integer, as an integer and as a float."""
    form = _format(x)
    shifted = let(x + like(x, form.rounder))
    bits = bits_as(form.integer, shifted)
    return let(bits - like(bits, form.rounder_bits)), let(shifted - like(x, form.rounder))


def _exp_parts(x: TirExpr) -> tuple[TirExpr, TirExpr]:
    """Return (exponent, rest) with exp(x) = 2^exponent · (1 + rest)."""
    form = _format(x)
    exponent, whole = _rounded(x * like(x, 1 / math.log(2)))
    r = let(whole * like(x, -form.ln2_low) + (whole * like(x, -form.ln2_high) + x))
    return exponent, let(_horner(form.exp_series, r) * (r * r) + r)


def exp(x: TirExpr) -> TirExpr:
    exponent, rest = _exp_parts(_clamp(let(x), *_format(x).exp_range))
    # Two factors, since 2^exponent itself may overflow or be subnormal.
    half = let(exponent >> like(exponent, 1))
    return let((rest + like(x, 1)) * _power_of_two(half, x) * _power_of_two(exponent - half, x))


def exp_of_weight(x: TirExpr) -> TirExpr:
    """Return exp(x) for a float32 x ≤ 0, as in a softmax. Results that would be subnormal, and so slow, are 0."""
    x = let(x)
    exponent, rest = _exp_parts(x)
    scale = let(_power_of_two(exponent, x))
    return let(tirx.Select(x < like(x, -87), like(x, 0), rest * scale + scale))


def exp_of_narrow_weight(x: TirExpr) -> TirExpr:
    """Return `exp_of_weight` to within 1.1e-4, for a weight that is then rounded to bfloat16."""
    x, per_unit = let(x), like(x, 1 / math.log(2))
    x = let(tirx.Select(x < like(x, -88), like(x, -88), x))
    # With the exponent's bias added, the low bits are those of the power of two, which is 0 at the clamp.
    rounder = like(x, _SINGLE.rounder + _SINGLE.bias)
    shifted = let(x * per_unit + rounder)
    rest, bits = let(x * per_unit + let(rounder - shifted)), bits_as("int32", shifted)
    return let(_horner(_EXP2_CUBIC, rest) * bits_as("float32", bits << like(bits, _SINGLE.fraction_bits)))


def expm1(x: TirExpr) -> TirExpr:
    x = let(x)
    return with_sign_of(x, let(tirx.Select(x > like(x, 40), exp(x), _moderate_expm1(_clamp(x, -40, 40)))))


def _moderate_expm1(x: TirExpr) -> TirExpr:
    exponent, rest = _exp_parts(x)
    scale = let(_power_of_two(exponent, x))
    return let(rest * scale + (scale - like(x, 1)))


def tanh(x: TirExpr) -> TirExpr:
    x = let(x)
    grown = opaque(_moderate_expm1(opaque(_clamp(let(magnitude(x) * like(x, 2)), 0, 40))))
    return with_sign_of(x, grown / (grown + like(x, 2)))


def log(x: TirExpr, base: int | None = None) -> TirExpr:
    """Return the logarithm: natural, or to the base 2 or 10.

    The exponent's term is exact, so a power of the base gives a whole number.
    """
    x, form = let(x), _format(x)
    tiny = let(x < like(x, 2.0 ** (1 - form.bias)))
    bits = let(bits_as(form.integer, tirx.Select(tiny, x * like(x, 2.0**form.fraction_bits), x)))
    # x = 2^exponent · (1 + f), with 1 + f from √½ to √2.
    root_half = ((form.bias - 1) << form.fraction_bits) + int((math.sqrt(2) - 1) * 2**form.fraction_bits)
    shift = like(bits, form.fraction_bits)
    exponent = let((bits - like(bits, root_half)) >> shift)
    f = opaque(bits_as(form.name, bits - (exponent << shift)) - like(x, 1))
    whole = let(_cast(_cast(exponent, "int32"), form.name) - tirx.Select(tiny, like(x, form.fraction_bits), like(x, 0)))
    # log(1 + f) = 2·atanh(s) = f − s·(f − series).
    s = opaque(f / (f + like(x, 2)))
    square = let(s * s)
    series = _horner([2 / (2 * n + 3) for n in range(form.terms)], square) * square
    if base is None:
        value = whole * like(x, form.ln2_high) + (f - (s * (f - series) - whole * like(x, form.ln2_low)))
    elif base == 2:
        value = (f - s * (f - series)) * like(x, 1 / math.log(2)) + whole
    else:
        low = whole * like(x, float(_LOG10_2 - Fraction(_LOG10_2_HIGH)))
        value = whole * like(x, _LOG10_2_HIGH) + ((f - s * (f - series)) * like(x, 1 / math.log(10)) + low)
    special = tirx.Select(x < like(x, 0), like(x, math.nan), tirx.Select(tirx.EQ(x, like(x, 0)), like(x, -math.inf), x))
    return let(tirx.Select(tirx.And(x > like(x, 0), x < like(x, math.inf)), value, special))


def log1p(x: TirExpr) -> TirExpr:
    x = let(x)
    rounded = let(x + like(x, 1))
    lost = (x - let(rounded - like(x, 1))) / rounded
    regular = tirx.And(rounded > like(x, 0), rounded < like(x, math.inf))
    return let(tirx.Select(tirx.EQ(x, like(x, 0)), x, log(rounded) + tirx.Select(regular, lost, like(x, 0))))


def erf(x: TirExpr) -> TirExpr:
    """Return the error function of a float32."""
    x = let(x)
    square = let(x * x)
    ratio = x * _horner(_ERF_P, square) / _horner(_ERF_Q, square)
    return let(tirx.Select(x > like(x, _ERF_ONE), like(x, 1), tirx.Select(x < like(x, -_ERF_ONE), like(x, -1), ratio)))


def power(x: TirExpr, y: TirExpr, truncate: Callable[[TirExpr], TirExpr]) -> TirExpr:
    """Return x to the power y, in float32 only. The logarithm is taken in float64, since y multiplies its error."""
    size = let(magnitude(x))
    value = opaque(_cast(exp(opaque(_cast(y, "float64") * log(_cast(size, "float64")))), "float32"))
    integer, half = let(tirx.EQ(truncate(y), y)), let(y * like(y, 0.5))
    value = let(tirx.Select(tirx.Or(tirx.EQ(y, like(y, 0)), tirx.EQ(size, like(x, 1))), like(x, 1), value))
    value = let(tirx.Select(tirx.And(integer, tirx.Not(tirx.EQ(truncate(half), half))), with_sign_of(x, value), value))
    no_root = tirx.And(tirx.And(x < like(x, 0), x > like(x, -math.inf)), tirx.Not(integer))
    return let(tirx.Select(no_root, like(x, math.nan), value))


def sine(x: TirExpr, quarter_turns: int) -> TirExpr:
    """Return sin(x + quarter_turns · π/2), for magnitudes up to `LARGEST_ANGLE`."""
    form, r = _format(x), let(_cast(x, "float64"))
    count, whole = _rounded(r * like(r, 2 / math.pi))
    left = _HALF_PI
    for bits in (32, 65, 118):
        part = Fraction(round(left * 2**bits), 2**bits)
        r, left = let(whole * like(r, -float(part)) + r), left - part
    r, count = opaque(_cast(r, form.name)), opaque(_cast(count, form.integer))
    count, square = let(count + like(count, quarter_turns)), let(r * r)
    odd, even = ([(-1) ** (n + 1) / math.factorial(2 * n + first) for n in range(form.terms + 1)] for first in (3, 2))
    sin = with_sign_of(r, magnitude(_horner(odd[:-1], square) * (square * r) + r))
    value = let(
        tirx.Select(tirx.EQ(count & like(count, 1), like(count, 0)), sin, _horner(even, square) * square + like(r, 1))
    )
    return let(tirx.Select(tirx.EQ(count & like(count, 2), like(count, 0)), value, negated(value)))


FUNCTIONS: dict[str, Callable[[TirExpr], TirExpr]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log2": functools.partial(log, base=2),
    "log10": functools.partial(log, base=10),
    "log1p": log1p,
    "tanh": tanh,
    "erf": erf,
}


def _sign_bit(x: TirExpr) -> tuple[TirExpr, TirExpr]:
    """Return the bits of x as an integer, and the mask of its sign bit."""
    bits = bits_as(_format(x).integer, x)
    return bits, like(bits, -(1 << x.ty.dtype.bits - 1))


def magnitude(x: TirExpr) -> TirExpr:
    bits, sign = _sign_bit(x)
    return bits_as(_format(x).name, bits & ~sign)


def negated(x: TirExpr) -> TirExpr:
    bits, sign = _sign_bit(x)
    return bits_as(_format(x).name, bits ^ sign)


def with_sign_of(x: TirExpr, size: TirExpr) -> TirExpr:
    """Return `size`, with its sign bit set if that of `x` is."""
    bits, sign = _sign_bit(x)
    return let(bits_as(_format(x).name, (bits & sign) | _sign_bit(size)[0]))


def _clamp(x: TirExpr, low: float, high: float) -> TirExpr:
    x = let(tirx.Select(x < like(x, low), like(x, low), x))
    return let(tirx.Select(x > like(x, high), like(x, high), x))


def _horner(coefficients: Sequence[float], x: TirExpr) -> TirExpr:
    value = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + like(x, coefficient)
    return value


def _power_of_two(exponent: TirExpr, x: TirExpr) -> TirExpr:
    form = _format(x)
    return bits_as(form.name, (exponent + like(exponent, form.bias)) << like(exponent, form.fraction_bits))
