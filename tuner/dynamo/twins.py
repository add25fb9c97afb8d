"""Makes twins. A twin is a second handle on a module, with the same state and some methods of its own.

`generate` calls the model that it is a method of, so a wrapper would be passed by. A twin is instead an instance of a
subclass that has the very same `__dict__`, so whatever is set on or deleted from either is so on both.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

import torch

from tilewright.runtime import sharing

Methods = dict[str, object]  # what a twin has in place of the model's attributes of these names


class _TwinAttribute:
    """A descriptor that hides the shared attribute of its name. Deleting it restores what the twin was made with."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, twin: Twin | None, kind: type) -> object:
        if twin is None:
            return getattr(kind.__bases__[-1], self._name)
        replaced, initial = twin._twin_methods.maps  # a `ChainMap`'s lookup is slow, and every call comes here
        return (replaced if self._name in replaced else initial)[self._name]

    def __set__(self, twin: Twin, value: object) -> None:
        twin._twin_methods[self._name] = value

    def __delete__(self, twin: Twin) -> None:
        twin._twin_methods.pop(self._name, None)


class Twin:
    """The first base of a twin's class. The second is the model's class.

    Attributes:
        _twin_original: The model.
        _twin_methods: The methods that were later set on the twin, in front of those that it was made with.
    """

    __slots__ = ()
    _twin_original: torch.nn.Module
    _twin_methods: ChainMap[str, object]

    # The model's `__deepcopy__` would copy the twin without its methods.
    __deepcopy__ = None

    def __init_subclass__(cls) -> None:
        """Skip the model's `__init_subclass__`, which may register each subclass."""

    def __new__(cls) -> Any:
        return object.__new__(cls.__bases__[-1])

    @property
    def __class__(self) -> type:
        """Pass for the model's class, which a parametrisation edits and replaces."""
        return type(self).__bases__[-1]

    @__class__.setter
    def __class__(self, kind: type) -> None:
        self._twin_original.__class__ = kind
        type(self).__bases__ = Twin, kind

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """Pickle a blank twin and then its state, since the model may refer back to its twin."""
        state = self._twin_original, self._twin_methods
        return _blank, (type(self._twin_original), list(self._twin_methods)), state

    def __setstate__(self, state: tuple[torch.nn.Module, ChainMap[str, object]]) -> None:
        model, methods = state
        for name, value in (("__dict__", vars(model)), ("_twin_original", model), ("_twin_methods", methods)):
            object.__setattr__(self, name, value)

    def __copy__(self) -> Twin:
        """Return the twin of a copy of the model. A method that has `for_copy` makes its own counterpart."""
        model, (replaced, initial) = copy.copy(self._twin_original), self._twin_methods.maps
        twin = twin_of(model, {name: x.for_copy(model) if hasattr(x, "for_copy") else x for name, x in initial.items()})
        twin._twin_methods.update(replaced)
        return twin


def twin_of(model: torch.nn.Module, methods: Methods) -> Twin:
    """Return a twin of the model that has these methods."""
    (twin := _blank(type(model), methods)).__setstate__((model, ChainMap({}, methods)))
    return twin


def _blank(base: type, names: Iterable[str]) -> Twin:
    """Return a twin with no state yet, of a new subclass of `base` that hides the attributes with these names."""
    members: dict[str, object] = {name: _TwinAttribute(name) for name in names}
    members |= {"__module__": base.__module__, "__qualname__": base.__qualname__}
    if inspect.isfunction(getattr(base, "generate", None)):
        members["generate"] = _generate_on_shared_cpus(base)
    members["__slots__"] = "_twin_original", "_twin_methods"
    # A model that makes another of its type gets a plain one.
    maker = type("TwinType", (type(base),), {"__call__": lambda kind, *a, **named: kind.__bases__[-1](*a, **named)})
    twin: Twin = object.__new__(maker(base.__name__, (Twin, base), members))
    return twin


def _generate_on_shared_cpus(base: Any) -> Callable[..., object]:
    """Wrap the class's `generate`, which runs torch's own operators between the steps."""

    @functools.wraps(base.generate)
    def generate(twin: Any, /, *args: object, **kwargs: object) -> object:
        with sharing.around_compiled_calls(torch.get_num_threads()):
            return twin.__class__.generate(twin, *args, **kwargs)

    return generate


@contextlib.contextmanager
def lending(twin: object, other: object) -> Iterator[None]:
    """Lend a twin's methods to its original during the block, and to `other` if that is a twin too."""
    if not isinstance(twin, Twin):
        yield
        return
    holders = [vars(twin), *([other._twin_methods.maps[0]] if isinstance(other, Twin) else [])]
    lent = dict(twin._twin_methods)
    before = [{name: holder[name] for name in lent if name in holder} for holder in holders]
    try:
        for holder in holders:
            holder.update(lent)
        yield
    finally:
        for holder, hidden in zip(holders, before, strict=True):
            for name in lent.keys() - hidden.keys():
                holder.pop(name, None)
            holder.update(hidden)


def original_of(model: Any) -> Any:
    """Return the model that a twin was made from. Anything else is returned as it is."""
    return model._twin_original if isinstance(model, Twin) else model
