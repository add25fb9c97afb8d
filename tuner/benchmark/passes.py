"""What a contestant is: given several copies of the constants, a call that makes one pass over all of them,
as a model would. Weights are packed beforehand. The call returns its last result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.ops.tensors.base import Constants, Tensors
from tilewright.search_space.operators.base import Operator

Pass = Callable[[], Any]
Peer = Callable[[Operator, Sequence[Constants], Tensors], Pass | None]  # None: it cannot run this operator


def over(calls: Sequence[Callable[..., Any]], *arguments: Any) -> Pass:
    def run() -> Any:
        for call in calls[:-1]:
            call(*arguments)
        return calls[-1](*arguments)

    return run


def each(function: Callable[..., Any], argument_lists: Sequence[Sequence[Any]]) -> Pass:
    return over([functools.partial(function, *arguments) for arguments in argument_lists])


def with_inductor(call: functools.partial[Any], mode: str) -> Pass:
    torch.compiler.reset()
    return functools.partial(torch.compile(call.func, mode=mode, dynamic=False), *call.args, **call.keywords)
