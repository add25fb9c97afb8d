"""The CPU low-bit linear layer: x is prepared, then tasks go panel by panel, through runs of blocks of K,
to register tiles. The epilogue is taken from the TE definition."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.activations import Activations
from tilewright.schedules.cpu.decoders import Decoder
from tilewright.schedules.cpu.dots import DOTS
from tilewright.schedules.cpu.emit import Expr, Memory, entry_point, let, loop, minimum, opaque, tasks, when, zeros
from tilewright.schedules.cpu.epilogue import Epilogue
from tilewright.schedules.cpu.microkernel import Operand
from tilewright.schedules.cpu.quantized_tile import Block, MicroKernel
from tilewright.schedules.definitions.linear import Contraction
from tilewright.schedules.definitions.quantized_linear import define
from tilewright.search_space.cpu.blocking import Strip, ceil_div
from tilewright.search_space.cpu.quantized_linear import QuantizedLinearSpace
from tilewright.search_space.cpu.quantized_linear_cost import totals_fit
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.space import Knobs

# How far ahead of the loads a streaming prefetch runs, in bytes, and the cache level that it fills.
_STREAMS = {"close": (2048, 1), "near": (4096, 2), "far": (16384, 2)}
# Fewer inputs than this are prepared faster than a second thread wakes.
_PARALLEL_INPUTS = 1 << 15


def schedule(space: QuantizedLinearSpace, knobs: Knobs) -> Any:
    """The candidate as a PrimFunc."""
    op, definition = space.op, define(space.op)
    m = definition.product.shape[0] if op.dynamic else op.sizes[0]
    with IRBuilder() as builder, T.prim_func(), entry_point(op, m, {"weight": space.panels(knobs).bytes}) as memories:
        if op.sizes == (0,):
            T.evaluate(0)
        else:
            _Kernel(space, knobs, m, definition, memories).emit()
    return builder.get()


@dataclass(frozen=True)
class _Run:
    """The blocks of K from `first` to `stop` of one panel, which all tiles of a task use before the next."""

    strip: Strip
    column: Expr
    first: Expr
    stop: Expr
    decoded: Memory | None


class _Kernel:
    def __init__(
        self,
        space: QuantizedLinearSpace,
        knobs: Knobs,
        m: Expr,
        definition: Contraction,
        memories: Mapping[str, Memory],
    ) -> None:
        self.op, self.m, self.tuned_m, self.knobs = space.op, m, space.m, knobs
        self.rows: int = knobs["rows"]
        self.panels = panels = space.panels(knobs)
        self.weight = memories["weight"]
        self.epilogue = Epilogue(definition, memories, False, panels.lanes)

        dot = DOTS[knobs["dot"]](space.hardware.isa, panels.lanes, max(self.op.weight.codes.grid or [0]))
        self.x = Activations(panels, dot, m, memories["x"], self.weight)
        self.stream = _STREAMS.get(knobs["prefetch"])
        self.micro = MicroKernel(Decoder(panels, dot), self.x, self.weight, self.stream)

        tuned = space.grid(knobs)
        self.tiles_per_task = tuned.tiles // tuned.parts_m
        self.grid = dataclasses.replace(tuned, tiles=opaque(ceil_div(m, self.rows)))
        self.slot_size = self.rows * panels.width
        # Left to itself, LLVM would hold totals that do not fit in registers, and spill the sums instead.
        self.totals_in_memory = not totals_fit(knobs, space.hardware)

    def emit(self) -> None:
        threads = self.knobs["threads"]
        with tasks(self.m, threads if self.tuned_m > 1 and self.tuned_m * self.op.k >= _PARALLEL_INPUTS else 1) as row:
            self.x.prepare(opaque(row))
        with self.x.dot.declare(), tasks(let(self.grid.count), threads) as number:
            task = self.grid.task(number)
            self._task(*((opaque(a), opaque(b)) for a, b in (task.tiles, task.panels)))

    def _task(self, tiles: tuple[Expr, Expr], panels: tuple[Expr, Expr]) -> None:
        length, width = self.knobs["block_k"], self.panels.width
        runs, dtype = ceil_div(self.panels.blocks, length), "int32" if self.op.exact else "float32"
        totals = Memory.stack(dtype, self.slot_size, volatile=self.totals_in_memory)
        between_runs = Memory.workspace(dtype, self.grid.block_m * self.slot_size) if runs > 1 else None
        in_tiles = self.knobs["decode"] == "tile"
        decoded = Memory.workspace("uint32", length * self._decoded_words(width)) if in_tiles else None

        with loop(*panels) as panel:
            for strip in self.panels.strips:
                inside = T.And(panel >= strip.first, panel < strip.first + strip.count)
                with when(len(self.panels.strips) == 1 or inside), loop(0, runs) as number:
                    first = let(number * length) if runs > 1 else 0
                    column = let((panel - strip.first) * strip.width + strip.offset)
                    run = _Run(strip, column, first, let(minimum(first + length, self.panels.blocks)), decoded)
                    if in_tiles:
                        self._for_blocks(run, functools.partial(self._decode, run))
                    with loop(*tiles) as tile:
                        self._tile(run, let(tile * self.rows), let(tile - tiles[0]), totals, between_runs)

    def _decoded_words(self, width: int) -> int:
        return self.panels.block_units * self.x.unit_words * width

    def _decoded(self, run: _Run, block: Block) -> Operand | None:
        size = self._decoded_words(block.width)
        return Operand(run.decoded, let((block.number - run.first) * size), block.width) if run.decoded else None

    def _decode(self, run: _Run, block: Block) -> None:
        self._prefetch_scales(block)
        target = self._decoded(run, block)
        assert target
        self.micro.decode(block, target)

    def _tile(self, run: _Run, row: Expr, place: Expr, totals: Memory, between_runs: Memory | None) -> None:
        """`place` is the tile's number within its task."""
        panels, lanes, cells = self.panels, self.panels.lanes, range(0, self.slot_size, self.panels.lanes)
        height = self.rows if len(self._heights()) == 1 else let(minimum(self.m - row, self.rows))
        with when(run.first == 0):
            for at in cells:
                totals.store(at, zeros(totals.dtype, lanes), lanes)
        if between_runs:
            with when(run.first != 0):
                for at in cells:
                    totals.store(at, between_runs.load(place * self.slot_size + at, lanes), lanes)

        def accumulate(count: int, block: Block) -> None:
            if self.knobs["prefetch"] == "next":
                self._prefetch_next(run, block, place)
            elif not run.decoded:
                self._prefetch_scales(block)
            unroll = self.knobs["unroll"]
            if (count, block.units, run.strip.first) != (self.rows, panels.block_units, 0):
                # Edges stay small, to build faster. `maddubs` widens its sums once a pass, so it needs more.
                unroll = min(unroll, 4 if self.knobs["dot"] == "maddubs" else 1)
            self.micro.accumulate(block, self._decoded(run, block), row, count, unroll, totals)

        for count in self._heights():
            with when(height == count):
                self._for_blocks(run, functools.partial(accumulate, count))
        with when(run.stop == panels.blocks):
            self.epilogue.finish(totals, 0, panels.width, row, height, run.column, run.strip.columns)
        if between_runs:
            with when(run.stop != panels.blocks):
                for at in cells:
                    between_runs.store(place * self.slot_size + at, totals.load(at, lanes), lanes)

    def _heights(self) -> list[int]:
        """The row counts that a tile can have. Each gets its own code, so no edge computes in vain."""
        if self.op.dynamic:
            return list(range(self.rows, 0, -1))
        return [self.rows, self.m % self.rows] if self.m % self.rows else [self.rows]

    def _for_blocks(self, run: _Run, emit: Callable[[Block], None]) -> None:
        panels, strip, column = self.panels, run.strip, run.column

        def block(number: Expr, units: int) -> Block:
            codes_at = (column * panels.units + number * (panels.block_units * strip.width)) * panels.unit_bytes
            group = 0 if panels.groups == 1 else number // panels.blocks_per_group
            scales_at = (column * panels.groups + group * strip.width) * panels.group_bytes + panels.scales_at
            return Block(number, units, strip.width, let(codes_at), let(scales_at))

        last = panels.units_in(panels.last_block)
        whole = panels.blocks - (last != panels.block_units)
        with loop(run.first, minimum(run.stop, whole)) as number:
            emit(block(let(number), panels.block_units))
        if whole < panels.blocks:
            with when(run.stop == panels.blocks):
                emit(block(whole, last))

    def _prefetch_scales(self, block: Block) -> None:
        """Fetch those of the group whose codes are being fetched."""
        if self.stream:
            distance, level = self.stream
            size, codes = block.width * self.panels.group_bytes, block.width * self.panels.block * self.panels.bits / 8
            ahead = (int(distance / (codes * self.panels.blocks_per_group)) + 1) * size
            for offset in range(0, size, CACHE_LINE):
                self.weight.prefetch(block.scales_at + (ahead + offset), level)

    def _prefetch_next(self, run: _Run, block: Block, place: Expr) -> None:
        """While a run of blocks serves all of the task's tiles, each tile fetches its share of the next."""
        panels = self.panels
        codes = panels.block_units * panels.unit_bytes * block.width
        scales = ceil_div(block.width * panels.group_bytes, panels.blocks_per_group)
        for at, size in ((block.codes_at, codes), (block.scales_at, scales)):
            share = ceil_div(size, self.tiles_per_task)
            start = let(at + (run.stop - run.first) * size + place * share)
            for offset in range(0, share, CACHE_LINE):
                self.weight.prefetch(start + offset, 2)
