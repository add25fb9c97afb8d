"""The schedule of `linear` and `batch_matmul` on a GPU."""

from __future__ import annotations

from tilewright.schedules.cuda import fragments, staging, warpgroups
from tilewright.schedules.cuda.emit import TirExpr, ceil_div, let, long, minimum, short
from tilewright.schedules.cuda.launches import Launches, Thread
from tilewright.schedules.cuda.results import Results, Sums
from tilewright.schedules.cuda.tile_order import origin_of, tile_count
from tilewright.search_space.cuda.device import VECTOR_BYTES, WARPGROUPS
from tilewright.search_space.cuda.gemm import SUM_PADDING, divisor
from tilewright.search_space.cuda.linear import GemmSpace
from tilewright.search_space.cuda.warps import Warps
from tilewright.search_space.ir.expressions import index_atom
from tilewright.search_space.space import Knobs


def schedule(space: GemmSpace, knobs: Knobs) -> Launches:
    results = Results(space.gemm.result, knobs["split"], (knobs["block_m"], knobs["block_n"]))
    candidate = Launches(space.workload.op, results.scratch)
    if knobs["engine"] == WARPGROUPS:
        warpgroups.launch(candidate, space.warpgroups, knobs, results)
    else:
        _launch(candidate, space.warps, knobs, results)
    results.merge(candidate)
    return candidate


def _launch(candidate: Launches, space: Warps, knobs: Knobs, results: Results) -> None:
    """Add the kernel. Where a pitch is known only at run time, add one for whole vectors and another for the rest."""
    gemm, result, shape = space.gemm, space.gemm.result, (space.threads(knobs), space.shared_bytes(knobs))
    blocks = tile_count(result.batch, result.m, result.n, knobs)
    unknown = {size for size in (gemm.a.pitch, gemm.b.pitch, result.n) if not isinstance(size, int)}
    ragged = index_atom("least", sum(size % (VECTOR_BYTES // gemm.itemsize) for size in unknown), 1)
    for name, aligned, count in (("product", True, blocks * (1 - ragged)), ("ragged", False, blocks * ragged)):
        if count != 0:
            with candidate.kernel(name, count, *shape) as thread:
                _product(thread, space, knobs, results, aligned)


def _product(thread: Thread, space: Warps, knobs: Knobs, results: Results, aligned: bool) -> None:
    """Emit one block's tile of the product: a pipeline of copies to shared memory, the products, and the stores."""
    gemm, depth, tiles = space.gemm, knobs["block_k"], space.tiles(knobs)
    extents, k, itemsize = (knobs["block_m"], knobs["block_n"]), thread.size(gemm.k), gemm.itemsize
    origin = part, batch, *firsts = origin_of(thread.block, thread, gemm.result, knobs)
    steps = short(ceil_div(k, depth))
    steps_per_part = let(ceil_div(steps, knobs["split"]))
    sides = [
        fragments.SharedTile(tile, start, side.along_k, share, extent // share)
        for side, tile, start, share, extent in zip(
            (gemm.a, gemm.b), tiles, (0, tiles[0].bytes), (knobs["tile_m"], knobs["tile_n"]), extents, strict=True
        )
    ]

    def remaining(total: TirExpr, first: TirExpr, size: int) -> TirExpr:
        return size if isinstance(total, int) and total % size == 0 else short(minimum(total - first, size))

    def fetch(step: TirExpr, buffer: TirExpr) -> None:
        """Copy both sides' tiles for one step along k into a buffer in shared memory."""
        along = let(long(part * steps_per_part + step) * depth)
        for side, staged, first, extent in zip((gemm.a, gemm.b), sides, firsts, extents, strict=True):
            pitch, rows = thread.size(side.pitch), thread.size(side.extent) if side.along_k else k
            spans = [(first, extent), (along, depth)]
            (row, height), (column, width) = spans if side.along_k else reversed(spans)
            known = isinstance(pitch, int) or not aligned
            piece = max(divisor(side.pitch * itemsize, knobs["vector"]), itemsize) if known else knobs["vector"]
            start = ((long(batch) * rows + row) * pitch + column) * itemsize
            present = remaining(rows, row, height), remaining(pitch, column, width) * itemsize
            source = thread.memories[side.name]
            staging.copy(thread, staged.tile, buffer + staged.start, source, start, pitch * itemsize, piece, present)

    count = minimum(steps - part * steps_per_part, steps_per_part)
    pipeline = staging.Pipeline(knobs["stages"], sum(tile.bytes for tile in tiles), count, fetch)
    multiply = fragments.on_tensor_cores if gemm.tensor_cores else fragments.on_cuda_cores
    sums = Sums(*extents, SUM_PADDING)
    multiply(thread, gemm, sides, depth, pipeline, sums)
    results.store(thread, sums, origin, aligned)
