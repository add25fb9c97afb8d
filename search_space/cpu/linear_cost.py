"""An analytic model of the CPU linear layer: it orders candidates before any is measured, and its
terms, taken relative to the hardware, are the features of the learned model."""

from __future__ import annotations

from tilewright.search_space.cpu.blocking import K_CHUNK, Grid, Panels, ceil_div, unevenness
from tilewright.search_space.hardware import CACHE_LINE, Hardware
from tilewright.search_space.operators.base import DTYPE_BYTES
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.space import Cost, Knobs

# Round figures for one server core of the last ten years.
_FMA_PER_CYCLE = 2
_FMA_LATENCY = 4
L2_BYTES_PER_CYCLE = 32
FAR_BYTES_PER_CYCLE = 10  # from beyond L2
TILE_CYCLES = 30
TASK_CYCLES = 150
LAUNCH_CYCLES = 3000
# The share of the weight's transfer time that arithmetic does not hide, by kind of prefetch.
_EXPOSED = {"none": 0.5, "near": 0.3, "far": 0.25, "panel": 0.2, "both": 0.22, "x": 0.5, "streams": 0.2, "next": 0.25}


def analyse(op: Linear, m: int, hardware: Hardware, knobs: Knobs, panels: Panels, grid: Grid) -> Cost:
    rows, vectors, threads = knobs["rows"], knobs["vectors"], knobs["threads"]
    item, k = DTYPE_BYTES[op.dtype], max(op.k, 1)
    depth = min(knobs["block_k"], k)
    k_blocks = grid.slices * ceil_div(ceil_div(grid.chunks, grid.slices) * K_CHUNK, knobs["block_k"])
    block_rows = min(grid.block_m * rows, m)
    panel_bytes = depth * panels.width * item
    x_bytes = block_rows * depth * 4
    # What must stay in L2 while a task runs: the operand that is swept again, and the other's panel.
    swept = x_bytes + 2 * panel_bytes if knobs["inner"] == "m" else panel_bytes * grid.block_n + rows * depth * 4

    compute = _compute_cycles(m, k, k_blocks, knobs, panels)
    # Rows a multiple of 4 KiB apart all fall into one set of an 8-way L1.
    aliased = not knobs["pack_x"] and k * item % 4096 == 0 and rows > 6
    compute *= 1.05 if aliased else 1.0
    # With a short K the output's stores count, and more than eight rows at a time evict each other.
    compute += m * op.n / panels.lanes * (1 + 2 / vectors) * (2 if rows > 8 else 1)
    packing = knobs["pack_x"] * grid.parts_n * m * k / panels.lanes * 2

    resident = hardware.l2 * 0.7
    x_stays = m * k * 4 + 2 * panel_bytes < resident or (
        knobs["outer"] == "m" and block_rows * k * 4 / grid.slices + 2 * panel_bytes < resident
    )
    weight_stays = panels.elements * item + x_bytes < resident or (
        knobs["outer"] == "n" and grid.block_n * panels.width * k * item / grid.slices + x_bytes < resident
    )
    x_reads = min(grid.parts_n, max(threads / grid.parts_m, 1)) if x_stays else grid.parts_n
    weight_reads = min(grid.parts_m, max(threads / grid.parts_n, 1)) if weight_stays else grid.parts_m
    if swept > resident:
        x_reads, weight_reads = (grid.panels, weight_reads) if knobs["inner"] == "m" else (x_reads, grid.tiles)
    x_far = x_reads * m * k * item / FAR_BYTES_PER_CYCLE
    weight_far = weight_reads * panels.elements * item / FAR_BYTES_PER_CYCLE

    exposed = _EXPOSED[knobs["prefetch"]] * min(weight_far, compute)
    exposed += {"x": 0.1, "next": 0.2}.get(knobs["prefetch"], 0.3) * x_far
    if knobs["prefetch"] in ("panel", "both", "next"):
        # Nothing fetches a thread's first panel, and a task of few tiles fetches the next in a burst.
        exposed += threads * panel_bytes / FAR_BYTES_PER_CYCLE + 0.5 * min(weight_far, compute) / grid.block_m**2
    elif knobs["prefetch"] in ("near", "far"):
        exposed += 0.05 * weight_far  # where memory is the limit, prefetches only take up its queues
    work = max(compute, weight_far) + exposed + packing + grid.count * TASK_CYCLES
    task = work / grid.count
    largest = task * unevenness(m / rows, grid.parts_m) * unevenness(max(op.n, 1) / panels.width, grid.parts_n)
    span = (ceil_div(grid.count, threads) - 1) * task + largest
    # Cores never run quite alike, and the last task cannot be stolen.
    cycles = span + (LAUNCH_CYCLES + 0.1 * task if threads > 1 else 0)
    if grid.slices > 1:
        cycles += grid.slices * m * op.n * 4 / FAR_BYTES_PER_CYCLE

    features = {
        "compute_share": compute / work,
        "exposed_share": exposed / work,
        "packing_share": packing / work,
        "x_far_share": x_far / work,
        "weight_far_share": weight_far / work,
        "imbalance": span * threads / work,
        **tile_features(m, rows, vectors, hardware),
        **grid_features(grid, threads, block_rows, vectors),
        "panel_over_l1": panel_bytes / hardware.l1,
        "x_block_over_l2": x_bytes / hardware.l2,
        "x_tile_over_l1": rows * depth * 4 / hardware.l1,
        "swept_over_l2": swept / hardware.l2,
        "x_reads": x_reads,
        "weight_reads": weight_reads,
        "depth": depth,
        "k_blocks": k_blocks,
        "aliased": aliased,
        "item": item,
        "unrolled": rows * vectors * knobs["unroll"],
        "inner_m": knobs["inner"] == "m",
        **{name: knobs[name] for name in ("slices", "pack_x", "unroll")},
        **{f"prefetch_{kind}": knobs["prefetch"] == kind for kind in _EXPOSED},
    }
    return Cost("linear", cycles, features)


def tile_features(m: int, rows: int, vectors: int, hardware: Hardware) -> dict[str, float]:
    """Of a register tile that walks down `m` rows."""
    return {
        "m": m,
        "rows": rows,
        "vectors": vectors,
        "tile_lines": vectors * hardware.vector.lanes * 4 / CACHE_LINE,
        "register_share": rows * vectors / hardware.vector.registers,
        "loads_per_product": (rows + vectors) / (rows * vectors),
        "tail_share": m % rows / m,
    }


def grid_features(grid: Grid, threads: int, block_rows: int, vectors: int) -> dict[str, float]:
    return {
        "threaded": threads > 1,
        "tasks_per_thread": grid.count / threads,
        "block_tiles": grid.block_m,
        "block_rows": block_rows,
        "block_panels": grid.block_n,
        "block_vectors": grid.block_n * vectors,
        "parts_m": grid.parts_m,
        "parts_n": grid.parts_n,
        "threads_divide_m": grid.outer == "m" and grid.parts_m > 1,
    }


def _compute_cycles(m: int, k: int, k_blocks: int, knobs: Knobs, panels: Panels) -> float:
    """All tiles' time on one core, with their operands in L2."""
    full, tail = divmod(m, knobs["rows"])
    cycles = 0.0
    for strip in panels.strips:
        if strip.along_k:
            cycles += m * strip.columns * (k / panels.lanes + 8 * k_blocks)
            continue
        vectors = strip.width // panels.lanes
        for rows, tiles in ((knobs["rows"], full), (tail, tail > 0)):
            step = max(
                rows * vectors / _FMA_PER_CYCLE,
                (rows + vectors) / 2,
                _FMA_LATENCY / knobs["unroll"],
                vectors * panels.lanes * 4 / L2_BYTES_PER_CYCLE,
            )
            step += 0.09 * rows + 0.15 * vectors + 0.3 / knobs["unroll"]
            cycles += strip.count * tiles * (step * k / panels.step + k_blocks * (TILE_CYCLES + rows * vectors))
    return cycles
