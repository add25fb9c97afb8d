"""A lane's codes, as `CodeTiles` stores them, to the registers that are multiplied: pairs of halves, or four int8.

Every level comes out exactly, less its offset and its quantized zero; a NormalFloat as a sum of two or three halves.
"""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Sequence

from tilewright.schedules.cuda.emit import DeviceMemory, Expr, let, pure, values_of, word
from tilewright.search_space.cuda.code_tiles import CodeTiles
from tilewright.search_space.cuda.device import WARP
from tilewright.search_space.operators.base import DTYPE_BYTES

_BYTES, _HALVES = 0x01010101, 0x00010001
_MANTISSA = {"float16": 10, "bfloat16": 7}
_BIAS = {"float16": 15, "bfloat16": 127}
# A float16 has 11 bits and a bfloat16 8, so these hold a float32 level as closely as a float32 sum can tell.
_TERMS = {"float16": 2, "bfloat16": 3}


def half_bits(value: float, dtype: str) -> int:
    """A bfloat16 is truncated."""
    return int.from_bytes(struct.pack("<e", value) if dtype == "float16" else struct.pack("<f", value)[2:], "little")


def _half_value(bits: int, dtype: str) -> float:
    raw = bits.to_bytes(2, "little")
    return float((struct.unpack("<e", raw) if dtype == "float16" else struct.unpack("<f", b"\0\0" + raw))[0])


class FragmentDecoder:
    """`dtype` is int8, float16 or bfloat16."""

    def __init__(self, tiles: CodeTiles, dtype: str) -> None:
        self.tiles, self.dtype, self.codes = tiles, dtype, tiles.op.weight.codes
        self.ones = word(_BYTES if tiles.integers else half_bits(1, dtype) * _HALVES)

    def load_codes(self, memory: DeviceMemory, chunk: Expr, lane: Expr, once: bool) -> list[Expr]:
        words: list[Expr] = []
        for count in self.tiles.vectors:
            words += memory.load(chunk + lane * (4 * count) + 4 * WARP * len(words), 4 * count, once=once)
        return words

    def load_notes(self, memory: DeviceMemory, start: Expr, lane: Expr) -> list[Expr]:
        size = 4 * self.tiles.note_words
        return memory.load(start + lane // 4 * size, size) if size else []

    def notes(self, words: Sequence[Expr]) -> dict[str, list[Expr]]:
        """The scales and the zeros of the lane's two channels."""
        found = {}
        for name, dtype in self.tiles.notes.items():
            found[name], words = values_of(words, dtype, 2), words[DTYPE_BYTES[dtype] // 2 :]
        return found

    def decode(self, words: Sequence[Expr], octet: int, zero: Expr) -> list[list[Expr]]:
        """Eight codes of one channel, by term and then by register. `zero` is the quantized one, or None."""
        if self.tiles.tabled:
            return self._looked_up(words[octet])
        spread = self.tiles.spread
        firsts = range(8 * octet, 8 * octet + 8, spread)
        registers = (self._codes(words, first) for first in firsts)
        if self.codes.exponent_bits:
            return [list(map(self._widened, registers))]
        zero = 128 if self.tiles.centred else self.codes.offset if zero is None else zero
        if not self.tiles.integers and len(self.tiles.planes) == 1 and self.codes.bits <= _MANTISSA[self.dtype]:
            return [[self._halves_in_place(words, first, zero) for first in firsts]]
        return [[(self._bytes if self.tiles.integers else self._halves)(codes, zero) for codes in registers]]

    def _codes(self, words: Sequence[Expr], first: int) -> Expr:
        """The neighbours from `first`, one in each field of a word."""
        ones, parts, lower = _BYTES if self.tiles.integers else _HALVES, [], 0
        for bits in self.tiles.planes:
            number, within = divmod(first, 32 // bits)
            shifted = words[2 * lower + number] >> word(within // self.tiles.spread * bits)
            parts.append((shifted & word((2**bits - 1) * ones)) << word(lower))
            lower += bits
        return let(functools.reduce(operator.or_, parts))

    def _bytes(self, codes: Expr, zero: Expr) -> Expr:
        """Taking the zero off 128 more borrows from no neighbour."""
        if isinstance(zero, int) and zero == 0:
            return codes
        return let((codes + word(128 - zero) * word(_BYTES)) ^ word(128 * _BYTES))

    def _halves_in_place(self, words: Sequence[Expr], first: int, zero: Expr) -> Expr:
        """As `_halves`, with fewer shifts: a code that lies s bits up goes into a float that is 2^s times smaller."""
        bits, mantissa = self.codes.bits, _MANTISSA[self.dtype]
        number, within = divmod(first, 32 // bits)
        place = within // 2 * bits
        up = place % (min(mantissa, 8) // bits * bits)
        magic = word(half_bits(2 ** (mantissa - up), self.dtype) * _HALVES)
        codes = pure(
            "tw_overlay", "uint32", words[number] >> word(place - up), word(((2**bits - 1) << up) * _HALVES), magic
        )
        return self._fma(word(zero) * word(_HALVES << up) + magic, -1, codes)

    def _halves(self, codes: Expr, zero: Expr) -> Expr:
        """In the mantissa of 2^10, or 2^7, a code is that float plus the code. The eighth bit does not fit a
        bfloat16's, and goes by itself."""
        mantissa, zeros = _MANTISSA[self.dtype], word(zero) * word(_HALVES)
        magic = word(half_bits(2**mantissa, self.dtype) * _HALVES)
        if self.codes.bits <= mantissa:
            return self._fma(zeros | magic, -1, codes | magic)
        low, high = (self._fma(zeros & m | magic, -1, codes & m | magic) for m in (word(0x7F007F), word(0x800080)))
        return self._fma(low, 1, high)

    def _widened(self, codes: Expr) -> Expr:
        """With its fields moved into a half's, a small float is too small by the difference of their biases."""
        exponent = self.codes.exponent_bits
        sizes = (codes & word(0x7F007F)) << word(_MANTISSA[self.dtype] - (7 - exponent))
        moved, factor = let((codes & word(0x800080)) << word(8) | sizes), _BIAS[self.dtype] - (2 ** (exponent - 1) - 1)
        return self._fma(moved, 2.0**factor, word(0)) if factor else moved

    def _fma(self, a: Expr, factor: float, c: Expr) -> Expr:
        return let(pure(f"tw_fma_{self.dtype}", "uint32", a, word(half_bits(factor, self.dtype) * _HALVES), c))

    def _looked_up(self, nibbles: Expr) -> list[list[Expr]]:
        """`prmt` picks four of eight bytes, so a table of 16 takes two, and a third by the codes' top bits."""
        quads = [let(nibbles >> word(shift)) for shift in (0, 16)]
        picks = [(let(quad & word(0x7777)), let(quad >> word(1) & word(0x4444) | word(0x3210))) for quad in quads]

        def permute(*operands: Expr) -> Expr:
            return let(pure("tw_permute", "uint32", *map(word, operands)))

        def look(table: Sequence[int], low: Expr, top: Expr) -> Expr:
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
