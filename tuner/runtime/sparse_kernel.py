"""Serves kernels that have sparse operands. Their indices are validated before any code sees them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch

from tilewright.errors import InputError
from tilewright.ops import registry
from tilewright.ops.packing import memory
from tilewright.ops.sparse.matrix import Matrix, Pattern, Style
from tilewright.ops.sparse.packing import PackedMatrix
from tilewright.ops.sparse.reader import Reader
from tilewright.ops.sparse.results import to_torch
from tilewright.ops.sparse.tensors import SparseTensors
from tilewright.runtime import dlpack
from tilewright.runtime.code import Code, Layer
from tilewright.runtime.kernel import Kernel
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.layouts.base import Parts
from tilewright.search_space.operators.sparse import SparseOperator, SparseSpec, Spmm
from tilewright.search_space.specs import TensorSpec

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc, torch.strided)


class SparseKernel(Kernel):
    """A kernel whose first operand is sparse.

    Attributes:
        allocate: Makes the tensor for a result's values from their shape. A check puts guarded memory there.
    """

    op: SparseOperator

    def __init__(self, code: Code, threads: int, fallback: str | None = None, target: str = "cpu") -> None:
        super().__init__(code, threads, fallback, target)
        self._side, self._inputs = cast(SparseTensors, registry.tensor_side(self.op)), self.op.inputs
        self._readers = {spec.name: Reader(spec.name) for spec in self._inputs}
        self._paired = any(isinstance(spec, SparseSpec) for spec in self._variables)
        (self._layout,), dtype = self.code.layouts.values(), getattr(torch, self._output.dtype)
        self.allocate: Callable[..., torch.Tensor] = lambda *shape: memory.for_result(
            torch.empty(shape, dtype=dtype, device="cpu")
        )

    def _once(self, inputs: Sequence[object], named: dict[str, object]) -> object:
        """Run on all inputs. A sparse operand is packed again only if it differs from the last call's."""
        out = named.pop("out", None)
        return to_torch(self.apply(self._by_name(self._inputs, inputs, named), out), private=True)

    def _state_of(self, arguments: Mapping[str, object]) -> Sequence[torch.Tensor]:
        """Return validated copies of the constants."""
        dlpack.refuse_tracing()
        first, *others = self.op.constants
        bias = [dlpack.compact(dlpack.constant(arguments[spec.name], spec)).clone() for spec in others]
        return *self._kept(self._matrix(arguments[first.name], first, Reader(first.name))), *bias

    def _kept(self, matrix: Matrix) -> Sequence[torch.Tensor]:
        style = matrix.style
        numbers = _LAYOUTS.index(style.layout), *style.block, style.dense_axes, style.index == torch.int32
        return matrix.pattern.keys, matrix.values, torch.tensor(numbers, device="cpu")

    def layer_of(self, state: Sequence[torch.Tensor], plain: bool = False) -> Layer:
        """Rebuild the matrix from a bound kernel's state, and return the function that applies it."""
        (keys, values, numbers, *bias), (first, *others) = state, self.op.constants
        layout, height, width, dense_axes, narrow = numbers.tolist()
        style = Style(_LAYOUTS[layout], (height, width), dense_axes, torch.int32 if narrow else torch.int64)
        matrix = Matrix(Pattern(first.shape_at(), keys), values, style)
        readers = {spec.name: Reader(spec.name) for spec in self._inputs}
        bound = {first.name: matrix} | {spec.name: tensor for spec, tensor in zip(others, bias, strict=True)}
        if not self._paired:
            self._pack_ahead(matrix)

        def layer(*inputs: object, out: object = None, **named: object) -> Any:
            return to_torch(
                self.apply(bound | self._by_name(self._variables, inputs, named), out, readers), private=True
            )

        return layer

    def _pack_ahead(self, matrix: Matrix) -> None:
        self._packed(matrix)

    def apply(
        self, arguments: Mapping[str, object], out: object = None, readers: Mapping[str, Reader] | None = None
    ) -> Any:
        """Run on all inputs, by name. A sparse input may be a `Matrix`, and a sparse result is one."""
        dlpack.refuse_tracing()
        readers, specs = readers or self._readers, self._inputs[:2] if self._paired else self._inputs[:1]
        if out is not None and isinstance(self._output, SparseSpec):
            raise InputError(f"the result of {self.op.family} is sparse, so there is no out")
        matrices = [self._matrix(arguments[spec.name], spec, readers[spec.name]) for spec in specs]
        return self._in_two_passes(*matrices) if self._paired else self._applied(matrices[0], arguments, out)

    def _applied(self, matrix: Matrix, arguments: Mapping[str, object], out: object) -> object:
        """Run the kernel on one sparse matrix and the dense arguments. Return a `Matrix` if the result is sparse."""
        packed, by_columns = self._packed(matrix), self._side.by_columns
        dense = ((spec.name, dlpack.constant(arguments[spec.name], spec)) for spec in self._variables)
        tensors = (*packed.tensors, *(dlpack.compact(x.mT if name in by_columns else x) for name, x in dense))
        if packed.pattern is not None:
            self.code.call(1, (*tensors, values := self.allocate(len(packed.pattern.keys))))
            return Matrix(packed.pattern, values, packed.style)
        result = self.allocate(*self._output.shape_at())
        target = None if out is None else dlpack.target(out, self._output, tuple(result.shape))
        self.code.call(1, (*tensors, result))
        if target is None:
            return dlpack.like(arguments.get("b"), result)
        dlpack.deliver(result, target)
        return out

    def _packed(self, matrix: Matrix) -> PackedMatrix:
        return matrix.derived((self.op, self._layout), lambda: self._side.pack(self.op, self._layout, matrix))

    def _matrix(self, value: object, spec: TensorSpec, reader: Reader) -> Matrix:
        matrix = reader(value)
        if matrix.shape != spec.shape:
            raise InputError(f"{spec.name} must have shape {spec.shape}, not {matrix.shape}")
        if dtype_of(matrix.dtype) != spec.dtype:
            raise InputError(f"{spec.name} must be {spec.dtype}, not {dtype_of(matrix.dtype)}")
        return matrix

    def _in_two_passes(self, a: Matrix, b: Matrix) -> Matrix:
        """Combine two matrices. The first pass counts the result's elements, and the second writes them."""
        assert isinstance(self._layout, Parts)
        with torch.device("cpu"):
            tensors = self._side.pack(self.op, self._layout, a, b).tensors
            offsets = torch.zeros(self._layout.parts + 1, dtype=torch.int64)
        self.code.call(0, (*tensors, offsets, offsets[:0], offsets[:0]))
        keys = offsets.new_empty(int(offsets.cumsum_(0)[-1]))
        self.code.call(1, (*tensors, offsets, keys, values := self.allocate(len(keys))))
        return Matrix(Pattern(self._output.shape_at(), keys), values, a.style)


class SpmmKernel(SparseKernel):
    """A product of a sparse matrix and a dense one. Each tuned size has its own storage format."""

    op: Spmm

    @functools.cached_property
    def _parts(self) -> Mapping[int, SpmmKernel]:
        """There is a kernel for each size alone, whose layers can take their shortcuts."""
        return {v.size: SpmmKernel(Code(self.op, self.code.launcher, [v]), self.threads) for v in self.code.variants}

    def _kept(self, matrix: Matrix) -> Sequence[torch.Tensor]:
        """Return what a bound kernel keeps of the matrix. With one size, the packed matrix is all that a call needs."""
        return self._packed(matrix).tensors if len(self._parts) == 1 else super()._kept(matrix)

    def layer_of(self, state: Sequence[torch.Tensor], plain: bool = False) -> Layer:
        return self.bind_packed(state) if len(self._parts) == 1 else super().layer_of(state)

    def _pack_ahead(self, matrix: Matrix) -> None:
        for part in self._parts.values():
            part._packed(matrix)

    def _applied(self, matrix: Matrix, arguments: Mapping[str, object], out: object) -> object:
        """Run the variant that serves x's size, with the matrix packed in that variant's layout."""
        op = self.op
        x = arguments["x"] if type(arguments["x"]) is torch.Tensor else dlpack.view(arguments["x"], self._variables[0])
        part = self._parts[
            self.code.variant(math.prod(x.shape[:-1] if op.right else x.shape[len(op.batch) + 1 :])).size
        ]
        bias = [dlpack.compact(dlpack.constant(arguments["bias"], self._inputs[2]))] if op.bias else []
        layer = part.bind_packed((*part._packed(matrix).tensors, *bias))
        return layer(*(arguments[spec.name] for spec in self._variables), **({} if out is None else {"out": out}))
