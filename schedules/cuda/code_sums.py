"""This module emits one warp's sums of a low-bit product, a chunk at a time.

The weight is mma's left side and x its right, so a lane has sums for two channels of each tile. Each block's sums
start from 0, and are scaled when it ends.

The layout is that of search_space/cuda/code_tiles.py. A *tile* is 16 output channels, a *chunk* is 128 positions
along k, and a *step* is 32. A *block* is the inputs that share a scale, and its *notes* are its scales and zeros. A
value that one 16-bit float cannot hold is split into a sum of several, its *terms*.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.schedules.cuda import hopper
from tilewright.schedules.cuda.decoding import FragmentDecoder
from tilewright.schedules.cuda.emit import Registers, TirExpr, as_type, exchanged, let, perform, pure, values_of, when
from tilewright.schedules.cuda.launches import Thread
from tilewright.schedules.cuda.results import Sums
from tilewright.search_space.cuda.code_tiles import CHANNELS, CHUNK, STEP
from tilewright.search_space.cuda.device import WARPGROUPS
from tilewright.search_space.cuda.quantized_linear import CudaLowBitSpace
from tilewright.search_space.space import Knobs

Notes = dict[str, list[TirExpr]]
# Terms are numbered from the largest, and a product of later ones than this is below float32's precision.
_LAST_TERM = 2


@dataclass(frozen=True)
class Chunk:
    """The operands of one chunk of k, as one lane has them.

    Attributes:
        codes: The lane's words, for each tile.
        notes: A function from a block's number in the chunk to each tile's scales and zeros.
        x: A function from a row's number among `rows_read`, a term and a step to the lane's eight inputs. For wgmma, it
            maps a term and a byte of the chunk to the address in shared memory of all rows' inputs.
        x_scale: If x was quantised, a function from a row and a block's number in the chunk to x's scale.
    """

    codes: Sequence[Sequence[TirExpr]]
    notes: Callable[[int], Sequence[Notes]]
    x: Callable[..., TirExpr]
    x_scale: Callable[[TirExpr, int], TirExpr] | None


class CodeSums:
    """An emitter of one warp's sums, for any of the engines."""

    def __init__(self, thread: Thread, space: CudaLowBitSpace, knobs: Knobs) -> None:
        """Work out which rows this lane reads and sums, and declare the registers of its totals."""
        self._thread, self._space, self._form, self._x = thread, space, space.op.weight, space.activations(knobs)
        self._tiles, self._height, self._mma = knobs["tiles"], knobs["warp_m"], knobs["engine"] != "gemv"
        self.decoder = FragmentDecoder(space.packed, "float16" if self._x.dtype == "float32" else self._x.dtype)
        # The rows that this lane has sums of.
        pair = thread.lane % 4 * 2
        self._rows = (
            [pair + (r // 2 * 8 + r % 2) for r in range(self._height // 4)] if self._mma else range(self._height)
        )
        self._pairs = -(-len(self._rows) // 2)
        self.rows_read = [thread.lane // 4 + 8 * pair for pair in range(self._pairs)] if self._mma else self._rows
        self._needs_x_sums, self._wgmma = space.sums_x, knobs["engine"] == WARPGROUPS
        self._totals = Registers(space.result.sums, 4 * self._tiles * self._pairs, 0)
        if space.whole:
            self._start()

    def add(self, chunk: Chunk) -> None:
        """Add the products of one chunk, block by block."""
        steps = self._space.packed.unit // STEP
        for block in range(CHUNK // STEP // steps):
            notes = chunk.notes(block)
            if not self._space.whole:
                self._start()
            for step in range(block * steps, (block + 1) * steps):
                self._step(chunk, notes, step)
            if self._wgmma:
                hopper.finish(self._parts)
            if not self._space.whole:
                self._settle(notes, [chunk.x_scale and chunk.x_scale(row, block) for row in self._rows])

    def store(self, notes: Sequence[Notes], sums: Sums, corner: TirExpr) -> None:
        """Store the totals in shared memory. `notes` are the channels' scales and zeros, if there are no groups."""
        if self._space.whole:
            self._settle(notes, [None] * len(self._rows))
        thread, dtype = self._thread, self._totals.dtype
        for tile, number, half in self._cells():
            value = let(self._totals[self._cell(tile, number, half)])
            if not self._mma:  # each of four lanes has a quarter of k
                for lanes in (1, 2):
                    value = let(value + exchanged(value, dtype, lanes))
            offset = corner + sums.offset(self._rows[number], thread.lane // 4 + (tile * CHANNELS + half * 8))
            with when(self._mma or thread.lane % 4 < 1):
                thread.shared.write(offset, dtype, [value])

    def _cells(self) -> Iterator[tuple[int, int, int]]:
        """Return the tile, the row's number and the half of the tile for each of a thread's sums."""
        return itertools.product(range(self._tiles), range(len(self._rows)), (0, 1))

    def _cell(self, tile: int, row: int, half: int) -> int:
        """Return the index of a sum among the registers, in mma's order."""
        return 4 * (tile * self._pairs + row // 2) + 2 * half + row % 2

    def _start(self) -> None:
        """Begin new partial sums. The sums of x are those of a further tile, whose weights are all 1."""
        dtype = "int32" if self._space.packed.integers else "float32"
        count = 4 * (self._tiles + 1 if self._needs_x_sums else self._tiles) * self._pairs
        self._parts = Registers(dtype, count, None if self._wgmma and not self._space.whole else 0)

    def _step(self, chunk: Chunk, notes: Sequence[Notes], step: int) -> None:
        """Decode the weights of one step of a chunk, and multiply them by x."""
        zeros = [tile["zeros"] if self._form.zeros == "quantized" else (None, None) for tile in notes]
        weights = [
            [self.decoder.decode(words, 2 * step + half, pair[half]) for half in (0, 1)]
            for words, pair in zip(chunk.codes, zeros, strict=True)
        ]
        if self._needs_x_sums:
            weights.append([[[self.decoder.ones] * len(weights[0][0][0])]] * 2)
        if self._wgmma:
            self._by_warpgroup(weights, chunk, step)
        else:
            multiply = self._on_tensor_cores if self._mma else self._on_cuda_cores
            multiply(weights, lambda row, term: chunk.x(row, term, step))

    def _by_warpgroup(self, weights: Sequence[Sequence[list[list[TirExpr]]]], chunk: Chunk, step: int) -> None:
        """Multiply a step by wgmma, while the next is decoded. A block's first product replaces the old sums."""
        fresh = not self._space.whole and step % (self._space.packed.unit // STEP) == 0
        with hopper.products():
            for tile, (lower, upper) in enumerate(weights):
                terms = itertools.product(reversed(range(self._x.terms)), reversed(range(len(lower))))
                parts = itertools.product(
                    [pair for pair in terms if sum(pair) <= _LAST_TERM], range(0, len(lower[0]), 2)
                )
                for number, ((x_term, term), i) in enumerate(parts):
                    left = lower[term][i], upper[term][i], lower[term][i + 1], upper[term][i + 1]
                    right = chunk.x(x_term, step * STEP * self._x.itemsize + i // 2 * hopper.PART_BYTES)
                    perform(
                        "tw_group_mma",
                        self._parts.at(self._cell(tile, 0, 0)),
                        *left,
                        right,
                        int(number > 0 or not fresh),
                    )

    def _on_tensor_cores(
        self, weights: Sequence[Sequence[list[list[TirExpr]]]], x: Callable[[TirExpr, int], list[TirExpr]]
    ) -> None:
        """Multiply one step's weights, which are indexed by tile, half and term, by x with mma instructions."""
        for pair, x_term in itertools.product(range(self._pairs), reversed(range(self._x.terms))):
            inputs = x(pair, x_term)
            for tile, (lower, upper) in enumerate(weights):
                sums = self._parts.at(self._cell(tile, 2 * pair, 0))
                for term in reversed(range(min(len(lower), _LAST_TERM + 1 - x_term))):
                    for i in range(0, len(inputs), 2):
                        left = lower[term][i], upper[term][i], lower[term][i + 1], upper[term][i + 1]
                        perform(f"tw_mma_{self._x.dtype}", sums, *left, *inputs[i : i + 2])

    def _on_cuda_cores(
        self, weights: Sequence[Sequence[list[list[TirExpr]]]], x: Callable[[TirExpr, int], list[TirExpr]]
    ) -> None:
        """Multiply one step's weights by x with scalar multiply-adds, or with four-way dot products of integers."""
        integers = self._space.packed.integers
        rows = [x(row, 0) if integers else values_of(x(row, 0), self._x.dtype, 8) for row in self._rows]
        for (tile, halves), half in itertools.product(enumerate(weights), (0, 1)):
            terms = halves[half] if integers else [values_of(term, self.decoder.dtype, 8) for term in halves[half]]
            levels = [let(sum(reversed(parts[:-1]), parts[-1])) for parts in zip(*terms, strict=True)]
            for number, inputs in enumerate(rows):
                cell = self._cell(tile, number, half)
                total = self._parts[cell]
                for level, value in zip(levels, inputs, strict=True):
                    total = pure("tw_dot4", "int32", level, value, total) if integers else total + level * value
                self._parts[cell] = total

    def _settle(self, notes: Sequence[Notes], x_scales: Sequence[TirExpr]) -> None:
        """Apply the zeros and the scales to the partial sums, and add them to the totals."""
        kind, dtype = self._form.zeros, self._totals.dtype
        spacing = self._form.codes.spacing if self._space.packed.integers else 1
        for tile, number, half in self._cells():
            value = self._parts[self._cell(tile, number, half)]
            channel = {name: pair[half] for name, pair in notes[tile].items()}
            x_sum: TirExpr = self._parts[self._cell(self._tiles, number, 0)] if self._needs_x_sums else None
            if self._space.packed.centred:
                value += (128 - (channel["zeros"] if kind == "quantized" else 0)) * x_sum
            value = as_type(dtype, value) if spacing == 1 else as_type(dtype, value) * spacing
            value = value - channel["zeros"] * as_type(dtype, x_sum) if kind == "original" else value
            value = value * channel["scales"] if "scales" in channel else value
            value = value - channel["zeros"] * as_type(dtype, x_sum) if kind == "rescale" else value
            self._totals[self._cell(tile, number, half)] += (
                value if x_scales[number] is None else value * x_scales[number]
            )
