"""A plan holds a graph's steps, memory and size arithmetic as plain data.

A plan refers to its kernels, operators and constants by their indices in lists, which are supplied when it is run.
Three terms recur:

- The *numbers* of a call are the integers that the plan's `SizeProgram` computes from the sizes of the call's inputs.
  Whatever depends on those sizes is stored as an index among the numbers.
- A *layout* is the index of a run of numbers: an offset in bytes, then a shape, then strides in elements.
- The *objects* of a call are its inputs, followed by the tensors and other values that its steps make.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from tilewright.runtime.plan.sizes import SizeProgram, SizeProgramData

UNTIMED = -1  # the timer of an operator step whose time is not counted


class OperandStorage(enum.StrEnum):
    """Says where an operand is stored, and so what its `index` counts."""

    OBJECT = "object"  # The operand is a view of the object at this index.
    WHOLE = "whole"  # The operand is the object at this index, unchanged.
    CONSTANT = "constant"  # The operand is a view of the constant at this index.
    PACKED = "packed"  # The operand is the constant at this index, as a vector.
    ARENA = "arena"  # The operand is a view that starts in the arena at the offset which this number holds.
    NUMBER = "number"  # The operand is the number at this index.


class StepOperand(NamedTuple):
    """A value that a step reads or writes, or that the plan returns. Only a view has a `layout` and a `rank`."""

    storage: OperandStorage
    index: int  # type: ignore[assignment]  # it hides tuple's method of that name
    layout: int = 0
    rank: int = 0


class NewObject(NamedTuple):
    """An object that a step makes, by its index. If it has a `dtype`, it is a tensor with this layout."""

    object: int
    dtype: str = ""
    layout: int = 0
    rank: int = 0
    device: str = "cpu"


class KernelStep(NamedTuple):
    """A call of a tuned kernel.

    Attributes:
        kernel: The kernel's index.
        size: The index of the number that the kernel is given as its size, and that picks its variant.
        new: The tensors that must be allocated before the kernel runs.
        flag: If the kernel can fail, the index of the number that holds the offset of its failure flag in the arena.
        timer: The index of the timer that counts the step's time.
    """

    kernel: int
    size: int
    operands: Sequence[StepOperand]
    new: Sequence[NewObject]
    flag: int | None
    timer: int


class OperatorStep(NamedTuple):
    """A call of a Python function, for an operator that has no kernel.

    Attributes:
        operator: The function's index.
        result: The object that the function returns.
        timer: The index of the timer that counts the step's time, or `UNTIMED`.
    """

    operator: int
    operands: Sequence[StepOperand]
    result: NewObject
    timer: int


class PlanData(TypedDict):
    """A plan as JSON holds it. Each step is a list of its kind and its fields, and each operand a list of fields."""

    sizes: SizeProgramData
    steps: Sequence[Sequence[Any]]
    outputs: Sequence[Sequence[Any]]
    arena: int
    objects: int
    timers: int


class Plan(NamedTuple):
    """The steps that compute a graph's outputs from its inputs.

    Attributes:
        arena: The index of the number that holds the arena's size in bytes. The arena is the memory for the tensors
            that only kernels see.
        objects: The count of a call's objects.
        timers: The count of timers.
    """

    sizes: SizeProgram
    steps: Sequence[KernelStep | OperatorStep]
    outputs: Sequence[StepOperand]
    arena: int
    objects: int
    timers: int

    def allocations(self) -> list[NewObject]:
        """List the tensors that are allocated for kernels to write."""
        return [new for step in self.steps if isinstance(step, KernelStep) for new in step.new]

    def to_data(self) -> PlanData:
        """Return the plan as data for JSON, which writes a named tuple as a list."""
        return PlanData(
            sizes=self.sizes.to_data(),
            steps=[["kernel" if isinstance(step, KernelStep) else "operator", *step] for step in self.steps],
            outputs=self.outputs,
            arena=self.arena,
            objects=self.objects,
            timers=self.timers,
        )

    @classmethod
    def from_data(cls, data: PlanData) -> Plan:
        """Return the plan that `to_data` described."""
        sizes, steps = SizeProgram.from_data(data["sizes"]), [_step(fields) for fields in data["steps"]]
        return cls(sizes, steps, _operands(data["outputs"]), data["arena"], data["objects"], data["timers"])


_STORAGE_BY_NAME = {storage.value: storage for storage in OperandStorage}  # quicker than calling the enum


def _operands(rows: Sequence[Sequence[Any]]) -> list[StepOperand]:
    return [StepOperand(_STORAGE_BY_NAME[storage], index, layout, rank) for storage, index, layout, rank in rows]


def _step(fields: Sequence[Any]) -> KernelStep | OperatorStep:
    if fields[0] == "kernel":
        _, kernel, size, operands, new, flag, timer = fields
        return KernelStep(kernel, size, _operands(operands), [NewObject(*row) for row in new], flag, timer)
    _, operator, operands, result, timer = fields
    return OperatorStep(operator, _operands(operands), NewObject(*result), timer)
