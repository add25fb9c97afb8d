"""The first pass of a low-bit product: x is widened or quantised, and laid out as the steps read it."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass

from tvm import tirx

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    bits_as,
    fold_lanes,
    let,
    loop,
    opaque,
    splat,
    vector_type,
    zeros,
)
from tilewright.schedules.cpu.gemm import lookup
from tilewright.schedules.cpu.gemm.decoders import WeightDecoder, step_order
from tilewright.schedules.cpu.loops.values import Scope
from tilewright.search_space.cpu.gemm.low_bit import LowBitSpace
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.integers import ceil_div, round_up
from tilewright.search_space.operators.quantized_linear import LEAST_STEP, TINY_BLOCK, TINY_BOOST

# Inputs are handled this many at a time, which is whole units of every format.
_CHUNK = 32
_LINE_WORDS = CACHE_LINE // 4
# Adding 1.5 · 2^23 rounds to an integer, and leaves that integer in the low bits.
_ROUND, _ROUND_BITS = 12582912.0, 0x4B400000
_INFINITY_BITS = 0x7F800000


@dataclass(frozen=True)
class BlockStatistics:
    """The scale and the sums that integer arithmetic needs for one `part` of one block of a row, each in every lane."""

    words: Memory
    at: TirExpr
    lanes: int
    part: int

    @property
    def scale(self) -> TirExpr:
        return self._load("float32", 0)

    @property
    def start(self) -> TirExpr:
        """The value at which the integer sums start, which takes the codes' offset away."""
        return self._load("int32", 1 + 2 * self.part)

    def sum(self, dtype: str) -> TirExpr:
        """Return the sum of the row's integers, which a zero multiplies."""
        return self._load(dtype, 2 + 2 * self.part)

    def _load(self, dtype: str, number: int) -> TirExpr:
        return splat(bits_as(dtype, self.words.load(self.at + number)), self.lanes)


class Activations:
    """The left side, as the tiles read it.

    `words` holds the rows, `stride` apart. A row ends in the `BlockStatistics` of its blocks.
    """

    def __init__(self, space: LowBitSpace, decoder: WeightDecoder, m: TirExpr, scope: Scope) -> None:
        """Allocate the workspace for `m` prepared rows of x, each with its values and its blocks' statistics."""
        assert space.contraction.source
        self.space, self._decoder, self._scope, self._lhs = space, decoder, scope, space.contraction.lhs
        panels = self.panels = decoder.panels
        self._instruction = decoder.multiplier.instruction
        self._x, self._weight = scope.memories[self._lhs.buffer], scope.memories[space.contraction.source.buffer]
        self._tables = panels.run == 1
        self.unit_words = lookup.WORDS_PER_UNIT if self._tables else panels.unit // self._instruction.packing
        # A block's last chunk is stored whole, and the next block overwrites the excess.
        self._values = panels.units * self.unit_words + _CHUNK
        self._statistics = 1 + 2 * panels.parts
        # An odd number of cache lines from row to row spreads the rows over all sets of L1.
        self.stride = (ceil_div(self._values + self._statistics * panels.blocks, _LINE_WORDS) | 1) * _LINE_WORDS
        self.words = Memory.workspace("uint32", m * self.stride)

    def values_at(self, row: TirExpr, block: TirExpr) -> TirExpr:
        return let(row * self.stride + block * (self.panels.block_units * self.unit_words))

    def statistics(self, row: TirExpr, block: TirExpr, part: int, count: int) -> list[BlockStatistics]:
        """Return the statistics of `count` rows from `row` on."""
        at = self._statistics_at(row, block)
        return [BlockStatistics(self.words, at + r * self.stride, self.panels.lanes, part) for r in range(count)]

    def _statistics_at(self, row: TirExpr, block: TirExpr) -> TirExpr:
        return let(row * self.stride + block * self._statistics + self._values)

    def prepare(self, row: TirExpr) -> None:
        """Convert one row of x, block by block."""
        panels = self.panels
        whole = panels.blocks if panels.last_block == panels.block else panels.blocks - 1
        with loop(0, whole) as block:
            self._block(row, block, panels.block)
        if whole < panels.blocks:
            self._block(row, whole, panels.last_block)

    def _block(self, row: TirExpr, block: TirExpr, length: int) -> None:
        """Emit the conversion of one block of one row of x.

        The block is read, and quantised if the product is in integers. It is then stored as look-up tables, or in the
        order in which the steps read it.
        """
        chunks = self._read(
            let(self._scope.at(m=row, k0=0).index(self._lhs.offset)), let(block * self.panels.block), length
        )
        target = self.values_at(row, block)
        if self.space.integers:
            chunks, scale = self._quantize(chunks)
            self._write_statistics(self._statistics_at(row, block), chunks, scale)
        if self._tables:
            values = Memory.stack("int16", len(chunks) * _CHUNK)
            for number, chunk in enumerate(chunks):
                values.store(number * _CHUNK, chunk.astype(vector_type("int16", _CHUNK)), _CHUNK)
            lookup.write_tables(self.panels, values, self.panels.units_in(length), self.words, target)
            return
        unit, words = step_order(self.panels, self._instruction.packing), _CHUNK // self._instruction.packing
        order = [start + k for start in range(0, _CHUNK, len(unit)) for k in unit]
        for number, chunk in enumerate(chunks):
            ordered = tirx.Shuffle([let(chunk.astype(vector_type(self._instruction.operands, _CHUNK)))], order)
            self.words.store(target + number * words, bits_as("uint32", ordered), words)

    def _read(self, row: TirExpr, first: TirExpr, length: int) -> list[TirExpr]:
        """Return a block in float32, which holds every input exactly, padded with zeros. `row` is its row's offset."""
        space, padded = self.space, round_up(length, _CHUNK)
        one_by_one = space.weight.act_order or space.dtype == "int4"
        if length == padded and not one_by_one:
            return [let(self._x.load_float(row + first + at, _CHUNK)) for at in range(0, length, _CHUNK)]
        staged = Memory.stack(self._x.dtype, padded)
        staged.store(padded - _CHUNK, zeros(staged.storage, _CHUNK), _CHUNK)
        if one_by_one:
            with loop(0, length) as i:
                staged.store(i, self._element(row, first + i))
        else:
            staged.store(0, self._x.load(row + first, length), length)
        return [let(staged.load_float(at, _CHUNK)) for at in range(0, padded, _CHUNK)]

    def _element(self, row: TirExpr, k: TirExpr) -> TirExpr:
        if self.space.weight.act_order:
            k = let(bits_as("int32", self._weight.load(k * 4 + self.panels.order_at, 4)).astype("int64"))
        if self.space.dtype != "int4":
            return self._x.load(row + k)
        pair = self._x.load((row + k) >> 1).astype("int32")
        return ((pair << (28 - (k & 1).astype("int32") * 4)) >> 28).astype("int8")

    def _quantize(self, chunks: list[TirExpr]) -> tuple[list[TirExpr], TirExpr]:
        """Return a block as chunks of int32, and its scale. A NaN or an infinity makes the scale a NaN."""
        if not self.space.quantizes_x:
            return [let(chunk.astype(vector_type("int32", _CHUNK))) for chunk in chunks], tirx.const(1, "float32")
        # Magnitudes order as their bits do, with NaNs on top.
        bits = functools.reduce(tirx.max, (bits_as("int32", chunk) & 0x7FFFFFFF for chunk in chunks))
        largest = opaque(fold_lanes(bits, _CHUNK, tirx.max))
        magnitude, one = let(bits_as("float32", largest)), tirx.const(1, "float32")
        tiny, step = let(magnitude < TINY_BLOCK), let(magnitude / 127.0)
        step = bits_as("int32", step) + tirx.And(tiny, step * 127.0 < magnitude).astype("int32")
        step, boost = let(bits_as("float32", step)), let(tirx.Select(tiny, one * TINY_BOOST, one))
        span = tirx.Select(tiny, tirx.max(step * boost, one * (LEAST_STEP * TINY_BOOST)) * 127.0, magnitude)
        boost, factor = let(splat(opaque(boost), _CHUNK)), let(splat(opaque(127.0 / span), _CHUNK))
        scale = tirx.Select(largest < _INFINITY_BITS, step, tirx.const(math.nan, "float32"))
        return [let(bits_as("int32", chunk * boost * factor + _ROUND) - _ROUND_BITS) for chunk in chunks], opaque(scale)

    def _write_statistics(self, at: TirExpr, chunks: list[TirExpr], scale: TirExpr) -> None:
        """Store a quantised block's scale, and each part's start and sum, as `BlockStatistics` reads them."""
        space, codes = self.space, self.space.weight.codes

        lanes = _CHUNK // self.panels.parts

        def total(values: list[TirExpr], first: int) -> TirExpr:
            sums = functools.reduce(operator.add, values)
            part = sums if lanes == _CHUNK else tirx.Shuffle([sums], list(range(first, first + lanes)))
            return let(fold_lanes(part, lanes, operator.add))

        statistics = [scale]
        for first in range(0, _CHUNK, lanes):
            integers = total(chunks, first)
            start = integers * (self._decoder.shift - codes.offset)
            if self._tables:
                start += total([tirx.min(chunk, zeros("int32", _CHUNK)) for chunk in chunks], 0) * (2**codes.bits - 1)
            spacing = 1.0 if space.weight.zeros == "rescale" else codes.spacing
            statistics += [start, integers if space.exact else integers.astype("float32") * (1 / spacing)]
        for number, value in enumerate(statistics):
            self.words.store(at + number, bits_as("uint32", value))
