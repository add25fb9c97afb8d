"""The knobs of a contraction whose right side is multiplied as it is stored."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from tilewright.search_space.contraction import Contraction
from tilewright.search_space.cpu.blocking import K_CHUNK, MAX_ROWS, block_lengths, ceil_div, distinct
from tilewright.search_space.cpu.gemm.base import ContractionSpace
from tilewright.search_space.cpu.gemm.dense_cost import analyse
from tilewright.search_space.cpu.steps import Setting, is_pixels, least_value
from tilewright.search_space.instructions import Instruction, instructions_for
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import Expr, apply, cast
from tilewright.search_space.layouts.panels import Panels
from tilewright.search_space.operators.base import DTYPE_BYTES, FLOATS
from tilewright.search_space.passes.constant_stages import stage_of, stage_of_table
from tilewright.search_space.passes.matching import is_in_memory
from tilewright.search_space.space import Cost, Knob, Knobs

# Where rows do not lie evenly apart, each has a pointer in a general register.
_MOST_POINTERS = 9
_L1_WAYS = 8


class DenseSpace(ContractionSpace):
    """The space of a dense contraction.

    Attributes:
        inner: The terms in each step of k0.
        run: The terms along the last axis of the sum.
        k_stride: How far apart the left side has those in memory, or None if it has to be computed.
        row_stride: How far apart it has its rows, if it is a plain matrix with contiguous rows. Else None.
        aliased: Whether those rows are a multiple of 4 KiB apart, and so all fall into one set of L1.
        instructions: Those that can multiply the two sides.
    """

    def __init__(self, contraction: Contraction, setting: Setting) -> None:
        super().__init__(contraction, setting)
        lhs, rhs, (*outer, last) = contraction.lhs, contraction.rhs, contraction.depth
        self.inner = self.value(math.prod(list(contraction.depth.values())[1:]))
        self.run = self.value(contraction.depth[last])
        self.k_stride = stride(lhs.offset, last) if is_in_memory(contraction) else None
        self._even = self.k_stride is not None and isinstance(stride(lhs.offset, "m"), int)
        self.row_stride = stride(lhs.offset, "m") if self._even and self.k_stride == 1 and not outer else None
        self.aliased = (self.row_stride or 1) * DTYPE_BYTES[lhs.dtype] % 4096 == 0
        narrow, widened = ("bfloat16", "float32") if contraction.accumulator == "float32" else ("int8", "int16")
        native = rhs.dtype == narrow and lhs.dtype in (narrow, "uint8" if narrow == "int8" else narrow)
        self.instructions = instructions_for(lhs.dtype if native else widened, self.hardware)
        self.item = DTYPE_BYTES[self.stored_rhs({"dot": self.instructions[0].name}).dtype]
        self.lhs_bytes = self.batch * self.m * self.run * DTYPE_BYTES[lhs.dtype]  # windows overlap along the other axes
        self.bytes = self.lhs_bytes + self.batch * self.n * self.k * self.item + self.epilogue_bytes
        self._panels = functools.cache(functools.partial(Panels, self.n, self.k, self.lanes))

    def knobs(self) -> Sequence[Knob]:
        cycles = self.batch * self.m * self.n * self.k / (2 * self.lanes) + self.bytes / 32
        return [
            Knob("threads", lambda _: self.thread_counts(cycles, plenty=50)),
            Knob("dot", lambda _: [each.name for each in self.instructions if 4 * self.m > each.rows]),
            Knob("vectors", self._vectors),
            Knob("rows", self._rows),
            *self._task_knobs(),
            Knob("block_k", self._block_k),
            Knob("outer", self._outer),
            Knob("inner", self._inner),
            Knob("pack_x", self._pack_x),
            Knob("unroll", self._unroll),
            Knob("prefetch", self._prefetch),
        ]

    @property
    def extent(self) -> Any:
        return self.contraction.depth["k0"]

    def chunk(self, knobs: Knobs) -> int:
        depth, inner = self.instruction(knobs).depth, math.prod(list(self.contraction.depth.values())[1:])
        if inner == 1:
            return max(K_CHUNK, depth)
        return depth // math.gcd(depth, inner) if isinstance(inner, int) else depth

    def panels(self, knobs: Knobs) -> Panels:
        own = self.instruction(knobs)
        align = max(each.depth for each in self.instructions) if self.shared_layout else own.depth
        plain = self.contraction.source and self.row_stride is not None and own.accumulator == "float32"
        edge = "dots" if plain and align == own.packing else "narrow"
        return self._panels(
            knobs["vectors"], own.packing, align, edge if isinstance(self.contraction.axes["n"], int) else "padded"
        )

    def stored_rhs(self, knobs: Knobs) -> Expr:
        """An element of a panel. A constant is widened only as it is loaded, since fetching it may decide the time."""
        rhs, instruction = self.contraction.rhs, self.instruction(knobs)
        if instruction.accumulator == "int32":
            return apply("xor", rhs, -128) if instruction.unsigned else rhs
        return rhs if self.contraction.source and rhs.dtype in FLOATS else cast(rhs, instruction.operands)

    def cost(self, knobs: Knobs) -> Cost:
        return analyse(self, knobs)

    def _packed(self, knobs: Knobs) -> Panels:
        batch = self.contraction.rhs_batch
        source = stage_of(self.stored_rhs(knobs), {**batch, "n": self.n, **self.contraction.depth})
        tables = tuple(map(stage_of_table, self.contraction.tables))
        return dataclasses.replace(self.panels(knobs), source=source, batch=len(batch), tables=tables)

    def _vectors(self, knobs: Knobs) -> Sequence[int]:
        own, needed = self.instruction(knobs), max(ceil_div(self.n, self.lanes), 1)
        default = self._default_vectors(self.instructions[-1] if self.shared_layout else own, needed)
        if self.shared_layout:  # one tuned size may choose among the tiles that are good at every height
            alone = len(self.setting.points) == 1 and self.m > MAX_ROWS and len(self.instructions) == 1
            return distinct([default, *(v for v in (4, 3, 2) if alone and v <= needed and self._most_rows(v, own) > 3)])
        fitting = [v for v in (1, 2, 3, 4, 5, 6, 8) if v <= needed and self._most_rows(v, own) >= min(self.m, 3)]
        # One vector reloads x for every multiply-add, which pays only if all rows then fit in one tile.
        return distinct([default, *(v for v in fitting if v > 1 or self.m <= MAX_ROWS or needed <= 2)])

    def _default_vectors(self, instruction: Instruction, needed: int) -> int:
        def speed(vectors: int) -> float:
            rows, filled = self._most_rows(vectors, instruction), needed / (ceil_div(needed, vectors) * vectors)
            return float(filled / (1 + 0.3 * (rows + vectors) / (rows * vectors)))

        if instruction.tile_registers:
            return min(2, needed)
        m = self.contraction.axes["m"]
        if not isinstance(m, int) and (least_value(m) > MAX_ROWS or is_pixels(m)):  # it is tall
            return max((v for v in (4, 3, 2, 1) if v <= needed and self._most_rows(v, instruction) >= 3), key=speed)
        # Three vectors make a good tile at every height, with 16 registers and with 32.
        return 4 if needed == 4 and self.hardware.vector.registers == 32 else min(3, needed)

    def _most_rows(self, vectors: int, instruction: Instruction) -> int:
        """An instruction that does not add in place needs one more register."""
        most = instruction.most_rows(vectors, self.hardware, spare=1 + (instruction.cost > 1))
        limit = MAX_ROWS if self._even else _MOST_POINTERS
        return most if instruction.tile_registers else min(most, limit - limit % instruction.rows)

    def _rows(self, knobs: Knobs) -> Sequence[int]:
        own = self.instruction(knobs)
        most = min(self._most_rows(knobs["vectors"], own), ceil_div(self.m, own.rows) * own.rows)
        if self.m <= most:
            return [most] if most <= 4 else distinct(self._even_rows(most, own))
        lower = (most - fewer * own.rows for fewer in range(3))
        few = (
            [*self._even_rows(_L1_WAYS, own), _L1_WAYS - 1]
            if self.aliased and most > _L1_WAYS and own.rows == 1
            else []
        )
        return distinct([*self._even_rows(most, own), *(rows for rows in lower if 3 * rows >= 2 * most), *few])

    def _blocks(self, knobs: Knobs) -> list[tuple[int, int]]:
        threads, rows, panels, l2 = knobs["threads"], knobs["rows"], self.panels(knobs), self.hardware.l2
        most_tiles = max(l2 // (rows * 4 * min(max(self.k, 128), 256)), 1)
        # A task's sums must fit in L2.
        return [
            (block_m, block_n)
            for block_m in block_lengths(ceil_div(self.m, rows), threads, most_tiles, ceil_div(24, rows))
            for block_n in block_lengths(max(panels.count, 1), threads, l2 // (block_m * rows * panels.width * 4), 1)
        ]

    def _block_k(self, knobs: Knobs) -> Sequence[int]:
        """In steps of k0."""
        grid, chunk, hardware = self.grid(knobs), self.chunk(knobs), self.hardware
        chunks, terms = ceil_div(grid.chunks, grid.slices), chunk * self.inner
        panel_bytes, x_bytes = self.panels(knobs).width * self.item, knobs["block_m"] * knobs["rows"] * 4
        # What a block of k should fit: both operands in L2, or the reused one in L1.
        budgets = [hardware.l2 // (share * (panel_bytes + x_bytes)) for share in (1, 2)]
        if grid.block_m > 1:
            budgets.append(hardware.l1 * 3 // 4 // panel_bytes)
        if grid.block_n > 1 and grid.block_m > 1:
            budgets.append(hardware.l1 // 2 // (knobs["rows"] * 4))
        blocks = [ceil_div(chunks, max(budget // terms, ceil_div(2 * K_CHUNK, terms))) for budget in budgets]
        if chunks * terms * (panel_bytes + x_bytes * self.run // max(self.k, 1)) <= 4 * hardware.l2:
            blocks.append(1)
        return distinct(ceil_div(chunks, count) * chunk for count in blocks)

    def _inner(self, knobs: Knobs) -> Sequence[str]:
        return ["m", "n"] if knobs["block_m"] > 1 and knobs["block_n"] > 1 and self.contraction.source else ["m"]

    def _pack_x(self, knobs: Knobs) -> Sequence[int]:
        """Whether each task copies its part of the left side, which also computes, converts and pads it."""
        own, run = self.instruction(knobs), list(self.contraction.depth.values())[-1]
        in_words = own.depth == 1 or (self.k_stride == 1 and isinstance(run, int) and run % own.depth == 0)
        readable = self.k_stride is not None and self.contraction.lhs.dtype == own.operands and in_words
        if not readable or own.unsigned or own.tile_registers:
            return [1]
        return [0, 1] if knobs["block_n"] > 1 and knobs["rows"] > 1 else [0]

    def _unroll(self, knobs: Knobs) -> Sequence[int]:
        most = min(max(self.run, 1), 4 if self.instruction(knobs).steps == 1 else 2)
        return [count for count in (4, 2, 1) if count <= most]

    def _prefetch(self, knobs: Knobs) -> Sequence[str]:
        if self.bytes <= self.hardware.l1:
            return ["none"]
        one_run = len(self.contraction.depth) == 1
        whole = one_run and knobs["block_k"] >= self.k
        far = whole and not self.transposed and self.epilogue_bytes > self.hardware.l2 // 4 and self.m > MAX_ROWS
        if not self.contraction.source:
            return ["out", "none"] if far else ["none"]
        reused = knobs["block_m"] > 1 and knobs["inner"] == "m"
        kinds = ["panel", "both", "none"] if reused else ["none", "near", "far"]
        few_rows = self.m <= MAX_ROWS and knobs["rows"] <= 4 and self.instruction(knobs).rows == 1
        if not reused and one_run and few_rows and knobs["block_k"] >= 128:
            kinds.insert(0, "streams")
        # In a tall, narrow product it is x that comes from afar.
        if self.m > max(4 * self.n, 64) and whole and not knobs["pack_x"] and self.row_stride == self.k:
            kinds.append("x")
        if (
            self.m > MAX_ROWS
            and self.bytes > self.hardware.l2
            and self.row_stride is not None
            and not self.contraction.batch
        ):
            kinds.append("next")
        return [*kinds, "out"] if far and reused else kinds
