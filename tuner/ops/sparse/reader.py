"""This module reads a caller's sparse tensors into a `Matrix`.

torch checks no index by default, so everything is checked here, on private copies.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.packing.memory import same_bytes
from tilewright.ops.sparse.matrix import BLOCKED, BY_COLUMNS, Matrix, Pattern, Style, ravel
from tilewright.search_space.arguments import MAX_EXTENT
from tilewright.search_space.operators.sparse import MOST_ELEMENTS

_DENSE_LAYOUTS = (torch.strided, torch.jagged, torch_compat.mkldnn_layout)


def is_sparse(value: object) -> bool:
    """Return whether a value is a torch tensor of a sparse layout."""
    return isinstance(value, torch.Tensor) and value.layout not in _DENSE_LAYOUTS


def read(value: object, name: str) -> Matrix:
    """Validate a sparse tensor of torch or SciPy, and copy it into a `Matrix`. `name` is used in error messages."""
    return Reader(name)(value)


class _LastRead(NamedTuple):
    """Private copies of the tensor that a `Reader` read last, and what was made of them."""

    form: tuple[torch.layout, torch.Size, torch.Size]  # the layout, the shape, and the shape of the values
    indices: list[torch.Tensor]
    values: torch.Tensor
    positions: torch.Tensor | None  # as `_pattern` returns them
    matrix: Matrix


class Reader:
    """A reader of one operand over many calls, which reuses the pattern or the whole matrix if it has not changed.

    It compares each tensor with the last, byte by byte, since torch does not count changes to the arrays that a sparse
    tensor was made from.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._last: _LastRead | None = None

    def __call__(self, value: object) -> Matrix:
        """Return a sparse tensor as a `Matrix`. The last call's pattern is reused if the indices are the same."""
        if isinstance(value, Matrix):
            return value
        tensor, last = _tensor(value, self._name), self._last
        *indices, values = (part.resolve_conj().resolve_neg().contiguous() for part in parts(tensor))
        form = tensor.layout, tensor.shape, values.shape
        if last and last.form == form and all(map(same_bytes, last.indices, indices)):
            if same_bytes(last.values, values):
                return last.matrix
            indices, positions, pattern, style = last.indices, last.positions, last.matrix.pattern, last.matrix.style
        else:
            indices = [index.clone() for index in indices]
            with torch.device("cpu"):
                pattern, positions, style = _pattern(tensor, indices, values.shape, self._name)
        values = values.clone()
        merged = values.view(-1)
        if positions is not None:  # sort the values, and add up duplicates
            merged = merged.new_zeros(len(pattern.keys)).index_add_(0, positions, merged)
        matrix = Matrix(pattern, merged, style)
        self._last = _LastRead(form, indices, values, positions, matrix)
        return matrix


def from_scipy(matrix: Any, name: str) -> torch.Tensor:
    """Copy a sparse matrix of SciPy into a COO tensor of torch."""
    try:
        matrix = matrix.copy()
        if hasattr(matrix, "check_format"):  # its conversions trust the indices
            matrix.check_format(full_check=True)
        coo = matrix.tocoo()
        indices = torch.stack([torch.from_numpy(axis).long() for axis in coo.coords])
        values = torch.from_numpy(coo.data.astype(coo.dtype.newbyteorder("=")))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a valid sparse matrix: {error}") from None
    return torch.sparse_coo_tensor(indices, values, coo.shape, check_invariants=False)


def _tensor(value: object, name: str) -> torch.Tensor:
    """Return a caller's operand as a sparse CPU tensor of torch."""
    if hasattr(value, "tocoo"):
        return from_scipy(value, name)
    if not isinstance(value, torch.Tensor) or not is_sparse(value):
        kind = "dense tensor; call its to_sparse()" if isinstance(value, torch.Tensor) else type(value).__name__
        raise InputError(f"{name} must be a sparse tensor of torch or SciPy, not a {kind}")
    if not value.is_cpu:
        raise InputError(f"{name} is on {value.device}, but the kernel runs on the CPU")
    return value.detach() if value.requires_grad else value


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
    """Validate a tensor's indices, and return its pattern, the positions of its values in that, and its style.

    `stored` is the shape of the values. The positions are None if the values are in the pattern's order already.
    """
    try:
        if any(index.dtype not in (torch.int32, torch.int64) for index in indices):
            raise InputError("its indices must be int32 or int64")
        if math.prod(stored) > MAX_EXTENT or math.prod(tensor.shape) > MOST_ELEMENTS:
            raise InputError(f"it may store at most {MAX_EXTENT} elements, of at most {MOST_ELEMENTS}")
        keys, style = (_coo_keys if tensor.is_sparse else _compressed_keys)(tensor, indices, tuple(stored))
    except InputError as error:
        raise InputError(f"{name} is not a valid sparse tensor of shape {tuple(tensor.shape)}: {error}") from None
    if (width := math.prod(tensor.shape[tensor.ndim - style.dense_axes :])) != 1:
        keys = keys.unsqueeze(-1) * width + torch.arange(width)
    keys, positions = keys.flatten(), None
    if not (keys[1:] > keys[:-1]).all():
        keys, positions = keys.unique(return_inverse=True)
    return Pattern(tensor.shape, keys), positions, style


def _coo_keys(
    tensor: torch.Tensor, parts: Sequence[torch.Tensor], stored: tuple[int, ...]
) -> tuple[torch.Tensor, Style]:
    """Validate the indices of a COO tensor, and return its keys over the sparse axes and its style."""
    (indices,) = parts
    rank, count = indices.shape
    if stored != (count, *tensor.shape[rank:]):
        raise InputError(f"it has {count} positions, but values of shape {stored}")
    for axis, index in enumerate(indices):
        _check_range(index, tensor.shape[axis], f"an index on axis {axis}")
    keys = ravel(list(indices), tensor.shape[:rank], indices.new_empty(count))
    return keys, Style(dense_axes=tensor.ndim - rank)


def _compressed_keys(
    tensor: torch.Tensor, parts: Sequence[torch.Tensor], stored: tuple[int, ...]
) -> tuple[torch.Tensor, Style]:
    """Validate the indices of a CSR, CSC, BSR or BSC tensor, and return its keys and its style."""
    starts, minor_indices = (part.long() for part in parts)
    batch_rank, blocked, by_columns = starts.ndim - 1, tensor.layout in BLOCKED, tensor.layout in BY_COLUMNS
    least_value_axes = batch_rank + (3 if blocked else 1)
    if (
        batch_rank < 0
        or minor_indices.ndim != starts.ndim
        or tensor.ndim < batch_rank + 2
        or len(stored) < least_value_axes
    ):
        raise InputError("its arrays have the wrong number of axes")
    batch, (height, width), dense = (
        tensor.shape[:batch_rank],
        tensor.shape[batch_rank : batch_rank + 2],
        tensor.shape[batch_rank + 2 :],
    )
    count, block = minor_indices.shape[-1], (stored[batch_rank + 1], stored[batch_rank + 2]) if blocked else (1, 1)
    if 0 in block or height % block[0] or width % block[1]:
        raise InputError(f"blocks of {block} do not tile it")
    block_rows, block_columns = height // block[0], width // block[1]
    major, minor = (block_columns, block_rows) if by_columns else (block_rows, block_columns)
    if starts.shape != (*batch, major + 1):
        raise InputError(f"its compressed indices must have shape {(*batch, major + 1)}, not {tuple(starts.shape)}")
    if minor_indices.shape[:-1] != batch or stored != (*batch, count, *(block if blocked else ()), *dense):
        raise InputError(f"it has indices of shape {tuple(minor_indices.shape)}, but values of shape {stored}")
    _check_range(starts, count + 1, "a compressed index")
    if starts[..., 0].any() or (starts[..., -1] != count).any() or ((lengths := starts.diff()) < 0).any():
        raise InputError(f"its compressed indices must rise from 0 to the {count} stored elements")
    _check_range(minor_indices, minor, "a row index" if by_columns else "a column index")

    lines, minor_indices = (
        torch.repeat_interleave(lengths.flatten()),
        minor_indices.flatten(),
    )  # lines count through the batch
    if by_columns:
        rows, columns = lines // max(major, 1) * minor + minor_indices, lines % max(major, 1)
    else:
        rows, columns = lines, minor_indices
    keys = rows * (block[0] * width) + columns * block[1]
    if blocked:
        keys = keys.view(-1, 1, 1) + (torch.arange(block[0]).unsqueeze(1) * width + torch.arange(block[1]))
    return keys, Style(tensor.layout, block, len(dense), parts[0].dtype)


def _check_range(indices: torch.Tensor, extent: int, what: str) -> None:
    for extreme in map(int, indices.aminmax()) if indices.numel() else ():
        if not 0 <= extreme < extent:
            raise InputError(f"{what} is {extreme}, and must be at least 0 and below {extent}")
