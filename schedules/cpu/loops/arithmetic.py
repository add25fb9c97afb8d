"""This module emits a program's operations on TIR scalars and vectors, so that they give torch's results.

Values of float16 and bfloat16 (*halves*) are held as float32.
"""

from __future__ import annotations

import functools
import itertools

from tvm import tirx

from tilewright.schedules.cpu import vector_math
from tilewright.schedules.cpu.emit import TirExpr, intrinsic, lanes_in, let, like, narrow, opaque, vector_type, widen
from tilewright.search_space.ir.expressions import CODES, HALVES, REALS, compute_dtype

_PLAIN = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "lt": tirx.LT,
    "le": tirx.LE,
    "eq": tirx.EQ,
}
_WRAPPING = ("add", "sub", "mul")
_INTRINSICS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "nearbyint", "sqrt": "sqrt"}

# LLVM source, since TVM's back end has no bfloat type.
TO_BFLOAT16 = """
declare <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float>)
define <16 x i16> @to_bfloat16(<16 x float> %value) {
  %rounded = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %value)
  %bits = bitcast <16 x bfloat> %rounded to <16 x i16>
  ret <16 x i16> %bits
}
"""


def wrapping_functions(lanes: int) -> str:
    """Return the LLVM source of the integer functions that `computed` calls.

    TVM's own 32-bit and 64-bit arithmetic promises LLVM that it never wraps, and torch's does wrap.
    """
    functions = []
    for op, bits, count in itertools.product(_WRAPPING, (32, 64), (1 << i for i in range(lanes.bit_length()))):
        kind = f"i{bits}" if count == 1 else f"<{count} x i{bits}>"
        body = f"%c = {op} {kind} %a, %b\n ret {kind} %c"
        functions.append(f"define {kind} @{op}_int{bits}x{count}({kind} %a, {kind} %b) {{\n {body}\n}}")
    return "\n".join(functions)


def converted(x: TirExpr, source: str, dtype: str) -> TirExpr:
    """Convert `x` from the IR's dtype `source` to `dtype`, as torch does."""
    lanes, held = lanes_in(x), compute_dtype(dtype)
    if dtype == "bool":
        return tirx.Not(tirx.EQ(x, like(x, 0)))
    if source == "bool":
        return let(x).astype(vector_type("uint8", lanes)).astype(vector_type(held, lanes))
    if source in REALS and dtype in ("int8", "uint8", "int16"):
        x = let(x.astype(vector_type("int32", lanes)))  # so that it wraps
    x = x.astype(vector_type(held, lanes))
    if dtype == CODES and source in REALS:
        return intrinsic("floor", held, lanes, x)
    return widen(let(narrow(x, dtype)), dtype, lanes) if dtype in HALVES else x


def computed(op: str, dtype: str, *operands: TirExpr) -> TirExpr:
    """Apply one of the IR's operations. `dtype` is that of the operands."""
    if dtype == "bool":
        return _logical(op, *operands)
    if op == "ne":
        return tirx.Not(tirx.EQ(*operands))
    return _real(op, dtype, *operands) if dtype in REALS else _integer(op, dtype, *operands)


def _logical(op: str, a: TirExpr, b: TirExpr = None) -> TirExpr:
    if op == "not":
        return tirx.Not(a)
    if op in ("and", "min"):
        return tirx.And(a, b)
    if op in ("or", "max"):
        return tirx.Or(a, b)
    return computed("ne" if op == "xor" else op, "uint8", *(converted(x, "bool", "uint8") for x in (a, b)))


def _real(op: str, dtype: str, a: TirExpr, b: TirExpr = None) -> TirExpr:
    """Emit a unary or binary operation on floats. As in torch, min and max propagate a NaN."""
    if op in _PLAIN:
        return _PLAIN[op](a, b)
    if op in ("min", "max"):
        return tirx.Select(opaque(tirx.Or(a < b if op == "min" else a > b, tirx.Not(tirx.EQ(a, a)))), a, b)
    if op in _INTRINSICS:
        return intrinsic(_INTRINSICS[op], dtype, lanes_in(a), a)
    if op in ("neg", "abs"):
        return vector_math.negated(a) if op == "neg" else vector_math.magnitude(a)
    if op == "pow":
        return vector_math.power(a, b, functools.partial(_real, "trunc", dtype))
    return vector_math.FUNCTIONS[op](a)


def _integer(op: str, dtype: str, a: TirExpr, b: TirExpr = None) -> TirExpr:
    """Emit a unary or binary operation on integers. As in torch, an overflow wraps around."""
    if op in _WRAPPING and dtype in ("int32", "int64"):
        return tirx.call_pure_extern(a.ty, f"{op}_{dtype}x{lanes_in(a)}", a, b)
    if op in ("neg", "abs"):
        negated = _integer("sub", dtype, let(like(a, 0)), a)
        return negated if op == "neg" else tirx.Select(a < like(a, 0), negated, a)
    if op in ("floordiv", "truncdiv", "fmod"):
        return _divided(op, dtype, a, b)
    if op == "not":
        return ~a
    bitwise = {
        "and": tirx.bitwise_and,
        "or": tirx.bitwise_or,
        "xor": tirx.bitwise_xor,
        "min": tirx.Min,
        "max": tirx.Max,
    }
    return (bitwise | _PLAIN)[op](a, b)


def _divided(op: str, dtype: str, a: TirExpr, b: TirExpr) -> TirExpr:
    """Divide integers, avoiding the two cases on which the CPU traps: a divisor of 0, and the least number over −1."""
    if dtype == "uint8":
        return (tirx.Mod if op == "fmod" else tirx.Div)(a, tirx.Max(b, like(b, 1)))
    minus_one = let(tirx.EQ(b, like(b, -1)))
    safe = let(tirx.Select(tirx.Or(minus_one, tirx.EQ(b, like(b, 0))), like(b, 1), b))
    rest = let(tirx.Mod(a, safe))
    if op == "fmod":
        return rest
    quotient = let(tirx.Select(minus_one, _integer("neg", dtype, a), tirx.Div(a, safe)))
    if op == "truncdiv":
        return quotient
    rounded_up = tirx.And(tirx.Not(tirx.EQ(rest, like(a, 0))), (rest ^ b) < like(a, 0))
    return tirx.Select(rounded_up, quotient - like(a, 1), quotient)
