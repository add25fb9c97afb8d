"""Size arithmetic: the integers that one call needs, such as shapes and offsets, from the sizes of its inputs."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "mul", "floordiv", "truediv", "mod", "pow", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne", "and_", "or_", "not_")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")},
    "min": min,
    "max": max,
    "round": round,
    "float": float,
}


class SizeRead(NamedTuple):
    """A size that a call gives: an input itself, or one entry of its "shape" or its "strides"."""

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
    """A straight-line program. Its registers are the reads, then the literals, then the result of each operation.

    Attributes:
        operations: Each is a name in `OPERATIONS` and the registers of its operands.
        conditions: Registers that must be true.
        numbers: The register for each place in the result.
    """

    reads: Sequence[SizeRead]
    literals: Sequence[float]
    operations: Sequence[tuple[str, Sequence[int]]]
    conditions: Sequence[int]
    numbers: Sequence[int]

    def to_data(self) -> SizeProgramData:
        return SizeProgramData(
            reads=self.reads,
            literals=self.literals,
            operations=self.operations,
            conditions=self.conditions,
            numbers=self.numbers,
        )

    @classmethod
    def from_data(cls, data: SizeProgramData) -> SizeProgram:
        reads = [SizeRead(*fields) for fields in data["reads"]]
        return cls(reads, data["literals"], data["operations"], data["conditions"], data["numbers"])

    def evaluate(self, given: Sequence[int]) -> list[int] | None:
        """The numbers for these values of the reads, or None if they do not meet the conditions."""
        registers: list[Any] = [*given, *self.literals]
        read = registers.__getitem__
        try:
            for name, operands in self.operations:
                registers.append(OPERATIONS[name](*map(read, operands)))
        except (ArithmeticError, ValueError):
            return None
        return list(map(read, self.numbers)) if all(map(read, self.conditions)) else None

    def sweep(self, given: Sequence[int | list[int]]) -> list[Any] | None:
        """The same for several calls at once. A read that varies is a list, and so is each number that follows it."""
        registers: list[Any] = [*given, *self.literals]
        try:
            for name, operands in self.operations:
                values = [registers[place] for place in operands]
                if list in map(type, values):
                    columns = (each if type(each) is list else itertools.repeat(each) for each in values)
                    registers.append(list(map(OPERATIONS[name], *columns)))
                else:
                    registers.append(OPERATIONS[name](*values))
        except (ArithmeticError, ValueError):
            return None
        held = all(map(everywhere, map(registers.__getitem__, self.conditions)))
        return list(map(registers.__getitem__, self.numbers)) if held else None


def everywhere(truth: Any) -> bool:
    """Of a result of `sweep`."""
    return all(truth) if type(truth) is list else bool(truth)
