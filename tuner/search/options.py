"""What a tuning run is asked for, and what it returns."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.errors import InputError
from tilewright.measure import pool
from tilewright.measure.conditions import DISTRIBUTIONS, WEIGHTS, Conditions, busy_policy, is_cold
from tilewright.measure.ray_fleet import checked_address
from tilewright.records import Record
from tilewright.runtime import targets
from tilewright.search_space.arguments import one_of, whole_number
from tilewright.search_space.operators.base import Operator

DEFAULT_TRIALS = 64
_LONGEST_TIMEOUT = 86400


def seconds_or_none(name: str, value: float | None) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real) or not value >= 0):
        raise InputError(f"{name} must be a number of seconds, not {value!r}")
    return value


@dataclass(frozen=True)
class Options:
    trials: int | None
    time_limit: float | None
    threads: int | None
    seed: int
    inputs: str | Mapping[str, Any]
    weights: str
    timeout: float | None
    progress: bool
    ray: str | None = None
    target: str = "cpu"

    def __post_init__(self) -> None:
        targets.checked(self.target)
        busy_policy()
        whole_number("seed", self.seed)
        one_of("weights", self.weights, WEIGHTS)
        if self.ray is not None:
            checked_address(self.ray)
        if self.trials is not None:
            whole_number("trials", self.trials)
        if self.threads is not None:
            pool.thread_count(self.threads)
        if not isinstance(self.inputs, Mapping):
            one_of("inputs", self.inputs, DISTRIBUTIONS)
        seconds_or_none("time_limit", self.time_limit)
        seconds_or_none("timeout", self.timeout)
        if self.timeout is not None and not 0 < self.timeout < _LONGEST_TIMEOUT:
            raise InputError(f"timeout must be above 0 and under {_LONGEST_TIMEOUT} seconds, not {self.timeout}")

    def conditions(self, op: Operator, size: int, weights: str, given: str | None) -> Conditions:
        distribution = self.inputs if isinstance(self.inputs, str) else "given"
        return Conditions(distribution, is_cold(op, size, weights, targets.is_gpu(self.target)), int(self.seed), given)

    def deadline(self) -> float:
        """The monotonic time at which a run that starts now must end."""
        return time.monotonic() + (math.inf if self.time_limit is None else self.time_limit)


@dataclass(frozen=True)
class Result:
    """`by_size` has the best record of each tuned size, and `records` all that this call added. If a cluster has
    several kinds of machine, `others` has the like of `by_size` for each further kind."""

    op: Operator
    by_size: Mapping[int, Record]
    records: tuple[Record, ...]
    others: tuple[Mapping[int, Record], ...] = ()

    @property
    def best(self) -> Record:
        """The best record; for a Dynamic operator, that of its largest size."""
        return self.by_size[max(self.by_size)]
