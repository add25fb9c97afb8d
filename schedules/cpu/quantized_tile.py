"""The micro-kernel of the low-bit product: a register tile's sums over one block of K, scaled and added up."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.schedules.cpu import lookup
from tilewright.schedules.cpu.activations import Activations, Facts
from tilewright.schedules.cpu.decoders import Decoder
from tilewright.schedules.cpu.emit import Expr, Memory, bits_as, let, like, loop, splat, vector_type, widen, zeros
from tilewright.schedules.cpu.microkernel import Operand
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

    def decode(self, block: Block, tile: Operand) -> None:
        """Store a block's operands in `tile`, for `accumulate` to read many times."""
        lanes, steps = self.x.panels.lanes, self._from_codes(block)
        with loop(0, block.units) as unit:
            at = let(tile.start + unit * (self.x.unit_words * block.width))
            for number, operand in enumerate(itertools.chain.from_iterable(steps(unit, 1))):
                tile.memory.store(at + number * lanes, operand, lanes)

    def accumulate(
        self, block: Block, decoded: Operand | None, row: Expr, rows: int, unroll: int, totals: Memory
    ) -> None:
        """Add the block's product with `rows` rows of x to `totals`."""
        panels, vectors = self.x.panels, block.width // self.x.panels.lanes
        x = Operand(self.x.words, self.x.values_at(row, block.number), self.x.stride)
        facts = self.x.facts(row, block.number, rows)
        if panels.run == 1:
            codes = self._registers(block, 4 * panels.lanes)
            sums = lookup.block_sums(panels, self.decoder.dot.isa, x, (rows, vectors), block.units, codes)
            sums = [[cell + fact.start for cell in cells] for fact, cells in zip(facts, sums, strict=True)]
        else:
            steps = self._from_codes(block) if decoded is None else self._from_tile(block, decoded)
            sums = self._multiply(block, steps, x, facts, min(unroll, block.units))
        for v in range(vectors):
            scale, zero = self._scale_and_zero(block, v)
            for r, (fact, cells) in enumerate(zip(facts, sums, strict=True)):
                at = r * panels.width + v * panels.lanes
                total = self._added(totals.load(at, panels.lanes), cells[v], scale, zero, fact)
                totals.store(at, total, panels.lanes)

    def _multiply(
        self, block: Block, steps: Callable[[Expr, int], Steps], x: Operand, facts: list[Facts], unroll: int
    ) -> list[list[Expr]]:
        op, dot, lanes, unit_steps = self.x.op, self.decoder.dot, self.x.panels.lanes, self.x.unit_words
        shifted = op.activations == "int8" and dot.code_shift != op.weight.codes.offset
        sums = [[Memory.stack(dot.sum_dtype, lanes) for _ in range(block.width // lanes)] for _ in facts]
        for fact, cells in zip(facts, sums, strict=True):
            start = let(fact.start if shifted else zeros(dot.sum_dtype, lanes))
            for cell in cells:
                cell.store(0, start, lanes)

        def run(first: Expr, count: int) -> None:
            x_at, operands = let(x.start + first * unit_steps), steps(first, count)
            for begin in range(0, count * unit_steps, dot.longest_run):
                partial = [[dot.begin(cell.load(0, lanes)) for cell in cells] for cells in sums]
                for step, columns in enumerate(itertools.islice(operands, dot.longest_run), begin):
                    for r in range(len(facts)):
                        value = let(splat(x.memory.load(x_at + (r * x.stride + step)), lanes))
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

    def _from_tile(self, block: Block, tile: Operand) -> Callable[[Expr, int], Steps]:
        lanes, per_unit = self.x.panels.lanes, self.x.unit_words * block.width

        def steps(first: Expr, count: int) -> Steps:
            at = let(tile.start + first * per_unit)
            for step in range(0, count * per_unit, block.width):
                yield [let(tile.memory.load(at + (step + column), lanes)) for column in range(0, block.width, lanes)]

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

    def _added(self, total: Expr, sums: Expr, scale: Expr, zero: Expr, x: Facts) -> Expr:
        op = self.x.op
        if op.activations == "float32":
            return total + sums if scale is None or op.weight.zeros == "rescale" else sums * scale + total
        if op.exact:
            return total + (sums if zero is None else sums - zero * x.sum("int32"))
        # The scale of x comes last: it may be subnormal or huge, and the product of two scales would then be lost.
        sums, rescaled = sums.astype(vector_type("float32", x.lanes)), op.weight.zeros == "rescale"
        if zero is not None and not rescaled:
            sums = let(sums - zero * x.sum("float32"))
        if (spacing := op.weight.codes.spacing) != 1:
            scale = like(sums, spacing) if scale is None else scale * spacing
        sums = sums if scale is None else let(sums * scale)
        if zero is not None and rescaled:
            sums = let(sums - zero * x.sum("float32"))
        return sums * x.scale + total
