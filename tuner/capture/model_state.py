"""This module takes a snapshot of what a model's calls may change, and restores it.

Capturing and tuning call the user's model, and must leave it as they found it.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from tilewright import torch_compat
from tilewright.eager.references import is_users_object, state_holders, walk
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.torch_compat import pytree

# Copies of all larger weights would double the model's memory, so one is copied only before an operator writes to it.
_LARGEST_COPIED_BYTES = 1 << 20
_STANCE_LOCK = threading.RLock()  # `torch.compiler.set_stance` applies to all threads at once

Container = dict[Any, Any] | list[Any] | set[Any] | collections.deque[Any]
_CONTAINERS = (dict, list, set, collections.deque)


class _SavedContainer(NamedTuple):
    """A container and a copy of its contents. For a dictionary, `items` has the keys and `values` the values."""

    container: Container
    items: list[object]
    values: list[object] | None


class Contents:
    """A snapshot of the items in some containers. Items are compared by identity."""

    def __init__(self, containers: Iterable[Container] = ()) -> None:
        self._saved: list[_SavedContainer] = []
        for container in containers:
            self.add(container)

    def add(self, container: Container) -> None:
        """Remember one more container as it is now."""
        values = list(container.values()) if isinstance(container, dict) else None
        self._saved.append(_SavedContainer(container, list(container), values))

    def changed(self, is_relevant: Callable[[object], bool] = lambda _: True) -> str | None:
        """Describe an entry that has changed since the snapshot, for an error message, or return None.

        A change counts only if `is_relevant` accepts the entry's new value, which is None for a deleted entry.
        """
        missing = object()
        for container, items, values in self._changed_containers():
            now = container if isinstance(container, dict) else dict(enumerate(container))
            before = dict(enumerate(items)) if values is None else dict(zip(items, values, strict=True))
            for key in {**now, **before}:
                if now.get(key, missing) is not before.get(key, missing) and is_relevant(now.get(key)):
                    return "an item of a list" if values is None else f"its attribute {key}"
        return None

    def restore(self) -> None:
        """Put the remembered items back into each container that has changed."""
        for container, items, values in self._changed_containers():
            if isinstance(container, dict):
                _refill(container, dict(zip(items, values or (), strict=True)))
                continue
            container.clear()
            if isinstance(container, set):
                container.update(items)
            else:
                container.extend(items)

    def _changed_containers(self) -> Iterator[_SavedContainer]:
        """Yield the saved containers whose contents have changed.

        This runs in every call of a sparse model, so items are compared by `map` and not by a loop in Python.
        """
        for saved in self._saved:
            container, items, values = saved
            is_same = len(container) == len(items) and (not items or all(map(operator.is_, container, items)))
            if is_same and values and isinstance(container, dict):
                is_same = all(map(operator.is_, container.values(), values))
            if not is_same:
                yield saved


def _refill(dictionary: dict[Any, Any], entries: dict[object, object]) -> None:
    """Give a dictionary these entries. It is emptied only if their order demands it, as another thread may read it."""
    for key in [key for key in dictionary if key not in entries]:
        del dictionary[key]
    if not all(map(operator.is_, dictionary, entries)):
        dictionary.clear()
    for key, item in entries.items():
        dictionary[key] = item


class ModelState:
    """A snapshot of the attributes of a model's modules, and of the containers, objects and tensors in them.

    The snapshot of a plain function covers the modules and tensors that it refers to. Training mode is left out,
    because `evaluating` restores it.

    Attributes:
        modules: The modules that are known so far.
    """

    def __init__(self, model: object) -> None:
        self.modules: list[torch.nn.Module] = []
        self._seen: dict[int, object] = {}
        self._contents = Contents()
        # Each tensor with a view of its memory, which stays there if the tensor is given other data.
        self._views: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # such a view, and a copy of its values
        self._uncopied: dict[torch.UntypedStorage, list[torch.Tensor]] = {}  # the views of large weights
        holders = state_holders(model)
        self._add(holder for holder in holders if not isinstance(holder, torch.Tensor))
        for holder in holders:
            if _is_plain_tensor(holder) and id(holder) not in self._seen:
                self._add_tensor(holder, may_be_weight=True)

    def reassigned(self) -> bool:
        """Return whether an attribute or an item has become another object, so that a call may take another path."""
        return self._contents.changed() is not None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Observe the eager calls of the model that are made inside this context, and restore the state on exit.

        The calls show which large weights the model writes to, and which other modules it calls. Those modules run in
        evaluation mode too.
        """
        thread = threading.get_ident()

        def before_module(module: torch.nn.Module, _: object) -> None:
            if id(module) not in self._seen and threading.get_ident() == thread:
                for part in module.modules():
                    stack.callback(setattr, part, "training", part.training)
                    part.training = False
                self._add([module])

        with contextlib.ExitStack() as stack:
            try:
                with (
                    _STANCE_LOCK,
                    # If compiled code ran under the observer below, Dynamo would never compile it again.
                    torch.compiler.set_stance("force_eager"),
                    register_module_forward_pre_hook(before_module),
                    torch_compat.observing(self._before_operator, decomposed=False),
                    warnings.catch_warnings(),
                ):
                    warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
                    yield
            finally:
                self.restore()

    def restore(self) -> None:
        """Put the state back. Only what differs is written, since a write makes kernels pack a weight again."""
        modes = [module.training for module in self.modules]
        self._contents.restore()
        for module, training in zip(self.modules, modes, strict=True):
            if module.training != training:
                module.training = training
        for tensor, view in self._views:
            if _placement(tensor) != _placement(view):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.data = view
        for view, values in self._copies:
            if not (torch.equal(view, values) or torch.allclose(view, values, 0, 0, equal_nan=True)):
                with torch.inference_mode(view.is_inference()), torch.no_grad():
                    view.copy_(values)

    def _add(self, roots: Iterable[object]) -> None:
        for item in walk(roots, _mutable_parts, self._seen):
            if isinstance(item, torch.nn.Module):
                self.modules.append(item)
            elif isinstance(item, _CONTAINERS):
                self._contents.add(item)
            elif _is_plain_tensor(item):
                # Buffers are always copied, since batch norm writes to its own without declaring it.
                self._add_tensor(item, may_be_weight=isinstance(item, torch.nn.Parameter))

    def _add_tensor(self, tensor: torch.Tensor, may_be_weight: bool) -> None:
        with torch_compat.untraced():  # a state that is watching would take this `detach` for a write
            view = tensor.detach()
            self._views.append((tensor, view))
            if may_be_weight and tensor.nbytes > _LARGEST_COPIED_BYTES:
                self._uncopied.setdefault(tensor.untyped_storage(), []).append(view)
            else:
                self._copies.append((view, view.clone()))

    def _before_operator(self, target: object, args: object, kwargs: object) -> None:
        """Copy each large weight that this operator may write to, while it still has its old values."""
        # `numpy()` shows as `detach`, and writes through its result do not show at all.
        if torch_compat.mutates(target) or target is torch.ops.aten.detach.default:
            for tensor in filter(_is_plain_tensor, pytree.tree_leaves((args, kwargs))):
                written = self._uncopied.pop(tensor.untyped_storage(), [])
                self._copies += [(view, view.clone()) for view in written]


def _mutable_parts(item: object) -> Iterable[object]:
    """Return the objects within this one that a call may change."""
    if isinstance(item, QuantizedLinear):  # all that its first call changes is that it has packed its weight
        return ()
    if isinstance(item, torch.nn.Module):
        # A lazy module's first call makes its weights, which cannot be undone.
        tensors = itertools.chain(item.parameters(recurse=False), item.buffers(recurse=False))
        return item.children() if any(map(torch.nn.parameter.is_lazy, tensors)) else [vars(item)]
    if isinstance(item, dict):
        return item.values()
    if isinstance(item, list | tuple | set | collections.deque):
        return item
    return [vars(item)] if is_users_object(item) and not callable(item) else ()


def _is_plain_tensor(item: object) -> TypeGuard[torch.Tensor]:
    """Return whether this is an ordinary strided tensor or parameter that has data, and no subclass."""
    if not isinstance(item, torch.Tensor) or type(item) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return item.layout == torch.strided and not (item.is_meta or item.is_quantized or item.is_nested)


def _placement(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return where a tensor lies in memory. It avoids `data_ptr`, which `tilewright.compile` takes for a write."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
