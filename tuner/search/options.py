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
from tilewright.measure.conditions import DISTRIBUTIONS, WEIGHTS
from tilewright.measure.ray_fleet import checked_address
from tilewright.records import Record
from tilewright.search_space.operators.base import Operator, one_of, whole_number

DEFAULT_TRIALS = 64
_LONGEST_TIMEOUT = 86400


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

    def __post_init__(self) -> None:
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
        for name, value in (("time_limit", self.time_limit), ("timeout", self.timeout)):
            if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real) or not value >= 0):
                raise InputError(f"{name} must be a number of seconds, not {value!r}")
        if self.timeout is not None and not 0 < self.timeout < _LONGEST_TIMEOUT:
            raise InputError(f"timeout must be above 0 and under {_LONGEST_TIMEOUT} seconds, not {self.timeout}")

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
