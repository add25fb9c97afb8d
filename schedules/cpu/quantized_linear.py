"""The CPU low-bit linear layer: x is prepared, then tasks go panel by panel, through runs of blocks of K,
to register tiles. The epilogue is taken from the TE definition."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.activations import Activations
from tilewright.schedules.cpu.decoders import Decoder
from tilewright.schedules.cpu.dots import DOTS
from tilewright.schedules.cpu.emit import Expr, Memory, entry_point, let, loop, minimum, opaque, tasks, when, zeros
from tilewright.schedules.cpu.epilogue import Epilogue
from tilewright.schedules.cpu.quantized_tile import Block, MicroKernel
from tilewright.schedules.definitions.linear import Contraction
from tilewright.schedules.definitions.quantized_linear import define
from tilewright.search_space.cpu.blocking import Strip, ceil_div
from tilewright.search_space.cpu.quantized_linear import QuantizedLinearSpace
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

        dot = DOTS[knobs["dot"]](panels.lanes, max(self.op.weight.codes.grid or [0]))
        self.x = Activations(panels, dot, m, memories["x"], self.weight)
        self.stream = _STREAMS.get(knobs["prefetch"])
        self.micro = MicroKernel(Decoder(panels, dot, space.hardware.isa), self.x, self.weight, self.stream)

        tuned = space.grid(knobs)
        self.tiles_per_task = tuned.tiles // tuned.parts_m
        self.grid = dataclasses.replace(tuned, tiles=opaque(ceil_div(m, self.rows)))
        self.one_run = knobs["block_k"] >= panels.blocks
        self.slot_size = self.rows * panels.width

    def emit(self) -> None:
        threads = self.knobs["threads"]
        with tasks(self.m, threads if self.tuned_m > 1 and self.tuned_m * self.op.k >= _PARALLEL_INPUTS else 1) as row:
            self.x.prepare(opaque(row))
        with tasks(let(self.grid.count), threads) as number:
            task = self.grid.task(number)
            self._task(*((opaque(a), opaque(b)) for a, b in (task.tiles, task.panels)))

    def _task(self, tiles: tuple[Expr, Expr], panels: tuple[Expr, Expr]) -> None:
        dtype = "int32" if self.op.exact else "float32"
        if self.one_run:
            totals = Memory.stack(dtype, self.slot_size)
        else:
            totals = Memory.workspace(dtype, self.grid.block_m * self.slot_size)
        decoded = None
        if self.knobs["decode"] == "tile":
            decoded = Memory.workspace("uint32", self.knobs["block_k"] * self._decoded_words(self.panels.width))

        with loop(*panels) as panel:
            for strip in self.panels.strips:
                inside = T.And(panel >= strip.first, panel < strip.first + strip.count)
                with when(len(self.panels.strips) == 1 or inside):
                    self._panel(strip, let((panel - strip.first) * strip.width + strip.offset), tiles, totals, decoded)

    def _decoded_words(self, width: int) -> int:
        return self.panels.block_units * self.x.unit_words * width

    def _panel(
        self, strip: Strip, column: Expr, tiles: tuple[Expr, Expr], totals: Memory, decoded: Memory | None
    ) -> None:
        length, lanes = self.knobs["block_k"], self.panels.lanes
        with loop(0, ceil_div(self.panels.blocks, length)) as number:
            first = 0 if self.one_run else let(number * length)
            stop = let(minimum(first + length, self.panels.blocks))
            for_blocks = functools.partial(self._for_blocks, strip, column, first, stop)

            def decoded_at(block: Block) -> Expr:
                return let((block.number - first) * self._decoded_words(strip.width))

            def decode(block: Block) -> None:
                assert decoded
                self._prefetch_scales(block)
                self.micro.decode(block, decoded, decoded_at(block))

            if decoded:
                for_blocks(decode)
            with loop(*tiles) as tile:
                place, row = let(tile - tiles[0]), let(tile * self.rows)
                slot = 0 if self.one_run else let(place * self.slot_size)
                height = self.rows if len(self._heights()) == 1 else let(minimum(self.m - row, self.rows))
                with when(first == 0):
                    for at in range(0, self.slot_size, lanes):
                        totals.store(slot + at, zeros(totals.dtype, lanes), lanes)

                def accumulate(count: int, block: Block) -> None:
                    if self.knobs["prefetch"] == "next":
                        self._prefetch_next(block, place, first, stop)
                    elif not decoded:
                        self._prefetch_scales(block)
                    # Edges run rarely, so they stay small: they build faster.
                    usual = (count, block.units) == (self.rows, self.panels.block_units) and strip.first == 0
                    self.micro.accumulate(
                        block,
                        decoded and (decoded, decoded_at(block)),
                        [(row + r) * self.x.stride for r in range(count)],
                        self.knobs["unroll"] if usual else min(self.knobs["unroll"], 4 if self._pairs_up else 1),
                        totals,
                        [slot + r * self.panels.width for r in range(count)],
                    )

                for count in self._heights():
                    with when(height == count):
                        for_blocks(functools.partial(accumulate, count))
                with when(stop == self.panels.blocks):
                    self.epilogue.finish(totals, slot, self.panels.width, row, height, column, strip.columns)

    @property
    def _pairs_up(self) -> bool:
        """Whether a pass of the inner loop ends in a widening step, which a short pass pays too often."""
        return bool(self.knobs["dot"] == "maddubs")

    def _heights(self) -> list[int]:
        """The row counts that a tile can have. Each gets its own code, so no edge computes in vain."""
        if self.op.dynamic:
            return list(range(self.rows, 0, -1))
        return [self.rows, self.m % self.rows] if self.m % self.rows else [self.rows]

    def _for_blocks(self, strip: Strip, column: Expr, first: Expr, stop: Expr, emit: Callable[[Block], None]) -> None:
        panels = self.panels

        def block(number: Expr, units: int) -> Block:
            codes_at = (column * panels.units + number * (panels.block_units * strip.width)) * panels.unit_bytes
            group = 0 if panels.groups == 1 else number // panels.blocks_per_group
            scales_at = (column * panels.groups + group * strip.width) * panels.group_bytes + panels.scales_at
            return Block(number, units, strip.width, let(codes_at), let(scales_at))

        last = panels.units_in(panels.last_block)
        whole = panels.blocks - (last != panels.block_units)
        with loop(first, minimum(stop, whole)) as number:
            emit(block(let(number), panels.block_units))
        if whole < panels.blocks:
            with when(stop == panels.blocks):
                emit(block(whole, last))

    def _prefetch_scales(self, block: Block) -> None:
        """Fetch those of the group whose codes are being fetched."""
        if self.stream:
            distance, level = self.stream
            size, codes = block.width * self.panels.group_bytes, block.width * self.panels.block * self.panels.bits / 8
            ahead = (int(distance / (codes * self.panels.blocks_per_group)) + 1) * size
            for offset in range(0, size, CACHE_LINE):
                self.weight.prefetch(block.scales_at + (ahead + offset), level)

    def _prefetch_next(self, block: Block, place: Expr, first: Expr, stop: Expr) -> None:
        """While a run of blocks serves all of the task's tiles, each tile fetches its share of the next."""
        panels = self.panels
        codes = panels.block_units * panels.unit_bytes * block.width
        for at, size in ((block.codes_at, codes), (block.scales_at, block.width * panels.group_bytes)):
            size = size if at is block.codes_at else ceil_div(size, panels.blocks_per_group)
            share = ceil_div(size, self.tiles_per_task)
            start = let(at + (stop - first) * size + place * share)
            for offset in range(0, share, CACHE_LINE):
                self.weight.prefetch(start + offset, 2)
