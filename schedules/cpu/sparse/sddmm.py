"""s * (a @ b): one dot product for each non-zero, several at a time. The runtime passes b by columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright.schedules.cpu.emit import Expr, function_of, let, loop, tasks
from tilewright.schedules.cpu.sparse import rows
from tilewright.schedules.cpu.sparse.numbers import Cursor, Indices, Numbers, Sum, Value, steps, totals
from tilewright.search_space.cpu.sparse_products import SddmmSpace
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.operators.base import DTYPE_BYTES
from tilewright.search_space.space import Knobs


def schedule(space: SddmmSpace, knobs: Knobs) -> Any:
    op, numbers, lanes = space.op, Numbers(space.op.dtype), space.dot_lanes
    offsets = range(0, op.k, lanes)
    # A row of a stays in registers if they hold it beside the sums.
    resident = (len(offsets) + knobs["group"]) * numbers.halves <= space.hardware.vector.registers - 4

    def body(_: Expr, tensors: Mapping[str, Expr]) -> None:
        matrix, places = rows.Rows(op, space.segments(knobs), tensors), Indices(tensors["places"])
        a, b, out = (numbers.array(tensors[name]) for name in ("a", "b", "out"))

        def dots(at: Expr, count: int, row: Expr, held: list[Value]) -> Value:
            starts = [let(matrix.columns[at + i] * op.k) for i in range(count)]
            sums = [Sum(numbers, numbers.zeros(lanes)) for _ in starts]
            for i in range(count if knobs["prefetch"] else 0):
                ahead = let(matrix.columns[at + (i + knobs["prefetch"])] * (op.k * numbers.halves))
                for offset in range(0, op.k * numbers.halves, CACHE_LINE // DTYPE_BYTES[b.dtype])[:16]:
                    b.prefetch(ahead + offset, 1)

            def step(offset: Expr, left: int, own: Value | None = None) -> None:
                own = own or numbers.load(a, row + offset, lanes, left)
                for start, total in zip(starts, sums, strict=True):
                    total.add_product(own, numbers.load(b, start + offset, lanes, left))

            for offset, own in zip(offsets, held, strict=False):
                step(offset, op.k - offset, own)
            if not resident:
                with loop(0, op.k // lanes) as number:
                    step(let(number * lanes), lanes)
                if op.k % lanes:
                    step(offsets[-1], op.k % lanes)
            return totals([total.get() for total in sums])

        with tasks(knobs["parts"], knobs["threads"]) as part, matrix.bands(part) as band, matrix.segments(band) as run:
            row, position, shift = let(run.row * op.k), Cursor(run.start), let(places[run.number] - run.start)
            held = [numbers.load(a, row + offset, lanes, op.k - offset) for offset in offsets if resident]
            for count in (knobs["group"] >> halvings for halvings in range(knobs["group"].bit_length())):
                with steps(position, run.stop, count) as at:
                    scaled = numbers.multiply(dots(at, count, row, held), numbers.load(matrix.values, at, count))
                    numbers.store(out, at + shift, scaled)

    return function_of([*rows.TENSORS, "places", "a", "b", "out"], body)
