"""Sums, and pointwise work. They see a sparse tensor as its values and their ascending flat positions, the keys.

A kernel whose result has a pattern of its own runs twice. At size 0 each part counts its elements into `offsets`.
At size 1 it writes them, from where the runtime has by then told it in `offsets`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.emit import (
    Expr,
    Memory,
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

Tensors = Mapping[str, Expr]
Write = Callable[[Expr, Callable[[], Value]], None]  # takes a key, and what computes its value
RESULT = ("offsets", "out_keys", "out")


def schedule(space: EntrySpace, knobs: Knobs) -> Any:
    op = space.workload.op
    if not isinstance(op, Pointwise):
        return function_of(["cuts", "starts", "firsts", "values", "out"], lambda _, t: _sum(space, knobs, t))
    if op.other_structure:
        names = ["cuts", "keys", "values", "other_cuts", "other_keys", "other_values", *RESULT]
        return function_of(names, lambda size, t: _merge(op, knobs, size, t))
    body = _add_dense if isinstance(op, SparseAdd) else _multiply_dense
    return function_of(["cuts", "keys", "values", "b", "out"], lambda _, t: body(space, op, knobs, t))


def in_two_passes(
    dtype: str, knobs: Knobs, size: Expr, tensors: Tensors, part: Callable[[Expr, Write, bool], None]
) -> None:
    """`part` takes its number, a function for each element of the result, and whether values are wanted."""
    numbers, offsets = Numbers(dtype), Indices(tensors["offsets"], "int64")
    keys, out = Memory.of(tensors["out_keys"], "int64"), numbers.array(tensors["out"])
    for filling in (False, True):
        with when(size == int(filling)), tasks(knobs["parts"], knobs["threads"]) as number:
            position = Cursor(offsets[number] if filling else 0)

            def write(key: Expr, value: Callable[[], Value], at: Cursor = position, filling: bool = filling) -> None:
                if filling:
                    keys.store(at.get(), key)
                    numbers.store(out, at.get(), value())
                at.set(at.get() + 1)

            part(number, write, filling)
            if not filling:
                offsets.memory.store(number + 1, position.get())


def _merge(op: Pointwise, knobs: Knobs, size: Expr, tensors: Tensors) -> None:
    numbers, union = Numbers(op.dtype), isinstance(op, SparseAdd)
    cuts, keys = ([Indices(tensors[own + name], "int64") for own in ("", "other_")] for name in ("cuts", "keys"))
    values = [numbers.array(tensors[name]) for name in ("values", "other_values")]

    def part(number: Expr, write: Write, _: bool) -> None:
        positions, stops = [Cursor(each[number]) for each in cuts], [each[number + 1] for each in cuts]
        with T.While(T.And(positions[0].now < stops[0], positions[1].now < stops[1])):
            i, j = (position.get() for position in positions)
            own, other = keys[0][i], keys[1][j]
            taken = let(own <= other), let(other <= own)

            def combined() -> Value:
                pair = numbers.load(values[0], i), numbers.load(values[1], j)
                if not union:
                    return numbers.multiply(*pair)
                zero = numbers.zeros(1)[0]
                return add(*(tuple(T.Select(t, half, zero) for half in v) for t, v in zip(taken, pair, strict=True)))

            with when(union or own == other):
                write(let(minimum(own, other)), combined)
            for position, at, step in zip(positions, (i, j), taken, strict=True):
                position.set(at + T.Select(step, index(1), index(0)))
        for side in (0, 1) if union else ():
            with steps(positions[side], stops[side], 1) as at:
                write(keys[side][at], lambda side=side, at=at: numbers.load(values[side], at))  # type: ignore[misc]

    in_two_passes(op.dtype, knobs, size, tensors, part)


def _multiply_dense(_: EntrySpace, op: Pointwise, knobs: Knobs, tensors: Tensors) -> None:
    """Its keys are positions in the dense operand."""
    numbers, cuts, keys = Numbers(op.dtype), Indices(tensors["cuts"], "int64"), Indices(tensors["keys"], "int64")
    values, b, out = (numbers.array(tensors[name]) for name in ("values", "b", "out"))
    with tasks(knobs["parts"], knobs["threads"]) as part, loop(cuts[part], cuts[part + 1]) as at:
        numbers.store(out, at, numbers.multiply(numbers.load(values, at), numbers.load(b, keys[at])))


def _add_dense(space: EntrySpace, op: Pointwise, knobs: Knobs, tensors: Tensors) -> None:
    """A part copies its rows of the dense operand, and adds its elements to each while that is in cache."""
    numbers, cuts, keys = Numbers(op.dtype), Indices(tensors["cuts"], "int64"), Indices(tensors["keys"], "int64")
    values, b, out = (numbers.array(tensors[name]) for name in ("values", "b", "out"))
    *outer, length = op.shape or (1,)
    *own, own_length = (1,) * (len(outer) + 1 - len(op.other)) + op.other
    share = -(-math.prod(outer) // knobs["parts"])
    with tasks(knobs["parts"], knobs["threads"]) as part:
        position, stop = Cursor(cuts[part]), cuts[part + 1]
        with loop(part * share, minimum(part * share + share, math.prod(outer))) as row:
            places = enumerate(digits(row, [max(extent, 1) for extent in outer]))
            source = let(sum(at * math.prod(own[axis + 1 :]) for axis, at in places if own[axis] > 1) * own_length)
            column = Cursor(0)
            for lanes in (space.lanes, 1) if own_length > 1 else (1,):
                with steps(column, length, lanes) as at:
                    numbers.store(out, row * length + at, numbers.load(b, source + at * int(own_length > 1), lanes))
            # The keys end in one that no row reaches.
            with T.While(T.And(position.now < stop, keys.memory.load(position.now) < (row + 1) * length)):
                key = keys[at := position.get()]
                numbers.store(out, key, add(numbers.load(out, key), numbers.load(values, at)))
                position.set(at + 1)


def _sum(space: EntrySpace, knobs: Knobs, tensors: Tensors) -> None:
    """Values come sorted by their result. A long run is cut into pieces, which threads share and which round less."""
    numbers = Numbers(space.workload.op.output.dtype)
    cuts, starts, firsts = (Indices(tensors[name], "int64") for name in ("cuts", "starts", "firsts"))
    values, out = numbers.array(tensors["values"]), numbers.array(tensors["out"])
    pieces = numbers.workspace(extent_of(tensors["starts"], 0))

    def total(source: Any, start: Expr, stop: Expr) -> Value:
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
