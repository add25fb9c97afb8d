"""Leaves most repeated blocks out of a deep model, so that tuning can trace a short copy in its place.

Tracing takes time for every block, yet a block that repeats another adds no operator. Of a run of blocks that make the
same calls, the first two and the last stay, and with them every kind of seam between two blocks. The short model's
results mean nothing, so it serves only to find operators.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn import Module, ModuleList

from tilewright import torch_compat
from tilewright.capture.model_state import ModelState
from tilewright.dynamo import twins
from tilewright.eager.calls import evaluating, tensors_in
from tilewright.models.tuning.requests import Request
from tilewright.quantization.quantized_linear import QuantizedLinear

_FEWEST_LEFT_OUT = 5
_OBSERVED_CALLS = 2  # of the model in each request: a language model's prefill and its first step
_PRODUCTS = ("mm", "addmm", "bmm", "matmul", "linear")
_OUTSIDE = 0  # stands for a block's id where no block is running

# The operators that ran in each block, each with its arguments, by the block's id.
_BlockCalls = dict[int, list[list[object]]]


@dataclass(frozen=True)
class ShortModel:
    """A model to trace in place of the user's.

    Attributes:
        model: A copy that shares its blocks and weights with the user's model, or else that model itself.
        blocks: For the path of each block in a list that was cut, the paths of the user's blocks that it stands for.
    """

    model: object
    blocks: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def real_paths(self, path: str) -> list[str]:
        """Return the paths of the user's modules that the module at this path stands for."""
        for block, real_blocks in self.blocks.items():
            if f"{path}.".startswith(f"{block}."):
                return [real_block + path.removeprefix(block) for real_block in real_blocks]
        return [path]


def shortened(model: object, requests: Sequence[Request]) -> ShortModel:
    """Return the model with fewer blocks if it then makes the same calls in these requests, and otherwise as it is."""
    whole, original = ShortModel(model), twins.original_of(torch_compat.uncompiled(model))
    if not isinstance(original, Module):
        return whole
    lists = _long_lists(original)
    block_ids = {id(block) for blocks in lists.values() for block in blocks}
    if not lists or len(block_ids) < sum(map(len, lists.values())):  # a block that is listed twice has no one kind
        return whole
    _observed_calls(original, block_ids, requests)  # a first call may do more, such as packing low-bit weights
    calls = _observed_calls(original, block_ids, requests)
    if calls is None:
        return whole

    short, paths = original, dict[str, Sequence[str]]()
    for path, blocks in lists.items():
        groups = _groups_of_repeats([(_settings(block), calls.get(id(block))) for block in blocks])
        if len(groups) < len(blocks):
            short = _replaced(short, path.split("."), ModuleList(blocks[group[0]] for group in groups))
            for position, group in enumerate(groups):
                paths[f"{path}.{position}"] = [f"{path}.{index}" for index in group]
    kept = {_OUTSIDE, *map(id, short.modules())}
    if paths and _observed_calls(short, block_ids, requests) == {key: calls[key] for key in kept & calls.keys()}:
        return ShortModel(short, paths)
    return whole


def _long_lists(model: Module) -> dict[str, ModuleList]:
    """Return the outermost lists of modules that may be worth cutting, by their paths."""
    lists: dict[str, ModuleList] = {}
    for path, module in model.named_modules():
        is_long = type(module) is ModuleList and len(module) >= _FEWEST_LEFT_OUT + 3
        if path and is_long and not any(path.startswith(f"{outer}.") for outer in lists):
            assert isinstance(module, ModuleList)
            lists[path] = module
    return lists


def _settings(block: Module) -> list[object]:
    """Describe how a block is set up, since two blocks may make the same calls only at the example's sizes.

    A sliding window, for one, has no effect on a short text. Of a number only the type counts, as it may be the block's
    index.
    """
    attributes = [item for module in block.modules() for item in vars(module).values()]
    return [repr(block), *(item if isinstance(item, str | bool) else type(item) for item in attributes)]


def _groups_of_repeats(kinds: Sequence[object]) -> list[Sequence[int]]:
    """Return a group of indices for each block that stays: its own, and then those of the blocks that it stands for.

    Kinds may repeat in a pattern, as local and global attention take turns. Only whole periods of it are left out, so
    that a model which looks a block's settings up by its position still finds the right ones.
    """
    groups: list[Sequence[int]] = []
    start = 0
    while start < len(kinds):
        groups.append([start])
        left_out, period = _longest_cut(kinds[start:])
        start += 1
        if left_out >= _FEWEST_LEFT_OUT:
            end = start + period + left_out
            groups += [range(first, end, period) for first in range(start, start + period)]
            start = end
    return groups


def _longest_cut(kinds: Sequence[object]) -> tuple[int, int]:
    """Return the most blocks that a pattern at the start can lose, and that pattern's period.

    The pattern keeps its first block, one whole period, and its last block.
    """
    most, best_period = 0, 1
    for period in range(1, len(kinds) // 2):
        length = next(
            (index for index in range(period, len(kinds)) if kinds[index] != kinds[index - period]), len(kinds)
        )
        left_out = (length - 2) // period * period - period
        if left_out > most:
            most, best_period = left_out, period
    return most, best_period


def _replaced(module: Module, path: Sequence[str], replacement: Module) -> Module:
    """Return a shallow copy of the module that has another submodule at this path."""
    if not path:
        return replacement
    changed, children = copy.copy(module), vars(module)[torch_compat.CHILDREN]
    vars(changed)[torch_compat.CHILDREN] = {**children, path[0]: _replaced(children[path[0]], path[1:], replacement)}
    return changed


def _observed_calls(model: Module, block_ids: Collection[int], requests: Sequence[Request]) -> _BlockCalls | None:
    """Make the requests in eager, and return each block's calls.

    Return None if a request fails, or if two blocks multiply one tensor. Their layers would be merged into one, whose
    size depends on their number.
    """
    observer = _Observer(model)
    with evaluating(model), contextlib.ExitStack() as hooks:
        for module in model.modules():
            if module is model or id(module) in block_ids:
                hooks.enter_context(module.register_forward_pre_hook(observer.enter_block, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(observer.leave_block))
            if isinstance(module, QuantizedLinear):  # its product is no operator of torch's
                hooks.enter_context(module.register_forward_pre_hook(lambda _, args: observer.note_product(args)))
        state = ModelState(model)
        for request in requests:
            try:
                with state.watching():
                    observer.observe(request)
            except Exception:  # tracing the whole model reports the error, if that fails too
                return None
    return None if any(len(blocks) > 1 for blocks in observer.multipliers.values()) else dict(observer.calls)


class _SeenEnough(BaseException):
    """Ends a request early. It is no `Exception`, so that the request does not catch it."""


class _Observer:
    """Notes the operators that a model runs in this thread, block by block.

    Attributes:
        multipliers: For the memory of each tensor that was passed to a block, the blocks that have multiplied it.
    """

    def __init__(self, model: Module) -> None:
        self.calls: _BlockCalls = defaultdict(list)
        self.multipliers: dict[torch.UntypedStorage, set[int]] = defaultdict(set)
        self._model, self._thread, self._model_calls = model, threading.get_ident(), 0
        self._running: list[int] = []  # the ids of the blocks that have been entered
        self._arguments: set[torch.UntypedStorage] = set()  # the memory of the running block's arguments

    def observe(self, request: Request) -> None:
        """Make the request, up to the model's first few calls."""
        self._model_calls = 0
        with contextlib.suppress(_SeenEnough), torch_compat.observing(self._note_operator, decomposed=False):
            request(self._model)

    def enter_block(self, module: Module, args: object, kwargs: object) -> None:
        if threading.get_ident() != self._thread:
            return
        if module is self._model:
            self._model_calls += 1
            if self._model_calls > _OBSERVED_CALLS:
                raise _SeenEnough
            self._running.append(_OUTSIDE)
        else:
            self._running.append(id(module))
            self._arguments |= _storages((args, kwargs))

    def leave_block(self, *_: object) -> None:
        if threading.get_ident() == self._thread:
            self._running.pop()
            self._arguments.clear()

    def note_product(self, operands: object) -> None:
        if threading.get_ident() == self._thread and self._running:
            for storage in _storages(operands) & self._arguments:
                self.multipliers[storage].add(self._running[-1])

    def _note_operator(self, target: object, args: Sequence[object], kwargs: Mapping[str, object] | None) -> None:
        if not self._running or getattr(target, "is_view", False):  # views show in the layouts
            return
        leaves: list[object] = []
        for argument in (*args, *(kwargs or {}).values()):
            leaves += argument if isinstance(argument, list) else [argument]
        described = [(x.dtype, x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in leaves]
        self.calls[self._running[-1]].append([target, *described])
        if torch_compat.operator_name(target) in _PRODUCTS:
            self.note_product(leaves)


def _storages(arguments: object) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors_in(arguments)}
