"""Describes fake tensors and symbolic numbers by values that can be compared without adding a guard."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from tilewright import torch_compat

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONSTANTS = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.memory_format)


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
