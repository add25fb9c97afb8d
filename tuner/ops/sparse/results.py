"""This module returns sparse results as torch tensors, in the layout of the operand that they came from."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeVar, overload

import torch

from tilewright.ops.sparse.matrix import BLOCKED, BY_COLUMNS, Matrix, Pattern, Style, starts_of, unravel
from tilewright.search_space.arguments import MAX_EXTENT

_Other = TypeVar("_Other")


@dataclass(frozen=True)
class _Frame:
    """A frame is everything that a sparse tensor of torch consists of, except its values.

    Attributes:
        indices: The index tensors, in the order in which torch's constructor takes them.
        stored: The shape of the values.
        positions: The position of each element of the pattern among the values, or None if they are in order.
    """

    layout: torch.layout
    indices: tuple[torch.Tensor, ...]
    stored: tuple[int, ...]
    positions: torch.Tensor | None


@overload
def to_torch(value: Matrix, *, private: bool = False) -> torch.Tensor: ...
@overload
def to_torch(value: _Other, *, private: bool = False) -> _Other: ...
def to_torch(value: object, *, private: bool = False) -> object:
    """Convert a `Matrix` to a sparse tensor of torch, and return anything else as it is.

    The tensor shares no memory with the matrix, except that it takes over values that are `private` to the caller.
    """
    if not isinstance(value, Matrix):
        return value
    pattern, style, values = value.pattern, value.style, value.values
    frame = pattern.derived(style, lambda: _compressed_frame(pattern, style) or _coo_frame(pattern, style))
    if frame.positions is not None:
        values = values.new_zeros(math.prod(frame.stored)).index_copy_(0, frame.positions, values)
    elif not private:
        values = values.clone()
    indices, values = [index.clone() for index in frame.indices], values.view(frame.stored)
    if frame.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            indices[0], values, value.shape, device="cpu", is_coalesced=True, check_invariants=False
        )
    return torch.sparse_compressed_tensor(
        indices[0], indices[1], values, value.shape, layout=frame.layout, device="cpu", check_invariants=False
    )


def _coo_frame(pattern: Pattern, style: Style) -> _Frame:
    """Return the indices of a pattern in COO form, in which the last `style.dense_axes` axes are dense."""
    rank = len(pattern.shape) - style.dense_axes
    width = max(math.prod(pattern.shape[rank:]), 1)
    outer, positions = _grouped(pattern.keys // width, pattern.keys % width, width)
    indices = torch.stack(unravel(outer, pattern.shape[:rank])) if rank else outer.new_empty(0, len(outer))
    return _Frame(torch.sparse_coo, (indices,), (len(outer), *pattern.shape[rank:]), positions)


def _compressed_frame(pattern: Pattern, style: Style) -> _Frame | None:
    """Return the frame in the style's compressed layout, or None if that layout cannot hold the pattern.

    Its blocks must tile the matrix, and each matrix of a batch must have equally many.
    """
    rank, (block_height, block_width) = len(pattern.shape) - style.dense_axes - 2, style.block
    if style.layout == torch.sparse_coo or rank < 0:
        return None
    batch, (height, width), dense = pattern.shape[:rank], pattern.shape[rank : rank + 2], pattern.shape[rank + 2 :]
    if height % block_height or width % block_width:
        return None
    matrices, depth = math.prod(batch), math.prod(dense)
    matrix, row, column, inner = unravel(pattern.keys, (matrices, height, width, depth))
    sides = [(row // block_height, height // block_height), (column // block_width, width // block_width)]
    (line, major), (minor_index, minor) = sides[::-1] if style.layout in BY_COLUMNS else sides
    within = (row % block_height * block_width + column % block_width) * depth + inner
    blocks, positions = _grouped(
        (matrix * major + line) * minor + minor_index, within, block_height * block_width * depth
    )
    lines, minor_indices = unravel(blocks, (matrices * major, minor))
    starts = starts_of(lines.bincount(minlength=matrices * major).view(matrices, major))
    count = len(blocks) // max(matrices, 1)
    if (starts[:, -1] != count).any():
        return None
    index = style.index if count <= MAX_EXTENT else torch.int64
    stored = (*batch, count, *(style.block if style.layout in BLOCKED else ()), *dense)
    indices = starts.view(*batch, major + 1).to(index), minor_indices.view(*batch, count).to(index)
    return _Frame(style.layout, indices, stored, positions)


def _grouped(groups: torch.Tensor, within: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the distinct groups in ascending order, and each element's position if every group stores `size` values.

    The positions are None if the elements are in that order already.
    """
    if size == 1 and (groups[1:] > groups[:-1]).all():
        return groups, None
    distinct, numbers = groups.unique(return_inverse=True)
    return distinct, numbers * size + within
