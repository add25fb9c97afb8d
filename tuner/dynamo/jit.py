"""`jit` runs one call of a model on default schedules, with no tuning and no database."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.fx import Node

from tilewright.dynamo import compiled
from tilewright.dynamo.backend import Backend
from tilewright.graph.fake_tensors import target_of
from tilewright.graph.lowering.catalog import Settings
from tilewright.graph.lowering.choices import InTorch, KernelCall
from tilewright.graph.lowering.operators import step_operator
from tilewright.serving import loading

Result = TypeVar("Result")


def jit(model: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    """Return `model(*args, **kwargs)`, computed without gradients on kernels that are built and checked now.

    Kernels are cached, but each call traces again. For many calls, use `tune_model` and `compile`.
    """
    default_kernel = functools.cache(loading.default)

    def choose(node: Node) -> KernelCall | InTorch:
        step = step_operator(node)
        if isinstance(step, InTorch):
            return step
        return KernelCall(default_kernel(step.at([step.traced_point]), target_of(node)), step.sizes)

    backend = Backend(Settings(None, None, None, False), chooser=lambda: choose)
    with torch.no_grad():
        return compiled.twin(model, backend)(*args, **kwargs)
