"""Tells the rounds of a timing that had the CPUs to themselves from those that did not, and repeats the latter."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tilewright.measure import timing
from tilewright.measure.conditions import PATIENCE, busy_policy
from tilewright.runtime import openmp, toolchain
from tilewright.search_space import cpus

# The share of a round that a thread may wait for a CPU, and that a hypervisor may take.
_MOST_WAITED, _MOST_STOLEN = 0.05, 0.1
# About 0.2 ms, which is several times what waking a thread takes. The clock's rate varies by less than the factor.
_REFERENCE_STEPS, _SLOWEST_REFERENCE = 200_000, 2
# Steal is counted in ticks of 10 ms, and the reference samples a moment. Both miss most short rounds that they
# should flag, so two signs within this many rounds spoil the rounds in between too.
_MEMORY = 6

Judged = tuple[list[float], float, str | None]  # a round's samples, its seconds, and what disturbed it


@dataclass(frozen=True)
class Reading:
    """Seconds so far: that each thread has waited for a CPU, and that the hypervisor took from the average CPU."""

    moment: float
    waited: dict[str, float]
    stolen: float


def read(allowed: frozenset[int], proc: Path = Path("/proc")) -> Reading:
    """A sandbox may keep no such counts, and then only the reference kernel tells."""
    waited, names, ticks = {}, {f"cpu{number}" for number in allowed}, 0
    for thread in (proc / "self/task").iterdir():
        with contextlib.suppress(OSError):
            waited[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    with contextlib.suppress(OSError):
        lines = (line.split(maxsplit=9) for line in (proc / "stat").read_text().splitlines())
        ticks = sum(int(fields[8]) for fields in lines if fields and fields[0] in names)
    return Reading(time.monotonic(), waited, ticks / os.sysconf("SC_CLK_TCK") / len(allowed))


class Reference:
    """Each call gives the time that all of torch's threads take for a chain each, over the fastest chain ever."""

    def __init__(self) -> None:
        openmp.share()
        self._run = ctypes.CDLL(str(toolchain.openmp_library([Path(__file__).with_name("reference.c")]))).run_chains
        self._run.restype, self._fastest = ctypes.c_double, math.inf

    def __call__(self) -> float:
        span = self._run(ctypes.c_int64(_REFERENCE_STEPS), ctypes.byref(fastest := ctypes.c_double()))
        self._fastest = min(self._fastest, fastest.value)
        return float(span / self._fastest)


def judged(
    turns: Iterator[list[float]], reading: Callable[[], Reading], reference: Callable[[], float]
) -> Iterator[Judged]:
    signs: collections.deque[str | None] = collections.deque(maxlen=_MEMORY)
    while True:
        before = reading()
        samples, slowness, after = next(turns), reference(), reading()
        seconds = after.moment - before.moment
        waited = max((total - before.waited.get(name, 0) for name, total in after.waited.items()), default=0)
        if waited > _MOST_WAITED * seconds:
            yield samples, seconds, "its threads had to wait for a CPU"
            continue
        if after.stolen - before.stolen > _MOST_STOLEN * seconds:
            signs.append("the hypervisor took its CPUs away")
        else:
            signs.append("its threads did not run at once" if slowness > _SLOWEST_REFERENCE else None)
        seen = [sign for sign in signs if sign]
        yield samples, seconds, seen[-1] if len(seen) > 1 else signs[-1]


class Watch:
    """Repeated rounds use its patience up, and quiet ones restore it. So a disturbance that lasts is waited for
    once, and not for every candidate."""

    def __init__(self) -> None:
        self._patience = PATIENCE if busy_policy() == "wait" else 0.0
        self._most_patience, self._reference, self._allowed = self._patience, Reference(), cpus.allowed()

    def time(self, turns: Iterator[list[float]], goal: timing.Goal, patience: float) -> timing.Timing:
        return self.collect(judged(turns, lambda: read(self._allowed), self._reference), goal, patience)

    def collect(self, rounds: Iterator[Judged], goal: timing.Goal, patience: float) -> timing.Timing:
        """Quiet rounds until they meet the goal. After `patience` seconds of others, all rounds count towards it."""
        every, quiet, spent, lost = [], [], 0.0, 0.0
        causes: collections.Counter[str] = collections.Counter()
        for samples, seconds, cause in rounds:
            every.append(samples)
            if cause:
                causes[cause] += 1
                lost, self._patience = lost + seconds, max(self._patience - seconds, 0)
            else:
                quiet.append(samples)
                spent, self._patience = spent + seconds, min(self._patience + seconds, self._most_patience)
            if goal.met(quiet, spent):
                return timing.Timing(timing.by_call(quiet))
            if cause and (lost >= patience or not self._patience) and goal.met(every, spent + lost):
                break
        if len(quiet) >= max(timing.FEWEST_ROUNDS, len(every) / 2):
            return timing.Timing(timing.by_call(quiet))
        # A disturbance only ever adds time, so the fastest samples are the nearest to the truth.
        fastest = [sorted(samples)[: timing.FEWEST_ROUNDS] for samples in timing.by_call(every)]
        return timing.Timing(fastest, causes.most_common(1)[0][0])
