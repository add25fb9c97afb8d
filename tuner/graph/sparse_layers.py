"""Sparse products as nodes of a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch.fx import Node

from tilewright.graph import sparse_product
from tilewright.graph.facts import position_of
from tilewright.graph.fake_tensors import Extent
from tilewright.graph.layers import Arguments, Layer, LayerPart, WeightView
from tilewright.ops.sparse import packing as sparse_packing
from tilewright.ops.sparse.matrix import Matrix, Pattern, Style
from tilewright.runtime.kernel import Kernel
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.sparse import Spmm
from tilewright.search_space.specs import Dynamic


@dataclass(frozen=True)
class SparseLayer(Layer):
    """Its one part's weight is the handle of a matrix. Each tuned size has its own format, so its kernel has one."""

    takes_rows: ClassVar[bool] = False
    takes_residual: ClassVar[bool] = False

    op: Spmm

    def with_bias(self, bias: WeightView) -> Self | None:
        return self._biased(bias)

    @property
    def size_fields(self) -> tuple[str, ...]:
        return ("n",)

    @property
    def width(self) -> int:
        return self.op.rows if self.op.right else self.op.sizes[0]

    def sizes(self, x: torch.Tensor) -> list[Extent]:
        return super().sizes(x) if self.op.right else [self.width]

    def at(self, *sizes: int | Dynamic) -> Operator:
        (n,) = sizes
        return super().at(n if isinstance(n, Dynamic) else Dynamic(n)) if self.op.right else self.op

    def weight(self, arguments: Arguments) -> Matrix:
        return sparse_product.matrix_of(self.parts[0].weight.read(arguments))

    def bias(self, arguments: Arguments) -> torch.Tensor:
        assert self.parts[0].bias
        return self.parts[0].bias.read(arguments).clone(memory_format=torch.contiguous_format)

    def constant_count(self, kernel: Kernel) -> int:
        nothing = Pattern(self.op.shape, torch.zeros(0, dtype=torch.int64, device="cpu"))
        empty = Matrix(nothing, nothing.keys.to(getattr(torch, self.op.dtype)), Style())
        return len(self._packed(kernel, empty)) + int(self.op.bias)

    def pack(self, kernel: Kernel, arguments: Arguments, device: torch.device | None) -> Sequence[torch.Tensor]:
        return self._packed(kernel, self.weight(arguments))

    def originals(self, arguments: Arguments) -> list[torch.Tensor]:
        return []

    def _packed(self, kernel: Kernel, matrix: Matrix) -> Sequence[torch.Tensor]:
        layout: Any = next(iter(kernel.code.layouts.values()))
        with torch.device("cpu"):
            return sparse_packing.spmm(self.op, layout, matrix).tensors

    def _part(self, part: LayerPart, arguments: Arguments, x: torch.Tensor) -> torch.Tensor:
        op = dataclasses.replace(self.op, epilogue=None)
        return sparse_product.in_torch(op, self.weight(arguments), x, part.bias.read(arguments) if part.bias else None)


def match_product(node: Node) -> tuple[Layer, Any] | None:
    if node.target is not sparse_product.OPERATOR:
        return None
    arguments: Any = node.args
    x, handle, described = arguments
    return SparseLayer(sparse_product.described_operator(described), (LayerPart(WeightView(position_of(handle))),)), x
