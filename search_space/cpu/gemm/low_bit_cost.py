"""An analytic model of a low-bit contraction. Its terms are the learned model's features."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.search_space.cpu.blocking import ceil_div
from tilewright.search_space.cpu.costs import (
    FAR_BYTES_PER_CYCLE,
    FMA_LATENCY,
    FMA_PER_CYCLE,
    L2_BYTES_PER_CYCLE,
    TASK_CYCLES,
    TILE_CYCLES,
    grid_features,
    tile_features,
)
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.space import Cost, Knobs

if TYPE_CHECKING:
    from tilewright.search_space.cpu.gemm.low_bit import LowBitSpace

# The share of the weight's transfer time that arithmetic does not hide, by kind of prefetch.
_EXPOSED = {"none": 0.5, "close": 0.3, "near": 0.25, "far": 0.3, "next": 0.15}


def analyse(space: LowBitSpace, knobs: Knobs) -> Cost:
    m, hardware, panels, grid = space.m, space.hardware, space.panels(knobs), space.grid(knobs)
    dot, rows, vectors = space.instruction(knobs), knobs["rows"], knobs["vectors"]
    threads, in_tiles = knobs["threads"], knobs["decode"] == "tile"
    steps = panels.units * panels.unit / dot.packing
    all_vectors = panels.columns / panels.lanes
    k_blocks = grid.slices * ceil_div(ceil_div(panels.blocks, grid.slices), knobs["block_k"])
    shared = knobs["block_k"] * panels.block * panels.width * (4 / dot.packing if in_tiles else panels.bits / 8)

    # Instructions to decode one vector for one step. They can use ports that cannot multiply.
    decoding = 1.5 if knobs["dot"] == "fma" else 0 if panels.bits == 8 else 0.4
    scaling = 1.5 if space.exact or knobs["dot"] == "fma" else 2.5 + (space.weight.zeros != "none")
    scaling += 0 if space.totals_fit(knobs) else 2
    compute = 0.0
    for height, tiles in ((rows, m // rows), (m % rows, m % rows > 0)):
        operations = vectors * (height * dot.cost + (0 if in_tiles else decoding))
        if knobs["dot"] == "lookup":
            operations = vectors * panels.bits * (0.4 + 1.2 * height) / 4
        step = max(operations / FMA_PER_CYCLE, (height / dot.rows + vectors) / 2, FMA_LATENCY / 2)
        if in_tiles and shared > hardware.l1:
            step = 1.03 * max(step, vectors * panels.lanes * 4 / L2_BYTES_PER_CYCLE)
        step += 0.03 * (height / dot.rows + vectors) + 0.5 * dot.packing / (knobs["unroll"] * panels.unit)
        ends = panels.blocks * panels.parts * (height * vectors * scaling / FMA_PER_CYCLE + vectors + 2)
        compute += tiles * all_vectors / vectors * (step * steps + ends + k_blocks * (TILE_CYCLES + height * vectors))
    tile_decoding = in_tiles * grid.parts_m * all_vectors * steps * (2 + decoding / FMA_PER_CYCLE)

    x_bytes = min(grid.block_m * rows, m) * space.k * 4 / dot.packing
    x_reads = grid.panels if x_bytes + shared > 0.7 * hardware.l2 else grid.parts_n if knobs["outer"] == "n" else 1
    x_far = (x_reads if grid.parts_m > 1 or x_reads == grid.panels else 1) * m * space.k * 4 / dot.packing
    x_far /= FAR_BYTES_PER_CYCLE
    weight_far = grid.parts_m * panels.bytes / FAR_BYTES_PER_CYCLE
    exposed = _EXPOSED[knobs["prefetch"]] * min(weight_far, compute) + 0.3 * x_far

    # A wide panel fetches its scales in bursts, and so do few tiles that fetch the next run.
    exposed *= 1 + 0.03 * abs(vectors - 4) + (2 / grid.block_m if knobs["prefetch"] == "next" else 0)
    work = max(compute + tile_decoding, weight_far) + exposed + grid.count * TASK_CYCLES
    cycles, imbalance = space.span(work, knobs)

    features = {
        "compute_share": compute / work,
        "packing_share": tile_decoding / work,
        "exposed_share": exposed / work,
        "x_far_share": x_far / work,
        "weight_far_share": weight_far / work,
        "imbalance": imbalance,
        **tile_features(m, rows, vectors, hardware),
        **grid_features(grid, threads, min(grid.block_m * rows, m), vectors),
        "panel_over_l1": shared / hardware.l1,
        "x_block_over_l2": x_bytes / hardware.l2,
        "k_blocks": k_blocks,
        "slices": grid.slices,
        "decoded_tiles": in_tiles,
        "totals_fit": space.totals_fit(knobs),
        "lookup": knobs["dot"] == "lookup",
        "bits": panels.bits,
        "dot_products": dot.packing,
        "steps_per_block": panels.block / dot.packing,
        "unroll": knobs["unroll"],
        "unrolled": rows * vectors * knobs["unroll"] * panels.unit / dot.packing,
        "lines_per_pass": knobs["unroll"] * panels.unit_bytes * panels.width / CACHE_LINE,
        **{f"prefetch_{kind}": knobs["prefetch"] == kind for kind in _EXPOSED},
    }
    return Cost("low_bit", cycles, features)
