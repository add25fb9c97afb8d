"""A block's product of two tiles in shared memory, on tensor cores or on CUDA cores.

Of a 16 × 32-byte operand, lane 4g + t holds the words t and t + 4 of the rows g and g + 8. Of the 16 × 8 sums it has
the columns 2t and 2t + 1 of those rows.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.schedules.cuda.emit import Registers, TirExpr, let, perform, unrolled, values_of, word
from tilewright.schedules.cuda.launches import Thread
from tilewright.schedules.cuda.results import Sums
from tilewright.schedules.cuda.staging import Pipeline, byte_offset
from tilewright.search_space.cuda.device import WARP
from tilewright.search_space.cuda.gemm import Gemm, Tile

_SQUARE, _PART_BYTES = 16, 32
_DEPTH = 4  # CUDA cores take this many k at a time: one vector


@dataclass(frozen=True)
class SharedTile:
    """An operand's tile in shared memory, and how it is divided among the warps or threads that multiply."""

    tile: Tile
    start: int  # its offset in bytes within each of the pipeline's buffers
    along_k: bool  # whether k is its contiguous axis
    share: int  # the extent along m or n that one warp or thread takes
    takers: int  # the number of such shares


def on_tensor_cores(
    thread: Thread, gemm: Gemm, sides: Sequence[SharedTile], depth: int, pipeline: Pipeline, sums: Sums
) -> None:
    """Emit the block's product by mma, and leave it in `sums`."""
    a, b = sides
    firsts = let(thread.warp // b.takers * a.share), let(thread.warp % b.takers * b.share)
    totals = Registers(gemm.result.sums, a.share * b.share // WARP, 0)
    held = [[[Registers("uint32", 4) for _ in range(0, side.share, _SQUARE)] for side in sides] for _ in range(2)]
    cells = [(i, j) for i in range(a.share // _SQUARE) for j in range(b.share // 8)]

    def load(buffer: TirExpr, part: int) -> None:
        for side, first, squares in zip(sides, firsts, held[part % 2], strict=True):
            for number, words in enumerate(squares):
                _load_square(thread, gemm.itemsize, side, buffer, first, number * _SQUARE, part, words, side is b)

    def multiply(part: int) -> None:
        rows, columns = held[part % 2]
        for number, (i, j) in enumerate(cells):
            perform(f"tw_mma_{gemm.dtype}", totals.at(4 * number), *rows[i], *list(columns[j // 2])[j % 2 * 2 :][:2])

    pipeline.run_overlapped(depth * gemm.itemsize // _PART_BYTES, load, multiply)
    corner = let(sums.offset(firsts[0] + thread.lane // 4, firsts[1] + thread.lane % 4 * 2))
    for number, (i, j) in enumerate(cells):
        for half in (0, 1):
            pair = [totals[4 * number + 2 * half + c] for c in (0, 1)]
            thread.shared.write(corner + sums.offset(i * _SQUARE + half * 8, j * 8), totals.dtype, pair)


def _load_square(
    thread: Thread,
    itemsize: int,
    side: SharedTile,
    buffer: TirExpr,
    first: TirExpr,
    further: int,
    part: int,
    words: Registers,
    right: bool,
) -> None:
    """Load a square of 16 rows and 32 bytes into `words`.

    Each word is of the `upper` eight rows or not, and of the `later` k or not. mma takes the two sides' words in
    different orders.
    """
    lane, tile, base = thread.lane, side.tile, buffer + side.start

    def quarter(number: TirExpr) -> tuple[TirExpr, TirExpr]:
        return (number // 2, number % 2) if right else (number % 2, number // 2)

    upper, later = quarter(lane // 8)
    if side.along_k:
        at = byte_offset(tile, upper * 8 + lane % 8, later * 16 + part * _PART_BYTES, further) + first * tile.pitch
        perform("tw_matrices", words.at(0), thread.shared.at(base + at))
    elif itemsize == 2:
        at = byte_offset(tile, later * 8 + lane % 8, (first + further + upper * 8) * 2, part * 16)
        perform("tw_matrices_turned", words.at(0), thread.shared.at(base + at))
    else:  # no instruction transposes bytes
        for number, (upper, later) in enumerate(map(quarter, range(4))):
            column, depth = let(first + further + upper * 8 + lane // 4), part * _PART_BYTES + later * 16
            loaded = (
                thread.shared.load(base + byte_offset(tile, lane % 4 * 4 + i, column, depth), 1)[0] for i in range(4)
            )
            words[number] = functools.reduce(operator.or_, (byte << word(8 * i) for i, byte in enumerate(loaded)))


def on_cuda_cores(
    thread: Thread, gemm: Gemm, sides: Sequence[SharedTile], depth: int, pipeline: Pipeline, sums: Sums
) -> None:
    """Emit the block's product by scalar multiply-adds, and leave it in `sums`.

    Neighbouring threads take neighbouring vectors, so a warp's reads fall into different banks. A warp is four threads
    high where it can be, which makes its reads fewest.
    """
    a, b = sides
    warp_width = min(b.takers, max(WARP // min(a.takers, 4), 8))
    across = b.takers // warp_width
    down = thread.warp // across * (WARP // warp_width) + thread.lane // warp_width
    takers = let(down), let(thread.warp % across * warp_width + thread.lane % warp_width)
    totals = Registers("float32", a.share * b.share, 0)
    runs = [1 if side.along_k else min(side.share, 4) for side in sides]
    rows, columns = (
        [taker * run + (i // run * side.takers * run + i % run) for i in range(side.share)]
        for side, taker, run in zip(sides, takers, runs, strict=True)
    )

    def read(side: SharedTile, run: int, owned: Sequence[TirExpr], buffer: TirExpr, k: int) -> list[list[TirExpr]]:
        """Return the thread's elements of one side, by k and then by row or column."""

        def vector(row: TirExpr, column: TirExpr, count: int) -> list[TirExpr]:
            words = thread.shared.load(buffer + side.start + byte_offset(side.tile, row, column * 4), 4 * count)
            return values_of(words, "float32", count)

        if side.along_k:
            return [list(at_k) for at_k in zip(*(vector(at, k, _DEPTH) for at in owned), strict=True)]
        return [[value for at in owned[::run] for value in vector(k + i, at, run)] for i in range(_DEPTH)]

    def compute(_: TirExpr, buffer: TirExpr) -> None:
        for k in range(0, depth, _DEPTH):
            for lefts, rights in zip(
                read(a, runs[0], rows, buffer, k), read(b, runs[1], columns, buffer, k), strict=True
            ):
                _add_outer_product(totals, lefts, rights)

    pipeline.run(compute)
    for i, row in enumerate(rows):
        for j in range(0, b.share, runs[1]):
            thread.shared.write(sums.offset(row, columns[j]), "float32", list(totals)[i * b.share + j :][: runs[1]])


def _add_outer_product(totals: Registers, lefts: Sequence[TirExpr], rights: Sequence[TirExpr]) -> None:
    """Add an outer product to the totals, as two unrolled loops, which keeps the source short."""
    left, right = Registers.of(lefts), Registers.of(rights)
    with unrolled(left.count) as i, unrolled(right.count) as j:
        totals[i * right.count + j] += left[i] * right[j]
