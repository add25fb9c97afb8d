"""A decoder turns one unit of packed codes, a vector of columns wide, into the operands of its steps.

A step takes one field from every cell that its lanes can hold, so x is stored in that order
(`step_order`) and the codes need no shuffle. Decoders are generators: an operand is made just
before the step that uses it.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    bits_as,
    constants,
    intrinsic,
    lanes_in,
    let,
    loop,
    splat,
    vector_type,
)
from tilewright.schedules.cpu.gemm.intrinsics import Multiplier
from tilewright.search_space.layouts.code_panels import CodePanels
from tilewright.search_space.weight_formats import WeightFormat

_SHUFFLES = {"avx2": "x86.avx2.pshuf.b", "avx512": "x86.avx512.pshuf.b.512", "neon": "aarch64.neon.tbl1"}
_SPREADS = {4: 0x01010101, 2: 0x00010001, 1: 1}


def step_order(panels: CodePanels, packing: int) -> list[int]:
    """Return the inputs of a unit, in the order in which its steps take them."""
    stride = panels.run // packing
    return [
        panels.input_at(cell, field)
        for field in range(panels.fields)
        for first in range(stride)
        for cell in range(first, panels.run, stride)
    ]


def shuffle_bytes(isa: str, lanes: int, table: TirExpr, indices: TirExpr) -> TirExpr:
    """Look each byte of `indices` up in a table of 16 bytes. The result is bytes."""
    table, indices = let(bits_as("uint8", table)), bits_as("uint8", indices)
    if isa in _SHUFFLES:
        repeated = tirx.Shuffle([table] * (lanes // 4), list(range(4 * lanes)))
        return let(intrinsic(_SHUFFLES[isa], "uint8", 4 * lanes, repeated, indices))
    entries, looked_up = Memory.stack("uint8", 16), Memory.stack("uint8", 4 * lanes)
    entries.store(0, table, 16)
    looked_up.store(0, indices, 4 * lanes)
    with loop(0, 4 * lanes) as i:
        looked_up.store(i, entries.load(looked_up.load(i).astype("int64")))
    return let(looked_up.load(0, 4 * lanes))


def with_factors(form: WeightFormat, scale: TirExpr, zero: TirExpr, stored: TirExpr) -> tuple[TirExpr, TirExpr]:
    """Return a subgroup's scale and zero, from its group's and from the stored bytes of its factors."""
    lanes, bits = lanes_in(scale), form.factor_bits
    unsigned = form.factor_dtype.replace("int16", "uint16")
    factors, floats = let(bits_as(unsigned, stored).astype(vector_type("int32", lanes))), vector_type("float32", lanes)
    if zero is None:
        return let(scale * factors.astype(floats)), None
    return let(scale * (factors & (2**bits - 1)).astype(floats)), let(zero * (factors >> bits).astype(floats))


@dataclass(frozen=True)
class WeightDecoder:
    """A decoder of one layout's codes, for one instruction."""

    panels: CodePanels
    multiplier: Multiplier

    @property
    def shift(self) -> int:
        """The number that is subtracted from each code, for an instruction that takes signed bytes."""
        signed = self.multiplier.instruction.operands == "int8" and not self.multiplier.instruction.unsigned
        return 128 if signed and self.multiplier.largest_code > 127 else 0

    def integers(self, words: Sequence[TirExpr]) -> Iterator[TirExpr]:
        """Yield the operand of each step: each code's position on its type's grid, less the `shift`."""
        codes, packing = self.panels.weight.codes, self.multiplier.instruction.packing
        for field in range(self.panels.fields):
            if not codes.integer:
                assert codes.grid
                on_grid = bits_as("uint32", self._look_up(codes.grid, self._field(words, field, 0, 4)))
            for cell in range(4 // packing):
                if codes.integer:
                    operand = self._field(words, field, cell, packing)
                else:
                    operand = (on_grid >> 8 * cell) & self._word(0xFF * _SPREADS[packing])
                yield let(operand ^ self._word(0x80808080) if self.shift else operand)

    def levels(self, words: Sequence[TirExpr]) -> Iterator[TirExpr]:
        """Yield the operand of each step: each code's value, in float32."""
        codes = self.panels.weight.codes
        if codes.exponent_bits:
            return self._through_float16(words[0], codes.exponent_bits)
        if self.multiplier.isa.name == "avx512" and codes.bits in (1, 2, 4):
            return self._by_permutation(words[0])
        return self._by_conversion(words) if codes.integer else self._by_byte_planes(words[0])

    def _word(self, bits: int) -> TirExpr:
        return splat(tirx.const(bits, "uint32"), self.panels.lanes)

    def _look_up(self, table: Sequence[int], indices: TirExpr) -> TirExpr:
        return shuffle_bytes(self.multiplier.isa.name, self.panels.lanes, constants("uint8", table), indices)

    def _field(self, words: Sequence[TirExpr], field: int, cell: int, count: int) -> TirExpr:
        """Extract, in each lane, one field of `count` evenly spaced cells from `cell` on.

        Each lands where its cell began.
        """
        bits, spread = self.panels.bits, _SPREADS[count]
        plane, shift = divmod(field * bits, 8)
        here = min(bits, 8 - shift)
        code = (words[plane] >> (shift + 8 * cell)) & self._word((2**here - 1) * spread)
        if here < bits:
            code |= ((words[plane + 1] >> 8 * cell) & self._word((2 ** (bits - here) - 1) * spread)) << here
        return code

    def _cells(self) -> Iterator[tuple[int, int]]:
        """Yield every pair of a field and a cell, which is one of a word's four bytes."""
        return ((field, cell) for field in range(self.panels.fields) for cell in range(4))

    def _by_conversion(self, words: Sequence[TirExpr]) -> Iterator[TirExpr]:
        offset, floats = self.panels.weight.codes.offset, vector_type("float32", self.panels.lanes)
        for field, cell in self._cells():
            level = bits_as("int32", self._field(words, field, cell, 1)).astype(floats)
            yield level - float(offset) if offset else level

    def _by_permutation(self, word: TirExpr) -> Iterator[TirExpr]:
        """Decode by `vpermps`, which reads four bits of an index.

        A table that repeats makes the spare bits harmless.
        """
        levels = [0.0 if math.isnan(level) else level for level in self.panels.weight.codes.levels]
        table = let(constants("float32", levels * (16 // len(levels))))
        for field, cell in self._cells():
            indices = bits_as("int32", word >> (field * self.panels.bits + 8 * cell))
            yield intrinsic("x86.avx512.permvar.sf.512", "float32", 16, table, indices)

    def _by_byte_planes(self, word: TirExpr) -> Iterator[TirExpr]:
        """Decode by looking up each of a float's four bytes, and interleaving them.

        That transposes each 4 × 4 square of lanes and cells, so the codes are transposed first.
        """
        count, levels = 4 * self.panels.lanes, self.panels.weight.codes.levels
        squares = [i - i % 16 + i % 4 * 4 + i % 16 // 4 for i in range(count)]
        word = let(bits_as("uint32", tirx.Shuffle([bits_as("uint8", word)], squares)))
        table = struct.pack("<16f", *levels)
        for field in range(self.panels.fields):
            indices = let(self._field([word], field, 0, 4))
            a, b, c, d = (self._look_up(table[byte::4], indices) for byte in range(4))
            for low, high in zip(_interleaved(a, b, count, 16), _interleaved(c, d, count, 16), strict=True):
                for level in _interleaved(bits_as("uint16", low), bits_as("uint16", high), count // 2, 8):
                    yield bits_as("float32", level)

    def _through_float16(self, pairs: TirExpr, exponent_bits: int) -> Iterator[TirExpr]:
        """Decode 8-bit floats through float16, which holds them all, subnormals too, and widens in one instruction."""
        lanes = self.panels.lanes
        for high_byte in (pairs << 8, pairs & splat(tirx.const(0xFF00, "uint16"), lanes)):
            if exponent_bits == 5:
                yield bits_as("float16", high_byte).astype(vector_type("float32", lanes))
            else:
                half = bits_as("uint16", bits_as("int16", high_byte) >> 1) & splat(tirx.const(0xBF80, "uint16"), lanes)
                yield bits_as("float16", half).astype(vector_type("float32", lanes)) * 256.0


def _interleaved(a: TirExpr, b: TirExpr, count: int, per_square: int) -> list[TirExpr]:
    """Interleave the elements of `a` and `b` within each 16 bytes.

    Return the result's low halves and its high halves.
    """
    half = per_square // 2
    return [
        let(
            tirx.Shuffle(
                [a, b], [i - i % per_square + start + i % per_square // 2 + i % 2 * count for i in range(count)]
            )
        )
        for start in (0, half)
    ]
