"""Runs a plan. Consecutive kernels go on a tape, which runtime/tape.c replays with no Python between them."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from tilewright.errors import Error, OutOfMemory
from tilewright.runtime.plan import arena
from tilewright.runtime.plan.plan import UNTIMED, KernelStep, NewObject, OperandStorage, OperatorStep, Plan, StepOperand

Variants = Sequence[tuple[int, int]]  # each tuned size, ascending, with the address of its code


class Arrays(Protocol):
    """A library of tensors. Strides count elements, and offsets bytes."""

    address: Callable[[Any], int]

    def sharing_cpus(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the library's own operators use no more threads than have a CPU."""

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: str, device: str) -> Any: ...

    def view(self, owner: Any, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Any: ...

    def laid_out(self, tensor: Any, shape: Sequence[int], strides: Sequence[int], dtype: str) -> Any:
        """The tensor itself, or a copy if it has other strides."""


class ConstantTable:
    """Where each constant lies, and its length as a layout."""

    def __init__(self, addresses: Sequence[int], lengths: Sequence[int]) -> None:
        self.addresses = array("q", addresses)
        self.layouts = array("q", (word for length in lengths for word in (0, length, 1)))


class StepFailed(Error):
    """A kernel raised its flag. `kind` is the flag's value."""

    def __init__(self, step: KernelStep, kind: int) -> None:
        super().__init__(f"step {step.timer} failed with {kind}")
        self.step, self.kind = step, kind


class Tape(NamedTuple):
    words: bytes
    new: list[NewObject]
    bases: list[int]  # the objects that it reads or writes
    flagged: list[KernelStep]


class Executor:
    """Any number of threads may call `run`.

    Attributes:
        seconds: The time so far in each of the plan's timers.
        counter: Its one item is how often the plan has run.
    """

    def __init__(
        self, plan: Plan, kernels: Sequence[Variants], operators: Sequence[Callable[..., Any]], replay: Any
    ) -> None:
        self.plan, self._operators, self._replay = plan, operators, replay
        self.seconds, self.counter = array("d", [0] * plan.timers), array("q", [0])
        stages: list[Tape | OperatorStep] = []
        for native, run in itertools.groupby(plan.steps, lambda step: isinstance(step, KernelStep)):
            steps: list[Any] = list(run)
            stages += [_tape(steps, kernels, len(plan.sizes.numbers))] if native else steps
        last_use = {index: number for number, stage in enumerate(stages) for index in _objects(stage)}
        for output in plan.outputs:
            last_use.pop(output.index if output.storage in (OperandStorage.OBJECT, OperandStorage.WHOLE) else -1, None)
        self._stages: list[tuple[Tape | OperatorStep, list[int]]] = [(stage, []) for stage in stages]
        for index, number in last_use.items():
            self._stages[number][1].append(index)

    @property
    def calls(self) -> int:
        return self.counter[0]

    @property
    def only_tape(self) -> Tape | None:
        """The whole plan, if it is all kernels."""
        return self._stages[0][0] if len(self._stages) == 1 and isinstance(self._stages[0][0], Tape) else None

    def numbers(self, given: Sequence[int]) -> array[int] | None:
        """What `run` needs at these values of the plan's reads, or None if the plan is not valid there."""
        found = self.plan.sizes.evaluate(given)
        return None if found is None else array("q", found)

    def run(
        self, inputs: Sequence[Any], numbers: array[int], table: ConstantTable, constants: Any, arrays: Arrays
    ) -> list[Any]:
        """`constants` gives those of the table as tensors, by their places. Only operators and outputs read it."""
        if not self._operators:
            return self._run(inputs, numbers, table, constants, arrays)
        with arrays.sharing_cpus():
            return self._run(inputs, numbers, table, constants, arrays)

    def _run(
        self, inputs: Sequence[Any], numbers: array[int], table: ConstantTable, constants: Any, arrays: Arrays
    ) -> list[Any]:
        objects = [*inputs, *[None] * (self.plan.objects - len(inputs))]
        values, address = numbers + table.layouts, arrays.address
        pointers = values.buffer_info()[0], table.addresses.buffer_info()[0]

        def shaped(layout: int, rank: int) -> tuple[list[int], list[int]]:
            middle = layout + 1 + rank
            return values[layout + 1 : middle].tolist(), values[middle : middle + rank].tolist()

        def read(operand: StepOperand) -> Any:
            home, index, layout, rank = operand
            if home == OperandStorage.NUMBER:
                return values[index]
            owner = objects[index] if home in (OperandStorage.OBJECT, OperandStorage.WHOLE) else constants[index]
            return (
                owner
                if home in (OperandStorage.WHOLE, OperandStorage.PACKED)
                else arrays.view(owner, values[layout], *shaped(layout, rank))
            )

        block = arena.take(values[self.plan.arena])
        try:
            for stage, finished in self._stages:
                for new in stage.new:
                    objects[new.object] = arrays.empty(*shaped(new.layout, new.rank), new.dtype, new.device)
                if isinstance(stage, Tape):
                    bases = array("q", (block.address, *map(address, map(objects.__getitem__, stage.bases))))
                    if self._replay(stage.words, *pointers, bases.buffer_info()[0], self.seconds.buffer_info()[0]):
                        raise OutOfMemory("a kernel could not get its scratch memory: give smaller inputs")
                    for step in stage.flagged:
                        if kind := ctypes.c_int32.from_address(block.address + values[step.flag or 0]).value:
                            raise StepFailed(step, kind)
                else:
                    start, made = time.perf_counter(), stage.result
                    operands = (*map(read, stage.operands), *(objects[new.object] for new in stage.new))
                    result = self._operators[stage.operator](*operands)
                    if made.dtype:  # views and kernels rely on its strides
                        result = arrays.laid_out(result, *shaped(made.layout, made.rank), made.dtype)
                    objects[made.object] = result
                    del operands, result
                    if stage.timer != UNTIMED:
                        self.seconds[stage.timer] += time.perf_counter() - start
                for index in finished:
                    objects[index] = None
        finally:
            arena.give_back(block)
        self.counter[0] += 1
        return list(map(read, self.plan.outputs))


def _tape(steps: Sequence[KernelStep], kernels: Sequence[Variants], numbers: int) -> Tape:
    """Base 0 is the arena, and place 0 holds 0. The layouts of the constants follow the numbers."""
    words, bases = array("q"), dict[int, int]()
    for step in steps:
        variants = kernels[step.kernel]
        operands = [*step.operands, *([] if step.flag is None else [StepOperand(OperandStorage.ARENA, step.flag)])]
        words.extend((step.timer, step.size, len(variants), len(operands), *itertools.chain(*variants)))
        for home, index, layout, rank in operands:
            if home == OperandStorage.PACKED:
                words.extend((~index, 0, numbers + 3 * index, 1))
            elif home == OperandStorage.CONSTANT:
                words.extend((~index, 0, layout, rank))
            elif home == OperandStorage.ARENA:
                words.extend((0, index, layout, rank))
            else:
                words.extend((bases.setdefault(index, len(bases) + 1), 0, layout, rank))
    new, flagged = [new for step in steps for new in step.new], [step for step in steps if step.flag is not None]
    return Tape(words.tobytes() + bytes(32), new, list(bases), flagged)


def _objects(stage: Tape | OperatorStep) -> Iterator[int]:
    yield from (new.object for new in stage.new)
    if isinstance(stage, Tape):
        yield from stage.bases
    else:
        yield stage.result.object
        yield from (
            operand.index
            for operand in stage.operands
            if operand.storage in (OperandStorage.OBJECT, OperandStorage.WHOLE)
        )
