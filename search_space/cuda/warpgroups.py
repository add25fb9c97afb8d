"""The `warpgroups` engine of a dense product, for Hopper.

One warp has TMA copy slabs, which are 128 bytes deep, and each group of four warps multiplies `tile_m` rows of them
with wgmma. Blocks stay, and take one tile after another, so the next one's slabs arrive during the epilogue.
With two `turns`, two groups take whole tiles in turn, and one multiplies while the other stores.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.search_space.cuda import device
from tilewright.search_space.cuda.device import VECTOR_BYTES, WARP, WARPGROUP, WARPGROUPS, Work, powers
from tilewright.search_space.cuda.gemm import SUM_PADDING, Engine
from tilewright.search_space.hardware import LARGE_SHARED, WGMMA
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.ir.program import cost
from tilewright.search_space.space import Knobs, Value

SLAB_BYTES, GROUP_ROWS, WARP_ROWS = 128, 64, 16
BARRIER_BYTES = 16  # of a stage: one says that it is full, and one that it is empty
# Beside two warpgroups that need many registers, the one that copies keeps few.
FEW_REGISTERS, MANY_REGISTERS = 40, 232
_PIECE_COLUMNS = 32
_MOST_SUMS = 128  # in one thread


class Warpgroups(Engine):
    """The choices and the analytic model of the `warpgroups` engine."""

    @functools.cached_property
    def tilings(self) -> list[Knobs]:
        """The tilings that Hopper allows.

        TMA takes rows that start on a vector, and wgmma transposes only halves, by 64.
        """
        gemm, sides = self.gemm, (self.gemm.a, self.gemm.b)
        whole = all(isinstance(s.pitch, int) and s.pitch and s.pitch * gemm.itemsize % VECTOR_BYTES == 0 for s in sides)
        readable = whole and (gemm.itemsize == 2 or all(side.along_k for side in sides))
        if not (
            {WGMMA, LARGE_SHARED} <= self.hardware.flags and gemm.tensor_cores and readable and isinstance(gemm.k, int)
        ):
            return []
        widths = [n for n in (256, 224, 192, 160, 128, 96, 64, 32, 16) if gemm.b.along_k or n % GROUP_ROWS == 0]
        return [
            {"block_m": rows, "block_n": columns, "tile_m": share, "tile_n": columns}
            for rows in powers(GROUP_ROWS, 256, self.m)
            for columns in widths
            for share in (GROUP_ROWS, 2 * GROUP_ROWS)
            if rows // share in (1, 2) and share * columns <= _MOST_SUMS * WARPGROUP and gemm.k > 0
            if columns < 2 * self.n or columns == widths[-1]
        ]

    def choices(self, name: str, chosen: Knobs) -> Sequence[Value]:
        """Return the choices of a knob, given the earlier ones."""
        if name == "turns":
            return [1, 2] if chosen["tile_m"] == chosen["block_m"] and self.blocks(chosen) > 1 else [1]
        if name == "split" and chosen["turns"] > 1:  # a group must know how many stages the other takes
            return [1]
        if name == "block_k":
            depths = powers(self.slab, 4 * self.slab, self.k)[::-1]
            return [
                depth for depth in depths if self.shared_bytes({**chosen, "block_k": depth, "stages": 3}) <= self.room
            ]
        if name == "stages":
            return [n for n in (4, 3, 5, 6, 8, 12) if self.shared_bytes({**chosen, "stages": n}) <= self.room]
        return super().choices(name, chosen)

    @property
    def slab(self) -> int:
        """The number of elements in a slab along k."""
        return SLAB_BYTES // self.gemm.itemsize

    def multiplying_warps(self, knobs: Knobs) -> int:
        return int(knobs["turns"] * knobs["block_m"] // knobs["tile_m"] * WARPGROUP // WARP)

    def threads(self, knobs: Knobs) -> int:
        multiplying = self.multiplying_warps(knobs) * WARP
        crowded = multiplying > WARPGROUP and knobs["tile_m"] * knobs["tile_n"] > 0.75 * _MOST_SUMS * WARPGROUP
        return multiplying + (WARPGROUP if crowded else WARP)

    def stage_bytes(self, knobs: Knobs) -> int:
        return int((knobs["block_m"] + knobs["block_n"]) * knobs["block_k"] * self.gemm.itemsize)

    def piece_columns(self, knobs: Knobs) -> int:
        """Return how many columns of its sums a warp stores at a time, through shared memory of its own."""
        return int(min(knobs["block_n"], _PIECE_COLUMNS))

    def shared_bytes(self, knobs: Knobs) -> int:
        pieces = 4 * self.multiplying_warps(knobs) * WARP_ROWS * (self.piece_columns(knobs) + SUM_PADDING)
        return int(knobs["stages"] * (self.stage_bytes(knobs) + BARRIER_BYTES) + pieces + BARRIER_BYTES)

    def work(self, knobs: Knobs) -> Work:
        """Count the instructions, loads and waits of a candidate's kernel."""
        rows, columns, steps = knobs["block_m"], knobs["block_n"], self.steps(knobs)
        depth = knobs["block_k"] * steps * self.gemm.itemsize
        reads = ceil_div(rows, GROUP_ROWS) * (GROUP_ROWS + columns) * depth
        # Storing a result takes 8 instructions and the epilogue's, at 100 instructions in a cycle.
        storing = rows * columns * (8 + cost(self.gemm.result.epilogue)) / 100
        # `depth` is in bytes, and the tensor cores' rate is for 2-byte elements.
        cycles = device.product_cycles(self.hardware, rows * columns * depth / 2, WARPGROUPS)
        if knobs["turns"] == 1:  # nothing is multiplied while the sums are stored
            cycles += storing
        return self._work(
            knobs,
            registers=knobs["tile_m"] * columns // WARPGROUP + 34,  # a thread's sums, and 34 for all else
            products=cycles,
            instructions=8 * rows * columns + 20 * self.threads(knobs) * steps,  # by result, and by thread and step
            shared_reads=0.75 * reads,
            waits=1 + steps / (knobs["stages"] - 1),
        )
