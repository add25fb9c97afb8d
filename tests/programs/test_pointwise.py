import math

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw

SPECIAL = [
    math.nan,
    math.inf,
    -math.inf,
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    1.5,
    2.5,
    -2.5,
    2.0,
    -3.0,
    7.0,
    1e-40,
    3e38,
    100.0,
    -100.0,
]
WHOLE = [0, 1, -1, 2, -2, 3, 7, -7, 100, 127, -128, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63)]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]


def named(*names):
    return {name: getattr(torch, name) for name in names}


EXACT = {
    **named(
        "add", "sub", "mul", "minimum", "maximum", "lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_xor"
    ),
    **{
        name: lambda a, b, f=f: f(a)
        for name, f in named("neg", "abs", "floor", "ceil", "round", "trunc", "relu").items()
    },
    **{name: lambda a, b, f=f: f(a) for name, f in named("isnan", "isinf", "isfinite", "sign", "logical_not").items()},
    "clamp": lambda a, b: a.clamp(1, 5),
    "clamp_by_tensor": lambda a, b: a.clamp(min=b),
    "where": lambda a, b: torch.where(a > b, a, 3),
    "full": lambda a, b: torch.full_like(a, 7) - b,
    "to_bool": lambda a, b: a.bool(),
    "to_halves": lambda a, b: a.half().float() + b.bfloat16().float(),
}
ROUNDED = {
    **named("div", "pow", "fmod", "remainder"),
    **{
        name: lambda a, b, f=f: f(a)
        for name, f in named("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "erf").items()
    },
    **{name: lambda a, b, f=f: f(a) for name, f in named("tanh", "sigmoid", "sin", "cos", "reciprocal").items()},
    "silu": lambda a, b: F.silu(a),
    "powers": lambda a, b: a**3 + b**-1,
}


def grid(values, dtype):
    values = torch.tensor(values, dtype=torch.float64 if dtype.is_floating_point else torch.int64).to(dtype)
    return [side.contiguous() for side in torch.meshgrid(values, values, indexing="ij")]


def assert_like_eager(fused, functions, inputs, **tolerances):
    for start in range(0, len(functions), 20):
        some = dict(list(functions.items())[start : start + 20])

        def every(*tensors, some=some):
            return {name: function(*tensors) for name, function in some.items()}

        torch.testing.assert_close(fused(every, *inputs)(*inputs), every(*inputs), equal_nan=True, **tolerances)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_exact_operators_on_every_pair_of_awkward_values(fused, dtype):
    assert_like_eager(fused, EXACT, grid(SPECIAL if dtype.is_floating_point else WHOLE, dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rounded_operators_on_every_pair_of_awkward_values(fused, dtype):
    # torch's own vectorised fmod gives a NaN where the quotient overflows.
    inputs = grid([x for x in SPECIAL if x not in (1e-40, 3e38)] + [1e-5, 1e7], dtype)
    assert_like_eager(fused, ROUNDED, inputs, rtol=4 * torch.finfo(dtype).eps, atol=torch.finfo(dtype).tiny)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_powers_and_bits(fused, dtype):
    functions = {
        **named("floor_divide", "remainder", "fmod", "bitwise_and", "bitwise_or", "bitwise_xor", "div"),
        "truncated": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        "by_constants": lambda a, b: a // 3 + b % 5 + ~a,
        "shifts": lambda a, b: (a << 3) + (a >> 7) + (a >> (b % 8)) + (a << (b % 8)),
        "powers": lambda a, b: a**5 + a ** (b % 7),
    }
    a, b = grid([x for x in WHOLE if abs(x) < 2**31], dtype)
    assert_like_eager(fused, functions, (a, torch.where(b == 0, 5, b)))
    with pytest.raises(tw.InputError, match="divided by zero"):
        fused(torch.floor_divide, a, b)(a, b)


def test_floor_division_floors_the_exact_quotient(fused):
    a, b = grid([1.0, 0.1, -0.1, 6.0, -7.5, 0.3, 0.0], torch.float32)
    torch.testing.assert_close(fused(torch.floor_divide, a, b)(a, b), a // b, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_powers_and_their_logarithms_are_exact(fused, dtype):
    limits = torch.finfo(dtype)
    twos = torch.arange(math.log2(limits.tiny * limits.eps), math.log2(limits.max) - 0.5, dtype=dtype)
    tens = torch.arange(math.ceil(math.log10(limits.tiny)), math.log10(limits.max), dtype=dtype)
    x = torch.tensor([2.0 ** int(n) for n in twos], dtype=dtype)
    y = torch.tensor([float(f"1e{int(n)}") for n in tens], dtype=dtype)
    kernel = fused(lambda x, y, n: (x.log2(), y.log10(), n.exp2(), 2**n), x, y, twos)
    torch.testing.assert_close(kernel(x, y, twos), (twos, tens, x, x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_round_where_eager_rounds(fused, dtype):
    functions = {
        "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        "floor": lambda a, b: a // b,
        "trunc_by_number": lambda a, b: torch.div(a, 88.5, rounding_mode="trunc"),
        "floor_by_number": lambda a, b: a // 0.1,
        "remainder": lambda a, b: a % 0.1,
        "sum": lambda a, b: a + 0.1,
        "product": lambda a, b: a * 0.1,
        "root": lambda a, b: a**0.5,
        "inverse_root": lambda a, b: (a**-0.5).sign(),
    }
    # Whole vectors, since eager's loop over the rest rounds otherwise.
    values = [10000, 88.5, 0.1, 3, 0.9995, 7, 0.0, math.inf]
    assert_like_eager(fused, functions, grid(values + [-x for x in values], dtype), rtol=0, atol=0)


def test_a_remainder_by_a_constant_nan_is_a_nan(fused):
    x = torch.arange(1, 18)
    assert all(y.isnan().all() for y in fused(lambda x: (x.fmod(math.nan), x % math.nan), x)(x))


def test_zeros_keep_their_signs(fused):
    x = torch.tensor([0.0, -0.0, 0.5, -0.5]).repeat(16)
    functions = {"floor": lambda x: 1 / (x // -1.0), "relu6": lambda x: 1 / F.relu6(x)}
    functions |= {"log1p": lambda x: (1 / x.log1p()).sign(), "expm1": lambda x: (1 / x.expm1()).sign()}
    assert_like_eager(fused, functions, (x,), rtol=0, atol=0)


def test_promotion_follows_torch(fused):
    dtypes = [
        torch.bool,
        torch.uint8,
        torch.int8,
        torch.int64,
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.float64,
    ]
    inputs = [torch.tensor([0, 1, 3, -2, 100]).to(dtype) for dtype in dtypes]
    functions = {
        **{f"{i}+{j}": lambda *x, i=i, j=j: x[i] + x[j].flip(0) for i in range(8) for j in range(i + 1)},
        **{f"{i}<{j}": lambda *x, i=i, j=j: x[i] < x[j].flip(0) for i in range(8) for j in range(i)},
        **{f"{i}*2.5": lambda *x, i=i: x[i] * 2.5 for i in range(8)},
        **{f"{i}*scalar": lambda *x, i=i: x[i] * x[7][2] for i in range(8)},
        **{f"sum{i}": lambda *x, i=i: x[i].sum() for i in range(8)},
    }
    assert_like_eager(fused, functions, inputs)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_arithmetic_sums_and_products(fused, dtype):
    functions = {
        **named("add", "sub", "mul", "div", "eq"),
        "mixed": lambda a, b: a.conj() * 2j + b.real - 1,
        "parts": lambda a, b: torch.complex(a.imag, b.abs()),
        "sums": lambda a, b: a.sum(0) + b.mean(),
        "prod": lambda a, b: a.prod(1),
        "matmul": lambda a, b: a @ b.mH,
        "square": lambda a, b: a**2,
    }
    a, b = torch.randn(2, 5, 9, dtype=dtype)
    assert_like_eager(fused, functions, (a, b))
    kernel = fused(torch.mul, a, b)
    for first in (a, a, a.conj()):
        torch.testing.assert_close(kernel(first, b), first * b)


ULPS = {"exp": 1.5, "expm1": 2, "log": 1, "log2": 2, "log10": 2, "log1p": 2, "tanh": 3, "erf": 6, "sin": 2, "cos": 2}


def ulps(actual, exact, dtype):
    limits = torch.finfo(dtype)
    spacing = torch.exp2(exact.abs().clamp(min=limits.tiny).log2().floor()) * limits.eps
    return float(((actual.double() - exact).abs() / spacing)[exact.abs() < limits.max].max())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_transcendental_functions_stay_within_their_stated_ulps(fused, dtype):
    generator, exponents = torch.Generator().manual_seed(0), 148 if dtype == torch.float32 else 1070
    spread = [torch.rand(100_000, generator=generator, dtype=torch.float64) * 2 - 1 for _ in range(6)]
    x = torch.cat(
        [
            spread[0],
            spread[1] * 5,
            spread[2] * 750,
            spread[3] * 1e6,
            2 ** (spread[4] * exponents),
            -(2 ** (spread[5] * 40)),
        ]
    )
    x = x.to(dtype)
    results = fused(lambda x: {name: getattr(torch, name)(x) for name in ULPS}, x)(x)
    # In float64 the reference itself may be off by one.
    measured = {
        name: ulps(y, getattr(torch, name)(x.double()), dtype) - (dtype == torch.float64) for name, y in results.items()
    }
    assert all(measured[name] <= ULPS[name] for name in ULPS), measured
    base, exponent = x[:200_000].abs(), x[:200_000].flip(0) * 8
    assert ulps(fused(torch.pow, base, exponent)(base, exponent), base.double() ** exponent.double(), dtype) <= 1
