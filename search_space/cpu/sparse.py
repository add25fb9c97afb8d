"""The base class of the sparse spaces, and the spaces of the operators that walk a list of elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from tilewright.search_space.cpu.blocking import CYCLES_PER_THREAD, distinct
from tilewright.search_space.cpu.costs import FMA_PER_CYCLE, L2_BYTES_PER_CYCLE, STRAGGLER_SHARE
from tilewright.search_space.layouts.base import Layouts, Parts
from tilewright.search_space.operators.sparse import SparseOperator
from tilewright.search_space.space import Cost, Knob, Knobs, Space, Workload
from tilewright.search_space.specs import DTYPE_BYTES

_PART_CYCLES = 200  # to begin one part
_LEAST_PART_ELEMENTS = 512  # the fewest non-zeros in a part, where a thread has several


class SparseSpace(Space):
    """The base class of the spaces of sparse operators.

    Attributes:
        item: The bytes of one real number, in the dtype in which it is summed.
        halves: The real numbers in a value: 2 for a complex dtype, and else 1.
        lanes: The real numbers in a register.
    """

    version = 1

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, SparseOperator)
        self.hardware, self.structure, dtype = workload.hardware, workload.op.structure, workload.op.dtype
        self.nnz = max(self.structure.nnz, 1)
        self.halves = 2 if dtype.startswith("complex") else 1
        self.item = 4 if "float16" in dtype else DTYPE_BYTES[dtype] // self.halves
        self.lanes = self.hardware.vector.lanes * 4 // max(self.item, 4)
        super().__init__(workload)

    def _features(self, knobs: Knobs) -> dict[str, float]:
        return {
            "threaded": knobs["threads"] > 1,
            "tasks_per_thread": knobs["parts"] / knobs["threads"],
            "skew": self.structure.skew,
            "banded": self.structure.band > 0,
            "item": self.item,
        }

    def _threads(self, _: Knobs) -> Sequence[int]:
        op, size = self.workload.op, self.workload.size
        cycles = self.nnz + op.flops(size) / (FMA_PER_CYCLE * self.lanes) + op.bytes(size) / L2_BYTES_PER_CYCLE
        most = max(1, min(self.workload.threads, int(cycles / CYCLES_PER_THREAD)))
        return [most] if cycles / most > 10 * CYCLES_PER_THREAD and most <= 4 else distinct([most, max(most // 2, 1)])

    def _parts(self, knobs: Knobs) -> Sequence[int]:
        """Return the numbers of runs with equally many non-zeros.

        More runs than threads let an idle thread take over.
        """
        threads = knobs["threads"]
        fine = [
            threads * per_thread for per_thread in (4, 16) if self.nnz >= _LEAST_PART_ELEMENTS * threads * per_thread
        ]
        return [1] if threads == 1 else [*fine, threads]


class EntrySpace(SparseSpace):
    """The space of sums, and of pointwise work with a dense or a sparse tensor."""

    _CYCLES: ClassVar[float] = 3  # for each arithmetic operation

    def declare_knobs(self) -> Sequence[Knob]:
        return [Knob("threads", self._threads), Knob("parts", self._parts)]

    def layouts(self, knobs: Knobs) -> Layouts:
        return {"a": Parts(knobs["parts"])}

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        work = self._CYCLES * max(self.workload.op.flops(1), 1)
        cycles = work / knobs["threads"] + STRAGGLER_SHARE * work / knobs["parts"] + _PART_CYCLES * knobs["parts"]
        return [Cost("entries", cycles, self._features(knobs))]


class SpgemmSpace(EntrySpace):
    """The space of a product of two sparse matrices, which differs only in its cost for each operation."""

    _CYCLES = 8
