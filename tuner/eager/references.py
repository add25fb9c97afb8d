"""Finds the objects that a model, a function or an argument refers to."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_MOST_OBJECTS = 20_000
# Objects of these types hold nothing that belongs to a model.
_OPAQUE = (types.ModuleType, type, str, int, float)


def module_in(model: object) -> Any:
    """Return the model of a transformers pipeline. Anything else is returned as it is."""
    pipelines = sys.modules.get("transformers.pipelines.base")
    return model.model if pipelines and isinstance(model, pipelines.Pipeline) else model


def walk(
    roots: Iterable[object], parts_of: Callable[[object], Iterable[object]], seen: dict[int, object]
) -> Iterator[object]:
    """Yield the roots and their parts at any depth, the nearest first.

    Args:
        parts_of: Returns the objects that one object holds.
        seen: The objects to pass over, by their ids. Each one that is yielded is added.
    """
    queue = collections.deque(roots)
    while queue:
        item = queue.popleft()
        if id(item) not in seen and not isinstance(item, _OPAQUE):
            seen[id(item)] = item
            yield item
            queue += parts_of(item)


def reachable(roots: Iterable[object], through_callables: bool) -> Iterator[object]:
    """Yield the roots, and what they hold in containers and attributes, the nearest first.

    With `through_callables`, the search goes on into modules and into the variables of functions.
    """

    def parts_of(item: object) -> Iterable[object]:
        return _held_by(item) if through_callables or not callable(item) else ()

    return itertools.islice(walk(roots, parts_of, {}), _MOST_OBJECTS)


def named_values(function: object) -> list[object]:
    """Return the globals that a function names, and the values in its closure."""
    function = getattr(function, "__func__", function)
    if not isinstance(function, types.FunctionType):
        return []
    values: list[object] = [function.__globals__.get(name) for name in _names(function.__code__)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            values.append(cell.cell_contents)
    return values


def state_holders(model: object) -> list[object]:
    """Return the objects that hold a model's state.

    A module holds its own. For any other callable they are its attributes, and the modules and tensors that it refers
    to, as through a closure or a global.
    """
    if isinstance(model, torch.nn.Module):
        return [model]
    referred = reachable([model], through_callables=True)
    holders: list[object] = [item for item in referred if isinstance(item, torch.nn.Module | torch.Tensor)]
    while isinstance(model, functools.partial | types.MethodType):
        model = model.func if isinstance(model, functools.partial) else model.__self__
    return [vars(model), *holders] if is_users_object(model) else holders


def is_users_object(item: object) -> bool:
    """Tell whether this is an object with attributes that a model may change, such as a cache.

    Loggers and queues are shared with the whole program, and our own objects do not change, so neither counts.
    """
    if isinstance(item, types.SimpleNamespace):
        return True
    package = type(item).__module__.partition(".")[0]
    is_shared = package in sys.stdlib_module_names or package in ("tilewright", "torch")
    return hasattr(item, "__dict__") and not is_shared and not isinstance(item, types.ModuleType | type)


def _names(code: types.CodeType) -> Iterator[str]:
    """Yield the names that the code uses, with those in its comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _held_by(item: object) -> Iterable[object]:
    if isinstance(item, dict):
        return list(item.values())
    if isinstance(item, list | tuple):
        return item
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, types.MethodType):
        return item.__func__, item.__self__
    if isinstance(item, types.FunctionType):
        return *named_values(item), item.__defaults__, item.__kwdefaults__
    return () if isinstance(item, torch.Tensor) else [getattr(item, "__dict__", None)]
