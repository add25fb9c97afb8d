"""The layers that low-bit operators become, and the matchers that find them."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from tilewright.graph import fake_tensors
from tilewright.graph.facts import position_of, tensor_of
from tilewright.graph.fake_tensors import Extent, is_plain
from tilewright.graph.layers import Arguments, Layer, LayerPart, WeightView
from tilewright.graph.low_bit import operators
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.quantized_embedding import QuantizedEmbedding
from tilewright.search_space.operators.quantized_linear import QuantizedLinear
from tilewright.serving.low_bit_weight import LowBitWeight


@dataclass(frozen=True)
class QuantizedLayer(Layer):
    """A low-bit linear layer. The weight of each of its parts is an input that carries a `LowBitWeight`."""

    has_float_weight: ClassVar[bool] = False

    op: QuantizedLinear | QuantizedEmbedding

    @property
    def can_merge(self) -> bool:
        """Refuse weights that cannot be stacked: those with their own order of columns, or with a single scale."""
        return self.takes_rows and not self.op.weight.act_order and self.op.weight.scales != "tensor"

    @property
    def variant(self) -> None:
        """Add nothing to the kernel's layout as the packed weight's key, so that an embedding shares its head's."""

    def weight(self, arguments: Arguments) -> QuantizedWeight:
        weights = [_weight_of(part, arguments).portable_copy() for part in self.parts]
        tensors = {name: torch.cat([weight.tensors[name] for weight in weights]) for name in weights[0].tensors}
        return QuantizedWeight(self.op.weight, (self.op.n, self.op.k), **tensors)

    def bias(self, arguments: Arguments) -> torch.Tensor:
        assert isinstance(self.op, QuantizedLinear)
        dtype = getattr(torch, self.op.out_dtype)

        def bias_of(part: LayerPart) -> torch.Tensor:
            if part.bias:
                return part.bias.read(arguments)
            return torch.zeros(_weight_of(part, arguments).op.n, dtype=dtype)

        return torch.cat([bias_of(part) for part in self.parts])

    def originals(self, arguments: Arguments) -> list[torch.Tensor]:
        return [tensor for part in self.parts for tensor in _weight_of(part, arguments).unpack().tensors.values()]

    def _part(self, part: LayerPart, arguments: Arguments, x: torch.Tensor) -> torch.Tensor:
        return _weight_of(part, arguments).linear(x, part.bias.read(arguments) if part.bias else None)


@dataclass(frozen=True)
class QuantizedRows(QuantizedLayer):
    """A low-bit embedding. Its operand holds the numbers of the rows to look up."""

    takes_rows: ClassVar[bool] = False
    takes_epilogue: ClassVar[bool] = False

    @property
    def has_bias(self) -> bool:
        return False

    def sizes(self, x: torch.Tensor) -> list[Extent]:
        return [math.prod(x.shape)]

    def __call__(self, arguments: Arguments, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return _weight_of(self.parts[0], arguments).rows(x)


def match_linear(node: Node) -> tuple[Layer, Node] | None:
    """Return the layer that a low-bit linear operator becomes, and its operand, if a plan can run it."""
    if node.target is not operators.LINEAR:
        return None
    x, weight, weight_type, bias = node.args[:4]
    assert isinstance(x, Node) and isinstance(weight_type, str)
    op, example = operators.operator_of(weight_type), tensor_of(x)
    weight_input, bias_input = _as_input(weight), _as_input(bias)
    if weight_input is None or (op.bias and bias_input is None) or op.epilogue:
        return None
    if dtype_of(example.dtype) != op.dtype or not example.ndim or example.shape[-1] != op.k:
        return None
    return QuantizedLayer(dataclasses.replace(op, m=1), (LayerPart(weight_input, bias_input),)), x


def match_rows(node: Node) -> tuple[Layer, Node] | None:
    """Return the layer that a low-bit lookup on the CPU becomes, and its operand."""
    if node.target is not operators.ROWS:
        return None
    ids, weight, weight_type = node.args
    assert isinstance(ids, Node) and isinstance(weight_type, str)
    table, weight_input = operators.operator_of(weight_type), _as_input(weight)
    if weight_input is None or not is_plain(tensor_of(ids)) or fake_tensors.gpu_of(node):
        return None
    op = QuantizedEmbedding(1, table.n, table.k, table.weight, table.dtype)
    return QuantizedRows(op, (LayerPart(weight_input),)), ids


def _as_input(argument: object) -> WeightView | None:
    """Refer to an argument that is an input of the graph. Dynamo counts only parameters and buffers as weights."""
    return WeightView(position_of(argument)) if isinstance(argument, Node) and argument.op == "placeholder" else None


def _weight_of(part: LayerPart, arguments: Arguments) -> LowBitWeight:
    return operators.carried_by(part.weight.read(arguments))
