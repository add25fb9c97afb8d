"""Prepares a plan for the native driver, which runs compiled graphs, saved models and the steps of generation alike.

The plan is encoded once. In each call, driver.c reads the sizes from the inputs, evaluates the size program, allocates
the results, and launches each kernel's variant for its size. So a call at a new shape is as quick as any other. The
driver calls back into Python only for operator steps, views, unusual allocations and failures.
"""

from __future__ import annotations

import contextlib
import enum
import time
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar, cast

from tilewright.errors import Error, OutOfMemory
from tilewright.runtime.plan import encoding, native
from tilewright.runtime.plan.arena import MemoryBlock
from tilewright.runtime.plan.devices import Device
from tilewright.runtime.plan.encoding import KernelCode
from tilewright.runtime.plan.native import word_list, words
from tilewright.runtime.plan.plan import UNTIMED, KernelStep, OperandStorage, OperatorStep, Plan, StepOperand
from tilewright.runtime.plan.sizes import SizeProgram

TensorT = TypeVar("TensorT")

_NO_LIMITS = SizeProgram((), (), (), (), ())


class UnsupportedSizes(Error):
    """The sizes of a call's inputs do not meet the plan's conditions. Nothing has run."""


class StepFailed(Error):
    """A kernel raised its failure flag. `kind` is the flag's value."""

    def __init__(self, step: KernelStep, kind: int) -> None:
        super().__init__(f"step {step.timer} failed with {kind}")
        self.step, self.kind = step, kind


class QuickAllocator(NamedTuple):
    """A native function that allocates a tensor. It takes the shape, and then `dtype` or, if that is None, the strides.

    A function that takes no strides serves only contiguous tensors.
    """

    function: Callable[..., object]
    dtype: object = None


class TensorLibrary(Protocol[TensorT]):
    """The library whose tensors a call takes and returns. Strides count elements, and offsets count bytes."""

    @property
    def NUMPY_TYPE(self) -> type | None:
        """This is `numpy.ndarray` for NumPy, whose arrays the driver reads in place, and otherwise None."""

    def address(self, tensor: TensorT, /) -> int:
        """Return the address of the tensor's first element."""

    def sharing_cpus(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the library's own operators use no more threads than have a CPU."""

    def quick_allocator(self, dtype: str, device: str) -> QuickAllocator:
        """Return what the driver allocates a small tensor with."""

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: str, device: str) -> TensorT:
        """Allocate a tensor of any size and strides."""

    def view(self, owner: TensorT, offset: int, shape: Sequence[int], strides: Sequence[int]) -> TensorT:
        """Return a view that starts `offset` bytes after the first element of `owner`."""

    def laid_out(self, tensor: TensorT, shape: Sequence[int], strides: Sequence[int], dtype: str) -> TensorT:
        """Return an operator's result with these strides, which is a copy only if it has others."""


class ConstantExtent(NamedTuple):
    """Says where a constant lies, and how long it is in bytes and in elements."""

    address: int
    bytes: int
    length: int


class ConstantTable:
    """A plan's constants, in the order of their indices.

    Attributes:
        tensor_at: Returns the constant at an index as a flat tensor, for operator steps and outputs. It must keep the
            memory of all constants alive.
    """

    def __init__(self, extents: Iterable[ConstantExtent], tensor_at: Callable[[int], object]) -> None:
        self.tensor_at = tensor_at
        # A `Constant` of driver.c ends in the layout of a vector: no offset, the length, and a stride of 1.
        self.encoded = words(word for address, size, length in extents for word in (address, size, 0, length, 1))


class EncodedDevice(NamedTuple):
    """A device as devices.c reads it."""

    settings: bytes
    idle_slots: list[MemoryBlock | None]
    device: Device


class BoundPlan(NamedTuple):
    """A plan with all that a call needs except its inputs. driver.c reads these fields by their positions."""

    plan: bytes
    constants: bytes
    devices: tuple[EncodedDevice, ...]
    callbacks: object
    numpy_type: type | None
    address_of: Callable[..., int]
    allocators: tuple[QuickAllocator | None, ...]  # by the index of the object
    keep_team: bool
    sharing_cpus: Callable[[], contextlib.AbstractContextManager[None]] | None  # None if there is no operator step

    def run(self, inputs: Sequence[object]) -> list[Any]:
        """Return the plan's outputs for these inputs, of which only those that the plan uses are looked at.

        Raises:
            UnsupportedSizes: The inputs' sizes do not meet the plan's conditions.
            StepFailed: A kernel raised its flag.
            OutOfMemory: The call needs more memory than there is.
        """
        if self.sharing_cpus is None:
            return native.functions().run(self, inputs)
        with self.sharing_cpus():
            return native.functions().run(self, inputs)


class Driver:
    """Holds a plan that is encoded for the native driver. Any number of threads may run it at once.

    Args:
        kernels: The code of each kernel that the plan names.
        operators: The function of each operator that the plan names.
        limits: A further program whose conditions a call must meet.
        contiguous_inputs: If true, every input is contiguous, and its strides are taken from its shape.

    Attributes:
        seconds: The time so far in each of the plan's timers.
    """

    def __init__(
        self,
        plan: Plan,
        kernels: Sequence[KernelCode],
        operators: Sequence[Callable[..., object]],
        limits: SizeProgram = _NO_LIMITS,
        contiguous_inputs: bool = False,
    ) -> None:
        """Encode the plan, its limits and its kernels as the words that the native driver reads."""
        self.plan, self.operators = plan, operators
        self.seconds, self._calls = array("d", [0] * plan.timers), array("q", [0])
        self.allocations = {new.object: new for new in plan.allocations()}
        native.functions()  # a missing build is reported before the first call
        self._allocators: dict[object, tuple[QuickAllocator | None, ...]] = {}
        devices = list(dict.fromkeys(kernel.device for kernel in kernels))
        self._devices = tuple(EncodedDevice(words(device.settings), device.idle_slots, device) for device in devices)
        counters = self.seconds.buffer_info()[0], self._calls.buffer_info()[0]
        header = words([plan.objects, plan.arena, contiguous_inputs, *counters])
        programs = word_list(limits._replace(numbers=[]).encoded()) + word_list(plan.sizes.encoded())
        self._encoded = header + programs + encoding.encoded_steps(plan, kernels, devices)

    @property
    def calls(self) -> int:
        """The count of calls that have run to their end."""
        return self._calls[0]

    def bind(self, constants: ConstantTable, library: TensorLibrary[TensorT], keep_team: bool = False) -> BoundPlan:
        """Return the plan, ready to run with these constants on this library's tensors.

        With `keep_team`, the CPU's threads stay awake from one kernel to the next and prefetch weights. That pays if
        the kernels are short, as in decoding.
        """
        if library not in self._allocators:
            allocations = map(self.allocations.get, range(self.plan.objects))
            self._allocators[library] = tuple(
                None if new is None else library.quick_allocator(new.dtype, new.device) for new in allocations
            )
        return BoundPlan(
            plan=self._encoded,
            constants=constants.encoded,
            devices=self._devices,
            callbacks=_Callbacks(self, constants, library),  # they also keep the driver and the constants alive
            numpy_type=library.NUMPY_TYPE,
            address_of=library.address,
            allocators=self._allocators[library],
            keep_team=keep_team,
            sharing_cpus=library.sharing_cpus if self.operators else None,
        )


class _Failure(enum.IntEnum):
    """The failures that driver.c reports."""

    UNSUPPORTED_SIZES = 0
    LAUNCH_FAILED = 1
    FLAG_RAISED = 2


class _Callbacks(Generic[TensorT]):
    """Has the methods that driver.c calls by name. The call's numbers are passed to them as bytes."""

    def __init__(self, driver: Driver, constants: ConstantTable, library: TensorLibrary[TensorT]) -> None:
        self._driver, self._library = driver, library
        self._constant_at = cast("Callable[[int], TensorT]", constants.tensor_at)

    def allocate(self, index: int, objects: list[TensorT], numbers: bytes) -> TensorT:
        """Allocate the object at this index."""
        new = self._driver.allocations[index]
        _, shape, strides = _layout(memoryview(numbers).cast("q"), new.layout, new.rank)
        return self._library.empty(shape, strides, new.dtype, new.device)

    def run_operator(self, index: int, objects: list[TensorT], numbers: bytes) -> None:
        """Run the step at this index, and put its result among the objects."""
        started, step, values = time.perf_counter(), self._driver.plan.steps[index], memoryview(numbers).cast("q")
        assert isinstance(step, OperatorStep)
        operands = [self._read(operand, objects, values) for operand in step.operands]
        result = cast("TensorT", self._driver.operators[step.operator](*operands))
        if step.result.dtype:  # views and kernels rely on the result's strides
            _, shape, strides = _layout(values, step.result.layout, step.result.rank)
            result = self._library.laid_out(result, shape, strides, step.result.dtype)
        objects[step.result.object] = result
        if step.timer != UNTIMED:
            self._driver.seconds[step.timer] += time.perf_counter() - started

    def output(self, index: int, objects: list[TensorT], numbers: bytes) -> TensorT | int:
        """Return the plan's output at this index."""
        return self._read(self._driver.plan.outputs[index], objects, memoryview(numbers).cast("q"))

    def fail(self, failure: int, step_index: int, flag: int, cause: str | None) -> NoReturn:
        """Raise the exception for a `_Failure`."""
        if failure == _Failure.UNSUPPORTED_SIZES:
            raise UnsupportedSizes("the plan does not run at these sizes")
        if failure == _Failure.FLAG_RAISED:
            step = self._driver.plan.steps[step_index]
            assert isinstance(step, KernelStep)
            raise StepFailed(step, flag)
        if cause is None:
            raise OutOfMemory("a kernel could not get its scratch memory: give smaller inputs")
        raise Error(f"a kernel could not be launched: {cause}")

    def _read(self, operand: StepOperand, objects: list[TensorT], numbers: memoryview) -> TensorT | int:
        storage, index, layout, rank = operand
        if storage is OperandStorage.WHOLE:
            return objects[index]
        if storage is OperandStorage.NUMBER:
            return numbers[index]
        if storage is OperandStorage.PACKED:
            return self._constant_at(index)
        owner = objects[index] if storage is OperandStorage.OBJECT else self._constant_at(index)
        return self._library.view(owner, *_layout(numbers, layout, rank))


def _layout(numbers: memoryview, layout: int, rank: int) -> tuple[int, list[int], list[int]]:
    """Return the offset, the shape and the strides that start at this index among the numbers."""
    offset, *sizes = numbers[layout : layout + 1 + 2 * rank].tolist()
    return offset, sizes[:rank], sizes[rank:]
