"""This module has the test cases, float64 reference and baseline of a look-up in a low-bit weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.ops.tensors.base import Case, Constants, DenseSide, Tensors
from tilewright.ops.tensors.quantized_linear import random_weight
from tilewright.search_space.operators.quantized_embedding import QuantizedEmbedding


class QuantizedEmbeddingTensors(DenseSide):
    """The tensor side of `QuantizedEmbedding`."""

    op: QuantizedEmbedding

    def cases(self, size: int, generator: torch.Generator) -> tuple[Constants, list[Case]]:
        """Return a random weight and cases: random ids and, if their number may vary, the first and last rows."""
        op, cases, inputs = self.op, [], self.sample(size, generator)
        first_and_last_rows = torch.cat([torch.arange(min(op.n, 70)), torch.arange(max(op.n - 70, 0), op.n)])
        limits = torch.finfo(getattr(torch, op.dtype))
        for ids in [inputs["ids"], first_and_last_rows] if op.dynamic else [inputs["ids"]]:
            weight = inputs["weight"]._rows(ids)
            magnitudes = weight._values(slice(None), torch.float64, magnitudes=True)
            cases.append(Case({"ids": ids}, weight.dequantize("float64"), (magnitudes + limits.tiny) * 2 * limits.eps))
        return {"weight": inputs["weight"]}, cases

    def sample(self, size: int, generator: torch.Generator) -> dict[str, Any]:
        ids = torch.randint(self.op.n, (size,), generator=generator)
        return {"ids": ids, "weight": random_weight(self.op, generator)}

    def variant(self, constants: Constants, number: int) -> Constants:
        return {"weight": constants["weight"]._rows(torch.arange(self.op.n).roll(number))}

    def for_baseline(self, constants: Constants) -> Tensors:
        return {"weight": constants["weight"].dequantize(self.op.dtype)}

    def baseline(self) -> Callable[..., torch.Tensor]:
        return lambda ids, weight: F.embedding(ids, weight)
