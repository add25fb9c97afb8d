"""The innermost loops of a matrix product: a tile of sums held in vector registers over a run of K."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.emit import Expr, Memory, fold_lanes, let, loop, splat, when, zeros
from tilewright.search_space.hardware import ISAS

# Two multiply-add units with a latency of four cycles need this many independent sums.
_SUMS_IN_FLIGHT = 8
# TVM's LLVM back end has no bfloat type, so the intrinsic is reached through a wrapper that is inlined.
_PAIR_DOT = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define <16 x float> @pair_dot(<16 x float> %sum, <16 x i32> %x, <16 x i32> %w) {
  %a = bitcast <16 x i32> %x to <32 x bfloat>
  %b = bitcast <16 x i32> %w to <32 x bfloat>
  %r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %sum, <32 x bfloat> %a, <32 x bfloat> %b)
  ret <16 x float> %r
}
"""
_ORDERED_FMA = """
define <8 x float> @ordered_fma(<8 x float> %sum, <8 x float> %x, <8 x float> %w) {
  %r = call <8 x float> asm sideeffect "vfmadd231ps $2, $3, $0", "=x,0,x,x"
    (<8 x float> %sum, <8 x float> %x, <8 x float> %w) nounwind
  ret <8 x float> %r
}
"""
_AVX2 = ISAS["avx2"]


@dataclass(frozen=True)
class Operand:
    """Part of a matrix: `stride` elements lie between rows of x, and between steps or columns of a panel."""

    memory: Memory
    start: Expr
    stride: int


@dataclass(frozen=True)
class Fma:
    """Multiply-add in float32, one k at a time. Narrower weights are widened as they are loaded."""

    lanes: int

    def vector(self, memory: Memory, offset: Expr) -> Expr:
        return memory.load_float(offset, self.lanes)

    def broadcast(self, memory: Memory, offset: Expr) -> Expr:
        return splat(memory.load_float(offset), self.lanes)

    def accumulate(self, total: Expr, x: Expr, weight: Expr) -> Expr:
        return x * weight + total

    def declare(self) -> AbstractContextManager[Any]:
        """The scope in which `accumulate` may be used."""
        return nullcontext()


@dataclass(frozen=True)
class PairDot(Fma):
    """AVX-512 `vdpbf16ps`: each lane adds the products of two bfloat16 pairs to a float32 sum."""

    def vector(self, memory: Memory, offset: Expr) -> Expr:
        return memory.load(offset, 2 * self.lanes)

    def broadcast(self, memory: Memory, offset: Expr) -> Expr:
        return splat(tirx.reinterpret("uint32", memory.load(offset, 2)), self.lanes)

    def accumulate(self, total: Expr, x: Expr, weight: Expr) -> Expr:
        words = (tirx.reinterpret("uint32x16", operand) for operand in (x, weight))
        return tirx.call_pure_extern(total.ty, "pair_dot", total, *words)

    def declare(self) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = T.attr(0, "pragma_import_llvm", _PAIR_DOT)
        return scope


@dataclass(frozen=True)
class OrderedFma(Fma):
    """AVX2's multiply-add, in place and in the order written. In an unrolled tile that takes every register, LLVM
    would load ahead and then keep a sum on the stack, which halves the speed."""

    def accumulate(self, total: Expr, x: Expr, weight: Expr) -> Expr:
        return tirx.call_extern(total.ty, "ordered_fma", total, x, weight)

    def declare(self) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = T.attr(0, "pragma_import_llvm", _ORDERED_FMA)
        return scope


def chains_for(rows: int, vectors: int, unroll: int) -> int:
    """Copies of a small tile's sums, which take turns so that no multiply-add waits for the last."""
    return max(1, min(unroll, _SUMS_IN_FLIGHT // (rows * vectors)))


class RegisterTile:
    """A tile of sums, from zero."""

    def __init__(self, unit: Fma, rows: int, vectors: int, unroll: int) -> None:
        # Beside the sums stand the weight's vectors and one broadcast of x.
        if unit == Fma(_AVX2.lanes) and (rows + 1) * vectors + 1 >= _AVX2.registers:
            unit = OrderedFma(unit.lanes)
        self.unit, self.rows, self.vectors, self.unroll = unit, rows, vectors, unroll
        chains, lanes = range(chains_for(rows, vectors, unroll)), unit.lanes
        self._sums = [[[Memory.stack("float32", lanes) for _ in range(vectors)] for _ in range(rows)] for _ in chains]
        for register in (register for chain in self._sums for row in chain for register in row):
            register.store(0, zeros("float32", lanes), lanes)

    def add(
        self,
        x: Memory,
        starts: Sequence[Expr],
        pace: Expr,
        weight: Memory,
        weight_start: Expr,
        weight_pace: int,
        steps: Expr,
        prefetch: Callable[[Expr, int], None] | None = None,
        streams: int = 1,
    ) -> None:
        """Add `steps` outer products. Each row of x has its start, and a step moves x and the weight by
        their paces. `prefetch(step, count)` is called before each run of `count` steps. With several `streams`,
        the steps are cut into that many ranges, which take turns."""
        unit, lanes, unroll = self.unit, self.unit.lanes, self.unroll if streams == 1 else streams

        def run(first: Expr, count: int, chain: int = 0) -> None:
            x_at, weight_at = let(first * pace), let(weight_start + first * weight_pace)
            for step in range(count):
                offsets = range(step * weight_pace, (step + 1) * weight_pace, weight_pace // self.vectors)
                loaded = [let(unit.vector(weight, weight_at + offset)) for offset in offsets]
                for start, row in zip(starts, self._sums[(chain + step) % len(self._sums)], strict=True):
                    value = let(unit.broadcast(x, x_at + start + step * pace))
                    for register, column in zip(row, loaded, strict=True):
                        register.store(0, unit.accumulate(register.load(0, lanes), value, column), lanes)

        runs = let(steps // unroll)
        with unit.declare(), loop(0, runs) as number:
            if prefetch:
                prefetch(number * unroll, unroll)
            if streams == 1:
                run(number * unroll, unroll)
            for stream in range(streams if streams > 1 else 0):
                run(runs * stream + number, 1, stream)
        if unroll > 1 and not (isinstance(steps, int) and steps % unroll == 0):
            with loop(runs * unroll, steps) as step:
                run(step, 1)

    def sums(self) -> list[list[Expr]]:
        """By row and vector."""
        return [
            [
                functools.reduce(operator.add, (chain[r][v].load(0, self.unit.lanes) for chain in self._sums))
                for v in range(self.vectors)
            ]
            for r in range(self.rows)
        ]


def dot_products(
    unit: Fma, x: Memory, starts: Sequence[Expr], weight: Operand, columns: int, step: int, length: Expr, ragged: int
) -> list[list[Expr]]:
    """Rows of x, each from its start, times `columns` columns that are stored along K and padded with zeros.

    A vector holds `step` elements of K. `ragged` is what `length` leaves over after whole vectors, if it leaves any.
    """
    lanes = unit.lanes
    sums = [[Memory.stack("float32", lanes) for _ in range(columns)] for _ in starts]
    for register in (register for row in sums for register in row):
        register.store(0, zeros("float32", lanes), lanes)

    def run(at: Expr, read: Callable[[Expr], Expr]) -> None:
        loaded = [let(unit.vector(weight.memory, weight.start + at + c * weight.stride)) for c in range(columns)]
        for start, row in zip(starts, sums, strict=True):
            value = let(read(start + at))
            for register, column in zip(row, loaded, strict=True):
                register.store(0, unit.accumulate(register.load(0, lanes), value, column), lanes)

    def read_end(at: Expr) -> Expr:
        # What follows the row in memory may be a NaN, or not be mapped.
        end = Memory.stack(x.dtype, step)
        end.store(0, zeros(end.storage, step), step)
        end.store(0, x.load(at, ragged), ragged)
        return unit.vector(end, 0)

    whole = let(length // step)
    with loop(0, whole) as number:
        run(number * step, functools.partial(unit.vector, x))
    if ragged:
        with when(length % step != 0):
            run(whole * step, read_end)
    return [[let(fold_lanes(register.load(0, lanes), lanes, operator.add)) for register in row] for row in sums]


def rows_of_dots(rows: int, columns: int) -> int:
    """How many of a tile's rows take their dot products together, so that no multiply-add waits for the last."""
    most = -(-_SUMS_IN_FLIGHT // columns)
    return -(-rows // -(-rows // most))
