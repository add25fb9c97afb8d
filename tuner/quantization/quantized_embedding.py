"""A low-bit embedding as a torch module."""

from __future__ import annotations

import torch

from tilewright.errors import InputError
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.quantization.quantized_linear import QuantizedLinear

OWN_TABLE = "table"


class QuantizedEmbedding(torch.nn.Module):
    """An embedding that looks up rows in the weight of a low-bit linear layer, and multiplies them by a scale.

    Args:
        table: The layer that holds the weight.
        tied: The table is the model's head. It is then no child of this module, and no part of its state dict.
    """

    table: QuantizedLinear

    def __init__(self, table: QuantizedLinear, scale: float, *, tied: bool) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.embed_scale = table.op.n, table.op.k, scale
        if tied:
            object.__setattr__(self, OWN_TABLE, table)
        else:
            self.table = table
        self.train(table.training)

    @property
    def weight(self) -> QuantizedWeight:
        """Return a read-only copy of the table's weight, in the portable layout."""
        return self.table.weight

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self.table.rows(ids)
        return rows if self.embed_scale == 1 else rows * self.embed_scale

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.table.op.weight.dtype}"


def scale_of(embedding: object) -> float:
    """Return what an embedding multiplies its rows by. Refuse one that may do anything else to them."""
    kind = type(embedding)
    is_scaled = kind.__module__.startswith("transformers.") and kind.__name__.endswith("ScaledWordEmbedding")
    if not (is_scaled or kind in (torch.nn.Embedding, QuantizedEmbedding)) or getattr(embedding, "max_norm", None):
        raise InputError(f"a {kind.__name__} is not a plain embedding")
    return float(getattr(embedding, "embed_scale", 1))
