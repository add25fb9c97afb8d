"""The options of a tuning run, and its result."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Mapping
from dataclasses import dataclass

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
    """Return the argument called `name`, or raise if it is neither None nor a number of seconds."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real) or not value >= 0):
        raise InputError(f"{name} must be a number of seconds, not {value!r}")
    return value


@dataclass(frozen=True)
class Options:
    """The checked options of a tuning run. `tune` describes each of them."""

    trials: int | None
    time_limit: float | None
    threads: int | None
    seed: int
    inputs: str | Mapping[str, object]
    weights: str
    timeout: float | None
    progress: bool
    ray: str | None = None
    target: str = "cpu"

    def __post_init__(self) -> None:
        """Refuse bad options before any tuning starts."""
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

    def conditions(self, op: Operator, size: int, weights: str, inputs_file: str | None) -> Conditions:
        """Return the conditions to time an operator under. `inputs_file` holds the caller's tensors, if any."""
        distribution = self.inputs if isinstance(self.inputs, str) else "given"
        return Conditions(
            distribution, is_cold(op, size, weights, targets.is_gpu(self.target)), int(self.seed), inputs_file
        )

    def deadline(self) -> float:
        """Return the monotonic time at which a run that starts now must end."""
        return time.monotonic() + (math.inf if self.time_limit is None else self.time_limit)


@dataclass(frozen=True)
class Result:
    """The result of tuning one operator.

    Attributes:
        by_size: The best record of each tuned size.
        records: All the records that this call added.
        others: A mapping like `by_size` for each further kind of machine, if a cluster has several kinds.
    """

    op: Operator
    by_size: Mapping[int, Record]
    records: tuple[Record, ...]
    others: tuple[Mapping[int, Record], ...] = ()

    @property
    def best(self) -> Record:
        """The best record. For a Dynamic operator it is the best record of the largest size."""
        return self.by_size[max(self.by_size)]
