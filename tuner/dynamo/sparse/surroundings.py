"""Watches the variables outside a model that its code can read. A trace makes constants of them, and has no guards."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.capture.model_call import PLAIN
from tilewright.capture.model_state import Container, Contents

# The variables of these packages are not settings of a model.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "scipy", "tilewright", "torch"}
# Python and torch read these attributes for code that does not name them.
_IMPLICIT_ATTRIBUTES = {
    *("__call__", "__getattr__", "__getitem__", "__iter__", "forward", "training"),
    *(torch_compat.PARAMETERS, torch_compat.BUFFERS, torch_compat.CHILDREN),
    *(torch_compat.FORWARD_HOOKS, torch_compat.FORWARD_PRE_HOOKS),
}


@dataclass(frozen=True)
class _Variable:
    """A global, a variable of a closure or an attribute, with the value that it had when it was found."""

    name: str
    value: object
    read: Callable[[], object]
    write: Callable[[object], None]

    def changed(self) -> bool:
        """Tell whether the variable holds another object, unless that is an equal plain value."""
        now = self.read()
        if now is self.value:
            return False
        return not (type(now) in PLAIN and type(now) is type(self.value) and now == self.value)


class Surroundings:
    """The present values of the globals, closures and class attributes that a call of `function` can reach.

    They are found by the names in its code, and in the code that those lead to. What the model itself holds is only
    searched for more code, since a `ModelCall` follows that.

    Attributes:
        scripts: The printed graph of each TorchScript function and method that the search came upon.
    """

    def __init__(self, model: torch.nn.Module | None, function: Callable[..., object]) -> None:
        self._attributes = set(_IMPLICIT_ATTRIBUTES)
        known = 0
        while known < len(self._attributes):  # code that is found late may read more of an object that was found early
            known = len(self._attributes)
            self._search(model, function)
        self._contents = Contents(self._containers)

    def changed(self) -> str | None:
        """Return the name of a variable that has another value by now, if there is one."""
        for variable in self._variables:
            if variable.changed():
                return f"the variable {variable.name}"
        return "a list or a dict outside the model" if self._contents.changed() else None

    def restore(self) -> None:
        """Give each variable the value that it was found with."""
        for variable in self._variables:
            if variable.changed():
                variable.write(variable.value)
        if self._contents.changed():
            self._contents.restore()

    def _search(self, model: torch.nn.Module | None, function: Callable[..., object]) -> None:
        self._variables: list[_Variable] = []
        self._containers: list[Container] = []
        self.scripts: list[str] = []
        seen: set[int] = set()
        inside: list[object] = [model]
        outside: list[object] = [function]
        while inside or outside:
            in_model = bool(inside)
            item = inside.pop() if in_model else outside.pop()
            if id(item) in seen or type(item) in PLAIN or isinstance(item, torch.Tensor):
                continue
            seen.add(id(item))
            self.scripts += self._script_graphs(item)
            if isinstance(item, types.FunctionType):
                outside += self._read_by(item)
            elif isinstance(item, type | types.ModuleType):
                outside += self._defined_in(item)
            else:
                outside.append(type(item))
                (inside if in_model else outside).extend(self._held_by(item, watch=not in_model))

    def _script_graphs(self, item: object) -> list[str]:
        """Print the graph of a TorchScript function, or those of a scripted module's methods that the code names."""
        members: list[Any] = [item]
        if isinstance(item, torch.jit.ScriptModule):
            members = [getattr(item, name, None) for name in self._attributes]
        kinds = torch.ScriptFunction, torch.ScriptMethod
        return [str(member.inlined_graph) for member in members if type(member) in kinds]

    def _read_by(self, function: types.FunctionType) -> Iterator[object]:
        """Watch and yield what a function takes from around it. A library's function may wrap one of the user's."""
        is_users = not _is_library(function.__globals__.get("__name__"))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not assigned yet
                yield cell.cell_contents
                if is_users:
                    self._watch_cell(cell, name)
        if not is_users:
            return
        yield from (function.__defaults__, function.__kwdefaults__)
        global_names, attributes = _names_in(function.__code__)
        self._attributes |= attributes
        for name in global_names & function.__globals__.keys():
            yield self._watch_entry(function.__globals__, name)

    def _defined_in(self, owner: type | types.ModuleType) -> Iterator[object]:
        """Watch and yield those attributes of a class or of a Python module that the code names."""
        if isinstance(owner, type):
            yield from owner.__bases__
        if not _is_library(owner.__module__ if isinstance(owner, type) else owner.__name__):
            for name in self._attributes & vars(owner).keys():
                read, write = functools.partial(vars(owner).get, name), functools.partial(setattr, owner, name)
                self._variables.append(_Variable(name, read(), read, write))
                yield read()

    def _held_by(self, item: object, watch: bool) -> Iterator[object]:
        """Yield what an object holds, and watch those places unless a `ModelCall` does."""
        if isinstance(item, dict | list | tuple):
            if watch and not isinstance(item, tuple):
                self._containers.append(item)
            yield from item.values() if isinstance(item, dict) else item
        elif isinstance(item, types.MethodType):
            yield from (item.__func__, item.__self__)
        elif isinstance(item, staticmethod | classmethod):
            yield item.__func__
        elif isinstance(item, property):
            yield item.fget
        elif isinstance(item, functools.partial):
            yield from (item.func, item.args, item.keywords)
        elif isinstance(namespace := getattr(item, "__dict__", None), dict):
            names = self._attributes & namespace.keys()
            if watch and isinstance(item, torch.nn.Module):
                # A library's layer reads its settings and tensors in code that is not searched.
                names |= {name for name, held in namespace.items() if type(held) in PLAIN or torch.is_tensor(held)}
            for name in names:
                yield self._watch_entry(namespace, name) if watch else namespace[name]

    def _watch_entry(self, namespace: dict[str, object], name: str) -> object:
        read, write = functools.partial(namespace.get, name), functools.partial(namespace.__setitem__, name)
        self._variables.append(_Variable(name, read(), read, write))
        return read()

    def _watch_cell(self, cell: types.CellType, name: str) -> None:
        def read() -> object:
            try:
                return cell.cell_contents
            except ValueError:  # the variable was deleted
                return None

        self._variables.append(_Variable(name, read(), read, functools.partial(setattr, cell, "cell_contents")))


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """Return the globals that some code loads, and the attributes that it may read, also by `getattr`."""
    global_names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    attributes = {*code.co_names, *(text for text in code.co_consts if isinstance(text, str) and text.isidentifier())}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_globals, inner_attributes = _names_in(constant)
            global_names |= inner_globals
            attributes |= inner_attributes
    return global_names, attributes
