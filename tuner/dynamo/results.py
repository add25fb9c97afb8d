"""Builds a model's result from its graph's outputs, in the form that Dynamo's code gave it in an earlier call."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Sequence

import torch

from tilewright.torch_compat import frames

Builder = Callable[[Sequence[object]], object]

# A value of one of these types cannot change, so a call may take it as an argument or return it, as a constant.
CONSTANT_TYPES = frozenset({type(None), bool, int, float, str, torch.dtype})


class UnknownResult(Exception):
    """A result holds something other than the graph's outputs, constants and new containers of those."""


def builder_for(result: object, outputs: Sequence[object]) -> Builder:
    """Return a function that makes a result like this one from other outputs of the same graph."""
    return _Planner(outputs).builder(result)


class _Planner:
    """Walks one result. A container that holds an output was made or changed by the call. Any other may be the
    model's own, and a copy of it would not do."""

    def __init__(self, outputs: Sequence[object]) -> None:
        self._positions = {id(item): n for n, item in enumerate(outputs) if isinstance(item, torch.Tensor)}
        self._containers: set[int] = set()

    def builder(self, item: object) -> Builder:
        """Return a function that rebuilds `item` from a graph's outputs, or raise `UnknownResult` if none can."""
        if _is_constant(item):
            return lambda _: item
        if isinstance(item, torch.Tensor) and id(item) in self._positions and not frames.has_user_attributes(item):
            return operator.itemgetter(self._positions[id(item)])
        if id(item) in self._containers or not isinstance(item, tuple | list | dict):
            raise UnknownResult
        self._containers.add(id(item))
        if all(map(_is_constant, dict.values(item) if isinstance(item, dict) else item)):
            raise UnknownResult
        return self._mapping(item) if isinstance(item, dict) else self._sequence(item)

    def _sequence(self, sequence: tuple[object, ...] | list[object]) -> Builder:
        kind, parts = type(sequence), [self.builder(part) for part in sequence]
        if kind in (tuple, list):
            return lambda outputs: kind([part(outputs) for part in parts])
        if isinstance(sequence, tuple) and hasattr(kind, "_fields") and not hasattr(sequence, "__dict__"):
            return lambda outputs: tuple.__new__(kind, [part(outputs) for part in parts])  # type: ignore[type-var]
        raise UnknownResult

    def _mapping(self, mapping: dict[object, object]) -> Builder:
        """Handle a dictionary, or an ordered one with attributes, which is what transformers' outputs are. As in
        Dynamo's code, no method of a subclass runs."""
        kind, base = type(mapping), collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
        items = list(base.items(mapping))
        if kind.__basicsize__ != base.__basicsize__ or not all(_is_constant(key) for key, _ in items):
            raise UnknownResult
        if base is dict and kind is not dict:
            raise UnknownResult
        parts = [(key, self.builder(value)) for key, value in items]
        # An attribute is either a constant or one of the items under another name.
        keys = {id(value): key for key, value in items}
        attributes = dict(getattr(mapping, "__dict__", {}))
        repeated = [(name, keys[id(value)]) for name, value in attributes.items() if id(value) in keys]
        attributes |= dict.fromkeys(name for name, _ in repeated)
        if not all(map(_is_constant, attributes.values())):
            raise UnknownResult
        new, set_item, get_item = dict.__new__, base.__setitem__, dict.__getitem__

        def build(outputs: Sequence[object]) -> object:
            made = new(kind)
            for key, part in parts:
                set_item(made, key, part(outputs))
            if attributes:
                (state := made.__dict__).update(attributes)
                for name, key in repeated:
                    state[name] = get_item(made, key)
            return made

        return build


def _is_constant(item: object) -> bool:
    return type(item) in CONSTANT_TYPES or (type(item) is tuple and all(map(_is_constant, item)))
