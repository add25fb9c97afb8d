"""Remembers what torch's calls return on fake tensors, so that Dynamo works out a repeated block's shapes only once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.fx import Node

from tilewright import torch_compat

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONSTANTS = (int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


class _Unknown(Exception):
    pass


def layout_of(item: Any, grads: bool = True) -> Hashable | None:
    """All that a trace can learn from fake tensors, numbers and nests of them, or None if there may be more to it.
    With `grads`, that includes which tensors require gradients."""

    def describe(item: Any) -> Any:
        if type(item) in _CONSTANTS:
            return type(item), repr(item)  # 1 is neither 1.0 nor True, and 0.0 is not -0.0
        if isinstance(item, _SYMBOLIC) and item.node.hint is not None:  # or else it depends on the data
            return describe(int(expression)) if (expression := item.node.expr).is_Integer else expression
        if isinstance(item, slice):
            return slice, describe((item.start, item.stop, item.step))
        if isinstance(item, list | tuple):
            return isinstance(item, list), *map(describe, item)
        if found := torch_compat.fake_layout(item):
            dtype, device, requires_grad, numbers = found
            return dtype, device, grads and requires_grad, *map(describe, numbers)
        raise _Unknown

    try:
        return None if item is None else describe(item)
    except _Unknown:
        return None


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Meanwhile Dynamo skips a call like one that returned a new tensor and changed none. Hold the tracing lock."""
    known: dict[Hashable, torch.Tensor] = {}

    def run(node: Node, args: Any, kwargs: Any, compute: Callable[[], Any]) -> Any:
        arguments = args, tuple(kwargs.items())
        layout = layout_of(arguments) if torch_compat.is_torch_call(node) else None
        tensors = list(_tensors(arguments)) if layout else []
        if not tensors or torch.is_inference_mode_enabled() or any(x.is_inference() for x in tensors):
            return compute()
        # A symbol means something only in its own trace, which has its own mode.
        key = node.target, layout, tensors[0].fake_mode, torch_compat.tracing_settings()
        if key in known:
            return torch_compat.fake_like(known[key])
        versions, result = list(map(torch_compat.version, tensors)), compute()
        if _is_new(result, tensors) and list(map(torch_compat.version, tensors)) == versions:
            known[key] = torch_compat.fake_like(result)  # the model may yet reshape its own in place
        return result

    with torch_compat.around_fake_calls(run):
        yield


def _tensors(item: Any) -> Iterator[Any]:
    if isinstance(item, list | tuple):
        for each in item:
            yield from _tensors(each)
    elif isinstance(item, torch.Tensor):
        yield item


def _is_new(result: Any, inputs: list[torch.Tensor]) -> bool:
    if not isinstance(result, torch.Tensor) or result.requires_grad or layout_of(result) is None:
        return False
    return result.untyped_storage() not in {x.untyped_storage() for x in inputs}
