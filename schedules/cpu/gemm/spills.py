"""This module completes a product of codes, in whose bytes a spilled code counts as `ESCAPE`.

For each spilled code, it adds the rest of its value times its row of the panel, which is still in the cache.
"""

from __future__ import annotations

from tvm import tirx

from tilewright.schedules.cpu.codes import SCANNED_BYTES, CodeMemory, lanes_equal, out_of_line, rarely
from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    bits_as,
    ceil_steps,
    index,
    intrinsic,
    let,
    like,
    loop,
    maximum,
    minimum,
    opaque,
    splat,
    vector_type,
    when,
)
from tilewright.schedules.cpu.gemm.dense import DenseMicrokernel
from tilewright.schedules.cpu.gemm.microkernel import Position
from tilewright.schedules.cpu.loops.values import Scope
from tilewright.search_space.ir.codes import ESCAPE


class CodesMicrokernel(DenseMicrokernel):
    """The dense micro-kernel for a left side of codes. It multiplies their bytes, and then adds what spilled."""

    def complete(self, at: Position, sums_at: TirExpr) -> None:
        _Spills(self, at, sums_at).emit()


class _Spills:
    """An emitter that adds the spilled codes of one tile and block to its float32 sums, at `sums_at` in "sums"."""

    def __init__(self, micro: DenseMicrokernel, at: Position, sums_at: TirExpr) -> None:
        self.micro, self.at, self.sums_at, self.lhs = micro, at, sums_at, micro.contraction.lhs
        codes = at.scope.memories[self.lhs.buffer]
        assert isinstance(codes, CodeMemory) and micro.contraction.coded_run is not None
        self.codes, self.run = codes, micro.contraction.coded_run

    def emit(self) -> None:
        micro, at = self.micro, self.at
        with when(self.codes.any_marked):
            top = let(at.tile * micro.rows)
            with rarely(self._tile_is_marked()), out_of_line(), loop(0, at.rows) as row:
                for scope, (begin, end) in micro.runs(at):
                    stop = scope.index(self.run) if micro.outer else end
                    self._scan(scope.at(m=top + row), row, begin, let(stop - begin))

    def _tile_is_marked(self) -> TirExpr:
        """Return whether a code that the tile reads in this block may have spilled.

        Offsets rise along each axis of the sum, but not always from row to row: an image may lie by columns.
        """
        micro, at = self.micro, self.at
        extents = {**micro.contraction.depth, micro.last: self.run}
        first = dict.fromkeys(extents, 0) | {"k0": at.start}
        last = {name: at.scope.index(extent - 1) for name, extent in extents.items()} | {"k0": at.stop - 1}
        near, far = (at.scope.at(**corner).index(micro.term_offset) for corner in (first, last))
        lowest, *others = micro.row_starts(at, list(range(micro.rows)))
        highest = lowest
        for start in others:
            lowest, highest = opaque(minimum(lowest, start)), opaque(maximum(highest, start))
        # The last tile may have rows past the end.
        return self.codes.marked_between(maximum(lowest + near, 0), minimum(highest + far, self.codes.count - 1))

    def _scan(self, scope: Scope, row: TirExpr, begin: TirExpr, length: TirExpr) -> None:
        """Find the spilled codes in one run along the last axis of the sum."""
        last, scanned = self.micro.last, 0
        if self.micro.space.k_stride == 1:
            start = let(scope.at(**{last: begin}).index(self.lhs.offset))
            # The last vector passes the run's end. The other planes leave room for that, in all but a tiny tensor.
            scanned = opaque(tirx.Select(index(self.codes.count) * 7 >= SCANNED_BYTES, index(length), index(0)))
            with loop(0, ceil_steps(scanned, SCANNED_BYTES)) as vector:
                before = let(vector * SCANNED_BYTES)
                escapes = lanes_equal(let(self.codes.load(start + before, SCANNED_BYTES)), ESCAPE)
                escaped = _without_highest_bits(escapes, opaque(maximum(before + SCANNED_BYTES - scanned, 0)))
                left = Memory.stack("int64", 1)
                left.store(0, escaped)
                with loop(0, opaque(intrinsic("ctpop", "int64", 1, escaped))):
                    bits = let(left.load(0))
                    left.store(0, bits & (bits - 1))
                    lane = opaque(intrinsic("cttz", "int64", 1, bits, tirx.const(1, "bool")))
                    self._add(scope.at(**{last: lane + before + begin}), row)
        with loop(scanned, length) as term:
            here = scope.at(**{last: term + begin})
            with rarely(tirx.EQ(self.codes.load(here.index(self.lhs.offset)), tirx.const(ESCAPE, "uint8"))):
                self._add(here, row)

    def _add(self, scope: Scope, row: TirExpr) -> None:
        """Add the spilled code at the scope's point to a row of the sums."""
        micro, width, lanes, packing = self.micro, self.at.strip.width, self.micro.lanes, self.micro.packing
        excess = let(splat(self.codes.floats.load(scope.index(self.lhs.offset)) - float(ESCAPE), lanes))
        (panel, start), sums = micro.rhs(self.at), scope.memories["sums"]
        # Each column has a word of `packing` weights. Shifting up and down again picks one, with its sign.
        term, word, high_byte = opaque(index(scope.index(micro.term_index))), f"int{8 * packing}", 8 * (packing - 1)
        step = opaque(tirx.truncdiv(term, index(packing)))
        shift = let(splat((index(high_byte) - (term - step * packing) * 8).astype(word), lanes))
        for column in range(0, width, lanes):
            words = let(bits_as(word, panel.load(start + (step * width + column) * packing, lanes * packing)))
            weights = let((words << shift) >> like(words, high_byte))
            if micro.instruction.unsigned:  # the panel holds them with their sign bits flipped
                weights = let(weights ^ like(weights, -128))
            cell = let(self.sums_at + row * micro.width + column)
            sums.store(cell, excess * weights.astype(vector_type("float32", lanes)) + sums.load(cell, lanes), lanes)


def _without_highest_bits(bits: TirExpr, count: TirExpr) -> TirExpr:
    shift = let(count.astype("uint64"))
    return let(bits_as("int64", (bits_as("uint64", bits) << shift) >> shift))
