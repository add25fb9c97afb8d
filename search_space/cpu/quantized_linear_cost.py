"""An analytic model of the CPU low-bit linear layer. Its terms are the learned model's features."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.search_space.cpu.blocking import Grid, ceil_div, unevenness
from tilewright.search_space.cpu.code_panels import CodePanels
from tilewright.search_space.cpu.linear_cost import (
    FAR_BYTES_PER_CYCLE,
    L2_BYTES_PER_CYCLE,
    LAUNCH_CYCLES,
    TASK_CYCLES,
    TILE_CYCLES,
    grid_features,
    tile_features,
)
from tilewright.search_space.hardware import CACHE_LINE, Hardware
from tilewright.search_space.space import Cost, Knobs


@dataclass(frozen=True)
class Dot:
    """A way to multiply: one step takes `products` values of K in each lane, in `operations` instructions."""

    products: int
    operations: float


DOTS = {
    "fma": Dot(1, 1),
    "vnni": Dot(4, 1),
    "sdot": Dot(4, 1),
    "maddubs": Dot(4, 1.6),
    "portable": Dot(2, 1.6),
    "lookup": Dot(4, 1.6),
}
_OPERATIONS_PER_CYCLE = 2
_LATENCY = 4
# The share of the weight's transfer time that arithmetic does not hide, by kind of prefetch.
_EXPOSED = {"none": 0.5, "close": 0.3, "near": 0.25, "far": 0.3, "next": 0.15}


def totals_fit(knobs: Knobs, hardware: Hardware) -> bool:
    """Whether a tile's totals stay in registers, beside a block's sums, the codes and their operands."""
    per_cell = 3 if knobs["dot"] == "maddubs" else 2
    return bool(knobs["vectors"] * (per_cell * knobs["rows"] + 2) <= hardware.vector.registers)


def analyse(m: int, hardware: Hardware, knobs: Knobs, panels: CodePanels, grid: Grid) -> Cost:
    op, dot, rows, vectors = panels.op, DOTS[knobs["dot"]], knobs["rows"], knobs["vectors"]
    threads, in_tiles = knobs["threads"], knobs["decode"] == "tile"
    steps = panels.units * panels.unit / dot.products
    all_vectors = panels.columns / panels.lanes
    k_blocks = ceil_div(panels.blocks, knobs["block_k"])
    shared = knobs["block_k"] * panels.block * panels.width * (4 / dot.products if in_tiles else panels.bits / 8)

    # Instructions to decode one vector for one step. They can use ports that cannot multiply.
    decoding = 1.5 if knobs["dot"] == "fma" else 0 if panels.bits == 8 else 0.4
    scaling = 1.5 if op.exact or knobs["dot"] == "fma" else 2.5 + (op.weight.zeros != "none")
    scaling += 0 if totals_fit(knobs, hardware) else 2
    compute = 0.0
    for height, tiles in ((rows, m // rows), (m % rows, m % rows > 0)):
        operations = vectors * (height * dot.operations + (0 if in_tiles else decoding))
        if knobs["dot"] == "lookup":
            operations = vectors * panels.bits * (0.4 + 1.2 * height) / 4
        step = max(operations / _OPERATIONS_PER_CYCLE, (height + vectors) / 2, _LATENCY / 2)
        if in_tiles and shared > hardware.l1:
            step = 1.03 * max(step, vectors * panels.lanes * 4 / L2_BYTES_PER_CYCLE)
        step += 0.03 * (height + vectors) + 0.5 * dot.products / (knobs["unroll"] * panels.unit)
        ends = panels.blocks * (height * vectors * scaling / _OPERATIONS_PER_CYCLE + vectors + 2)
        compute += tiles * all_vectors / vectors * (step * steps + ends + k_blocks * (TILE_CYCLES + height * vectors))
    tile_decoding = in_tiles * grid.parts_m * all_vectors * steps * (2 + decoding / _OPERATIONS_PER_CYCLE)

    x_bytes = min(grid.block_m * rows, m) * op.k * 4 / dot.products
    x_reads = grid.panels if x_bytes + shared > 0.7 * hardware.l2 else grid.parts_n if knobs["outer"] == "n" else 1
    x_far = (x_reads if grid.parts_m > 1 or x_reads == grid.panels else 1) * m * op.k * 4 / dot.products
    x_far /= FAR_BYTES_PER_CYCLE
    weight_far = grid.parts_m * panels.bytes / FAR_BYTES_PER_CYCLE
    exposed = _EXPOSED[knobs["prefetch"]] * min(weight_far, compute) + 0.3 * x_far

    # A wide panel fetches its scales in bursts, and so do few tiles that fetch the next run.
    exposed *= 1 + 0.03 * abs(vectors - 4) + (2 / grid.block_m if knobs["prefetch"] == "next" else 0)
    work = max(compute + tile_decoding, weight_far) + exposed + grid.count * TASK_CYCLES
    task = work / grid.count
    largest = task * unevenness(m / rows, grid.parts_m) * unevenness(op.n / panels.width, grid.parts_n)
    span = (ceil_div(grid.count, threads) - 1) * task + largest
    cycles = span + (LAUNCH_CYCLES + 0.1 * task if threads > 1 else 0)

    features = {
        "compute_share": compute / work,
        "packing_share": tile_decoding / work,
        "exposed_share": exposed / work,
        "x_far_share": x_far / work,
        "weight_far_share": weight_far / work,
        "imbalance": span * threads / work,
        **tile_features(m, rows, vectors, hardware),
        **grid_features(grid, threads, min(grid.block_m * rows, m), vectors),
        "panel_over_l1": shared / hardware.l1,
        "x_block_over_l2": x_bytes / hardware.l2,
        "k_blocks": k_blocks,
        "decoded_tiles": in_tiles,
        "totals_fit": totals_fit(knobs, hardware),
        "lookup": knobs["dot"] == "lookup",
        "bits": panels.bits,
        "dot_products": dot.products,
        "steps_per_block": panels.block / dot.products,
        "unroll": knobs["unroll"],
        "unrolled": rows * vectors * knobs["unroll"] * panels.unit / dot.products,
        "lines_per_pass": knobs["unroll"] * panels.unit_bytes * panels.width / CACHE_LINE,
        **{f"prefetch_{kind}": knobs["prefetch"] == kind for kind in _EXPOSED},
    }
    return Cost("quantized_linear", cycles, features)
