"""The `warps` engine of a dense product: all threads copy, and each warp multiplies by itself.

`tile_m` × `tile_n` are a warp's share on tensor cores, and a thread's on CUDA cores.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.search_space.cuda import device
from tilewright.search_space.cuda.device import VECTOR_BYTES, WARP, Work, powers
from tilewright.search_space.cuda.gemm import SUM_PADDING, Engine, Tile, divisor, tile_of
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.space import Knobs, Value

_MOST_THREADS, _MOST_SUMS = 512, 128  # the most threads in a block, and the most sums in a thread


class Warps(Engine):
    """The choices and the analytic model of the `warps` engine."""

    def choices(self, name: str, chosen: Knobs) -> Sequence[Value]:
        if name == "block_k":
            return [depth for depth in self._depths if self._fits(chosen, depth, 2)]
        if name == "stages":
            return self._stages(chosen)
        if name == "shared":
            return ["swizzled", "padded"] if self.gemm.tensor_cores else ["padded"]
        return self._vectors if name == "vector" else super().choices(name, chosen)

    def threads(self, knobs: Knobs) -> int:
        shares = knobs["block_m"] // knobs["tile_m"] * (knobs["block_n"] // knobs["tile_n"])
        return int(shares * (WARP if self.gemm.tensor_cores else 1))

    def tiles(self, knobs: Knobs) -> tuple[Tile, Tile]:
        gemm, depth, swizzled = self.gemm, knobs["block_k"], knobs["shared"] == "swizzled"
        a, b = (
            tile_of(gemm, s, knobs[name], depth, swizzled) for s, name in ((gemm.a, "block_m"), (gemm.b, "block_n"))
        )
        return a, b

    def shared_bytes(self, knobs: Knobs) -> int:
        staged = knobs["stages"] * sum(tile.bytes for tile in self.tiles(knobs))
        return int(max(staged, 4 * knobs["block_m"] * (knobs["block_n"] + SUM_PADDING)))

    def work(self, knobs: Knobs) -> Work:
        """Count the instructions, loads and waits of a candidate's kernel."""
        gemm, hardware, threads = self.gemm, self.hardware, self.threads(knobs)
        rows, columns, depth, steps = knobs["block_m"], knobs["block_n"], knobs["block_k"], self.steps(knobs)
        products, loaded = rows * columns * depth * steps, (rows + columns) * depth * steps * gemm.itemsize
        reads = products * (1 / knobs["tile_m"] + 1 / knobs["tile_n"]) * gemm.itemsize
        # The instructions beside the products are 3 for each copy, 20 for each thread and step, and 12 for each result.
        copies = 3 * loaded / knobs["vector"] + 20 * threads * steps + 12 * rows * columns
        if gemm.tensor_cores:  # their rate is for 2-byte elements, and 64 products count as one instruction
            cycles = device.product_cycles(hardware, products * gemm.itemsize / 2, "tensor")
            instructions = products / 64
        else:  # the threads of a warp share most of their reads
            cycles, instructions, reads = device.product_cycles(hardware, products, "cores"), 0.75 * products, reads / 4
        return self._work(
            knobs,
            registers=self._registers(knobs),
            products=cycles,
            instructions=instructions + copies + reads / VECTOR_BYTES,
            shared_reads=reads + loaded,
            # A block waits twice whatever its length, and once for each round of the stages in flight.
            waits=2 + steps / (knobs["stages"] - 1),
        )

    @functools.cached_property
    def tilings(self) -> list[Knobs]:
        """The tilings whose threads, registers and shared memory fit a block."""
        gemm = self.gemm
        least_m = 1 if gemm.a.along_k else 4
        if gemm.tensor_cores:
            least_m = 16
        tiles_m, tiles_n = (powers(16, 128), powers(16, 128)) if gemm.tensor_cores else (powers(1, 8), powers(1, 16))
        options = (
            {"block_m": rows, "block_n": columns, "tile_m": tile_m, "tile_n": tile_n}
            for rows in powers(least_m, 256, self.m)
            for columns in powers(16 if gemm.tensor_cores else WARP, 256, self.n)
            for tile_m in tiles_m
            for tile_n in tiles_n
            if tile_m <= rows and tile_n <= columns
        )
        return list(filter(self._allowed, options))

    def _allowed(self, knobs: Knobs) -> bool:
        """Return whether a block with this tiling has a workable number of threads, and fits registers and memory."""
        threads = self.threads(knobs)
        threads_hold_sums = (
            WARP <= threads <= _MOST_THREADS and knobs["block_m"] * knobs["block_n"] <= _MOST_SUMS * threads
        )
        # Threads that each copy many rows hold too many addresses.
        few_rows_per_thread = knobs["block_m"] + knobs["block_n"] <= 4 * threads
        fits_memory = self._registers(knobs) <= device.register_limit(threads) and self._fits(
            knobs, self._depths[-1], 2
        )
        return threads_hold_sums and few_rows_per_thread and fits_memory

    def _registers(self, knobs: Knobs) -> int:
        """Estimate a thread's registers: the sums, two sets of operands, and addresses."""
        rows, columns = knobs["tile_m"], knobs["tile_n"]
        if self.gemm.tensor_cores:
            return int(rows * columns // WARP + (rows + columns) // 2 + 40)
        return int(rows * columns + 4 * rows + 2 * columns + 32)

    @functools.cached_property
    def _depths(self) -> list[int]:
        gemm = self.gemm
        return powers(64 // gemm.itemsize, 256 // gemm.itemsize, self.k) if gemm.tensor_cores else powers(8, 32, self.k)

    def _fits(self, knobs: Knobs, depth: int, stages: int) -> bool:
        return self.shared_bytes({**knobs, "block_k": depth, "stages": stages, "shared": "padded"}) <= self.room

    def _stages(self, knobs: Knobs) -> list[int]:
        useful = max(ceil_div(self.k, knobs["block_k"]) + 1, 2)
        return [count for count in (3, 4, 2, 5, 6, 8) if count <= useful and self._fits(knobs, knobs["block_k"], count)]

    @functools.cached_property
    def _vectors(self) -> list[int]:
        """The choices for the most bytes in one copy.

        Rows whose pitch does not allow that are copied in smaller pieces.
        """
        pitches = (side.pitch * self.gemm.itemsize for side in (self.gemm.a, self.gemm.b))
        widest = max(divisor(pitch, VECTOR_BYTES) if isinstance(pitch, int) else VECTOR_BYTES for pitch in pitches)
        return [widest, widest // 2] if widest >= 8 else [widest]
