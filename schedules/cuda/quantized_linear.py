"""The schedule of `quantized_linear` on a GPU, which decides where each warp's codes and inputs come from.

The words *tile*, *chunk*, *step*, *term* and *notes* are defined in code_sums.py.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

from tilewright.schedules.cuda import activations, hopper, staging
from tilewright.schedules.cuda.code_sums import Chunk, CodeSums, Notes
from tilewright.schedules.cuda.emit import (
    DeviceMemory,
    Registers,
    TirExpr,
    barrier,
    ceil_div,
    let,
    long,
    loop,
    minimum,
    perform,
    short,
    when,
)
from tilewright.schedules.cuda.launches import Launches, TensorMap, Thread
from tilewright.schedules.cuda.results import Results, Sums
from tilewright.search_space.cuda.code_tiles import CHANNELS, CHUNK, STEP
from tilewright.search_space.cuda.device import VECTOR_BYTES, WARP, WARPGROUPS
from tilewright.search_space.cuda.quantized_linear import SUM_PADDING, CudaLowBitSpace
from tilewright.search_space.cuda.warpgroups import BARRIER_BYTES, SLAB_BYTES
from tilewright.search_space.space import Knobs


def schedule(space: CudaLowBitSpace, knobs: Knobs) -> Launches:
    """Return the kernels: one that prepares x if need be, the product, and one that merges a split sum."""
    x = space.activations(knobs)
    results = Results(space.result, knobs["split"], (knobs["block_m"], space.columns(knobs)))
    candidate = Launches(space.op, activations.scratch(space.packed, x) | results.scratch)
    blocks = ceil_div(space.result.m, knobs["block_m"]) * ceil_div(space.op.n, space.columns(knobs)) * knobs["split"]
    if blocks != 0:
        if x.prepared:
            activations.prepare(candidate, space.packed, x)
        maps, instruction = list[TensorMap](), ""
        if knobs["engine"] == WARPGROUPS:
            columns, rows = x.terms * space.packed.chunks * CHUNK, knobs["block_m"]
            maps = [TensorMap(activations.PREPARED, x.itemsize, 1, space.result.m, columns, rows)]
            instruction = hopper.instruction(x.dtype, rows, held=True)
        shape = blocks, space.threads(knobs), space.shared_bytes(knobs)
        with candidate.kernel("product", *shape, maps=maps, instruction=instruction) as thread:
            _ThreadBlock(thread, space, knobs).emit(results)
        results.merge(candidate)
    return candidate


class _ThreadBlock:
    """An emitter of one block. Blocks that share a weight are neighbours, so that it is read from memory once."""

    def __init__(self, thread: Thread, space: CudaLowBitSpace, knobs: Knobs) -> None:
        """Locate the block's rows, columns and chunks of k, and this warp's share of them."""
        self.thread = thread
        self.space = space
        self.knobs = knobs
        self.packed = space.packed
        self.x = space.activations(knobs)
        self.weight = thread.memories["weight"]
        self.source = thread.memories[activations.PREPARED if self.x.prepared else "x"]
        self.m, self.pitch = thread.size(space.result.m), self.packed.chunks * CHUNK if self.x.prepared else space.op.k
        down, across = short(ceil_div(self.m, knobs["block_m"])), ceil_div(space.op.n, space.columns(knobs))
        self.top = let(long(thread.block % down) * knobs["block_m"])
        self.left = let(thread.block // down % across * space.columns(knobs))
        self.part = let(thread.block // down // across) if knobs["split"] > 1 else 0
        per_part = ceil_div(self.packed.chunks, knobs["split"])
        warps_n = knobs["warps_n"]
        warps_m = knobs["block_m"] // knobs["warp_m"]
        self.first = let(self.part * per_part)
        self.count = (
            per_part if self.packed.chunks % per_part == 0 else let(minimum(self.packed.chunks - self.first, per_part))
        )
        # The warp's first tile and first row within the block, and its slice of k.
        self.tile = let(thread.warp % warps_n * knobs["tiles"])
        self.row = let(thread.warp // warps_n % warps_m * knobs["warp_m"])
        self.slice = let(thread.warp // (warps_n * warps_m)) if knobs["slices"] > 1 else 0
        warp_tiles = (self.left // CHANNELS + self.tile + number for number in range(knobs["tiles"]))
        self.tiles = [let(long(minimum(tile, self.packed.tiles - 1))) for tile in warp_tiles]

    def emit(self, results: Results) -> None:
        if self.knobs["engine"] == WARPGROUPS:
            self._in_roles(results)
        elif self.knobs["engine"] == "gemm":
            self._multiply(self._staged, results)
        else:
            self._multiply(self._early if self.knobs["early"] else self._direct, results)

    def _multiply(self, add_all: Callable[[], None], results: Results, meet: Callable[[], None] = barrier) -> None:
        """Set up the warp's sums, call `add_all` to emit its loop over k, and store the results."""
        knobs = self.knobs
        self.sums = CodeSums(self.thread, self.space, knobs)
        self.channel_notes = [] if self.packed.grouped else [self._channel_notes(tile) for tile in self.tiles]
        add_all()
        sums = Sums(knobs["block_m"], self.space.columns(knobs), SUM_PADDING, knobs["slices"])
        self.sums.store(self.channel_notes, sums, let(sums.offset(self.row, self.tile * CHANNELS, self.slice)))
        results.store(self.thread, sums, (self.part, 0, self.top, self.left), meet=meet)

    def _in_roles(self, results: Results) -> None:
        """Emit the engine "warpgroups". A stage holds the slabs of x, and then the codes."""
        thread, knobs, packed, x, warps = self.thread, self.knobs, self.packed, self.x, self.knobs["warps_n"]
        codes, inputs = self.space.stage(knobs)
        gates = self.space.shared_bytes(knobs) - knobs["ahead"] * BARRIER_BYTES
        ring = hopper.Ring(thread, knobs["ahead"], self.space.stage_bytes(knobs), warps, gates, maps=1)
        meet = functools.partial(perform, "tw_some_barrier", warps * WARP)

        def x_at(buffer: TirExpr, term: int, byte: int) -> TirExpr:
            slab = (term * inputs.width + byte) // SLAB_BYTES
            return thread.shared.at(buffer + (slab * knobs["block_m"] * SLAB_BYTES + byte % SLAB_BYTES))

        def copy() -> None:
            """Emit the copying thread's loop, which has TMA fill a stage with each chunk's codes and x."""
            with loop(self.count) as step:
                (buffer, gate), chunk = ring.fill(codes.bytes + inputs.bytes), let(self.first + step)
                for row in range(codes.rows):
                    tile = long(minimum(self.left // CHANNELS + row, packed.tiles - 1))
                    source = self.weight.at((tile * packed.chunks + chunk) * packed.chunk_bytes)
                    to = thread.shared.at(buffer + (inputs.bytes + row * codes.pitch))
                    perform("tw_copy_bytes", to, source, codes.width, gate)
                for term, byte in itertools.product(range(x.terms), range(0, inputs.width, SLAB_BYTES)):
                    column = term * self.pitch + chunk * CHUNK + byte // x.itemsize
                    perform("tw_copy_box", x_at(buffer, term, byte), 0, 0, short(self.top), column, gate)

        def add_all() -> None:
            with loop(self.count) as step:
                buffer = ring.take()
                starts = [let(buffer + inputs.bytes + (self.tile + i) * codes.pitch) for i in range(len(self.tiles))]
                self.sums.add(
                    self._chunk(self._words(thread.shared, starts), self.first + step, functools.partial(x_at, buffer))
                )
                ring.release()
            meet()  # the buffers are then free for the sums

        def multiply() -> None:
            self.thread = dataclasses.replace(thread, count=warps * WARP)
            self._multiply(add_all, results, meet)

        hopper.in_roles(thread, ring, warps, multiply, copy)

    def _direct(self) -> None:
        """Emit the loop that reads straight from memory.

        All loads of a round are issued before the first is used. Those past the end repeat the last.
        """
        slices, ahead = self.knobs["slices"], self.knobs["ahead"]
        even = isinstance(self.count, int) and self.count % (slices * ahead) == 0
        with loop(ceil_div(self.count, slices * ahead)) as turn:
            numbers = [let((turn * ahead + i) * slices + self.slice) for i in range(ahead)]
            chunks = [let(self.first + (number if even else minimum(number, self.count - 1))) for number in numbers]
            loaded = [self._chunk(self._words(self.weight, self._starts(c)), c, self._reader(c)) for c in chunks]
            for number, chunk in zip(numbers, loaded, strict=True):
                if (wanted := even or number < self.count) is not False:
                    with when(wanted):
                        self.sums.add(chunk)

    def _early(self) -> None:
        """Emit the loop in which a round asks for its x and the next round's codes before it multiplies its own."""
        slices = self.knobs["slices"]
        even = isinstance(self.count, int) and self.count % slices == 0

        def fetched(number: TirExpr) -> list[TirExpr]:
            return self._words(self.weight, self._starts(self.first + number), once=True)

        coming = Registers.of(fetched(minimum(self.slice, self.count - 1)))
        with loop(self.count // slices if even else ceil_div(self.count - self.slice, slices), rolled=True) as turn:
            number, words = let(turn * slices + self.slice), list(map(let, coming))
            chunk = let(self.first + number)
            read = self._reader(chunk)
            counts = len(self.sums.rows_read), self.x.terms, CHUNK // STEP
            inputs = {which: read(*which) for which in itertools.product(*map(range, counts))}
            with when(number + slices < self.count):
                for index, word in enumerate(fetched(number + slices)):
                    coming[index] = word
            self.sums.add(self._chunk(words, chunk, lambda *which: inputs[which]))

    def _starts(self, chunk: TirExpr) -> list[TirExpr]:
        return [let((tile * self.packed.chunks + chunk) * self.packed.chunk_bytes) for tile in self.tiles]

    def _reader(self, chunk: TirExpr) -> Callable[[int, int, int], list[TirExpr]]:
        """Return a function that loads a thread's eight elements of x for one row, term and step of this chunk."""

        def read(number: int, term: int, step: int) -> list[TirExpr]:
            k = chunk * CHUNK + self.thread.lane % 4 * 8 + step * STEP
            offset = (self._row_of_x(self.sums.rows_read[number]) * self.x.terms + term) * self.pitch + k
            present = self.pitch % CHUNK == 0 or k < self.pitch
            return self.source.load(offset * self.x.itemsize, 8 * self.x.itemsize, present)

        return read

    def _staged(self) -> None:
        """Emit the engine "gemm", whose chunks go through a pipeline in shared memory."""
        thread, packed, x, (codes, inputs) = self.thread, self.packed, self.x, self.space.stage(self.knobs)
        tile, stream = let(self.left // CHANNELS), packed.chunks * packed.chunk_bytes

        def fetch(step: TirExpr, buffer: TirExpr) -> None:
            """Emit the copies of one chunk's codes and x into the stage at `buffer`, cut short at the edges."""
            chunk = let(long(self.first + step))
            present = codes.rows if packed.tiles % codes.rows == 0 else packed.tiles - tile, codes.width
            start = long(tile) * stream + chunk * packed.chunk_bytes
            staging.copy(thread, codes, buffer, self.weight, start, stream, VECTOR_BYTES, present)
            rows = short(minimum(self.m - self.top, self.knobs["block_m"])) * x.terms
            width = CHUNK if self.pitch % CHUNK == 0 else short(minimum(self.pitch - chunk * CHUNK, CHUNK))
            start, pitch = (self.top * x.terms * self.pitch + chunk * CHUNK) * x.itemsize, self.pitch * x.itemsize
            staging.copy(
                thread,
                inputs,
                buffer + codes.bytes,
                self.source,
                start,
                pitch,
                VECTOR_BYTES,
                (rows, width * x.itemsize),
            )

        def compute(number: TirExpr, buffer: TirExpr) -> None:
            """Add the products of the chunk in the stage at `buffer` to the warp's sums."""

            def read(which: int, term: int, step: int) -> list[TirExpr]:
                row = self.sums.rows_read[which]
                offset = staging.byte_offset(
                    inputs, (self.row + row) * x.terms + term, (thread.lane % 4 * 8 + step * STEP) * x.itemsize
                )
                return thread.shared.load(buffer + codes.bytes + offset, 8 * x.itemsize)

            starts = [let(buffer + (self.tile + i) * codes.pitch) for i in range(len(self.tiles))]
            self.sums.add(self._chunk(self._words(thread.shared, starts), self.first + number, read))

        staging.Pipeline(self.knobs["ahead"], codes.bytes + inputs.bytes, self.count, fetch).run(compute)

    def _words(self, memory: DeviceMemory, starts: Sequence[TirExpr], once: bool = False) -> list[TirExpr]:
        """Load a lane's share of one chunk of each tile: its codes, and then each block's scales and zeros."""
        packed, decoder, lane, words = self.packed, self.sums.decoder, self.thread.lane, list[TirExpr]()
        for start in starts:
            words += decoder.load_codes(memory, start, lane, once)
            for block in range(CHUNK // packed.unit if packed.grouped else 0):
                words += decoder.load_notes(memory, start + (packed.code_bytes + block * packed.note_bytes), lane)
        return words

    def _chunk(self, words: Sequence[TirExpr], chunk: TirExpr, x: Callable[..., TirExpr]) -> Chunk:
        """Return a chunk's operands. `words` has each tile's loaded words in turn: its codes, and then its notes."""
        packed, per_tile = self.packed, len(words) // len(self.tiles)
        blocks, codes = (
            CHUNK // packed.unit,
            [words[first : first + per_tile] for first in range(0, len(words), per_tile)],
        )

        def notes(block: int) -> Sequence[Notes]:
            first = sum(packed.vectors) + block * packed.note_words
            return (
                [self.sums.decoder.notes(tile_words[first:]) for tile_words in codes]
                if packed.grouped
                else self.channel_notes
            )

        def x_scale(row: TirExpr, block: int) -> TirExpr:
            offset = self._row_of_x(row) * packed.blocks + chunk * blocks + block
            return self.thread.memories[activations.SCALES].read(offset, "float32")[0]

        return Chunk(codes, notes, x, x_scale if self.space.op.quantizes_x else None)

    def _row_of_x(self, row: TirExpr) -> TirExpr:
        return minimum(self.top + self.row + row, self.m - 1)

    def _channel_notes(self, tile: TirExpr) -> Notes:
        start = tile * self.packed.note_bytes + self.packed.notes_start
        return self.sums.decoder.notes(self.sums.decoder.load_notes(self.weight, start, self.thread.lane))
