"""A low-bit embedding as a torch module."""

from __future__ import annotations

import json
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.ops import registry
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.quantization.quantized_linear import QuantizedLinear, owner_of, takes_handles

OWN_TABLE = "table"


class QuantizedEmbedding(torch.nn.Module):
    """The rows of the weight of the layer `table`, times a `scale`. A `tied` table is the model's head, and is no part
    of this module's state."""

    table: QuantizedLinear

    def __init__(self, table: QuantizedLinear, scale: float, *, tied: bool) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.embed_scale = table.op.n, table.op.k, scale
        (object.__setattr__ if tied else setattr)(self, OWN_TABLE, table)
        self.train(table.training)

    @property
    def weight(self) -> QuantizedWeight:
        return self.table.weight

    def forward(self, ids: torch.Tensor) -> Any:
        table = self.table
        rows = ROWS(ids.long(), table._handle, table._described) if takes_handles() else table._rows(ids)
        return rows if self.embed_scale == 1 else rows * self.embed_scale

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.table.op.weight.dtype}"


def scale_of(embedding: Any) -> float:
    """What it multiplies its rows by. Refuses one that may do anything else to them."""
    kind = type(embedding)
    scaled = kind.__module__.startswith("transformers.") and kind.__name__.endswith("ScaledWordEmbedding")
    if not (scaled or kind in (torch.nn.Embedding, QuantizedEmbedding)) or getattr(embedding, "max_norm", None):
        raise InputError(f"a {kind.__name__} is not a plain embedding")
    return float(getattr(embedding, "embed_scale", 1))


@torch.library.custom_op("tilewright::quantized_rows", mutates_args=())
def _traced(ids: torch.Tensor, handle: torch.Tensor, op: str) -> torch.Tensor:
    return owner_of(handle)._rows(ids)


@_traced.register_fake
def _result(ids: torch.Tensor, handle: torch.Tensor, op: str) -> torch.Tensor:
    linear: Any = registry.operator_from(json.loads(op))
    return ids.new_empty((*ids.shape, linear.k), dtype=getattr(torch, linear.dtype))


ROWS = torch.ops.tilewright.quantized_rows.default
