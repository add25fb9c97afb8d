"""Saves what a module's calls may change, and puts it back."""

from __future__ import annotations

import collections
import itertools
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from tilewright.frontend.quantized_linear import QuantizedLinear

# Larger parameters are taken for weights. Copies of them would double the model's memory.
_LARGEST_PARAMETER_BYTES = 1 << 20
_CONTAINERS = (dict, list, set, collections.deque)


class State:
    """The attributes of a module and of its children, with the containers, objects and tensors that those hold."""

    def __init__(self, model: Any) -> None:
        found = list(_mutable_parts(model)) if isinstance(model, torch.nn.Module) else []
        self._containers = [(x, _items(x)) for x in found if isinstance(x, _CONTAINERS)]
        self._tensors = [(x, x.detach(), x.detach().clone()) for x in found if _is_state(x)]

    def reassigned(self) -> bool:
        """Whether an attribute or an item is now another object. A call may then take another path."""
        return not all(_holds(container, items) for container, items in self._containers)

    def restore(self) -> None:
        """Only what differs is written, since a write to a weight has it packed again."""
        for container, items in self._containers:
            if not _holds(container, items):
                container.clear()
                if isinstance(container, dict):
                    for key, item in zip(items[::2], items[1::2], strict=True):
                        container[key] = item
                else:
                    (container.update if isinstance(container, set) else container.extend)(items)
        for tensor, memory, values in self._tensors:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if _placement(tensor) != _placement(memory):
                    tensor.data = memory
                if not (torch.equal(tensor, values) or torch.allclose(tensor, values, 0, 0, equal_nan=True)):
                    tensor.copy_(values)


def _mutable_parts(model: torch.nn.Module) -> Iterator[Any]:
    todo: list[Any] = [model]
    seen = set[int]()
    while todo:
        if id(item := todo.pop()) in seen:
            continue
        seen.add(id(item))
        yield item
        if isinstance(item, QuantizedLinear):  # all that its first call changes is that it has packed its weight
            continue
        if isinstance(item, torch.nn.Module):
            # A lazy module's first call makes its weights, which cannot be undone.
            own = itertools.chain(item.parameters(recurse=False), item.buffers(recurse=False))
            todo += item.children() if any(map(torch.nn.parameter.is_lazy, own)) else [vars(item)]
        elif isinstance(item, (*_CONTAINERS, tuple)):
            todo += item.values() if isinstance(item, dict) else item
        elif _is_record(item):
            todo.append(vars(item))


def _is_record(item: Any) -> bool:
    """Such as a cache. Loggers and queues are shared with the whole program, and our own objects do not change."""
    package = type(item).__module__.partition(".")[0]
    shared = package in sys.stdlib_module_names or package in ("tilewright", "torch")
    plain = hasattr(item, "__dict__") and not (shared or callable(item) or isinstance(item, types.ModuleType))
    return plain or isinstance(item, types.SimpleNamespace)


def _is_state(item: Any) -> bool:
    if type(item) not in (torch.Tensor, torch.nn.Parameter) or item.layout != torch.strided:
        return False
    weight = isinstance(item, torch.nn.Parameter) and item.nbytes > _LARGEST_PARAMETER_BYTES
    return not (weight or item.is_meta or item.is_quantized or item.is_nested)


def _items(container: Any) -> list[Any]:
    return list(itertools.chain(*container.items()) if isinstance(container, dict) else container)


def _holds(container: Any, items: list[Any]) -> bool:
    return len(now := _items(container)) == len(items) and all(map(operator.is_, now, items))


def _placement(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
