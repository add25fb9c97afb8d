"""`linear` and `batch_matmul` on a GPU."""

from __future__ import annotations

from tilewright.schedules.cuda import fragments, staging
from tilewright.schedules.cuda.emit import Expr, ceil_div, let, long, minimum, short
from tilewright.schedules.cuda.launches import Launches, Thread
from tilewright.schedules.cuda.results import Results, Sums
from tilewright.search_space.cuda.device import VECTOR_BYTES
from tilewright.search_space.cuda.gemm import divisor
from tilewright.search_space.cuda.linear import SUM_PADDING, GemmSpace
from tilewright.search_space.ir.expressions import index_atom
from tilewright.search_space.space import Knobs


def schedule(space: GemmSpace, knobs: Knobs) -> Launches:
    """Where a pitch is known only at run time, one kernel takes whole vectors and another the rest."""
    gemm, result, results = space.gemm, space.gemm.result, Results(space.gemm.result, knobs["split"])
    candidate, shape = Launches(space.workload.op, results.scratch), (space.threads(knobs), space.shared_bytes(knobs))
    blocks = result.batch * knobs["split"] * ceil_div(result.m, knobs["block_m"]) * ceil_div(result.n, knobs["block_n"])
    unknown = {size for size in (gemm.a.pitch, gemm.b.pitch, result.n) if not isinstance(size, int)}
    ragged = index_atom("least", sum(size % (VECTOR_BYTES // gemm.itemsize) for size in unknown), 1)
    for name, aligned, count in (("product", True, blocks * (1 - ragged)), ("ragged", False, blocks * ragged)):
        if count != 0:
            with candidate.kernel(name, count, *shape) as thread:
                _product(thread, space, knobs, results, aligned)
    results.merge(candidate)
    return candidate


def _product(thread: Thread, space: GemmSpace, knobs: Knobs, results: Results, aligned: bool) -> None:
    gemm, depth, tiles = space.gemm, knobs["block_k"], space.tiles(knobs)
    extents, k, itemsize = (knobs["block_m"], knobs["block_n"]), thread.size(gemm.k), gemm.itemsize
    origin = part, batch, *firsts = _origin(thread, space, knobs)
    steps = short(ceil_div(k, depth))
    each = let(ceil_div(steps, knobs["split"]))
    sides = [
        fragments.SharedTile(tile, start, side.along_k, share, extent // share)
        for side, tile, start, share, extent in zip(
            (gemm.a, gemm.b), tiles, (0, tiles[0].bytes), (knobs["tile_m"], knobs["tile_n"]), extents, strict=True
        )
    ]

    def left(total: Expr, first: Expr, size: int) -> Expr:
        return size if isinstance(total, int) and total % size == 0 else short(minimum(total - first, size))

    def fetch(step: Expr, buffer: Expr) -> None:
        along = let(long(part * each + step) * depth)
        for side, staged, first, extent in zip((gemm.a, gemm.b), sides, firsts, extents, strict=True):
            pitch, rows = thread.size(side.pitch), thread.size(side.extent) if side.along_k else k
            (row, high), (column, wide) = ((first, extent), (along, depth))[:: 1 if side.along_k else -1]
            known = isinstance(pitch, int) or not aligned
            piece = max(divisor(side.pitch * itemsize, knobs["vector"]), itemsize) if known else knobs["vector"]
            start = ((long(batch) * rows + row) * pitch + column) * itemsize
            there = left(rows, row, high), left(pitch, column, wide) * itemsize
            source = thread.memories[side.name]
            staging.copy(thread, staged.tile, buffer + staged.start, source, start, pitch * itemsize, piece, there)

    count = minimum(steps - part * each, each)
    pipeline = staging.Pipeline(knobs["stages"], sum(tile.bytes for tile in tiles), count, fetch)
    multiply = fragments.on_tensor_cores if gemm.tensor_cores else fragments.on_cuda_cores
    sums = Sums(*extents, SUM_PADDING)
    multiply(thread, gemm, sides, depth, pipeline, sums)
    results.store(thread, sums, origin, aligned)


def _origin(thread: Thread, space: GemmSpace, knobs: Knobs) -> tuple[Expr, Expr, Expr, Expr]:
    """The block's part of the sum, its batch, and its first row and column."""
    result, split, group = space.gemm.result, knobs["split"], knobs["group"]
    down, across = (
        short(ceil_div(thread.size(n), knobs[name])) for n, name in ((result.m, "block_m"), (result.n, "block_n"))
    )
    outer, tile = let(thread.block // (down * across)), let(thread.block % (down * across))
    top, within = let(tile // across // group * group), let(tile % (minimum(down, group) * across))
    height = let(minimum(down - top, group))
    row, column = long(top + within % height) * knobs["block_m"], long(within // height) * knobs["block_n"]
    return (
        let(outer % split) if split > 1 else 0,
        0 if result.batch == 1 else let(outer // split),
        let(row),
        let(column),
    )
