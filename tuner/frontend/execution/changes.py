"""Counts the changes to weights that torch does not count: those made by optimisers.

A fused optimiser's operator leaves its tensors' versions as they were, and so does an optimiser that writes through
`.data` or a pointer. Both are noticed as they run, so a call of a model has only `counter.total` to look at.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tilewright import torch_compat
from tilewright.ops.sparse.reading import is_sparse


class StepCounter:
    """It counts by storage, so a step on a flat buffer changes the weights that view it.

    Attributes:
        total: It moves whenever the count of any watched tensor does.
    """

    def __init__(self) -> None:
        self.total = 0
        self._numbers = itertools.count(1)
        self._counts: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def of(self, tensors: Iterable[torch.Tensor]) -> list[int]:
        """A number for each, which moves when an optimiser changes it. They are watched from now on."""
        _listen()
        return [self._counts.setdefault(tensor.untyped_storage(), 0) for tensor in tensors]

    def note(self, tensors: Iterable[torch.Tensor]) -> None:
        if not self._counts:
            return
        for tensor in tensors:
            try:
                storage = (stored_values(tensor) if is_sparse(tensor) else tensor).untyped_storage()
            except RuntimeError:  # it has no memory of its own, so no kernel has packed it
                continue
            if storage in self._counts:
                self._counts[storage] = number = next(self._numbers)
                self.total = number


counter = StepCounter()


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    values: torch.Tensor = torch_compat.coo_values(sparse) if sparse.is_sparse else sparse.values()
    return values


@functools.cache
def _listen() -> Any:
    """The result keeps the listeners registered."""
    return register_optimizer_step_post_hook(_stepped), torch_compat.after_fused_steps(counter.note)


def _stepped(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():  # torch counts what a compiled step changes
        # Frozen weights stay packed. The gradient cannot tell, since an optimiser may have dropped it by now.
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        counter.note(weight for weight in weights if weight.requires_grad or weight.grad is not None)
