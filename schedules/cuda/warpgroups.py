"""A dense product on Hopper. One thread of a block copies, and the warps before it multiply and store."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

from tilewright.schedules.cuda import hopper
from tilewright.schedules.cuda.emit import (
    Registers,
    TirExpr,
    ceil_div,
    let,
    long,
    loop,
    minimum,
    perform,
    pure,
    short,
    warp_barrier,
)
from tilewright.schedules.cuda.launches import Launches, TensorMap, Thread
from tilewright.schedules.cuda.results import Results, Sums
from tilewright.schedules.cuda.tile_order import origin_of, tile_count
from tilewright.search_space.cuda.device import WARP, WARPGROUP
from tilewright.search_space.cuda.gemm import SUM_PADDING, Side
from tilewright.search_space.cuda.warpgroups import BARRIER_BYTES, GROUP_ROWS, SLAB_BYTES, WARP_ROWS, Warpgroups
from tilewright.search_space.ir.expressions import fixed
from tilewright.search_space.space import Knobs

_WARPS = WARPGROUP // WARP


def launch(candidate: Launches, engine: Warpgroups, knobs: Knobs, results: Results) -> None:
    """Add the kernel, with a tensor map for each side."""
    gemm, result = engine.gemm, engine.gemm.result
    maps = [
        TensorMap(side.name, gemm.itemsize, result.batch, rows, fixed(side.pitch), box_rows)
        for side, extent in ((gemm.a, knobs["block_m"]), (gemm.b, knobs["block_n"]))
        for rows, box_rows in [(side.extent, extent) if side.along_k else (gemm.k, engine.slab)]
    ]
    wgmma = hopper.instruction(gemm.dtype, knobs["block_n"], (not gemm.a.along_k, not gemm.b.along_k))
    shape = tile_count(result.batch, result.m, result.n, knobs), engine.threads(knobs), engine.shared_bytes(knobs)
    with candidate.kernel("product", *shape, maps=maps, instruction=wgmma, persistent=True) as thread:
        _Block(thread, engine, knobs, results).emit()


class _Block:
    """An emitter of one block.

    A stage holds its slabs in turn, and a slab the left side's rows and then the right's.
    """

    def __init__(self, thread: Thread, engine: Warpgroups, knobs: Knobs, results: Results) -> None:
        """Set up the ring of stages and, if warpgroups take turns, the baton that passes between them."""
        self.thread, self.engine, self.gemm, self.knobs, self.results = thread, engine, engine.gemm, knobs, results
        self.warps, self.slabs = engine.multiplying_warps(knobs), knobs["block_k"] // engine.slab
        gates = engine.shared_bytes(knobs) - knobs["stages"] * BARRIER_BYTES
        self.warp = dataclasses.replace(thread, number=let(thread.lane), count=WARP)
        self.baton = hopper.Baton(thread, gates - BARRIER_BYTES) if knobs["turns"] > 1 else None
        takers = self.warps // knobs["turns"]
        self.ring = hopper.Ring(thread, knobs["stages"], engine.stage_bytes(knobs), takers, gates, maps=2)

    def emit(self) -> None:
        hopper.in_roles(self.thread, self.ring, self.warps, self._multiply, self._copy)

    @contextlib.contextmanager
    def _tiles(self, first: TirExpr = 0, stride: int = 1) -> Iterator[tuple[TirExpr, tuple[TirExpr, ...], TirExpr]]:
        """Loop over this block's tiles, or every second one.

        Yield each one's turn, origin and number of steps along k.
        """
        thread, result, blocks = self.thread, self.gemm.result, let(pure("tw_blocks", "int32"))
        total = short(tile_count(thread.size(result.batch), thread.size(result.m), thread.size(result.n), self.knobs))
        steps, per_part = ceil_div(self.engine.k, self.knobs["block_k"]), self.engine.steps(self.knobs)
        with loop(ceil_div((total - thread.block - 1) // blocks + 1 - first, stride)) as number:
            turn = let(first + number * stride)
            origin = origin_of(let(thread.block + turn * blocks), thread, result, self.knobs)
            yield (
                turn,
                origin,
                per_part if steps % per_part == 0 else let(minimum(steps - origin[0] * per_part, per_part)),
            )

    def _slab_offset(self, slab: int, row: TirExpr) -> TirExpr:
        return (slab * (self.knobs["block_m"] + self.knobs["block_n"]) + row) * SLAB_BYTES

    def _copy(self) -> None:
        """Emit the producer's loop, which has TMA fill the ring's buffers with both sides of each step along k."""
        knobs, gemm, depth = self.knobs, self.gemm, self.engine.slab
        with self._tiles() as (_, (part, batch, top, left), steps), loop(steps) as step:
            buffer, gate = self.ring.fill()
            sides = (1, gemm.b, left, knobs["block_m"], knobs["block_n"]), (0, gemm.a, top, 0, knobs["block_m"])
            for slab, (number, side, first, row, extent) in itertools.product(range(self.slabs), sides):
                k = (part * self.engine.steps(knobs) + step) * knobs["block_k"] + slab * depth
                for further in range(0, extent, extent if side.along_k else depth):
                    corner = [short(first + further), k]
                    if not side.along_k:
                        corner.reverse()
                    to = self.thread.shared.at(buffer + self._slab_offset(slab, row + further))
                    perform("tw_copy_box", to, number, batch, *corner, gate)

    def _multiply(self) -> None:
        """Emit the consumers' loop, which multiplies the ring's buffers with wgmma and stores each finished tile."""
        knobs, gemm, ring = self.knobs, self.gemm, self.ring
        group, per_thread = let(ring.warp // _WARPS), knobs["block_n"] // 2
        first, first_turn = (0, group) if self.baton else (let(group * knobs["tile_m"]), 0)
        heights = range(knobs["tile_m"] // GROUP_ROWS)

        def operand(side: Side, start: TirExpr, part: int) -> TirExpr:
            """Return the address of one part of a side. Transposed, a part is 16 rows of the box."""
            return self.thread.shared.at(start + part * (hopper.PART_BYTES if side.along_k else 16 * SLAB_BYTES))

        with self._tiles(first_turn, knobs["turns"]) as (turn, origin, steps):
            totals = Registers(gemm.result.sums, per_thread * len(heights))
            if self.baton:
                ring.go_to(long(turn) * steps)
            with self.baton.held(turn) if self.baton else contextlib.nullcontext(), loop(steps) as step:
                buffer = ring.take()
                with hopper.products():
                    for slab, part, i in itertools.product(
                        range(self.slabs), range(SLAB_BYTES // hopper.PART_BYTES), heights
                    ):
                        a = operand(gemm.a, buffer + self._slab_offset(slab, first + i * GROUP_ROWS), part)
                        b = operand(gemm.b, buffer + self._slab_offset(slab, knobs["block_m"]), part)
                        perform("tw_group_mma", totals.at(i * per_thread), a, b, 1 if slab or part else step)
                if not isinstance(step, int):
                    ring.release(2, step > 0)
            hopper.finish(totals)
            ring.release()
            for i in heights:
                top = let(origin[2] + first + (i * GROUP_ROWS + ring.warp % _WARPS * WARP_ROWS))
                self._store(list(totals)[i * per_thread :][:per_thread], (*origin[:2], top, origin[3]))

    def _store(self, totals: list[TirExpr], origin: tuple[TirExpr, ...]) -> None:
        """Store a warp's 16 rows. Lane 4g + t has the columns 2t and 2t + 1 of each eight, in the rows g and g + 8."""
        thread, engine, (part, batch, top, left) = self.thread, self.engine, origin
        width = engine.piece_columns(self.knobs)
        start = self.knobs["stages"] * engine.stage_bytes(self.knobs) // 4 + thread.warp * (
            WARP_ROWS * (width + SUM_PADDING)
        )
        sums = Sums(WARP_ROWS, width, SUM_PADDING, start=let(start))
        corner = let(sums.offset(thread.lane // 4, thread.lane % 4 * 2))
        for first in range(0, self.knobs["block_n"], width):
            for column, half in itertools.product(range(0, width, 8), (0, 1)):
                pair = totals[(first + column) // 2 + 2 * half :][:2]
                thread.shared.write(corner + (half * 8 * (width + SUM_PADDING) + column), self.gemm.result.sums, pair)
            self.results.store(self.warp, sums, (part, batch, top, left + first), meet=warp_barrier)
            warp_barrier()
