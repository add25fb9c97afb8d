"""Checks a sparse kernel, and makes the calls that time it.

Each case has its own matrices, and results may be sparse.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable
from typing import cast

import torch

from tilewright.measure import check, inputs, timing
from tilewright.measure.conditions import Conditions, constant_bytes
from tilewright.ops import registry
from tilewright.ops.sparse.matrix import Matrix
from tilewright.ops.sparse.references import Expected
from tilewright.ops.sparse.tensors import SparseTensors
from tilewright.ops.tensors.base import Case, Constants
from tilewright.runtime.code import Layer
from tilewright.runtime.sparse_kernel import SparseKernel
from tilewright.search_space.space import Workload

# The copies are limited because each is packed anew. A small matrix may therefore stay in the last-level cache.
_MOST_COPIES = 64


class SparseProblem:
    """The test cases and the timing inputs of a sparse workload. It implements the runner's `Problem`."""

    def __init__(self, workload: Workload, conditions: Conditions) -> None:
        self.workload, self.conditions, self.op = workload, conditions, workload.op
        self.side = cast(SparseTensors, registry.tensor_side(self.op))
        self._checks = self.side.checks(workload.size, torch.Generator().manual_seed(conditions.seed))
        cold = timing.cold_copies(constant_bytes(self.op), workload.hardware)
        self._copies = min(cold, _MOST_COPIES) if conditions.cold else 1
        self._calls: dict[Hashable, timing.Call] = {}

    def check(self, kernel: SparseKernel) -> float:
        return max(self._error(kernel, self.side.variant(operands, 0), expected) for operands, expected in self._checks)

    def baseline(self) -> timing.Call:
        baseline, copies = self.side.baseline(), itertools.cycle(map(self.side.for_baseline, self._variants()))
        return lambda: baseline(**next(copies))

    def call(self, kernel: SparseKernel) -> timing.Call:
        """Return a function that runs the kernel once.

        The last eight are cached, since each packs its matrices anew.
        """
        key = kernel.code.variants[0].address, *kernel.code.layouts.values()
        call = self._calls.pop(key, None) or self._call(kernel)
        self._calls = {**dict(list(self._calls.items())[-7:]), key: call}
        return call

    def _call(self, kernel: SparseKernel) -> timing.Call:
        layers = itertools.cycle([self._bound(kernel, copy) for copy in self._variants()])
        variables = [self._timed_on[spec.name] for spec in self.op.variables]
        return lambda: next(layers)(*variables)

    def _variants(self) -> list[Constants]:
        return [self.side.variant(self._timed_on, number) for number in range(self._copies)]

    @functools.cached_property
    def _timed_on(self) -> Constants:
        """The operands to time on: those of the first test case, with the dense ones from the chosen distribution."""
        generator, operands = torch.Generator().manual_seed(self.conditions.seed), self._checks[0][0]
        if self.conditions.inputs == "normal":
            return operands
        dense = (spec for spec in self.op.variables if not isinstance(operands[spec.name], Matrix))
        fills = {s.name: inputs.filled(s, self.workload.size, self.conditions.inputs, generator) for s in dense}
        return {**operands, **{name: operands[name].clone().copy_(fill) for name, fill in fills.items()}}

    def _bound(self, kernel: SparseKernel, operands: Constants) -> Layer:
        return kernel.bind(**{spec.name: operands[spec.name] for spec in self.op.constants})

    def _error(self, kernel: SparseKernel, operands: Constants, expected: Expected) -> float:
        """Run the kernel on guarded operands, check the result's pattern, and return the error of its values."""
        dtype = getattr(torch, self.op.output.dtype)
        guard = check.OperandGuard()
        kernel.allocate = lambda *shape: guard.output(torch.empty(shape, dtype=dtype, device="meta"))
        result = kernel.apply({name: x if isinstance(x, Matrix) else guard.input(x) for name, x in operands.items()})
        guard.verify()
        if expected.keys is not None and not torch.equal(result.pattern.keys, expected.keys):
            raise check.WrongResult("the result has other non-zeros than it should")
        return check.compared(result if expected.keys is None else result.values, expected.values, expected.tolerance)


class SpmmProblem(SparseProblem):
    """The problem of a sparse-dense product, whose dense result is checked through the bound kernel."""

    def _error(self, kernel: SparseKernel, operands: Constants, expected: Expected) -> float:
        dtype = getattr(torch, self.op.output.dtype)
        like = torch.empty(expected.values.shape[: -1 if dtype.is_complex else None], dtype=dtype, device="meta")
        variables = {spec.name: operands[spec.name] for spec in self.op.variables}
        case = Case(variables, expected.values, expected.tolerance, like=(like,))
        return check.check(self._bound(kernel, operands), [case], dtype)
