"""A call of a model as a function of all its tensors: the arguments', the parameters and the buffers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from tilewright import torch_compat
from tilewright.capture.model_state import Container, Contents
from tilewright.eager.references import reachable
from tilewright.graph.fake_tensors import Unsupported
from tilewright.torch_compat import pytree

# Values of these types are compared by equality.
PLAIN = frozenset({bool, int, float, complex, str, type(None), torch.dtype, torch.device})
# Every module has these attributes. Its parameters, buffers, children and hooks are looked at apart.
_BUILT_IN = vars(torch.nn.Module()).keys() - {"training"}
# These limit how far an attribute is searched for changes, as in `self.config.scales[0]`. Every call pays for it.
_DEEPEST, _MOST_ITEMS = 3, 256

Result = TypeVar("Result")


class Slot(NamedTuple):
    """The place where a model holds a tensor: a dictionary and a key, or a list and an index."""

    container: Any
    key: Hashable


class _Identity:
    """A key that compares an object by identity. It keeps the object alive, so that no other gets its id."""

    def __init__(self, item: object) -> None:
        self._item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._item is self._item

    def __hash__(self) -> int:
        return id(self._item)


class ModelCall:
    """A model with the arguments of one call, which can be made on other tensors.

    Attributes:
        slots: Where the model holds its tensors: its parameters and buffers, and then its other attributes.
        tensors: The distinct tensors of the slots, and then those of the arguments.
        weights: How many of the first tensors are parameters or buffers.
        containers: The dictionaries and lists that hold the model's state.
        signature: All that a trace of the call depends on.
    """

    def __init__(self, model: torch.nn.Module | None, args: object, kwargs: object) -> None:
        self.slots: list[Slot] = []
        self.containers: list[Container] = []
        self._attribute_slots: list[Slot] = []
        self._settings: list[object] = []  # the part of the signature that is no tensor
        self._seen: set[int] = set()
        if model is not None:
            self._visit(model)
        self.weights = len({id(container[key]) for container, key in self.slots})
        self.slots += self._attribute_slots
        self._leaves, self._tree = pytree.tree_flatten((args, kwargs))
        self.tensors: list[torch.Tensor] = []
        self._indices: list[int] = []  # the index in `tensors` of each slot's tensor, and then of each argument's
        indices: dict[int, int] = {}
        for item in (*(container[key] for container, key in self.slots), *self._leaves):
            if isinstance(item, torch.Tensor):
                if id(item) not in indices:
                    indices[id(item)] = len(self.tensors)
                    self.tensors.append(item)
                self._indices.append(indices[id(item)])
            elif type(item) in PLAIN:
                self._settings += type(item), item
            else:
                raise Unsupported(f"a graph takes no {type(item).__name__} as an argument")
        layouts = ((x.shape, x.dtype, x.layout, x.layout == torch.strided and x.stride()) for x in self.tensors)
        self.signature = self._tree, self.weights, *self._indices, *self._settings, *layouts

    def name_of(self, tensor: torch.Tensor) -> Hashable:
        """Return the name under which a module of the model holds this tensor."""
        return next(key for container, key in self.slots if container[key] is tensor)

    def run(
        self,
        function: Callable[..., Result],
        tensors: Sequence[torch.Tensor],
        is_state: Callable[[object], bool] = lambda _: True,
    ) -> Result:
        """Call `function` on the arguments, with these tensors in place of `self.tensors`.

        The model is left as it was. If the call gives an attribute a value that `is_state`, it is refused.
        """
        replacements, before = (tensors[index] for index in self._indices), Contents(self.containers)
        try:
            for container, key in self.slots:
                container[key] = next(replacements)
            leaves = [next(replacements) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
            args, kwargs = pytree.tree_unflatten(leaves, self._tree)
            passed = reachable([(args, kwargs)], through_callables=False)
            attributes = Contents(self.containers)
            arguments = Contents(item for item in passed if isinstance(item, list | dict))
            result = function(*args, **kwargs)
            if changed := attributes.changed(is_state):
                raise Unsupported(f"it sets {changed}, which a graph would not do again")
            if arguments.changed():
                raise Unsupported("it changes a list or a dict that it is given, which a graph would not do again")
            return result
        finally:
            before.restore()

    def _visit(self, module: torch.nn.Module) -> None:
        """Record the tensors, hooks and other attributes of a module, and then those of its children."""
        attributes = vars(module)
        parameters, buffers = attributes[torch_compat.PARAMETERS], attributes[torch_compat.BUFFERS]
        hooks, pre_hooks = attributes[torch_compat.FORWARD_HOOKS], attributes[torch_compat.FORWARD_PRE_HOOKS]
        self.containers += attributes, parameters, buffers
        self._settings += id(module), type(module), *hooks, None, *pre_hooks
        for held in (parameters, buffers):
            self.slots += [Slot(held, name) for name, tensor in held.items() if tensor is not None]
        for name in [name for name in attributes if name not in _BUILT_IN]:
            self._note(attributes, name, _DEEPEST, is_replaceable=True)
        for child in attributes[torch_compat.CHILDREN].values():
            if child is not None:
                self._visit(child)

    def _note(self, container: Any, key: Hashable, depth: int, is_replaceable: bool) -> None:
        """Make a tensor an input of the graph, if its container can take another. Put all else into the signature."""
        item = container[key]
        if type(item) in PLAIN:
            self._settings += key, type(item), item
            return
        if isinstance(item, torch.Tensor) and is_replaceable:
            self._settings.append(key)
            self._attribute_slots.append(Slot(container, key))
            return
        is_container = type(item) in (list, tuple, dict)
        if is_container:
            parts = item
        elif isinstance(item, torch.Tensor) or callable(item):
            parts = None
        else:
            parts = getattr(item, "__dict__", None)
        is_searched = type(parts) in (list, tuple, dict) and depth > 0 and len(parts) <= _MOST_ITEMS
        if not is_searched or id(parts) in self._seen:
            self._settings += key, _Identity(item), len(item) if is_container else None
            return
        self._settings += key, type(item) if is_container else _Identity(item), len(parts)
        self._seen.add(id(parts))
        is_mutable = type(item) in (list, dict)
        if is_mutable:
            self.containers.append(item)
        for part in list(parts) if isinstance(parts, dict) else range(len(parts)):
            self._note(parts, part, depth - 1, is_mutable)
