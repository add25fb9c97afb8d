"""This module emits the accesses to an int8 model's rounded activations (*codes*), and the search for spills.

A code *spills* if it does not fit in its byte. search_space/ir/codes.py describes the format.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    ceil_steps,
    intrinsic,
    lanes_in,
    let,
    like,
    loop,
    when,
)
from tilewright.search_space.ir.codes import CODES_PER_MARK

SCANNED_BYTES = 64  # one for each bit of the int64 that `lanes_equal` returns
ESCAPE_BITS = 0x437F0000  # of the float32 255.0


@dataclass(frozen=True, eq=False)
class CodeMemory(Memory):
    """The three planes of `count` codes. As a plain `Memory` it is their bytes.

    Attributes:
        largest: Within `optimistically`, a vector with the greatest bits of all codes that were loaded or stored there.
            It is None elsewhere.
        may_spill: False within the branch of `by_marks` in which no mark is set.
    """

    count: TirExpr
    marks: Memory
    floats: Memory
    largest: Memory | None = None
    may_spill: bool = True

    @classmethod
    def within(cls, memory: Memory, count: TirExpr) -> CodeMemory:
        """Lay the planes out in `memory`, an array of 8 · `count` bytes."""
        count = let(count)
        return cls(memory.buffer, "uint8", count, memory.after(count), memory.after(4 * count, "float32"))

    @classmethod
    def workspace_for(cls, count: TirExpr) -> CodeMemory:
        """Return scratch for `count` codes, with its marks cleared."""
        memory = cls.within(Memory.workspace("uint8", count * 8), count)
        memory.clear_marks()
        return memory

    def clear_marks(self) -> None:
        """Record that no code has spilled. A kernel calls this before it stores any."""
        with loop(0, ceil_steps(self.count, CODES_PER_MARK)) as number:
            self.marks.store(number, tirx.const(0, "uint8"))

    def mark(self, *offsets: TirExpr) -> None:
        """Record that the codes at these offsets may have spilled."""
        with when(tirx.Not(self.any_marked)):  # every store would take this line from the other cores
            self.marks.store(0, tirx.const(1, "uint8"))
        for offset in offsets:
            self.marks.store(_mark_of(offset), tirx.const(1, "uint8"))

    @property
    def any_marked(self) -> TirExpr:
        return tirx.NE(self.marks.load(0), tirx.const(0, "uint8"))

    def marked_between(self, first: TirExpr, last: TirExpr) -> TirExpr:
        """Return whether a code from the offset `first` to `last` may have spilled."""
        marked = Memory.stack("uint8", 1)
        marked.store(0, tirx.const(0, "uint8"))
        with loop(_mark_of(first), _mark_of(last) + 1) as number:
            marked.store(0, marked.load(0) | self.marks.load(number))
        return tirx.NE(marked.load(0), tirx.const(0, "uint8"))


def lanes_equal(vector: TirExpr, number: int) -> TirExpr:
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
def rarely(condition: TirExpr) -> Iterator[None]:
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


def limited_bits(bits: TirExpr) -> TirExpr:
    """Return the bits of float32 values, with those of 255 for each value that spills.

    Read as unsigned, the bits of a negative number and of a NaN lie above those too, so one minimum finds all.
    """
    return let(tirx.Min(bits, like(bits, ESCAPE_BITS)))


def _mark_of(offset: TirExpr) -> TirExpr:
    return let(offset >> CODES_PER_MARK.bit_length() - 1)
