"""The knobs of a contraction whose right side is decoded from low-bit codes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

from tilewright.search_space.contraction import Contraction, Decoded
from tilewright.search_space.cpu.blocking import MAX_ROWS, block_lengths, ceil_div, distinct
from tilewright.search_space.cpu.gemm.base import Blocking, ContractionSpace
from tilewright.search_space.cpu.gemm.low_bit_cost import analyse
from tilewright.search_space.cpu.steps import Setting
from tilewright.search_space.hardware import CACHE_LINE, Hardware
from tilewright.search_space.instructions import LOOKUP, MADDUBS, Instruction, instructions_for
from tilewright.search_space.ir.expressions import substitute, variable
from tilewright.search_space.layouts.code_panels import CodePanels
from tilewright.search_space.operators.base import DTYPE_BYTES
from tilewright.search_space.operators.quantized_linear import INTEGER_INPUTS
from tilewright.search_space.operators.weight_formats import WeightFormat
from tilewright.search_space.passes.constant_stages import stage_of
from tilewright.search_space.space import Cost, Knob, Knobs

# Each row needs tables of its own, so past a few rows look-up loses to sharing the decoded codes.
_LOOKUP_ROWS = 4
# The unrolled inner loop should stay in the cache of decoded instructions.
_MOST_UNROLLED = 500
# With many more loads than this in a row, LLVM hoists them all and spills them.
_MOST_LOADS = 128
# A pass prefetches its lines in one burst, which should not fill the queue.
_MOST_LINES = 16


def shared_panels(n: int, k: int, weight: WeightFormat, hardware: Hardware) -> CodePanels:
    """The layout of a weight that several kernels read."""
    isa = hardware.vector
    vectors = min(4 if isa.registers == 32 else 2, ceil_div(n, isa.lanes))
    return CodePanels(n, k, weight, isa.lanes, vectors, run=2 if weight.codes.exponent_bits else 4)


class LowBitSpace(ContractionSpace):
    """The space of a contraction with a low-bit weight.

    Attributes:
        weight: The format of the right side.
        integers: Whether the left side is multiplied as int8.
        quantizes_x: Whether it has to be rounded for that.
        exact: Whether the sums stay integers.
    """

    def __init__(self, contraction: Contraction, setting: Setting) -> None:
        super().__init__(contraction, setting)
        source = contraction.source
        assert isinstance(source, Decoded)
        self.weight, self._parts, self.dtype = source.weight, source.parts, contraction.lhs.dtype
        self.integers, self.exact = source.activations == "int8", contraction.accumulator == "int32"
        self.quantizes_x = self.integers and self.dtype not in INTEGER_INPUTS
        stored = self.weight.tensors(self.n, self.k).values()
        self.bytes = sum(math.prod(shape) * DTYPE_BYTES[dtype] for shape, dtype in stored) + self.epilogue_bytes
        self.bytes += self.m * self.k // 2 if self.dtype == "int4" else self.m * self.k * DTYPE_BYTES[self.dtype]
        self._panels = functools.cache(functools.partial(CodePanels, self.n, self.k, self.weight, self.lanes))
        self._shared = shared_panels(self.n, self.k, self.weight, self.hardware)

    def knobs(self) -> Sequence[Knob]:
        cycles = 2 * (self.m + 1) * self.n * self.k / (self.lanes * (16 if self.integers else 4)) + self.bytes / 16
        return [
            Knob("threads", lambda _: self.thread_counts(cycles, plenty=10)),
            Knob("dot", lambda _: [each.name for each in self._instructions()]),
            Knob("vectors", self._vectors),
            Knob("decode", self._decode),
            Knob("rows", self._rows),
            *self._task_knobs(),
            Knob("block_k", self._block_k),
            Knob("outer", self._outer),
            Knob("unroll", self._unroll),
            Knob("prefetch", self._prefetch),
        ]

    @property
    def extent(self) -> int:
        """In blocks, each of which has one scale of x."""
        return int(ceil_div(self.k, self.weight.block(self.k)))

    def chunk(self, knobs: Knobs) -> int:
        return 1

    def panels(self, knobs: Knobs) -> CodePanels:
        return self._panels(knobs["vectors"], 1 if knobs["dot"] == LOOKUP.name else self._shared.run)

    def totals_fit(self, knobs: Knobs) -> bool:
        """Whether a tile's totals stay in registers, beside a block's sums, the codes and their operands."""
        per_cell = 3 if knobs["dot"] == MADDUBS.name else 2
        return bool(knobs["vectors"] * (per_cell * knobs["rows"] + 2) <= self.hardware.vector.registers)

    def cost(self, knobs: Knobs) -> Cost:
        return analyse(self, knobs)

    def _packed(self, knobs: Knobs) -> CodePanels:
        sources = []
        for name, value in self._parts:
            step, count = (1, self.k) if name == "codes" else (self.weight.group_size or 1, self.weight.groups(self.k))
            sources.append(
                (name, stage_of(substitute(value, {"k0": variable("k0") * step}), {"n": self.n, "k0": count}))
            )
        return dataclasses.replace(self.panels(knobs), sources=tuple(sources))

    def _instructions(self) -> list[Instruction]:
        if not self.integers:
            return instructions_for("float32", self.hardware)
        bits, (vector, *tiled) = self.weight.codes.bits, instructions_for("int8", self.hardware)
        if vector.operands != "int8" and max(self.weight.codes.grid or ()) < 128 and MADDUBS.runs_on(self.hardware):
            vector = MADDUBS
        panels = self._panels(1, 4)
        lengths = [
            panels.units_in(length) * panels.unit // panels.parts for length in (panels.block, panels.last_block)
        ]
        tiled = [each for each in tiled if self.m > each.rows and all(n % each.depth == 0 for n in lengths)]
        looks_up = bits <= 2 and LOOKUP.runs_on(self.hardware) and self.m <= _LOOKUP_ROWS and not self.shared_layout
        return [vector, *tiled, *[LOOKUP] * (looks_up and not panels.by_field)]

    def _vectors(self, knobs: Knobs) -> Sequence[int]:
        isa, own, needed = self.hardware.vector, self.instruction(knobs), ceil_div(self.n, self.lanes)
        if own is LOOKUP:
            return [4, 8] if needed >= 8 and 8 * self.m <= isa.registers // 2 else [4]
        default = self._shared.vectors
        if self.shared_layout:
            return [default]
        fitting = [
            v for v in (1, 2, 3, 4, 6, 8) if v <= needed and max(own.most_rows(v, self.hardware), 1) >= min(self.m, 3)
        ]
        return distinct([default, *(v for v in fitting if v > 1 or needed <= 8)])

    def _most_rows(self, knobs: Knobs, decode: str) -> int:
        """Decoding in registers also takes a mask and some codes."""
        own, vectors = self.instruction(knobs), knobs["vectors"]
        most = own.most_rows(vectors, self.hardware, 1 if decode == "tile" or self._plain(knobs) else 2 + vectors // 2)
        return most if own.tile_registers else max(min(most, MAX_ROWS), 1)

    def _plain(self, knobs: Knobs) -> bool:
        """Whether the instruction takes the codes as they are stored."""
        own = self.instruction(knobs)
        return own.unsigned and self.weight.codes.bits == 8

    def _decode(self, knobs: Knobs) -> Sequence[str]:
        own = self.instruction(knobs)
        if own.rows > 1:
            return ["tile"]
        if own is LOOKUP or self._plain(knobs) or self.m <= 2 * self._most_rows(knobs, "registers"):
            return ["registers"]
        return ["tile", "registers"]

    def _rows(self, knobs: Knobs) -> Sequence[int]:
        own = self.instruction(knobs)
        most = min(self._most_rows(knobs, knobs["decode"]), ceil_div(self.m, own.rows) * own.rows)
        if self.m <= most <= 4:
            return [most]
        # With fewer rows the totals stay in registers too, which pays most with short blocks.
        with_totals = max((r for r in range(2, most + 1) if self.totals_fit({**knobs, "rows": r})), default=most)
        smaller = (most, most - 1, with_totals, with_totals - 1) if self.m > most else (with_totals,)
        whole = (rows for rows in smaller if rows >= min(most, 2) and rows % own.rows == 0)
        return distinct([*self._even_rows(most, own), *whole])

    def _blocks(self, knobs: Knobs) -> list[tuple[int, int]]:
        """A task's rows of x are swept once for each panel, so they should fit L2; but each task decodes anew, so it
        should have many rows."""
        threads, rows, panels = knobs["threads"], knobs["rows"], self.panels(knobs).count
        tiles, fitting = ceil_div(self.m, rows), self.hardware.l2 // (self.k * 4 // self.instruction(knobs).packing)
        limits = (max(fitting // 2, 64), 256)
        blocks_m = distinct(b for most in limits for b in block_lengths(tiles, threads, most // rows, 32 // rows))
        return [(m, n) for m in blocks_m for n in block_lengths(panels, threads, panels, 1)]

    def _best(self, blocking: Blocking, shares: dict[Blocking, float]) -> float:
        """The whole sum stays on offer beside the slices, since stored records name it."""
        return max(share for other, share in shares.items() if blocking[0] > 1 or other[0] == 1)

    def _block_k(self, knobs: Knobs) -> Sequence[int]:
        """What the tiles of a task share should fit L1 or a part of L2."""
        panels = self.panels(knobs)
        blocks = ceil_div(panels.blocks, knobs["slices"])
        if knobs["block_m"] == 1 and knobs["decode"] == "registers":
            return [blocks]
        decoded = 4 / self.instruction(knobs).packing if knobs["decode"] == "tile" else panels.bits / 8
        block_bytes = panels.width * panels.block_units * panels.unit * decoded
        budgets = (self.hardware.l1 * 2 // 3, self.hardware.l1 // 3, self.hardware.l2 // 8, self.hardware.l2 // 3)
        return distinct(ceil_div(blocks, ceil_div(blocks, max(int(budget / block_bytes), 1))) for budget in budgets)

    def _unroll(self, knobs: Knobs) -> Sequence[int]:
        """In units. The longest comes first."""
        panels, own = self.panels(knobs), self.instruction(knobs)
        if own is LOOKUP or own.rows > 1:
            return [4 if own is LOOKUP else 2]  # eight look-ups fill a byte
        if panels.parts > 1:
            return [1]
        rows, vectors, steps = knobs["rows"], knobs["vectors"], panels.unit / own.packing
        instructions = steps * vectors * (rows * own.cost + 2)
        loads = steps * rows + vectors * (steps if knobs["decode"] == "tile" else panels.planes)
        lines = panels.unit_bytes * panels.width / CACHE_LINE
        most = min(panels.block_units, _MOST_UNROLLED / instructions, _MOST_LOADS / loads, _MOST_LINES / lines)
        return [*(units for units in (16, 8, 4, 2) if units <= most), 1][:3]

    def _prefetch(self, knobs: Knobs) -> Sequence[str]:
        if self.bytes <= self.hardware.l1:
            return ["none"]
        return ["next", "none", "near"] if knobs["block_m"] > 1 else ["near", "none", "close", "far"]
