"""The space of `linear` and `batch_matmul` on a GPU.

A block computes `block_m` × `block_n` results from slices of `block_k`, of which `stages` are in shared memory or on
their way. The `engine` decides what the other knobs may be.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.search_space.cuda.device import WARPGROUPS, CudaSpace, Work
from tilewright.search_space.cuda.gemm import TILING, Engine, gemm_of
from tilewright.search_space.cuda.warpgroups import Warpgroups
from tilewright.search_space.cuda.warps import Warps
from tilewright.search_space.ir.expressions import fixed
from tilewright.search_space.ir.simplify import evaluate
from tilewright.search_space.layouts.base import Layouts, PitchedRows
from tilewright.search_space.operators.planned import PlannedOperator
from tilewright.search_space.space import Knob, Knobs, Value, Workload


class GemmSpace(CudaSpace):
    """The space of a dense product, which asks the chosen engine for the choices of each knob."""

    version = 2

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, PlannedOperator)
        self.gemm = gemm = gemm_of(workload.op)
        sizes = gemm.result.batch, gemm.result.m, gemm.result.n, gemm.k
        self.extents = [max(n, 1) for n in evaluate(sizes, workload.op.hints(workload.size))]
        self.warps = Warps(gemm, self.extents, workload.hardware)
        self.warpgroups = Warpgroups(gemm, self.extents, workload.hardware)
        self._engines: dict[str, Engine] = {"warps": self.warps, WARPGROUPS: self.warpgroups}
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        later = (*TILING, "turns", "block_k", "stages", "shared", "vector", "split", "group")
        return [
            Knob("engine", lambda _: [name for name, engine in self._engines.items() if engine.tilings]),
            *(Knob(name, functools.partial(self._choices, name)) for name in later),
        ]

    def layouts(self, knobs: Knobs) -> Layouts:
        side = self.gemm.b
        return {side.name: PitchedRows(int(side.along_k), fixed(side.pitch))} if self.workload.op.constants else {}

    def works(self, knobs: Knobs) -> Sequence[Work]:
        return [self._engines[knobs["engine"]].work(knobs)]

    def _choices(self, name: str, chosen: Knobs) -> Sequence[Value]:
        return self._engines[chosen["engine"]].choices(name, chosen)
