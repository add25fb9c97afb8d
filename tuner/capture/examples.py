"""The example call of a model that is captured, and calls like it at other sizes."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tilewright.eager.calls import Arguments, example_call, resized
from tilewright.errors import InputError
from tilewright.quantization.plain_layers import window_ranks
from tilewright.runtime.saved import structures
from tilewright.runtime.saved.structures import KeyedStructure, Structure
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.ir.expressions import DTYPES
from tilewright.torch_compat import pytree

Axis = tuple[int, int]  # the index of a tensor among a call's tensors, and one of its axes
Extents = Mapping[Axis, int]
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Example:
    """A model with the arguments of one call, taken apart into a flat list of tensors and the structure around them.

    Attributes:
        parameters: The names of the model's parameters that may be passed by position.
        arguments: The structure of each argument, by its name.
        optional: The names of the arguments that have their default values, and so may be left out.
        names: The name of each tensor within the arguments.
        tensors: The tensors within the arguments.
    """

    def __init__(self, model: Callable[..., Any], args: object, kwargs: object) -> None:
        self.model = model
        positional, keywords = pytree.tree_map(_as_tensor, tuple(example_call(args, kwargs)))
        declared = _parameters(model)
        self.parameters = [name for name, parameter in declared.items() if parameter.kind in _POSITIONAL]
        self.parameters += [f"args[{index}]" for index in range(len(self.parameters), len(positional))]
        self._positional_count = len(positional)
        self._values = {**dict(zip(self.parameters, positional, strict=False)), **keywords}
        # A cache is an object of transformers', which no plan can hold.
        self._added = {"use_cache": False} if "use_cache" in declared.keys() - self._values else {}
        leaves: list[tuple[str, torch.Tensor]] = []
        self.arguments = {
            name: structures.described(item, name, torch.is_tensor, leaves) for name, item in self._values.items()
        }
        if not leaves:
            raise InputError("the example call has no tensor; give args or kwargs")
        for name, tensor in leaves:
            is_dense = tensor.layout == torch.strided and not tensor.is_nested
            if not (is_dense and tensor.is_cpu and dtype_of(tensor.dtype) in DTYPES):
                raise InputError(f"{name} must be a dense tensor on the CPU, of one of {', '.join(DTYPES)}")
        self.names = [name for name, _ in leaves]
        self.tensors = [tensor.detach() for _, tensor in leaves]
        plain = (name for name, part in self.arguments.items() if part["kind"] == "value" and name in declared)
        self.optional = [name for name in plain if repr(declared[name].default) == repr(self._values[name])]

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Call the model with these tensors in place of the example's."""
        args, kwargs = self.filled(tensors)
        return self.model(*args, **kwargs)

    def filled(self, tensors: Sequence[torch.Tensor]) -> Arguments:
        """Return the example's arguments with these tensors in place of its own."""
        values = {name: _rebuilt(self._values[name], structure, tensors) for name, structure in self.arguments.items()}
        positional = tuple(values.pop(name) for name in self.parameters[: self._positional_count])
        return Arguments(positional, values | self._added)

    def extent(self, axis: Axis) -> int:
        return int(self.tensors[axis[0]].shape[axis[1]])

    def axis_name(self, axis: Axis) -> str:
        return f"{self.names[axis[0]]}.shape[{axis[1]}]"

    def resized(self, extents: Extents, start: int = 0) -> list[torch.Tensor]:
        """Return copies of the tensors that are cut or repeated to these extents, from the index `start` on."""
        tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in self.tensors]
        for (index, axis), extent in extents.items():
            tensors[index] = resized(tensors[index], axis, extent, start)
        return tensors

    def shapes(self, extents: Extents) -> tuple[tuple[int, ...], ...]:
        """Return the shapes that `resized` would give."""
        return tuple(
            tuple(extents.get((index, axis), extent) for axis, extent in enumerate(tensor.shape))
            for index, tensor in enumerate(self.tensors)
        )

    def dictionaries(self) -> list[KeyedStructure]:
        """Return the structures of the dictionaries among the arguments that have several keys."""
        parts = (part for structure in self.arguments.values() for part in structures.walk(structure))
        return [part for part in parts if part["kind"] == "dict" and len(part["keys"]) > 1]

    def reordered(self, dictionary: KeyedStructure) -> Iterator[Example]:
        """Yield the example with that dictionary's first two keys swapped, and with its first key last.

        Every other order is made of these two steps.
        """
        keys, parts = dictionary["keys"], dictionary["parts"]
        first, second, *rest = range(len(keys))
        for order in ([second, first, *rest], [second, *rest, first]):
            other = KeyedStructure(kind="dict", keys=[keys[i] for i in order], parts=[parts[i] for i in order])
            changed = copy.copy(self)
            changed.arguments = copy.deepcopy(self.arguments, {id(dictionary): other})
            yield changed

    def allow_any_order(self, dictionary: KeyedStructure) -> None:
        """Mark one of `dictionaries()` as taking its keys in any order."""
        dictionary["kind"] = "unordered"

    def distinct_tensors(self) -> list[torch.Tensor] | None:
        """Return tensors like the example's of which no two are equal, as an example's zeros may be, or else None."""
        generator, tensors = torch.Generator().manual_seed(0), self.resized({})
        for index, tensor in enumerate(tensors):
            noise = torch.rand(tensor.shape, generator=generator)
            if tensor.is_floating_point():
                tensor += noise.to(tensor.dtype) / 8
            elif any(torch.equal(tensor, other) for other in tensors[:index]):
                tensor.copy_(torch.where(noise < 0.5, tensor, tensor == 0))  # 0 and 1 are valid as ids and in masks
        return None if any(torch.equal(*pair) for pair in itertools.combinations(tensors, 2)) else tensors

    @functools.cached_property
    def image_axes(self) -> list[Axis]:
        """List the axes that the model's convolutions may slide along."""
        ranks = window_ranks(self.model)
        images = ((index, x) for index, x in enumerate(self.tensors) if x.ndim in ranks and x.numel())
        return [(index, axis) for index, x in images for axis in range(2, x.ndim)]

    def axes(self, dynamic: object) -> list[Axis]:
        """Return the axes that the user's `dynamic` names, or the default ones for None."""
        if dynamic is None:
            return self._default_axes()
        if not isinstance(dynamic, Mapping):
            raise InputError(f"dynamic must map names of inputs to their free axes, not be a {type(dynamic).__name__}")
        named: set[Axis] = set()
        for name, axes in dynamic.items():
            if name not in self.names:
                raise InputError(f"dynamic names {name!r}, but the inputs are {', '.join(self.names)}")
            index = self.names.index(name)
            tensor = self.tensors[index]
            listed = list(axes) if isinstance(axes, list | tuple | set | range | Mapping) else [axes]
            are_axes = all(type(axis) is int and -tensor.ndim <= axis < tensor.ndim for axis in listed)
            if not (are_axes and tensor.numel()):
                raise InputError(
                    f"dynamic must list axes of {name}, whose shape is {tuple(tensor.shape)}, not {axes!r}"
                )
            named |= {(index, axis % tensor.ndim) for axis in listed}
        return sorted(named)

    def _default_axes(self) -> list[Axis]:
        """Return each tensor's first axis, its second unless it is an image, and the axes of `image_axes`."""
        axes = list(self.image_axes)
        for index, tensor in enumerate(self.tensors):
            if tensor.numel():
                count = 1 if tensor.ndim > 3 else min(tensor.ndim, 2)
                axes += [(index, axis) for axis in range(count)]
        return sorted(axes)


def _parameters(model: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(getattr(model, "forward", model)).parameters
    except ValueError:  # a built-in function has no signature
        return {}


def _as_tensor(item: object) -> object:
    return torch.tensor(item) if hasattr(item, "__array_interface__") else item


def _rebuilt(original: Any, structure: Structure, tensors: Sequence[torch.Tensor]) -> object:
    """Rebuild an argument around other tensors. A named tuple or a dataclass keeps the class of the `original`."""
    if structure["kind"] == "tensor" or structure["kind"] == "value":
        return structures.rebuilt(structure, tensors)
    if not structures.is_keyed(structure):
        parts = [_rebuilt(item, part, tensors) for item, part in zip(original, structure["parts"], strict=True)]
        return parts if structure["kind"] == "list" else tuple(parts)
    pairs = zip(structure["keys"], structure["parts"], strict=True)
    if structure["kind"] in ("dict", "unordered"):
        return {key: _rebuilt(original[key], part, tensors) for key, part in pairs}
    return type(original)(**{str(key): _rebuilt(getattr(original, str(key)), part, tensors) for key, part in pairs})
