"""Runs a call whose sparse work is left to eager. If eager lacks an operator, it starts over on dense copies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch

from tilewright import torch_compat
from tilewright.capture.model_call import ModelCall
from tilewright.capture.model_state import Contents
from tilewright.eager.references import named_values, reachable
from tilewright.errors import InputError
from tilewright.ops.sparse.reader import is_sparse
from tilewright.torch_compat import pytree


class _DenseCopy(NamedTuple):
    """A dense copy of a sparse tensor, and its count of writes when it was made."""

    tensor: torch.Tensor
    version: int


class Densifying(torch.overrides.TorchFunctionMode):
    """The mode under which an operator that torch lacks for a sparse tensor runs on a dense copy.

    A write to that copy would be lost, so it is refused, also where it comes later and through a view.
    """

    def __init__(self) -> None:
        super().__init__()
        self._copies: list[_DenseCopy] = []  # those that the model has a view of

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, earlier = getattr(function, "__name__", str(function)), len(self._copies)
        result = self._run(name, function, args, kwargs or {})
        if any(torch_compat.version(copy.tensor) != copy.version for copy in self._copies):
            raise InputError(f"torch cannot change a sparse tensor in place by {name}; call to_dense() first")
        storages = {leaf.untyped_storage() for leaf in pytree.tree_leaves(result) if _is_strided(leaf)}
        self._copies[earlier:] = [copy for copy in self._copies[earlier:] if copy.tensor.untyped_storage() in storages]
        return result

    def _run(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call a torch function. If it fails on sparse tensors, call it again on dense copies of them."""
        try:
            return function(*args, **kwargs)
        except (RuntimeError, TypeError):  # NotImplementedError is a RuntimeError
            sparse = {id(leaf): leaf for leaf in pytree.tree_leaves((args, kwargs)) if is_sparse(leaf)}
            if not sparse:
                raise
        dense = {key: tensor.to_dense() for key, tensor in sparse.items()}
        with torch.inference_mode(False):  # only an ordinary tensor counts the writes to it
            dense = {key: tensor.clone() if tensor.is_inference() else tensor for key, tensor in dense.items()}
        self._copies += [_DenseCopy(copy, torch_compat.version(copy)) for copy in dense.values()]
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda tensor: dense.get(id(tensor), tensor), (args, kwargs))
        try:
            return function(*args, **kwargs)
        except NotImplementedError as error:
            raise InputError(f"torch runs {name} neither on these sparse tensors nor on dense copies") from error


class CallState:
    """The state from which a call can start over: its model's, its arguments', and that of what its function names."""

    def __init__(self, model: torch.nn.Module | None, function: object, args: object, kwargs: object) -> None:
        held = ModelCall(model, (), {})
        items = [*held.tensors, *reachable((args, kwargs, *named_values(function)), through_callables=False)]
        self._attributes, self._random_state = Contents(held.containers), torch.get_rng_state()
        self._containers = Contents([item for item in items if type(item) is list or type(item) is dict])
        self._tensors = [item for item in items if isinstance(item, torch.Tensor) and not item.is_inference()]
        self._versions = list(map(torch_compat.version, self._tensors))
        # A tensor from `inference_mode` does not count the writes to it, and can be written to only in that mode.
        self._copies = []
        if torch.is_inference_mode_enabled():
            self._copies = [(item, item.clone()) for item in items if _is_strided(item) and item.is_inference()]

    def restore(self) -> bool:
        """Restore the model's attributes. Return False if anything else has changed, which cannot be undone."""
        if self._versions != list(map(torch_compat.version, self._tensors)):
            return False
        self._attributes.restore()
        torch.set_rng_state(self._random_state)
        unchanged = (torch.allclose(tensor, copy, 0, 0, equal_nan=True) for tensor, copy in self._copies)
        return all(unchanged) and not self._containers.changed()


def _is_strided(item: object) -> TypeGuard[torch.Tensor]:
    return isinstance(item, torch.Tensor) and item.layout == torch.strided
