"""`jit`: one call of a model on default schedules, with no tuning and no database."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from tilewright.dynamo import compiled
from tilewright.dynamo.backend import Backend
from tilewright.dynamo.served import Choose
from tilewright.graph.fake_tensors import target_of
from tilewright.graph.lowering.catalog import Settings
from tilewright.graph.lowering.choices import InTorch, KernelCall
from tilewright.graph.lowering.operators import step_operator
from tilewright.serving import loading


def jit(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`model(*args, **kwargs)` without gradients, on kernels that are built and checked now.

    Kernels are cached, but each call traces again. For many calls, use `tune_model` and `compile`.
    """
    with torch.no_grad():
        return compiled.twin(model, Defaults())(*args, **kwargs)


class Defaults(Backend):
    def __init__(self) -> None:
        super().__init__(Settings(None, None, None, False), warns=False)
        self._default = functools.cache(loading.default)

    def chooser(self) -> Choose:
        def choose(node: Node) -> KernelCall | InTorch:
            step = step_operator(node)
            if isinstance(step, InTorch):
                return step
            return KernelCall(self._default(step.at([step.traced_point]), target_of(node)), step.sizes)

        return choose
