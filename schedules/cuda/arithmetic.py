"""A program's operations on one thread's values, with torch's results. See `register_dtype` for their types."""

from __future__ import annotations

from tvm import tirx

from tilewright.schedules.cuda.emit import TirExpr, as_type, let, pure, register_dtype, select, values_of, words_of
from tilewright.search_space.ir.expressions import HALVES, REALS

_PLAIN = {"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "div": tirx.Div}
_COMPARISONS = {"lt": tirx.LT, "le": tirx.LE, "eq": tirx.EQ, "ne": tirx.NE}
_BITWISE = {"and": tirx.bitwise_and, "or": tirx.bitwise_or, "xor": tirx.bitwise_xor, "min": tirx.Min, "max": tirx.Max}
_IN_C = {"abs": "fabs", "round": "rint"}


def is_set(value: TirExpr) -> TirExpr:
    return tirx.NE(value, tirx.const(0, value.ty.dtype))


def converted(x: TirExpr, dtype: str) -> TirExpr:
    """Convert x to `dtype`, with that dtype's rounding or wrapping, and return it in its register type."""
    if dtype == "bool":
        return is_set(x).astype("int32")
    if dtype in HALVES:
        return values_of(words_of([x.astype("float32")], dtype), dtype, 1)[0]
    return x.astype(register_dtype(dtype)).astype(dtype).astype(register_dtype(dtype))


def computed(op: str, dtype: str, *operands: TirExpr) -> TirExpr:
    """Apply one of the IR's operations. `dtype` is that of the operands."""
    if op in _COMPARISONS:
        return _COMPARISONS[op](*operands).astype("int32")
    if dtype in REALS:
        return _real(op, dtype, *operands)
    if op in _BITWISE:
        return _BITWISE[op](*operands)
    return operands[0] ^ 1 if dtype == "bool" else converted(_integer(op, register_dtype(dtype), *operands), dtype)


def _real(op: str, dtype: str, *operands: TirExpr) -> TirExpr:
    if op == "sub":  # fused, x·s − max(x·s) would not be 0 at the maximum, and its exp could overflow
        return pure(f"tw_subtract_{dtype}", dtype, *operands)
    if op in _PLAIN:
        return _PLAIN[op](*operands)
    if op in ("min", "max"):
        a, b = operands
        return select(tirx.Or(a < b if op == "min" else a > b, tirx.NE(a, a)), a, b)
    return pure("-" if op == "neg" else _IN_C.get(op, op), dtype, *operands)


def _integer(op: str, held: str, a: TirExpr, b: TirExpr = None) -> TirExpr:
    """Emit an operation on integers that registers hold as the type `held`. An overflow wraps, as in torch."""
    zero, one = as_type(held, 0), as_type(held, 1)
    if op in _PLAIN:  # only unsigned arithmetic may wrap
        return _PLAIN[op](*(let(x).astype(f"u{held}") for x in (a, b))).astype(held)
    if op in ("neg", "abs"):
        negated = _integer("sub", held, zero, a)
        return negated if op == "neg" else select(a < zero, negated, a)
    if op == "not":
        return ~a
    # Dividing by 0, or the least integer by -1, is undefined in C++, so both divisors are replaced by 1.
    minus_one = let(tirx.EQ(b, as_type(held, -1)))
    safe_divisor = let(select(tirx.Or(minus_one, tirx.EQ(b, zero)), one, b))
    remainder = let(tirx.Mod(a, safe_divisor))
    if op == "fmod":
        return remainder
    quotient = let(select(minus_one, _integer("neg", held, a), tirx.Div(a, safe_divisor)))
    return (
        quotient
        if op == "truncdiv"
        else select(tirx.And(is_set(remainder), (remainder ^ b) < zero), quotient - one, quotient)
    )
