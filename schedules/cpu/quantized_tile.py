"""The micro-kernel of the low-bit product: a register tile's sums over one block of K, scaled and added up."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.schedules.cpu import lookup
from tilewright.schedules.cpu.activations import Activations
from tilewright.schedules.cpu.decoders import Decoder
from tilewright.schedules.cpu.emit import Expr, Memory, bits_as, let, loop, splat, vector_type, widen, zeros
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.operators.base import DTYPE_BYTES

Steps = Iterator[Sequence[Expr]]  # the operands of each step, one for each vector


@dataclass(frozen=True)
class Block:
    """One block of K of one panel."""

    number: Expr
    units: int
    width: int
    codes_at: Expr  # byte offsets into the packed weight
    scales_at: Expr


@dataclass(frozen=True)
class MicroKernel:
    """`stream` is how many bytes ahead of its loads the codes are prefetched, and into which cache."""

    decoder: Decoder
    x: Activations
    weight: Memory
    stream: tuple[int, int] | None

    def __post_init__(self) -> None:
        assert self.decoder.panels is self.x.panels

    def decode(self, block: Block, tile: Memory, start: Expr) -> None:
        """Store a block's operands in `tile`, for `accumulate` to read many times."""
        lanes, steps = self.x.panels.lanes, self._from_codes(block)
        with loop(0, block.units) as unit:
            at = let(start + unit * (self.x.unit_words * block.width))
            for number, operand in enumerate(itertools.chain.from_iterable(steps(unit, 1))):
                tile.store(at + number * lanes, operand, lanes)

    def accumulate(
        self,
        block: Block,
        decoded: tuple[Memory, Expr] | None,
        rows: Sequence[Expr],
        unroll: int,
        totals: Memory,
        slots: Sequence[Expr],
    ) -> None:
        """Add the block's product to `totals`. `rows` and `slots` are where each row starts in x and there."""
        panels, x = self.x.panels, self.x
        starts = [let(row + block.number * (panels.block_units * x.unit_words)) for row in rows]
        if panels.run == 1:
            vectors, codes = block.width // panels.lanes, self._registers(block, 4 * panels.lanes)
            sums = lookup.block_sums(panels, self.decoder.isa, x.words, starts, vectors, block.units, codes)
            sums = [
                [cell + x.start(row, block.number) for cell in cells] for row, cells in zip(rows, sums, strict=True)
            ]
        else:
            steps = self._from_codes(block) if decoded is None else self._from_tile(block, *decoded)
            sums = self._multiply(block, steps, rows, starts, min(unroll, block.units))
        for v in range(block.width // panels.lanes):
            scale, zero = self._scale_and_zero(block, v)
            for row, slot, cells in zip(rows, slots, sums, strict=True):
                at = slot + v * panels.lanes
                total = self._added(totals.load(at, panels.lanes), cells[v], scale, zero, row, block.number)
                totals.store(at, total, panels.lanes)

    def _multiply(
        self, block: Block, steps: Callable[[Expr, int], Steps], rows: Sequence[Expr], starts: list[Expr], unroll: int
    ) -> list[list[Expr]]:
        x, dot, lanes = self.x, self.decoder.dot, self.x.panels.lanes
        shifted = x.op.activations == "int8" and dot.code_shift != x.op.weight.codes.offset
        sums = [[Memory.stack(dot.sum_dtype, lanes) for _ in range(block.width // lanes)] for _ in rows]
        for row, cells in zip(rows, sums, strict=True):
            start = let(x.start(row, block.number) if shifted else zeros(dot.sum_dtype, lanes))
            for cell in cells:
                cell.store(0, start, lanes)

        def run(first: Expr, count: int) -> None:
            x_at, operands = [let(start + first * x.unit_words) for start in starts], steps(first, count)
            for begin in range(0, count * x.unit_words, dot.longest_run):
                partial = [[dot.begin(cell.load(0, lanes)) for cell in cells] for cells in sums]
                for step, columns in enumerate(itertools.islice(operands, dot.longest_run), begin):
                    for r, at in enumerate(x_at):
                        value = let(splat(x.words.load(at + step), lanes))
                        partial[r] = [let(dot.step(p, value, c)) for p, c in zip(partial[r], columns, strict=True)]
                for cell, value in zip(itertools.chain(*sums), itertools.chain(*partial), strict=True):
                    cell.store(0, dot.end(cell.load(0, lanes), value), lanes)

        runs, rest = divmod(block.units, unroll)
        with loop(0, runs) as number:
            run(number * unroll, unroll)
        if rest:
            with loop(runs * unroll, block.units) as unit:
                run(unit, 1)
        return [[cell.load(0, lanes) for cell in cells] for cells in sums]

    def _registers(self, block: Block, size: int) -> Callable[[Expr, int], Callable[[int, int], Expr]]:
        """Opens a run of units, whose bytes are then loaded `size` at a time."""
        unit_bytes = self.x.panels.unit_bytes * block.width
        dtype = "uint16" if self.x.panels.run == 2 else "uint32"

        def open_run(first: Expr, count: int) -> Callable[[int, int], Expr]:
            at = let(block.codes_at + first * unit_bytes)

            def load(unit: int, number: int) -> Expr:
                offset = unit * unit_bytes + number * size
                if self.stream and offset % CACHE_LINE < size:
                    self.weight.prefetch(at + (offset + self.stream[0]), self.stream[1])
                return let(bits_as(dtype, self.weight.load(at + offset, size)))

            return load

        return open_run

    def _from_codes(self, block: Block) -> Callable[[Expr, int], Steps]:
        panels, op = self.x.panels, self.x.op
        vectors, open_run = block.width // panels.lanes, self._registers(block, panels.run * panels.lanes)
        in_floats = op.activations == "float32"
        factors = [self._scale_and_zero(block, v) if in_floats else (None, None) for v in range(vectors)]

        def operands(words: list[Expr], scale: Expr, zero: Expr) -> Iterator[Expr]:
            if not in_floats:
                yield from self.decoder.integers(words)
                return
            for level in self.decoder.levels(words):
                # The scale is otherwise applied to the block's sum.
                if op.weight.zeros == "rescale" and scale is not None:
                    level = level * scale
                yield let(bits_as("uint32", level if zero is None else level - zero))

        def steps(first: Expr, count: int) -> Steps:
            load = open_run(first, count)
            for unit in range(count):
                words = [[load(unit, plane * vectors + v) for plane in range(panels.planes)] for v in range(vectors)]
                yield from zip(*(operands(w, *f) for w, f in zip(words, factors, strict=True)), strict=True)

        return steps

    def _from_tile(self, block: Block, tile: Memory, start: Expr) -> Callable[[Expr, int], Steps]:
        lanes, per_unit = self.x.panels.lanes, self.x.unit_words * block.width

        def steps(first: Expr, count: int) -> Steps:
            at = let(start + first * per_unit)
            for step in range(0, count * per_unit, block.width):
                yield [let(tile.load(at + (step + column), lanes)) for column in range(0, block.width, lanes)]

        return steps

    def _scale_and_zero(self, block: Block, v: int) -> tuple[Expr, Expr]:
        """Of one vector of columns. What the format lacks is None."""
        panels, form = self.x.panels, self.x.op.weight

        def load(dtype: str, before: int) -> Expr:
            size = DTYPE_BYTES[dtype] * panels.lanes
            stored = self.weight.load(block.scales_at + (before + v * size), size)
            if self.x.op.exact:
                return let(stored.astype(vector_type("int32", panels.lanes)))
            return let(widen(stored, dtype, panels.lanes))

        return (
            load(form.scale_dtype, 0) if panels.scale_bytes else None,
            load(form.zero_dtype, block.width * panels.scale_bytes) if panels.zero_bytes else None,
        )

    def _added(self, total: Expr, sums: Expr, scale: Expr, zero: Expr, row: Expr, block: Expr) -> Expr:
        x, op = self.x, self.x.op
        if op.activations == "float32":
            return total + sums if scale is None or op.weight.zeros == "rescale" else sums * scale + total
        if op.exact:
            return total + (sums if zero is None else sums - zero * x.sum(row, block))
        sums = sums.astype(vector_type("float32", x.panels.lanes))
        if zero is not None and op.weight.zeros == "rescale":
            total = let(total - zero * x.sum(row, block))
        elif zero is not None:
            sums = let(sums - zero * x.sum(row, block))
        return sums * let(x.scale(row, block) if scale is None else scale * x.scale(row, block)) + total
