"""A size program computes the integers that one call needs, such as shapes and offsets, from its inputs' sizes."""

from __future__ import annotations

import math
import operator
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict

from tilewright.runtime.plan import native
from tilewright.runtime.plan.native import word_list, words

# Each operation means what this function does. Python applies one only to fold literals while a plan is written.
# sizes.c numbers the operations in this order.
OPERATIONS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "truediv": operator.truediv,
    "pow": operator.pow,
    "min": min,
    "max": max,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and_": operator.and_,
    "or_": operator.or_,
    "not_": operator.not_,
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "sqrt": math.sqrt,
    "float": float,
}
_CODES = {name: code for code, name in enumerate(OPERATIONS)}
_REFUSE = len(_CODES)
_COMPARISONS = ("lt", "le", "eq", "ne")
_FIELDS = {"": 0, "shape": 1, "strides": 2}


class SizeRead(NamedTuple):
    """A size that a call gives: an integer input itself, or else one entry of an input's "shape" or "strides"."""

    input: int
    field: str = ""
    axis: int = 0


class SizeProgramData(TypedDict):
    """A size program as JSON holds it. Each read is a list of its fields."""

    reads: Sequence[Sequence[Any]]
    literals: Sequence[float]
    operations: Sequence[tuple[str, Sequence[int]]]
    conditions: Sequence[int]
    numbers: Sequence[int]


class SizeProgram(NamedTuple):
    """A straight-line program. Its registers hold the reads, then the literals, then the result of each operation.

    The arithmetic is Python's. The program refuses a call's sizes if a condition is false, if Python would raise an
    exception, or if an integer does not fit in 64 bits.

    Attributes:
        operations: Each operation is a name in `OPERATIONS`, with the registers of its one or two operands.
        conditions: The registers that must be true.
        numbers: The registers whose values are the result, in order.
    """

    reads: Sequence[SizeRead]
    literals: Sequence[float]
    operations: Sequence[tuple[str, Sequence[int]]]
    conditions: Sequence[int]
    numbers: Sequence[int]

    def to_data(self) -> SizeProgramData:
        """Return the program as data for JSON."""
        return SizeProgramData(
            reads=self.reads,
            literals=self.literals,
            operations=self.operations,
            conditions=self.conditions,
            numbers=self.numbers,
        )

    @classmethod
    def from_data(cls, data: SizeProgramData) -> SizeProgram:
        """Return the program that `to_data` described."""
        reads = [SizeRead(*fields) for fields in data["reads"]]
        return cls(reads, data["literals"], data["operations"], data["conditions"], data["numbers"])

    def encoded(self) -> bytes:
        """Return the five lists that sizes.c reads."""
        # A guard may compare a size with 2**63. Such a literal is encoded as an infinity, which compares alike.
        oversized = {len(self.reads) + index for index, literal in enumerate(self.literals) if _is_oversized(literal)}
        operations: list[int] = []
        for name, operands in self.operations:
            is_exact = oversized.isdisjoint(operands) or (name in _COMPARISONS and not oversized.issuperset(operands))
            operations += _CODES[name] if is_exact else _REFUSE, operands[0], operands[-1]
        reads = [word for read in self.reads for word in (read.input, _FIELDS[read.field], read.axis)]
        literals = b"".join(map(_encoded_literal, self.literals))
        lists = words(reads), literals, words(operations), words(self.conditions), words(self.numbers)
        return b"".join(map(word_list, lists))


class SizeEvaluator:
    """Evaluates a size program with the native driver, for a caller that runs no plan."""

    def __init__(self, program: SizeProgram) -> None:
        self.program = program
        self._encoded, self._evaluate = program.encoded(), native.functions().evaluate

    def evaluate(self, values: Sequence[int]) -> Sequence[int] | None:
        """Return the program's numbers for these values of its reads, or None if it refuses them."""
        if len(values) != len(self.program.reads):
            raise ValueError(f"the program reads {len(self.program.reads)} sizes, not {len(values)}")
        try:
            numbers = self._evaluate(self._encoded, words(values))
        except OverflowError:
            return None
        return None if numbers is None else array("q", numbers)


def _is_oversized(literal: float) -> bool:
    return isinstance(literal, int) and not -(1 << 63) <= literal < 1 << 63


def _encoded_literal(literal: float) -> bytes:
    """Return a `Value` of sizes.c: a word that is 1 for a float, and then the number."""
    if _is_oversized(literal):
        literal = math.inf if literal > 0 else -math.inf
    return struct.pack("qd", 1, literal) if isinstance(literal, float) else struct.pack("qq", 0, literal)
