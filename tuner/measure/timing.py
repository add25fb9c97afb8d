"""Times calls on a noisy machine, by taking many short samples with the contestants taking turns."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.search_space.hardware import Hardware

Call = Callable[[], object]
Clock = Callable[[Call], float]  # It runs a call on a GPU, and returns the seconds that it took.

_SAMPLE_SECONDS = 1.5e-3
FEWEST_ROUNDS = 3
_MAX_POOL_BYTES = 768 << 20


@dataclass(frozen=True)
class Goal:
    """The rule for when a timing has enough rounds.

    Attributes:
        seconds: The timing ends after about this long.
        most: The timing ends after this many rounds.
        hopeless: The timing ends early if the first call took over this many times as long as the last in every round.
    """

    seconds: float
    most: int
    hopeless: float = math.inf

    def met(self, done: Sequence[Sequence[float]], seconds: float) -> bool:
        """Return whether these rounds, which took `seconds` in all, are enough."""
        enough = seconds > self.seconds or all(samples[0] > self.hopeless * samples[-1] for samples in done)
        return len(done) >= self.most or (len(done) >= FEWEST_ROUNDS and enough)


@dataclass(frozen=True)
class Timing:
    """The samples of each call in seconds, and what disturbed them if they cannot be trusted."""

    samples: list[list[float]]
    disturbance: str | None = None


def rounds(calls: Sequence[Call], sample_seconds: float = _SAMPLE_SECONDS, settle: float = 0) -> Iterator[list[float]]:
    """Yield rounds without end. Each has one sample of every call, in seconds per call.

    Before its sample, a call runs untimed for `settle` seconds.
    """
    repeats = [_repeats(call, sample_seconds) for call in calls]
    for number in itertools.count():
        samples = [0.0] * len(calls)
        for i in _order(len(calls), number):
            settled = time.monotonic() + settle
            while settle and time.monotonic() < settled:
                calls[i]()
            if repeats[i] > 1:
                calls[i]()  # the last contestant has filled the caches with its own data
            samples[i] = _sample(calls[i], repeats[i])
            if samples[i] * repeats[i] < sample_seconds / 2:  # The machine was busy when the repeats were chosen.
                repeats[i] = round(sample_seconds / samples[i])
        yield samples


def clocked_rounds(clocks: Sequence[Callable[[], float]]) -> Iterator[list[float]]:
    """Yield rounds as `rounds` does, for contestants that time themselves and return their seconds."""
    for number in itertools.count():
        samples = {i: clocks[i]() for i in _order(len(clocks), number)}
        yield [samples[i] for i in range(len(clocks))]


def _order(count: int, number: int) -> list[int]:
    """Return the order of the calls in round `number`. It varies, so that no call always follows the same one."""
    return sorted(range(count), key=lambda i: (i + number) % count, reverse=number % 2 == 1)


def interleave(
    calls: Sequence[Call], seconds: float, most: int, hopeless: float = math.inf, clock: Clock | None = None
) -> list[list[float]]:
    """Return each call's samples from enough rounds to meet the `Goal` of these arguments, ignoring disturbances."""
    start, goal, done = time.monotonic(), Goal(seconds, most, hopeless), []
    for samples in clocked_rounds([functools.partial(clock, call) for call in calls]) if clock else rounds(calls):
        done.append(samples)
        if goal.met(done, time.monotonic() - start):
            break
    return by_call(done)


def by_call(done: Sequence[Sequence[float]]) -> list[list[float]]:
    """Turn the samples of each round into the samples of each call."""
    return [list(column) for column in zip(*done, strict=True)]


def ratio(samples: Sequence[float], others: Sequence[float]) -> float:
    """Return the median of the rounds' ratios, in which a change in the machine's speed cancels out."""
    return statistics.median(a / b for a, b in zip(samples, others, strict=True))


def cold_copies(constant_bytes: int, hardware: Hardware) -> int:
    """Return how many copies of the constants must take turns, so that each has left every cache before its reuse."""
    pool = min(4 * (hardware.l3 + hardware.cores * hardware.l2), _MAX_POOL_BYTES)
    return min(math.ceil(pool / max(constant_bytes, 1)), 4096)


def _repeats(call: Call, seconds: float) -> int:
    """Return how many calls in a row take about `seconds`."""
    call()
    repeats = 1
    while (per_call := _sample(call, repeats)) * repeats < seconds / 4:
        repeats *= 4
    return max(round(seconds / per_call), 1)


def _sample(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
