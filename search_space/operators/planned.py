"""Operators with dense operands. On a CPU each is a plan: a list of steps in the IR."""

from __future__ import annotations

import dataclasses
import functools
from abc import abstractmethod
from typing import Any

from tilewright.search_space.contraction import Contraction
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import substitute, symbol
from tilewright.search_space.ir.library import IR, Library
from tilewright.search_space.ir.simplify import dense_strides, evaluate
from tilewright.search_space.operators.base import Dynamic, Operator
from tilewright.search_space.operators.epilogue import WithEpilogue
from tilewright.search_space.passes.fusion import fuse
from tilewright.search_space.passes.inlining import Inliner, Placement
from tilewright.search_space.passes.matching import contraction_of
from tilewright.search_space.passes.plan import DIRECT, Plan

SIZE = symbol("size")  # an operator's one run-time extent


class PlannedOperator(Operator):
    @abstractmethod
    def plans(self, threads: int) -> dict[str, Plan]:
        """By algorithm."""

    def hints(self, size: int) -> dict[str, int]:
        """Each symbol's value at a tuned size."""
        return {"size": size}


class LinearOperator(WithEpilogue, PlannedOperator):
    """A product of m × k by a constant n × k. A caller may spread m over any number of batch axes."""

    m: int | Dynamic
    n: int
    k: int

    @abstractmethod
    def define(self, lib: Library, x: Any, weight: Any, bias: Any = None, residual: Any = None) -> Any:
        """The result, from the functions of schedules/te/."""

    @abstractmethod
    def operands(self, m: Any, n: Any, k: Any) -> dict[str, tuple[tuple[Any, ...], str]]:
        """The shape and dtype of each argument of `define`."""

    @property
    def size(self) -> int | Dynamic:
        return self.m

    @property
    def rows(self) -> Any:
        return SIZE if isinstance(self.m, Dynamic) else self.m

    def flops(self, size: int) -> int:
        return 2 * size * self.n * self.k

    def plans(self, threads: int) -> dict[str, Plan]:
        return {DIRECT: Plan((self.contraction(),), {})}

    def contraction(self) -> Contraction:
        """It is matched at symbolic sizes, so that an extent of 0 or 1 leaves it a contraction too."""
        sizes = {"rows": self.rows, "columns": self.n, "depth": self.k}
        inputs = {
            name: tensors.placeholder(name, shape, dtype, dense_strides(shape))
            for name, (shape, dtype) in self.operands(*map(symbol, sizes)).items()
        }
        result, value = self.define(IR, **inputs), functools.partial(evaluate, values=dict.fromkeys(sizes, 64))
        nest = fuse([(result, Placement.dense("out", result), False)], Inliner({}, value), value)
        found = nest and contraction_of(nest, ["weight"], value)
        assert found
        lhs, rhs, *epilogue = substitute(found.expressions, sizes)
        axes, depth = {"m": self.rows, "n": self.n}, {"k0": self.k}
        return dataclasses.replace(found, axes=axes, depth=depth, lhs=lhs, rhs=rhs, epilogue=tuple(epilogue))
