"""The innermost loops of a contraction: a tile of sums that stays in registers over a run of k.

A *step* is the part of k that one multiply-add instruction consumes. A *unit* is the number of steps that the right
side yields at once, and a *run* is the units that one iteration of the loop unrolls. The left side (`lhs`) is broadcast
a 32-bit word at a time, and the right side (`rhs`) is loaded as vectors of columns.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    bits_as,
    constants,
    fold_lanes,
    index,
    let,
    loop,
    splat,
    vector_type,
    when,
    zeros,
)
from tilewright.schedules.cpu.gemm.intrinsics import TILE_INTRINSICS, Multiplier
from tilewright.search_space.instructions import Instruction

# A function that is called before each run of the inner loop, with the run's first step and its number of steps.
Prefetch = Callable[[TirExpr, int], None]

# Two multiply-add units with a latency of four cycles need this many independent sums.
_SUMS_IN_FLIGHT = 8


@dataclass(frozen=True)
class LhsRows:
    """The left side: where each of a tile's rows starts, and the elements from one step to the next."""

    memory: Memory
    starts: Sequence[TirExpr]
    step: TirExpr

    def words(self, at: TirExpr, count: int = 1) -> TirExpr:
        if self.memory.dtype == "float32":
            return self.memory.load(at)
        return bits_as("uint32", self.memory.load(at, 4 * count // self.memory.itemsize))


class Rhs(Protocol):
    """The right side, in units of `steps` steps."""

    @property
    def steps(self) -> int: ...

    def __call__(self, first: TirExpr, count: int) -> Iterator[Sequence[TirExpr]]:
        """Yield the vectors of each step in a run of units. Each is made just before the step that uses it."""


@dataclass(frozen=True)
class RhsPanel:
    """A right side that is loaded from memory, which has `stride` elements for each step from `start` on."""

    memory: Memory
    start: TirExpr
    stride: int
    vectors: int  # the number of vectors in a step
    operands: str  # the instruction's dtype, to which narrower elements are widened as they are loaded
    steps: int = 1  # the number of steps in a unit

    def __call__(self, first: TirExpr, count: int) -> Iterator[Sequence[TirExpr]]:
        at, length = let(self.start + first * (self.steps * self.stride)), self.stride // self.vectors
        for step in range(0, count * self.steps * self.stride, self.stride):
            offsets = range(step, step + self.stride, length)
            yield [let(widened(self.memory, at + offset, length, self.operands)) for offset in offsets]


def widened(memory: Memory, at: TirExpr, count: int, dtype: str) -> TirExpr:
    """Load `count` elements, converted to `dtype` if the memory holds a narrower one."""
    if dtype == memory.dtype:
        return memory.load(at, count)
    return (
        memory.load_float(at, count) if dtype == "float32" else memory.load(at, count).astype(vector_type(dtype, count))
    )


def chains_for(rows: int, vectors: int, unroll: int) -> int:
    """Return how many copies of a small tile's sums take turns, so that no multiply-add waits for the last."""
    return max(1, min(unroll, _SUMS_IN_FLIGHT // (rows * vectors)))


class RegisterTile:
    """A tile of sums for an instruction that takes one row.

    A row's sums begin at its vector in `starts`, or at zero.
    """

    def __init__(
        self,
        multiplier: Multiplier,
        rows: int,
        vectors: int,
        unroll: int,
        chains: int = 1,
        starts: Sequence[TirExpr] = (),
    ) -> None:
        self.multiplier, self.rows, self.vectors, self.unroll, self.lanes = (
            multiplier,
            rows,
            vectors,
            unroll,
            multiplier.isa.lanes,
        )
        self.dtype, self._starts = multiplier.instruction.accumulator, starts
        self._begin(chains)

    @staticmethod
    def of(
        multiplier: Multiplier, rows: int, vectors: int, unroll: int, starts: Sequence[TirExpr] = ()
    ) -> RegisterTile:
        """Return the kind of tile that suits an instruction, over a right side in memory."""
        instruction, isa = multiplier.instruction, multiplier.isa
        if instruction.rows > 1:
            kind = MatrixTile if instruction.tile_registers else PairTile
            return kind(multiplier, rows, vectors, unroll, 1, starts)
        full = (instruction.name, isa.name) == ("fma", "avx2") and (rows + 1) * vectors + 1 >= isa.registers
        multiplier = dataclasses.replace(multiplier, ordered=full)
        return RegisterTile(multiplier, rows, vectors, unroll, chains_for(rows, vectors, unroll), starts)

    def add(self, lhs: LhsRows, rhs: Rhs, units: TirExpr, prefetch: Prefetch | None = None, streams: int = 1) -> None:
        """Add the products over `units` of the right side.

        With several `streams`, that many ranges of them take turns.
        """
        unroll = self.unroll if streams == 1 else streams
        runs = let(units // unroll)
        with self.multiplier.declare(), loop(0, runs) as number:
            if prefetch:
                prefetch(number * (unroll * rhs.steps), unroll * rhs.steps)
            if streams == 1:
                self._run(lhs, rhs, number * unroll, unroll)
            else:
                for stream in range(streams):
                    self._run(lhs, rhs, runs * stream + number, 1, stream)
        if unroll > 1 and not (isinstance(units, int) and units % unroll == 0):
            with loop(runs * unroll, units) as number:
                self._run(lhs, rhs, number, 1)

    def sums(self) -> list[list[TirExpr]]:
        """Return the sums, by row and vector."""
        return [
            [
                functools.reduce(operator.add, (cell.load(0, self.lanes) for cell in same))
                for same in zip(*row, strict=True)
            ]
            for row in zip(*self._cells, strict=True)
        ]

    def _begin(self, chains: int) -> None:
        starts = [*map(let, self._starts)] or [None] * self.rows
        self._cells = [
            [self._row(None if chain else start, self.vectors) for start in starts] for chain in range(chains)
        ]

    def _row(self, start: TirExpr, count: int) -> list[Memory]:
        cells = [Memory.stack(self.dtype, self.lanes) for _ in range(count)]
        for cell in cells:
            cell.store(0, zeros(self.dtype, self.lanes) if start is None else start, self.lanes)
        return cells

    def _run(self, lhs: LhsRows, rhs: Rhs, first: TirExpr, count: int, chain: int = 0) -> None:
        """Emit the unrolled multiply-adds of `count` units of k from `first` on.

        Each step broadcasts one word of each row of `lhs`, and multiplies it by each vector of `rhs`. The steps take
        turns among the copies of the sums (see `chains_for`), beginning with copy number `chain`.
        """
        multiplier, lanes = self.multiplier, self.lanes
        at, operands = let(first * (rhs.steps * lhs.step)), rhs(first, count)
        for begin in range(0, count * rhs.steps, multiplier.longest_run):
            partial: dict[Memory, TirExpr] = {}
            for step, columns in enumerate(itertools.islice(operands, multiplier.longest_run), begin):
                for start, cells in zip(lhs.starts, self._cells[(chain + step) % len(self._cells)], strict=True):
                    x = let(splat(lhs.words(at + start + step * lhs.step), lanes))
                    for cell, column in zip(cells, columns, strict=True):
                        before = partial[cell] if cell in partial else multiplier.begin(cell.load(0, lanes))
                        partial[cell] = let(multiplier.step(before, x, column))
            for cell, value in partial.items():
                cell.store(0, multiplier.end(cell.load(0, lanes), value), lanes)

    def _from_starts(self, sums: Sequence[Sequence[TirExpr]]) -> list[list[TirExpr]]:
        starts = self._starts or [None] * self.rows
        return [[x if start is None else x + start for x in row] for row, start in zip(sums, starts, strict=False)]


class PairTile(RegisterTile):
    """A tile for Arm's matrix instructions, which multiply two rows by two columns over two steps.

    The columns' words are zipped as they are loaded, so the layout is the one that a dot product reads.
    """

    def sums(self) -> list[list[TirExpr]]:
        rows = [
            [
                tirx.Shuffle([cell.load(0, 4) for cell in cells[v : v + 2]], [first, first + 1, first + 4, first + 5])
                for v in range(0, len(cells), 2)
            ]
            for cells in self._cells[0]
            for first in (0, 2)
        ]
        return self._from_starts(rows)

    def _begin(self, chains: int) -> None:
        self._cells = [[self._row(None, 2 * self.vectors) for _ in range(0, self.rows, 2)]]

    def _run(self, lhs: LhsRows, rhs: Rhs, first: TirExpr, count: int, chain: int = 0) -> None:
        """Emit the multiply-adds two steps at a time, with pairs of rows and of columns shuffled into 2×2 tiles."""
        at, operands = let(first * (rhs.steps * lhs.step)), rhs(first, count)
        starts = [*lhs.starts, lhs.starts[-1]]  # an odd row is taken twice
        for step in range(0, count * rhs.steps, 2):
            pairs = (
                [bits_as("uint32", word) for word in pair] for pair in zip(next(operands), next(operands), strict=True)
            )
            columns = [let(tirx.Shuffle(pair, [c, c + 4, c + 1, c + 5])) for pair in pairs for c in (0, 2)]
            for row, cells in enumerate(self._cells[0]):
                both = [lhs.words(at + start + step * lhs.step, 2) for start in starts[2 * row : 2 * row + 2]]
                x = let(tirx.Shuffle(both, [0, 1, 2, 3]))
                for cell, column in zip(cells, columns, strict=True):
                    cell.store(0, self.multiplier.step(cell.load(0, 4), x, column), 4)


class MatrixTile(RegisterTile):
    """A tile for AMX, for use within `tile_scope`. Rows come in sixteens, and lie evenly apart.

    The first four tile registers hold sums, the next two rows of the left side, and the last two a panel's steps.
    """

    def sums(self) -> list[list[TirExpr]]:
        width = self.vectors * self.lanes
        memory = Memory.stack(self.dtype, self.rows * width)
        for register, (row, column) in enumerate(self._corners):
            _amx("tilestored64", register, memory.address(row * width + column), index(4 * width))
        vectors = range(0, width, self.lanes)
        return self._from_starts([[memory.load(r * width + v, self.lanes) for v in vectors] for r in range(self.rows)])

    def _begin(self, chains: int) -> None:
        self._corners = list(itertools.product(range(0, self.rows, 16), range(0, 16 * self.vectors, 16)))
        for register in range(len(self._corners)):
            _amx("tilezero", register)

    def _run(self, lhs: LhsRows, rhs: Rhs, first: TirExpr, count: int, chain: int = 0) -> None:
        """Emit AMX's multiply-adds 16 steps at a time.

        Tile registers 0 to 3 hold the sums, 4 and 5 the rows of `lhs`, and 6 and 7 the columns of `rhs`.
        """
        assert isinstance(rhs, RhsPanel)
        row_bytes = index((lhs.starts[1] - lhs.starts[0]) * lhs.memory.itemsize)
        for step in (first * rhs.steps + 16 * number for number in range(count * rhs.steps // 16)):
            for number, start in enumerate(lhs.starts[::16]):
                _amx("tileloadd64", 4 + number, lhs.memory.address(start + step * lhs.step), row_bytes)
            for v in range(self.vectors):
                at = rhs.start + step * rhs.stride + v * (rhs.stride // self.vectors)
                _amx("tileloadd64", 6 + v % 2, rhs.memory.address(at), index(64 * self.vectors))
                for number in range(self.rows // 16):
                    _amx(
                        TILE_INTRINSICS[self.multiplier.instruction.name],
                        number * self.vectors + v,
                        4 + number,
                        6 + v % 2,
                    )


@contextmanager
def tile_scope(instruction: Instruction) -> Iterator[None]:
    """Configure AMX's registers as 16 rows of 64 bytes, and release them afterwards.

    They belong to the thread, which may run another library's code next.
    """
    if instruction.tile_registers:
        config = Memory.stack("uint8", 64)
        config.store(0, constants("uint8", [1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8]), 64)
        _amx("ldtilecfg", config.address(0))
    yield
    if instruction.tile_registers:
        _amx("tilerelease")


def _amx(name: str, *operands: TirExpr) -> None:
    """Emit an AMX intrinsic. A Python number among the operands names a register."""
    operands = tuple(tirx.const(operand, "int8") if isinstance(operand, int) else operand for operand in operands)
    T.evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *operands))


def dot_products(
    multiplier: Multiplier, lhs: LhsRows, rhs: Memory, columns: Sequence[TirExpr], length: TirExpr, ragged: int
) -> list[list[TirExpr]]:
    """Return the dot product of each row with each column, for columns that are stored along k and padded with zeros.

    `columns` are their offsets in `rhs`. `ragged` is what `length` leaves over after whole vectors, if it leaves any.
    """
    lanes, dtype = multiplier.isa.lanes, multiplier.instruction.operands
    step = lanes * multiplier.instruction.packing
    sums = [[Memory.stack("float32", lanes) for _ in columns] for _ in lhs.starts]
    for register in itertools.chain(*sums):
        register.store(0, zeros("float32", lanes), lanes)

    def run(at: TirExpr, read: Callable[[TirExpr], TirExpr]) -> None:
        loaded = [let(widened(rhs, start + at, step, dtype)) for start in columns]
        for start, row in zip(lhs.starts, sums, strict=True):
            value = let(read(start + at))
            for register, column in zip(row, loaded, strict=True):
                register.store(0, multiplier.step(register.load(0, lanes), value, column), lanes)

    def read_end(at: TirExpr) -> TirExpr:
        # What follows the row in memory may be a NaN, or not be mapped.
        end = Memory.stack(dtype, step)
        end.store(0, zeros(end.storage, step), step)
        end.store(0, lhs.memory.load(at, ragged), ragged)
        return end.load(0, step)

    whole = let(length // step)
    with multiplier.declare(), loop(0, whole) as number:
        run(number * step, lambda at: lhs.memory.load(at, step))
    if ragged:
        with when(length % step != 0):
            run(whole * step, read_end)
    return [[let(fold_lanes(register.load(0, lanes), lanes, operator.add)) for register in row] for row in sums]


def rows_of_dots(rows: int, columns: int) -> int:
    """Return how many of a tile's rows take their dot products together, so that no multiply-add waits for the last."""
    most = -(-_SUMS_IN_FLIGHT // columns)
    return -(-rows // -(-rows // most))
