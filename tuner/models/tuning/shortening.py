"""A deep model without most of its repeated blocks, for tuning to trace in its place.

Dynamo reads every block's Python, which takes most of a trace's time, and yet repeats add no operator. Of a run of
blocks that make the very same calls, the first two and the last stay, so every seam between them does too.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.capture.model_state import State
from tilewright.capture.requests import Request
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.torch_compat import pytree

_SHORTEST_RUN = 8
_CALLS = 2  # of the model in each request: a language model's prefill and its first step
_PRODUCTS = ("mm", "addmm", "bmm", "matmul", "linear")
_OUTSIDE = 0  # in place of a block's id

Calls = Mapping[int, list[Any]]  # the operators that ran in each block, by its id


@dataclass(frozen=True)
class Shortened:
    """`blocks` maps the path of each block of a list that was cut to those of the real ones that it stands for."""

    model: torch.nn.Module
    blocks: Mapping[str, Sequence[str]]

    def real_paths(self, path: str) -> list[str]:
        for block, real in self.blocks.items():
            if f"{path}.".startswith(f"{block}."):
                return [each + path.removeprefix(block) for each in real]
        return [path]


def shortened(model: Any, requests: Sequence[Request]) -> Shortened | None:
    """A copy that shares all of the model's blocks and weights, if one makes the same calls with fewer blocks."""
    lists = _long_lists(model) if isinstance(model, torch.nn.Module) else {}
    blocks = {id(block) for each in lists.values() for block in each}
    if not lists or len(blocks) < sum(map(len, lists.values())) or (calls := _calls(model, blocks, requests)) is None:
        return None
    short, paths = model, dict[str, Sequence[str]]()
    for path, each in lists.items():
        kept: list[list[int]] = []
        for _, run in itertools.groupby(range(len(each)), lambda n, own=each: (repr(own[n]), calls[id(own[n])])):  # type: ignore[misc]
            same = list(run)
            kept += [same[:1], same[1:-1], same[-1:]] if len(same) >= _SHORTEST_RUN else [[n] for n in same]
        if len(kept) < len(each):
            short = _with(short, path.split("."), torch.nn.ModuleList(each[places[0]] for places in kept))
            paths |= {f"{path}.{n}": [f"{path}.{place}" for place in places] for n, places in enumerate(kept)}
    if not paths or (own := _calls(short, blocks, requests)) is None:
        return None
    left = {id(module) for module in short.modules()} & blocks
    return Shortened(short, paths) if own == {key: calls[key] for key in (_OUTSIDE, *left) if calls[key]} else None


def _long_lists(model: torch.nn.Module) -> dict[str, torch.nn.ModuleList]:
    found: dict[str, torch.nn.ModuleList] = {}
    for path, module in model.named_modules():
        outermost = not any(path.startswith(f"{outer}.") for outer in found)
        if path and outermost and type(module) is torch.nn.ModuleList and len(module) >= _SHORTEST_RUN:
            found[path] = module
    return found


def _with(module: torch.nn.Module, path: Sequence[str], new: torch.nn.Module) -> torch.nn.Module:
    if not path:
        return new
    changed, children = copy.copy(module), vars(module)[torch_compat.CHILDREN]
    vars(changed)[torch_compat.CHILDREN] = {**children, path[0]: _with(children[path[0]], path[1:], new)}
    return changed


class _Enough(BaseException):
    """It ends a request, whatever that catches."""


def _calls(model: torch.nn.Module, blocks: set[int], requests: Sequence[Request]) -> Calls | None:
    """None if it fails, or if two blocks multiply one tensor: those layers would be merged, so their number matters."""
    calls: dict[int, list[Any]] = defaultdict(list)
    inside, entered, thread = list[int](), [0], threading.get_ident()
    given: set[torch.UntypedStorage] = set()  # the memory of the present block's arguments
    readers: dict[torch.UntypedStorage, set[int]] = defaultdict(set)

    def storages(arguments: Any) -> set[torch.UntypedStorage]:
        return {x.untyped_storage() for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)}

    def multiplied(arguments: Any) -> None:
        for storage in storages(arguments) & given:
            readers[storage].add(inside[-1])

    def observe(target: Any, args: Any, kwargs: Any) -> None:
        if not inside or target.is_view:  # views show in the layouts
            return
        leaves = [x for each in (*args, *(kwargs or {}).values()) for x in (each if isinstance(each, list) else [each])]
        calls[inside[-1]].append(
            [target, *((x.dtype, x.shape, x.stride()) if torch.is_tensor(x) else x for x in leaves)]
        )
        if torch_compat.operator_name(target) in _PRODUCTS:
            multiplied(leaves)

    def enter(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == thread:
            entered[0] += module is model
            if entered[0] > _CALLS:
                raise _Enough
            inside.append(_OUTSIDE if module is model else id(module))
            given.update(() if module is model else storages((args, kwargs)))

    def leave(*_: Any) -> None:
        if threading.get_ident() == thread:
            inside.pop()
            given.clear()

    def before_low_bit(_: Any, args: Any) -> None:
        if threading.get_ident() == thread and inside:
            multiplied(args)

    with contextlib.ExitStack() as stack:
        for layer in (module for module in model.modules() if isinstance(module, QuantizedLinear)):
            stack.enter_context(layer.register_forward_pre_hook(before_low_bit))
        for block in (module for module in model.modules() if id(module) in blocks or module is model):
            stack.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(leave))
        state = State(model)
        for request in requests:
            entered[0] = 0
            try:
                with contextlib.suppress(_Enough), torch_compat.observing(observe, decomposed=False):
                    request(model)
            except Exception:  # tracing the whole model reports it, if that fails too
                return None
            finally:
                state.restore()
    return None if any(len(each) > 1 for each in readers.values()) else calls
