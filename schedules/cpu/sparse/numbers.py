"""Vector arithmetic on any dtype of a sparse operand."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu import emit
from tilewright.schedules.cpu.emit import Memory, TirExpr, lanes_in, let

Value = tuple[TirExpr, ...]  # one vector, or the real and the imaginary one

_COMPONENTS = {"complex64": "float32", "complex128": "float64"}


class Indices:
    """An array of integers, read as 64-bit indices."""

    def __init__(self, tensor: TirExpr, dtype: str = "int32") -> None:
        self.memory = Memory.of(tensor, dtype)

    def __getitem__(self, at: TirExpr) -> TirExpr:
        return let(self.memory.load(at).astype("int64"))


class Cursor:
    """A mutable index."""

    def __init__(self, start: TirExpr) -> None:
        self._cell = Memory.stack("int64", 1)
        self.set(start)

    @property
    def now(self) -> TirExpr:
        """The value, read where it is used and not here, as a loop's condition must be."""
        return self._cell.load(0)

    def get(self) -> TirExpr:
        return let(self.now)

    def set(self, value: TirExpr) -> None:
        self._cell.store(0, emit.index(value))


@contextmanager
def steps(position: Cursor, stop: TirExpr, length: int) -> Iterator[TirExpr]:
    """Open a loop that advances `position` by `length` while that many are left, and yield its value."""
    with T.While(position.now + length <= stop):
        at = position.get()
        yield at
        position.set(at + length)


class Numbers:
    """The loads, stores and arithmetic of one dtype. Offsets and lanes count whole values, also complex ones.

    Attributes:
        halves: The real numbers in a value: 2 for a complex dtype, and else 1.
        stored: The dtype of a real number in an operand.
        computed: The dtype of a real number in registers and in scratch memory.
    """

    def __init__(self, dtype: str) -> None:
        self.halves = 2 if dtype in _COMPONENTS else 1
        self.stored = _COMPONENTS.get(dtype, dtype)
        self.computed = "float32" if "float16" in dtype else self.stored

    def array(self, tensor: TirExpr) -> Memory:
        return Memory.of(tensor, self.stored)

    def computed_array(self, tensor: TirExpr) -> Memory:
        return Memory.of(tensor, self.computed)

    def workspace(self, elements: TirExpr) -> Memory:
        return Memory.workspace(self.computed, emit.maximum(elements, 1) * self.halves)

    def stack(self, elements: int) -> Memory:
        return Memory.stack(self.computed, elements * self.halves)

    def load(self, memory: Memory, at: TirExpr, lanes: int = 1, count: TirExpr = None) -> Value:
        """Load `lanes` values. Those from `count` on are not read, and are zero."""
        total, mask = lanes * self.halves, None
        if count is not None and total > 1 and not (isinstance(count, int) and count >= lanes):
            limit = emit.index(emit.minimum(count, lanes) * self.halves).astype("int32")
            mask = emit.constants("int32", range(total)) < emit.splat(limit, total)
        raw = memory.load(at * self.halves, total, mask)
        if mask is not None:
            raw = tirx.Select(mask, raw, emit.like(raw, 0))
        raw = let(raw if memory.dtype == self.computed else emit.widen(raw, memory.dtype, total))
        return (raw,) if self.halves == 1 else tuple(let(pick([raw], range(half, total, 2))) for half in (0, 1))

    def store(self, memory: Memory, at: TirExpr, value: Value) -> None:
        lanes = lanes_in(value[0])
        raw = value[0] if self.halves == 1 else pick(value, [i + h * lanes for i in range(lanes) for h in (0, 1)])
        memory.store(at * self.halves, emit.narrow(raw, memory.dtype), lanes * self.halves)

    def zeros(self, lanes: int) -> Value:
        return (emit.zeros(self.computed, lanes),) * self.halves

    def multiply(self, a: Value, b: Value) -> Value:
        if self.halves == 1:
            return (let(a[0] * b[0]),)
        return let(a[0] * b[0] - a[1] * b[1]), let(a[0] * b[1] + a[1] * b[0])

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        if self.halves == 2 or "int" in self.computed:
            return add(self.multiply(a, b), c)
        return (let(emit.intrinsic("fmuladd", self.computed, lanes_in(c[0]), a[0], b[0], c[0])),)


class Sum:
    """A running sum in registers."""

    def __init__(self, numbers: Numbers, start: Value) -> None:
        self._numbers, self._lanes = numbers, lanes_in(start[0])
        self._cells = [Memory.stack(numbers.computed, self._lanes) for _ in start]
        self.set(start)

    def get(self) -> Value:
        return tuple(let(cell.load(0, self._lanes)) for cell in self._cells)

    def set(self, value: Value) -> None:
        for cell, half in zip(self._cells, value, strict=True):
            cell.store(0, half, self._lanes)

    def add(self, value: Value) -> None:
        self.set(add(self.get(), value))

    def add_product(self, a: Value, b: Value) -> None:
        self.set(self._numbers.multiply_add(a, b, self.get()))


def pick(vectors: Sequence[TirExpr], lanes: Sequence[int]) -> TirExpr:
    return tirx.Shuffle(list(vectors), list(lanes))


def add(*values: Value) -> Value:
    return tuple(let(functools.reduce(operator.add, halves)) for halves in zip(*values, strict=True))


def splat(value: Value, lanes: int) -> Value:
    return tuple(let(emit.splat(half, lanes)) for half in value)


def totals(values: Sequence[Value]) -> Value:
    """Return one vector with the sum of each value's lanes. Their number is a power of two, and at most their lanes."""

    def fold(vectors: list[TirExpr]) -> TirExpr:
        """Sum each vector's lanes by adding halves, while merging the vectors in pairs until one remains."""
        run = lanes = lanes_in(vectors[0])  # the lanes that still belong to one sum
        while run > 1:
            pairs = [vectors[i : i + 2] for i in range(0, len(vectors), 2)]
            span, run = lanes * len(pairs[0]), run // 2
            low = [i for i in range(span) if i % (2 * run) < run]
            vectors, lanes = [let(pick(p, low) + pick(p, [i + run for i in low])) for p in pairs], span // 2
        return vectors[0]

    return tuple(fold(list(halves)) for halves in zip(*values, strict=True))


def transposed(rows: Sequence[Value]) -> list[Value]:
    return list(zip(*(emit.transposed(halves) for halves in zip(*rows, strict=True)), strict=True))
