"""The knobs of the CPU low-bit linear layer."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.search_space.cpu.blocking import (
    BALANCE,
    CYCLES_PER_THREAD,
    MAX_ROWS,
    Grid,
    block_lengths,
    busy_share,
    ceil_div,
    distinct,
    smallest_served,
)
from tilewright.search_space.cpu.code_panels import CodePanels
from tilewright.search_space.cpu.quantized_linear_cost import DOTS, analyse, totals_fit
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.operators.quantized_linear import QuantizedLinear
from tilewright.search_space.space import Cost, Knob, Knobs, Space, Workload

# Each row needs tables of its own, so past a few rows look-up loses to sharing the decoded codes.
_LOOKUP_ROWS = 4
# The unrolled inner loop should stay in the cache of decoded instructions.
_MOST_UNROLLED = 500
# With many more loads than this in a row, LLVM hoists them all and spills them.
_MOST_LOADS = 128
# A pass prefetches its lines in one burst, which should not fill the queue.
_MOST_LINES = 16
_DOT_FLAGS = {"vnni": {"avx512_vnni", "avx_vnni"}, "sdot": {"asimddp"}}


class QuantizedLinearSpace(Space):
    version = 1

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, QuantizedLinear)
        self.op = op = workload.op
        self.hardware = workload.hardware
        self.m = max(workload.size, 1)
        self.smallest_m = smallest_served(op.sizes, self.m) if op.dynamic else self.m
        self._panels = functools.cache(functools.partial(CodePanels, op, self.hardware.vector.lanes))
        self._blockings = functools.cache(self._balanced_blockings)
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        return [
            Knob("threads", self._threads),
            Knob("dot", self._dots),
            Knob("vectors", self._vectors),
            Knob("decode", self._decode),
            Knob("rows", self._rows),
            Knob("block_m", self._block_m),
            Knob("block_n", self._block_n),
            Knob("block_k", self._block_k),
            Knob("outer", self._outer),
            Knob("unroll", self._unroll),
            Knob("prefetch", self._prefetch),
        ]

    def panels(self, knobs: Knobs) -> CodePanels:
        run = 1 if knobs["dot"] == "lookup" else 2 if self.op.weight.codes.exponent_bits else 4
        return self._panels(knobs["vectors"], run)

    def grid(self, knobs: Knobs) -> Grid:
        tiles, outer = ceil_div(self.m, knobs["rows"]), knobs.get("outer", "m")
        return Grid(tiles, self.panels(knobs).count, 1, knobs["block_m"], knobs["block_n"], 1, outer)

    def layout(self, knobs: Knobs) -> dict[str, int]:
        panels = self.panels(knobs)
        return {"lanes": panels.lanes, "vectors": panels.vectors, "run": panels.run}

    def flags(self, knobs: Knobs) -> frozenset[str]:
        return super().flags(knobs) | (self.hardware.flags & _DOT_FLAGS.get(knobs["dot"], set()))

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        return [analyse(self.m, self.hardware, knobs, self.panels(knobs), self.grid(knobs))]

    def obeys_roofline(self, knobs: Knobs) -> bool:
        return bool(knobs["dot"] != "lookup")

    def _threads(self, _: Knobs) -> Sequence[int]:
        per_cycle = self.hardware.vector.lanes * (16 if self.op.activations == "int8" else 4)
        cycles = self.op.flops(self.m + 1) / per_cycle + self.op.bytes(self.m) / 16
        most = max(1, min(self.workload.threads, int(cycles / CYCLES_PER_THREAD)))
        if cycles / most > 10 * CYCLES_PER_THREAD and most <= 4:
            return [most]
        return distinct(max(most // divisor, 1) for divisor in (1, 2, 4))

    def _dots(self, _: Knobs) -> Sequence[str]:
        if self.op.activations == "float32":
            return ["fma"]
        codes, isa = self.op.weight.codes, self.hardware.isa
        dots = [dot for dot, flags in _DOT_FLAGS.items() if flags & self.hardware.flags]
        if not dots:
            # Two products of 8-bit codes would saturate the int16 that `vpmaddubsw` sums them in.
            dots = ["maddubs" if isa in ("avx2", "avx512") and codes.bits < 8 else "portable"]
        if codes.bits <= 2 and isa != "sse2" and self.m <= _LOOKUP_ROWS and not self.op.dynamic:
            dots.append("lookup")
        return dots

    def _vectors(self, knobs: Knobs) -> Sequence[int]:
        isa = self.hardware.vector
        needed = ceil_div(self.op.n, isa.lanes)
        if knobs["dot"] == "lookup":
            return [4, 8] if needed >= 8 and 8 * self.m <= isa.registers // 2 else [4]
        default = min(4 if isa.registers == 32 else 2, needed)
        if self.op.dynamic:
            return [default]  # every size reads the one packed weight
        fitting = [v for v in (1, 2, 3, 4, 6, 8) if v <= needed and self._most_rows(v, "tile") >= min(self.m, 3)]
        return distinct([default, *(v for v in fitting if v > 1 or needed <= 8)])

    def _most_rows(self, vectors: int, decode: str) -> int:
        # Beside the sums stand the decoded vectors and a broadcast of x, and in registers also a mask
        # and some codes.
        spare = 1 if decode == "tile" else 2 + vectors // 2
        return max(min((self.hardware.vector.registers - vectors - spare) // vectors, MAX_ROWS), 1)

    def _decode(self, knobs: Knobs) -> Sequence[str]:
        nothing_to_decode = knobs["dot"] == "lookup" or (knobs["dot"] == "vnni" and self.op.weight.codes.bits == 8)
        if nothing_to_decode or self.m <= 2 * self._most_rows(knobs["vectors"], "registers"):
            return ["registers"]
        return ["tile", "registers"]

    def _rows(self, knobs: Knobs) -> Sequence[int]:
        plain = knobs["dot"] == "vnni" and self.op.weight.codes.bits == 8
        most = min(self._most_rows(knobs["vectors"], "tile" if plain else knobs["decode"]), self.m)
        fewest_tiles = ceil_div(self.m, most)
        even = [ceil_div(self.m, fewest_tiles + extra) for extra in (0, 1)]
        if fewest_tiles == 1 and most <= 4:
            return [most]
        # With fewer rows the totals stay in registers too, which pays most with short blocks.
        with_totals = max(
            (r for r in range(2, most + 1) if totals_fit({**knobs, "rows": r}, self.hardware)), default=most
        )
        smaller = (most, most - 1, with_totals, with_totals - 1) if fewest_tiles > 1 else (with_totals,)
        return distinct([*even, *(rows for rows in smaller if rows >= min(most, 2))])

    def _block_m(self, knobs: Knobs) -> Sequence[int]:
        return distinct(block_m for block_m, _ in self._blockings_for(knobs))

    def _block_n(self, knobs: Knobs) -> Sequence[int]:
        return [block_n for block_m, block_n in self._blockings_for(knobs) if block_m == knobs["block_m"]]

    def _blockings_for(self, knobs: Knobs) -> list[tuple[int, int]]:
        row_bytes = self.op.k * 4 // DOTS[knobs["dot"]].products
        return self._blockings(knobs["threads"], knobs["rows"], self.panels(knobs).count, row_bytes)

    def _balanced_blockings(self, threads: int, rows: int, panels: int, row_bytes: int) -> list[tuple[int, int]]:
        """Every (block_m, block_n) that keeps the threads busy. A task's rows of x are swept once for
        each panel, so they should fit L2; but each task decodes anew, so it should have many rows."""
        tiles, fitting = ceil_div(self.m, rows), self.hardware.l2 // row_bytes
        limits = (max(fitting // 2, 64), 256)
        blocks_m = distinct(b for most in limits for b in block_lengths(tiles, threads, most // rows, 32 // rows))

        def busy(block_m: int, block_n: int) -> float:
            sizes = (tiles, ceil_div(self.smallest_m, rows))
            return min(busy_share(Grid(t, panels, 1, block_m, block_n, 1, "m"), threads) for t in sizes)

        shares = {(m, n): busy(m, n) for m in blocks_m for n in block_lengths(panels, threads, panels, 1)}
        return [blocking for blocking, share in shares.items() if share >= BALANCE * max(shares.values())]

    def _block_k(self, knobs: Knobs) -> Sequence[int]:
        """In blocks. What the tiles of a task share should fit L1 or a part of L2."""
        panels = self.panels(knobs)
        if knobs["block_m"] == 1 and knobs["decode"] == "registers":
            return [panels.blocks]
        decoded = 4 / DOTS[knobs["dot"]].products if knobs["decode"] == "tile" else panels.bits / 8
        block_bytes = panels.width * panels.block_units * panels.unit * decoded
        budgets = (self.hardware.l1 * 2 // 3, self.hardware.l1 // 3, self.hardware.l2 // 8, self.hardware.l2 // 3)
        counts = [ceil_div(panels.blocks, max(int(budget / block_bytes), 1)) for budget in budgets]
        return distinct(ceil_div(panels.blocks, count) for count in counts)

    def _outer(self, knobs: Knobs) -> Sequence[str]:
        grid = self.grid(knobs)
        return ["m", "n"] if grid.parts_m > 1 and grid.parts_n > 1 else ["m"]

    def _unroll(self, knobs: Knobs) -> Sequence[int]:
        """In units. The longest comes first."""
        panels, dot = self.panels(knobs), DOTS[knobs["dot"]]
        if knobs["dot"] == "lookup":
            return [4]  # eight look-ups fill a byte
        rows, vectors, steps = knobs["rows"], knobs["vectors"], panels.unit / dot.products
        instructions = steps * vectors * (rows * dot.operations + 2)
        loads = steps * rows + vectors * (steps if knobs["decode"] == "tile" else panels.planes)
        lines = panels.unit_bytes * panels.width / CACHE_LINE
        most = min(panels.block_units, _MOST_UNROLLED / instructions, _MOST_LOADS / loads, _MOST_LINES / lines)
        return [*(units for units in (16, 8, 4, 2) if units <= most), 1][:3]

    def _prefetch(self, knobs: Knobs) -> Sequence[str]:
        if self.op.bytes(self.m) <= self.hardware.l1:
            return ["none"]
        return ["next", "none", "near"] if knobs["block_m"] > 1 else ["near", "none", "close", "far"]
