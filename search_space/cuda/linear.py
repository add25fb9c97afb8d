"""The space of `linear` and `batch_matmul` on a GPU.

A block computes `block_m` × `block_n` results from slices of `block_k`, of which `stages` are in shared memory or on
their way. `tile_m` × `tile_n` are a warp's share on tensor cores, and a thread's on CUDA cores.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tilewright.search_space.cpu.blocking import ceil_div
from tilewright.search_space.cuda import device
from tilewright.search_space.cuda.device import VECTOR_BYTES, WARP, CudaSpace, Work, powers
from tilewright.search_space.cuda.gemm import Tile, divisor, gemm_of, tile_of
from tilewright.search_space.ir.simplify import evaluate
from tilewright.search_space.layouts.base import Layouts, PitchedRows
from tilewright.search_space.operators.planned import PlannedOperator
from tilewright.search_space.space import Knob, Knobs, Workload

# The sums are staged in rows this much longer, which spreads a fragment over the banks.
SUM_PADDING = 8
_MOST_THREADS, _MOST_SUMS = 512, 128


class GemmSpace(CudaSpace):
    version = 1

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, PlannedOperator)
        self.gemm = gemm = gemm_of(workload.op)
        extents = gemm.result.batch, gemm.result.m, gemm.result.n, gemm.k
        self.batch, self.m, self.n, self.k = (max(n, 1) for n in evaluate(extents, workload.op.hints(workload.size)))
        self._room = device.shared_limit(workload.hardware)
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        return [
            *(Knob(name, functools.partial(self._tilings_with, name)) for name in self._tilings[0]),
            Knob("block_k", lambda knobs: [depth for depth in self._depths if self._fits(knobs, depth, 2)]),
            Knob("stages", self._stages),
            Knob("shared", lambda _: ["swizzled", "padded"] if self.gemm.tensor_cores else ["padded"]),
            Knob("vector", lambda _: self._vectors),
            Knob("split", lambda knobs: device.splits(self._blocks(knobs), ceil_div(self.k, knobs["block_k"]))),
            Knob("group", self._groups),
        ]

    def layouts(self, knobs: Knobs) -> Layouts:
        side = self.gemm.b
        return {side.name: PitchedRows(int(side.along_k), side.pitch)} if self.workload.op.constants else {}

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

    def works(self, knobs: Knobs) -> Sequence[Work]:
        gemm, hardware, threads = self.gemm, self.workload.hardware, self.threads(knobs)
        rows, columns, depth, split = (knobs[name] for name in ("block_m", "block_n", "block_k", "split"))
        steps = ceil_div(ceil_div(self.k, depth), split)
        products, loaded = rows * columns * depth * steps, (rows + columns) * depth * steps * gemm.itemsize
        reads = products * (1 / knobs["tile_m"] + 1 / knobs["tile_n"]) * gemm.itemsize
        copies = 3 * loaded / knobs["vector"] + 20 * threads * steps + 12 * rows * columns
        if gemm.tensor_cores:
            cycles = device.product_cycles(hardware, products * gemm.itemsize / 2, "tensor")
            instructions = products / 64
        else:  # the threads of a warp share most of their reads
            cycles, instructions, reads = device.product_cycles(hardware, products, "cores"), 0.75 * products, reads / 4
        partials = 4 * split * self.batch * self.m * self.n
        work = Work(
            kernel="product",
            shape=tuple(value for name, value in knobs.items() if name not in ("stages", "split", "group")),
            blocks=self._blocks(knobs) * split,
            threads=threads,
            registers=self._registers(knobs),
            shared=self.shared_bytes(knobs),
            products=cycles,
            instructions=instructions + copies + reads / VECTOR_BYTES,
            shared_reads=reads + loaded,
            loaded=loaded + 4 * rows * columns,
            waits=2 + steps / (knobs["stages"] - 1),
            traffic=self._traffic(knobs),
            others=device.pass_cycles(hardware, partials) if split > 1 else 0,
            features={
                **{name: value for name, value in knobs.items() if name != "shared"},
                "swizzled": knobs["shared"] == "swizzled",
                "depth_steps": steps,
                "useful": self.m * self.n * self.batch / (self._blocks(knobs) * rows * columns),
            },
        )
        return [work]

    @functools.cached_property
    def _tilings(self) -> list[Knobs]:
        gemm = self.gemm
        least_m = 16 if gemm.tensor_cores else 1 if gemm.a.along_k else 4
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
        threads = self.threads(knobs)
        sized = WARP <= threads <= _MOST_THREADS and knobs["block_m"] * knobs["block_n"] <= _MOST_SUMS * threads
        # Threads that each copy many rows hold too many addresses.
        enough = knobs["block_m"] + knobs["block_n"] <= 4 * threads
        roomy = self._registers(knobs) <= device.register_limit(threads) and self._fits(knobs, self._depths[-1], 2)
        return sized and enough and roomy

    def _tilings_with(self, name: str, chosen: Knobs) -> list[int]:
        earlier = list(self._tilings[0])
        return self._next_values(name, *(chosen[other] for other in earlier[: earlier.index(name)]))

    @functools.cached_property
    def _next_values(self) -> functools._lru_cache_wrapper[list[int]]:
        def values(name: str, *earlier: int) -> list[int]:
            matching = (each for each in self._tilings if tuple(each.values())[: len(earlier)] == earlier)
            return list(dict.fromkeys(each[name] for each in matching))

        return functools.cache(values)

    def _registers(self, knobs: Knobs) -> int:
        """The sums, two sets of operands, and addresses."""
        rows, columns = knobs["tile_m"], knobs["tile_n"]
        if self.gemm.tensor_cores:
            return int(rows * columns // WARP + (rows + columns) // 2 + 40)
        return int(rows * columns + 4 * rows + 2 * columns + 32)

    @functools.cached_property
    def _depths(self) -> list[int]:
        gemm = self.gemm
        return powers(64 // gemm.itemsize, 256 // gemm.itemsize, self.k) if gemm.tensor_cores else powers(8, 32, self.k)

    def _fits(self, knobs: Knobs, depth: int, stages: int) -> bool:
        return self.shared_bytes({**knobs, "block_k": depth, "stages": stages, "shared": "padded"}) <= self._room

    def _stages(self, knobs: Knobs) -> list[int]:
        useful = max(ceil_div(self.k, knobs["block_k"]) + 1, 2)
        return [count for count in (3, 4, 2, 5, 6, 8) if count <= useful and self._fits(knobs, knobs["block_k"], count)]

    @functools.cached_property
    def _vectors(self) -> list[int]:
        """The bytes of one copy, at most. Rows whose pitch does not allow them are copied in smaller pieces."""
        pitches = (side.pitch * self.gemm.itemsize for side in (self.gemm.a, self.gemm.b))
        widest = max(divisor(pitch, VECTOR_BYTES) if isinstance(pitch, int) else VECTOR_BYTES for pitch in pitches)
        return [widest, widest // 2] if widest >= 8 else [widest]

    def _groups(self, knobs: Knobs) -> list[int]:
        """Blocks go down this many rows of tiles before they go across, so that those that run together share L2."""
        rows = ceil_div(self.m, knobs["block_m"])
        return [8, 1, 4, 16] if rows >= 16 else [rows, 1] if rows > 1 else [1]

    def _blocks(self, knobs: Knobs) -> int:
        return int(self.batch * ceil_div(self.m, knobs["block_m"]) * ceil_div(self.n, knobs["block_n"]))

    def _traffic(self, knobs: Knobs) -> float:
        """An operand that does not stay in L2 is read again by each wave that needs it."""
        hardware, across = self.workload.hardware, ceil_div(self.n, knobs["block_n"])
        a, b = (extent * self.k * self.gemm.itemsize for extent in (self.m, self.n))
        height = max(knobs["group"], hardware.cores / across)
        again = [across * height / hardware.cores, self.m / (height * knobs["block_m"])]
        reads = (
            size * (max(count, 1) if a + b > hardware.l2 / 2 else 1) for size, count in zip((a, b), again, strict=True)
        )
        return float(self.batch * (math.fsum(reads) + self.m * self.n * self.gemm.itemsize))
