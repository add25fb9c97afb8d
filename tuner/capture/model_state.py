"""Remembers what a model's calls may change, and puts it back."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
import sys
import threading
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from tilewright import torch_compat
from tilewright.capture.references import reachable
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.torch_compat import pytree

# Copies of all larger weights would double the model's memory, so one is copied only before an operator writes to it.
_LARGEST_COPIED_BYTES = 1 << 20
_CONTAINERS = (dict, list, set, collections.deque)
_STANCE_LOCK = threading.RLock()  # torch has one stance for all threads


class State:
    """The attributes of a model's modules, with the containers, objects and tensors that those hold. For a function,
    these are the modules and the tensors that it refers to.

    Whether they are in training mode is no part of it: `requests.evaluating` keeps that.

    Attributes:
        modules: The modules that are known so far.
    """

    def __init__(self, model: Any) -> None:
        self.modules: list[torch.nn.Module] = []
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[Any, list[Any]]] = []
        self._memories: list[tuple[torch.Tensor, torch.Tensor]] = []  # each tensor, and a view that stays in its place
        self._values: list[tuple[torch.Tensor, torch.Tensor]] = []  # such a view, and a copy of it
        self._uncopied: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
        parts = parts_of(model)
        self._add(part for part in parts if not isinstance(part, torch.Tensor))
        for tensor in parts:
            if _is_plain_tensor(tensor) and id(tensor) not in self._seen:
                self._add_tensor(tensor, may_be_weight=True)

    def reassigned(self) -> bool:
        """Tell whether an attribute or an item is now another object. A call may then take another path."""
        return not all(_holds(container, items) for container, items in self._containers)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Follow eager calls, and then restore the state. From them it learns which large weights the model writes to,
        and which other modules it calls. Those run in evaluation mode too."""
        thread = threading.get_ident()

        def before_module(module: torch.nn.Module, _: Any) -> None:
            if id(module) not in self._seen and threading.get_ident() == thread:
                for each in module.modules():
                    stack.callback(setattr, each, "training", each.training)
                    each.training = False
                self._add([module])

        with contextlib.ExitStack() as stack:
            try:
                with (
                    _STANCE_LOCK,
                    # Dynamo would give up for good on compiled code that it met under an observer.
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
        """Put it all back. Only what differs is written, since a write to a weight has it packed again."""
        modes = [module.training for module in self.modules]
        for container, items in self._containers:
            if not _holds(container, items):
                container.clear()
                if isinstance(container, dict):
                    for key, item in zip(items[::2], items[1::2], strict=True):
                        container[key] = item
                else:
                    (container.update if isinstance(container, set) else container.extend)(items)
        for module, training in zip(self.modules, modes, strict=True):
            if module.training != training:
                module.training = training
        for tensor, memory in self._memories:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if _placement(tensor) != _placement(memory):
                    tensor.data = memory
        for memory, values in self._values:
            with torch.inference_mode(memory.is_inference()), torch.no_grad():
                if not (torch.equal(memory, values) or torch.allclose(memory, values, 0, 0, equal_nan=True)):
                    memory.copy_(values)

    def _add(self, roots: Iterable[Any]) -> None:
        for item in _mutable_parts(roots, self._seen):
            if isinstance(item, torch.nn.Module):
                self.modules.append(item)
            elif isinstance(item, _CONTAINERS):
                self._containers.append((item, _items(item)))
            elif _is_plain_tensor(item):
                # Batch norm writes to its buffers without declaring it.
                self._add_tensor(item, may_be_weight=isinstance(item, torch.nn.Parameter))

    def _add_tensor(self, tensor: torch.Tensor, may_be_weight: bool) -> None:
        with torch_compat.untraced():  # a state that is watching would take this `detach` for a write
            self._memories.append((tensor, memory := tensor.detach()))
            if may_be_weight and tensor.nbytes > _LARGEST_COPIED_BYTES:
                self._uncopied.setdefault(tensor.untyped_storage(), []).append(memory)
            else:
                self._values.append((memory, memory.clone()))

    def _before_operator(self, target: Any, args: Any, kwargs: Any) -> None:
        # `numpy()` shows as `detach`, and writes through its result do not show at all.
        if torch_compat.mutates(target) or target is torch.ops.aten.detach.default:
            for tensor in filter(_is_plain_tensor, pytree.tree_leaves((args, kwargs))):
                written = self._uncopied.pop(tensor.untyped_storage(), [])
                self._values += [(memory, memory.clone()) for memory in written]


def parts_of(model: Any) -> list[Any]:
    """Return what holds a model's state: a module itself, or else the object that is called, and the modules and
    tensors that it refers to, as through a closure or a global."""
    if isinstance(model, torch.nn.Module):
        return [model]
    found = [x for x in reachable([model], through_callables=True) if isinstance(x, torch.nn.Module | torch.Tensor)]
    while isinstance(model, functools.partial | types.MethodType):
        model = model.func if isinstance(model, functools.partial) else model.__self__
    return [vars(model), *found] if _is_users_object(model) else found


def _mutable_parts(roots: Iterable[Any], seen: dict[int, Any]) -> Iterator[Any]:
    """Yield the roots and all that they hold, but for what is in `seen`, which gains the rest by their ids."""
    todo = list(roots)
    while todo:
        if id(item := todo.pop()) in seen:
            continue
        seen[id(item)] = item
        yield item
        if isinstance(item, QuantizedLinear):  # all that its first call changes is that it has packed its weight
            continue
        if isinstance(item, torch.nn.Module):
            # A lazy module's first call makes its weights, which cannot be undone.
            own = itertools.chain(item.parameters(recurse=False), item.buffers(recurse=False))
            todo += item.children() if any(map(torch.nn.parameter.is_lazy, own)) else [vars(item)]
        elif isinstance(item, (*_CONTAINERS, tuple)):
            todo += item.values() if isinstance(item, dict) else item
        elif _is_users_object(item) and not callable(item):
            todo.append(vars(item))


def _is_users_object(item: Any) -> bool:
    """Tell whether it is an object such as a cache. Loggers and queues are shared with the whole program, and our own
    objects do not change."""
    package = type(item).__module__.partition(".")[0]
    shared = package in sys.stdlib_module_names or package in ("tilewright", "torch")
    plain = hasattr(item, "__dict__") and not (shared or isinstance(item, types.ModuleType | type))
    return plain or isinstance(item, types.SimpleNamespace)


def _is_plain_tensor(item: Any) -> bool:
    if type(item) not in (torch.Tensor, torch.nn.Parameter) or item.layout != torch.strided:
        return False
    return not (item.is_meta or item.is_quantized or item.is_nested)


def _items(container: Any) -> list[Any]:
    return list(itertools.chain(*container.items()) if isinstance(container, dict) else container)


def _holds(container: Any, items: list[Any]) -> bool:
    return len(now := _items(container)) == len(items) and all(map(operator.is_, now, items))


def _placement(tensor: torch.Tensor) -> tuple[Any, ...]:
    """It avoids `data_ptr`, which `tilewright.compile` would take for a write."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
