"""Blocking cuts a contraction into the tasks that threads share.

The schedules also call this arithmetic with TIR expressions in place of ints, for sizes that are known only at run
time. So the space and the generated code cannot disagree about it, and it must use nothing but +, −, ×, // and %.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.search_space.integers import ceil_div

# Blocks and slices of K start on a multiple of this, which is whole vectors of any element type.
K_CHUNK = 32
# More rows than this gain nothing, and each costs a run-time m one more tail tile.
MAX_ROWS = 16
# A thread must be worth the microsecond that waking it takes.
CYCLES_PER_THREAD = 3000
# Blockings that keep threads busy for less than this share of the best blocking's are left out.
BALANCE = 0.85


def share(total: int, parts: int, index: int) -> tuple[int, int]:
    """Return the start and stop of range `index`, of `parts` consecutive ranges whose lengths differ by at most one."""
    return total * index // parts, total * (index + 1) // parts


@dataclass(frozen=True)
class Task:
    """A task is one thread's unit of work: ranges of row tiles, of panels and of K chunks, and its slice of K."""

    tiles: tuple[int, int]
    panels: tuple[int, int]
    chunks: tuple[int, int]
    slice: int


@dataclass(frozen=True)
class Grid:
    """The tasks of a batch of products.

    Each thread starts on a consecutive run of tasks. So `outer` is the axis that the threads divide, and neighbouring
    tasks share their block of that axis.
    """

    tiles: int  # row tiles; an expression when m is known only at run time
    panels: int
    chunks: int
    block_m: int  # the most row tiles in a task
    block_n: int  # the most panels in a task
    slices: int
    outer: str
    batch: int = 1

    @property
    def parts_m(self) -> int:
        return ceil_div(self.tiles, self.block_m)

    @property
    def parts_n(self) -> int:
        return ceil_div(self.panels, self.block_n)

    @property
    def count(self) -> int:
        return self.parts_m * (self.parts_n * self.slices * self.batch)

    def task(self, index: int) -> Task:
        """Return the task with this index within one product."""
        per_slice = self.parts_m * self.parts_n
        part_k, position = index // per_slice, index % per_slice
        if self.outer == "m":
            part_m, part_n = position // self.parts_n, position % self.parts_n
        else:
            part_m, part_n = position % self.parts_m, position // self.parts_m
        return Task(
            share(self.tiles, self.parts_m, part_m),
            share(self.panels, self.parts_n, part_n),
            share(self.chunks, self.slices, part_k),
            part_k,
        )


def distinct(values: Iterable[int]) -> list[int]:
    """Return the values without repeats, in their first order."""
    return list(dict.fromkeys(values))


def smallest_served(sizes: Iterable[int], m: int) -> int:
    """Return the least run-time size that the kernel tuned for `m` must share out well among threads.

    That kernel serves every size above the tuned size before it. But a far smaller size must not decide: to share a
    single row, threads would slice K for a million rows too.
    """
    return max(1, m // 64, *(size + 1 for size in sizes if size < m))


def block_lengths(total: int, threads: int, most: int, least: int) -> list[int]:
    """Return block lengths that cut `total` evenly: into the threads' shares, and finer for work stealing."""
    most = max(most, 1)
    fewest = ceil_div(total, most)
    factors = [d for d in range(1, threads + 1) if threads % d == 0]
    fine = [threads * 2**level for level in range(1, 6)]
    counts = [*(d * ceil_div(fewest, d) for d in factors), *(d * ceil_div(fewest, threads) for d in fine)]
    lengths = [ceil_div(total, count) for count in counts]
    # Blocks under `least` waste their reuse, and are offered only where threads would go idle or no more fits.
    smallest = min(least, ceil_div(total, threads), max(lengths))
    return distinct([*(length for length in lengths if length >= smallest), *([1] if smallest == 1 else [])])


def busy_share(grid: Grid, threads: int) -> float:
    """Return the share of the threads' time that is work, if all were equally fast."""
    work = grid.batch * grid.tiles * grid.panels * grid.chunks
    largest = (
        ceil_div(grid.tiles, grid.parts_m) * ceil_div(grid.panels, grid.parts_n) * ceil_div(grid.chunks, grid.slices)
    )
    rounds = ceil_div(grid.count, threads)
    return float(work / threads / ((rounds - 1) * work / grid.count + largest))


def unevenness(total: float, parts: int) -> float:
    """Return the largest of `parts` whole-numbered shares of `total`, over their mean."""
    return min(math.ceil(total / parts), total) * parts / total
