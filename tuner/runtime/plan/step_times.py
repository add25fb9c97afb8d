"""The form in which compiled and saved models report the time of their plans' steps."""

from __future__ import annotations

from typing import NamedTuple


class StepTime(NamedTuple):
    """A step's time, summed over all calls so far.

    Attributes:
        operator: What the step computes, in words.
        reason: Why torch runs the step, or None if a kernel does.
        module: The path of the module that the step came from, which is empty for the model itself.
    """

    operator: str
    reason: str | None
    module: str
    calls: int
    seconds: float
