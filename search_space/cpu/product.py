"""The knobs of a contraction within a program: a matrix product, a batch of them, or a convolution."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from tilewright.search_space.cpu.blocking import BALANCE, Grid, ceil_div, distinct
from tilewright.search_space.cpu.linear_cost import FAR_BYTES_PER_CYCLE, TILE_CYCLES, grid_features, tile_features
from tilewright.search_space.cpu.loops import access_lines, axes_text, transposable
from tilewright.search_space.cpu.steps import Setting, StepSpace, span
from tilewright.search_space.ir.access import accesses, stride
from tilewright.search_space.ir.expressions import HALVES, Expr, nodes
from tilewright.search_space.ir.nests import Product
from tilewright.search_space.ir.program import cost
from tilewright.search_space.space import Cost, Knob, Knobs

# Each row of a tile has a pointer in a general register.
_MOST_ROWS = 9


class ProductSpace(StepSpace):
    """`packed` is the constant that `bind` lays out in panels, if the right side is just one."""

    def __init__(self, product: Product, setting: Setting, packable: Collection[str]) -> None:
        super().__init__(setting)
        self.product = product
        self.m, self.n = (self.value(product.axes[name]) for name in "mn")
        self.batch = self.value(math.prod(product.batch.values()))
        self.k = self.value(math.prod(product.depth.values()))
        self.outer_k = self.value(product.depth["k0"])
        self.packed = _constant_read(product, packable)
        found = accesses(product.effects)
        self.transposed = not any(access.write and stride(access.offset, "n") == 1 for access in found) and any(
            access.write and stride(access.offset, "m") == 1 for access in found
        )
        last = list(product.depth)[-1]
        steps = [
            4 if transposable(a, "n", last) else 1 if stride(a.offset, "n") in (0, 1) else self.lanes
            for a in accesses([product.rhs])
        ]
        self._packing = 0 if self.packed is not None else 1 + sum(steps) + cost(product.rhs) / 2
        self._finishing = sum(map(cost, product.effects)) / 2 + (6 if self.transposed else 2)

    def knobs(self) -> Sequence[Knob]:
        cycles = self.batch * self.m * self.n * self.k / (2 * self.lanes)
        return [
            Knob("threads", lambda _: self.thread_counts(cycles)),
            Knob("vectors", self._vectors),
            Knob("rows", self._rows),
            Knob("block_m", self._block_m),
            Knob("block_n", self._block_n),
            Knob("block_k", self._block_k),
            Knob("outer", lambda knobs: ["m", "n"] if min(self._parts(knobs)) > 1 else ["m"]),
            Knob("unroll", lambda _: [4, 2]),
            Knob(
                "prefetch",
                lambda _: [1, 0] if self.packed is not None and 4 * self.n * self.k > self.hardware.l1 else [0],
            ),
        ]

    @property
    def far_output(self) -> bool:
        """Whether the output is too large to wait in L2 beside the operands."""
        return 4 * self.batch * self.m * self.n > self.hardware.l2 // 4

    def grid(self, knobs: Knobs) -> Grid:
        tiles, panels = ceil_div(self.m, knobs["rows"]), ceil_div(self.n, knobs["vectors"] * self.lanes)
        return Grid(tiles, panels, 1, knobs["block_m"], knobs.get("block_n", 1), 1, knobs.get("outer", "m"))

    def _parts(self, knobs: Knobs) -> tuple[int, int]:
        grid = self.grid(knobs)
        return grid.parts_m, grid.parts_n

    def _most_rows(self, vectors: int) -> int:
        return min((self.hardware.vector.registers - vectors - 1) // vectors, _MOST_ROWS)

    def _vectors(self, _: Knobs) -> Sequence[int]:
        n = self.setting.largest(self.product.axes["n"]) if self.packed is not None else self.n
        needed = ceil_div(n, self.lanes)

        def speed(vectors: int) -> float:
            rows = self._most_rows(vectors)
            return float(
                needed / (ceil_div(needed, vectors) * vectors) / (1 + 0.3 * (rows + vectors) / (rows * vectors))
            )

        widths = sorted((v for v in (4, 3, 2, 1) if v <= needed and self._most_rows(v) >= 3), key=speed, reverse=True)
        if self.packed is not None and self.setting.dynamic:
            return widths[:1]  # every size reads the one packed constant
        return [v for v in widths if speed(v) >= BALANCE * speed(widths[0])]

    def _rows(self, knobs: Knobs) -> Sequence[int]:
        most = min(self._most_rows(knobs["vectors"]), self.m)
        return distinct(
            ceil_div(self.m, ceil_div(self.m, rows)) for rows in (most, most - 1, most - 2) if 3 * rows >= 2 * most
        )

    def _block_m(self, knobs: Knobs) -> Sequence[int]:
        tiles, threads = ceil_div(self.m, knobs["rows"]), knobs["threads"]
        most = max(self.hardware.l2 // 2 // (4 * knobs["rows"] * knobs["vectors"] * self.lanes), 1)
        # A right side that each task packs anew needs many rows to pay for it.
        lengths = (32, 64, 128, 256) if self.packed is not None else (128, 256, 512, 1024)
        counts = [ceil_div(self.m, length) for length in lengths]
        counts = [
            *(c if c == 1 else c + -c % threads for c in counts),
            *([threads] if self.m < lengths[0] * threads else []),
        ]
        return distinct(min(ceil_div(tiles, count), most) for count in counts)

    def _block_n(self, knobs: Knobs) -> Sequence[int]:
        grid = self.grid(knobs)
        have = self.batch * grid.parts_m
        counts = (ceil_div(knobs["threads"] * factor, have) for factor in (8, 1, 32))
        return distinct(ceil_div(grid.panels, count) for count in counts)

    def _block_k(self, knobs: Knobs) -> Sequence[int]:
        """Steps of the sum's outermost axis. The panel that they cover should fit L1, or a part of L2."""
        step_bytes = 4 * knobs["vectors"] * self.lanes * (self.k // self.outer_k)
        budgets = (self.hardware.l2 // 6, self.hardware.l1 * 2 // 3, self.hardware.l2 // 2)
        lengths = distinct(
            ceil_div(self.outer_k, ceil_div(self.outer_k, max(budget // step_bytes, 1))) for budget in budgets
        )
        return distinct(length + -length % 16 * (length > 16) for length in lengths)

    def cost(self, knobs: Knobs) -> Cost:
        grid, rows, vectors = self.grid(knobs), knobs["rows"], knobs["vectors"]
        k_blocks, inner = ceil_div(self.outer_k, knobs["block_k"]), self.value(list(self.product.depth.values())[-1])
        panel_bytes = 4 * vectors * self.lanes * self.k / k_blocks
        step = (
            max(rows * vectors / 2, (rows + vectors) / 2, 4 / 2) + 0.09 * rows + 0.15 * vectors + 0.3 / knobs["unroll"]
        )
        step *= 1.02 if panel_bytes > self.hardware.l1 else 1
        tiles = self.batch * grid.tiles * grid.panels
        compute = tiles * (step * self.k + 4 * self.k / inner + k_blocks * (TILE_CYCLES + 5 * rows + rows * vectors))
        packing = self._packing * self.batch * grid.parts_m * grid.panels * vectors * self.k
        finishing = self._finishing * self.batch * self.m * grid.panels * vectors

        x_bytes, w_bytes = 4 * grid.block_m * rows * self.k, 4 * self.n * self.k
        resident = 0.7 * self.hardware.l2
        x_reads = grid.panels if x_bytes + panel_bytes > resident else 1 if knobs["outer"] == "m" else grid.parts_n
        w_stays = w_bytes / (grid.parts_n if knobs["outer"] == "n" else 1) + x_bytes < resident
        w_reads = min(grid.parts_m, knobs["threads"]) if w_stays else grid.parts_m
        far = self.batch * (
            0.2 * x_reads * 4 * self.m * self.k + (0.15 if knobs["prefetch"] else 0.4) * w_reads * w_bytes
        )
        work = compute + packing + finishing + far / FAR_BYTES_PER_CYCLE
        cycles = span(work, self.batch * grid.count, knobs["threads"])
        features = {
            "compute_share": compute / work,
            "packing_share": packing / work,
            "finishing_share": finishing / work,
            "weight_far_share": far / FAR_BYTES_PER_CYCLE / work,
            "imbalance": cycles * knobs["threads"] / work,
            **tile_features(self.m, rows, vectors, self.hardware),
            **grid_features(grid, knobs["threads"], grid.block_m * rows, vectors),
            "tasks_per_thread": self.batch * grid.count / knobs["threads"],
            "padding": grid.tiles * rows * grid.panels * vectors * self.lanes / (self.m * self.n),
            "panel_over_l1": panel_bytes / self.hardware.l1,
            "x_block_over_l2": x_bytes / self.hardware.l2,
            "x_reads": x_reads,
            "weight_reads": w_reads,
            "depth": self.k / k_blocks,
            "k_blocks": k_blocks,
            "inner_steps": inner,
            "transposed": self.transposed,
            "unroll": knobs["unroll"],
            "unrolled": rows * vectors * knobs["unroll"],
            "prefetch_none": not knobs["prefetch"],
        }
        return Cost("product", cycles, features)

    def describe(self, knobs: Knobs) -> list[str]:
        product = self.product
        extents = {name: self.value(extent) for name, extent in {**product.axes, **product.depth}.items()}
        title = f"a product over {axes_text(product.axes)}, summed over {axes_text(product.depth)}; vectors along n"
        return [title, *access_lines(accesses(product.expressions), extents)]


def _constant_read(product: Product, packable: Collection[str]) -> Expr | None:
    rhs = product.rhs
    read = rhs.args[0] if rhs.op == "cast" and rhs.args[0].dtype in HALVES else rhs
    if read.op != "read" or read.args[0] not in packable or any(node.op != "var" for node in nodes(read.args[1])):
        return None
    extents = [extent for name, extent in {**product.axes, **product.depth}.items() if name in read.variables]
    regular = all(isinstance(step := stride(read.args[1], name), int) and step > 0 for name in read.variables)
    return read if regular and all(isinstance(extent, int) for extent in (*extents, *product.depth.values())) else None
