"""The layer that a product with a steady sparse matrix becomes. It runs natively among the dense kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch.fx import Node

from tilewright.graph.facts import position_of, value
from tilewright.graph.fake_tensors import Extent, operands_of
from tilewright.graph.layers import Arguments, Layer, LayerPart, WeightView
from tilewright.graph.sparse import products
from tilewright.graph.sparse.steps import SparseStep, with_sizes
from tilewright.ops.sparse import packing
from tilewright.ops.sparse.matrix import Matrix, Pattern, Style
from tilewright.runtime.kernel import Kernel
from tilewright.search_space.layouts.base import Segments
from tilewright.search_space.layouts.panels import Panels
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.sparse import Spmm
from tilewright.search_space.specs import Dynamic


@dataclass(frozen=True)
class SparseLayer(Layer):
    """A product of x with a sparse input of the graph, which is the weight of the layer's one part.

    Each tuned size has a storage format of its own, so the layer's kernel has only one size.
    """

    takes_rows: ClassVar[bool] = False
    takes_residual: ClassVar[bool] = False

    op: Spmm

    @property
    def width(self) -> int:
        return self.op.rows if self.op.right else self.op.sizes[0]

    def with_bias(self, bias: WeightView) -> Self | None:
        return self._biased(bias)

    @property
    def size_fields(self) -> tuple[str, ...]:
        return ("n",)

    def sizes(self, x: torch.Tensor) -> list[Extent]:
        return super().sizes(x) if self.op.right else [self.width]

    def at(self, *sizes: int | Dynamic) -> Operator:
        (n,) = sizes
        return with_sizes(self.op, *n.sizes) if isinstance(n, Dynamic) else with_sizes(self.op, n)

    @property
    def variant(self) -> tuple[str, bool]:
        return self.op.family, self.op.flipped

    def weight(self, arguments: Arguments) -> Matrix:
        matrix: Matrix = arguments[self.parts[0].weight.position]
        return matrix

    def constant_count(self, kernel: Kernel) -> int:
        """Count the constants by packing an empty matrix, since the storage format decides how many arrays it has."""
        nothing = Pattern(self.op.shape, torch.zeros(0, dtype=torch.int64, device="cpu"))
        arrays = self._packed(kernel, Matrix(nothing, nothing.keys.to(getattr(torch, self.op.dtype)), Style()))
        return len(arrays) + 1 if self.has_bias else len(arrays)

    def pack(self, kernel: Kernel, arguments: Arguments, device: torch.device | None) -> Sequence[torch.Tensor]:
        return self._packed(kernel, self.weight(arguments))

    def originals(self, arguments: Arguments) -> list[torch.Tensor]:
        return []

    def _packed(self, kernel: Kernel, matrix: Matrix) -> Sequence[torch.Tensor]:
        (layout,) = kernel.code.layouts.values()
        assert isinstance(layout, Panels | Segments)
        with torch.device("cpu"):
            return packing.spmm(self.op, layout, matrix).tensors

    def _part(self, part: LayerPart, arguments: Arguments, x: torch.Tensor) -> torch.Tensor:
        op, bias = dataclasses.replace(self.op, epilogue=None), part.bias.read(arguments) if part.bias else None
        return products.spmm_in_torch(op, self.weight(arguments), x, bias)


def match_product(node: Node) -> tuple[Layer, Node] | None:
    """Return the layer that a product with a steady sparse input becomes, and its dense operand."""
    op = spmm_of(node)
    if op is None:
        return None
    matrix, x = operands_of(node)
    if not value(matrix).is_steady:
        return None
    if op.dynamic:
        op = dataclasses.replace(op, n=Dynamic(1))
    return SparseLayer(op, (LayerPart(WeightView(position_of(matrix))),)), x


def spmm_of(node: Node) -> Spmm | None:
    """Return the operator of a step that multiplies one sparse matrix and a dense tensor, and None for other nodes."""
    step = node.target
    if isinstance(step, SparseStep) and step.rule is products.spmm and isinstance(step.op, Spmm):
        return step.op
    return None
