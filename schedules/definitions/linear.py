"""The linear layer in TE."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from tilewright.search_space.operators.linear import Linear


@dataclass(frozen=True)
class Contraction:
    """A product and the pointwise work after it."""

    inputs: dict[str, Any]  # placeholders by name, in call order
    product: Any  # (m, n), float32 or int32
    stages: list[
        Any
    ]  # the epilogue: pointwise, in the product's dtype and the output's shape, each reading the one before
    output: Any  # the last stage, rounded once to the operator's dtype


def define(op: Linear) -> Contraction:
    m = te.var("m", "int64") if op.dynamic else op.m
    inputs = {
        spec.name: te.placeholder([m if extent is None else extent for extent in spec.shape], spec.dtype, spec.name)
        for spec in op.inputs
    }

    def read(name: str, *index: Any) -> Any:
        return inputs[name][index].astype("float32")

    def term(i: Any, j: Any) -> Any:
        return read("x", i, k) * (read("weight", j, k) if op.weight_layout == "nk" else read("weight", k, j))

    def scaled(first: Any, second: Any) -> Any:
        i, j = (second, first) if op.transpose_output else (first, second)
        value = product[i, j] * op.alpha
        # As in torch.addmm, beta = 0 ignores even a NaN.
        return value + read("bias", j) * op.beta if op.bias and op.beta != 0 else value

    k = te.reduce_axis((0, op.k), "k")
    product = te.compute((m, op.n), lambda i, j: te.sum(term(i, j), axis=k), "product")
    shape = (op.n, m) if op.transpose_output else (m, op.n)
    return with_steps(inputs, product, te.compute(shape, scaled, "scaled"), op.steps, op.dtype)


def with_steps(inputs: dict[str, Any], product: Any, first: Any, steps: Sequence[str], dtype: str) -> Contraction:
    """The epilogue's steps after its `first` stage, and the rounding to `dtype`."""

    def after(before: Any, step: str) -> Any:
        if step == "residual":
            residual = inputs["residual"]
            return te.compute(first.shape, lambda i, j: before[i, j] + residual[i, j].astype(first.dtype), "added")
        return te.compute(first.shape, lambda i, j: activate(step, before(i, j)), step)

    stages = list(itertools.accumulate(steps, after, initial=first))
    output = te.compute(first.shape, lambda i, j: stages[-1][i, j].astype(dtype), "out")
    return Contraction(inputs, product, stages, output)


def activate(name: str, x: Any) -> Any:
    if name == "relu":
        return tirx.Select(x < 0, tirx.const(0, x.ty.dtype), x)  # max(NaN, 0) would be 0
    if name == "gelu":
        return x * 0.5 * (te.erf(x * math.sqrt(0.5)) + 1.0)
    if name == "gelu_tanh":
        # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), which does not cancel for negative u.
        scale = -2 * math.sqrt(2 / math.pi)
        return x / (te.exp(x * (x * x * (scale * 0.044715) + scale)) + 1.0)
    assert name == "silu"
    return x / (te.exp(x * -1.0) + 1.0)
