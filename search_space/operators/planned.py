"""Operators with dense operands. On a CPU each is a plan: a list of steps in the IR."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod

from tilewright.search_space.contraction import Contraction
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import Size, substitute, symbol
from tilewright.search_space.ir.library import IR, Library, Tensor
from tilewright.search_space.ir.simplify import dense_strides, estimator
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.epilogue import WithEpilogue
from tilewright.search_space.passes.fusion import Root, fuse
from tilewright.search_space.passes.inlining import Inliner, Placement
from tilewright.search_space.passes.matching import contraction_of
from tilewright.search_space.passes.plan import DIRECT, ProgramPlan
from tilewright.search_space.specs import Dynamic

SIZE = symbol("size")  # an operator's one run-time extent


class PlannedOperator(Operator):
    """An operator whose kernel is a plan of steps in the IR."""

    @abstractmethod
    def plans(self, threads: int) -> dict[str, ProgramPlan]:
        """Return the plan of each algorithm, by the algorithm's name."""

    def hints(self, size: int) -> dict[str, int]:
        """Return each symbol's value at a tuned size."""
        return {"size": size}


class LinearOperator(WithEpilogue, PlannedOperator):
    """A product of m × k by a constant n × k. A caller may spread m over any number of batch axes."""

    m: int | Dynamic
    n: int
    k: int

    @abstractmethod
    def define(
        self,
        lib: Library[Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Return the result, composed from the library's functions."""

    @abstractmethod
    def operands(self, m: Size, n: Size, k: Size) -> dict[str, tuple[tuple[Size, ...], str]]:
        """Return the shape and dtype of each argument of `define`."""

    @property
    def size(self) -> int | Dynamic:
        return self.m

    @property
    def rows(self) -> Size:
        return SIZE if isinstance(self.m, Dynamic) else self.m

    def flops(self, size: int) -> int:
        return 2 * size * self.n * self.k

    def plans(self, threads: int) -> dict[str, ProgramPlan]:
        return {DIRECT: ProgramPlan((self.contraction(),), {})}

    def contraction(self) -> Contraction:
        """Return the layer as a contraction.

        It is matched at symbolic sizes, so that an extent of 0 or 1 matches too.
        """
        sizes = {"rows": self.rows, "columns": self.n, "depth": self.k}
        inputs = {
            name: tensors.placeholder(name, shape, dtype, dense_strides(shape))
            for name, (shape, dtype) in self.operands(*map(symbol, sizes)).items()
        }
        result, estimate = self.define(IR, **inputs), estimator(dict.fromkeys(sizes, 64))
        nest = fuse([Root(result, Placement.dense("out", result), False)], Inliner({}, estimate), estimate)
        matched = nest and contraction_of(nest, ["weight"], estimate)
        assert matched
        lhs, rhs, *epilogue = substitute(matched.expressions, sizes)
        axes, depth = {"m": self.rows, "n": self.n}, {"k0": self.k}
        return dataclasses.replace(matched, axes=axes, depth=depth, lhs=lhs, rhs=rhs, epilogue=tuple(epilogue))
