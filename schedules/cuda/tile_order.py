"""Which tile of a dense product has which number."""

from __future__ import annotations

from tilewright.schedules.cuda.emit import Expr, ceil_div, let, long, minimum, short
from tilewright.schedules.cuda.launches import Thread
from tilewright.search_space.cuda.gemm import GemmOutput
from tilewright.search_space.space import Knobs


def tile_count(batch: Expr, m: Expr, n: Expr, knobs: Knobs) -> Expr:
    return batch * knobs["split"] * ceil_div(m, knobs["block_m"]) * ceil_div(n, knobs["block_n"])


def origin_of(number: Expr, thread: Thread, result: GemmOutput, knobs: Knobs) -> tuple[Expr, Expr, Expr, Expr]:
    """The tile's part of the sum, its batch, and its first row and column."""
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
