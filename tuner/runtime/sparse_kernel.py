"""A loaded kernel with sparse operands. Their indices are validated before any code sees them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.ops.packing import memory
from tilewright.ops.sparse import packing
from tilewright.ops.sparse.matrix import Matrix, Pattern
from tilewright.ops.sparse.reading import Reader
from tilewright.ops.sparse.results import to_torch
from tilewright.runtime import dlpack
from tilewright.runtime.kernel import Kernel, Layer, by_name
from tilewright.search_space.operators.base import TensorSpec, dtype_of
from tilewright.search_space.operators.sparse import Sddmm, SparseOperator, SparseSpec, Spmm


class SparseKernel(Kernel):
    """Each tuned size has its own storage format."""

    op: SparseOperator

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Run once. A sparse operand is compared with the last call's, and is packed again only if it differs."""
        out = named.pop("out", None)
        return to_torch(self.apply(by_name(self.op.inputs, inputs, named), self._readers, out), private=True)

    def bind(self, *constants: Any, **named: Any) -> Layer:
        """Validate and pack copies of the constants, once."""
        dlpack.refuse_tracing()
        given, (first, *others) = by_name(self.op.constants, constants, named), self.op.constants
        matrix = self._matrix(given[first.name], first, Reader(first.name))
        bias = {spec.name: dlpack.compact(dlpack.constant(given[spec.name], spec)).clone() for spec in others}
        readers = {spec.name: Reader(spec.name) for spec in self.op.inputs}
        if not self._paired:
            packed = [self._parts[size]._packed(matrix) for size in self._parts]
            if isinstance(self.op, Spmm) and len(packed) == 1:
                return next(iter(self._parts.values()))._layer((*packed[0].tensors, *bias.values()))

        def layer(*inputs: Any, out: Any = None, **named: Any) -> Any:
            variables = by_name(self._variables, inputs, named)
            return to_torch(self.apply({first.name: matrix, **bias, **variables}, readers, out), private=True)

        return layer

    def apply(self, given: Mapping[str, Any], readers: Mapping[str, Reader], out: Any = None) -> Any:
        """All inputs by name. A sparse one may be a `Matrix`, and a sparse result is."""
        op, first = self.op, self._inputs[0]
        dlpack.refuse_tracing()
        matrix = self._matrix(given[first.name], first, readers[first.name])
        if isinstance(op, Spmm):
            x = given["x"] if type(given["x"]) is torch.Tensor else dlpack.view(given["x"], self._variables[0])
            size = math.prod(x.shape[:-1] if op.right else x.shape[len(op.batch) + 1 :])
            part = self._parts[self._variant(size).size]
            bias = [dlpack.compact(dlpack.constant(given["bias"], self._inputs[2]))] if op.bias else []
            layer = part._layer((*part._packed(matrix).tensors, *bias))
            return layer(*(given[spec.name] for spec in self._variables), **({} if out is None else {"out": out}))
        if out is not None and isinstance(self._output, SparseSpec):
            raise InputError(f"the result of {op.family} is sparse, so there is no out")
        if self._paired:
            return self._in_two_passes(matrix, self._matrix(given["b"], self._inputs[1], readers["b"]))
        packed = self._packed(matrix)
        if packed.pattern is not None:
            values = self._values(len(packed.pattern.keys))
            self._call(1, (*packed.tensors, *self._dense(given), values))
            return Matrix(packed.pattern, values, packed.style)
        result = self._values(*self._output.shape_at())
        target = None if out is None else dlpack.target(out, self._output, tuple(result.shape))
        self._call(1, (*packed.tensors, *self._dense(given), result))
        if target is None:
            return dlpack.like(given.get("b"), result)
        dlpack.deliver(result, target)
        return out

    @functools.cached_property
    def _inputs(self) -> Sequence[TensorSpec]:
        return self.op.inputs

    @functools.cached_property
    def _readers(self) -> Mapping[str, Reader]:
        return {spec.name: Reader(spec.name) for spec in self._inputs}

    @functools.cached_property
    def _paired(self) -> bool:
        return any(isinstance(spec, SparseSpec) for spec in self._variables)

    @functools.cached_property
    def _parts(self) -> Mapping[int, SparseKernel]:
        """A kernel for each size alone, whose layers can take their shortcuts."""
        return {
            v.size: SparseKernel(self.op, self._launcher, [v], v.layout or self._layout, self.threads)
            for v in self._variants
        }

    def _packed(self, matrix: Matrix) -> packing.Packed:
        return packing.packed(self.op, matrix, self._layout)

    def _matrix(self, value: Any, spec: TensorSpec, reader: Reader) -> Matrix:
        matrix = reader(value)
        if matrix.shape != spec.shape:
            raise InputError(f"{spec.name} must have shape {spec.shape}, not {matrix.shape}")
        if dtype_of(matrix.dtype) != spec.dtype:
            raise InputError(f"{spec.name} must be {spec.dtype}, not {dtype_of(matrix.dtype)}")
        return matrix

    def _dense(self, given: Mapping[str, Any]) -> list[torch.Tensor]:
        tensors = [dlpack.constant(given[spec.name], spec) for spec in self._variables]
        if isinstance(self.op, Sddmm):
            tensors[1] = tensors[1].mT
        return list(map(dlpack.compact, tensors))

    def _values(self, *shape: int) -> torch.Tensor:
        return memory.for_result(torch.empty(shape, dtype=getattr(torch, self._output.dtype), device="cpu"))

    def _in_two_passes(self, a: Matrix, b: Matrix) -> Matrix:
        """The first counts the result's elements, and the second writes them."""
        with torch.device("cpu"):
            tensors = packing.packed_pair(self.op, a, b, self._layout["parts"])
            offsets = torch.zeros(self._layout["parts"] + 1, dtype=torch.int64)
        self._call(0, (*tensors, offsets, offsets[:0], offsets[:0]))
        keys = offsets.new_empty(int(offsets.cumsum_(0)[-1]))
        self._call(1, (*tensors, offsets, keys, values := self._values(len(keys))))
        return Matrix(Pattern(self._output.shape_at(), keys), values, a.style)
