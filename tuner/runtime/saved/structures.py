"""The structure of a call's arguments and results, as data.

A structure is ["tensor", its place], ["value", a plain value], ["tuple" or "list", parts], or ["dict", "fields" or
"named", pairs of a name and a part]. An argument's "dict" becomes "unordered" if the order of its keys does not bear on
the model's result.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tilewright.errors import InputError

Structure = Sequence[Any]
_PLAIN = (bool, int, float, str, type(None))


class Fields(dict[str, Any]):
    """An output of transformers, or another dataclass. It is read by name, by attribute or by place, and only an
    attribute shows a field that is None."""

    __slots__ = ()
    absent: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in self.absent:
            raise AttributeError(f"the output has no {name}; it has {', '.join(self)}")
        return self.get(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _fields, ([*self.items(), *dict.fromkeys(self.absent).items()],)

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


@functools.cache
def fields_without(absent: tuple[str, ...]) -> type[Fields]:
    return type("Fields", (Fields,), {"__slots__": (), "absent": absent})


def _fields(pairs: Sequence[tuple[str, Any]]) -> Fields:
    absent = tuple(name for name, part in pairs if part is None)
    return fields_without(absent)(pair for pair in pairs if pair[1] is not None)


class Named(tuple[Any, ...]):
    """A named tuple."""


def described(item: Any, name: str, is_leaf: Callable[[Any], bool], leaves: list[tuple[str, Any]]) -> Structure:
    """The structure of `item`. Its tensors are added to `leaves`, with their names."""
    if is_leaf(item):
        leaves.append((name, item))
        return ["tensor", len(leaves) - 1]
    if type(item) in _PLAIN:
        return ["value", item]
    pairs: list[tuple[Any, Any]]
    if dataclasses.is_dataclass(item):
        kind, pairs = "fields", [(field.name, getattr(item, field.name)) for field in dataclasses.fields(item)]
    elif isinstance(item, Mapping) and all(type(key) in (str, int) for key in item):
        kind, pairs = "dict", list(item.items())
    elif isinstance(item, tuple) and (names := getattr(item, "__match_args__", None)):
        kind, pairs = "named", list(zip(names, item, strict=False))
    elif isinstance(item, list | tuple):
        parts = [described(part, f"{name}[{place}]", is_leaf, leaves) for place, part in enumerate(item)]
        return ["list" if isinstance(item, list) else "tuple", parts]
    else:
        raise InputError(
            f"{name} is a {type(item).__name__}; a saved model has tensors, plain values and containers of them"
        )
    return [kind, [[key, described(part, f"{name}[{key!r}]", is_leaf, leaves)] for key, part in pairs]]


def parts(structure: Structure) -> Iterator[Structure]:
    """Yield the structure and all those within it."""
    yield structure
    kind, content = structure
    if kind not in ("tensor", "value"):
        for part in content:
            yield from parts(part if kind in ("tuple", "list") else part[1])


def rebuilt(structure: Structure, leaves: Sequence[Any]) -> Any:
    kind, content = structure
    if kind in ("tensor", "value"):
        return leaves[content] if kind == "tensor" else content
    if kind in ("tuple", "list"):
        parts = [rebuilt(part, leaves) for part in content]
        return parts if kind == "list" else tuple(parts)
    pairs = [(key, rebuilt(part, leaves)) for key, part in content]
    if kind != "named":
        return _fields(pairs) if kind == "fields" else dict(pairs)
    vars(result := Named(part for _, part in pairs)).update(pairs)
    return result


def collect(structure: Structure, item: Any, name: str, leaves: list[Any]) -> None:
    """Put the tensors of `item`, which must have this structure, at their places in `leaves`."""
    kind, content = structure
    if kind == "tensor":
        leaves[content] = item
    elif kind == "value":
        if type(item) not in _PLAIN or item != content:
            shown = repr(item) if type(item) in _PLAIN else f"a {type(item).__name__}"
            raise InputError(f"{name} is {shown}, but the model was saved for {content!r}")
    elif kind in ("dict", "unordered", "fields"):
        given, keys = vars(item) if dataclasses.is_dataclass(item) else item, [key for key, _ in content]
        if not isinstance(given, Mapping) or set(given) != set(keys):
            raise InputError(f"{name} must be a dictionary of {', '.join(map(str, keys))}")
        if kind == "dict" and list(given) != keys:
            raise InputError(f"{name} must have its keys in the order {', '.join(map(str, keys))}, as it was saved")
        for key, part in content:
            collect(part, given[key], f"{name}[{key!r}]", leaves)
    else:
        if not isinstance(item, list | tuple) or len(item) != len(content):
            raise InputError(f"{name} must be a list or a tuple of {len(content)} items")
        for place, part in enumerate(content):
            collect(part[1] if kind == "named" else part, item[place], f"{name}[{place}]", leaves)
