"""This module decodes a lane's codes, as `CodeTiles` stores them, into registers: pairs of halves, or four int8.

Every level comes out exactly, less its offset and its quantized zero. A NormalFloat comes out as a sum of two or three
halves, which are called its terms.
"""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Sequence

from tilewright.schedules.cuda.emit import DeviceMemory, TirExpr, let, pure, values_of, word
from tilewright.search_space.cuda.code_tiles import CodeTiles
from tilewright.search_space.cuda.device import WARP
from tilewright.search_space.specs import DTYPE_BYTES

_BYTES, _HALVES = 0x01010101, 0x00010001
_MANTISSA = {"float16": 10, "bfloat16": 7}
_BIAS = {"float16": 15, "bfloat16": 127}
# A float16 has 11 bits and a bfloat16 8, so these hold a float32 level as closely as a float32 sum can tell.
_TERMS = {"float16": 2, "bfloat16": 3}


def half_bits(value: float, dtype: str) -> int:
    """Return the bits of a number as a half. A bfloat16 is truncated."""
    return int.from_bytes(struct.pack("<e", value) if dtype == "float16" else struct.pack("<f", value)[2:], "little")


def _half_value(bits: int, dtype: str) -> float:
    raw = bits.to_bytes(2, "little")
    return float((struct.unpack("<e", raw) if dtype == "float16" else struct.unpack("<f", b"\0\0" + raw))[0])


class FragmentDecoder:
    """A decoder of one operator's codes into `dtype`, which is int8, float16 or bfloat16."""

    def __init__(self, tiles: CodeTiles, dtype: str) -> None:
        self.tiles, self.dtype, self.codes = tiles, dtype, tiles.op.weight.codes
        self.ones = word(_BYTES if tiles.integers else half_bits(1, dtype) * _HALVES)

    def load_codes(self, memory: DeviceMemory, chunk: TirExpr, lane: TirExpr, once: bool) -> list[TirExpr]:
        words: list[TirExpr] = []
        for count in self.tiles.vectors:
            words += memory.load(chunk + lane * (4 * count) + 4 * WARP * len(words), 4 * count, once=once)
        return words

    def load_notes(self, memory: DeviceMemory, start: TirExpr, lane: TirExpr) -> list[TirExpr]:
        size = 4 * self.tiles.note_words
        return memory.load(start + lane // 4 * size, size) if size else []

    def notes(self, words: Sequence[TirExpr]) -> dict[str, list[TirExpr]]:
        """Return the scales and the zeros of the lane's two channels."""
        notes = {}
        for name, dtype in self.tiles.notes.items():
            notes[name], words = values_of(words, dtype, 2), words[DTYPE_BYTES[dtype] // 2 :]
        return notes

    def decode(self, words: Sequence[TirExpr], octet: int, zero: TirExpr) -> list[list[TirExpr]]:
        """Decode eight codes of one channel, by term and then by register. `zero` is the quantized zero, or None."""
        if self.tiles.tabled:
            return self._looked_up(words[octet])
        spread = self.tiles.spread
        firsts = range(8 * octet, 8 * octet + 8, spread)
        registers = (self._codes(words, first) for first in firsts)
        if self.codes.exponent_bits:
            return [list(map(self._widened, registers))]
        if self.tiles.centred:
            zero = 128
        elif zero is None:
            zero = self.codes.offset
        if not self.tiles.integers and len(self.tiles.planes) == 1 and self.codes.bits <= _MANTISSA[self.dtype]:
            return [[self._halves_in_place(words, first, zero) for first in firsts]]
        convert = self._bytes if self.tiles.integers else self._halves
        return [[convert(codes, zero) for codes in registers]]

    def _codes(self, words: Sequence[TirExpr], first: int) -> TirExpr:
        """Return the neighbouring codes from `first` on, one in each field of a word."""
        low_bits, parts, lower = _BYTES if self.tiles.integers else _HALVES, [], 0
        for bits in self.tiles.planes:
            number, within = divmod(first, 32 // bits)
            shifted = words[2 * lower + number] >> word(within // self.tiles.spread * bits)
            parts.append((shifted & word((2**bits - 1) * low_bits)) << word(lower))
            lower += bits
        return let(functools.reduce(operator.or_, parts))

    def _bytes(self, codes: TirExpr, zero: TirExpr) -> TirExpr:
        """Subtract the zero from four codes. Taking it off 128 more borrows from no neighbour."""
        if isinstance(zero, int) and zero == 0:
            return codes
        return let((codes + word(128 - zero) * word(_BYTES)) ^ word(128 * _BYTES))

    def _halves_in_place(self, words: Sequence[TirExpr], first: int, zero: TirExpr) -> TirExpr:
        """Do as `_halves` with fewer shifts: a code that lies s bits up goes into a float that is 2^s times smaller."""
        bits, mantissa = self.codes.bits, _MANTISSA[self.dtype]
        number, within = divmod(first, 32 // bits)
        position = within // 2 * bits
        up = position % (min(mantissa, 8) // bits * bits)
        magic = word(half_bits(2 ** (mantissa - up), self.dtype) * _HALVES)
        codes = pure(
            "tw_overlay", "uint32", words[number] >> word(position - up), word(((2**bits - 1) << up) * _HALVES), magic
        )
        return self._fma(word(zero) * word(_HALVES << up) + magic, -1, codes)

    def _halves(self, codes: TirExpr, zero: TirExpr) -> TirExpr:
        """Convert two codes, less the zero, to halves.

        In the mantissa of 2^10, or of 2^7, a code makes that float plus the code. An eighth bit does not fit a
        bfloat16's mantissa, and is converted by itself.
        """
        mantissa, zeros = _MANTISSA[self.dtype], word(zero) * word(_HALVES)
        magic = word(half_bits(2**mantissa, self.dtype) * _HALVES)
        if self.codes.bits <= mantissa:
            return self._fma(zeros | magic, -1, codes | magic)
        low, high = (self._fma(zeros & m | magic, -1, codes & m | magic) for m in (word(0x7F007F), word(0x800080)))
        return self._fma(low, 1, high)

    def _widened(self, codes: TirExpr) -> TirExpr:
        """Convert two 8-bit floats to halves.

        With its fields moved, each is too small by the difference of the biases.
        """
        exponent = self.codes.exponent_bits
        sizes = (codes & word(0x7F007F)) << word(_MANTISSA[self.dtype] - (7 - exponent))
        moved, factor = let((codes & word(0x800080)) << word(8) | sizes), _BIAS[self.dtype] - (2 ** (exponent - 1) - 1)
        return self._fma(moved, 2.0**factor, word(0)) if factor else moved

    def _fma(self, a: TirExpr, factor: float, c: TirExpr) -> TirExpr:
        return let(pure(f"tw_fma_{self.dtype}", "uint32", a, word(half_bits(factor, self.dtype) * _HALVES), c))

    def _looked_up(self, nibbles: TirExpr) -> list[list[TirExpr]]:
        """Decode eight codes by table.

        `prmt` picks four of eight bytes, so 16 entries take two, and a third to choose.
        """
        quads = [let(nibbles >> word(shift)) for shift in (0, 16)]
        picks = [(let(quad & word(0x7777)), let(quad >> word(1) & word(0x4444) | word(0x3210))) for quad in quads]

        def permute(*operands: TirExpr) -> TirExpr:
            return let(pure("tw_permute", "uint32", *map(word, operands)))

        def look(table: Sequence[int], low: TirExpr, top: TirExpr) -> TirExpr:
            words = struct.unpack("<4I", bytes(table))
            return permute(permute(*words[:2], low), permute(*words[2:], low), top) if any(table) else word(0)

        if self.tiles.integers:
            return [[look([round(level / self.codes.spacing) & 255 for level in self.codes.levels], *p) for p in picks]]
        terms = []
        for table in self._terms:
            planes = [[look([bits >> shift & 255 for bits in table], *pick) for shift in (0, 8)] for pick in picks]
            terms.append([permute(*pair, order) for pair in planes for order in (0x5140, 0x7362)])
        return terms

    @functools.cached_property
    def _terms(self) -> list[list[int]]:
        rests, tables = list(self.codes.levels), list[list[int]]()
        while any(rests) and len(tables) < _TERMS[self.dtype]:
            tables.append([half_bits(rest, self.dtype) for rest in rests])
            rests = [rest - _half_value(bits, self.dtype) for rest, bits in zip(rests, tables[-1], strict=True)]
        assert not any(map(math.isnan, rests))
        return tables
