"""This module has the low-bit linear layer's test cases, float64 reference and baseline."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.reference import epilogues
from tilewright.ops.tensors.base import Case, Constants, DenseSide, Tensors, sizes_to_check
from tilewright.ops.weights.bits import pack_bits
from tilewright.search_space.operators.quantized_embedding import QuantizedEmbedding
from tilewright.search_space.operators.quantized_linear import INTEGER_INPUTS, LEAST_STEP, TINY_BLOCK, QuantizedLinear
from tilewright.search_space.specs import FLOATS


class QuantizedLinearTensors(DenseSide):
    """The tensor side of `QuantizedLinear`."""

    op: QuantizedLinear

    def cases(self, size: int, generator: torch.Generator) -> tuple[Constants, list[Case]]:
        """Return random constants and a case for each size to check. All cases are the first rows of the largest."""
        sizes = sizes_to_check(self.op, size)
        weight = random_weight(self.op, generator)
        constants, variables = self._with_operands(weight, sizes[-1], generator)
        if self.op.quantizes_x:
            variables["x"] = self._clear_of_ties(variables["x"], weight)
        expected, tolerance = self.reference(**constants, **variables)
        return constants, [
            Case({name: tensor[:rows] for name, tensor in variables.items()}, expected[:rows], tolerance[:rows])
            for rows in sizes
        ]

    def showcase(self, size: int, generator: torch.Generator) -> tuple[Constants, Tensors, torch.Tensor]:
        """Quantise a normally distributed weight, if the format allows, and return it with inputs and a result.

        The result is that of the dequantised weight and of x as it is given, before any rounding to int8.
        """
        op = self.op
        if (
            op.weight.scales == "none"
            or op.weight.act_order
            or op.weight.subgroup_size
            or (op.weight.zeros == "none" and op.weight.codes.unsigned)
        ):
            weight = random_weight(op, generator)
        else:
            weight = QuantizedWeight.from_float(torch.randn(op.n, op.k, generator=generator) * op.k**-0.5, op.weight)
        constants, variables = self._with_operands(weight, size, generator)
        return constants, variables, self.reference(**constants, **variables, rounded=False)[0]

    def variant(self, constants: Constants, number: int) -> Constants:
        weight = constants["weight"]
        tensors = {
            name: tensor if name == "order" else tensor.roll(number, 0) for name, tensor in weight.tensors.items()
        }
        return {**constants, "weight": QuantizedWeight(weight.format, weight.shape, **tensors)}

    def reference(
        self,
        x: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
        *,
        rounded: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the result in float64, and each element's tolerance.

        If the operator quantises x, so does the reference, unless `rounded` is false.
        """
        op, x = self.op, self._as_float32(x)
        x = x if weight.order is None else x[:, weight.order]
        if op.quantizes_x and rounded:
            factors = self._quantization_factors(x)
            x = (x * factors).float().round() / factors
        x, products, norms = x.double(), [], []
        for rows in weight._row_blocks():
            values = weight._values(rows, torch.float64)
            products.append(x @ values.T)
            if op.weight.zeros in ("original", "rescale"):  # their terms are rounded before they cancel
                values = weight._values(rows, torch.float32, magnitudes=True).double()
            norms.append(values.norm(dim=1))
        value, magnitude = torch.cat(products, dim=1), torch.outer(x.norm(dim=1), torch.cat(norms))
        for term in (bias, residual):
            magnitude += 0 if term is None else term.abs()
        expected = epilogues.finish(op.steps, value if bias is None else value + bias, residual)
        return expected, magnitude.zero_() if op.exact else epilogues.tolerance(magnitude, expected, op.out_dtype)

    def for_baseline(self, constants: Constants) -> Tensors:
        dtype = self._baseline_dtype
        return {
            name: value.dequantize(dtype) if name == "weight" else value.to(dtype, copy=True)
            for name, value in constants.items()
        }

    def baseline(self) -> Callable[..., torch.Tensor]:
        """Return `F.linear` on the dequantised weight."""
        op, out_dtype = self.op, getattr(torch, self.op.out_dtype)

        def run(
            x: torch.Tensor,
            weight: torch.Tensor,
            bias: torch.Tensor | None = None,
            residual: torch.Tensor | None = None,
        ) -> torch.Tensor:
            value = F.linear(x if x.dtype == weight.dtype else self._as_float32(x), weight, bias)
            return epilogues.finish(op.steps, value, residual).to(out_dtype)

        return run

    def eager_calls(self, copies: Sequence[Constants], variables: Tensors) -> list[functools.partial[Any]]:
        """Make fewer distinct calls and repeat them, since fewer dequantised weights fill the same memory."""
        count = -(-len(copies) * self.op.constants[0].bytes_at(1) // (self.op.n * self.op.k * 2))
        calls = super().eager_calls(copies[-count:], variables)
        return [calls[(i - len(copies)) % len(calls)] for i in range(len(copies))]

    def sample(self, size: int, generator: torch.Generator) -> dict[str, Any]:
        return {"weight": random_weight(self.op, generator)}

    @property
    def _baseline_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.op.dtype if self.op.dtype in FLOATS else "float32")
        return dtype

    def _as_float32(self, x: torch.Tensor) -> torch.Tensor:
        if self.op.dtype == "int4":
            x = torch.stack([x << 4 >> 4, x >> 4], dim=-1).flatten(-2)
        return x.float()

    def _quantization_factors(self, x: torch.Tensor) -> torch.Tensor:
        """Return the factor by which each input is multiplied before it is rounded to an integer."""
        block, k = self.op.block, self.op.k
        largest = F.pad(x.abs(), (0, -k % block)).unflatten(1, (-1, block)).amax(-1)
        subnormal = 1 / ((largest.double() / 127 / LEAST_STEP).ceil().clamp(min=1) * LEAST_STEP)
        factors = torch.where(largest < TINY_BLOCK, subnormal, torch.div(127.0, largest))
        return factors.repeat_interleave(block, dim=1)[:, :k]

    def _clear_of_ties(self, x: torch.Tensor, weight: QuantizedWeight) -> torch.Tensor:
        """Zero the inputs that a fused multiply-add could round the other way. A block's largest is never one."""
        order = torch.arange(self.op.k) if weight.order is None else weight.order
        ordered = x.float()[:, order]
        tied = ((ordered * self._quantization_factors(ordered)).abs().frac() - 0.5).abs() < 1e-3
        return ordered.masked_fill(tied, 0)[:, order.argsort()].to(x.dtype)

    def _with_operands(
        self, weight: QuantizedWeight, size: int, generator: torch.Generator
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Draw the other operands for a weight, and return the constants and the variables."""
        op = self.op
        tensors: dict[str, Any] = {"weight": weight}
        for spec in op.inputs:
            shape, dtype = spec.shape_at(size), getattr(torch, spec.dtype)
            if spec.name == "x" and op.dtype in INTEGER_INPUTS:
                # With no scales, whole bytes would overflow a float16 result.
                limit = 2 if (op.out_dtype, op.weight.scales) == ("float16", "none") else 128
                tensors["x"] = torch.randint(-limit, limit, shape, generator=generator, dtype=dtype)
            elif spec.name != "weight":
                scale = 1000 if spec.dtype == "int32" else 1.0
                if spec.name == "x" and op.weight.scales == "none":
                    scale = max(_unit_scale(op), 0 if op.dtype == "float32" else 2**-5)
                tensors[spec.name] = torch.randn(shape, generator=generator).mul_(scale).to(dtype)
        return {s.name: tensors[s.name] for s in op.constants}, {s.name: tensors[s.name] for s in op.variables}


def random_weight(op: QuantizedLinear | QuantizedEmbedding, generator: torch.Generator) -> QuantizedWeight:
    """Return a weight in which all codes are equally likely, and each group has its own scale and zero."""
    form, required = op.weight, op.weight.tensors(op.n, op.k)
    codes = _usable_codes(op)
    if len(codes) == 2**form.codes.bits:
        tensors = {"codes": torch.randint(256, required["codes"][0], generator=generator, dtype=torch.uint8)}
    else:
        picks = torch.randint(len(codes), (op.n, op.k), generator=generator, dtype=torch.int32)
        tensors = {"codes": pack_bits(torch.tensor(codes, dtype=torch.uint8)[picks], form.codes.bits)}
    scale, (lowest, highest) = 1.0, form.codes.span
    if "scales" in required:
        scale = _unit_scale(op)
        if op.dtype == "int8":
            scale /= 64
        if form.subgroup_size:
            scale /= 2**form.factor_bits // 2
        magnitudes = torch.rand(required["scales"][0], generator=generator).add_(0.5).mul_(max(scale, 2**-22))
        signs = torch.rand(magnitudes.shape, generator=generator).sub_(0.2).sign_()
        tensors["scales"] = (magnitudes * signs).to(getattr(torch, form.scale_dtype))
    if "zeros" in required:
        zeros = torch.rand(required["zeros"][0], generator=generator)
        zeros = zeros * (min(highest, 255) - max(lowest, -255) + 1) + max(lowest, -255)
        tensors["zeros"] = (zeros * scale if form.zeros == "rescale" else zeros).to(getattr(torch, form.zero_dtype))
    if form.subgroup_size:
        factors = torch.randint(1 << 16, required["factors"][0], generator=generator)
        tensors["factors"] = factors.to(getattr(torch, form.factor_dtype))
    if form.act_order:
        tensors["order"] = torch.randperm(op.k, generator=generator).int()
    return QuantizedWeight(form, (op.n, op.k), **tensors)


def _usable_codes(op: QuantizedLinear | QuantizedEmbedding) -> list[int]:
    """Return the codes whose levels are not NaN, and are small enough not to overflow the result."""
    largest = 256 if op.weight.scales == "none" and op.out_dtype == "float16" else math.inf
    return [code for code, level in enumerate(op.weight.codes.levels) if abs(level) <= largest]


def _unit_scale(op: QuantizedLinear | QuantizedEmbedding) -> float:
    """Return the scale that keeps a product near 1, where the activations bend."""
    levels = [op.weight.codes.levels[code] for code in _usable_codes(op)]
    return math.sqrt(len(levels) / sum(level * level for level in levels) / op.k)
