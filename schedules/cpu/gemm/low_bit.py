"""The low-bit micro-kernel.

x is prepared once. Tasks then go panel by panel. For each block of k that has its own scales, a tile's sums are scaled
and added to its totals.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    bits_as,
    let,
    like,
    loop,
    minimum,
    opaque,
    tasks,
    vector_type,
    when,
    widen,
    zeros,
)
from tilewright.schedules.cpu.gemm import lookup
from tilewright.schedules.cpu.gemm.activations import Activations, BlockStatistics
from tilewright.schedules.cpu.gemm.decoders import WeightDecoder, with_factors
from tilewright.schedules.cpu.gemm.microkernel import Cells, Microkernel, Position
from tilewright.schedules.cpu.gemm.tiles import LhsRows, RegisterTile, Rhs, RhsPanel
from tilewright.schedules.cpu.loops.values import Scope
from tilewright.search_space.cpu.gemm.low_bit import LowBitSpace
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.instructions import LOOKUP, MADDUBS
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.space import Knobs
from tilewright.search_space.specs import DTYPE_BYTES

# How far ahead of the loads a streaming prefetch runs, in bytes, and the cache level that it fills.
_STREAMS = {"close": (2048, 1), "near": (4096, 2), "far": (16384, 2)}
# Fewer inputs than this are prepared faster than a second thread wakes.
_PARALLEL_INPUTS = 1 << 15


@dataclass(frozen=True)
class _Block:
    """A block of k in one panel, or one `part` of it if the weight has subgroups."""

    number: TirExpr
    units: int  # its length, in units of packed codes
    width: int  # the panel's number of columns
    codes_at: TirExpr  # byte offsets into the packed weight
    scales_at: TirExpr
    within: TirExpr  # the block's number within its group
    part: int = 0


@dataclass(frozen=True)
class _Decoding:
    """A right side that is decoded in registers."""

    steps: int
    run: Callable[[TirExpr, int], Iterator[Sequence[TirExpr]]]

    def __call__(self, first: TirExpr, count: int) -> Iterator[Sequence[TirExpr]]:
        return self.run(first, count)


class LowBitMicrokernel(Microkernel):
    """The micro-kernel for a weight that it decodes from its codes."""

    order = "nkm"

    def __init__(self, scope: Scope, space: LowBitSpace, knobs: Knobs) -> None:
        super().__init__(scope, space, knobs)
        assert space.contraction.source
        self.space, self.panels = space, space.panels(knobs)
        self.weight = scope.memories[space.contraction.source.buffer]
        self.multiplier = dataclasses.replace(self.multiplier, largest_code=max(space.weight.codes.grid or [0]))
        self.decoder, self.stream = WeightDecoder(self.panels, self.multiplier), _STREAMS.get(knobs["prefetch"])
        self.in_tiles = knobs["decode"] == "tile"
        # A matrix instruction reads whole tiles of rows.
        self.x = Activations(space, self.decoder, let(self.m + (self.instruction.rows - 1)), scope)

    def prepare(self, scope: Scope) -> None:
        large = self.space.m > 1 and self.space.m * self.space.k >= _PARALLEL_INPUTS
        with tasks(self.m, self.knobs["threads"] if large else 1) as row:
            self.x.prepare(opaque(row))

    def scratch(self, scope: Scope) -> Scope:
        words = self.knobs["block_k"] * self.panels.block_units * self.x.unit_words * self.width
        return scope.having(decoded=Memory.workspace("uint32", words)) if self.in_tiles else scope

    def stage_rhs(self, at: Position) -> None:
        """Decode a run of a panel's blocks into the task's buffer, if the knob `decode` says so."""
        if not self.in_tiles:
            return
        for block in self._blocks(at):
            self._prefetch_scales(block)
            for part in self._parts(block):
                target, codes = self._decoded(at, part), self._from_codes(part)
                with loop(0, self._steps(part) // codes.steps) as unit:
                    start = let(target.start + unit * (codes.steps * block.width))
                    for number, operand in enumerate(itertools.chain.from_iterable(codes(unit, 1))):
                        target.memory.store(start + number * self.lanes, operand, self.lanes)

    def multiply(self, at: Position) -> Iterator[Cells]:
        """Emit a tile's loop over the layout's blocks, and yield its totals."""
        dtype, lanes, row = self.contraction.accumulator, self.lanes, let(at.tile * self.rows)
        for height in self.heights(at):
            # Left to itself, LLVM would hold totals that do not fit in registers, and spill the sums instead.
            totals = Memory.stack(dtype, height * self.width, volatile=not self.space.totals_fit(self.knobs))
            cells = [r * self.width + column for r in range(height) for column in range(0, at.strip.width, lanes)]
            for cell in cells:
                totals.store(cell, zeros(dtype, lanes), lanes)
            for block in self._blocks(at):
                if self.knobs["prefetch"] == "next":
                    self._prefetch_next(at, block)
                elif not self.in_tiles:
                    self._prefetch_scales(block)
                for part in self._parts(block):
                    self._add_part(at, part, row, height, totals)
            yield [(cell, totals.load(cell, lanes)) for cell in cells]

    def _parts(self, block: _Block) -> list[_Block]:
        return [dataclasses.replace(block, part=part) for part in range(self.panels.parts)]

    def _steps(self, part: _Block) -> int:
        return part.units * self.x.unit_words // self.panels.parts

    def _add_part(self, at: Position, part: _Block, row: TirExpr, height: int, totals: Memory) -> None:
        """Emit the sums of one part of a block for `height` rows, and add them to `totals` with scale and zero."""
        lanes, statistics = self.lanes, self.x.statistics(row, part.number, part.part, height)
        sums = self._block_sums(at, part, row, statistics)
        for v in range(part.width // lanes):
            scale, zero = self._scale_and_zero(part, v)
            for r, row_statistics in enumerate(statistics):
                cell = r * self.width + v * lanes
                totals.store(
                    cell, self._added(totals.load(cell, lanes), sums[r][v], scale, zero, row_statistics), lanes
                )

    def _blocks(self, at: Position) -> Iterator[_Block]:
        """Emit the loop over the whole blocks from `at.start` to `at.stop`, and then a shorter last block, if any."""
        panels, strip, column = self.panels, at.strip, at.column

        def block(number: TirExpr, units: int) -> _Block:
            codes_at = (column * panels.units + number * (panels.block_units * strip.width)) * panels.unit_bytes
            group = 0 if panels.groups == 1 else number // panels.blocks_per_group
            scales_at = (column * panels.groups + group * strip.width) * panels.group_bytes + panels.scales_at
            return _Block(
                number, units, strip.width, let(codes_at), let(scales_at), number - group * panels.blocks_per_group
            )

        last = panels.units_in(panels.last_block)
        whole = panels.blocks if last == panels.block_units else panels.blocks - 1
        with loop(at.start, minimum(at.stop, whole)) as number:
            yield block(let(number), panels.block_units)
        if whole < panels.blocks:
            with when(at.stop == panels.blocks):
                yield block(whole, last)

    def _block_sums(
        self, at: Position, block: _Block, row: TirExpr, rows: Sequence[BlockStatistics]
    ) -> list[list[TirExpr]]:
        """Return a tile's unscaled sums over one block, by row and vector."""
        first = self.x.values_at(row, block.number) + block.part * self._steps(block)
        vectors = block.width // self.lanes
        lhs = LhsRows(self.x.words, [first + r * self.x.stride for r in range(len(rows))], 1)
        if self.instruction is LOOKUP:
            codes = self._registers(block, 4 * self.lanes)
            sums = lookup.block_sums(self.panels, self.multiplier, lhs, vectors, block.units, codes)
            return [
                [cell + row_statistics.start for cell in cells]
                for row_statistics, cells in zip(rows, sums, strict=True)
            ]
        unroll = self.knobs["unroll"]
        if len(rows) < min(self.rows, self.space.m) or block.units < self.panels.block_units or at.strip.first:
            # Edges stay small, to build faster. `maddubs` widens its sums once a pass, so it needs more.
            unroll = min(unroll, 4 if self.instruction is MADDUBS else 1)
        shifted = self.space.integers and self.decoder.shift != self.space.weight.codes.offset
        starts = [row_statistics.start for row_statistics in rows] if shifted else []
        rhs: Rhs = self._decoded(at, block) if self.in_tiles else self._from_codes(block)
        units = self._steps(block) // rhs.steps
        if self.instruction.rows > 1:
            tile = RegisterTile.of(self.multiplier, len(rows), vectors, min(unroll, units), starts)
        else:
            tile = RegisterTile(self.multiplier, len(rows), vectors, min(unroll, units), starts=starts)
        tile.add(lhs, rhs, units)
        return tile.sums()

    def _decoded(self, at: Position, block: _Block) -> RhsPanel:
        """Return the block's decoded operands, which all tiles of the task read."""
        before = (block.number - at.start) * (self.panels.block_units * self.x.unit_words)
        start = let((before + block.part * self._steps(block)) * block.width)
        steps = min(self.x.unit_words, self._steps(block)) if self.instruction.rows == 1 else self.instruction.steps
        return RhsPanel(at.scope.memories["decoded"], start, block.width, block.width // self.lanes, "uint32", steps)

    def _registers(self, block: _Block, size: int) -> Callable[[TirExpr], Callable[[int, int], TirExpr]]:
        """Return a function that opens a run of units, whose bytes are then loaded `size` at a time."""
        unit_bytes = self.panels.unit_bytes * block.width
        dtype = "uint16" if self.panels.run == 2 else "uint32"

        def open_run(first: TirExpr) -> Callable[[int, int], TirExpr]:
            at = let(block.codes_at + first * unit_bytes)

            def load(unit: int, number: int) -> TirExpr:
                offset = unit * unit_bytes + number * size
                if self.stream and offset % CACHE_LINE < size and block.part == self.panels.parts - 1:
                    self.weight.prefetch(at + (offset + self.stream[0]), self.stream[1])
                return let(bits_as(dtype, self.weight.load(at + offset, size)))

            return load

        return open_run

    def _from_codes(self, block: _Block) -> _Decoding:
        """Return the block as a right side that is decoded from its codes as it is used."""
        panels, integers = self.panels, self.space.integers
        vectors, open_run = block.width // self.lanes, self._registers(block, panels.run * self.lanes)
        factors = [(None, None) if integers else self._scale_and_zero(block, v) for v in range(vectors)]

        def operands(words: list[TirExpr], scale: TirExpr, zero: TirExpr) -> Iterator[TirExpr]:
            if integers:
                yield from self.decoder.integers(words)
                return
            for level in self.decoder.levels(words):
                # The scale is otherwise applied to the block's sum.
                if panels.weight.zeros == "rescale" and scale is not None:
                    level = level * scale
                yield let(bits_as("uint32", level if zero is None else level - zero))

        def run(first: TirExpr, count: int) -> Iterator[Sequence[TirExpr]]:
            load = open_run(first)
            for unit in range(count):
                words = [[load(unit, plane * vectors + v) for plane in range(panels.planes)] for v in range(vectors)]
                yield from zip(*(operands(w, *f) for w, f in zip(words, factors, strict=True)), strict=True)

        if panels.parts == 1:
            return _Decoding(self.x.unit_words, run)
        # A part may be half a unit. LLVM drops the decoding of the steps before it.
        steps = self._steps(block)
        skipped = block.part * steps
        return _Decoding(steps, lambda *_: itertools.islice(run(0, block.units), skipped, skipped + steps))

    def _scale_and_zero(self, block: _Block, v: int) -> tuple[TirExpr, TirExpr]:
        """Return the scale and the zero of one vector of columns. What the format lacks is None."""
        panels, form = self.panels, self.panels.weight

        def load(dtype: str, before: int) -> TirExpr:
            size = DTYPE_BYTES[dtype] * panels.lanes
            stored = self.weight.load(block.scales_at + (before + v * size), size)
            if self.space.exact:
                return let(stored.astype(vector_type("int32", panels.lanes)))
            return let(widen(stored, dtype, panels.lanes))

        scale = load(form.scale_dtype, 0) if panels.scale_bytes else None
        zero = load(form.zero_dtype, block.width * panels.scale_bytes) if panels.zero_bytes else None
        if not form.subgroup_size:
            return scale, zero
        subgroup, size = block.within * panels.parts + block.part, panels.factor_bytes * panels.lanes
        before = (subgroup * panels.factor_bytes + (panels.scale_bytes + panels.zero_bytes)) * block.width
        return with_factors(form, scale, zero, self.weight.load(block.scales_at + before + v * size, size))

    def _added(self, total: TirExpr, sums: TirExpr, scale: TirExpr, zero: TirExpr, x: BlockStatistics) -> TirExpr:
        """Return `total` plus one block's sums, with the scales and the zero applied."""
        space = self.space
        if not space.integers:
            return total + sums if scale is None or space.weight.zeros == "rescale" else sums * scale + total
        if space.exact:
            return total + (sums if zero is None else sums - zero * x.sum("int32"))
        # The scale of x comes last: it may be subnormal or huge, and the product of two scales would then be lost.
        sums, rescaled = sums.astype(vector_type("float32", x.lanes)), space.weight.zeros == "rescale"
        if zero is not None and not rescaled:
            sums = let(sums - zero * x.sum("float32"))
        if (spacing := space.weight.codes.spacing) != 1:
            scale = like(sums, spacing) if scale is None else scale * spacing
        sums = sums if scale is None else let(sums * scale)
        if zero is not None and rescaled:
            sums = let(sums - zero * x.sum("float32"))
        return sums * x.scale + total

    def _prefetch_scales(self, block: _Block) -> None:
        """Prefetch the scales and zeros of the group whose codes are being prefetched."""
        if self.stream:
            distance, level = self.stream
            size, codes = block.width * self.panels.group_bytes, block.width * self.panels.block * self.panels.bits / 8
            ahead = (int(distance / (codes * self.panels.blocks_per_group)) + 1) * size
            size = ceil_div(size, self.panels.blocks_per_group) if self.panels.factor_bytes else size
            for offset in range(0, size, CACHE_LINE):
                self.weight.prefetch(self._share_at(block, size) + (ahead + offset), level)

    def _share_at(self, block: _Block, size: int) -> TirExpr:
        """Return where the block's share of its group's scales starts.

        With factors, a group is too large to fetch whole.
        """
        return block.scales_at + block.within * size if self.panels.factor_bytes else block.scales_at

    def _prefetch_next(self, at: Position, block: _Block) -> None:
        """Prefetch the tile's share of the next run of blocks, while this run serves all of the task's tiles."""
        panels = self.panels
        codes = panels.block_units * panels.unit_bytes * block.width
        scales = ceil_div(block.width * panels.group_bytes, panels.blocks_per_group)
        for first, size in ((block.codes_at, codes), (self._share_at(block, scales), scales)):
            share = ceil_div(size, self.tiles_per_task)
            start = let(first + (at.stop - at.start) * size + at.index_in_task * share)
            for offset in range(0, share, CACHE_LINE):
                self.weight.prefetch(start + offset, 2)
