"""The example call of a model that is saved, and calls like it at other sizes."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tilewright.capture import requests
from tilewright.errors import InputError
from tilewright.quantization.plain_layers import window_ranks
from tilewright.runtime.saved import structures
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.ir.expressions import DTYPES
from tilewright.torch_compat import pytree

Axis = tuple[int, int]  # the place of a tensor, and one of its axes
Extents = Mapping[Axis, int]
_BY_PLACE = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Example:
    """Attributes:
    parameters: The names of the arguments that may be given by place.
    arguments: The structure of each that was given.
    optional: Those of them that had their defaults.
    names, tensors: Those within them.
    """

    def __init__(self, model: Any, args: Any, kwargs: Any) -> None:
        self.model, (args, kwargs) = model, requests.example_call(args, kwargs)
        args, kwargs = pytree.tree_map(_as_tensor, (args, kwargs))
        try:
            parameters = inspect.signature(getattr(model, "forward", model)).parameters
        except ValueError:  # a built-in function
            parameters = {}  # type: ignore[assignment]
        self.parameters = [name for name, each in parameters.items() if each.kind in _BY_PLACE]
        self.parameters += [f"args[{place}]" for place in range(len(self.parameters), len(args))]
        self._count, given = len(args), {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        # A cache is an object of transformers', which no plan can hold.
        self._added = {"use_cache": False} if "use_cache" in parameters.keys() - given else {}
        leaves: list[tuple[str, Any]] = []
        self.arguments = {
            name: structures.described(item, name, torch.is_tensor, leaves) for name, item in given.items()
        }
        for name, tensor in leaves:
            if (
                tensor.layout != torch.strided
                or not tensor.is_cpu
                or tensor.is_nested
                or dtype_of(tensor.dtype) not in DTYPES
            ):
                raise InputError(f"{name} must be a dense tensor on the CPU, of one of {', '.join(DTYPES)}")
        if not leaves:
            raise InputError("the example call has no tensor; give args or kwargs")
        self.names, self.tensors = [name for name, _ in leaves], [tensor.detach() for _, tensor in leaves]
        self._originals = given
        plain = (name for name, (kind, _) in self.arguments.items() if kind == "value" and name in parameters)
        self.optional = [name for name in plain if repr(parameters[name].default) == repr(given[name])]

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = self.filled(tensors)
        return self.model(*args, **kwargs)

    def filled(self, tensors: Sequence[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """The args and kwargs that hold these tensors."""
        given = {name: _like(self._originals[name], structure, tensors) for name, structure in self.arguments.items()}
        return [given.pop(name) for name in self.parameters[: self._count]], given | self._added

    def extent(self, axis: Axis) -> int:
        return int(self.tensors[axis[0]].shape[axis[1]])

    def resized(self, extents: Extents, start: int = 0) -> list[torch.Tensor]:
        """Return copies that are cut or repeated to these extents, from the index `start` on."""
        tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in self.tensors]
        for (place, axis), extent in extents.items():
            indices = torch.arange(start, start + extent) % self.extent((place, axis))
            tensors[place] = tensors[place].index_select(axis, indices)
        return tensors

    def shapes(self, extents: Extents) -> tuple[tuple[int, ...], ...]:
        """Return the shapes that `resized` would give."""
        return tuple(
            tuple(extents.get((place, axis), extent) for axis, extent in enumerate(tensor.shape))
            for place, tensor in enumerate(self.tensors)
        )

    def dictionaries(self) -> list[list[Any]]:
        """Return the structures of the dictionaries among the arguments that have several keys."""
        parts = (part for structure in self.arguments.values() for part in structures.parts(structure))
        return [part for part in parts if isinstance(part, list) and part[0] == "dict" and len(part[1]) > 1]

    def reordered(self, dictionary: list[Any]) -> Iterator[Example]:
        """Yield the example with that dictionary's first two keys swapped, and with its first key last. Every other
        order is made of these two steps."""
        first, second, *rest = dictionary[1]
        for pairs in ([second, first, *rest], [second, *rest, first]):
            changed = copy.copy(self)
            changed.arguments = copy.deepcopy(self.arguments, {id(dictionary): ["dict", pairs]})
            yield changed

    def allow_any_order(self, dictionary: list[Any]) -> None:
        dictionary[0] = "unordered"

    def distinct_tensors(self) -> list[torch.Tensor] | None:
        """Return tensors like the example's of which no two are equal, as an example's zeros may be, or else None."""
        generator, tensors = torch.Generator().manual_seed(0), self.resized({})
        for place, tensor in enumerate(tensors):
            noise = torch.rand(tensor.shape, generator=generator)
            if tensor.is_floating_point():
                tensor += noise.to(tensor.dtype) / 8
            elif any(torch.equal(tensor, other) for other in tensors[:place]):
                tensor.copy_(torch.where(noise < 0.5, tensor, tensor == 0))  # 0 and 1 are valid as ids and in masks
        return None if any(torch.equal(*pair) for pair in itertools.combinations(tensors, 2)) else tensors

    @functools.cached_property
    def image_axes(self) -> list[Axis]:
        ranks = window_ranks(self.model)
        images = ((place, x) for place, x in enumerate(self.tensors) if x.ndim in ranks and x.numel())
        return [(place, axis) for place, x in images for axis in range(2, x.ndim)]

    def axes(self, dynamic: Any) -> list[Axis]:
        """Those that `dynamic` names. By default, the first of each tensor, and the second unless it is an image.
        A model with convolutions also gets the axes that they slide along."""
        if dynamic is None:
            counts = (min(x.ndim, 2 - (x.ndim > 3)) if x.numel() else 0 for x in self.tensors)
            return sorted([*((place, axis) for place, n in enumerate(counts) for axis in range(n)), *self.image_axes])
        if not isinstance(dynamic, Mapping):
            raise InputError(f"dynamic must map names of inputs to their free axes, not be a {type(dynamic).__name__}")
        found: list[Axis] = []
        for name, axes in dynamic.items():
            if name not in self.names:
                raise InputError(f"dynamic names {name!r}, but the inputs are {', '.join(self.names)}")
            tensor = self.tensors[place := self.names.index(name)]
            listed = list(axes) if isinstance(axes, list | tuple | set | range | Mapping) else [axes]
            if not tensor.numel() or not all(
                type(axis) is int and -tensor.ndim <= axis < tensor.ndim for axis in listed
            ):
                raise InputError(
                    f"dynamic must list axes of {name}, whose shape is {tuple(tensor.shape)}, not {axes!r}"
                )
            found += [(place, axis % tensor.ndim) for axis in listed]
        return sorted(set(found))

    def axis_name(self, axis: Axis) -> str:
        return f"{self.names[axis[0]]}.shape[{axis[1]}]"


def _as_tensor(item: Any) -> Any:
    return torch.tensor(item) if hasattr(item, "__array_interface__") else item


def _like(original: Any, structure: structures.Structure, tensors: Sequence[torch.Tensor]) -> Any:
    """A named tuple or a dataclass keeps its own class."""
    kind, content = structure
    if kind in ("named", "fields"):
        return type(original)(**{key: _like(getattr(original, key), part, tensors) for key, part in content})
    if kind in ("dict", "unordered"):
        return {key: _like(original[key], part, tensors) for key, part in content}
    if kind in ("list", "tuple"):
        parts = [_like(own, part, tensors) for own, part in zip(original, content, strict=True)]
        return parts if kind == "list" else tuple(parts)
    return structures.rebuilt(structure, tensors)
