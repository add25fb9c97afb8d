"""Callers' sparse tensors in. torch checks no index by default, so everything is checked here, on private copies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.packing.memory import same_bytes
from tilewright.ops.sparse.matrix import BLOCKED, BY_COLUMNS, Matrix, Pattern, Style, ravel
from tilewright.search_space.arguments import MAX_EXTENT
from tilewright.search_space.operators.sparse import MOST_ELEMENTS

_DENSE_LAYOUTS = (torch.strided, torch.jagged, torch_compat.mkldnn_layout)


def is_sparse(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout not in _DENSE_LAYOUTS


def read(value: Any, name: str) -> Matrix:
    return Reader(name)(value)


class Reader:
    """Reads one operand again and again. It compares each tensor with the last, byte by byte, since torch does not
    count changes to the arrays that a sparse tensor was made from."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._last: tuple[Any, list[torch.Tensor], torch.Tensor | None, torch.Tensor, Matrix] | None = None

    def __call__(self, value: Any) -> Matrix:
        if isinstance(value, Matrix):
            return value
        tensor, last = _tensor(value, self._name), self._last
        *indices, values = (part.resolve_conj().resolve_neg().contiguous() for part in parts(tensor))
        form = tensor.layout, tensor.shape, values.shape
        if last and last[0] == form and all(map(same_bytes, last[1], indices)):
            if same_bytes(last[3], values):
                return last[4]
            indices, places, pattern, style = last[1], last[2], last[4].pattern, last[4].style
        else:
            indices = [index.clone() for index in indices]
            with torch.device("cpu"):
                pattern, places, style = _pattern(tensor, indices, values.shape, self._name)
        merged = (values := values.clone()).view(-1)
        if places is not None:
            merged = merged.new_zeros(len(pattern.keys)).index_add_(0, places, merged)
        self._last = form, indices, places, values, (matrix := Matrix(pattern, merged, style))
        return matrix


def from_scipy(matrix: Any, name: str) -> torch.Tensor:
    try:
        matrix = matrix.copy()
        if hasattr(matrix, "check_format"):  # its conversions trust the indices
            matrix.check_format(full_check=True)
        listed = matrix.tocoo()
        indices = torch.stack([torch.from_numpy(axis).long() for axis in listed.coords])
        values = torch.from_numpy(listed.data.astype(listed.dtype.newbyteorder("=")))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a valid sparse matrix: {error}") from None
    return torch.sparse_coo_tensor(indices, values, listed.shape, check_invariants=False)


def _tensor(value: Any, name: str) -> torch.Tensor:
    if hasattr(value, "tocoo"):
        return from_scipy(value, name)
    if not is_sparse(value):
        kind = "dense tensor; call its to_sparse()" if isinstance(value, torch.Tensor) else type(value).__name__
        raise InputError(f"{name} must be a sparse tensor of torch or SciPy, not a {kind}")
    tensor: torch.Tensor = value
    if not tensor.is_cpu:
        raise InputError(f"{name} is on {tensor.device}, but the kernel runs on the CPU")
    return tensor.detach() if tensor.requires_grad else tensor


def parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the dense tensors that a sparse one stores: its indices, and then its values."""
    if tensor.is_sparse:
        return torch_compat.coo_indices(tensor), torch_compat.coo_values(tensor)
    if tensor.layout in BY_COLUMNS:
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return tensor.crow_indices(), tensor.col_indices(), tensor.values()


def _pattern(
    tensor: torch.Tensor, indices: Sequence[torch.Tensor], stored: Sequence[int], name: str
) -> tuple[Pattern, torch.Tensor | None, Style]:
    """Also each stored value's place in the pattern, unless they are in order already."""
    try:
        if any(index.dtype not in (torch.int32, torch.int64) for index in indices):
            raise InputError("its indices must be int32 or int64")
        if math.prod(stored) > MAX_EXTENT or math.prod(tensor.shape) > MOST_ELEMENTS:
            raise InputError(f"it may store at most {MAX_EXTENT} elements, of at most {MOST_ELEMENTS}")
        keys, style = (_listed if tensor.is_sparse else _compressed)(tensor, indices, tuple(stored))
    except InputError as error:
        raise InputError(f"{name} is not a valid sparse tensor of shape {tuple(tensor.shape)}: {error}") from None
    if (width := math.prod(tensor.shape[tensor.ndim - style.dense_axes :])) != 1:
        keys = keys.unsqueeze(-1) * width + torch.arange(width)
    keys, places = keys.flatten(), None
    if not (keys[1:] > keys[:-1]).all():
        keys, places = keys.unique(return_inverse=True)
    return Pattern(tensor.shape, keys), places, style


def _listed(tensor: torch.Tensor, parts: Sequence[torch.Tensor], stored: tuple[int, ...]) -> tuple[torch.Tensor, Style]:
    (indices,) = parts
    rank, count = indices.shape
    if stored != (count, *tensor.shape[rank:]):
        raise InputError(f"it has {count} positions, but values of shape {stored}")
    for axis, index in enumerate(indices):
        _check_range(index, tensor.shape[axis], f"an index on axis {axis}")
    keys = ravel(list(indices), tensor.shape[:rank], indices.new_empty(count))
    return keys, Style(dense_axes=tensor.ndim - rank)


def _compressed(
    tensor: torch.Tensor, parts: Sequence[torch.Tensor], stored: tuple[int, ...]
) -> tuple[torch.Tensor, Style]:
    starts, others = (part.long() for part in parts)
    rank, blocked, by_columns = starts.ndim - 1, tensor.layout in BLOCKED, tensor.layout in BY_COLUMNS
    if rank < 0 or others.ndim != starts.ndim or tensor.ndim < rank + 2 or len(stored) < rank + 1 + 2 * blocked:
        raise InputError("its arrays have the wrong number of axes")
    batch, (height, width), dense = tensor.shape[:rank], tensor.shape[rank : rank + 2], tensor.shape[rank + 2 :]
    count, block = others.shape[-1], (stored[rank + 1], stored[rank + 2]) if blocked else (1, 1)
    if 0 in block or height % block[0] or width % block[1]:
        raise InputError(f"blocks of {block} do not tile it")
    major, minor = (width // block[1], height // block[0])[:: 1 if by_columns else -1]
    if starts.shape != (*batch, major + 1):
        raise InputError(f"its compressed indices must have shape {(*batch, major + 1)}, not {tuple(starts.shape)}")
    if others.shape[:-1] != batch or stored != (*batch, count, *(block if blocked else ()), *dense):
        raise InputError(f"it has indices of shape {tuple(others.shape)}, but values of shape {stored}")
    _check_range(starts, count + 1, "a compressed index")
    if starts[..., 0].any() or (starts[..., -1] != count).any() or ((lengths := starts.diff()) < 0).any():
        raise InputError(f"its compressed indices must rise from 0 to the {count} stored elements")
    _check_range(others, minor, "a row index" if by_columns else "a column index")

    lines, others = torch.repeat_interleave(lengths.flatten()), others.flatten()  # lines count through the batch
    if by_columns:
        rows, columns = lines // max(major, 1) * minor + others, lines % max(major, 1)
    else:
        rows, columns = lines, others
    keys = rows * (block[0] * width) + columns * block[1]
    if blocked:
        keys = keys.view(-1, 1, 1) + (torch.arange(block[0]).unsqueeze(1) * width + torch.arange(block[1]))
    return keys, Style(tensor.layout, block, len(dense), parts[0].dtype)


def _check_range(indices: torch.Tensor, extent: int, what: str) -> None:
    for extreme in map(int, indices.aminmax()) if indices.numel() else ():
        if not 0 <= extreme < extent:
            raise InputError(f"{what} is {extreme}, and must be at least 0 and below {extent}")
