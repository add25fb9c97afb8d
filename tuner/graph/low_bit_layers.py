"""Low-bit linear layers and embeddings as nodes of a graph."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from tilewright.graph import fake_tensors
from tilewright.graph.facts import position_of, value
from tilewright.graph.fake_tensors import Extent, is_plain
from tilewright.graph.layers import Arguments, Layer, LayerPart, WeightView
from tilewright.ops import registry
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.quantization import quantized_linear
from tilewright.quantization.quantized_embedding import ROWS
from tilewright.search_space.operators.base import dtype_of
from tilewright.search_space.operators.quantized_embedding import QuantizedEmbedding


@dataclass(frozen=True)
class QuantizedLayer(Layer):
    """A part's weight is the handle of its module, which has the bias too."""

    @property
    def variant(self) -> Any:
        """On a CPU the layout says it all, so an embedding shares the weight of its head."""
        return None

    def _modules(self, arguments: Arguments) -> list[quantized_linear.QuantizedLinear]:
        return [quantized_linear.owner_of(part.weight.read(arguments)) for part in self.parts]

    def weight(self, arguments: Arguments) -> QuantizedWeight:
        weights = [module.weight for module in self._modules(arguments)]
        tensors = {name: torch.cat([weight.tensors[name] for weight in weights]) for name in weights[0].tensors}
        return QuantizedWeight(self.op.weight, (self.op.n, self.op.k), **tensors)

    def bias(self, arguments: Arguments) -> torch.Tensor:
        dtype, modules = getattr(torch, self.op.out_dtype), self._modules(arguments)
        return torch.cat([torch.zeros(m.out_features, dtype=dtype) if m.bias is None else m.bias for m in modules])

    def originals(self, arguments: Arguments) -> list[torch.Tensor]:
        return [tensor for module in self._modules(arguments) for tensor in module._unbind().tensors.values()]

    def _part(self, part: LayerPart, arguments: Arguments, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = quantized_linear.owner_of(part.weight.read(arguments))._run(x)
        return result


@dataclass(frozen=True)
class QuantizedRows(QuantizedLayer):
    """An embedding. Its x is the numbers of the rows."""

    @property
    def has_bias(self) -> bool:
        return False

    def sizes(self, x: torch.Tensor) -> list[Extent]:
        return [math.prod(x.shape)]

    def __call__(self, arguments: Arguments, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return self._modules(arguments)[0]._rows(x)


def match_linear(node: Node) -> tuple[Layer, Any] | None:
    if node.target is not torch.ops.tilewright.quantized_linear.default:
        return None
    arguments: Any = node.args
    x, handle, described = arguments[:3]
    op: Any = registry.operator_from(json.loads(described))
    fits = dtype_of(value(x).dtype) == op.dtype and value(x).ndim and value(x).shape[-1] == op.k
    if handle.op != "placeholder" or op.epilogue or not fits:
        return None
    return QuantizedLayer(dataclasses.replace(op, m=1), (LayerPart(WeightView(position_of(handle))),)), x


def match_rows(node: Node) -> tuple[Layer, Any] | None:
    if node.target is not ROWS:
        return None
    arguments: Any = node.args
    ids, handle, described = arguments
    table: Any = registry.operator_from(json.loads(described))
    if handle.op != "placeholder" or not is_plain(value(ids)) or fake_tensors.gpu_of(node):
        return None
    op = QuantizedEmbedding(1, table.n, table.k, table.weight, table.dtype)
    return QuantizedRows(op, (LayerPart(WeightView(position_of(handle))),)), ids
