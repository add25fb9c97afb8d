"""Detects the rounds of a timing in which other work competed for the CPUs, and repeats them."""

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
from typing import NamedTuple

from tilewright.measure import timing
from tilewright.measure.conditions import PATIENCE, busy_policy
from tilewright.runtime import openmp, toolchain
from tilewright.search_space import cpus

# A round is disturbed if a thread waited for a CPU, or a hypervisor took the CPUs, for more than these shares of it.
_MOST_WAITED, _MOST_STOLEN = 0.05, 0.1
# The reference kernel takes about 0.2 ms, which is several times what waking a thread takes. A round is disturbed if
# the kernel is slower than its best by the second factor, which is more than the clock's rate varies.
_REFERENCE_STEPS, _SLOWEST_REFERENCE = 200_000, 2
# Stolen time is counted in ticks of 10 ms, and the reference kernel samples only a moment. Both miss most short rounds
# that they should flag, so after two signs within this many rounds, a round with no sign counts as disturbed too.
_MEMORY = 6


class JudgedRound(NamedTuple):
    """A round of a timing: one sample of each call, the round's duration, and what disturbed it, if anything."""

    samples: list[float]
    seconds: float
    cause: str | None


@dataclass(frozen=True)
class Reading:
    """The operating system's counters at one moment.

    Attributes:
        waited: The seconds that each thread has waited for a CPU so far, by thread id.
        stolen: The seconds that a hypervisor has taken from the average CPU so far.
    """

    moment: float
    waited: dict[str, float]
    stolen: float


def read(allowed: frozenset[int], proc: Path = Path("/proc")) -> Reading:
    """Read the counters for the `allowed` CPUs. If a sandbox hides them, only the reference kernel can tell."""
    waited, names, ticks = {}, {f"cpu{number}" for number in allowed}, 0
    for thread in (proc / "self/task").iterdir():
        with contextlib.suppress(OSError):
            waited[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    with contextlib.suppress(OSError):
        lines = (line.split(maxsplit=9) for line in (proc / "stat").read_text().splitlines())
        ticks = sum(int(fields[8]) for fields in lines if fields and fields[0] in names)
    return Reading(time.monotonic(), waited, ticks / os.sysconf("SC_CLK_TCK") / len(allowed))


class ReferenceKernel:
    """A small kernel that shows whether all of torch's threads run at once.

    Each thread runs a chain of dependent steps. A call returns the time until all have finished, divided by the time of
    the fastest chain ever seen.
    """

    def __init__(self) -> None:
        openmp.share()
        self._run = ctypes.CDLL(str(toolchain.openmp_library([Path(__file__).with_name("reference.c")]))).run_chains
        self._run.restype, self._fastest = ctypes.c_double, math.inf

    def __call__(self) -> float:
        fastest = ctypes.c_double()
        span = self._run(ctypes.c_int64(_REFERENCE_STEPS), ctypes.byref(fastest))
        self._fastest = min(self._fastest, fastest.value)
        return float(span / self._fastest)


def judged(
    sample_rounds: Iterator[list[float]], reading: Callable[[], Reading], reference: Callable[[], float]
) -> Iterator[JudgedRound]:
    """Run the rounds of a timing, and yield each with what disturbed it."""
    signs: collections.deque[str | None] = collections.deque(maxlen=_MEMORY)
    while True:
        before = reading()
        samples, slowness, after = next(sample_rounds), reference(), reading()
        seconds = after.moment - before.moment
        waited = max((total - before.waited.get(name, 0) for name, total in after.waited.items()), default=0)
        if waited > _MOST_WAITED * seconds:
            yield JudgedRound(samples, seconds, "its threads had to wait for a CPU")
            continue
        if after.stolen - before.stolen > _MOST_STOLEN * seconds:
            signs.append("the hypervisor took its CPUs away")
        else:
            signs.append("its threads did not run at once" if slowness > _SLOWEST_REFERENCE else None)
        seen = [sign for sign in signs if sign]
        yield JudgedRound(samples, seconds, seen[-1] if len(seen) > 1 else signs[-1])


class Watch:
    """Takes timings, and repeats their disturbed rounds.

    It has an allowance of seconds to wait, which disturbed rounds use up and quiet rounds restore. So a disturbance
    that lasts is waited for once, and not again for every candidate.
    """

    def __init__(self) -> None:
        self._patience = PATIENCE if busy_policy() == "wait" else 0.0
        self._most_patience, self._reference, self._allowed = self._patience, ReferenceKernel(), cpus.allowed()

    def time(self, sample_rounds: Iterator[list[float]], goal: timing.Goal, patience: float) -> timing.Timing:
        return self.collect(judged(sample_rounds, lambda: read(self._allowed), self._reference), goal, patience)

    def collect(self, rounds: Iterator[JudgedRound], goal: timing.Goal, patience: float) -> timing.Timing:
        """Collect quiet rounds until they meet the goal.

        After `patience` seconds of disturbed rounds, all rounds count.
        """
        all_rounds, quiet, spent, lost = [], [], 0.0, 0.0
        causes: collections.Counter[str] = collections.Counter()
        for samples, seconds, cause in rounds:
            all_rounds.append(samples)
            if cause:
                causes[cause] += 1
                lost, self._patience = lost + seconds, max(self._patience - seconds, 0)
            else:
                quiet.append(samples)
                spent, self._patience = spent + seconds, min(self._patience + seconds, self._most_patience)
            if goal.met(quiet, spent):
                return timing.Timing(timing.by_call(quiet))
            if cause and (lost >= patience or not self._patience) and goal.met(all_rounds, spent + lost):
                break
        if len(quiet) >= max(timing.FEWEST_ROUNDS, len(all_rounds) / 2):
            return timing.Timing(timing.by_call(quiet))
        # A disturbance only ever adds time, so the fastest samples are the nearest to the truth.
        fastest = [sorted(samples)[: timing.FEWEST_ROUNDS] for samples in timing.by_call(all_rounds)]
        return timing.Timing(fastest, causes.most_common(1)[0][0])
