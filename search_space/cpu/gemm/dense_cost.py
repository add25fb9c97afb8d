"""An analytic model of a dense contraction: it orders candidates before any is measured, and its terms, taken
relative to the hardware, are the features of the learned model."""

from __future__ import annotations

import functools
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
from tilewright.search_space.cpu.loops import transposable
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.ir.expressions import Expr
from tilewright.search_space.ir.program import cost
from tilewright.search_space.space import Cost, Knobs

if TYPE_CHECKING:
    from tilewright.search_space.cpu.gemm.dense import DenseSpace

# The share of the weight's transfer time that arithmetic does not hide, by kind of prefetch.
_EXPOSED = {"none": 0.5, "near": 0.3, "far": 0.25, "panel": 0.2, "both": 0.22, "x": 0.5, "streams": 0.2, "next": 0.25}
_EXPOSED["out"] = _EXPOSED["panel"]


def analyse(space: DenseSpace, knobs: Knobs) -> Cost:
    hardware, panels, grid, found = space.hardware, space.panels(knobs), space.grid(knobs), space.contraction
    rows, vectors, threads = knobs["rows"], knobs["vectors"], knobs["threads"]
    m, k, item, batch = space.m, max(space.k, 1), space.item, space.batch
    depth = min(knobs["block_k"] * space.inner, k)
    k_blocks = grid.slices * ceil_div(ceil_div(grid.chunks, grid.slices) * space.chunk(knobs), knobs["block_k"])
    block_rows, distinct = min(grid.block_m * rows, m), 1 if knobs["pack_x"] else max(space.run, 1) / k
    panel_bytes, x_bytes = depth * panels.width * item, block_rows * max(depth * distinct, min(depth, space.run)) * 4
    # What must stay in L2 while a task runs: the operand that is swept again, and the other's panel.
    swept = x_bytes + 2 * panel_bytes if knobs["inner"] == "m" else panel_bytes * grid.block_n + rows * depth * 4

    compute = _compute_cycles(space, knobs, k_blocks)
    aliased = space.aliased and not knobs["pack_x"] and rows > 6
    compute *= (1.05 if rows <= 8 else 1.3) if aliased else 1.0
    # With a short k the output's stores count, and more than eight rows at a time evict each other.
    compute = batch * (compute + m * space.n / panels.lanes * (1 + 2 / vectors) * (2 if rows > 8 else 1))
    finishing = batch * m * space.n / panels.lanes * (_cost(found.epilogue) / 2 + 4 * space.transposed)
    last = list(found.depth)[-1]
    packing = (
        knobs["pack_x"] * batch * grid.parts_n * m * k / panels.lanes * _copying(found.lhs, last, "m", space.lanes)
    )
    if not found.source:
        packing += batch * grid.parts_m * panels.elements / panels.lanes * _copying(found.rhs, "n", last, space.lanes)

    resident, x_row = hardware.l2 * 0.7, max(space.run, 1) * 4
    x_stays = m * x_row + 2 * panel_bytes < resident or (
        knobs["outer"] == "m" and block_rows * x_row / grid.slices + 2 * panel_bytes < resident
    )
    weight_stays = panels.elements * item + x_bytes < resident or (
        knobs["outer"] == "n" and grid.block_n * panels.width * k * item / grid.slices + x_bytes < resident
    )
    sharing = ceil_div(threads, batch)  # the threads that work on one product
    x_reads = min(grid.parts_n, max(sharing / grid.parts_m, 1)) if x_stays else grid.parts_n
    weight_reads = min(grid.parts_m, max(sharing / grid.parts_n, 1)) if weight_stays else grid.parts_m
    if swept > resident:
        x_reads, weight_reads = (grid.panels, weight_reads) if knobs["inner"] == "m" else (x_reads, grid.tiles)
    x_far = x_reads * space.lhs_bytes / FAR_BYTES_PER_CYCLE
    weight_far = weight_reads * batch * panels.elements * item / FAR_BYTES_PER_CYCLE

    exposed = _EXPOSED[knobs["prefetch"]] * min(weight_far, compute)
    exposed += {"x": 0.1, "next": 0.2}.get(knobs["prefetch"], 0.3) * x_far
    if knobs["prefetch"] in ("panel", "both", "next", "out"):
        # Nothing fetches a thread's first panel, and a task of few tiles fetches the next in a burst.
        exposed += threads * panel_bytes / FAR_BYTES_PER_CYCLE + 0.5 * min(weight_far, compute) / grid.block_m**2
    elif knobs["prefetch"] in ("near", "far"):
        exposed += 0.05 * weight_far  # where memory is the limit, prefetches only take up its queues
    work = max(compute + finishing, weight_far) + exposed + packing + grid.count * TASK_CYCLES
    cycles, imbalance = space.span(work, knobs)

    features = {
        "compute_share": compute / work,
        "exposed_share": exposed / work,
        "packing_share": packing / work,
        "finishing_share": finishing / work,
        "x_far_share": x_far / work,
        "weight_far_share": weight_far / work,
        "imbalance": imbalance,
        **tile_features(m, rows, vectors, hardware),
        **grid_features(grid, threads, block_rows, vectors),
        "panel_over_l1": panel_bytes / hardware.l1,
        "x_block_over_l2": x_bytes / hardware.l2,
        "x_tile_over_l1": rows * depth * 4 / hardware.l1,
        "swept_over_l2": swept / hardware.l2,
        "output_to_l2": space.epilogue_bytes / hardware.l2,
        "x_reads": x_reads,
        "weight_reads": weight_reads,
        "depth": depth,
        "k_blocks": k_blocks,
        "aliased": aliased,
        "item": item,
        "batch": batch,
        "window": k / max(space.run, 1),
        "staged": not found.source,
        "transposed": space.transposed,
        "unrolled": rows * vectors * knobs["unroll"],
        "inner_m": knobs["inner"] == "m",
        **{name: knobs[name] for name in ("slices", "pack_x", "unroll")},
        **{f"prefetch_{kind}": knobs["prefetch"] == kind for kind in _EXPOSED},
    }
    return Cost("dense", cycles, features)


_cost = functools.lru_cache(maxsize=256)(cost)


@functools.lru_cache(maxsize=256)
def _copying(value: Expr, along: str, across: str, lanes: int) -> float:
    """The cycles to stage one vector of a side."""
    reads = accesses([value])
    loads = (4 if transposable(a, along, across) else 1 if stride(a.offset, along) in (0, 1) else lanes for a in reads)
    return 1 + sum(loads) + cost(value) / 2


def _compute_cycles(space: DenseSpace, knobs: Knobs, k_blocks: int) -> float:
    """All tiles' time for one product on one core, with their operands in L2."""
    m, k, panels, instruction = space.m, max(space.k, 1), space.panels(knobs), space.instruction(knobs)
    full, tail = divmod(m, knobs["rows"])
    runs = 0 if knobs["pack_x"] or space.inner == 1 else k / space.run
    cycles = 0.0
    for strip in panels.strips:
        if strip.along_k:
            cycles += m * strip.columns * (k / panels.lanes + 8 * k_blocks)
            continue
        vectors = strip.width // panels.lanes
        for rows, tiles in ((knobs["rows"], full), (tail, tail > 0)):
            loads = ceil_div(rows, instruction.rows)
            step = max(
                loads * instruction.rows * vectors * instruction.cost / FMA_PER_CYCLE,
                (loads + vectors) / 2,
                FMA_LATENCY / knobs["unroll"] / instruction.steps,
                vectors * panels.lanes * 4 / L2_BYTES_PER_CYCLE,
            )
            step += 0.09 * loads + 0.15 * vectors + 0.3 / knobs["unroll"]
            ends = k_blocks * (TILE_CYCLES + rows * vectors + 5 * rows * bool(runs)) + 4 * runs
            cycles += strip.count * tiles * (step * k / panels.packing + ends)
    return cycles
