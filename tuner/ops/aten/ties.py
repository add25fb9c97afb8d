"""Eager, with the choices that torch leaves open made as the lowerings make them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from tilewright import torch_compat

aten = torch.ops.aten
_WRITES = (aten.index_put, aten.index_put_, aten.index_copy, aten.index_copy_)
_OPEN = ("aten.sort.", "aten.topk.", "aten.index_put.", "aten.index_copy.")


def stable_ties(operators: Iterable[str]) -> contextlib.AbstractContextManager[Any]:
    """Under it, sort and top-k prefer the earlier of equal values, and the last of the writes to one place wins.
    `operators` names what will run, as in "aten.topk.default". A mode turns some of torch's fast paths off, so there
    is one only if it is needed."""
    return _StableTies() if any(name.startswith(_OPEN) for name in operators) else contextlib.nullcontext()


class _StableTies(torch_compat.TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (aten.sort.default, aten.sort.stable):
            named = dict(zip(("dim", "descending"), args[1:], strict=False)) | (kwargs or {})
            return aten.sort.stable(args[0], **named | {"stable": True})
        if func is aten.topk.default and args[0].ndim:
            return _topk(*args, **kwargs or {})
        if func.overloadpacket not in _WRITES:
            return func(*args, **kwargs or {})
        # torch then writes on one thread, in the order in which the indices and the values lie in memory.
        rest = torch_compat.pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, args[1:])
        before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            return func(args[0], *rest, **kwargs or {})
        finally:
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def _topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(part.narrow(dim, 0, k).contiguous() for part in x.sort(dim=dim, descending=largest, stable=True))
