"""The product of two sparse matrices, row by row into a dense accumulator.

A bit for each column marks what a row has touched, and a bit for each word of those marks the words in use. Reading
them back gives the columns in order, so nothing is sorted.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    function_of,
    index,
    intrinsic,
    let,
    loop,
    maximum,
    minimum,
    when,
)
from tilewright.schedules.cpu.sparse.entries import RESULT, Write, in_two_passes
from tilewright.schedules.cpu.sparse.numbers import Cursor, Indices, Numbers, Value
from tilewright.search_space.cpu.sparse import SpgemmSpace
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.operators.sparse import Spgemm
from tilewright.search_space.space import Knobs

_TENSORS = ("cuts", "starts", "columns", "values", "other_starts", "other_columns", "other_values")


def schedule(space: SpgemmSpace, knobs: Knobs) -> tirx.PrimFunc:
    """Return the kernel, which counts the result's elements in one call and writes them in another."""
    op = space.workload.op
    assert isinstance(op, Spgemm)
    numbers, width = Numbers(op.dtype), max(op.other[-1], 1)

    def body(size: TirExpr, tensors: Mapping[str, TirExpr]) -> None:
        """Emit the kernel, which builds each row of the result in a dense workspace from the other matrix's rows."""
        cuts, starts, columns, other_starts, other_columns = (
            Indices(tensors[n]) for n in _TENSORS if "values" not in n
        )
        values, other_values = numbers.array(tensors["values"]), numbers.array(tensors["other_values"])

        def part(number: TirExpr, write: Write, filling: bool) -> None:
            """Emit one part's rows of the result. Values are computed only in the pass that is `filling`.

            `marks` has a bit for each column that the row has touched, and `words` a bit for each word of `marks`.
            Draining them visits the row's columns in order without scanning its whole width.
            """
            marks, words = _zeros(ceil_div(width, 64)), _zeros(ceil_div(width, 64 * 64))
            sums = numbers.workspace(width if filling else 1)
            with loop(0, width if filling else 0) as column:
                numbers.store(sums, column, numbers.zeros(1))

            def take_and_clear(column: TirExpr) -> Value:
                value = numbers.load(sums, column)
                numbers.store(sums, column, numbers.zeros(1))
                return value

            with loop(cuts[number], cuts[number + 1]) as row:
                lowest, highest = Cursor(width), Cursor(0)
                with loop(starts[row], starts[row + 1]) as at:
                    factor, k = numbers.load(values, at), columns[at]
                    first, stop = other_starts[k], other_starts[k + 1]
                    with when(first < stop):
                        lowest.set(minimum(lowest.get(), other_columns[first]))
                        highest.set(maximum(highest.get(), other_columns[stop - 1]))
                    with loop(first, stop) as other_at:
                        column = other_columns[other_at]
                        _mark(marks, column)
                        _mark(words, let(column >> 6))
                        if filling:
                            term = numbers.load(other_values, other_at)
                            numbers.store(sums, column, numbers.multiply_add(factor, term, numbers.load(sums, column)))
                with (
                    loop(let(lowest.get() >> 12), (highest.get() >> 12) + 1) as group,
                    _drain(words, group) as word,
                    _drain(marks, word) as column,
                ):
                    write(row * width + column, lambda: take_and_clear(column))

        in_two_passes(op.dtype, knobs, size, tensors, part)

    return function_of([*_TENSORS, *RESULT], body)


def _zeros(count: int) -> Memory:
    memory = Memory.workspace("int64", count)
    with loop(0, count) as at:
        memory.store(at, index(0))
    return memory


def _mark(bits: Memory, number: TirExpr) -> None:
    word = let(number >> 6)
    bits.store(word, bits.load(word) | (index(1) << (number & 63)))


@contextmanager
def _drain(bits: Memory, word: TirExpr) -> Iterator[TirExpr]:
    """Loop over the set bits of one word, ascending, and yield each one's number in the array.

    The word is left zero.
    """
    left = Cursor(bits.load(word))
    bits.store(word, index(0))
    with T.While(left.now != 0):
        now = left.get()
        yield let(word * 64 + intrinsic("cttz", "int64", 1, now, tirx.const(True, "bool")))
        # Unsigned, since subtracting from the lowest int64 overflows.
        left.set((now.astype("uint64") & (now.astype("uint64") - tirx.const(1, "uint64"))).astype("int64"))
