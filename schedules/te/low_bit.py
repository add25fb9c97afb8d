"""The low-bit linear layer in TE, over the portable layout. One definition serves every format."""

from __future__ import annotations

import math

from tvm import te, tirx

from tilewright.schedules.te.library import TE
from tilewright.search_space.operators.quantized_embedding import QuantizedEmbedding
from tilewright.search_space.operators.quantized_linear import LEAST_STEP, TINY_BLOCK, QuantizedLinear


def define(op: QuantizedLinear) -> list[te.Tensor]:
    """Return the layer's placeholders and then its output. The weight's tensors come after the other inputs."""
    m: tirx.Expr = te.var("m", "int64") if op.dynamic else op.m
    sums = "int32" if op.exact else "float32"
    operands = {spec.name: (spec.shape_at(m), spec.dtype) for spec in op.inputs if spec.name != "weight"}
    inputs = TE.placeholders(operands | op.weight.tensors(op.n, op.k))
    x = te.compute((m, op.k), lambda i, k: _input(op, inputs, i, k).astype(sums), "ordered")
    weight = te.compute((op.n, op.k), lambda j, k: _weight(op, inputs, j, k).astype(sums), "dequantized")
    x = _rounded(op, x) if op.quantizes_x else x
    return [*inputs.values(), op.define(TE, x, weight, inputs.get("bias"), inputs.get("residual"))]


def embedding(op: QuantizedEmbedding) -> list[te.Tensor]:
    """Return the look-up's placeholders and then its output."""
    m: tirx.Expr = te.var("m", "int64") if op.dynamic else op.m
    inputs = TE.placeholders({"ids": ((m,), "int64")} | op.weight.tensors(op.n, op.k))
    rows = te.compute((m, op.k), lambda i, k: _weight(op, inputs, inputs["ids"][i], k).astype(op.dtype), "rows")
    return [*inputs.values(), rows]


def _input(op: QuantizedLinear, inputs: dict[str, te.Tensor], i: tirx.Expr, k: tirx.Expr) -> tirx.Expr:
    k = inputs["order"][k] if op.weight.act_order else k
    if op.dtype == "int4":
        return (inputs["x"][i, k // 2].astype("int32") << (28 - k.astype("int32") % 2 * 4)) >> 28
    return inputs["x"][i, k]


def _rounded(op: QuantizedLinear, x: te.Tensor) -> te.Tensor:
    """Round each block of a row to the multiples of its largest magnitude over 127."""
    within = te.reduce_axis((0, op.block), "within")
    largest = te.compute(
        (x.shape[0], math.ceil(op.k / op.block)),
        lambda i, b: te.max(te.abs(x[i, tirx.min(b * op.block + within, op.k - 1)]), axis=within),
        "largest",
    )

    def rounded(i: tirx.Expr, k: tirx.Expr) -> tirx.Expr:
        magnitude = largest[i, k // op.block]
        step = magnitude / 127.0
        short = tirx.And(magnitude < TINY_BLOCK, step * 127.0 < magnitude)
        step = tirx.max(tirx.Select(short, step + LEAST_STEP, step), tirx.const(LEAST_STEP, "float32"))
        return te.nearbyint(x[i, k] / step) * step

    return te.compute(x.shape, rounded, "rounded")


def _weight(
    op: QuantizedLinear | QuantizedEmbedding, inputs: dict[str, te.Tensor], j: tirx.Expr, k: tirx.Expr
) -> tirx.Expr:
    """Decode the weight of output `j` and input `k`, as float32."""
    form, bits, codes = op.weight, op.weight.codes.bits, inputs["codes"]
    first, last = k * bits // 8, (k * bits + bits - 1) // 8
    two_bytes = codes[j, first].astype("int32") | codes[j, last].astype("int32") << 8
    code = (two_bytes >> (k * bits % 8).astype("int32")) & (2**bits - 1)
    if form.codes.integer:
        level = (code - form.codes.offset).astype("float32")
    else:
        level = te.compute((2**bits,), lambda c: _pick(form.codes.levels, c), "levels")[code]

    at = (0, 0) if form.scales == "tensor" else (j, k // (form.group_size or op.k))
    scale = inputs["scales"][at].astype("float32") if "scales" in inputs else 1.0
    zero = inputs["zeros"][at].astype("float32") if "zeros" in inputs else 0.0
    if form.subgroup_size:
        factors, mask = inputs["factors"][j, k // form.subgroup_size].astype("int32"), 2**form.factor_bits - 1
        scale *= (factors if form.zeros == "none" else factors & mask).astype("float32")
        zero *= ((factors >> form.factor_bits) & mask).astype("float32")
    return level * scale - zero if form.zeros == "rescale" else (level - zero) * scale


def _pick(levels: tuple[float, ...], code: tirx.Expr, first: int = 0) -> tirx.Expr:
    """Return `levels[code - first]`, as a tree of selects."""
    if (half := len(levels) // 2) == 0:
        return tirx.const(levels[0], "float32")
    return tirx.Select(code < first + half, _pick(levels[:half], code, first), _pick(levels[half:], code, first + half))
