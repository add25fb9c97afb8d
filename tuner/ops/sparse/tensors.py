"""The tensor side of the sparse families: what their kernels are checked and timed on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tilewright.ops.sparse import baselines
from tilewright.ops.sparse.matrix import Matrix, Pattern, Style
from tilewright.ops.sparse.references import Expected, expected
from tilewright.ops.sparse.structure import Samples, random_pattern
from tilewright.ops.tensors.base import Constants, Tensors, TensorSide
from tilewright.search_space.operators.base import TensorSpec
from tilewright.search_space.operators.sparse import INTEGERS, Sddmm, SparseOperator, SparseSpec, Spmm

_LONGEST_LINE = 3000


class SparseTensors(TensorSide):
    """Inputs are dictionaries by name, in which a sparse operand is a `Matrix`."""

    op: SparseOperator

    def sample(self, size: int, generator: torch.Generator) -> dict[str, Any]:
        """Random values on the patterns that the operator was made from, or else on some like them."""
        op, specs = self.op, [spec for spec in self.op.inputs if isinstance(spec, SparseSpec)]
        if op.samples:
            keys = op.samples.keys if isinstance(op.samples, Samples) else torch.load(op.samples, weights_only=True)
            patterns = [Pattern(spec.shape_at(), own) for spec, own in zip(specs, keys, strict=True)]
        else:
            structures = op.structure, getattr(op, "other_structure", op.structure)
            patterns = [random_pattern(s.shape_at(), own, generator) for s, own in zip(specs, structures, strict=False)]
        return self._inputs(iter(patterns), size, generator)

    def checks(self, size: int, generator: torch.Generator) -> list[tuple[dict[str, Any], Expected]]:
        """A kernel must be right for any matrix of its shape, so also for one that is nothing like the sample."""
        op, cases = self.op, [self.sample(size, generator)]
        # The kernel for one vector of a Dynamic operator gets no other size.
        more = sorted({1, size + 3}) if op.dynamic and (size > 1 or len(op.sizes) == 1) else [size]
        for each in more:
            patterns = (_awkward(s.shape_at(), generator) for s in op.inputs if isinstance(s, SparseSpec))
            cases.append(self._inputs(patterns, each, generator))
        checks = [(inputs, expected(op, inputs)) for inputs in cases]
        if isinstance(op, Spmm) and op.dtype not in INTEGERS and min(op.shape) > 3:
            # No element meets this infinity, but the zeros that pad a block or the dense format would.
            inputs, wanted = checks[-1]
            x = inputs["x"].clone()
            (x.T if op.right else x)[..., 1, :] = math.inf
            checks.append(({**inputs, "x": x}, wanted))
        return checks

    def baseline(self) -> Callable[..., Any]:
        return baselines.baseline(self.op)

    def for_baseline(self, constants: Constants) -> Tensors:
        return {n: baselines.operand(self.op, x) if isinstance(x, Matrix) else x for n, x in constants.items()}

    def showcase(self, size: int, generator: torch.Generator) -> tuple[Constants, Tensors, torch.Tensor]:
        inputs = self.sample(size, generator)
        constants, variables = (
            {s.name: inputs[s.name] for s in specs} for specs in (self.op.constants, self.op.variables)
        )
        return constants, variables, expected(self.op, inputs).values

    def variant(self, constants: Constants, number: int) -> Constants:
        def rolled(x: Any) -> Any:
            return (
                Matrix(Pattern(x.shape, x.pattern.keys), x.values.roll(number), x.style) if isinstance(x, Matrix) else x
            )

        return {name: rolled(x) for name, x in constants.items()}

    def _inputs(self, patterns: Iterator[Pattern], size: int, generator: torch.Generator) -> dict[str, Any]:
        def random(shape: tuple[int, ...]) -> torch.Tensor:
            dtype = getattr(torch, self.op.dtype)
            if self.op.dtype in INTEGERS:
                return torch.randint(-9, 10, shape, generator=generator).to(dtype)
            return torch.randn(shape, generator=generator, dtype=torch.promote_types(dtype, torch.float32)).to(dtype)

        def operand(spec: TensorSpec) -> Any:
            if isinstance(spec, SparseSpec):
                pattern = next(patterns)
                return Matrix(pattern, random((len(pattern.keys),)), Style(torch.sparse_csr, index=torch.int32))
            by_columns = isinstance(self.op, Sddmm) and spec.name == "b"  # as the kernel reads it
            return random(spec.shape_at(size)).mT.contiguous().mT if by_columns else random(spec.shape_at(size))

        return {spec.name: operand(spec) for spec in self.op.inputs}


def _awkward(shape: tuple[int, ...], generator: torch.Generator) -> Pattern:
    """A long first row, a long last column, and a few elements in the upper half. Row 1 and column 1 are empty."""
    total, (height, width) = math.prod(shape), (1, 1, *shape)[-2:]
    if not total:
        return Pattern(shape, torch.zeros(0, dtype=torch.int64))

    def line(extent: int) -> torch.Tensor:
        return torch.linspace(0, extent - 1, min(extent, _LONGEST_LINE), dtype=torch.float64).long()

    scattered = torch.randint(-(-total // 2), (min(total // 8, _LONGEST_LINE),), generator=generator)
    keys = torch.cat([line(width), line(total // width) * width + (width - 1), scattered]).unique()
    return Pattern(shape, keys[(keys % width != 1) & (keys // width % height != 1)] if min(height, width) > 3 else keys)
