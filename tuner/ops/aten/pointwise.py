"""This module lowers pointwise operators. As in eager, halves are computed in float32 and rounded after each one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.aten.registry import (
    Argument,
    Complex,
    Function,
    OutputSpec,
    RealOrComplex,
    Value,
    at,
    cast,
    cast_like,
    compute,
    converted,
    is_tensor,
    lowering,
    select,
)
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.ir.expressions import HALVES, REALS, Expr, Index, Size, apply, compute_dtype, shifted
from tilewright.search_space.ir.library import IR

_Operands = Literal["result", "common", "stepwise"]


def pointwise(*names: str, operands: _Operands = "result", scalar: bool = False) -> Callable[[Function], Function]:
    """Register a function of elements as the lowering of these ATen operators. See `_by_elements` for the options."""

    def register(function: Function) -> Function:
        lowering(*names)(_by_elements(function, operands, scalar))
        return function

    return register


def _by_elements(
    function: Callable[..., Argument], operands: _Operands = "result", scalar: bool = False
) -> Callable[..., Value]:
    """Return a lowering that broadcasts its arguments, and applies `function` to their elements.

    Args:
        operands: The dtype that the elements are rounded to. "result" is the result's and "common" the operands'
            promoted one, and under both, halves reach `function` as float32. "stepwise" is the result's too, but
            halves stay halves, so that each step of `function` rounds.
        scalar: If true, a second operand that is a single number is not rounded to a half, as in eager's products
            and quotients.
    """

    def lower(out: OutputSpec, *args: Argument | str | None, **kwargs: object) -> Value:
        """Return the tensor of `function` applied to the arguments, after broadcasting and converting them."""
        dtype = _common_dtype(*out.examples) if operands == "common" else out.dtype

        def operand(position: int, indices: Sequence[Size]) -> Value | str | None:
            argument = args[position]
            if argument is None or isinstance(argument, str):
                return argument
            value = at(argument, indices)
            if not (scalar and position == 1 and _is_single(argument)):
                value = _rounded(value, dtype)
            return cast(value, dtype if operands == "stepwise" else compute_dtype(dtype))

        def element(*i: Size) -> Value:
            return cast(function(*(operand(position, i) for position in range(len(args))), **kwargs), out.dtype)

        return compute(out.shape, element)

    return lower


def _is_single(operand: Argument) -> bool:
    return not is_tensor(operand) or math.prod(operand.shape) == 1


def _rounded(value: Argument, dtype: str) -> Argument:
    """Round a value to `dtype`. A Python number that becomes a half stays a number, so it is still a known constant."""
    if dtype not in HALVES or not isinstance(value, int | float):
        return cast(value, dtype)
    with torch_compat.unset_fake_temporarily():
        return torch.tensor(float(value), dtype=torch.float64, device="cpu").to(getattr(torch, dtype)).item()


def _common_dtype(a: Any, b: Any = None, *_: object) -> str:
    """Return the dtype that torch promotes the first two example arguments to."""
    plain = {torch.SymInt: 1, torch.SymFloat: 1.0}
    return dtype_of(a.dtype if b is None else torch.result_type(*(plain.get(type(x), x) for x in (a, b))))


for _name in ("floor", "ceil", "trunc"):
    pointwise(_name)(lambda x, name=_name: apply(name, x) if x.dtype in REALS else x)
for _name in ("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "erf", "tanh", "sin", "cos", "fmod"):
    pointwise(_name)(functools.partial(apply, _name))
for _name in ("and", "or", "xor", "not"):
    pointwise(f"bitwise_{_name}")(functools.partial(apply, _name))
    pointwise(f"logical_{_name}", operands="common")(lambda *x, op=_name: apply(op, *(cast(a, "bool") for a in x)))

pointwise("neg")(lambda x: -x)
pointwise("mul", scalar=True)(lambda a, b: a & b if a.dtype == "bool" else a * b)
pointwise("sub")(lambda a, b, factor=None, alpha=1: a - _scaled(b, alpha if factor is None else factor))
pointwise("rsub")(lambda a, b, factor=None, alpha=1: b - _scaled(a, alpha if factor is None else factor))
pointwise("addcmul")(lambda x, a, b, value=1: x + _scaled(a, value) * b)
pointwise("addcdiv")(lambda x, a, b, value=1: x + _scaled(a, value) / b)
pointwise("reciprocal")(lambda x: cast(1, x.dtype) / x)
pointwise("rsqrt")(lambda x: 1 / apply("sqrt", x))
pointwise("exp2")(lambda x: apply("pow", cast(2, x.dtype), x))
pointwise("tan")(lambda x: apply("sin", x) / apply("cos", x))
pointwise("sigmoid")(lambda x: 1 / (apply("exp", -x) + 1))
pointwise("relu")(functools.partial(IR.activate, "relu"))
pointwise("silu")(functools.partial(IR.activate, "silu"))
pointwise("gelu")(lambda x, approximate="none": IR.activate("gelu" if approximate == "none" else "gelu_tanh", x))
pointwise("leaky_relu", scalar=True)(lambda x, slope=0.01: select(x > 0, x, x * slope))
pointwise("sign")(lambda x: x if x.dtype == "bool" else cast(x > 0, x.dtype) - cast(x < 0, x.dtype))
pointwise("minimum")(functools.partial(apply, "min"))
pointwise("maximum")(functools.partial(apply, "max"))
pointwise("__lshift__", "bitwise_left_shift")(functools.partial(shifted, left=True))
pointwise("__rshift__", "bitwise_right_shift")(functools.partial(shifted, left=False))

pointwise("lt", operands="common")(lambda a, b: a < b)
pointwise("le", operands="common")(lambda a, b: a <= b)
pointwise("gt", operands="common")(lambda a, b: a > b)
pointwise("ge", operands="common")(lambda a, b: a >= b)
pointwise("eq", operands="common")(lambda a, b: _equal(a, b))
pointwise("ne", operands="common")(lambda a, b: ~_equal(a, b))
pointwise("isnan", operands="common")(lambda x: ~_equal(x, x))
pointwise("isinf", operands="common")(lambda x: _equal(apply("abs", x), math.inf) if x.dtype in REALS else False)


def _scaled(value: RealOrComplex, factor: Argument) -> RealOrComplex:
    return value if isinstance(factor, int | float) and factor == 1 else value * cast_like(at(factor, ()), value)


def _equal(a: Value, b: Value | float) -> Expr:
    if isinstance(a, Complex) or isinstance(b, Complex):
        assert isinstance(a, Complex) and isinstance(b, Complex)
        return apply("eq", a.real, b.real) & apply("eq", a.imag, b.imag)
    return apply("eq", a, b)


@pointwise("add")
def _add(a: RealOrComplex, b: RealOrComplex, factor: Argument | None = None, alpha: Argument = 1) -> RealOrComplex:
    alpha = alpha if factor is None else factor
    if isinstance(a, Expr) and a.dtype == "bool":
        return a | (b & cast(alpha, "bool"))
    return a + _scaled(b, alpha)


@lowering("div")
def _div(out: OutputSpec, a: Argument, b: Argument, *mode: str | None, **named: str | None) -> Value:
    """Lower a division. Eager rounds a quotient of halves before it truncates, unless the divisor is one number."""
    return _by_elements(_quotient, "result" if _is_single(b) else "stepwise", scalar=True)(out, a, b, *mode, **named)


lowering("floor_divide")(functools.partial(_div, rounding_mode="floor"))


def _quotient(a: RealOrComplex, b: RealOrComplex, rounding_mode: str | None = None) -> RealOrComplex:
    if not rounding_mode:
        return a / b
    if isinstance(a, Complex):
        raise InputError("a quotient of complex numbers cannot be rounded")
    if rounding_mode == "trunc":
        return apply("trunc", a / b) if a.dtype in REALS else apply("truncdiv", a, b)
    return _floor_divided(a, b)


def _has_other_sign(remainder: Expr, b: Expr) -> Expr:
    """Return whether a remainder is not zero and has another sign than the divisor `b`."""
    return apply("ne", remainder, 0) & apply("ne", remainder < 0, b < 0)


def _floor_divided(a: Expr, b: Expr) -> Expr:
    """Divide as Python's // does, which floors the exact quotient and not the rounded one."""
    if a.dtype not in REALS:
        return apply("floordiv", a, b)
    remainder = apply("fmod", a, b)
    near = (a - remainder) / b - cast_like(_has_other_sign(remainder, b), a)
    whole = apply("floor", near)
    whole = select(near - whole > 0.5, whole + 1, whole)
    return select(apply("eq", b, 0), a / b, select(apply("eq", near, 0), a / b * 0, whole))


@pointwise("remainder")
def _remainder(a: Expr, b: Expr) -> Expr:
    remainder = apply("fmod", a, b)
    return select(_has_other_sign(remainder, b), remainder + b, remainder)


@pointwise("round")
def _round(x: Expr, decimals: int = 0) -> Expr:
    if x.dtype not in REALS or decimals == 0:
        return apply("round", x) if x.dtype in REALS else x
    scale = 10.0 ** abs(decimals)
    return apply("round", x * scale) / scale if decimals > 0 else apply("round", x / scale) * scale


@pointwise("clamp", "clamp_min")
def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    """Clamp a value. Of equal operands, min and max give the second, so x goes second and −0 keeps its sign."""
    x = x if low is None else apply("max", low, x)
    return x if high is None else apply("min", high, x)


pointwise("clamp_max")(lambda x, high: _clamp(x, None, high))


@pointwise("abs", operands="common")
def _abs(x: Value) -> Expr:
    """Return the absolute value. A complex one is scaled by its larger part, so that no square overflows."""
    if not isinstance(x, Complex):
        return x if x.dtype == "bool" else apply("abs", x)
    a, b = apply("abs", x.real), apply("abs", x.imag)
    larger, smaller = apply("max", a, b), apply("min", a, b)
    magnitude = larger * apply("sqrt", (smaller / larger) * (smaller / larger) + 1)
    return select(
        _equal(a, math.inf) | _equal(b, math.inf), cast_like(math.inf, a), select(_equal(larger, 0), 0, magnitude)
    )


@lowering("pow")
def _pow(out: OutputSpec, x: Argument, y: Argument) -> Value:
    return _by_elements(_power)(out, x, y, as_root=out.dtype != "float16")


def _power(x: RealOrComplex, y: RealOrComplex, as_root: bool) -> RealOrComplex:
    """Return x to the power y.

    `as_root` says whether eager computes a power of ±0.5 by a square root, which differs from C's pow at −0 and −∞.
    """
    real_y = y.real if isinstance(y, Complex) and y.imag == cast(0, y.imag.dtype) else y
    exponent = float(real_y.number) if isinstance(real_y, Expr) and real_y.op == "const" else None
    if (
        exponent is not None
        and exponent.is_integer()
        and (-2 <= exponent <= 4 or (exponent > 0 and x.dtype not in REALS))
    ):
        power = _by_squaring(x, abs(int(exponent)))
        return power if exponent >= 0 else cast_like(1, x) / power
    if isinstance(x, Complex):
        raise InputError("a complex power needs a constant, whole exponent of at least -2")
    if exponent in (0.5, -0.5):
        x = x if as_root else select(_equal(x, -math.inf), -x, x + 0)
        return apply("sqrt", x) if exponent > 0 else 1 / apply("sqrt", x)
    return apply("pow", x, y) if x.dtype in REALS else _integer_power(x, y)


def _integer_power(x: Expr, y: Expr) -> Expr:
    """Return x to the power y by squaring, for an exponent that is known only at run time."""
    # An exponent of 64 or more leaves only 0 from an even base, and an odd one's powers repeat.
    power, base, bits_left = cast_like(1, x), x, y
    for _ in range(8 * getattr(torch, x.dtype).itemsize):
        power = select(cast(bits_left & 1, "bool"), power * base, power)
        base, bits_left = base * base, apply("truncdiv", bits_left, 2)
    return select((y < 0) & ~_equal(apply("abs", x), 1), cast_like(0, x), power)


def _by_squaring(x: RealOrComplex, exponent: int) -> RealOrComplex:
    if exponent <= 1:
        return x if exponent else cast_like(1, x)
    half = _by_squaring(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@lowering("where")
def _where(out: OutputSpec, condition: Expr, a: Argument, b: Argument) -> Value:
    return compute(out.shape, lambda *i: select(at(condition, i), cast(at(a, i), out.dtype), cast(at(b, i), out.dtype)))


@lowering("masked_fill")
def _masked_fill(out: OutputSpec, x: Value, mask: Expr, value: Argument) -> Value:
    return _where(out, mask, value, x)


@lowering(torch_compat.aten_to_copy, torch.ops.prims.convert_element_type)
def _to_copy(out: OutputSpec, x: Value, *_: object, **__: object) -> Value:
    return converted(x, out.dtype)


@lowering("copy")
def _copy(out: OutputSpec, _: Value, source: Argument, *__: object, **___: object) -> Value:
    return filled(out, source)


def filled(out: OutputSpec, value: Argument) -> Value:
    """Return a tensor of the result's shape and dtype, to which `value` is broadcast."""
    return compute(out.shape, lambda *i: cast(at(value, i), out.dtype))


lowering("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty")(lambda out, *_, **__: filled(out, 0))
lowering("ones", "ones_like", "new_ones")(lambda out, *_, **__: filled(out, 1))
lowering("full", "full_like", "new_full", "fill", "scalar_tensor")(lambda out, *args, **_: filled(out, args[-1]))


@lowering("arange")
def _arange(out: OutputSpec, *ends: Argument, **_: object) -> Value:
    """Lower a range. It is computed in int64 if its start and step are integers, and else in float64."""
    start, _end, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    dtype: Literal["int64", "float64"] = (
        "int64" if all(isinstance(x, int | Index) for x in (start, step)) else "float64"
    )
    return compute(out.shape, lambda i: cast(cast(i, dtype) * cast(step, dtype) + cast(start, dtype), out.dtype))


@lowering("complex")
def _complex(out: OutputSpec, real: Expr, imag: Expr) -> Value:
    return compute(out.shape, lambda *i: Complex(at(real, i), at(imag, i)))


@lowering(torch_compat.aten_conj, torch_compat.aten_conj_physical, "conj_physical")
def _conj(out: OutputSpec, x: Value) -> Value:
    return compute(out.shape, lambda *i: Complex(x.real[i], -x.imag[i])) if isinstance(x, Complex) else x


@lowering(torch_compat.aten_neg_view)
def _neg_view(out: OutputSpec, x: Value) -> Value:
    return compute(out.shape, lambda *i: -x[i])


@lowering(torch_compat.aten_local_scalar_dense)
def _item(_: OutputSpec, x: Value) -> Value:
    if isinstance(x, Complex):
        raise InputError("the item of a complex tensor cannot be traced")
    item = x[[0] * len(x.shape)]
    if x.dtype in REALS:
        return cast(item, "float64")
    return cast(item, "bool" if x.dtype == "bool" else "int64")
