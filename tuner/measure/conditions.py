"""What a candidate is timed on: the values of its inputs, and where its weights lie."""

from __future__ import annotations

import os
from dataclasses import dataclass

from tilewright.search_space.arguments import one_of
from tilewright.search_space.operators.base import Operator

DISTRIBUTIONS = ("normal", "uniform", "integers", "zeros", "ones")
WEIGHTS = ("auto", "cold", "warm")
# The seconds for which a disturbance is waited out.
PATIENCE = 10.0

# Below this, a weight takes less time to fetch than the call takes to make.
SMALLEST_COLD_BYTES = 64 << 10


@dataclass(frozen=True)
class Conditions:
    inputs: str = "normal"  # a distribution, or "given" for the tensors in `file`
    cold: bool = False
    seed: int = 0
    file: str | None = None


def busy_policy() -> str:
    """What to do with a timing that was disturbed."""
    return one_of("TILEWRIGHT_BUSY", os.environ.get("TILEWRIGHT_BUSY") or "wait", ("wait", "mark", "ignore"))


def constant_bytes(op: Operator) -> int:
    return sum(spec.bytes_at(0) for spec in op.constants)


def is_cold(op: Operator, size: int, weights: str, gpu: bool = False) -> bool:
    """A model evicts each layer's weights before it comes round again. "auto" reproduces that wherever
    it changes which kernel wins, and always on a GPU."""
    if weights != "auto" or gpu:
        return weights != "warm"
    constants = constant_bytes(op)
    return constants >= SMALLEST_COLD_BYTES and op.flops(size) <= op.memory_bound_intensity * constants
