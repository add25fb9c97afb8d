"""Lowerings of pointwise operators. As in eager, halves are computed in float32 and rounded after each."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.aten.registry import (
    Complex,
    Function,
    OutputSpec,
    at,
    cast,
    compute,
    converted,
    is_tensor,
    lowering,
    select,
)
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.ir.expressions import HALVES, REALS, Expr, Index, apply, compute_dtype, shifted
from tilewright.search_space.ir.library import IR


def pointwise(*names: str, **options: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        lowering(*names)(_by_elements(function, **options))
        return function

    return register


def _by_elements(function: Callable[..., Any], operands: str = "result", scalar: bool = False) -> Callable[..., Any]:
    """Lower by a function of values. They are rounded to the dtype of the "result" or to their "common" one, and halves
    then come as float32. Under "stepwise" they stay halves, so that each step rounds. With `scalar`, a second operand
    that is one number is not rounded to a half, as in eager's products and quotients."""

    def lower(out: OutputSpec, *args: Any, **kwargs: Any) -> Any:
        dtype = _common_dtype(*out.examples) if operands == "common" else out.dtype

        def value(place: int, indices: Any) -> Any:
            if args[place] is None or isinstance(args[place], str):
                return args[place]
            element = at(args[place], indices)
            element = element if scalar and place == 1 and _is_single(args[1]) else _rounded(element, dtype)
            return cast(element, dtype if operands == "stepwise" else compute_dtype(dtype))

        places = range(len(args))
        return compute(out.shape, lambda *i: cast(function(*(value(p, i) for p in places), **kwargs), out.dtype))

    return lower


def _is_single(operand: Any) -> bool:
    return not is_tensor(operand) or math.prod(operand.shape) == 1


def _rounded(value: Any, dtype: str) -> Any:
    """A Python number stays one, so that it is still known as a constant."""
    if dtype not in HALVES or not isinstance(value, int | float):
        return cast(value, dtype)
    with torch_compat.unset_fake_temporarily():
        return torch.tensor(float(value), dtype=torch.float64, device="cpu").to(getattr(torch, dtype)).item()


def _common_dtype(a: Any, b: Any = None, *_: Any) -> str:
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


def _scaled(value: Any, factor: Any) -> Any:
    return value if isinstance(factor, int | float) and factor == 1 else value * cast(at(factor, ()), value.dtype)


def _equal(a: Any, b: Any) -> Expr:
    return apply("eq", a.real, b.real) & apply("eq", a.imag, b.imag) if isinstance(a, Complex) else apply("eq", a, b)


@pointwise("add")
def _add(a: Any, b: Any, factor: Any = None, alpha: Any = 1) -> Any:
    alpha = alpha if factor is None else factor
    return a | (b & cast(alpha, "bool")) if a.dtype == "bool" else a + _scaled(b, alpha)


@lowering("div")
def _div(out: OutputSpec, a: Any, b: Any, *mode: Any, **named: Any) -> Any:
    """Eager rounds a quotient of halves before it truncates, unless the divisor is one number."""
    return _by_elements(_divided, "result" if _is_single(b) else "stepwise", scalar=True)(out, a, b, *mode, **named)


lowering("floor_divide")(functools.partial(_div, rounding_mode="floor"))


def _divided(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return apply("trunc", a / b) if a.dtype in REALS else apply("truncdiv", a, b)
    return _floor_divided(a, b) if rounding_mode else a / b


def _other_sign(rest: Expr, b: Expr) -> Expr:
    return apply("ne", rest, 0) & apply("ne", rest < 0, b < 0)


def _floor_divided(a: Expr, b: Expr) -> Any:
    """As Python's //, which floors the exact quotient and not the rounded one."""
    if a.dtype not in REALS:
        return apply("floordiv", a, b)
    rest = apply("fmod", a, b)
    near = (a - rest) / b - cast(_other_sign(rest, b), a.dtype)
    whole = apply("floor", near)
    whole = select(near - whole > 0.5, whole + 1, whole)
    return select(apply("eq", b, 0), a / b, select(apply("eq", near, 0), a / b * 0, whole))


@pointwise("remainder")
def _remainder(a: Expr, b: Expr) -> Any:
    rest = apply("fmod", a, b)
    return select(_other_sign(rest, b), rest + b, rest)


@pointwise("round")
def _round(x: Expr, decimals: int = 0) -> Expr:
    if x.dtype not in REALS or decimals == 0:
        return apply("round", x) if x.dtype in REALS else x
    scale = 10.0 ** abs(decimals)
    return apply("round", x * scale) / scale if decimals > 0 else apply("round", x / scale) * scale


@pointwise("clamp", "clamp_min")
def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    """Of equal operands min and max give the second, so −0 stays."""
    x = x if low is None else apply("max", low, x)
    return x if high is None else apply("min", high, x)


pointwise("clamp_max")(lambda x, high: _clamp(x, None, high))


@pointwise("abs", operands="common")
def _abs(x: Any) -> Any:
    if not isinstance(x, Complex):
        return x if x.dtype == "bool" else apply("abs", x)
    a, b = apply("abs", x.real), apply("abs", x.imag)
    larger, smaller = apply("max", a, b), apply("min", a, b)
    size = larger * apply("sqrt", (smaller / larger) * (smaller / larger) + 1)
    return select(
        _equal(a, math.inf) | _equal(b, math.inf), cast(math.inf, a.dtype), select(_equal(larger, 0), 0, size)
    )


@lowering("pow")
def _pow(out: OutputSpec, x: Any, y: Any) -> Any:
    return _by_elements(_power)(out, x, y, as_root=out.dtype != "float16")


def _power(x: Any, y: Any, as_root: bool) -> Any:
    """`as_root` is whether eager takes ±0.5 for a square root, which differs from C's pow at −0 and −∞."""
    known = y.real if isinstance(y, Complex) and y.imag == cast(0, y.imag.dtype) else y
    exponent = float(known.number) if isinstance(known, Expr) and known.op == "const" else None
    if (
        exponent is not None
        and exponent.is_integer()
        and (-2 <= exponent <= 4 or (exponent > 0 and x.dtype not in REALS))
    ):
        power = _by_squaring(x, abs(int(exponent)))
        return power if exponent >= 0 else cast(1, x.dtype) / power
    if exponent in (0.5, -0.5):
        x = x if as_root else select(_equal(x, -math.inf), -x, x + 0)
        return apply("sqrt", x) if exponent > 0 else 1 / apply("sqrt", x)
    if x.dtype in REALS or isinstance(x, Complex):
        return apply("pow", x, y)
    # An exponent of 64 or more leaves only 0 from an even base, and an odd one's powers repeat.
    power, base, left = cast(1, x.dtype), x, y
    for _ in range(8 * getattr(torch, x.dtype).itemsize):
        power, base, left = select(cast(left & 1, "bool"), power * base, power), base * base, apply("truncdiv", left, 2)
    return select((y < 0) & ~_equal(apply("abs", x), 1), cast(0, x.dtype), power)


def _by_squaring(x: Any, exponent: int) -> Any:
    if exponent <= 1:
        return x if exponent else cast(1, x.dtype)
    half = _by_squaring(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@lowering("where")
def _where(out: OutputSpec, condition: Expr, a: Any, b: Any) -> Any:
    return compute(out.shape, lambda *i: select(at(condition, i), cast(at(a, i), out.dtype), cast(at(b, i), out.dtype)))


@lowering("masked_fill")
def _masked_fill(out: OutputSpec, x: Any, mask: Expr, value: Any) -> Any:
    return _where(out, mask, value, x)


@lowering(torch_compat.aten_to_copy, torch.ops.prims.convert_element_type)
def _to_copy(out: OutputSpec, x: Any, *_: Any, **__: Any) -> Any:
    return converted(x, out.dtype)


@lowering("copy")
def _copy(out: OutputSpec, _: Any, source: Any, *__: Any, **___: Any) -> Any:
    return filled(out, source)


def filled(out: OutputSpec, value: Any) -> Any:
    return compute(out.shape, lambda *i: cast(at(value, i), out.dtype))


lowering("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty")(lambda out, *_, **__: filled(out, 0))
lowering("ones", "ones_like", "new_ones")(lambda out, *_, **__: filled(out, 1))
lowering("full", "full_like", "new_full", "fill", "scalar_tensor")(lambda out, *args, **_: filled(out, args[-1]))


@lowering("arange")
def _arange(out: OutputSpec, *ends: Any, **_: Any) -> Any:
    start, _end, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    dtype = "int64" if all(isinstance(x, int | Index) for x in (start, step)) else "float64"
    return compute(out.shape, lambda i: cast(cast(i, dtype) * cast(step, dtype) + cast(start, dtype), out.dtype))


@lowering("complex")
def _complex(out: OutputSpec, real: Expr, imag: Expr) -> Any:
    return compute(out.shape, lambda *i: Complex(at(real, i), at(imag, i)))


@lowering(torch_compat.aten_conj, torch_compat.aten_conj_physical, "conj_physical")
def _conj(out: OutputSpec, x: Any) -> Any:
    return compute(out.shape, lambda *i: Complex(x.real[i], -x.imag[i])) if isinstance(x, Complex) else x


@lowering(torch_compat.aten_neg_view)
def _neg_view(out: OutputSpec, x: Any) -> Any:
    return compute(out.shape, lambda *i: -x[i])


@lowering(torch_compat.aten_local_scalar_dense)
def _item(_: OutputSpec, x: Any) -> Any:
    if isinstance(x, Complex):
        raise InputError("the item of a complex tensor cannot be traced")
    return cast(x[[0] * len(x.shape)], "float64" if x.dtype in REALS else "bool" if x.dtype == "bool" else "int64")
