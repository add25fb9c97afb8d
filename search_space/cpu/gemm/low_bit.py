"""The knobs and the analytic model of a contraction whose right side is decoded from low-bit codes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

from tilewright.search_space.contraction import Contraction, Decoded
from tilewright.search_space.cpu.blocking import MAX_ROWS, block_lengths, distinct
from tilewright.search_space.cpu.costs import (
    FAR_BYTES_PER_CYCLE,
    FMA_LATENCY,
    FMA_PER_CYCLE,
    L2_BYTES_PER_CYCLE,
    TASK_CYCLES,
    TILE_CYCLES,
    USABLE_L2_SHARE,
    grid_features,
    tile_features,
)
from tilewright.search_space.cpu.gemm.base import Blocking, ContractionSpace
from tilewright.search_space.cpu.steps import Setting
from tilewright.search_space.hardware import CACHE_LINE, Hardware
from tilewright.search_space.instructions import LOOKUP, MADDUBS, Instruction, instructions_for
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.ir.expressions import substitute, variable
from tilewright.search_space.layouts.code_panels import CodePanels
from tilewright.search_space.operators.quantized_linear import INTEGER_INPUTS
from tilewright.search_space.passes.constant_stages import stage_of
from tilewright.search_space.space import Cost, Knob, Knobs
from tilewright.search_space.specs import DTYPE_BYTES
from tilewright.search_space.weight_formats import WeightFormat

# Each row needs tables of its own, so past a few rows look-up loses to sharing the decoded codes.
_LOOKUP_ROWS = 4
# The unrolled inner loop should stay in the cache of decoded instructions.
_MOST_UNROLLED = 500
# With many more loads than this in a row, LLVM hoists them all and spills them.
_MOST_LOADS = 128
# A pass prefetches its lines in one burst, which should not fill the queue.
_MOST_LINES = 16
# The share of the weight's transfer time that arithmetic does not hide, by kind of prefetch.
_EXPOSED = {"none": 0.5, "close": 0.3, "near": 0.25, "far": 0.3, "next": 0.15}
_EXPOSED_X = 0.3  # the same share for x
_L1_MISS_FACTOR = 1.03  # the slowdown of a step whose decoded tile does not fit L1
_LOAD_CYCLES = 0.03  # what each load adds to a step, beyond the limit that the busiest unit sets
_LOOP_TURN_CYCLES = 0.5  # for each turn of the micro-kernel's loop


def shared_panels(n: int, k: int, weight: WeightFormat, hardware: Hardware) -> CodePanels:
    """Return the layout of a weight that several kernels read."""
    isa = hardware.vector
    vectors = min(4 if isa.registers == 32 else 2, ceil_div(n, isa.lanes))
    return CodePanels(n, k, weight, isa.lanes, vectors, run=2 if weight.codes.exponent_bits else 4)


class LowBitSpace(ContractionSpace):
    """The space of a contraction with a low-bit weight.

    Its own knobs are:
        decode: "registers" if codes are decoded as they are multiplied, or "tile" if into a buffer that tiles share.
        unroll: The units of codes in one turn of the micro-kernel's loop.
        prefetch: How far ahead the codes are prefetched, or "next" for the next run of blocks.

    Attributes:
        weight: The format of the right side.
        integers: True if the left side is multiplied as int8.
        quantizes_x: True if the left side has to be rounded for that.
        exact: True if the sums stay integers.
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
        # This rough time only chooses the thread counts. Decoding counts as one more row, a lane does 16 integer or 4
        # float operations in a cycle, and 16 bytes move in a cycle.
        cycles = 2 * (self.m + 1) * self.n * self.k / (self.lanes * (16 if self.integers else 4)) + self.bytes / 16
        return [
            Knob("threads", lambda _: self.thread_counts(cycles, plenty=10)),
            Knob("dot", lambda _: [option.name for option in self._instructions()]),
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
        """The length of the sum in blocks, each of which has one scale of x."""
        return ceil_div(self.k, self.weight.block(self.k))

    def chunk(self, knobs: Knobs) -> int:
        return 1

    def panels(self, knobs: Knobs) -> CodePanels:
        return self._panels(knobs["vectors"], 1 if knobs["dot"] == LOOKUP.name else self._shared.run)

    def totals_fit(self, knobs: Knobs) -> bool:
        """Return whether a tile's totals stay in registers, beside a block's sums, the codes and their operands."""
        per_cell = 3 if knobs["dot"] == MADDUBS.name else 2
        return bool(knobs["vectors"] * (per_cell * knobs["rows"] + 2) <= self.hardware.vector.registers)

    def cost(self, knobs: Knobs) -> Cost:
        return _analyse(self, knobs)

    def _packed(self, knobs: Knobs) -> CodePanels:
        """Return the right side's packed layout, with the constant stages that give its codes, scales and zeros."""
        sources = []
        for name, value in self._parts:
            step, count = (1, self.k) if name == "codes" else (self.weight.group_size or 1, self.weight.groups(self.k))
            sources.append(
                (name, stage_of(substitute(value, {"k0": variable("k0") * step}), {"n": self.n, "k0": count}))
            )
        return dataclasses.replace(self.panels(knobs), sources=tuple(sources))

    def _instructions(self) -> list[Instruction]:
        """Return the instructions that can multiply these codes on this CPU."""
        if not self.integers:
            return instructions_for("float32", self.hardware)
        bits, (vector, *tiled) = self.weight.codes.bits, instructions_for("int8", self.hardware)
        if vector.operands != "int8" and max(self.weight.codes.grid or ()) < 128 and MADDUBS.runs_on(self.hardware):
            vector = MADDUBS
        panels = self._panels(1, 4)
        lengths = [
            panels.units_in(length) * panels.unit // panels.parts for length in (panels.block, panels.last_block)
        ]
        tiled = [option for option in tiled if self.m > option.rows and all(n % option.depth == 0 for n in lengths)]
        looks_up = bits <= 2 and LOOKUP.runs_on(self.hardware) and self.m <= _LOOKUP_ROWS and not self.shared_layout
        return [vector, *tiled, LOOKUP] if looks_up and not panels.by_field else [vector, *tiled]

    def _vectors(self, knobs: Knobs) -> Sequence[int]:
        """Return the choices for a tile's width in vectors, with the default first."""
        isa, dot, needed = self.hardware.vector, self.instruction(knobs), ceil_div(self.n, self.lanes)
        if dot is LOOKUP:
            return [4, 8] if needed >= 8 and 8 * self.m <= isa.registers // 2 else [4]
        default = self._shared.vectors
        if self.shared_layout:
            return [default]
        fitting = [
            v for v in (1, 2, 3, 4, 6, 8) if v <= needed and max(dot.most_rows(v, self.hardware), 1) >= min(self.m, 3)
        ]
        return distinct([default, *(v for v in fitting if v > 1 or needed <= 8)])

    def _most_rows(self, knobs: Knobs, decode: str) -> int:
        """Return the greatest height of a tile.

        Decoding in registers also takes registers for a mask and some codes.
        """
        dot, vectors = self.instruction(knobs), knobs["vectors"]
        most = dot.most_rows(vectors, self.hardware, 1 if decode == "tile" or self._plain(knobs) else 2 + vectors // 2)
        return most if dot.tile_registers else max(min(most, MAX_ROWS), 1)

    def _plain(self, knobs: Knobs) -> bool:
        """Return whether the instruction takes the codes as they are stored."""
        dot = self.instruction(knobs)
        return dot.unsigned and self.weight.codes.bits == 8

    def _decode(self, knobs: Knobs) -> Sequence[str]:
        dot = self.instruction(knobs)
        if dot.rows > 1:
            return ["tile"]
        if dot is LOOKUP or self._plain(knobs) or self.m <= 2 * self._most_rows(knobs, "registers"):
            return ["registers"]
        return ["tile", "registers"]

    def _rows(self, knobs: Knobs) -> Sequence[int]:
        """Return the choices for a tile's height."""
        dot = self.instruction(knobs)
        most = min(self._most_rows(knobs, knobs["decode"]), ceil_div(self.m, dot.rows) * dot.rows)
        if self.m <= most <= 4:
            return [most]
        # With fewer rows the totals stay in registers too, which pays most with short blocks.
        with_totals = max((r for r in range(2, most + 1) if self.totals_fit({**knobs, "rows": r})), default=most)
        smaller = (most, most - 1, with_totals, with_totals - 1) if self.m > most else (with_totals,)
        whole = (rows for rows in smaller if rows >= min(most, 2) and rows % dot.rows == 0)
        return distinct([*self._even_rows(most, dot), *whole])

    def _blocks(self, knobs: Knobs) -> list[tuple[int, int]]:
        """Return each (block_m, block_n) that fits the caches.

        A task's rows of x are swept once for each panel, so they should fit L2. But each task decodes anew, so it
        should have many rows.
        """
        threads, rows, panels = knobs["threads"], knobs["rows"], self.panels(knobs).count
        tiles, fitting = ceil_div(self.m, rows), self.hardware.l2 // (self.k * 4 // self.instruction(knobs).packing)
        limits = (max(fitting // 2, 64), 256)
        blocks_m = distinct(b for most in limits for b in block_lengths(tiles, threads, most // rows, 32 // rows))
        return [(m, n) for m in blocks_m for n in block_lengths(panels, threads, panels, 1)]

    def _best(self, blocking: Blocking, shares: dict[Blocking, float]) -> float:
        """Return the best share among the blockings that this one competes with.

        A blocking with no slices of k competes only with others that have none. It thus remains a choice, which it
        must, because stored records name it.
        """
        return max(share for other, share in shares.items() if blocking[0] > 1 or other[0] == 1)

    def _block_k(self, knobs: Knobs) -> Sequence[int]:
        """Return the lengths of a block of k with which what a task's tiles share fits L1 or a part of L2."""
        panels = self.panels(knobs)
        blocks = ceil_div(panels.blocks, knobs["slices"])
        if knobs["block_m"] == 1 and knobs["decode"] == "registers":
            return [blocks]
        decoded = 4 / self.instruction(knobs).packing if knobs["decode"] == "tile" else panels.bits / 8
        block_bytes = panels.width * panels.block_units * panels.unit * decoded
        budgets = (self.hardware.l1 * 2 // 3, self.hardware.l1 // 3, self.hardware.l2 // 8, self.hardware.l2 // 3)
        return distinct(ceil_div(blocks, ceil_div(blocks, max(int(budget / block_bytes), 1))) for budget in budgets)

    def _unroll(self, knobs: Knobs) -> Sequence[int]:
        """Return the numbers of units in one turn of the loop, the greatest first."""
        panels, dot = self.panels(knobs), self.instruction(knobs)
        if dot is LOOKUP or dot.rows > 1:
            return [4 if dot is LOOKUP else 2]  # eight look-ups fill a byte
        if panels.parts > 1:
            return [1]
        rows, vectors, steps = knobs["rows"], knobs["vectors"], panels.unit / dot.packing
        instructions = steps * vectors * (rows * dot.cost + 2)
        loads = steps * rows + vectors * (steps if knobs["decode"] == "tile" else panels.planes)
        lines = panels.unit_bytes * panels.width / CACHE_LINE
        most = min(panels.block_units, _MOST_UNROLLED / instructions, _MOST_LOADS / loads, _MOST_LINES / lines)
        return [*(units for units in (16, 8, 4, 2) if units <= most), 1][:3]

    def _prefetch(self, knobs: Knobs) -> Sequence[str]:
        if self.bytes <= self.hardware.l1:
            return ["none"]
        return ["next", "none", "near"] if knobs["block_m"] > 1 else ["near", "none", "close", "far"]


def _analyse(space: LowBitSpace, knobs: Knobs) -> Cost:
    """Model a candidate's time. The model's terms are the features of the learned model."""
    m, hardware, panels, grid = space.m, space.hardware, space.panels(knobs), space.grid(knobs)
    dot, rows, vectors = space.instruction(knobs), knobs["rows"], knobs["vectors"]
    threads, in_tiles = knobs["threads"], knobs["decode"] == "tile"
    steps = panels.units * panels.unit / dot.packing
    all_vectors = panels.columns / panels.lanes
    k_blocks = grid.slices * ceil_div(ceil_div(panels.blocks, grid.slices), knobs["block_k"])
    shared = knobs["block_k"] * panels.block * panels.width * (4 / dot.packing if in_tiles else panels.bits / 8)

    # Instructions to decode one vector for one step. They can use ports that cannot multiply.
    if knobs["dot"] == "fma":
        decoding = scaling = 1.5
    else:
        decoding = 0 if panels.bits == 8 else 0.4
        scaling = 2.5 if space.weight.zeros == "none" else 3.5  # instructions to scale one vector of a block's sums
    if space.exact:
        scaling = 1.5
    scaling += 0 if space.totals_fit(knobs) else 2  # totals that lie in memory take a load and a store
    compute = 0.0
    for height, tiles in ((rows, m // rows), (m % rows, 1 if m % rows else 0)):
        operations = vectors * (height * dot.cost + (0 if in_tiles else decoding))
        if knobs["dot"] == "lookup":
            # A look-up serves one bit for 4 vectors. It takes 0.4 shared instructions, and 1.2 for each row.
            operations = vectors * panels.bits * (0.4 + 1.2 * height) / 4
        # One step is limited by its instructions, its loads, or their latency.
        step = max(operations / FMA_PER_CYCLE, (height / dot.rows + vectors) / 2, FMA_LATENCY / 2)
        if in_tiles and shared > hardware.l1:
            step = _L1_MISS_FACTOR * max(step, vectors * panels.lanes * 4 / L2_BYTES_PER_CYCLE)
        step += _LOAD_CYCLES * (height / dot.rows + vectors) + _LOOP_TURN_CYCLES * dot.packing / (
            knobs["unroll"] * panels.unit
        )
        # Each part of a block ends by scaling its sums, which also costs a cycle for each vector and 2 more.
        ends = panels.blocks * panels.parts * (height * vectors * scaling / FMA_PER_CYCLE + vectors + 2)
        compute += tiles * all_vectors / vectors * (step * steps + ends + k_blocks * (TILE_CYCLES + height * vectors))
    # Decoding into a tile costs 2 cycles for each vector, beside the decoding itself.
    tile_decoding = grid.parts_m * all_vectors * steps * (2 + decoding / FMA_PER_CYCLE) if in_tiles else 0

    x_bytes = min(grid.block_m * rows, m) * space.k * 4 / dot.packing
    x_reads = grid.parts_n if knobs["outer"] == "n" else 1
    if x_bytes + shared > USABLE_L2_SHARE * hardware.l2:
        x_reads = grid.panels
    x_far = (x_reads if grid.parts_m > 1 or x_reads == grid.panels else 1) * m * space.k * 4 / dot.packing
    x_far /= FAR_BYTES_PER_CYCLE
    weight_far = grid.parts_m * panels.bytes / FAR_BYTES_PER_CYCLE
    exposed = _EXPOSED[knobs["prefetch"]] * min(weight_far, compute) + _EXPOSED_X * x_far

    # A wide panel fetches its scales in bursts, and so do few tiles that fetch the next run.
    exposed *= 1 + 0.03 * abs(vectors - 4) + (2 / grid.block_m if knobs["prefetch"] == "next" else 0)
    work = max(compute + tile_decoding, weight_far) + exposed + grid.count * TASK_CYCLES
    cycles, imbalance = space.span(work, knobs)

    features = {
        "compute_share": compute / work,
        "packing_share": tile_decoding / work,
        "exposed_share": exposed / work,
        "x_far_share": x_far / work,
        "weight_far_share": weight_far / work,
        "imbalance": imbalance,
        **tile_features(m, rows, vectors, hardware),
        **grid_features(grid, threads, min(grid.block_m * rows, m), vectors),
        "panel_over_l1": shared / hardware.l1,
        "x_block_over_l2": x_bytes / hardware.l2,
        "k_blocks": k_blocks,
        "slices": grid.slices,
        "decoded_tiles": in_tiles,
        "totals_fit": space.totals_fit(knobs),
        "lookup": knobs["dot"] == "lookup",
        "bits": panels.bits,
        "dot_products": dot.packing,
        "steps_per_block": panels.block / dot.packing,
        "unroll": knobs["unroll"],
        "unrolled": rows * vectors * knobs["unroll"] * panels.unit / dot.packing,
        "lines_per_pass": knobs["unroll"] * panels.unit_bytes * panels.width / CACHE_LINE,
        **{f"prefetch_{kind}": knobs["prefetch"] == kind for kind in _EXPOSED},
    }
    return Cost("low_bit", cycles, features)
