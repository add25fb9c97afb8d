"""The tensors that each family's kernel takes for its sparse operands. The schedules name them in this order."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tilewright.ops.packing import memory
from tilewright.ops.sparse.matrix import Matrix, Pattern, Style, ravel, starts_of
from tilewright.ops.sparse.storage import balanced_cuts, plain_rows, storage, widened
from tilewright.ops.tensors.linear import LinearTensors
from tilewright.search_space.cpu.blocking import ceil_div
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.sparse import (
    Pointwise,
    Sddmm,
    SparseAdd,
    SparseOperator,
    SparseSpec,
    SparseSum,
    Spgemm,
    Spmm,
)

Layout = Mapping[str, int]
Tensors = tuple[torch.Tensor, ...]

_PIECE = 2048  # values of a sum


@dataclass(frozen=True)
class Packed:
    """`pattern` and `style` are the result's, if it is sparse and the operand decides it."""

    tensors: Tensors
    pattern: Pattern | None = None
    style: Style = Style()  # noqa: RUF009 (frozen)


def packed(op: SparseOperator, matrix: Matrix, layout: Layout) -> Packed:
    """For an operator with one sparse operand."""

    def make() -> Packed:
        if isinstance(op, Spmm):
            return Packed(_spmm(op, matrix.transposed() if op.flipped else matrix, layout))
        if isinstance(op, Sddmm):
            own = storage(op, matrix.pattern, layout)
            return Packed((*own.indices, own.values(matrix), own.places), matrix.pattern, matrix.style)
        if isinstance(op, SparseSum):
            return _sum(op, matrix, layout["parts"])
        assert isinstance(op, Pointwise)
        make_indices = _dense_rows if isinstance(op, SparseAdd) else _dense_places
        indices = matrix.pattern.derived(
            (op, layout["parts"]), lambda: make_indices(op, matrix.pattern, layout["parts"])
        )
        return Packed((*indices, matrix.values), None if isinstance(op, SparseAdd) else matrix.pattern, matrix.style)

    return matrix.derived((op, *layout.items()), make)


def packed_pair(op: SparseOperator, a: Matrix, b: Matrix, parts: int) -> Tensors:
    """For an operator with two."""
    if isinstance(op, Spgemm):
        starts, columns = a.pattern.derived(plain_rows, lambda: plain_rows(a.pattern))
        other_starts, other_columns = b.pattern.derived(Spgemm, lambda: _own_columns(b.pattern, op.columns))
        work = starts_of(other_starts.diff().index_select(0, columns) + 1).index_select(0, starts)
        return balanced_cuts(work, parts).int(), starts, columns, a.values, other_starts, other_columns, b.values
    longer = max(a.pattern.keys, b.pattern.keys, key=len)
    bounds = longer.new_zeros(parts + 1)
    bounds[:-1] = longer[torch.arange(parts, device="cpu") * len(longer) // parts] if len(longer) else 0
    bounds[0], bounds[-1] = 0, math.prod(op.shape)
    return tuple(t for m in (a, b) for t in (torch.searchsorted(m.pattern.keys, bounds), m.pattern.keys, m.values))


def _own_columns(pattern: Pattern, rows: int) -> Tensors:
    return plain_rows(Pattern((rows, pattern.shape[-1]), pattern.keys))


def _spmm(op: Spmm, matrix: Matrix, layout: Layout) -> Tensors:
    if "dense" in layout:
        weight = torch.zeros(op.rows, op.columns).index_put_(matrix.pattern.rows_and_columns(), matrix.values)
        panels = {name: value for name, value in layout.items() if name != "dense"}
        tensors: Tensors = (LinearTensors(Linear(1, op.rows, op.columns)).pack({"weight": weight}, panels)["weight"],)
        stored = weight.numel()
    else:
        own = storage(op, matrix.pattern, layout)
        tensors, stored = (*own.indices, memory.duplicate(values := own.values(matrix))), len(values)
        if layout["height"] == 1:
            return tensors
    if stored == len(matrix.values):  # no padding, so nothing to fall back on
        return *tensors, *[torch.zeros(0)] * 3
    # An empty array of values would say just that, hence the spare one.
    exact = torch.nn.functional.pad(widened(matrix.values), (0, 1))
    return *tensors, *matrix.pattern.derived(plain_rows, lambda: plain_rows(matrix.pattern)), exact


def _dense_rows(op: Pointwise, pattern: Pattern, parts: int) -> Tensors:
    share = ceil_div(math.prod(op.shape[:-1]), parts) * math.prod(op.shape[-1:])
    cuts = torch.searchsorted(pattern.keys, torch.arange(parts + 1) * share)
    return cuts, torch.nn.functional.pad(pattern.keys, (0, 1), value=math.prod(op.shape))


def _dense_places(op: Pointwise, pattern: Pattern, parts: int) -> Tensors:
    coordinates = pattern.coordinates()[len(op.shape) - len(op.other) :]
    places = ravel([c * (extent > 1) for c, extent in zip(coordinates, op.other, strict=True)], op.other, pattern.keys)
    return torch.arange(parts + 1) * len(places) // parts, places


def _sum(op: SparseSum, matrix: Matrix, parts: int) -> Packed:
    sparse, kept = isinstance(op.output, SparseSpec), [axis for axis in range(matrix.ndim) if axis not in op.axes]
    ordered = matrix.permuted((*kept, *op.axes))

    def make() -> tuple[Tensors, Pattern]:
        results = ordered.pattern.keys // max(math.prod(op.shape[axis] for axis in op.axes), 1)
        keys, lengths = results.unique_consecutive(return_counts=True)
        if not sparse:
            lengths = lengths.sum(0, keepdim=True)
        counts = ceil_div(lengths, _PIECE)
        firsts = starts_of(counts)
        origins = (starts_of(lengths)[:-1] - firsts[:-1] * _PIECE).repeat_interleave(counts)
        starts = torch.nn.functional.pad(origins + torch.arange(len(origins)) * _PIECE, (0, 1), value=len(results))
        return (balanced_cuts(starts, parts), starts, firsts), Pattern(op.output.shape_at(), keys)

    indices, pattern = matrix.pattern.derived((op, parts), make)
    own, values = matrix.style, ordered.values.to(getattr(torch, op.output.dtype))
    dense_axes = own.dense_axes if op.keepdim else sum(axis >= matrix.ndim - own.dense_axes for axis in kept)
    style = own if op.keepdim and own.block == (1, 1) else Style(dense_axes=dense_axes)
    return Packed((*indices, values), pattern if sparse else None, style)
