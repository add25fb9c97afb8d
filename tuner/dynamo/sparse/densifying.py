"""For a call whose sparse work is left to eager: dense copies where eager lacks an operator, and starting over."""

from __future__ import annotations

from typing import Any

import torch

from tilewright import torch_compat
from tilewright.capture.model_call import ModelCall
from tilewright.capture.model_state import Contents
from tilewright.eager.references import named_values, reachable
from tilewright.errors import InputError
from tilewright.ops.sparse.reading import is_sparse
from tilewright.torch_compat import pytree


class Densifying(torch.overrides.TorchFunctionMode):
    """Eager, but an operator that torch lacks for a sparse tensor runs on a dense copy. A change to that copy would be
    lost, so it is refused, also where it comes later and through a view."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: list[tuple[torch.Tensor, int]] = []  # with their versions

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, viewed = getattr(function, "__name__", str(function)), len(self._copies)
        result = self._run(name, function, args, kwargs or {})
        if any(torch_compat.version(copy) != version for copy, version in self._copies):
            raise InputError(f"torch cannot change a sparse tensor in place by {name}; call to_dense() first")
        storages = {x.untyped_storage() for x in pytree.tree_leaves(result) if _is_strided(x)}
        self._copies[viewed:] = [each for each in self._copies[viewed:] if each[0].untyped_storage() in storages]
        return result

    def _run(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (RuntimeError, TypeError):  # NotImplementedError is a RuntimeError
            sparse = {id(x): x for x in pytree.tree_leaves((args, kwargs)) if is_sparse(x)}
            if not sparse:
                raise
        dense = {key: x.to_dense() for key, x in sparse.items()}
        with torch.inference_mode(False):  # only an ordinary tensor has a version
            dense = {key: x.clone() if x.is_inference() else x for key, x in dense.items()}
        self._copies += [(copy, torch_compat.version(copy)) for copy in dense.values()]
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: dense.get(id(x), x), (args, kwargs))
        try:
            return function(*args, **kwargs)
        except NotImplementedError as error:
            raise InputError(f"torch runs {name} neither on these sparse tensors nor on dense copies") from error


def _is_strided(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided


class Snapshot:
    """The state from which a call can start over: its model's, its arguments', and that of what its function names."""

    def __init__(self, model: torch.nn.Module | None, function: Any, args: Any, kwargs: Any) -> None:
        state = ModelCall(model, (), {})
        found: list[Any] = [
            *state.tensors,
            *reachable((args, kwargs, *named_values(function)), through_callables=False),
        ]
        self._attributes, self._random = Contents(state.containers), torch.get_rng_state()
        self._others = Contents([x for x in found if type(x) in (list, dict)])
        self._tensors = [x for x in found if isinstance(x, torch.Tensor) and not x.is_inference()]
        self._versions = list(map(torch_compat.version, self._tensors))
        # A tensor from `inference_mode` has no version, and can change only in that mode.
        uncounted = (x for x in found if _is_strided(x) and x.is_inference() and torch.is_inference_mode_enabled())
        self._copies = [(x, x.clone()) for x in uncounted]

    def restore(self) -> bool:
        """False if more than the model's attributes has changed, which is not undone."""
        if self._versions != list(map(torch_compat.version, self._tensors)):
            return False
        self._attributes.restore()
        torch.set_rng_state(self._random)
        same = (torch.allclose(x, saved, 0, 0, equal_nan=True) for x, saved in self._copies)
        return all(same) and not self._others.changed()
