"""Tiles on their way through shared memory: their copies, and the pipeline that keeps several in flight."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.schedules.cuda.emit import DeviceMemory, Registers, TirExpr, all_of, barrier, let, loop, perform, when
from tilewright.schedules.cuda.launches import Thread
from tilewright.search_space.cuda.device import VECTOR_BYTES
from tilewright.search_space.cuda.gemm import Tile

_BANKS_BYTES, _PERIOD = 128, 8
_MOST_UNROLLED = 16


def byte_offset(tile: Tile, row: TirExpr, column: TirExpr, further: int = 0) -> TirExpr:
    """Return the byte offset in a tile of a column of `row` + `further`.

    The swizzle repeats every eight rows, so multiples of eight in `further` are added as a constant.
    """
    row, further = row + further % _PERIOD, further - further % _PERIOD
    if tile.swizzled and tile.width > VECTOR_BYTES:
        turn = row // max(_BANKS_BYTES // tile.width, 1) % min(tile.width // VECTOR_BYTES, _PERIOD)
        column = column ^ turn * VECTOR_BYTES
    return row * tile.pitch + column + further * tile.pitch


def copy(
    thread: Thread,
    tile: Tile,
    to: TirExpr,
    source: DeviceMemory,
    start: TirExpr,
    pitch: TirExpr,
    piece: int,
    present: tuple[TirExpr, TirExpr],
) -> None:
    """Begin to copy a tile from the bytes at `start`, whose rows are `pitch` apart, to the offset `to`.

    `present` is how many rows exist, and how many bytes of each. The rest of the tile becomes zeros.
    """
    piece, start = min(piece, tile.width), let(start)
    across, (rows, width) = tile.width // piece, map(let, present)
    whole, rest = divmod(tile.rows * across, thread.count)

    def one(row: TirExpr, column: TirExpr, further: int = 0) -> None:
        edges = (row + further, rows, tile.rows), (column, width, tile.width)
        inside = all_of(*(at < limit for at, limit, full in edges if not (isinstance(limit, int) and limit >= full)))
        address = source.at(start + row.astype("int64") * pitch + column + further * pitch)
        perform(f"tw_fetch{piece}", thread.shared.at(to + byte_offset(tile, row, column, further)), address, inside)

    def numbered(turn: TirExpr) -> None:
        if isinstance(turn, int) and thread.count % across == 0:
            one(thread.number // across, thread.number % across * piece, turn * thread.count // across)
        else:
            number = let(thread.number + turn * thread.count)
            one(number // across, number % across * piece)

    if whole > _MOST_UNROLLED:
        with loop(whole) as turn:
            numbered(turn)
    else:
        for turn in range(whole):
            numbered(turn)
    if rest:
        with when(thread.number < rest):
            numbered(whole)


class Pipeline:
    """A software pipeline of `count` steps through `stages` buffers of `size` bytes.

    `fetch(step, buffer)` begins the copies of a step into a buffer.
    """

    def __init__(self, stages: int, size: int, count: TirExpr, fetch: Callable[[TirExpr, TirExpr], None]) -> None:
        self._stages, self._size, self._count, self._fetch = stages, size, let(count), fetch
        self._buffers = Registers("int32", 2)  # the one being read, and the one before it
        self._buffers[0], self._buffers[1] = 0, (stages - 1) * size
        with loop(stages - 1) as step:
            self._begin(step, step * size)

    def run(self, compute: Callable[[TirExpr, TirExpr], None]) -> None:
        """Emit the loop over the steps. `compute(step, buffer)` uses a buffer that has arrived."""
        with loop(self._count) as step:
            self._arrive()
            self._begin(step + (self._stages - 1), let(self._buffers[1]))
            compute(step, let(self._buffers[0]))
            self._turn()
        self._drain()

    def run_overlapped(self, parts: int, load: Callable[[TirExpr, int], None], multiply: Callable[[int], None]) -> None:
        """Emit the loop with each step in an even number of `parts`, each loaded while the one before is multiplied."""
        self._arrive()
        load(let(self._buffers[0]), 0)
        with loop(self._count) as step:
            for part in range(parts):
                if part == parts - 1:
                    self._arrive()
                    self._turn()
                load(let(self._buffers[0]), (part + 1) % parts)
                if part == 0:
                    self._begin(step + (self._stages - 1), let(self._buffers[1]))
                multiply(part)
        self._drain()

    def _begin(self, step: TirExpr, buffer: TirExpr) -> None:
        if (wanted := step < self._count) is not False:
            with when(wanted):
                self._fetch(step, buffer)
        perform("tw_commit")  # even if empty, so that the waits can count

    def _arrive(self) -> None:
        perform("tw_wait", self._stages - 2)
        barrier()

    def _turn(self) -> None:
        self._buffers[1] = self._buffers[0]
        self._buffers[0] = (self._buffers[0] + self._size) % (self._stages * self._size)

    def _drain(self) -> None:
        """Wait for all copies, after which the buffers are free for the sums."""
        perform("tw_wait", 0)
        barrier()
