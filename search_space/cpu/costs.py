"""The features and constants that the analytic models of CPU steps share.

The constants are round figures for a server core of the last decade. Times are in cycles. In the models, a bare 4
that makes a count of elements into bytes is the size of a float32, and a count of loads or instructions that is halved
stands for two of them in a cycle.
"""

from __future__ import annotations

from tilewright.search_space.cpu.blocking import Grid
from tilewright.search_space.hardware import CACHE_LINE, Hardware

FMA_PER_CYCLE = 2
FMA_LATENCY = 4  # the cycles until a multiply-add's result can be used
L2_BYTES_PER_CYCLE = 32
FAR_BYTES_PER_CYCLE = 10  # from beyond L2
TILE_CYCLES = 30  # to begin and end one visit to a register tile
TASK_CYCLES = 150  # to begin one task
LAUNCH_CYCLES = 3000  # to run on more than one thread
# What each row and each vector of a register tile adds to one step of k, beyond the limit that the busiest unit sets.
ROW_LOAD_CYCLES, VECTOR_LOAD_CYCLES = 0.09, 0.15
# The share of one task's time by which the last thread finishes late.
STRAGGLER_SHARE = 0.1
# The share of L2 that operands can fill and still stay there.
USABLE_L2_SHARE = 0.7


def tile_features(m: int, rows: int, vectors: int, hardware: Hardware) -> dict[str, float]:
    """Return the features of a register tile that walks down `m` rows."""
    return {
        "m": m,
        "rows": rows,
        "vectors": vectors,
        "tile_lines": vectors * hardware.vector.lanes * 4 / CACHE_LINE,
        "register_share": rows * vectors / hardware.vector.registers,
        "loads_per_product": (rows + vectors) / (rows * vectors),
        "tail_share": m % rows / m,
    }


def grid_features(grid: Grid, threads: int, block_rows: int, vectors: int) -> dict[str, float]:
    """Return the features of a contraction's division into tasks."""
    return {
        "threaded": threads > 1,
        "tasks_per_thread": grid.count / threads,
        "block_tiles": grid.block_m,
        "block_rows": block_rows,
        "block_panels": grid.block_n,
        "block_vectors": grid.block_n * vectors,
        "parts_m": grid.parts_m,
        "parts_n": grid.parts_n,
        "threads_divide_m": grid.outer == "m" and grid.parts_m > 1,
    }
