"""A plan: a graph's steps, memory and size arithmetic as plain data.

It names its kernels, operators and constants by their places in lists, which whoever runs it supplies. A "place" is an
index among the numbers of `Sizes`. A layout is the place of an offset in bytes, which a shape and strides follow. The
objects of a call are its inputs, and then the tensors and other values that steps make.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.runtime.plan.sizes import Sizes

# Where an operand is, and so what its index means.
OBJECT = "object"  # a view of that object
WHOLE = "whole"  # that object as it is
CONSTANT = "constant"  # a view of that constant
PACKED = "packed"  # that constant, as a vector
ARENA = "arena"  # the place of its start in the memory that only kernels see
NUMBER = "number"  # its place

UNTIMED = -1


class Operand(NamedTuple):
    home: str
    index: int  # type: ignore[assignment]
    layout: int = 0
    rank: int = 0


class Result(NamedTuple):
    """An object that a step makes. If it has a dtype, it is a tensor with this layout."""

    object: int
    dtype: str = ""
    layout: int = 0
    rank: int = 0
    device: str = "cpu"


class KernelStep(NamedTuple):
    """A CPU kernel, whose variant is chosen by the number at `size`.

    Attributes:
        new: What must be allocated for it.
        flag: The place in the arena where it reports a failure, if it can fail.
    """

    kernel: int
    size: int
    operands: Sequence[Operand]
    new: Sequence[Result]
    flag: int | None
    timer: int


class OperatorStep(NamedTuple):
    """What the executor leaves to Python: an operator that has no kernel, or a launch on a GPU. The operator gets the
    operands, and then the `new` tensors."""

    operator: int
    operands: Sequence[Operand]
    new: Sequence[Result]
    result: Result
    timer: int


class Plan(NamedTuple):
    """`arena` is the place of its size in bytes. `objects` and `timers` count them."""

    sizes: Sizes
    steps: Sequence[KernelStep | OperatorStep]
    outputs: Sequence[Operand]
    arena: int
    objects: int
    timers: int

    def to_data(self) -> dict[str, Any]:
        """For JSON, which writes a named tuple as a list."""
        steps = [["kernel" if isinstance(step, KernelStep) else "operator", *step] for step in self.steps]
        return {**self._asdict(), "sizes": self.sizes.to_data(), "steps": steps}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Plan:
        sizes = Sizes.from_data(data["sizes"])
        steps = [(_kernel_step if kind == "kernel" else _operator_step)(*fields) for kind, *fields in data["steps"]]
        return cls(**{**data, "sizes": sizes, "steps": steps, "outputs": _all(Operand, data["outputs"])})


def _all(kind: Any, rows: Any) -> list[Any]:
    return [kind(*row) for row in rows]


def _kernel_step(kernel: int, size: int, operands: Any, new: Any, flag: int | None, timer: int) -> KernelStep:
    return KernelStep(kernel, size, _all(Operand, operands), _all(Result, new), flag, timer)


def _operator_step(operator: int, operands: Any, new: Any, result: Any, timer: int) -> OperatorStep:
    return OperatorStep(operator, _all(Operand, operands), _all(Result, new), Result(*result), timer)
