"""A call of a model as a function of all its tensors: the arguments', the parameters and the buffers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.capture.references import reachable
from tilewright.graph.fake_tensors import Unsupported
from tilewright.torch_compat import pytree

PLAIN = frozenset({bool, int, float, complex, str, type(None), torch.dtype, torch.device})
# What every module has. Parameters, buffers, children and hooks are looked at apart.
_BUILT_IN = vars(torch.nn.Module()).keys() - {"training"}
# How far an attribute is looked into for changes, as for `self.config.scales[0]`. Every call pays for it.
_DEEPEST, _MOST_ITEMS = 3, 256

Container = dict[Any, Any] | list[Any]
Slot = tuple[Any, Any]  # a container, and a name or a place in it


class _Identity:
    """It is equal only for one object, and keeps that alive so that no other gets its id."""

    def __init__(self, item: Any) -> None:
        self._item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._item is self._item

    def __hash__(self) -> int:
        return id(self._item)


class Contents:
    """What some dictionaries and lists hold now."""

    def __init__(self, containers: Sequence[Container]) -> None:
        self._saved = [(own, own.copy()) for own in containers]

    def changed(self, counts: Callable[[Any], bool] = lambda _: True) -> str | None:
        """The name of an entry that has been set since, to a value that `counts`."""
        for own, saved in self._saved:
            if _holds_the_same(own, saved):
                continue
            now, then = (each if isinstance(each, dict) else dict(enumerate(each)) for each in (own, saved))
            for name in {**now, **then}:
                if now.get(name, self) is not then.get(name, self) and counts(now.get(name)):
                    return f"its attribute {name}" if isinstance(own, dict) else "an item of a list"
        return None

    def restore(self) -> None:
        for own, saved in self._saved:
            if isinstance(own, list):
                own[:] = saved
                continue
            own.update(saved)
            for name in own.keys() - saved:
                del own[name]


def _holds_the_same(own: Container, saved: Container) -> bool:
    """Compare by identity, with no loop in Python: every call of a model pays for it."""
    if len(own) != len(saved) or not all(map(operator.is_, own, saved)):
        return False
    return not (isinstance(own, dict) and isinstance(saved, dict)) or all(
        map(operator.is_, own.values(), saved.values())
    )


class ModelCall:
    """Attributes:
    tensors: The distinct ones, the model's first. The first `weights` are parameters or buffers.
    containers: The dictionaries and lists that hold the model's state.
    signature: All that a trace depends on.
    """

    def __init__(self, model: torch.nn.Module | None, args: Any, kwargs: Any) -> None:
        self.slots: list[Slot] = []
        self._attributes: list[Slot] = []
        self._plain: list[Any] = []
        self.containers: list[Container] = []
        self._seen: set[int] = set()
        if model is not None:
            self._visit(model)
        self.weights = len({id(own[name]) for own, name in self.slots})
        self.slots += self._attributes
        self._model, (self._leaves, self._tree) = model, pytree.tree_flatten((args, kwargs))
        places: dict[int, int] = {}
        self.tensors: list[torch.Tensor] = []
        self._places = []
        for x in (*(own[name] for own, name in self.slots), *self._leaves):
            if isinstance(x, torch.Tensor):
                if id(x) not in places:
                    places[id(x)] = len(self.tensors)
                    self.tensors.append(x)
                self._places.append(places[id(x)])
            elif type(x) in PLAIN:
                self._plain += type(x), x
            else:
                raise Unsupported(f"torch.export takes no {type(x).__name__} as an argument")
        forms = ((x.shape, x.dtype, x.layout, x.layout == torch.strided and x.stride()) for x in self.tensors)
        self.signature = self._tree, self.weights, *self._places, *self._plain, *forms

    def _visit(self, module: torch.nn.Module) -> None:
        own = vars(module)
        self.containers += own, own[torch_compat.PARAMETERS], own[torch_compat.BUFFERS]
        self._plain += (
            id(module),
            type(module),
            *own[torch_compat.FORWARD_HOOKS],
            None,
            *own[torch_compat.FORWARD_PRE_HOOKS],
        )
        for held in (own[torch_compat.PARAMETERS], own[torch_compat.BUFFERS]):
            self.slots += [(held, name) for name, x in held.items() if x is not None]
        for name in [name for name in own if name not in _BUILT_IN]:
            self._note(own, name, _DEEPEST, True)
        for child in own[torch_compat.CHILDREN].values():
            if child is not None:
                self._visit(child)

    def _note(self, own: Any, name: Any, depth: int, replaceable: bool) -> None:
        """A tensor becomes an input of the graph if its place can take another. All else goes into the signature."""
        x = own[name]
        if type(x) in PLAIN:
            self._plain += name, type(x), x
            return
        if isinstance(x, torch.Tensor) and replaceable:
            self._plain.append(name)
            self._attributes.append((own, name))
            return
        holds = type(x) in (list, tuple, dict)
        inner = x if holds else None if isinstance(x, torch.Tensor) or callable(x) else getattr(x, "__dict__", None)
        readable = type(inner) in (list, tuple, dict) and depth and len(inner) <= _MOST_ITEMS  # type: ignore[arg-type]
        if not readable or id(inner) in self._seen:
            self._plain += name, _Identity(x), holds and len(x)
            return
        self._plain += name, type(x) if holds else _Identity(x), len(inner)  # type: ignore[arg-type]
        self._seen.add(id(inner))
        if replaceable := type(x) in (list, dict):
            self.containers.append(x)
        for key in list(inner) if isinstance(inner, dict) else range(len(inner)):  # type: ignore[arg-type]
            self._note(inner, key, depth - 1, replaceable)

    def run(
        self,
        function: Callable[..., Any],
        tensors: Sequence[torch.Tensor],
        is_state: Callable[[Any], bool] = lambda _: True,
    ) -> Any:
        """The call on other tensors. The model is left as it was, and must keep no new value that `is_state`."""
        others, before = (tensors[place] for place in self._places), Contents(self.containers)
        try:
            for own, name in self.slots:
                own[name] = next(others)
            leaves = [next(others) if isinstance(x, torch.Tensor) else x for x in self._leaves]
            args, kwargs = pytree.tree_unflatten(leaves, self._tree)
            installed, given = Contents(self.containers), Contents(_containers((args, kwargs)))
            result = function(*args, **kwargs)
            if changed := installed.changed(is_state):
                raise Unsupported(f"it sets {changed}, which a graph would not do again")
            if given.changed():
                raise Unsupported("it changes a list or a dict that it is given, which a graph would not do again")
            return result
        finally:
            before.restore()


def _containers(arguments: Any) -> list[Container]:
    return [x for x in reachable([arguments], through_callables=False) if isinstance(x, list | dict)]
