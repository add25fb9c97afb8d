"""Products with 1-bit and 2-bit codes by table look-up. The result is the exact integer dot product.

A nibble of codes picks one of 16 sums of its inputs. A sum has ten bits, so it is kept as two tables
of five, and eight look-ups then add up in a byte.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from tvm import tirx

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    bits_as,
    constants,
    let,
    loop,
    splat,
    vector_type,
    zeros,
)
from tilewright.schedules.cpu.gemm.decoders import shuffle_bytes
from tilewright.schedules.cpu.gemm.intrinsics import Multiplier, pinned
from tilewright.schedules.cpu.gemm.tiles import LhsRows
from tilewright.search_space.layouts.code_panels import CodePanels

# A unit is one byte of codes: two nibbles, each with two tables of 16 bytes.
WORDS_PER_UNIT = 16
_UNITS_PER_RUN = 4


def write_tables(panels: CodePanels, x: Memory, units: int, tables: Memory, start: TirExpr) -> None:
    """Write the look-up tables for the int16 inputs in `x`.

    A negative input is lifted by the largest code times its size, which keeps every entry from 0 to 768.
    """
    per_nibble, largest = 4 // panels.bits, 2**panels.bits - 1
    with loop(0, 2 * units) as nibble:
        entries = zeros("int16", 16)
        for i in range(per_nibble):
            value = let(splat(x.load(nibble * per_nibble + i), 16))
            codes = constants("int16", [index >> i * panels.bits & largest for index in range(16)])
            entries = let(entries + value * codes - tirx.min(value, zeros("int16", 16)) * tirx.const(largest, "int16"))
        for half, part in enumerate((entries & tirx.const(31, "int16"), entries >> 5)):
            tables.store(start + nibble * 8 + 4 * half, bits_as("uint32", part.astype("uint8x16")), 4)


def block_sums(
    panels: CodePanels,
    multiplier: Multiplier,
    tables: LhsRows,
    vectors: int,
    units: int,
    codes: Callable[[TirExpr], Callable[[int, int], TirExpr]],
) -> list[list[TirExpr]]:
    """Return one block's int32 sums, by row and vector.

    `codes(first)` opens a run of units, and gives a register's bytes by unit and number.
    """
    lanes, rows, registers = panels.lanes, range(len(tables.starts)), vectors // 4
    # The even and the odd columns. A block has up to 64 look-ups, and 64 · 768 fits a uint16.
    sums = [[[Memory.stack("uint16", 2 * lanes) for _ in range(2)] for _ in range(registers)] for _ in rows]
    for cell in (cell for row in sums for pair in row for cell in pair):
        cell.store(0, zeros("uint16", 2 * lanes), 2 * lanes)
    nibbles = splat(tirx.const(0x0F0F0F0F, "uint32"), lanes)

    def run(first: TirExpr, count: int) -> None:
        """Emit the look-ups of `count` units from `first` on, add them up in bytes, and widen that into `sums`."""
        load, start = codes(first), let(first * WORDS_PER_UNIT)
        partial: dict[tuple[int, int, int], TirExpr] = {}
        for unit in range(count):
            words = [load(unit, number) for number in range(registers)]
            for nibble in range(2):
                indices = [let((word >> 4 * nibble) & nibbles) for word in words]
                for r, half in itertools.product(rows, range(2)):
                    at = tables.starts[r] + (unit * WORDS_PER_UNIT + 8 * nibble + 4 * half)
                    table = let(tables.memory.load(start + at, 4))
                    for number, index in enumerate(indices):
                        looked_up = shuffle_bytes(multiplier.isa.name, lanes, table, index)
                        if (before := partial.get((r, number, half))) is not None:
                            looked_up = let(pinned("uint8", before + looked_up))
                        partial[r, number, half] = looked_up
        for r, number in itertools.product(rows, range(registers)):
            low, high = (let(bits_as("uint16", partial[r, number, half])) for half in range(2))
            even, odd = sums[r][number]
            # The even columns' sums still include 256 times the odd ones'.
            even.store(0, even.load(0, 2 * lanes) + low + (high << 5), 2 * lanes)
            odd.store(0, odd.load(0, 2 * lanes) + (low >> 8) + ((high >> 8) << 5), 2 * lanes)

    runs, rest = divmod(units, _UNITS_PER_RUN)
    with multiplier.declare():
        with loop(0, runs) as number:
            run(number * _UNITS_PER_RUN, _UNITS_PER_RUN)
        if rest:
            run(runs * _UNITS_PER_RUN, rest)
    return [[vector for even, odd in row for vector in _in_order(even, odd, lanes)] for row in sums]


def _in_order(both: Memory, odd: Memory, lanes: int) -> list[TirExpr]:
    odds = let(odd.load(0, 2 * lanes))
    evens = let(both.load(0, 2 * lanes) - (odds << 8))
    order = [column // 2 + column % 2 * 2 * lanes for column in range(4 * lanes)]
    return [
        tirx.Shuffle([evens, odds], order[start : start + lanes]).astype(vector_type("int32", lanes))
        for start in range(0, 4 * lanes, lanes)
    ]
