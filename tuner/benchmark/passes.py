"""The form that every contestant takes: one call that passes over several copies of a layer, as a model would.

The weights are packed beforehand, and the call returns the last copy's result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from tilewright.ops.tensors.base import Constants, Tensors
from tilewright.search_space.operators.base import Operator

Pass = Callable[[], object]
# A peer takes an operator, the copies of its constants and its other inputs. It returns None if it cannot run them.
Peer = Callable[[Operator, Sequence[Constants], Tensors], Pass | None]


def over(calls: Sequence[Callable[..., object]], *arguments: object) -> Pass:
    """Return a pass that makes each of the calls with the same arguments."""

    def run() -> object:
        for call in calls[:-1]:
            call(*arguments)
        return calls[-1](*arguments)

    return run


def for_each(function: Callable[..., object], argument_lists: Sequence[Sequence[object]]) -> Pass:
    """Return a pass that calls one function with each list of arguments."""
    return over([functools.partial(function, *arguments) for arguments in argument_lists])


def with_inductor(call: functools.partial[object], mode: str) -> Pass:
    """Return the same call, compiled by Inductor for its fixed shapes."""
    torch.compiler.reset()
    return functools.partial(torch.compile(call.func, mode=mode, dynamic=False), *call.args, **call.keywords)
