"""The knobs and the analytic model of a contraction whose right side is multiplied as it is stored."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

from tilewright.search_space.contraction import Contraction
from tilewright.search_space.cpu.blocking import K_CHUNK, MAX_ROWS, block_lengths, distinct
from tilewright.search_space.cpu.costs import (
    FAR_BYTES_PER_CYCLE,
    FMA_LATENCY,
    FMA_PER_CYCLE,
    L2_BYTES_PER_CYCLE,
    ROW_LOAD_CYCLES,
    TASK_CYCLES,
    TILE_CYCLES,
    USABLE_L2_SHARE,
    VECTOR_LOAD_CYCLES,
    grid_features,
    tile_features,
)
from tilewright.search_space.cpu.gemm.base import ContractionSpace
from tilewright.search_space.cpu.loops import transposable
from tilewright.search_space.cpu.steps import Setting, is_pixels, least_value
from tilewright.search_space.instructions import Instruction, instructions_for
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.ir.expressions import Expr, Size, apply, cast
from tilewright.search_space.ir.program import cost
from tilewright.search_space.layouts.panels import Panels
from tilewright.search_space.passes.constant_stages import stage_of, stage_of_table
from tilewright.search_space.passes.matching import is_in_memory
from tilewright.search_space.space import Cost, Knob, Knobs
from tilewright.search_space.specs import DTYPE_BYTES, FLOATS

# Where rows do not lie evenly apart, each has a pointer in a general register.
_MOST_POINTERS = 9
_L1_WAYS = 8
# The share of the weight's transfer time that arithmetic does not hide, by kind of prefetch.
_EXPOSED = {"none": 0.5, "near": 0.3, "far": 0.25, "panel": 0.2, "both": 0.22, "x": 0.5, "streams": 0.2, "next": 0.25}
_EXPOSED["out"] = _EXPOSED["panel"]
_LOOP_TURN_CYCLES = 0.3  # for each turn of the micro-kernel's loop
_TRANSPOSE_CYCLES = 4  # for each vector that is transposed in registers


class DenseSpace(ContractionSpace):
    """The space of a dense contraction.

    Its own knobs are:
        inner: The axis along which a task's innermost loop over tiles runs.
        pack_x: 1 if each task copies its part of the left side first.
        unroll: The steps of k in one turn of the micro-kernel's loop.
        prefetch: What the micro-kernel prefetches (see schedules/cpu/gemm/prefetch.py).

    Attributes:
        inner: The number of terms in each step of k0.
        run: The number of terms along the last axis of the sum.
        k_stride: The left side's stride along that axis, or None if the left side has to be computed.
        row_stride: The left side's stride along m if it is a plain matrix with contiguous rows, and else None.
        aliased: True if those rows are a multiple of 4 KiB apart, and so all fall into one set of L1.
        instructions: The instructions that can multiply the two sides.
        item: The bytes of one stored element of the right side.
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
        cycles = self.batch * self.m * self.n * self.k / (FMA_PER_CYCLE * self.lanes) + self.bytes / L2_BYTES_PER_CYCLE
        return [
            Knob("threads", lambda _: self.thread_counts(cycles, plenty=50)),
            Knob("dot", lambda _: [option.name for option in self.instructions if 4 * self.m > option.rows]),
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
    def extent(self) -> Size:
        return self.contraction.depth["k0"]

    def chunk(self, knobs: Knobs) -> int:
        depth, inner = self.instruction(knobs).depth, math.prod(list(self.contraction.depth.values())[1:])
        if inner == 1:
            return max(K_CHUNK, depth)
        return depth // math.gcd(depth, inner) if isinstance(inner, int) else depth

    def panels(self, knobs: Knobs) -> Panels:
        dot = self.instruction(knobs)
        align = max(option.depth for option in self.instructions) if self.shared_layout else dot.depth
        plain = self.contraction.source and self.row_stride is not None and dot.accumulator == "float32"
        edge = "dots" if plain and align == dot.packing else "narrow"
        return self._panels(
            knobs["vectors"], dot.packing, align, edge if isinstance(self.contraction.axes["n"], int) else "padded"
        )

    def stored_rhs(self, knobs: Knobs) -> Expr:
        """Return an element of a panel.

        A constant is widened only as it is loaded, since fetching it may decide the time.
        """
        rhs, instruction = self.contraction.rhs, self.instruction(knobs)
        if instruction.accumulator == "int32":
            return apply("xor", rhs, -128) if instruction.unsigned else rhs
        return rhs if self.contraction.source and rhs.dtype in FLOATS else cast(rhs, instruction.operands)

    def cost(self, knobs: Knobs) -> Cost:
        return _analyse(self, knobs)

    def _packed(self, knobs: Knobs) -> Panels:
        """Return the right side's packed layout, with the constant stage that computes its values."""
        batch = self.contraction.rhs_batch
        source = stage_of(self.stored_rhs(knobs), {**batch, "n": self.n, **self.contraction.depth})
        tables = tuple(map(stage_of_table, self.contraction.tables))
        return dataclasses.replace(self.panels(knobs), source=source, batch=len(batch), tables=tables)

    def _vectors(self, knobs: Knobs) -> Sequence[int]:
        """Return the choices for a tile's width in vectors, with the default first."""
        dot, needed = self.instruction(knobs), max(ceil_div(self.n, self.lanes), 1)
        default = self._default_vectors(self.instructions[-1] if self.shared_layout else dot, needed)
        if self.shared_layout:  # one tuned size may choose among the tiles that are good at every height
            alone = len(self.setting.points) == 1 and self.m > MAX_ROWS and len(self.instructions) == 1
            return distinct([default, *(v for v in (4, 3, 2) if alone and v <= needed and self._most_rows(v, dot) > 3)])
        fitting = [v for v in (1, 2, 3, 4, 5, 6, 8) if v <= needed and self._most_rows(v, dot) >= min(self.m, 3)]
        # One vector reloads x for every multiply-add, which pays only if all rows then fit in one tile.
        return distinct([default, *(v for v in fitting if v > 1 or self.m <= MAX_ROWS or needed <= 2)])

    def _default_vectors(self, instruction: Instruction, needed: int) -> int:
        """Return the default width of a tile in vectors, where `needed` vectors would cover all of n."""

        def speed(vectors: int) -> float:
            """Estimate a tile's relative speed from the share of its vectors that n fills and its loads per product."""
            rows, filled = self._most_rows(vectors, instruction), needed / (ceil_div(needed, vectors) * vectors)
            # The 0.3 is the time of a load, relative to that of a multiply-add.
            return float(filled / (1 + 0.3 * (rows + vectors) / (rows * vectors)))

        if instruction.tile_registers:
            return min(2, needed)
        m = self.contraction.axes["m"]
        if not isinstance(m, int) and (least_value(m) > MAX_ROWS or is_pixels(m)):  # the product is tall
            return max((v for v in (4, 3, 2, 1) if v <= needed and self._most_rows(v, instruction) >= 3), key=speed)
        # Three vectors make a good tile at every height, with 16 registers and with 32.
        return 4 if needed == 4 and self.hardware.vector.registers == 32 else min(3, needed)

    def _most_rows(self, vectors: int, instruction: Instruction) -> int:
        """Return the greatest height of a tile. An instruction that does not add in place needs one more register."""
        most = instruction.most_rows(vectors, self.hardware, spare=2 if instruction.cost > 1 else 1)
        limit = MAX_ROWS if self._even else _MOST_POINTERS
        return most if instruction.tile_registers else min(most, limit - limit % instruction.rows)

    def _rows(self, knobs: Knobs) -> Sequence[int]:
        """Return the choices for a tile's height, which are near the most rows that the registers hold."""
        dot = self.instruction(knobs)
        most = min(self._most_rows(knobs["vectors"], dot), ceil_div(self.m, dot.rows) * dot.rows)
        if self.m <= most:
            return [most] if most <= 4 else distinct(self._even_rows(most, dot))
        lower = (most - fewer * dot.rows for fewer in range(3))
        few = []  # heights whose rows fit the ways of one set of L1
        if self.aliased and most > _L1_WAYS and dot.rows == 1:
            few = [*self._even_rows(_L1_WAYS, dot), _L1_WAYS - 1]
        return distinct([*self._even_rows(most, dot), *(rows for rows in lower if 3 * rows >= 2 * most), *few])

    def _blocks(self, knobs: Knobs) -> list[tuple[int, int]]:
        """Return the choices for a task's size, as pairs of a number of tiles along m and of panels along n."""
        threads, rows, panels, l2 = knobs["threads"], knobs["rows"], self.panels(knobs), self.hardware.l2
        most_tiles = max(l2 // (rows * 4 * min(max(self.k, 128), 256)), 1)
        # A task's sums must fit in L2.
        return [
            (block_m, block_n)
            for block_m in block_lengths(ceil_div(self.m, rows), threads, most_tiles, ceil_div(24, rows))
            for block_n in block_lengths(max(panels.count, 1), threads, l2 // (block_m * rows * panels.width * 4), 1)
        ]

    def _block_k(self, knobs: Knobs) -> Sequence[int]:
        """Return the lengths of a block of k, in steps of k0."""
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
        """Return the choices for whether each task copies its part of the left side.

        The copy also computes, converts and pads that side.
        """
        dot, run = self.instruction(knobs), list(self.contraction.depth.values())[-1]
        in_words = dot.depth == 1 or (self.k_stride == 1 and isinstance(run, int) and run % dot.depth == 0)
        readable = self.k_stride is not None and self.contraction.lhs.dtype == dot.operands and in_words
        if not readable or dot.unsigned or dot.tile_registers:
            return [1]
        return [0, 1] if knobs["block_n"] > 1 and knobs["rows"] > 1 else [0]

    def _unroll(self, knobs: Knobs) -> Sequence[int]:
        most = min(max(self.run, 1), 4 if self.instruction(knobs).steps == 1 else 2)
        return [count for count in (4, 2, 1) if count <= most]

    def _prefetch(self, knobs: Knobs) -> Sequence[str]:
        """Return the kinds of prefetching that may pay with these knobs, with the default first."""
        if self.bytes <= self.hardware.l1:
            return ["none"]
        one_run = len(self.contraction.depth) == 1
        k_is_one_block = one_run and knobs["block_k"] >= self.k
        epilogue_misses_cache = (
            k_is_one_block and not self.transposed and self.epilogue_bytes > self.hardware.l2 // 4 and self.m > MAX_ROWS
        )
        if not self.contraction.source:
            return ["out", "none"] if epilogue_misses_cache else ["none"]
        reused = knobs["block_m"] > 1 and knobs["inner"] == "m"
        kinds = ["panel", "both", "none"] if reused else ["none", "near", "far"]
        few_rows = self.m <= MAX_ROWS and knobs["rows"] <= 4 and self.instruction(knobs).rows == 1
        if not reused and one_run and few_rows and knobs["block_k"] >= 128:
            kinds.insert(0, "streams")
        # In a tall, narrow product it is x that comes from afar.
        if self.m > max(4 * self.n, 64) and k_is_one_block and not knobs["pack_x"] and self.row_stride == self.k:
            kinds.append("x")
        if (
            self.m > MAX_ROWS
            and self.bytes > self.hardware.l2
            and self.row_stride is not None
            and not self.contraction.batch
        ):
            kinds.append("next")
        return [*kinds, "out"] if epilogue_misses_cache and reused else kinds


def _analyse(space: DenseSpace, knobs: Knobs) -> Cost:
    """Model a candidate's time, which orders candidates before any is measured.

    The model's terms, taken relative to the hardware, are the features of the learned model.
    """
    hardware, panels, grid, product = space.hardware, space.panels(knobs), space.grid(knobs), space.contraction
    rows, vectors, threads = knobs["rows"], knobs["vectors"], knobs["threads"]
    m, k, item, batch = space.m, max(space.k, 1), space.item, space.batch
    depth = min(knobs["block_k"] * space.inner, k)
    k_blocks = grid.slices * ceil_div(ceil_div(grid.chunks, grid.slices) * space.chunk(knobs), knobs["block_k"])
    block_rows, unshared = min(grid.block_m * rows, m), 1 if knobs["pack_x"] else max(space.run, 1) / k
    panel_bytes, x_bytes = depth * panels.width * item, block_rows * max(depth * unshared, min(depth, space.run)) * 4
    # What must stay in L2 while a task runs: the operand that is swept again, and the other's panel.
    swept = x_bytes + 2 * panel_bytes if knobs["inner"] == "m" else panel_bytes * grid.block_n + rows * depth * 4

    compute = _compute_cycles(space, knobs, k_blocks)
    # Rows that share one set of L1 slow a tile a little when they nearly fill its 8 ways, and much beyond that.
    aliased = space.aliased and not knobs["pack_x"] and rows > 6
    compute *= (1.05 if rows <= 8 else 1.3) if aliased else 1.0
    # With a short k the output's stores count, and more than eight rows at a time evict each other.
    compute = batch * (compute + m * space.n / panels.lanes * (1 + 2 / vectors) * (2 if rows > 8 else 1))
    finishing = (
        batch
        * m
        * space.n
        / panels.lanes
        * (_cost(product.epilogue) / 2 + (_TRANSPOSE_CYCLES if space.transposed else 0))
    )
    last = list(product.depth)[-1]
    packing = (
        knobs["pack_x"] * batch * grid.parts_n * m * k / panels.lanes * _copying(product.lhs, last, "m", space.lanes)
    )
    if not product.source:
        packing += batch * grid.parts_m * panels.elements / panels.lanes * _copying(product.rhs, "n", last, space.lanes)

    resident, x_row = hardware.l2 * USABLE_L2_SHARE, max(space.run, 1) * 4
    x_stays = m * x_row + 2 * panel_bytes < resident or (
        knobs["outer"] == "m" and block_rows * x_row / grid.slices + 2 * panel_bytes < resident
    )
    weight_stays = panels.elements * item + x_bytes < resident or (
        knobs["outer"] == "n" and grid.block_n * panels.width * k * item / grid.slices + x_bytes < resident
    )
    sharing = ceil_div(threads, batch)  # the threads that work on one product
    x_reads = min(grid.parts_n, max(sharing / grid.parts_m, 1)) if x_stays else grid.parts_n
    weight_reads = min(grid.parts_m, max(sharing / grid.parts_n, 1)) if weight_stays else grid.parts_m
    if swept > resident:
        x_reads, weight_reads = (grid.panels, weight_reads) if knobs["inner"] == "m" else (x_reads, grid.tiles)
    x_far = x_reads * space.lhs_bytes / FAR_BYTES_PER_CYCLE
    weight_far = weight_reads * batch * panels.elements * item / FAR_BYTES_PER_CYCLE

    exposed = _EXPOSED[knobs["prefetch"]] * min(weight_far, compute)
    # These factors are the share of x's transfer time that arithmetic does not hide.
    exposed += {"x": 0.1, "next": 0.2}.get(knobs["prefetch"], 0.3) * x_far
    if knobs["prefetch"] in ("panel", "both", "next", "out"):
        # Nothing fetches a thread's first panel, and a task of few tiles fetches the next in a burst.
        exposed += threads * panel_bytes / FAR_BYTES_PER_CYCLE + 0.5 * min(weight_far, compute) / grid.block_m**2
    elif knobs["prefetch"] in ("near", "far"):
        exposed += 0.05 * weight_far  # where memory is the limit, prefetches only take up its queues
    work = max(compute + finishing, weight_far) + exposed + packing + grid.count * TASK_CYCLES
    cycles, imbalance = space.span(work, knobs)

    features = {
        "compute_share": compute / work,
        "exposed_share": exposed / work,
        "packing_share": packing / work,
        "finishing_share": finishing / work,
        "x_far_share": x_far / work,
        "weight_far_share": weight_far / work,
        "imbalance": imbalance,
        **tile_features(m, rows, vectors, hardware),
        **grid_features(grid, threads, block_rows, vectors),
        "panel_over_l1": panel_bytes / hardware.l1,
        "x_block_over_l2": x_bytes / hardware.l2,
        "x_tile_over_l1": rows * depth * 4 / hardware.l1,
        "swept_over_l2": swept / hardware.l2,
        "output_to_l2": space.epilogue_bytes / hardware.l2,
        "x_reads": x_reads,
        "weight_reads": weight_reads,
        "depth": depth,
        "k_blocks": k_blocks,
        "aliased": aliased,
        "item": item,
        "batch": batch,
        "window": k / max(space.run, 1),
        "staged": not product.source,
        "transposed": space.transposed,
        "unrolled": rows * vectors * knobs["unroll"],
        "inner_m": knobs["inner"] == "m",
        **{name: knobs[name] for name in ("slices", "pack_x", "unroll")},
        **{f"prefetch_{kind}": knobs["prefetch"] == kind for kind in _EXPOSED},
    }
    return Cost("dense", cycles, features)


_cost = functools.lru_cache(maxsize=256)(cost)


@functools.lru_cache(maxsize=256)
def _copying(value: Expr, along: str, across: str, lanes: int) -> float:
    """Estimate the cycles that staging one vector of a side takes."""
    loads = 0
    for read in accesses([value]):
        if transposable(read, along, across):
            loads += _TRANSPOSE_CYCLES
        else:
            loads += 1 if stride(read.offset, along) in (0, 1) else lanes
    return 1 + loads + cost(value) / 2


def _compute_cycles(space: DenseSpace, knobs: Knobs, k_blocks: int) -> float:
    """Estimate the time of all tiles of one product on one core, with their operands in L2."""
    m, k, panels, instruction = space.m, max(space.k, 1), space.panels(knobs), space.instruction(knobs)
    full, tail = divmod(m, knobs["rows"])
    runs = 0 if knobs["pack_x"] or space.inner == 1 else k / space.run
    cycles = 0.0
    for strip in panels.strips:
        if strip.along_k:
            # Each result is a dot product, whose lanes take 8 cycles to add up after each block of k.
            cycles += m * strip.columns * (k / panels.lanes + 8 * k_blocks)
            continue
        vectors = strip.width // panels.lanes
        for rows, tiles in ((knobs["rows"], full), (tail, 1 if tail else 0)):
            loads = ceil_div(rows, instruction.rows)
            # One step of k is limited by its multiply-adds, its loads, their latency, or the panel's way from L2.
            step = max(
                loads * instruction.rows * vectors * instruction.cost / FMA_PER_CYCLE,
                (loads + vectors) / 2,
                FMA_LATENCY / knobs["unroll"] / instruction.steps,
                vectors * panels.lanes * 4 / L2_BYTES_PER_CYCLE,
            )
            step += ROW_LOAD_CYCLES * loads + VECTOR_LOAD_CYCLES * vectors + _LOOP_TURN_CYCLES / knobs["unroll"]
            # Each visit to a tile costs a cycle for each vector of sums. Where x is read in place in several runs, it
            # also costs 5 cycles for each row, and each run costs 4.
            ends = k_blocks * (TILE_CYCLES + rows * vectors + (5 * rows if runs else 0)) + 4 * runs
            cycles += strip.count * tiles * (step * k / panels.packing + ends)
    return cycles
