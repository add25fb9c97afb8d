"""Timing on a noisy machine: many short samples, with the contestants taking turns."""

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
Clock = Callable[[Call], float]  # the seconds of one call, on a GPU

_SAMPLE_SECONDS = 1.5e-3
FEWEST_ROUNDS = 3
_MAX_POOL_BYTES = 768 << 20


@dataclass(frozen=True)
class Goal:
    """When a timing has enough rounds: after about `seconds` or `most` of them, or once the first call has taken over
    `hopeless` times as long as the last in every round."""

    seconds: float
    most: int
    hopeless: float = math.inf

    def met(self, taken: Sequence[Sequence[float]], seconds: float) -> bool:
        enough = seconds > self.seconds or all(each[0] > self.hopeless * each[-1] for each in taken)
        return len(taken) >= self.most or (len(taken) >= FEWEST_ROUNDS and enough)


@dataclass(frozen=True)
class Timing:
    """Each call's samples, and the cause if they cannot be trusted."""

    samples: list[list[float]]
    disturbance: str | None = None


def rounds(calls: Sequence[Call], sample_seconds: float = _SAMPLE_SECONDS, settle: float = 0) -> Iterator[list[float]]:
    """Endless rounds, each with one sample of every call, in seconds per call. Before its sample, a
    call runs untimed for `settle` seconds."""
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
            if samples[i] * repeats[i] < sample_seconds / 2:  # the machine was busy when they were counted
                repeats[i] = round(sample_seconds / samples[i])
        yield samples


def clocked_rounds(clocks: Sequence[Callable[[], float]]) -> Iterator[list[float]]:
    """Like `rounds`, for contestants that take their own time."""
    for number in itertools.count():
        samples = {i: clocks[i]() for i in _order(len(clocks), number)}
        yield [samples[i] for i in range(len(clocks))]


def _order(count: int, number: int) -> list[int]:
    """It turns from round to round, so that no call always follows the same neighbour."""
    return sorted(range(count), key=lambda i: (i + number) % count, reverse=number % 2 == 1)


def interleave(
    calls: Sequence[Call], seconds: float, most: int, hopeless: float = math.inf, clock: Clock | None = None
) -> list[list[float]]:
    """Each call's samples from as many rounds as meet this `Goal`, whatever else the machine does."""
    start, goal, taken = time.monotonic(), Goal(seconds, most, hopeless), []
    for samples in clocked_rounds([functools.partial(clock, call) for call in calls]) if clock else rounds(calls):
        taken.append(samples)
        if goal.met(taken, time.monotonic() - start):
            break
    return by_call(taken)


def by_call(taken: Sequence[Sequence[float]]) -> list[list[float]]:
    return [list(column) for column in zip(*taken, strict=True)]


def ratio(samples: Sequence[float], others: Sequence[float]) -> float:
    """The median of the rounds' ratios, in which a change of the machine's speed cancels."""
    return statistics.median(a / b for a, b in zip(samples, others, strict=True))


def cold_copies(constant_bytes: int, hardware: Hardware) -> int:
    """How many copies of the constants must take turns for each to have left every cache."""
    pool = min(4 * (hardware.l3 + hardware.cores * hardware.l2), _MAX_POOL_BYTES)
    return min(math.ceil(pool / max(constant_bytes, 1)), 4096)


def _repeats(call: Call, seconds: float) -> int:
    call()
    repeats = 1
    while (each := _sample(call, repeats)) * repeats < seconds / 4:
        repeats *= 4
    return max(round(seconds / each), 1)


def _sample(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
