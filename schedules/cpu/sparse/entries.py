"""The kernels of sums and pointwise work. They see a sparse tensor as values and keys, their ascending flat offsets.

A kernel whose result has a pattern of its own runs twice. At size 0 each part counts its elements into `offsets`.
At size 1 it writes them, from where the runtime has by then told it in `offsets`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    digits,
    extent_of,
    function_of,
    index,
    let,
    loop,
    minimum,
    tasks,
    when,
)
from tilewright.schedules.cpu.sparse.numbers import (
    Cursor,
    Indices,
    Numbers,
    Sum,
    Value,
    add,
    steps,
    totals,
)
from tilewright.search_space.cpu.sparse import EntrySpace
from tilewright.search_space.operators.sparse import Pointwise, SparseAdd
from tilewright.search_space.space import Knobs

Tensors = Mapping[str, TirExpr]
Write = Callable[[TirExpr, Callable[[], Value]], None]  # takes a key, and what computes its value
RESULT = ("offsets", "out_keys", "out")


def schedule(space: EntrySpace, knobs: Knobs) -> tirx.PrimFunc:
    """Return the kernel of a sum, of a merge of two sparse tensors, or of pointwise work with a dense one."""
    op = space.workload.op
    if not isinstance(op, Pointwise):
        return function_of(["cuts", "starts", "firsts", "values", "out"], lambda _, t: _sum(space, knobs, t))
    if op.other_structure:
        names = ["cuts", "keys", "values", "other_cuts", "other_keys", "other_values", *RESULT]
        return function_of(names, lambda size, t: _merge(op, knobs, size, t))
    body = _add_dense if isinstance(op, SparseAdd) else _multiply_dense
    return function_of(["cuts", "keys", "values", "b", "out"], lambda _, t: body(space, op, knobs, t))


def in_two_passes(
    dtype: str, knobs: Knobs, size: TirExpr, tensors: Tensors, part: Callable[[TirExpr, Write, bool], None]
) -> None:
    """Emit the counting pass and the filling pass of a kernel whose result has a pattern of its own.

    `part` emits one part. It takes the part's number, a function to call for each element of the result, and whether
    values are wanted.
    """
    numbers, offsets = Numbers(dtype), Indices(tensors["offsets"], "int64")
    keys, out = Memory.of(tensors["out_keys"], "int64"), numbers.array(tensors["out"])
    for filling in (False, True):
        with when(size == int(filling)), tasks(knobs["parts"], knobs["threads"]) as number:
            position = Cursor(offsets[number] if filling else 0)

            def write(key: TirExpr, value: Callable[[], Value], at: Cursor = position, filling: bool = filling) -> None:
                if filling:
                    keys.store(at.get(), key)
                    numbers.store(out, at.get(), value())
                at.set(at.get() + 1)

            part(number, write, filling)
            if not filling:
                offsets.memory.store(number + 1, position.get())


def _merge(op: Pointwise, knobs: Knobs, size: TirExpr, tensors: Tensors) -> None:
    """Merge two lists of keys: their union for a sum, and their intersection for a product."""
    numbers, union = Numbers(op.dtype), isinstance(op, SparseAdd)
    cuts, keys = ([Indices(tensors[prefix + name], "int64") for prefix in ("", "other_")] for name in ("cuts", "keys"))
    values = [numbers.array(tensors[name]) for name in ("values", "other_values")]

    def part(number: TirExpr, write: Write, _: bool) -> None:
        """Emit the merge of one part of both operands' sorted keys: a sum for a union, and else a product."""
        positions, stops = (
            [Cursor(side_cuts[number]) for side_cuts in cuts],
            [side_cuts[number + 1] for side_cuts in cuts],
        )
        with T.While(T.And(positions[0].now < stops[0], positions[1].now < stops[1])):
            i, j = (position.get() for position in positions)
            key, other = keys[0][i], keys[1][j]
            taken = let(key <= other), let(other <= key)

            def combined() -> Value:
                pair = numbers.load(values[0], i), numbers.load(values[1], j)
                if not union:
                    return numbers.multiply(*pair)
                zero = numbers.zeros(1)[0]
                return add(*(tuple(T.Select(t, half, zero) for half in v) for t, v in zip(taken, pair, strict=True)))

            with when(union or key == other):
                write(let(minimum(key, other)), combined)
            for position, at, step in zip(positions, (i, j), taken, strict=True):
                position.set(at + T.Select(step, index(1), index(0)))
        if union:  # what is left of either operand
            for side in (0, 1):
                with steps(positions[side], stops[side], 1) as at:
                    write(keys[side][at], functools.partial(numbers.load, values[side], at))

    in_two_passes(op.dtype, knobs, size, tensors, part)


def _multiply_dense(_: EntrySpace, op: Pointwise, knobs: Knobs, tensors: Tensors) -> None:
    """Multiply each stored value by the dense operand's element. Here the keys are offsets in the dense operand."""
    numbers, cuts, keys = Numbers(op.dtype), Indices(tensors["cuts"], "int64"), Indices(tensors["keys"], "int64")
    values, b, out = (numbers.array(tensors[name]) for name in ("values", "b", "out"))
    with tasks(knobs["parts"], knobs["threads"]) as part, loop(cuts[part], cuts[part + 1]) as at:
        numbers.store(out, at, numbers.multiply(numbers.load(values, at), numbers.load(b, keys[at])))


def _add_dense(space: EntrySpace, op: Pointwise, knobs: Knobs, tensors: Tensors) -> None:
    """Add to a dense operand.

    Each part copies its rows of that, and adds its elements to a row while it is in cache.
    """
    numbers, cuts, keys = Numbers(op.dtype), Indices(tensors["cuts"], "int64"), Indices(tensors["keys"], "int64")
    values, b, out = (numbers.array(tensors[name]) for name in ("values", "b", "out"))
    *outer, length = op.shape or (1,)
    *b_outer, b_length = (1,) * (len(outer) + 1 - len(op.other)) + op.other
    share = -(-math.prod(outer) // knobs["parts"])
    with tasks(knobs["parts"], knobs["threads"]) as part:
        position, stop = Cursor(cuts[part]), cuts[part + 1]
        with loop(part * share, minimum(part * share + share, math.prod(outer))) as row:
            indices = enumerate(digits(row, [max(extent, 1) for extent in outer]))
            source = let(
                sum(at * math.prod(b_outer[axis + 1 :]) for axis, at in indices if b_outer[axis] > 1) * b_length
            )
            column = Cursor(0)
            for lanes in (space.lanes, 1) if b_length > 1 else (1,):
                with steps(column, length, lanes) as at:
                    b_at = source + at if b_length > 1 else source
                    numbers.store(out, row * length + at, numbers.load(b, b_at, lanes))
            # The keys end in one that no row reaches.
            with T.While(T.And(position.now < stop, keys.memory.load(position.now) < (row + 1) * length)):
                at = position.get()
                key = keys[at]
                numbers.store(out, key, add(numbers.load(out, key), numbers.load(values, at)))
                position.set(at + 1)


def _sum(space: EntrySpace, knobs: Knobs, tensors: Tensors) -> None:
    """Sum values that come sorted by their result.

    Long runs are cut into pieces, which threads share and round less.
    """
    numbers = Numbers(space.workload.op.output.dtype)
    cuts, starts, firsts = (Indices(tensors[name], "int64") for name in ("cuts", "starts", "firsts"))
    values, out = numbers.array(tensors["values"]), numbers.array(tensors["out"])
    pieces = numbers.workspace(extent_of(tensors["starts"], 0))

    def total(source: Memory, start: TirExpr, stop: TirExpr) -> Value:
        position, results = Cursor(start), []
        for lanes in (space.lanes, 1):
            running = Sum(numbers, numbers.zeros(lanes))
            with steps(position, stop, lanes) as at:
                running.add(numbers.load(source, at, lanes))
            results.append(totals([running.get()]))
        return add(*results)

    with tasks(knobs["parts"], knobs["threads"]) as part, loop(cuts[part], cuts[part + 1]) as piece:
        numbers.store(pieces, piece, total(values, starts[piece], starts[piece + 1]))
    with loop(0, extent_of(tensors["firsts"], 0) - 1) as result:
        numbers.store(out, result, total(pieces, firsts[result], firsts[result + 1]))
