"""Describes the containers and plain values around the tensors of a call's arguments and results, as data."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeGuard

from tilewright.errors import InputError

PlainValue = bool | int | float | str | None
_PLAIN_TYPES = (bool, int, float, str, type(None))


class TensorStructure(TypedDict):
    """A tensor, which is kept apart in a flat list. In a result, it may also be a size that the call computes."""

    kind: Literal["tensor"]
    index: int


class ValueStructure(TypedDict):
    """A plain value, which is the same in every call."""

    kind: Literal["value"]
    value: PlainValue


class SequenceStructure(TypedDict):
    """A tuple or a list."""

    kind: Literal["tuple", "list"]
    parts: list[Structure]


class KeyedStructure(TypedDict):
    """A container whose parts have keys.

    Attributes:
        kind: "fields" is a dataclass, and "named" a named tuple. An argument's "dict" becomes "unordered" if the order
            of its keys does not bear on the model's result.
    """

    kind: Literal["dict", "unordered", "fields", "named"]
    keys: list[str | int]
    parts: list[Structure]


Structure = TensorStructure | ValueStructure | SequenceStructure | KeyedStructure


class Fields(dict[str, Any]):
    """Stands in for an output of transformers, or for another dataclass.

    A field is read by its name, as an attribute or by its position. Only an attribute shows a field that is None.

    Attributes:
        absent: The names of the fields that are None.
    """

    __slots__ = ()
    absent: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in self.absent:
            raise AttributeError(f"the output has no {name}; it has {', '.join(self)}")
        return self.get(name)

    def __reduce__(self) -> tuple[object, ...]:
        return _fields, ([*self.items(), *dict.fromkeys(self.absent).items()],)

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        """Return the fields that are not None."""
        return tuple(self.values())


@functools.cache
def fields_without(absent: tuple[str, ...]) -> type[Fields]:
    """Return the class of the outputs in which these fields are None."""
    return type("Fields", (Fields,), {"__slots__": (), "absent": absent})


def _fields(pairs: Sequence[tuple[str, object]]) -> Fields:
    absent = tuple(name for name, part in pairs if part is None)
    return fields_without(absent)((name, part) for name, part in pairs if part is not None)


class Named(tuple[object, ...]):
    """Stands in for a named tuple, whose class the serving process may lack. Its fields are also attributes."""


def described(item: object, name: str, is_leaf: Callable[[object], bool], leaves: list[tuple[str, Any]]) -> Structure:
    """Return the structure of `item`, and append its tensors to `leaves`, each with a name that starts with `name`."""

    def keyed(kind: Literal["dict", "fields", "named"], by_key: Mapping[Any, object]) -> KeyedStructure:
        parts = [described(part, f"{name}[{key!r}]", is_leaf, leaves) for key, part in by_key.items()]
        return KeyedStructure(kind=kind, keys=list(by_key), parts=parts)

    if is_leaf(item):
        leaves.append((name, item))
        return TensorStructure(kind="tensor", index=len(leaves) - 1)
    if isinstance(item, PlainValue) and type(item) in _PLAIN_TYPES:  # JSON would lose a subclass
        return ValueStructure(kind="value", value=item)
    if dataclasses.is_dataclass(item):
        return keyed("fields", {field.name: getattr(item, field.name) for field in dataclasses.fields(item)})
    if isinstance(item, Mapping) and all(type(key) in (str, int) for key in item):
        return keyed("dict", item)
    if isinstance(item, tuple) and getattr(item, "__match_args__", None):
        return keyed("named", dict(zip(getattr(item, "__match_args__", ()), item, strict=False)))
    if isinstance(item, list | tuple):
        parts = [described(part, f"{name}[{index}]", is_leaf, leaves) for index, part in enumerate(item)]
        return SequenceStructure(kind="list" if isinstance(item, list) else "tuple", parts=parts)
    raise InputError(
        f"{name} is a {type(item).__name__}; a saved model has tensors, plain values and containers of them"
    )


def is_keyed(structure: Structure) -> TypeGuard[KeyedStructure]:
    """Tell whether the structure is a container whose parts have keys."""
    return "keys" in structure


def walk(structure: Structure) -> Iterator[Structure]:
    """Yield the structure and all structures within it."""
    yield structure
    if structure["kind"] != "tensor" and structure["kind"] != "value":
        for part in structure["parts"]:
            yield from walk(part)


def rebuilt(structure: Structure, leaves: Sequence[object]) -> object:
    """Return the value that has this structure around these tensors."""
    if structure["kind"] == "tensor":
        return leaves[structure["index"]]
    if structure["kind"] == "value":
        return structure["value"]
    parts = [rebuilt(part, leaves) for part in structure["parts"]]
    if not is_keyed(structure):
        return parts if structure["kind"] == "list" else tuple(parts)
    if structure["kind"] in ("dict", "unordered"):
        return dict(zip(structure["keys"], parts, strict=True))
    pairs = list(zip(map(str, structure["keys"]), parts, strict=True))
    if structure["kind"] == "fields":
        return _fields(pairs)
    named = Named(parts)
    vars(named).update(pairs)
    return named


def collect(structure: Structure, item: object, name: str, leaves: list[object]) -> None:
    """Put the tensors of the argument `item` at their indices in `leaves`, or refuse it if it has another structure."""
    if structure["kind"] == "tensor":
        leaves[structure["index"]] = item
    elif structure["kind"] == "value":
        if type(item) not in _PLAIN_TYPES or item != structure["value"]:
            shown = repr(item) if type(item) in _PLAIN_TYPES else f"a {type(item).__name__}"
            raise InputError(f"{name} is {shown}, but the model was saved for {structure['value']!r}")
    elif is_keyed(structure) and structure["kind"] != "named":
        by_key, keys = vars(item) if dataclasses.is_dataclass(item) else item, structure["keys"]
        if not isinstance(by_key, Mapping) or set(by_key) != set(keys):
            raise InputError(f"{name} must be a dictionary of {', '.join(map(str, keys))}")
        if structure["kind"] == "dict" and list(by_key) != keys:
            raise InputError(f"{name} must have its keys in the order {', '.join(map(str, keys))}, as it was saved")
        for key, part in zip(keys, structure["parts"], strict=True):
            collect(part, by_key[key], f"{name}[{key!r}]", leaves)
    else:
        if not isinstance(item, list | tuple) or len(item) != len(structure["parts"]):
            raise InputError(f"{name} must be a list or a tuple of {len(structure['parts'])} items")
        for index, part in enumerate(structure["parts"]):
            collect(part, item[index], f"{name}[{index}]", leaves)
