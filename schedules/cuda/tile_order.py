"""The order in which blocks take the tiles of a dense product."""

from __future__ import annotations

from tilewright.schedules.cuda.emit import TirExpr, ceil_div, let, long, minimum, short
from tilewright.schedules.cuda.launches import Thread
from tilewright.search_space.cuda.gemm import GemmOutput
from tilewright.search_space.space import Knobs


def tile_count(batch: TirExpr, m: TirExpr, n: TirExpr, knobs: Knobs) -> TirExpr:
    return batch * knobs["split"] * ceil_div(m, knobs["block_m"]) * ceil_div(n, knobs["block_n"])


def origin_of(
    number: TirExpr, thread: Thread, result: GemmOutput, knobs: Knobs
) -> tuple[TirExpr, TirExpr, TirExpr, TirExpr]:
    """Return a tile's part of the sum, its batch, its first row and its first column."""
    split, group = knobs["split"], knobs["group"]
    down, across = (
        short(ceil_div(thread.size(n), knobs[name])) for n, name in ((result.m, "block_m"), (result.n, "block_n"))
    )
    outer, tile = let(number // (down * across)), let(number % (down * across))
    top, within = let(tile // across // group * group), let(tile % (minimum(down, group) * across))
    height = let(minimum(down - top, group))
    row, column = long(top + within % height) * knobs["block_m"], long(within // height) * knobs["block_n"]
    return (
        let(outer % split) if split > 1 else 0,
        0 if result.batch == 1 else let(outer // split),
        let(row),
        let(column),
    )
