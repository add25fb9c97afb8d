"""This module has the tensor side of the sparse families: the inputs that their kernels are checked and timed on."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tilewright.ops.sparse import baselines, packing, references
from tilewright.ops.sparse.matrix import Matrix, Pattern, Style
from tilewright.ops.sparse.references import Entries, Expected
from tilewright.ops.sparse.structure import Samples, random_pattern
from tilewright.ops.tensors.base import Constants, Tensors, TensorSide
from tilewright.search_space.operators.sparse import INTEGERS, SparseOperator, SparseSpec, Spmm
from tilewright.search_space.specs import TensorSpec

_LONGEST_LINE = 3000


class SparseTensors(TensorSide):
    """The base class of the sparse tensor sides. Inputs are dictionaries, in which a sparse operand is a `Matrix`."""

    op: SparseOperator
    # Each family's functions of references.py, baselines.py and packing.py.
    formula: Callable[..., Entries]
    in_torch: Callable[..., Callable[..., torch.Tensor]]
    pack: Callable[..., packing.PackedMatrix]
    by_columns: tuple[str, ...] = ()  # the dense inputs that its kernel reads transposed

    def expected(self, inputs: Mapping[str, object]) -> Expected:
        return references.expected(self.op, self.formula, inputs)

    def sample(self, size: int, generator: torch.Generator) -> dict[str, Any]:
        """Return random values on the patterns that the operator was made from, or else on patterns like them."""
        op, specs = self.op, [spec for spec in self.op.inputs if isinstance(spec, SparseSpec)]
        if op.samples:
            keys = op.samples.keys if isinstance(op.samples, Samples) else torch.load(op.samples, weights_only=True)
            patterns = [Pattern(spec.shape_at(), spec_keys) for spec, spec_keys in zip(specs, keys, strict=True)]
        else:
            structures = op.structure, getattr(op, "other_structure", op.structure)
            patterns = [
                random_pattern(spec.shape_at(), structure, generator)
                for spec, structure in zip(specs, structures, strict=False)
            ]
        return self._inputs(iter(patterns), size, generator)

    def checks(self, size: int, generator: torch.Generator) -> list[tuple[dict[str, Any], Expected]]:
        """Return inputs with their expected results: the sample, and matrices that are nothing like it.

        A kernel must be right for any matrix of its shape.
        """
        op, cases = self.op, [self.sample(size, generator)]
        # The kernel for one vector of a Dynamic operator gets no other size.
        sizes = sorted({1, size + 3}) if op.dynamic and (size > 1 or len(op.sizes) == 1) else [size]
        for checked_size in sizes:
            patterns = (_awkward(spec.shape_at(), generator) for spec in op.inputs if isinstance(spec, SparseSpec))
            cases.append(self._inputs(patterns, checked_size, generator))
        return [(inputs, self.expected(inputs)) for inputs in cases]

    def baseline(self) -> Callable[..., torch.Tensor]:
        return self.in_torch(self.op)

    def eager_calls(self, copies: Sequence[Constants], variables: Tensors) -> list[functools.partial[Any]]:
        return super().eager_calls(copies, self.for_baseline(variables))

    def for_baseline(self, constants: Constants) -> Tensors:
        return {
            name: baselines.operand(self.op, value) if isinstance(value, Matrix) else value
            for name, value in constants.items()
        }

    def showcase(self, size: int, generator: torch.Generator) -> tuple[Constants, Tensors, torch.Tensor]:
        inputs = self.sample(size, generator)
        constants, variables = (
            {s.name: inputs[s.name] for s in specs} for specs in (self.op.constants, self.op.variables)
        )
        return constants, variables, self.expected(inputs).values

    def variant(self, constants: Constants, number: int) -> Constants:
        def rolled(value: object) -> object:
            if not isinstance(value, Matrix):
                return value
            return Matrix(Pattern(value.shape, value.pattern.keys), value.values.roll(number), value.style)

        return {name: rolled(x) for name, x in constants.items()}

    def _inputs(self, patterns: Iterator[Pattern], size: int, generator: torch.Generator) -> dict[str, object]:
        """Return random operands by name. Each sparse one takes the next of `patterns`."""

        def random(shape: tuple[int, ...]) -> torch.Tensor:
            dtype = getattr(torch, self.op.dtype)
            if self.op.dtype in INTEGERS:
                return torch.randint(-9, 10, shape, generator=generator).to(dtype)
            return torch.randn(shape, generator=generator, dtype=torch.promote_types(dtype, torch.float32)).to(dtype)

        def operand(spec: TensorSpec) -> Matrix | torch.Tensor:
            if isinstance(spec, SparseSpec):
                pattern = next(patterns)
                return Matrix(pattern, random((len(pattern.keys),)), Style(torch.sparse_csr, index=torch.int32))
            tensor = random(spec.shape_at(size))
            return tensor.mT.contiguous().mT if spec.name in self.by_columns else tensor

        return {spec.name: operand(spec) for spec in self.op.inputs}


class SpmmTensors(SparseTensors):
    """The tensor side of `Spmm` and `Spmv`."""

    formula = staticmethod(references.spmm)
    in_torch = staticmethod(baselines.spmm)
    pack = staticmethod(packing.spmm)
    op: Spmm

    def checks(self, size: int, generator: torch.Generator) -> list[tuple[dict[str, Any], Expected]]:
        checks = super().checks(size, generator)
        if self.op.dtype not in INTEGERS and min(self.op.shape) > 3:
            # No element meets this infinity, but the zeros that pad a block or the dense format would.
            inputs, expected = checks[-1]
            x = inputs["x"].clone()
            (x.T if self.op.right else x)[..., 1, :] = math.inf
            checks.append(({**inputs, "x": x}, expected))
        return checks


class SddmmTensors(SparseTensors):
    """The tensor side of `Sddmm`."""

    formula = staticmethod(references.sddmm)
    in_torch = staticmethod(baselines.sddmm)
    pack = staticmethod(packing.sddmm)
    by_columns = ("b",)


class SpgemmTensors(SparseTensors):
    """The tensor side of `Spgemm`."""

    formula = staticmethod(references.spgemm)
    in_torch = staticmethod(baselines.spgemm)
    pack = staticmethod(packing.spgemm)


class AddTensors(SparseTensors):
    """The tensor side of `SparseAdd`."""

    formula = staticmethod(references.add)
    in_torch = staticmethod(baselines.add)
    pack = staticmethod(packing.add)


class MultiplyTensors(SparseTensors):
    """The tensor side of `SparseMultiply`."""

    formula = staticmethod(references.multiply)
    in_torch = staticmethod(baselines.multiply)
    pack = staticmethod(packing.multiply)


class SumTensors(SparseTensors):
    """The tensor side of `SparseSum`."""

    formula = staticmethod(references.summed)
    in_torch = staticmethod(baselines.summed)
    pack = staticmethod(packing.summed)


def _awkward(shape: tuple[int, ...], generator: torch.Generator) -> Pattern:
    """Return a pattern that is hard on kernels.

    It has a long first row, a long last column, and a few elements in the upper half. Row 1 and column 1 are empty.
    """
    total, (height, width) = math.prod(shape), (1, 1, *shape)[-2:]
    if not total:
        return Pattern(shape, torch.zeros(0, dtype=torch.int64))

    def line(extent: int) -> torch.Tensor:
        return torch.linspace(0, extent - 1, min(extent, _LONGEST_LINE), dtype=torch.float64).long()

    scattered = torch.randint(-(-total // 2), (min(total // 8, _LONGEST_LINE),), generator=generator)
    keys = torch.cat([line(width), line(total // width) * width + (width - 1), scattered]).unique()
    return Pattern(shape, keys[(keys % width != 1) & (keys // width % height != 1)] if min(height, width) > 3 else keys)
