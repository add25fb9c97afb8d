"""Checks a kernel with dense operands, and makes the calls that time it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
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
_Packed = TypeVar("_Packed")


class DenseProblem:
    """The test cases and the timing inputs of a dense workload. It implements the runner's `Problem`."""

    def __init__(self, workload: Workload, conditions: Conditions) -> None:
        """Draw the test cases, and work out how many copies of the constants to make and how many packings to keep."""
        self.workload, self.conditions, self.op = workload, conditions, workload.op
        self._gpu = gpu.device() if workload.hardware.gpu else None
        self.side = registry.dense_side(self.op, self._gpu)
        generator = torch.Generator().manual_seed(conditions.seed)
        self.check_constants, self.cases = self.side.cases(workload.size, generator)
        size = max(constant_bytes(self.op), 1)
        self._copies = self._copies_of(size)
        self._most_layouts = max(_PACKED_BYTES // ((self._copies + 1) * size), 2)
        # Packed weights are cached by their use and their layouts, with the most recently used last.
        self._packed: dict[Hashable, Any] = {}

    def check(self, kernel: Kernel) -> float:
        packed = self._for_layouts(kernel, "check", lambda: kernel.code.pack(self.check_constants, self._gpu))
        layer, dtype = kernel.bind_packed(packed), getattr(torch, self.op.output.dtype)
        algorithm = kernel.knobs[self.workload.size].get(ALGORITHM, DIRECT)
        growth = ERROR_GROWTH.get(algorithm, 1)
        error = check.check(layer, self.cases, dtype, self._gpu, growth)
        if algorithm in ERROR_GROWTH:  # The error on outliers is not typical, so it is not reported.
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
        """Return the copies of a kernel's packed weights, and an endless iterator of the index to use next.

        Candidates with the same layouts share the iterator, so that none gets a copy which another has just read.
        """

        def make() -> tuple[list[tuple[torch.Tensor, ...]], Iterator[int]]:
            first = kernel.code.pack(self._timing_inputs[0], self._gpu)
            packed = [first, *(tuple(map(memory.duplicate, first)) for _ in range(1, self._copies))]
            return packed, itertools.cycle(range(self._copies))

        return self._for_layouts(kernel, "time", make)

    def _for_layouts(self, kernel: Kernel, use: str, make: Callable[[], _Packed]) -> _Packed:
        """Return the cached weights for this use and the kernel's layouts, calling `make` if there are none."""
        key = use, *kernel.code.layouts.items()
        packed: _Packed = self._packed.pop(key) if key in self._packed else make()
        self._packed[key] = packed
        if len(self._packed) > 2 * self._most_layouts:
            del self._packed[next(iter(self._packed))]
        return packed

    def _copies_of(self, size: int) -> int:
        """Return how many copies of weights of `size` bytes must take turns under these conditions."""
        return timing.cold_copies(size, self.workload.hardware) if self.conditions.cold and not self._gpu else 1

    @functools.cached_property
    def _outlier_cases(self) -> list[Case]:
        return self.side.outlier_cases(self.workload.size, self.check_constants, self.cases[0])

    @functools.cached_property
    def _timing_inputs(self) -> tuple[Constants, Tensors]:
        constants, variables = inputs.make(self.workload, self.conditions)
        return constants, memory.all_moved(variables, self._gpu)
