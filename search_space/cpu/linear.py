"""The knobs of the CPU linear layer, with choices derived from the hardware and the shape."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.search_space.cpu.blocking import (
    BALANCE,
    CYCLES_PER_THREAD,
    K_CHUNK,
    MAX_ROWS,
    Grid,
    Panels,
    block_lengths,
    busy_share,
    ceil_div,
    distinct,
    smallest_served,
)
from tilewright.search_space.cpu.linear_cost import analyse
from tilewright.search_space.operators.base import DTYPE_BYTES
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.space import Cost, Knob, Knobs, Space, Workload


class LinearSpace(Space):
    version = 1

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, Linear)
        self.op = op = workload.op
        self.hardware = workload.hardware
        self.m = max(workload.size, 1)
        self.chunks = max(ceil_div(op.k, K_CHUNK), 1)
        self.smallest_m = smallest_served(op.sizes, self.m) if op.dynamic else self.m
        self._panels = functools.cache(functools.partial(Panels, op.n, op.k, self.hardware.vector.lanes))
        self._blockings = functools.cache(self._balanced_blockings)
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        return [
            Knob("threads", self._threads),
            Knob("pairs", self._pairs),
            Knob("vectors", self._vectors),
            Knob("rows", self._rows),
            Knob("slices", self._slices),
            Knob("block_m", self._block_m),
            Knob("block_n", self._block_n),
            Knob("block_k", self._block_k),
            Knob("outer", self._outer),
            Knob("inner", self._inner),
            Knob("pack_x", self._pack_x),
            Knob("unroll", lambda _: [step for step in (4, 2, 1) if step <= max(self.op.k, 1)]),
            Knob("prefetch", self._prefetch),
        ]

    def panels(self, knobs: Knobs) -> Panels:
        return self._panels(knobs["vectors"], knobs["pairs"])

    def grid(self, knobs: Knobs) -> Grid:
        return Grid(
            ceil_div(self.m, knobs["rows"]),
            max(self.panels(knobs).count, 1),
            self.chunks,
            knobs["block_m"],
            knobs["block_n"],
            knobs["slices"],
            knobs.get("outer", "m"),
        )

    def layout(self, knobs: Knobs) -> dict[str, int]:
        return {"lanes": self.hardware.vector.lanes, "vectors": knobs["vectors"], "pairs": knobs["pairs"]}

    def flags(self, knobs: Knobs) -> frozenset[str]:
        return super().flags(knobs) | ({"avx512_bf16"} if knobs["pairs"] else set())

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        return [analyse(self.op, self.m, self.hardware, knobs, self.panels(knobs), self.grid(knobs))]

    def obeys_roofline(self, knobs: Knobs) -> bool:
        return not knobs["pairs"]

    def _threads(self, _: Knobs) -> Sequence[int]:
        cycles = self.op.flops(self.m) / (4 * self.hardware.vector.lanes) + self.op.bytes(self.m) / 32
        most = max(1, min(self.workload.threads, int(cycles / CYCLES_PER_THREAD)))
        if cycles / most > 50 * CYCLES_PER_THREAD and most <= 4:
            return [most]  # so few threads saturate neither the work nor the memory
        return distinct(max(most // divisor, 1) for divisor in (1, 2, 4))

    def _pairs(self, _: Knobs) -> Sequence[int]:
        return [int(self.op.dtype == "bfloat16" and "avx512_bf16" in self.hardware.extensions)]

    def _vectors(self, _: Knobs) -> Sequence[int]:
        isa = self.hardware.vector
        needed = max(ceil_div(self.op.n, isa.lanes), 1)
        # Three vectors make a good tile at every height, with 16 registers and with 32.
        default = 4 if needed == 4 and isa.registers == 32 else min(3, needed)
        if self.op.dynamic:
            return [default]  # every size reads the one packed weight
        widths = (1, 2, 3, 4, 5, 6, 8)
        fitting = [v for v in widths if v <= needed and self._most_rows(v) >= min(self.m, 3)]
        # One vector reloads x for every multiply-add, which pays only if all rows then fit in one tile.
        return distinct([default, *(v for v in fitting if v > 1 or self.m <= MAX_ROWS or needed <= 2)])

    def _most_rows(self, vectors: int) -> int:
        # Beside the accumulators stand the weight vectors and one broadcast of x.
        return min((self.hardware.vector.registers - vectors - 1) // vectors, MAX_ROWS)

    def _rows(self, knobs: Knobs) -> Sequence[int]:
        most = min(self._most_rows(knobs["vectors"]), self.m)
        fewest_tiles = ceil_div(self.m, most)
        even = [ceil_div(self.m, fewest_tiles + extra) for extra in (0, 1)]
        if fewest_tiles == 1:
            return [most] if most <= 4 else even
        return distinct([*even, *(rows for rows in (most, most - 1, most - 2) if 3 * rows >= 2 * most)])

    def _slices(self, knobs: Knobs) -> Sequence[int]:
        return distinct(blocking[0] for blocking in self._blockings_for(knobs))

    def _block_m(self, knobs: Knobs) -> Sequence[int]:
        return distinct(m for slices, m, _ in self._blockings_for(knobs) if slices == knobs["slices"])

    def _block_n(self, knobs: Knobs) -> Sequence[int]:
        chosen = (knobs["slices"], knobs["block_m"])
        return [n for slices, m, n in self._blockings_for(knobs) if (slices, m) == chosen]

    def _blockings_for(self, knobs: Knobs) -> list[tuple[int, int, int]]:
        return self._blockings(knobs["threads"], knobs["rows"], self.panels(knobs))

    def _balanced_blockings(self, threads: int, rows: int, panels: Panels) -> list[tuple[int, int, int]]:
        """Every (slices, block_m, block_n) that fits the caches and keeps the threads busy."""
        tiles, count = ceil_div(self.m, rows), max(panels.count, 1)
        most_tiles = max(self.hardware.l2 // (rows * 4 * min(max(self.op.k, 128), 256)), 1)
        blocks_m = block_lengths(tiles, threads, most_tiles, ceil_div(24, rows))
        # A task's float32 sums must fit in L2.
        pairs = [
            (block_m, block_n)
            for block_m in blocks_m
            for block_n in block_lengths(count, threads, self.hardware.l2 // (block_m * rows * panels.width * 4), 1)
        ]
        slices = [1]
        # Slicing K adds a pass over the output, so it is for outputs too small to share.
        if ceil_div(self.smallest_m, rows) * count < 8 * threads and threads > 1:
            divisors = [d for d in range(2, threads + 1) if threads % d == 0]
            slices += [d for d in (*divisors, 4 * threads) if d <= self.chunks]

        def busy(blocking: tuple[int, int, int]) -> float:
            slices, block_m, block_n = blocking
            return min(
                busy_share(Grid(t, count, self.chunks, block_m, block_n, slices, "m"), threads)
                for t in (tiles, ceil_div(self.smallest_m, rows))
            )

        shares = {(s, *pair): busy((s, *pair)) for s in slices for pair in pairs}
        floor = BALANCE * max(shares.values())
        return [blocking for blocking, share in shares.items() if share >= floor]

    def _block_k(self, knobs: Knobs) -> Sequence[int]:
        grid = self.grid(knobs)
        depth = ceil_div(self.chunks, knobs["slices"])
        panel_bytes = self.panels(knobs).width * DTYPE_BYTES[self.op.dtype]
        x_bytes = knobs["block_m"] * knobs["rows"] * 4
        # What a block of K should fit: both operands in L2, or the reused one in L1.
        budgets = [self.hardware.l2 // (share * (panel_bytes + x_bytes)) for share in (1, 2)]
        if grid.block_m > 1:
            budgets.append(self.hardware.l1 * 3 // 4 // panel_bytes)
        if grid.block_n > 1 and grid.block_m > 1:
            budgets.append(self.hardware.l1 // 2 // (knobs["rows"] * 4))
        blocks = [ceil_div(depth, max(budget // K_CHUNK, 2)) for budget in budgets]
        if depth * K_CHUNK * (panel_bytes + x_bytes) <= 4 * self.hardware.l2:
            blocks.append(1)
        return distinct(ceil_div(depth, count) * K_CHUNK for count in blocks)

    def _outer(self, knobs: Knobs) -> Sequence[str]:
        grid = self.grid(knobs)
        return ["m", "n"] if grid.parts_m > 1 and grid.parts_n > 1 else ["m"]

    def _inner(self, knobs: Knobs) -> Sequence[str]:
        return ["m", "n"] if knobs["block_m"] > 1 and knobs["block_n"] > 1 else ["m"]

    def _pack_x(self, knobs: Knobs) -> Sequence[int]:
        if self.op.dtype != "float32" and (not knobs["pairs"] or self.op.k % 2):
            return [1]  # packing is where x is widened, or padded to whole pairs
        return [0, 1] if knobs["block_n"] > 1 and knobs["rows"] > 1 else [0]

    def _prefetch(self, knobs: Knobs) -> Sequence[str]:
        if self.op.bytes(self.m) <= self.hardware.l1:
            return ["none"]
        reused = knobs["block_m"] > 1 and knobs["inner"] == "m"
        kinds = ["panel", "both", "none"] if reused else ["none", "near", "far"]
        if not reused and self.m <= MAX_ROWS and knobs["rows"] <= 4 and knobs["block_k"] >= 128:
            kinds.insert(0, "streams")
        # In a tall, narrow product it is x that comes from afar.
        tall = self.m > max(4 * self.op.n, 64) and knobs["block_k"] >= self.op.k and not knobs["pack_x"]
        kinds += ["x"] if tall else []
        return [*kinds, "next"] if self.m > MAX_ROWS and self.op.bytes(self.m) > self.hardware.l2 else kinds
