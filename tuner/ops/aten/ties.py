"""This module makes eager settle ties, which torch leaves open, in the way that the lowerings do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tilewright import torch_compat

aten = torch.ops.aten
_WRITES = (aten.index_put, aten.index_put_, aten.index_copy, aten.index_copy_)
_OPERATORS_WITH_TIES = ("aten.sort.", "aten.topk.", "aten.index_put.", "aten.index_copy.")


def stable_ties(operators: Iterable[str]) -> contextlib.AbstractContextManager[object]:
    """Return a context in which sort and top-k prefer the earlier of equal values, and the last indexed write wins.

    `operators` names what will run, as in "aten.topk.default". A dispatch mode turns off some of torch's fast paths, so
    the context has one only if those operators need it.
    """
    return (
        _StableTies() if any(name.startswith(_OPERATORS_WITH_TIES) for name in operators) else contextlib.nullcontext()
    )


class _StableTies(torch_compat.TorchDispatchMode):  # type: ignore[misc]
    """The dispatch mode of `stable_ties`."""

    def __torch_dispatch__(
        self,
        func: torch_compat.OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        """Run an operator so that ties and repeated indices are resolved in a fixed order."""
        if func in (aten.sort.default, aten.sort.stable):
            named = dict(zip(("dim", "descending"), args[1:], strict=False)) | (kwargs or {})
            return aten.sort.stable(args[0], **named | {"stable": True})
        if func is aten.topk.default and args[0].ndim:
            return _topk(*args, **kwargs or {})
        if func.overloadpacket not in _WRITES:
            return func(*args, **kwargs or {})
        # In deterministic mode, torch writes on one thread, in the order in which indices and values lie in memory.
        rest = torch_compat.pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, args[1:])
        before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            return func(args[0], *rest, **kwargs or {})
        finally:
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def _topk(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[torch.Tensor, ...]:
    return tuple(part.narrow(dim, 0, k).contiguous() for part in x.sort(dim=dim, descending=largest, stable=True))
