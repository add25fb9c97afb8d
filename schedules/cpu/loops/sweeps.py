"""Vector loops over one axis, and over two where some reads lie the other way round."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import tirx

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    ceil_steps,
    distance,
    let,
    loop,
    maximum,
    minimum,
    transposed,
    when,
)
from tilewright.schedules.cpu.loops.values import Scope, Values
from tilewright.search_space.cpu.loops import transposable
from tilewright.search_space.integers import round_up
from tilewright.search_space.ir.access import FIRST_LANE, Access, once_a_vector, stride
from tilewright.search_space.ir.expressions import (
    HALVES,
    Expr,
    Size,
    cast,
    nodes,
    rewrite,
    symbol,
    variable,
)
from tilewright.search_space.ir.nests import Axes, read
from tilewright.search_space.ir.simplify import bounds, ranges_of, simplify

Effects = Sequence[Expr]
Span = tuple[TirExpr, TirExpr]  # start and stop
Visit = Callable[[Values, Effects, int], None]  # the last argument numbers the unrolled copies

_MOST_SEGMENTS = 12


def write_all(values: Values, effects: Effects, _: int) -> None:
    """Emit the writes of one vector. Two writes that interleave become contiguous stores."""
    pending = list(effects)
    while pending:
        effect = pending.pop(0)
        if pending and values.count is None and values.axis and _side_by_side(effect, pending[0], values.axis):
            _write_pairs(values, effect, pending.pop(0))
        else:
            values.write(effect)


def _side_by_side(even: Expr, odd: Expr, axis: str) -> bool:
    return bool(even.buffer == odd.buffer and odd.offset - even.offset == 1 and stride(even.offset, axis) == 2)


def _write_pairs(values: Values, even: Expr, odd: Expr) -> None:
    """Emit two writes to alternate elements as two contiguous stores of their interleaved values."""
    (buffer, offset, _), lanes = even.args, values.lanes
    both = [values(even.value), values(odd.value)]
    for half in (0, 1):
        pairs = tirx.Shuffle(both, [half * lanes // 2 + i // 2 + i % 2 * lanes for i in range(lanes)])
        there = values.scope.at(offset=values.index(offset) + half * lanes)
        Values(there, "offset").store(buffer, variable("offset"), let(pairs))


def sweep(
    scope: Scope, axes: Axes, axis: str, span: Span, effects: Effects, unroll: int, visit: Visit = write_all
) -> None:
    """Visit the span a vector at a time, `unroll` vectors in each turn of the loop.

    `axes` has the extents of all variables. If it has that of `axis` too, the span must start at a multiple of the
    lanes, and end at one or at the axis's end.
    """
    lanes, segments = scope.lanes, _segments(axes, axis, tuple(effects))
    aligned = len(segments) == 1 and axis in axes
    whole = aligned and isinstance(axes[axis], int) and axes[axis] % lanes == 0

    def at(position: TirExpr, count: TirExpr = None) -> Values:
        return Values(scope.at(**{axis: position, FIRST_LANE: position}), axis, count)

    for low, high, simplified in segments:
        simplified = once_a_vector(simplified, axis, lanes) if aligned else simplified
        start = let(maximum(span[0], low) if low else span[0])
        length = let(
            distance(*span) if len(segments) == 1 else (span[1] if high is None else minimum(span[1], high)) - start
        )
        length = let(maximum(length, 0)) if len(segments) > 1 else length
        vectors = let(length >> lanes.bit_length() - 1)
        rounds = let(vectors >> unroll.bit_length() - 1)
        if not (isinstance(rounds, int) and rounds == 0):
            with loop(0, rounds) as number:
                for copy in range(unroll):
                    visit(at(number * (unroll * lanes) + start + copy * lanes), simplified, copy)
        if unroll > 1 and not (isinstance(vectors, int) and vectors % unroll == 0):
            with loop(rounds * unroll, vectors) as number:
                visit(at(number * lanes + start), simplified, 0)
        rest = 0 if whole else let(length & (lanes - 1))
        if not (isinstance(rest, int) and rest == 0):
            with when(rest > 0):
                visit(at(vectors * lanes + start, rest), simplified, 0)


def _segments(axes: Axes, axis: str, effects: tuple[Expr, ...]) -> list[tuple[int, int | None, Effects]]:
    """Cut the axis where a padding or a concatenation begins. Return each piece's bounds and simplified effects."""
    ranges, cuts = ranges_of(axes), set()
    for node in nodes(effects):
        step = stride(node.value, axis) if node.op in ("clamp", "negative") else None
        ends = bounds(node.value - step * variable(axis), ranges) if isinstance(step, int) and step else None
        thresholds = (node.low, node.high + 1) if node.op == "clamp" else (0,)
        for gap in (threshold - end for threshold in thresholds for end in ends or ()):
            if isinstance(gap, int) and isinstance(step, int):
                cuts.add(-(-gap // step) if step > 0 else gap // step + 1)
    extent = axes.get(axis)
    inside = sorted(cut for cut in cuts if cut > 0 and not (isinstance(extent, int) and cut >= extent))
    if extent is None or not 0 < len(inside) < _MOST_SEGMENTS:
        return [(0, None, effects)]
    return [
        (low, high, simplify(effects, {**ranges, axis: (low, (high or extent) - 1)}))
        for low, high in zip([0, *inside], [*inside, None], strict=True)
    ]


def sweep_rows(
    scope: Scope,
    axes: Axes,
    block: str,
    rows: Span,
    axis: str,
    span: Span,
    longest: Size,
    effects: Effects,
    unroll: int = 1,
) -> None:
    """Write a rectangle of `rows` along `block` by `span` along `axis`, where the span is at most `longest`.

    Reads that are contiguous along `block` are first transposed into scratch memory, a vector of rows at a time.
    """
    lanes = scope.lanes
    reads = [
        n for n in nodes(tuple(effects)) if n.op == "read" and n.dtype in (*HALVES, "float32", "int32", "int8", "uint8")
    ]
    reads = [n for n in reads if transposable(Access(n.buffer, n.offset, n.dtype, False), axis, block)]
    if not (reads and isinstance(longest, int)):
        with loop(0, distance(*rows)) as row:
            sweep(scope.at(**{block: row + rows[0]}), axes, axis, span, effects, unroll)
        return

    pitch = round_up(longest, lanes)
    offset = (variable(block) - symbol("transposed.row")) * pitch + variable(axis) - symbol("transposed.start")
    held = ["int32" if "int" in node.dtype else "float32" for node in reads]
    staged = {node: cast(read(f"transposed{i}", offset, held[i]), node.dtype) for i, node in enumerate(reads)}
    effects = rewrite(tuple(effects), lambda node: node, staged)
    scope = scope.having(**{f"transposed{i}": Memory.stack(dtype, lanes * pitch) for i, dtype in enumerate(held)})
    with loop(0, ceil_steps(rows[1] - rows[0], lanes)) as number:
        first = let(number * lanes + rows[0])
        height = let(minimum(rows[1] - first, lanes))
        with loop(0, ceil_steps(span[1] - span[0], lanes)) as square:
            start = let(square * lanes + span[0])
            for i, node in enumerate(reads):
                # Past the span's end the last column is read again.
                columns = (scope.at(**{block: first, axis: minimum(start + j, span[1] - 1)}) for j in range(lanes))
                for j, row in enumerate(
                    transposed([Values(column, block, height)(cast(node, held[i])) for column in columns])
                ):
                    scope.memories[f"transposed{i}"].store(square * lanes + j * pitch, row, lanes)
        with loop(first, first + height) as row:
            sweep(
                scope.at(**{block: row, "transposed.row": first, "transposed.start": span[0]}),
                axes,
                axis,
                span,
                effects,
                unroll,
            )
