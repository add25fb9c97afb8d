"""The kernel of s * (a @ b): a dot product for each non-zero, several at a time. The runtime passes b by columns."""

from __future__ import annotations

from collections.abc import Mapping

from tvm import tirx

from tilewright.schedules.cpu.emit import TirExpr, function_of, let, loop, tasks
from tilewright.schedules.cpu.sparse import rows
from tilewright.schedules.cpu.sparse.numbers import Cursor, Indices, Numbers, Sum, Value, steps, totals
from tilewright.search_space.cpu.sparse_products import SddmmSpace
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.space import Knobs
from tilewright.search_space.specs import DTYPE_BYTES


def schedule(space: SddmmSpace, knobs: Knobs) -> tirx.PrimFunc:
    """Return the kernel. Its operand "places" has the offset in the result of each segment's first value."""
    op, numbers, lanes = space.op, Numbers(space.op.dtype), space.dot_lanes
    offsets = range(0, op.k, lanes)
    # A row of a stays in registers if they hold it beside the sums.
    resident = (len(offsets) + knobs["group"]) * numbers.halves <= space.hardware.vector.registers - 4

    def body(_: TirExpr, tensors: Mapping[str, TirExpr]) -> None:
        """Emit the kernel, which takes a segment's non-zeros in groups, and the rest in groups of halving size."""
        matrix, result_starts = rows.Rows(op, space.segments(knobs), tensors), Indices(tensors["places"])
        a, b, out = (numbers.array(tensors[name]) for name in ("a", "b", "out"))

        def dots(at: TirExpr, count: int, row: TirExpr, held: list[Value]) -> Value:
            """Return the dot products for `count` non-zeros from position `at` on, one in each lane.

            `row` is the offset of their row of a, and `held` has that row's vectors if they stay in registers.
            """
            starts = [let(matrix.columns[at + i] * op.k) for i in range(count)]
            sums = [Sum(numbers, numbers.zeros(lanes)) for _ in starts]
            if knobs["prefetch"]:
                for i in range(count):
                    ahead = let(matrix.columns[at + (i + knobs["prefetch"])] * (op.k * numbers.halves))
                    for offset in range(0, op.k * numbers.halves, CACHE_LINE // DTYPE_BYTES[b.dtype])[:16]:
                        b.prefetch(ahead + offset, 1)

            def step(offset: TirExpr, left: int, a_vector: Value | None = None) -> None:
                a_vector = a_vector or numbers.load(a, row + offset, lanes, left)
                for start, total in zip(starts, sums, strict=True):
                    total.add_product(a_vector, numbers.load(b, start + offset, lanes, left))

            for offset, a_vector in zip(offsets, held, strict=False):
                step(offset, op.k - offset, a_vector)
            if not resident:
                with loop(0, op.k // lanes) as number:
                    step(let(number * lanes), lanes)
                if op.k % lanes:
                    step(offsets[-1], op.k % lanes)
            return totals([total.get() for total in sums])

        with tasks(knobs["parts"], knobs["threads"]) as part, matrix.bands(part) as band, matrix.segments(band) as run:
            row, position, shift = let(run.row * op.k), Cursor(run.start), let(result_starts[run.number] - run.start)
            held = [numbers.load(a, row + offset, lanes, op.k - offset) for offset in offsets if resident]
            for count in (knobs["group"] >> halvings for halvings in range(knobs["group"].bit_length())):
                with steps(position, run.stop, count) as at:
                    scaled = numbers.multiply(dots(at, count, row, held), numbers.load(matrix.values, at, count))
                    numbers.store(out, at + shift, scaled)

    return function_of([*rows.TENSORS, "places", "a", "b", "out"], body)
