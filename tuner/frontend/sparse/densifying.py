"""Eager, but an operator that torch lacks for a sparse tensor runs on a dense copy."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.ops.sparse.reading import is_sparse
from tilewright.torch_compat import pytree


class Densifying(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **kwargs or {})
        except (RuntimeError, TypeError):  # NotImplementedError is a RuntimeError
            sparse = {id(x): x for x in pytree.tree_leaves((args, kwargs)) if is_sparse(x)}
            if not sparse:
                raise
        dense = {key: x.to_dense() for key, x in sparse.items()}
        own_args, own_kwargs = pytree.tree_map_only(torch.Tensor, lambda x: dense.get(id(x), x), (args, kwargs or {}))
        name = getattr(function, "__name__", str(function))
        try:
            result = function(*own_args, **own_kwargs)
        except NotImplementedError as error:
            raise InputError(f"torch runs {name} neither on these sparse tensors nor on dense copies") from error
        for key, x in sparse.items():
            if not torch.allclose(dense[key], x.to_dense(), 0, 0, equal_nan=True):
                _write(x, dense[key])
        return next((sparse[key] for key, x in dense.items() if x is result and name.endswith("_")), result)


def _write(sparse: torch.Tensor, dense: torch.Tensor) -> None:
    """The operator changed the copy in place, so the tensor takes the change, in its own layout."""
    blocked = sparse.layout in (torch.sparse_bsr, torch.sparse_bsc)
    first = sparse.ndim - sparse.dense_dim() - 1  # the values have the batch's axes, one for the blocks, and theirs
    block = tuple(sparse.values().shape[first : first + 2]) if blocked else None
    changed = dense.to_sparse(layout=sparse.layout, blocksize=block, dense_dim=sparse.dense_dim())
    (sparse if sparse.is_sparse else sparse.resize_as_sparse_(changed)).copy_(changed)
