"""Checks a call of a saved model against what was saved, and lays its tensors out for the plan."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright import torch_compat
from tilewright.errors import Error, InputError
from tilewright.runtime.saved import structures
from tilewright.runtime.saved.structures import Structure


class Input(NamedTuple):
    """A tensor of a call. None in its shape stands for a free axis. The model writes to one that is `updated`."""

    name: str
    dtype: str
    shape: Sequence[int | None]
    updated: bool = False

    def __str__(self) -> str:
        return f"({', '.join('any' if extent is None else str(extent) for extent in self.shape)})"


class Signature:
    """`parameters` names the arguments that may be given by place.

    Attributes:
        names: Those of the arguments, if each is one tensor.
        by_place: How many of them are also the first parameters.
    """

    def __init__(
        self,
        parameters: Sequence[str],
        arguments: Mapping[str, Structure],
        optional: Sequence[str],
        inputs: Sequence[Input],
    ) -> None:
        self._optional = optional
        self.inputs, self._parameters, self._arguments = inputs, parameters, arguments
        self._dtypes = [None if each.dtype == "bfloat16" else np.dtype(each.dtype) for each in inputs]
        plain = len(arguments) == len(inputs) and all(kind == "tensor" for kind, _ in arguments.values())
        self.names = tuple(map(sys.intern, arguments)) if plain else ()
        self.by_place = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, self.names, parameters)))

    def tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        if len(args) > len(self._parameters):
            raise InputError(f"the model takes {len(self._parameters)} arguments by place, not {len(args)}")
        given = dict(zip(self._parameters, args, strict=False))
        if twice := given.keys() & kwargs:
            raise InputError(f"{twice.pop()} is given twice")
        return self._collected(given | kwargs)

    def _collected(self, given: Mapping[str, Any]) -> list[Any]:
        leaves, saved = [None] * len(self.inputs), ", ".join(self._arguments)
        for name, item in given.items():
            if name in self._arguments:
                structures.collect(self._arguments[name], item, name, leaves)
            elif item is not None:
                raise InputError(f"the model was saved without {name}; it takes {saved}")
        for name in self._arguments:
            if name not in given and name not in self._optional:
                raise InputError(f"{name} is missing; the model was saved with {saved}")
        return leaves

    def as_numpy(self, tensors: Sequence[Any]) -> list[Any] | None:
        """Contiguous arrays, or None if any is a tensor of torch's."""
        arrays = list(tensors)
        for place, (array, dtype) in enumerate(zip(tensors, self._dtypes, strict=True)):
            if type(array) is not np.ndarray or array.dtype is not dtype or not array.flags.carray:
                if is_torch(array):
                    return None
                arrays[place] = self._array(array, self.inputs[place])
        return arrays

    def as_torch(self, tensors: Sequence[Any]) -> list[Any]:
        import torch

        if torch_compat.is_recording():  # it would record the results' allocation, and replay garbage
            raise Error("a saved model cannot be traced or run on fake tensors; call it outside the traced code")

        def converted(tensor: Any, wanted: Input) -> torch.Tensor:
            if not isinstance(tensor, torch.Tensor):
                return torch.from_numpy(np.require(self._array(tensor, wanted), requirements="W"))
            if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
                raise InputError(f"{wanted.name} must be a dense tensor on the CPU")
            if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or not _has_data(tensor):
                raise InputError(f"{wanted.name} has no data of its own, as a fake tensor or one under vmap")
            _check_dtype(str(tensor.dtype).removeprefix("torch."), wanted)
            return (tensor.detach() if tensor.requires_grad else tensor).resolve_neg().contiguous()

        return list(map(converted, tensors, self.inputs))

    def check_updated(self, tensors: Sequence[Any]) -> None:
        """That each which the model writes to has memory of its own."""
        spans = list(map(_span, tensors))
        for place, (start, end, reaches) in enumerate(spans):
            if not (wanted := self.inputs[place]).updated:
                continue
            if 0 in reaches:
                raise InputError(f"the model updates {wanted.name} in place, so it must not be an expanded view")
            for other, (its_start, its_end, _) in zip(self.inputs, spans, strict=True):
                if other is not wanted and start < its_end and its_start < end:
                    raise InputError(
                        f"the model updates {wanted.name} in place, so it must not share memory with {other.name}"
                    )

    def check_shapes(self, shapes: Sequence[Sequence[int]]) -> None:
        for shape, wanted in zip(shapes, self.inputs, strict=True):
            pairs = zip(shape, wanted.shape, strict=False)
            if len(shape) != len(wanted.shape) or any(fixed not in (None, extent) for extent, fixed in pairs):
                raise InputError(f"{wanted.name} has shape {tuple(shape)}, but the model was saved for {wanted}")
            if any(extent == 0 and fixed is None for extent, fixed in zip(shape, wanted.shape, strict=True)):
                raise InputError(f"{wanted.name} has shape {tuple(shape)}, and must not be empty")

    def _array(self, array: Any, wanted: Input) -> Any:
        if not isinstance(array, np.ndarray | np.generic) or isinstance(array, _masked_array()):
            raise InputError(f"{wanted.name} must be a NumPy array or a torch tensor, not a {type(array).__name__}")
        _check_dtype(array.dtype.name, wanted)
        if wanted.updated and not array.flags.writeable:
            raise InputError(f"the model updates {wanted.name} in place, so it must be writable")
        return np.require(np.asarray(array, wanted.dtype), requirements=["C", "A"])


def is_torch(item: Any) -> bool:
    return isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


def _has_data(tensor: Any) -> bool:
    try:
        return bool(tensor.data_ptr()) or not tensor.numel()
    except RuntimeError:
        return False


def _span(tensor: Any) -> tuple[int, int, list[int]]:
    """The addresses from its first byte to past its last, and the steps along its axes of more than one element."""
    torch_like = is_torch(tensor)
    start = tensor.data_ptr() if torch_like else tensor.__array_interface__["data"][0]
    strides = [stride * tensor.itemsize for stride in tensor.stride()] if torch_like else tensor.strides
    reaches = [stride * (extent - 1) for stride, extent in zip(strides, tensor.shape, strict=True) if extent > 1]
    return start + sum(min(n, 0) for n in reaches), start + sum(max(n, 0) for n in reaches) + tensor.itemsize, reaches


def _masked_array() -> Any:
    return getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())


def _check_dtype(dtype: str, wanted: Input) -> None:
    if dtype != wanted.dtype:
        raise InputError(f"{wanted.name} must be {wanted.dtype}, not {dtype}")
