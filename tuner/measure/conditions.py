"""The conditions that a candidate is timed under: the values of its inputs, and whether its weights are cached."""

from __future__ import annotations

import os
from dataclasses import dataclass

from tilewright.search_space.arguments import one_of
from tilewright.search_space.operators.base import Operator

DISTRIBUTIONS = ("normal", "uniform", "integers", "zeros", "ones")
WEIGHTS = ("auto", "cold", "warm")
# A timing waits for at most this many seconds for a busy machine to become quiet.
PATIENCE = 10.0

# Below this, a weight takes less time to fetch than the call takes to make.
SMALLEST_COLD_BYTES = 64 << 10


@dataclass(frozen=True)
class Conditions:
    """The conditions of a timing.

    Attributes:
        inputs: The name of a distribution, or "given" for the caller's tensors in `file`.
        cold: If true, each call finds its weights in memory rather than in a cache.
    """

    inputs: str = "normal"
    cold: bool = False
    seed: int = 0
    file: str | None = None


def busy_policy() -> str:
    """Return what to do about a disturbed timing: "wait" and repeat it, only "mark" it, or "ignore" disturbances."""
    return one_of("TILEWRIGHT_BUSY", os.environ.get("TILEWRIGHT_BUSY") or "wait", ("wait", "mark", "ignore"))


def constant_bytes(op: Operator) -> int:
    return sum(spec.bytes_at(0) for spec in op.constants)


def is_cold(op: Operator, size: int, weights: str, gpu: bool = False) -> bool:
    """Return whether to time the operator on cold weights. `weights` is "cold", "warm" or "auto".

    A model evicts each layer's weights from the caches before it needs them again. "auto" reproduces that wherever it
    changes which kernel wins, and always on a GPU.
    """
    if weights != "auto" or gpu:
        return weights != "warm"
    constants = constant_bytes(op)
    return constants >= SMALLEST_COLD_BYTES and op.flops(size) <= op.memory_bound_intensity * constants
