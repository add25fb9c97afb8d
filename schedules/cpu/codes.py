"""Loads and stores of codes, in the format of search_space/ir/codes.py. What spills takes a branch of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.emit import (
    Expr,
    Memory,
    bits_as,
    ceil_steps,
    index,
    intrinsic,
    lanes_in,
    let,
    like,
    loop,
    splat,
    vector_type,
    when,
    zeros,
)
from tilewright.search_space.ir import expressions as source
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.codes import CODES_PER_MARK, ESCAPE
from tilewright.search_space.ir.expressions import CODES, Size, nodes

if TYPE_CHECKING:
    from tilewright.schedules.cpu.loops.values import Scope, Values

SCANNED_BYTES = 64  # one for each bit of the int64 that `lanes_equal` returns
_ESCAPE_BITS = 0x437F0000  # of the float32 255.0


@dataclass(frozen=True, eq=False)
class CodeMemory(Memory):
    """The three planes of `count` codes. As a plain `Memory` it is their bytes.

    Attributes:
        largest: Set within `optimistically`. It is a vector with the greatest bits of all codes that were loaded or
            stored there.
        may_spill: False within the branch of `by_marks` in which no mark is set.
    """

    count: Expr
    marks: Memory
    floats: Memory
    largest: Memory | None = None
    may_spill: bool = True

    @classmethod
    def within(cls, memory: Memory, count: Expr) -> CodeMemory:
        """Lay the planes out in `memory`, an array of 8 · `count` bytes."""
        count = let(count)
        return cls(memory.buffer, "uint8", count, memory.after(count), memory.after(4 * count, "float32"))

    @classmethod
    def workspace_for(cls, count: Expr) -> CodeMemory:
        """Return scratch for `count` codes, with its marks cleared."""
        memory = cls.within(Memory.workspace("uint8", count * 8), count)
        memory.clear_marks()
        return memory

    def clear_marks(self) -> None:
        """Record that no code has spilled. A kernel calls this before it stores any."""
        with loop(0, ceil_steps(self.count, CODES_PER_MARK)) as number:
            self.marks.store(number, tirx.const(0, "uint8"))

    def mark(self, *offsets: Expr) -> None:
        """Record that the codes at these offsets may have spilled."""
        with when(tirx.Not(self.any_marked)):  # every store would take this line from the other cores
            self.marks.store(0, tirx.const(1, "uint8"))
        for offset in offsets:
            self.marks.store(_mark_of(offset), tirx.const(1, "uint8"))

    @property
    def any_marked(self) -> Expr:
        return tirx.NE(self.marks.load(0), tirx.const(0, "uint8"))

    def marked_between(self, first: Expr, last: Expr) -> Expr:
        """Return whether a code from the offset `first` to `last` may have spilled."""
        found = Memory.stack("uint8", 1)
        found.store(0, tirx.const(0, "uint8"))
        with loop(_mark_of(first), _mark_of(last) + 1) as number:
            found.store(0, found.load(0) | self.marks.load(number))
        return tirx.NE(found.load(0), tirx.const(0, "uint8"))


def optimistically(scope: Scope, expressions: Sequence[source.Expr], emit: Callable[[Scope], None]) -> None:
    """Emit a small piece of work first as if no code spilled, and again in a branch that is taken if one did.

    That keeps branches out of its inner loop. The work must give the same result when it is repeated.
    """
    if not any(node.dtype == CODES for node in nodes(tuple(expressions))):
        emit(scope)
        return
    largest = Memory.stack("uint32", scope.lanes)
    largest.store(0, zeros("uint32", scope.lanes), scope.lanes)
    coded = {name: memory for name, memory in scope.memories.items() if isinstance(memory, CodeMemory)}
    emit(scope.having(**{name: replace(memory, largest=largest) for name, memory in coded.items()}))
    with rarely(tirx.NE(lanes_equal(_limited(largest.load(0, scope.lanes)), _ESCAPE_BITS), index(0))), out_of_line():
        emit(scope)


def by_marks(scope: Scope, expressions: Sequence[source.Expr]) -> Iterator[Scope]:
    """Yield the scope in which to compute the expressions. If they read codes, yield two, each in a branch of its own.
    In the first no code has spilled, so all are loaded as plain bytes."""
    read = {node.buffer for node in nodes(tuple(expressions)) if (node.op, node.dtype) == ("read", CODES)}
    coded = {name: memory for name, memory in scope.memories.items() if name in read and isinstance(memory, CodeMemory)}
    if not coded:
        yield scope
        return
    marked = let(functools.reduce(tirx.Or, (memory.any_marked for memory in coded.values())))
    with when(tirx.Not(marked)):
        yield scope.having(**{name: replace(memory, may_spill=False) for name, memory in coded.items()})
    with when(marked):
        yield scope


def load_codes(values: Values, memory: CodeMemory, offset: Size) -> Expr:
    """Return consecutive codes as float32."""
    lanes, result = values.lanes, Memory.stack("float32", values.lanes)
    whole = let(values.load_lanes(memory, offset).astype(vector_type("int32", lanes)))
    result.store(0, whole.astype(vector_type("float32", lanes)), lanes)
    if memory.may_spill and memory.largest:
        _watch(values, memory.largest, result.load(0, lanes))
    elif memory.may_spill:
        with _when_any(values, lanes_equal(whole, ESCAPE)):
            spilled = values.branch().load_lanes(memory.floats, offset)
            result.store(0, tirx.Select(tirx.EQ(whole, like(whole, ESCAPE)), spilled, result.load(0, lanes)), lanes)
    return result.load(0, lanes)


def store_codes(values: Values, memory: CodeMemory, offset: Size, value: Expr) -> None:
    """Round float32 values down, and store them as codes."""
    if memory.largest:
        _watch(values, memory.largest, value)
        values.scatter(memory, offset, _as_bytes(value))
        return
    limited = _limited(bits_as("uint32", value))
    values.scatter(memory, offset, _as_bytes(bits_as("float32", limited)))
    with _when_any(values, lanes_equal(limited, _ESCAPE_BITS)):
        _spill(values.branch(), memory, offset, let(intrinsic("floor", "float32", values.lanes, value)))


def write_codes(values: Values, memory: CodeMemory, offset: Size, value: source.Expr) -> None:
    """Compute and store codes. Those that are only moved, as into a padded image, stay bytes."""
    while value.op == "floor" or (value.op == "cast" and value.dtype == CODES and value.value.dtype == "float32"):
        value = value.value  # the store rounds down anyway
    axis = values.axis
    if axis and value.op == "select" and value.dtype == CODES and axis not in value.condition.variables:
        condition = values.scalars(value.condition)
        for wanted, side in ((condition, value.if_true), (tirx.Not(condition), value.if_false)):
            with when(wanted):
                write_codes(values.branch(), memory, offset, side)
    elif axis and (value.op, value.dtype) == ("read", CODES) and stride(value.offset, axis) == 1:
        _copy(values, memory, offset, value)
    else:
        store_codes(values, memory, offset, values(value))


def lanes_equal(vector: Expr, number: int) -> Expr:
    """Return an int64 with a bit set for each lane of an integer vector that holds `number`."""
    name = f"lanes_equal_{vector.ty.dtype.bits}x{lanes_in(vector)}"
    return let(tirx.call_pure_extern("int64", name, vector, let(like(vector, number))))


def llvm_source(lanes: int) -> str:
    """Return the functions that `lanes_equal` calls. TVM cannot turn a vector of comparisons into bits."""
    functions = []
    for bits, count in {(8, SCANNED_BYTES), *((bits, count) for bits in (8, 32) for count in (1, lanes))}:
        kind, truths = (f"<{count} x i{width}>" if count > 1 else f"i{width}" for width in (bits, 1))
        widen = "zext" if count < 64 else "bitcast"
        functions.append(
            f"define i64 @lanes_equal_{bits}x{count}({kind} %a, {kind} %b) {{\n"
            f" %equal = icmp eq {kind} %a, %b\n"
            f" %mask = bitcast {truths} %equal to i{count}\n"
            f" %wide = {widen} i{count} %mask to i64\n"
            " ret i64 %wide\n}\n"
        )
    return "\n" + "".join(sorted(functions))


@contextmanager
def rarely(condition: Expr) -> Iterator[None]:
    """Open a branch as `when` does, and tell LLVM that it is seldom taken."""
    with when(intrinsic("expect", "bool", 1, condition, tirx.const(0, "bool"))):
        yield


@contextmanager
def out_of_line() -> Iterator[None]:
    """Make the statements within a function of their own, so that they take no registers from the loops around."""
    cell = Memory.stack("uint8", 1)
    with T.attr(0, "compute_scope", "spilled"):
        cell.store(0, tirx.const(0, "uint8"))  # TVM forbids inlining only if the function takes memory with no alias
        yield
    # TVM keeps the inner function's debug location until the next statement, and LLVM refuses it in the outer one.
    cell.store(0, tirx.const(0, "uint8"))


def _limited(bits: Expr) -> Expr:
    """Return the bits of float32 values, with those of 255 for each value that spills. Read as unsigned, the bits of a
    negative number and of a NaN lie above those too, so one minimum finds all."""
    return let(tirx.Min(bits, like(bits, _ESCAPE_BITS)))


def _as_bytes(value: Expr) -> Expr:
    lanes = lanes_in(value)
    return let(let(value.astype(vector_type("int32", lanes))).astype(vector_type("uint8", lanes)))


def _watch(values: Values, largest: Memory, value: Expr) -> None:
    """Raise `largest` to the bits of the live float32 codes, so that `optimistically` sees whether one spilled."""
    lanes, bits = values.scope.lanes, let(bits_as("uint32", value))
    if values.axis is None:
        bits = splat(bits, lanes)
    elif values.count is not None:
        bits = tirx.Select(values.mask, bits, like(bits, 0))
    largest.store(0, tirx.Max(largest.load(0, lanes), bits), lanes)


def _when_any(values: Values, lanes: Expr) -> AbstractContextManager[None]:
    """Open the rare branch in which one of the live lanes has its bit set in `lanes`."""
    if values.count is not None:
        lanes = lanes & ((index(1) << index(values.count)) - 1)
    return rarely(tirx.NE(lanes, index(0)))


def _copy(values: Values, memory: CodeMemory, offset: Size, read: source.Expr) -> None:
    """Copy a vector of codes as bytes, and their floats too if one has spilled."""
    origin = values.scope.memories[read.buffer]
    assert isinstance(origin, CodeMemory)
    low_bytes = let(values.load_lanes(origin, read.offset))
    values.scatter(memory, offset, low_bytes)
    if origin.may_spill:
        with _when_any(values, lanes_equal(low_bytes, ESCAPE)):
            inner = values.branch()
            _spill(inner, memory, offset, let(inner.load_lanes(origin.floats, read.offset)))


def _spill(values: Values, memory: CodeMemory, offset: Size, floats: Expr) -> None:
    """Store a vector of codes in the plane of floats, and mark their places."""
    values.scatter(memory.floats, offset, floats)
    if values.axis is None:
        memory.mark(values.index(offset))
    elif stride(offset, values.axis) == 1:
        first = let(values.index(offset))
        memory.mark(first, first + values.live - 1)
    else:
        with loop(0, values.live) as lane:
            memory.mark(values.lane(lane).index(offset))


def _mark_of(offset: Expr) -> Expr:
    return let(offset >> CODES_PER_MARK.bit_length() - 1)
