"""Sparse results out, as torch tensors in their operand's layout."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.ops.sparse.matrix import BLOCKED, BY_COLUMNS, Matrix, Pattern, Style, starts_of, unravel
from tilewright.search_space.arguments import MAX_EXTENT


@dataclass(frozen=True)
class _Frame:
    """A tensor but for its values. `places` has each element's among them, unless they are in order."""

    layout: torch.layout
    indices: tuple[torch.Tensor, ...]
    stored: tuple[int, ...]
    places: torch.Tensor | None


def to_torch(value: Any, *, private: bool = False) -> Any:
    """A `Matrix` as a tensor that shares nothing with it, or its values if they are `private` to the caller.
    Anything else stays as it is."""
    if not isinstance(value, Matrix):
        return value
    pattern, style, values = value.pattern, value.style, value.values
    frame = pattern.derived(style, lambda: _compressed(pattern, style) or _listed(pattern, style))
    if frame.places is not None:
        values = values.new_zeros(math.prod(frame.stored)).index_copy_(0, frame.places, values)
    elif not private:
        values = values.clone()
    parts: Any = *(index.clone() for index in frame.indices), values.view(frame.stored), value.shape
    if frame.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, device="cpu", is_coalesced=True, check_invariants=False)
    return torch.sparse_compressed_tensor(*parts, layout=frame.layout, device="cpu", check_invariants=False)


def _listed(pattern: Pattern, style: Style) -> _Frame:
    rank = len(pattern.shape) - style.dense_axes
    width = max(math.prod(pattern.shape[rank:]), 1)
    outer, places = _grouped(pattern.keys // width, pattern.keys % width, width)
    indices = torch.stack(unravel(outer, pattern.shape[:rank])) if rank else outer.new_empty(0, len(outer))
    return _Frame(torch.sparse_coo, (indices,), (len(outer), *pattern.shape[rank:]), places)


def _compressed(pattern: Pattern, style: Style) -> _Frame | None:
    """None if the layout cannot hold the pattern: each matrix of a batch must have equally many elements."""
    rank, (tall, wide) = len(pattern.shape) - style.dense_axes - 2, style.block
    if style.layout == torch.sparse_coo or rank < 0:
        return None
    batch, (height, width), dense = pattern.shape[:rank], pattern.shape[rank : rank + 2], pattern.shape[rank + 2 :]
    if height % tall or width % wide:
        return None
    matrices, depth = math.prod(batch), math.prod(dense)
    number, row, column, inner = unravel(pattern.keys, (matrices, height, width, depth))
    sides = [(row // tall, height // tall), (column // wide, width // wide)]
    (line, major), (other, minor) = sides[::-1] if style.layout in BY_COLUMNS else sides
    within = (row % tall * wide + column % wide) * depth + inner
    blocks, places = _grouped((number * major + line) * minor + other, within, tall * wide * depth)
    lines, others = unravel(blocks, (matrices * major, minor))
    starts = starts_of(lines.bincount(minlength=matrices * major).view(matrices, major))
    if (starts[:, -1] != (count := len(blocks) // max(matrices, 1))).any():
        return None
    index = style.index if count <= MAX_EXTENT else torch.int64
    stored = (*batch, count, *(style.block if style.layout in BLOCKED else ()), *dense)
    indices = starts.view(*batch, major + 1).to(index), others.view(*batch, count).to(index)
    return _Frame(style.layout, indices, stored, places)


def _grouped(groups: torch.Tensor, within: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The distinct groups, ascending, and each element's place if every group has `size` of them."""
    if size == 1 and (groups[1:] > groups[:-1]).all():
        return groups, None
    distinct, numbers = groups.unique(return_inverse=True)
    return distinct, numbers * size + within
