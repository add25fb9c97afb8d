"""The first kernel of a low-bit product, for an x that cannot be read as it is.

It gathers and pads x, and splits it into bfloat16 terms or quantises it. A warp takes one block of one row.
"""

from __future__ import annotations

import functools
import math

from tvm import tirx

from tilewright.schedules.cuda.emit import (
    TirExpr,
    as_type,
    ceil_div,
    exchanged,
    let,
    long,
    minimum,
    pure,
    select,
    values_of,
    word,
    words_of,
)
from tilewright.schedules.cuda.launches import Launches, Thread
from tilewright.search_space.cuda.code_tiles import CHUNK, STEP, CodeTiles, InputTerms
from tilewright.search_space.cuda.device import WARP
from tilewright.search_space.ir.expressions import Size
from tilewright.search_space.operators.quantized_linear import LEAST_STEP, TINY_BLOCK, TINY_BOOST

PREPARED, SCALES = "prepared", "x_scales"
_WARPS = 4
_INFINITY_BITS = 0x7F800000


def scratch(tiles: CodeTiles, x: InputTerms) -> dict[str, Size]:
    m = tiles.op.rows
    sizes = {PREPARED: m * x.terms * tiles.chunks * CHUNK * x.itemsize} if x.prepared else {}
    return sizes | ({SCALES: 4 * m * tiles.blocks} if tiles.op.quantizes_x else {})


def prepare(candidate: Launches, tiles: CodeTiles, x: InputTerms) -> None:
    """Add the kernel that writes x in the form that `x` describes."""
    op, per_lane = tiles.op, tiles.unit // WARP
    with candidate.kernel("prepare", ceil_div(op.rows * tiles.blocks, _WARPS), _WARPS * WARP) as thread:
        item = let(minimum(long(thread.block) * _WARPS + thread.warp, thread.size(op.rows) * tiles.blocks - 1))
        row, block = let(item // tiles.blocks), let(item % tiles.blocks)
        indices = (thread.lane * per_lane + i for i in range(per_lane))
        values = [_element(thread, tiles, row, block, let(_dealt(i, x)) if x.dealt else i) for i in indices]
        if op.quantizes_x:
            values = _quantized(thread, item, values)
        for term in range(x.terms):
            offset = ((row * x.terms + term) * tiles.blocks + block) * tiles.unit + thread.lane * per_lane
            stored = [_leading(value) for value in values] if term < x.terms - 1 else values
            thread.memories[PREPARED].write(
                offset, x.dtype, [as_type("int32", v) for v in stored] if tiles.integers else stored
            )
            if term < x.terms - 1:  # an infinity leaves no rest
                values = [
                    let(select(tirx.EQ(v, s), as_type("float32", 0), v - s))
                    for v, s in zip(values, stored, strict=True)
                ]


def _dealt(index: TirExpr, x: InputTerms) -> TirExpr:
    """Return the position that is stored at `index`. Each of four lanes has eight, and they take turns by words."""
    per_word = 4 // x.itemsize
    turn, lane = index % STEP // (4 * per_word), index // per_word % 4
    return index // STEP * STEP + 8 * lane + turn * per_word + index % per_word


def _element(thread: Thread, tiles: CodeTiles, row: TirExpr, block: TirExpr, within: TirExpr) -> TirExpr:
    """Return one input as float32, which holds every input exactly. Padding is 0."""
    op, x = tiles.op, thread.memories["x"]
    wanted = let(block * op.block + within)
    k = let(minimum(wanted, op.k - 1))
    if op.weight.act_order:
        k = long(thread.memories["weight"].read(k + tiles.order_start // 4, "int32")[0])
    if op.dtype == "int4":
        value = x.read(row * (op.k // 2) + k // 2, "int8")[0]
        value = select(tirx.EQ(k % 2, as_type("int64", 0)), ((value & 15) ^ 8) - 8, value >> 4)
    else:
        value = x.read(row * op.k + k, op.dtype)[0]
    return let(select(tirx.And(within < op.block, wanted < op.k), value.astype("float32"), as_type("float32", 0)))


def _leading(value: TirExpr) -> TirExpr:
    """Round a value to bfloat16 towards 0, so that the largest float32 does not become infinite."""
    return values_of([words_of([value], "float32")[0] & word(0xFFFF0000)], "float32", 1)[0]


def _quantized(thread: Thread, item: TirExpr, values: list[TirExpr]) -> list[TirExpr]:
    """Store a block's scale, and return its values in units of that. A NaN or an infinity makes the scale a NaN.

    Magnitudes order as their bits do, with NaNs on top.
    """
    largest = functools.reduce(
        tirx.max, ((bits & word(0x7FFFFFFF)).astype("int32") for bits in words_of(values, "float32"))
    )
    for lanes in (16, 8, 4, 2, 1):
        largest = let(largest)
        largest = tirx.max(largest, exchanged(largest, "int32", lanes))
    largest = let(largest)
    magnitude, one = let(values_of([word(largest)], "float32", 1)[0]), as_type("float32", 1)
    tiny, step = let(magnitude < TINY_BLOCK), let(magnitude / 127.0)
    bits = words_of([step], "float32")[0] + select(tirx.And(tiny, step * 127.0 < magnitude), word(1), word(0))
    step, boost = let(values_of([bits], "float32", 1)[0]), let(select(tiny, one * TINY_BOOST, one))
    scale = select(largest < _INFINITY_BITS, step, as_type("float32", math.nan))
    thread.memories[SCALES].write(item, "float32", [scale])
    factor = let(127.0 / select(tiny, tirx.max(step * boost, one * (LEAST_STEP * TINY_BOOST)) * 127.0, magnitude))
    return [let(pure("rint", "float32", value * boost * factor)) for value in values]
