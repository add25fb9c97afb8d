"""Checks the tensors of a call against what was saved, and lays them out for the plan."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from tilewright.errors import Error, InputError
from tilewright.runtime.saved import structures
from tilewright.runtime.saved.numpy_arrays import Array
from tilewright.runtime.saved.structures import Structure

if TYPE_CHECKING:
    import torch

Tensor: TypeAlias = "Array | torch.Tensor"

# Reading a dtype's name is slow, so the usual check compares the dtype itself.
_NUMPY_DTYPES = {np.dtype(code).name: np.dtype(np.dtype(code).name) for code in "?bBhiqefd"}


class Input(NamedTuple):
    """A tensor of a call. None in its shape stands for a free axis. The model writes to one that is `updated`."""

    name: str
    dtype: str
    shape: Sequence[int | None]
    updated: bool = False

    def __str__(self) -> str:
        return f"({', '.join('any' if extent is None else str(extent) for extent in self.shape)})"


class Signature:
    """Finds the tensors among the arguments of a Python call.

    Args:
        parameters: The names of the arguments that may be given by position.
        arguments: The structure of each argument that the model was saved with.
        optional: The names of the arguments that may be left out.
        tensor_count: How many tensors the arguments hold.

    Attributes:
        names: The names of the arguments if each is one tensor, or else nothing.
        positional_count: How many of those names are also the first parameters, in the same order.
    """

    def __init__(
        self, parameters: Sequence[str], arguments: Mapping[str, Structure], optional: Sequence[str], tensor_count: int
    ) -> None:
        self._parameters, self._arguments, self._optional = parameters, arguments, optional
        self._tensor_count = tensor_count
        is_plain = len(arguments) == tensor_count and all(part["kind"] == "tensor" for part in arguments.values())
        self.names = tuple(map(sys.intern, arguments)) if is_plain else ()
        self.positional_count = 0
        for name, parameter in zip(self.names, parameters, strict=False):
            if name != parameter:
                break
            self.positional_count += 1

    def tensors(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        """Return what the call has in the positions of the tensors, unchecked."""
        if len(args) > len(self._parameters):
            raise InputError(f"the model takes {len(self._parameters)} arguments by place, not {len(args)}")
        by_name = dict(zip(self._parameters, args, strict=False))
        if twice := by_name.keys() & kwargs:
            raise InputError(f"{twice.pop()} is given twice")
        by_name.update(kwargs)
        leaves: list[object] = [None] * self._tensor_count
        saved_names = ", ".join(self._arguments)
        for name, argument in by_name.items():
            if name in self._arguments:
                structures.collect(self._arguments[name], argument, name, leaves)
            elif argument is not None:
                raise InputError(f"the model was saved without {name}; it takes {saved_names}")
        for name in self._arguments:
            if name not in by_name and name not in self._optional:
                raise InputError(f"{name} is missing; the model was saved with {saved_names}")
        return leaves


def is_torch(item: object) -> TypeGuard[torch.Tensor]:
    """Tell whether `item` is a torch tensor, without importing torch."""
    return isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(item: object) -> TypeGuard[Tensor]:
    """Tell whether `item` is a NumPy array or a torch tensor."""
    return isinstance(item, np.ndarray) or is_torch(item)


def as_numpy(inputs: Sequence[Input], arguments: Sequence[object]) -> list[Tensor] | None:
    """Return the arguments as checked and contiguous arrays, or None if any of them is a torch tensor."""
    arrays: list[Tensor] = []
    for argument, wanted in zip(arguments, inputs, strict=True):
        if type(argument) is np.ndarray and argument.dtype is _NUMPY_DTYPES.get(wanted.dtype) and argument.flags.carray:
            arrays.append(argument)
        elif is_torch(argument):
            return None
        else:
            arrays.append(_checked_array(argument, wanted))
    return arrays


def as_torch(inputs: Sequence[Input], arguments: Sequence[object]) -> list[Tensor]:
    """Return the arguments as checked and contiguous torch tensors."""
    import torch

    from tilewright import torch_compat  # serving NumPy arrays starts sooner without it

    if torch_compat.is_recording():  # it would record the results' allocation, and replay garbage
        raise Error("a saved model cannot be traced or run on fake tensors; call it outside the traced code")

    def converted(tensor: object, wanted: Input) -> Tensor:
        if not isinstance(tensor, torch.Tensor):
            return torch.from_numpy(np.require(_checked_array(tensor, wanted), requirements="W"))
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
            raise InputError(f"{wanted.name} must be a dense tensor on the CPU")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or not _has_data(tensor):
            raise InputError(f"{wanted.name} has no data of its own, as a fake tensor or one under vmap")
        _check_dtype(str(tensor.dtype).removeprefix("torch."), wanted)
        return (tensor.detach() if tensor.requires_grad else tensor).resolve_neg().contiguous()

    return list(map(converted, arguments, inputs))


def viewed_in_torch(array: Array, dtype: str) -> torch.Tensor:
    """Return a torch tensor of this dtype on an array's memory. The array holds bfloat16 as uint16."""
    import torch

    return torch.from_numpy(array).view(getattr(torch, dtype))


def viewed_in_numpy(tensor: Tensor) -> Array:
    """Return an array on a tensor's memory, with bfloat16 as uint16."""
    if isinstance(tensor, np.ndarray):
        return tensor
    import torch

    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def check_updated(inputs: Sequence[Input], tensors: Sequence[Tensor]) -> None:
    """Refuse a call in which a tensor that the model writes to shares memory with another, or with itself."""
    spans = list(map(_span, tensors))
    for wanted, span in zip(inputs, spans, strict=True):
        if not wanted.updated:
            continue
        if span.is_expanded:
            raise InputError(f"the model updates {wanted.name} in place, so it must not be an expanded view")
        for other, other_span in zip(inputs, spans, strict=True):
            if other is not wanted and span.start < other_span.end and other_span.start < span.end:
                raise InputError(
                    f"the model updates {wanted.name} in place, so it must not share memory with {other.name}"
                )


def check_shapes(inputs: Sequence[Input], shapes: Sequence[Sequence[int]]) -> None:
    """Refuse a shape that has another rank or another fixed extent than its input, or an empty free axis."""
    for shape, wanted in zip(shapes, inputs, strict=True):
        pairs = zip(shape, wanted.shape, strict=False)
        if len(shape) != len(wanted.shape) or any(fixed not in (None, extent) for extent, fixed in pairs):
            raise InputError(f"{wanted.name} has shape {tuple(shape)}, but the model was saved for {wanted}")
        if any(extent == 0 and fixed is None for extent, fixed in zip(shape, wanted.shape, strict=True)):
            raise InputError(f"{wanted.name} has shape {tuple(shape)}, and must not be empty")


def _checked_array(array: object, wanted: Input) -> Array:
    masked_array = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())  # importing it would slow the start
    if not isinstance(array, np.ndarray | np.generic) or isinstance(array, masked_array):
        raise InputError(f"{wanted.name} must be a NumPy array or a torch tensor, not a {type(array).__name__}")
    _check_dtype(array.dtype.name, wanted)
    if wanted.updated and not array.flags.writeable:
        raise InputError(f"the model updates {wanted.name} in place, so it must be writable")
    return np.require(np.asarray(array, wanted.dtype), requirements=["C", "A"])


def _has_data(tensor: torch.Tensor) -> bool:
    try:
        return bool(tensor.data_ptr()) or not tensor.numel()
    except RuntimeError:
        return False


class _Span(NamedTuple):
    """The addresses from a tensor's first byte to just past its last."""

    start: int
    end: int
    is_expanded: bool  # whether several elements share an address, through a stride of 0


def _span(tensor: Tensor) -> _Span:
    """Return the range of addresses that a tensor covers, and whether it repeats elements by a stride of 0."""
    if isinstance(tensor, np.ndarray | np.generic):
        address, strides = tensor.__array_interface__["data"][0], tensor.strides
    else:
        address, strides = tensor.data_ptr(), tuple(stride * tensor.itemsize for stride in tensor.stride())
    reaches = [stride * (extent - 1) for stride, extent in zip(strides, tensor.shape, strict=True) if extent > 1]
    start = address + sum(min(reach, 0) for reach in reaches)
    end = address + sum(max(reach, 0) for reach in reaches) + tensor.itemsize
    return _Span(start, end, 0 in reaches)


def _check_dtype(dtype: str, wanted: Input) -> None:
    if dtype != wanted.dtype:
        raise InputError(f"{wanted.name} must be {wanted.dtype}, not {dtype}")
