"""Finds the objects that a function or an argument refers to."""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_MOST_OBJECTS = 20_000


def named_values(function: Any) -> list[Any]:
    """What a function takes from around it."""
    if not isinstance(function := getattr(function, "__func__", function), types.FunctionType):
        return []
    values = [*map(function.__globals__.get, _names(function.__code__))]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


def _names(code: types.CodeType) -> Iterator[str]:
    """Yield the names that the code uses, with those in its comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def reachable(roots: Iterable[Any], through_callables: bool) -> Iterator[Any]:
    """The roots, and what they hold in containers and attributes, the nearest first."""
    queue, seen = collections.deque(roots), set[int]()
    while queue and len(seen) < _MOST_OBJECTS:
        item = queue.popleft()
        if id(item) in seen or isinstance(item, types.ModuleType | type | str | int | float):
            continue
        seen.add(id(item))
        yield item
        if through_callables or not callable(item):
            queue += _held_by(item)


def _held_by(item: Any) -> Iterable[Any]:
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
