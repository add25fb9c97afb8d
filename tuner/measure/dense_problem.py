"""Checks and timed calls of a kernel with dense operands."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from tilewright.measure import check, inputs, timing
from tilewright.measure.conditions import Conditions, constant_bytes
from tilewright.ops import registry
from tilewright.ops.packing import memory
from tilewright.ops.tensors.base import Case, Constants, Tensors
from tilewright.runtime import gpu
from tilewright.runtime.kernel import Kernel
from tilewright.search_space.passes.plan import DIRECT, ERROR_GROWTH
from tilewright.search_space.space import Workload
from tilewright.search_space.stepped import ALGORITHM

# Packed weights are kept for as many layouts as fit in this.
_PACKED_BYTES = 600 << 20
_Kept = TypeVar("_Kept")


class DenseProblem:
    def __init__(self, workload: Workload, conditions: Conditions) -> None:
        self.workload, self.conditions, self.op = workload, conditions, workload.op
        self._gpu = gpu.device() if workload.hardware.gpu else None
        self.side = registry.dense_side(self.op, self._gpu)
        generator = torch.Generator().manual_seed(conditions.seed)
        self.check_constants, self.cases = self.side.cases(workload.size, generator)
        size = max(constant_bytes(self.op), 1)
        self._copies = self._copies_of(size)
        self._most_layouts = max(_PACKED_BYTES // ((self._copies + 1) * size), 2)
        self._kept: dict[Any, Any] = {}

    def check(self, kernel: Kernel) -> float:
        packed = self._for_layouts(kernel, "check", lambda: kernel.code.pack(self.check_constants, self._gpu))
        layer, dtype = kernel.bind_packed(packed), getattr(torch, self.op.output.dtype)
        algorithm = kernel.knobs[self.workload.size].get(ALGORITHM, DIRECT)
        growth = ERROR_GROWTH.get(algorithm, 1)
        error = check.check(layer, self.cases, dtype, self._gpu, growth)
        if algorithm in ERROR_GROWTH:  # its error on huge inputs says nothing of its usual one
            check.check(layer, self._outlier_cases, dtype, self._gpu, growth)
        return error

    def call(self, kernel: Kernel) -> timing.Call:
        packed, turns = self.copies(kernel)
        layers, arguments = list(map(kernel.bind_packed, packed)), tuple(self._timing_inputs[1].values())
        return lambda: layers[next(turns)](*arguments)

    def baseline(self) -> timing.Call:
        constants, variables = self._timing_inputs
        baseline, first = self.side.baseline(), memory.all_moved(self.side.for_baseline(constants), self._gpu)
        count = self._copies_of(sum(tensor.nbytes for tensor in first.values()))
        copies = itertools.cycle([first, *({name: t.clone() for name, t in first.items()} for _ in range(1, count))])
        return lambda: baseline(**variables, **next(copies))

    def copies(self, kernel: Kernel) -> tuple[list[tuple[torch.Tensor, ...]], Iterator[int]]:
        """Candidates of one layout share the turns, so none inherits a weight that another just read."""

        def make() -> tuple[list[tuple[torch.Tensor, ...]], Iterator[int]]:
            first = kernel.code.pack(self._timing_inputs[0], self._gpu)
            packed = [first, *(tuple(map(memory.duplicate, first)) for _ in range(1, self._copies))]
            return packed, itertools.cycle(range(self._copies))

        return self._for_layouts(kernel, "time", make)

    def _for_layouts(self, kernel: Kernel, use: str, make: Callable[[], _Kept]) -> _Kept:
        key = use, *kernel.code.layouts.items()
        found: _Kept = self._kept.pop(key) if key in self._kept else make()
        self._kept[key] = found
        if len(self._kept) > 2 * self._most_layouts:
            del self._kept[next(iter(self._kept))]
        return found

    def _copies_of(self, size: int) -> int:
        return timing.cold_copies(size, self.workload.hardware) if self.conditions.cold and not self._gpu else 1

    @functools.cached_property
    def _outlier_cases(self) -> list[Case]:
        return self.side.outlier_cases(self.workload.size, self.check_constants, self.cases[0])

    @functools.cached_property
    def _timing_inputs(self) -> tuple[Constants, Tensors]:
        constants, variables = inputs.make(self.workload, self.conditions)
        return constants, memory.all_moved(variables, self._gpu)
