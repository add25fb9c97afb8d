"""This module has the baselines of batched products, convolution and attention."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F

from tilewright import torch_compat
from tilewright.ops.reference import epilogues
from tilewright.ops.tensors.base import Case, Constants, Tensors
from tilewright.ops.tensors.programs import ProgramTensors, Sizes
from tilewright.search_space.ir.expressions import HALVES
from tilewright.search_space.operators.named import Attention, BatchMatmul, Conv2d


class BatchMatmulTensors(ProgramTensors):
    """The tensor side of `BatchMatmul`."""

    op: BatchMatmul

    def baseline(self) -> Callable[..., torch.Tensor]:
        multiply, steps = _integer_product if self.op.dtype == "int8" else torch.bmm, self.op.steps

        def run(a: torch.Tensor, b: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
            return epilogues.finish(steps, multiply(*self._untransposed(a, b)), residual)

        return run

    def _case(self, inputs: Mapping[str, torch.Tensor], sizes: Sizes) -> Case:
        """Widen the tolerance for a GPU's tensor cores, which truncate their sums."""
        a, b = self._untransposed(inputs["a"], inputs["b"])
        case = super()._case(inputs, sizes)
        if not self.gpu or self.op.dtype not in HALVES:
            return case
        norms = a.double().norm(dim=2, keepdim=True) * b.double().norm(dim=1, keepdim=True)
        return dataclasses.replace(case, tolerance=case.tolerance + norms * epilogues.truncation(a.shape[2]))

    def _untransposed(self, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return a.mT if self.op.transpose_a else a, b.mT if self.op.transpose_b else b


def _integer_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply batches of int8 matrices. torch's int8 kernel takes one pair at a time, and only round sizes."""
    if a.shape[1] <= 16 or b.shape[1] % 8 or b.shape[2] % 8 or not (a.is_contiguous() and b.mT.is_contiguous()):
        return torch.bmm(a.double(), b.double()).long().int()
    products = list(map(torch_compat.int_mm, a, b))
    return torch.stack(products) if len(products) > 1 else products[0][None]


class Conv2dTensors(ProgramTensors):
    """The tensor side of `Conv2d`."""

    op: Conv2d

    def for_baseline(self, constants: Constants) -> Tensors:
        layout = torch.channels_last if self.op.layout == "nhwc" else torch.contiguous_format
        return {**super().for_baseline(constants), "weight": constants["weight"].clone(memory_format=layout)}

    def baseline(self) -> Callable[..., torch.Tensor]:
        """Return torch's convolution with the epilogue. An int8 one is computed exactly, in float64."""
        op, steps, window = self.op, self.op.steps, (self.op.stride, self.op.padding, self.op.dilation, self.op.groups)

        def run(
            x: torch.Tensor,
            weight: torch.Tensor,
            bias: torch.Tensor | None = None,
            residual: torch.Tensor | None = None,
        ) -> torch.Tensor:
            if op.dtype == "int8":  # torch has no such convolution
                sums = F.conv2d(x.double(), weight.double(), bias if bias is None else bias.double(), *window)
                return epilogues.finish(steps, sums.long().int(), residual)
            return epilogues.finish(steps, F.conv2d(x, weight, bias, *window), residual)

        return run


class AttentionTensors(ProgramTensors):
    """The tensor side of `Attention`."""

    op: Attention

    def baseline(self) -> Callable[..., torch.Tensor]:
        """Return torch's `scaled_dot_product_attention`, with causality folded into the mask if there are both."""
        op = self.op

        def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
            if op.causal and mask is not None:  # torch takes one or the other
                seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
                mask = mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, -math.inf)
            causal, grouped = op.causal and mask is None, op.heads != op.kv_heads
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=op.scale, enable_gqa=grouped)

        return run
