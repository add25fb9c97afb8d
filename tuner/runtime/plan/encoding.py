"""Encodes a plan as the words that driver.c reads, whose structs name the fields."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.runtime.plan.devices import Device
from tilewright.runtime.plan.native import word_list, words
from tilewright.runtime.plan.plan import KernelStep, OperandStorage, OperatorStep, Plan, StepOperand

_STORAGE_CODES = {
    OperandStorage.OBJECT: 0,
    OperandStorage.CONSTANT: 1,
    OperandStorage.PACKED: 2,
    OperandStorage.ARENA: 3,
}
_IN_OBJECTS = (OperandStorage.OBJECT, OperandStorage.WHOLE)
_OPERATOR_STAGE = _COMPUTED_OUTPUT = _NO_WEIGHT = -1


class KernelCode(NamedTuple):
    """A kernel of a plan, loaded for a device.

    Attributes:
        variants: Each size that the kernel was tuned for, ascending, with the address of its code.
        device: Kernels that pass tensors to each other must have the same object here, since each has its own arena.
    """

    variants: Sequence[tuple[int, int]]
    device: Device


class _Stage(NamedTuple):
    """Consecutive kernel steps on one device, which run with no Python between them, or else one operator step."""

    device: int
    first_step: int
    steps: Sequence[KernelStep | OperatorStep]

    def objects(self) -> list[int]:
        """Return the objects that the steps make, read or write."""
        made = [new.object for step in self.steps if isinstance(step, KernelStep) for new in step.new]
        results = [step.result.object for step in self.steps if isinstance(step, OperatorStep)]
        used = [operand.index for step in self.steps for operand in step.operands if operand.storage in _IN_OBJECTS]
        return list(dict.fromkeys([*made, *results, *used]))


def encoded_steps(plan: Plan, kernels: Sequence[KernelCode], devices: Sequence[Device]) -> bytes:
    """Return the list of the plan's stages, followed by the list of its outputs."""
    stages = _stages(plan, kernels, devices)
    objects = [stage.objects() for stage in stages]
    # An object is released after the last stage that uses it, unless it is returned.
    last_stage = {index: number for number, indices in enumerate(objects) for index in indices}
    for output in plan.outputs:
        if output.storage in _IN_OBJECTS:
            last_stage.pop(output.index, None)
    encoded = []
    for number, (stage, used) in enumerate(zip(stages, objects, strict=True)):
        released = [index for index in used if last_stage.get(index) == number]
        encoded.append(_encoded_stage(stage, kernels, used, released))
    return word_list(b"".join(encoded)) + word_list(words(_outputs(plan)))


def _stages(plan: Plan, kernels: Sequence[KernelCode], devices: Sequence[Device]) -> list[_Stage]:
    """Split a plan into stages: each run of kernels on one device, and each operator step by itself."""

    def device_of(step: KernelStep | OperatorStep) -> int:
        return devices.index(kernels[step.kernel].device) if isinstance(step, KernelStep) else _OPERATOR_STAGE

    stages, first_step = [], 0
    for device, group in itertools.groupby(plan.steps, device_of):
        consecutive = list(group)
        runs = [[step] for step in consecutive] if device == _OPERATOR_STAGE else [consecutive]
        for steps in runs:
            stages.append(_Stage(device, first_step, steps))
            first_step += len(steps)
    return stages


def _encoded_stage(stage: _Stage, kernels: Sequence[KernelCode], used: Sequence[int], released: Sequence[int]) -> bytes:
    """Return a stage as words: its device and first step, and then five lists.

    The lists are its allocations, `used`, its kernel calls with their variants and operands, the steps that have a
    failure flag, and `released`.
    """
    kernel_steps = [step for step in stage.steps if isinstance(step, KernelStep)]
    allocations = [word for step in kernel_steps for new in step.new for word in (new.object, new.layout, new.rank)]
    calls: list[int] = []
    flags: list[int] = []
    for index, (step, next_weight) in enumerate(zip(kernel_steps, _next_weights(kernel_steps), strict=True)):
        operands, variants = list(step.operands), kernels[step.kernel].variants
        if step.flag is not None:  # the kernel takes its flag as a last operand
            operands.append(StepOperand(OperandStorage.ARENA, step.flag))
            flags += stage.first_step + index, step.flag
        calls += step.timer, step.size, next_weight, len(variants), len(operands)
        calls += itertools.chain.from_iterable(variants)
        for operand in operands:
            calls += _STORAGE_CODES[operand.storage], operand.index, operand.layout, operand.rank
    lists = allocations, used, calls, flags, released
    return words([stage.device, stage.first_step]) + b"".join(word_list(words(integers)) for integers in lists)


def _next_weights(steps: Sequence[KernelStep]) -> list[int]:
    """Return, for each step, the next weight that a later step reads whole, which idle threads can prefetch."""
    next_weights, upcoming = [], _NO_WEIGHT
    for step in reversed(steps):
        next_weights.append(upcoming)
        # An embedding reads little of its weight. It is the one kernel with a weight that can fail.
        if step.operands[0].storage == OperandStorage.PACKED and step.flag is None:
            upcoming = step.operands[0].index
    return next_weights[::-1]


def _outputs(plan: Plan) -> list[int]:
    """Return, for each output, the object that it is. A view of the whole of a new tensor counts as that tensor."""
    whole_views = {StepOperand(OperandStorage.OBJECT, new.object, new.layout, new.rank) for new in plan.allocations()}
    returned = {output.index for output in plan.outputs if output.storage == OperandStorage.WHOLE}
    indices = []
    for output in plan.outputs:
        # A second output on the same tensor stays a view, so that reshaping one in place leaves the other alone.
        if output.storage == OperandStorage.WHOLE or (output in whole_views and output.index not in returned):
            indices.append(output.index)
            returned.add(output.index)
        else:
            indices.append(_COMPUTED_OUTPUT)
    return indices
