"""The arguments of a model's call, and the settings under which Tilewright makes one."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeVar

import torch

from tilewright.eager.references import module_in, state_holders
from tilewright.errors import InputError
from tilewright.runtime import gpu
from tilewright.serving.low_bit_weight import rehearsal
from tilewright.torch_compat import pytree

Tree = TypeVar("Tree")


class Arguments(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def example_call(args: object, kwargs: object) -> Arguments:
    """Read a user's `args` and `kwargs`. `args` may also be one argument, or a tokenizer's result in place of both."""
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs must be a dictionary, not a {type(kwargs).__name__}")
    return Arguments(tuple(args) if isinstance(args, list | tuple) else (args,), dict(kwargs or {}))


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Tree) -> Tree:
    """Return a copy of a nest of containers, with `change` applied to each tensor."""

    def changed(leaf: object) -> object:
        if isinstance(leaf, MutableMapping):  # such as a `BatchEncoding`, which torch takes for a leaf
            mapping = copy.copy(leaf)
            mapping.update(map_tensors(change, dict(leaf)))
            return mapping
        return change(leaf) if isinstance(leaf, torch.Tensor) else leaf

    result: Tree = pytree.tree_map(changed, tree)
    return result


def tensors_in(tree: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in a nest of containers, in order."""
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, MutableMapping):
            yield from tensors_in(dict(leaf))
        elif isinstance(leaf, torch.Tensor):
            yield leaf


def copied(tree: Tree) -> Tree:
    """Return arguments with copies of their tensors, for a model that may change its inputs."""
    return map_tensors(torch.clone, tree)


def resized(tensor: torch.Tensor, axis: int, extent: int, start: int = 0) -> torch.Tensor:
    """Return a copy of the tensor that is cut or repeated to this extent along one axis, from the index `start` on."""
    indices = torch.arange(start, start + extent, device=tensor.device) % tensor.shape[axis]
    return tensor.index_select(axis, indices)


def target_of(model: object, arguments: object = ()) -> str:
    """Return "cuda" if any of the model's weights or of these arguments is on a GPU, and otherwise "cpu"."""
    module = module_in(model)
    weights = list(module.parameters()) if isinstance(module, torch.nn.Module) else []
    return "cuda" if any(map(gpu.holds, [*weights, *tensors_in(arguments)])) else "cpu"


@contextlib.contextmanager
def evaluating(model: object, others: Iterable[torch.nn.Module] = ()) -> Iterator[None]:
    """Run the model for inference, and leave the random numbers and the modes of its modules as they were.

    Args:
        others: Further modules that the model is known to call.
    """
    roots = [holder for holder in state_holders(model) if isinstance(holder, torch.nn.Module)]
    modules = [*(module for root in roots for module in root.modules()), *others]
    modes = {id(module): (module, module.training) for module in modules}.values()
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        for module, training in modes:
            if training:
                module.training = False
        if torch.is_autocast_enabled("cpu"):  # torch's encoder leaves its fast path only under a GPU's autocast
            torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad(), torch.random.fork_rng(devices=[]), rehearsal():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for module, training in modes:
            if module.training != training:
                module.training = training


@contextlib.contextmanager
def at_threads(count: int) -> Iterator[None]:
    """Run torch's operators on this many threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
