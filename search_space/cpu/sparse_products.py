"""The knobs of products of a sparse and a dense operand. docs/sparse.md describes the storage that they choose."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tilewright.search_space.cpu.blocking import distinct
from tilewright.search_space.cpu.costs import FMA_LATENCY, FMA_PER_CYCLE, STRAGGLER_SHARE
from tilewright.search_space.cpu.program import ProgramSpace
from tilewright.search_space.cpu.sparse import SparseSpace
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.layouts.base import Layouts, Segments
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.sparse import Sddmm, SparseProduct, Spmm
from tilewright.search_space.space import Cost, Knob, Knobs, Value, Workload
from tilewright.search_space.specs import FLOATS, Dynamic

# The most stored values for each non-zero: in blocks of rows, and in the dense format.
_MOST_PADDING, _MOST_DENSE = 3, 12
# The cycles that the end of a loop costs if the branch predictor missed its length, and if it foresaw it.
_MISSED, _FORESEEN = 20, 4
_SORT_WINDOW = 256  # the rows that are sorted together, unless the knob `band` has a choice
_TASK_CYCLES = 100  # to begin one task
# The cycles to read one cache line of the dense operand: from L1, from L2, and from beyond with and without a prefetch.
_L1_LINE_CYCLES, _L2_LINE_CYCLES, _PREFETCHED_LINE_CYCLES, _FAR_LINE_CYCLES = 0.6, 2, 6, 9


class _RowSpace(SparseSpace):
    """The base class of products in which each non-zero reads `_width` bytes of one row of a dense operand."""

    op: SparseProduct

    def _width(self, knobs: Knobs) -> int:
        raise NotImplementedError

    def _expansion(self, height: int) -> float:
        """Estimate the stored values for each non-zero, in blocks of `height` rows.

        Rows beyond the matrix's own blocks are taken to be independent.
        """
        block, density = self.structure.block, self.nnz / max(self.op.rows * self.op.columns, self.nnz)
        independent = (height + block - math.gcd(height, block)) / block
        return float((1 - (1 - max(density, 1e-9)) ** independent) / max(density, 1e-9))

    def _reach(self) -> int:
        """Return the number of columns that neighbouring rows refer to."""
        columns = max(self.op.sides[1], 1)
        return min(2 * self.structure.band or columns, columns)

    def _block_k(self, knobs: Knobs) -> Sequence[int]:
        """Return the lengths of ranges of columns whose rows of the dense operand fit a cache, and 0 for no ranges.

        A length is offered only if a row of the matrix has several non-zeros in each range.
        """
        l1, l2, per_row = self.hardware.l1, self.hardware.l2, self.nnz / max(self.op.rows, 1)
        lengths = (max(room // self._width(knobs), 1) for room in (l1 // 2, l1 * 3 // 4, 3 * l1 // 2, l2 // 2))
        counts = (ceil_div(self._reach(), length) for length in lengths)
        return distinct([0, *(ceil_div(self._reach(), count) for count in counts if 1 < count <= per_row / 4)])

    def _sort(self, _: Knobs) -> Sequence[int]:
        return [1, 0] if self.op.rows > 32 else [0]

    def _prefetch(self, knobs: Knobs) -> Sequence[int]:
        far = (knobs["block_k"] or self._reach()) * self._width(knobs) > self.hardware.l2 // 2
        return [8, 0, 4, 24] if far else [0]

    def _fetch(self, knobs: Knobs) -> float:
        """Estimate the cycles that reading one row of the dense operand takes."""
        held, lines = (
            (knobs["block_k"] or self._reach()) * self._width(knobs),
            max(self._width(knobs) / CACHE_LINE, 0.5),
        )
        if held <= self.hardware.l1 * 3 // 4:
            return _L1_LINE_CYCLES * lines
        if held <= self.hardware.l2:
            return _L2_LINE_CYCLES * lines
        return lines * (_PREFETCHED_LINE_CYCLES if knobs["prefetch"] else _FAR_LINE_CYCLES)

    def _segment_count(self, knobs: Knobs) -> float:
        return float(self.op.rows * (ceil_div(self._reach(), knobs["block_k"]) if knobs["block_k"] else 1))

    def _features(self, knobs: Knobs) -> dict[str, float]:
        """Return the features for the learned model. `held` is the bytes of the dense operand that are reused."""
        held = (knobs["block_k"] or self._reach()) * self._width(knobs)
        return {
            **super()._features(knobs),
            "density": self.nnz / max(self.op.rows * self.op.columns, 1),
            "held_over_l1": held / self.hardware.l1,
            "held_over_l2": held / self.hardware.l2,
            "tile_lines": self._width(knobs) / CACHE_LINE,
            "segment_length": self.nnz / max(self._segment_count(knobs), 1),
            "blocked": knobs["block_k"] > 0,
            "band_over_l1": knobs["band"] * self._width(knobs) / self.hardware.l1,
            "sorted": knobs["sort"],
            "prefetch_distance": knobs["prefetch"],
        }

    def _loop_end(self, knobs: Knobs) -> float:
        even = self.structure.band and not self.structure.skew
        return _FORESEEN + knobs["sort"] if knobs["sort"] or even else _MISSED


class SpmmSpace(_RowSpace):
    """The space of a sparse matrix times a dense one.

    `single` is True if x is one vector, so that registers run along the matrix and not along x.
    """

    op: Spmm

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, Spmm)
        self.op, self.n = workload.op, max(workload.size, 1)
        self.single = workload.size == 1 and (not self.op.dynamic or len(self.op.sizes) > 1)
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        """Return the knob `format`, and the knobs of the sparse format, each of which has one value if it is dense."""

        def sparse(name: str, choices: Callable[[Knobs], Sequence[Value]], unused: int) -> Knob:
            return Knob(name, lambda knobs: [unused] if knobs["format"] == "dense" else choices(knobs))

        return [
            Knob("format", self._formats),
            sparse("threads", self._threads, 1),
            sparse("height", self._heights, 1),
            sparse("vectors", self._vectors, 1),
            sparse("pack", self._pack, 0),
            sparse("block_k", lambda knobs: [0] if self.single else self._block_k(knobs), 0),
            sparse("sort", self._sort, 0),
            sparse("band", self._band, _SORT_WINDOW),
            sparse("parts", self._row_parts, 1),
            sparse("unroll", self._unroll, 1),
            sparse("gather", self._gather, 0),
            sparse("prefetch", self._prefetch, 0),
        ]

    @property
    def tile_lanes(self) -> int:
        return min(self.lanes, 1 << (self.n - 1).bit_length())

    @functools.cached_property
    def dense(self) -> ProgramSpace:
        """The same product as a linear layer, whose default candidate stands for the dense format."""
        op, workload = self.op, self.workload
        size = Dynamic(self.n) if op.dynamic else self.n
        linear = Linear(size, op.rows, op.columns, transpose_output=not op.right)
        return ProgramSpace(Workload(linear, self.n, workload.hardware, workload.threads))

    def layouts(self, knobs: Knobs) -> Layouts:
        dense = knobs["format"] == "dense"
        return {"a": self.dense.layouts(self.dense.analytic_best)["weight"] if dense else self.segments(knobs)}

    def segments(self, knobs: Knobs) -> Segments:
        # Results on the right side are transposed in squares of a register's width.
        granule = math.lcm(self.tile_lanes if self.op.right else 1, knobs["height"]) // knobs["height"]
        band = ceil_div(knobs["band"], knobs["height"] * granule) * granule
        return Segments(knobs["parts"], knobs["height"], knobs["block_k"], knobs["sort"], band, granule)

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        """Model a candidate's time from its stored blocks, the ends of its segments, and its copies of x."""
        if knobs["format"] == "dense":
            density = self.nnz / (self.op.rows * self.op.columns)
            return [Cost("spmm", self._dense_cycles, {"dense": True, "density": density})]
        height, vectors, unroll = knobs["height"], knobs["vectors"], knobs["unroll"]
        blocks, tiles = self.nnz * self._expansion(height) / height, self._tiles(knobs)
        # `step` is the cycles for one stored block: the most of its loads, its arithmetic and the sums' latency.
        if self.single:
            step = max(0.7 if knobs["gather"] else 1.5, FMA_LATENCY / unroll / (self.lanes if knobs["gather"] else 1))
            # The matrix streams at 8 bytes a cycle, and a block has about 3 bytes beside its values.
            step = max(step, (height * self.item + 3) / 8)
        else:
            step = max(
                self._fetch(knobs) + (1 + height) / 2,
                height * vectors * self.halves**2 / FMA_PER_CYCLE,
                FMA_LATENCY / unroll,
            )
        # A segment's end adds up `unroll` sets of sums, loads and stores sums that are kept between blocks of columns,
        # and takes 12 cycles more after gathers.
        staged = 2 * vectors * height if knobs["block_k"] else 0
        end = self._loop_end(knobs) + 2 * unroll + staged + 12 * knobs["gather"]
        # Copying one vector of x takes 4 cycles, or 6 if it is transposed.
        copies = knobs["pack"] * knobs["parts"] * self.op.columns * vectors * (6 if self.op.right else 4)
        # Unpacked rows that lie a large power of two apart fall into few sets of the cache.
        crowded = 1.3 if not knobs["pack"] and tiles > 1 else 1
        work = tiles * (blocks * step * crowded + self._segment_count(knobs) / height * end + copies)
        count = tiles * knobs["parts"]
        features = {
            **self._features(knobs),
            "tasks_per_thread": count / knobs["threads"],
            "packing_share": tiles * copies / work,
            "padding": self._expansion(height),
            "rows": height,
            "vectors": vectors,
            "register_share": height * vectors * unroll / self.hardware.vector.registers,
            "parts_n": tiles,
            "transposed": self.op.right,
            "pack_x": knobs["pack"],
            **{name: knobs[name] for name in ("unroll", "gather")},
        }
        return [Cost("spmm", work / knobs["threads"] + STRAGGLER_SHARE * work / count + _TASK_CYCLES * count, features)]

    @functools.cached_property
    def _dense_cycles(self) -> float:
        # The dense product does 1.6 vector multiply-adds in a cycle, or reads 2 elements, and takes 2000 to start.
        elements = self.op.rows * self.op.columns
        return max(elements * self.n / (1.6 * self.lanes), elements / 2) / self.workload.threads + 2000

    def _width(self, knobs: Knobs) -> int:
        return int(knobs["vectors"] * self.tile_lanes * self.item * self.halves)

    def _tiles(self, knobs: Knobs) -> int:
        return ceil_div(self.n, knobs["vectors"] * self.tile_lanes)

    def _formats(self, _: Knobs) -> Sequence[str]:
        op = self.op
        full_enough = op.dtype == "float32" and 0 < op.rows * op.columns <= _MOST_DENSE * self.nnz
        return ["rows", "dense"] if full_enough and self.workload.size else ["rows"]

    def _heights(self, _: Knobs) -> Sequence[int]:
        if self.op.dtype not in (*FLOATS, "float64"):
            return [1]
        heights = (4, 8, 16) if self.single else (2, 3, 4, 6, 8)
        return [1, *(h for h in heights if h <= self.op.rows and self._expansion(h) <= min(_MOST_PADDING, 0.87 * h))]

    def _vectors(self, knobs: Knobs) -> Sequence[int]:
        height, needed = knobs["height"], ceil_div(self.n, self.tile_lanes)
        # A block's rows share the vectors of x, which then need registers too.
        most = (self.hardware.vector.registers - 2) // (self.halves * (height + 1 if height > 1 else 1))
        even = (ceil_div(needed, ceil_div(needed, width)) for width in (4, 8, 2, 3, 6, 12) if width <= most)
        return distinct(even) or [1]

    def _pack(self, knobs: Knobs) -> Sequence[int]:
        """Return the choices for whether a task first copies its columns of x together.

        For x @ a, the copy transposes them.
        """
        if self.single or self.op.right:
            return [int(not self.single)]
        reused = self.nnz >= 8 * self.op.columns and self.op.columns * self._width(knobs) <= 2 * self.hardware.l2
        return [1, 0] if reused else [0]

    def _band(self, knobs: Knobs) -> Sequence[int]:
        """Return the numbers of rows that are sorted together, and whose sums are kept between blocks of columns."""
        if not (knobs["block_k"] or (knobs["pack"] and self.op.right)):
            return [_SORT_WINDOW]
        bands = (256, 128, 512, 2048) if knobs["block_k"] else (64, 16, 256)
        fitting = (band for band in bands if band * self._width(knobs) <= self.hardware.l2 // 2)
        return distinct(min(band, max(self.op.rows, 1)) for band in fitting) or [16]

    def _row_parts(self, knobs: Knobs) -> Sequence[int]:
        threads, tiles = knobs["threads"], self._tiles(knobs)
        if threads == 1 or not knobs["pack"]:
            return self._parts(knobs)
        fewest = threads // math.gcd(threads, tiles)  # each part packs x again
        return [fewest * factor for factor in (1, 2, 4) if factor == 1 or fewest * factor * tiles <= 8 * threads]

    def _unroll(self, knobs: Knobs) -> Sequence[int]:
        """Return the numbers of independent sets of sums, which keep a multiply-add from waiting for the last."""
        sums = 1 if self.single else knobs["height"] * knobs["vectors"] * self.halves
        return [count for count in (1, 2, 4) if count == 1 or count * sums <= 8]

    def _gather(self, knobs: Knobs) -> Sequence[int]:
        able = self.single and knobs["height"] == 1 and self.op.dtype == "float32" and "avx2" in self.hardware.flags
        return [0, 1] if able and self.nnz >= self.lanes * self.op.rows else [0]


class SddmmSpace(_RowSpace):
    """The space of a dense product that is sampled at a sparse matrix's elements."""

    op: Sddmm

    def __init__(self, workload: Workload) -> None:
        assert isinstance(workload.op, Sddmm)
        self.op = workload.op
        super().__init__(workload)

    def declare_knobs(self) -> Sequence[Knob]:
        return [
            Knob("threads", self._threads),
            Knob("parts", self._parts),
            Knob("group", self._groups),
            Knob("block_k", self._block_k),
            Knob("band", lambda knobs: [256, 1024, 64] if knobs["block_k"] else [_SORT_WINDOW]),
            Knob("sort", self._sort),
            Knob("prefetch", self._prefetch),
        ]

    @property
    def dot_lanes(self) -> int:
        return min(self.lanes, 1 << (max(self.op.k, 1) - 1).bit_length())

    def layouts(self, knobs: Knobs) -> Layouts:
        return {"s": self.segments(knobs)}

    def segments(self, knobs: Knobs) -> Segments:
        return Segments(knobs["parts"], 1, knobs["block_k"], knobs["sort"], knobs["band"], 1)

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        """Model a candidate's time from the dot product of each non-zero and the end of each segment."""
        group, vectors = knobs["group"], ceil_div(self.op.k, self.dot_lanes)
        # A non-zero costs its row's fetch or its products, 2 cycles of its own, and its share of adding up lanes.
        step = max(self._fetch(knobs), 2 * vectors / group) + 2 + 2 * math.log2(self.dot_lanes / group) / group
        work = self.nnz * step + self._segment_count(knobs) * (
            self._loop_end(knobs) + 2 * vectors + 3 * math.log2(group)
        )
        cycles = work / knobs["threads"] + STRAGGLER_SHARE * work / knobs["parts"] + _TASK_CYCLES * knobs["parts"]
        return [Cost("sddmm", cycles, {**self._features(knobs), "group": group})]

    def _width(self, _: Knobs) -> int:
        return max(self.op.k, 1) * self.item * self.halves

    def _groups(self, _: Knobs) -> Sequence[int]:
        """Return the numbers of dot products that are made together, and share the work of adding up their lanes."""
        most = min(self.dot_lanes, self.hardware.vector.registers // (2 * self.halves))
        return [group for group in (8, 4, 2, 1) if group <= most][:3]
