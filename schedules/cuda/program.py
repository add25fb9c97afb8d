"""A whole program on a GPU: a kernel for each of its loop nests."""

from __future__ import annotations

from tilewright.schedules.cuda.launches import Launches
from tilewright.schedules.cuda.loops import emit_loops
from tilewright.search_space.cuda.program import CudaProgramSpace
from tilewright.search_space.space import Knobs
from tilewright.search_space.specs import DTYPE_BYTES


def schedule(space: CudaProgramSpace, knobs: Knobs) -> Launches:
    scratch = {name: elements * DTYPE_BYTES[dtype] for name, (dtype, elements) in space.plan.scratch.items()}
    candidate = Launches(space.workload.op, scratch)
    for step, step_knobs in space.steps(knobs):
        emit_loops(candidate, step, step_knobs)
    return candidate
