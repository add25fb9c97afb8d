"""Checks and timed calls of a sparse kernel, whose cases differ in their matrices and may have sparse results."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from tilewright.measure import check, inputs, timing
from tilewright.measure.conditions import Conditions, constant_bytes
from tilewright.ops import registry
from tilewright.ops.sparse.matrix import Matrix
from tilewright.ops.sparse.references import Expected
from tilewright.ops.sparse.tensors import SparseTensors
from tilewright.ops.tensors.base import Case
from tilewright.runtime.sparse_kernel import SparseKernel
from tilewright.search_space.space import Workload

# Each copy is packed anew. A small matrix may then still lie in the last cache.
_MOST_COPIES = 64


class SparseProblem:
    def __init__(self, workload: Workload, conditions: Conditions) -> None:
        self.workload, self.conditions, self.op = workload, conditions, workload.op
        self.side = cast(SparseTensors, registry.tensor_side(self.op))
        self._checks = self.side.checks(workload.size, torch.Generator().manual_seed(conditions.seed))
        cold = timing.cold_copies(constant_bytes(self.op), workload.hardware)
        self._copies = min(cold, _MOST_COPIES) if conditions.cold else 1
        self._calls: dict[Any, timing.Call] = {}

    def check(self, kernel: SparseKernel) -> float:
        return max(self._error(kernel, self.side.variant(given, 0), wanted) for given, wanted in self._checks)

    def baseline(self) -> timing.Call:
        baseline, copies = self.side.baseline(), itertools.cycle(map(self.side.for_baseline, self._variants()))
        return lambda: baseline(**next(copies))

    def call(self, kernel: SparseKernel) -> timing.Call:
        """The last few are kept, since each packs its matrix anew."""
        key = kernel.code.variants[0].address, *kernel.code.layouts.values()
        call = self._calls.pop(key, None) or self._call(kernel)
        self._calls = {**dict(list(self._calls.items())[-7:]), key: call}
        return call

    def _call(self, kernel: SparseKernel) -> timing.Call:
        layers = itertools.cycle([self._bound(kernel, copy) for copy in self._variants()])
        variables = [self._timed_on[spec.name] for spec in self.op.variables]
        return lambda: next(layers)(*variables)

    def _variants(self) -> list[Mapping[str, Any]]:
        return [self.side.variant(self._timed_on, number) for number in range(self._copies)]

    @functools.cached_property
    def _timed_on(self) -> Mapping[str, Any]:
        generator, given = torch.Generator().manual_seed(self.conditions.seed), self._checks[0][0]
        if self.conditions.inputs == "normal":
            return given
        dense = (spec for spec in self.op.variables if not isinstance(given[spec.name], Matrix))
        fills = {s.name: inputs.filled(s, self.workload.size, self.conditions.inputs, generator) for s in dense}
        return {**given, **{name: given[name].clone().copy_(fill) for name, fill in fills.items()}}

    def _bound(self, kernel: SparseKernel, given: Mapping[str, Any]) -> Callable[..., Any]:
        return kernel.bind(**{spec.name: given[spec.name] for spec in self.op.constants})

    def _error(self, kernel: SparseKernel, given: Mapping[str, Any], wanted: Expected) -> float:
        dtype = getattr(torch, self.op.output.dtype)
        guard = check.Guard()
        kernel.allocate = lambda *shape: guard.output(torch.empty(shape, dtype=dtype, device="meta"))
        result = kernel.apply({name: x if isinstance(x, Matrix) else guard.input(x) for name, x in given.items()})
        guard.verify()
        if wanted.keys is not None and not torch.equal(result.pattern.keys, wanted.keys):
            raise check.WrongResult("the result has other non-zeros than it should")
        return check.compared(result if wanted.keys is None else result.values, wanted.values, wanted.tolerance)


class SpmmProblem(SparseProblem):
    def _error(self, kernel: SparseKernel, given: Mapping[str, Any], wanted: Expected) -> float:
        dtype = getattr(torch, self.op.output.dtype)
        like = torch.empty(wanted.values.shape[: -1 if dtype.is_complex else None], dtype=dtype, device="meta")
        variables = {spec.name: given[spec.name] for spec in self.op.variables}
        case = Case(variables, wanted.values, wanted.tolerance, like=(like,))
        return check.check(self._bound(kernel, given), [case], dtype)
