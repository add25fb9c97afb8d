"""A second handle on a module: one object's state, with some methods of its own.

`generate` calls the model that it is a method of, so a wrapper would be passed by. A twin is instead an instance of a
subclass that has the very same `__dict__`, so whatever is set on or deleted from either is so on both.
"""

from __future__ import annotations

import copy
import types
from collections.abc import Callable
from typing import Any

import torch

Methods = dict[str, Any]


class _OwnAttribute:
    """It hides the shared attribute of its name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, twin: Any, kind: Any) -> Any:
        if twin is None:
            return getattr(kind.__bases__[-1], self._name)
        return twin._twin_methods[self._name]

    def __set__(self, twin: Any, value: Any) -> None:
        twin._twin_methods[self._name] = value


class Twin:
    __slots__ = ()
    _twin_original: torch.nn.Module
    _twin_methods: Methods
    _twin_remake: Callable[[torch.nn.Module], Any]

    # The model's own would copy it without its methods.
    __deepcopy__ = None

    def __init_subclass__(cls) -> None:
        """The model's own is skipped, since it may register each subclass."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A model that makes another of its class, as a slice of a `Sequential` does, gets a plain one."""
        return cls.__bases__[-1](*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self._twin_remake, (self._twin_original,)

    def __copy__(self) -> Any:
        return self._twin_remake(copy.copy(self._twin_original))


def twin_of(model: torch.nn.Module, methods: Methods, remake: Callable[[torch.nn.Module], Any]) -> Any:
    """`remake` gives the twin of a copy of the model, and must be picklable."""
    base, own = type(model), {"_twin_original": model, "_twin_methods": methods, "_twin_remake": remake}
    members = {name: _OwnAttribute(name) for name in methods}
    members |= {"__slots__": tuple(own), "__module__": base.__module__, "__qualname__": base.__qualname__}  # type: ignore[dict-item]
    twin: Any = object.__new__(
        types.new_class(base.__name__, (Twin, base), exec_body=lambda body: body.update(members))
    )
    for name, value in {"__dict__": vars(model), **own}.items():
        object.__setattr__(twin, name, value)
    return twin


def original_of(model: Any) -> Any:
    return model._twin_original if isinstance(model, Twin) else model
