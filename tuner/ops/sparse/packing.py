"""The tensors that each family's kernel takes for its sparse operands. The schedules name them in this order."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from tilewright.ops.packing import memory, panels
from tilewright.ops.sparse.matrix import Matrix, Pattern, Style, ravel, starts_of
from tilewright.ops.sparse.storage import balanced_cuts, plain_rows, storage, widened
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.layouts.base import Parts, Segments
from tilewright.search_space.layouts.panels import Panels
from tilewright.search_space.operators.sparse import (
    Pointwise,
    Sddmm,
    SparseSpec,
    SparseSum,
    Spgemm,
    Spmm,
)

Tensors = tuple[torch.Tensor, ...]

_PIECE = 2048  # values of a sum


@dataclass(frozen=True)
class PackedMatrix:
    """`pattern` and `style` are the result's, if it is sparse and the operand decides it."""

    tensors: Tensors
    pattern: Pattern | None = None
    style: Style = Style()  # noqa: RUF009 (frozen)


def spmm(op: Spmm, layout: Panels | Segments, matrix: Matrix) -> PackedMatrix:
    matrix = matrix.transposed() if op.flipped else matrix
    if isinstance(layout, Panels):
        weight = torch.zeros(op.rows, op.columns).index_put_(matrix.pattern.rows_and_columns(), matrix.values)
        tensors: Tensors = (panels.pack({"weight": weight.flatten()}, layout),)
        stored = weight.numel()
    else:
        own = storage(op, matrix.pattern, layout)
        tensors, stored = (*own.indices, memory.duplicate(values := own.values(matrix))), len(values)
        if layout.height == 1:
            return PackedMatrix(tensors)
    if stored == len(matrix.values):  # no padding, so nothing to fall back on
        return PackedMatrix((*tensors, *[torch.zeros(0)] * 3))
    # An empty array of values would say just that, hence the spare one.
    exact = torch.nn.functional.pad(widened(matrix.values), (0, 1))
    return PackedMatrix((*tensors, *matrix.pattern.derived(plain_rows, lambda: plain_rows(matrix.pattern)), exact))


def sddmm(op: Sddmm, layout: Segments, matrix: Matrix) -> PackedMatrix:
    own = storage(op, matrix.pattern, layout)
    return PackedMatrix((*own.indices, own.values(matrix), own.places), matrix.pattern, matrix.style)


def spgemm(op: Spgemm, layout: Parts, a: Matrix, b: Matrix) -> PackedMatrix:
    starts, columns = a.pattern.derived(plain_rows, lambda: plain_rows(a.pattern))
    other_starts, other_columns = b.pattern.derived(
        Spgemm, lambda: plain_rows(Pattern((op.columns, b.shape[-1]), b.pattern.keys))
    )
    work = starts_of(other_starts.diff().index_select(0, columns) + 1).index_select(0, starts)
    return PackedMatrix(
        (balanced_cuts(work, layout.parts).int(), starts, columns, a.values, other_starts, other_columns, b.values)
    )


def add(op: Pointwise, layout: Parts, a: Matrix, b: Matrix | None = None) -> PackedMatrix:
    def make() -> Tensors:
        share = ceil_div(math.prod(op.shape[:-1]), layout.parts) * math.prod(op.shape[-1:])
        cuts = torch.searchsorted(a.pattern.keys, torch.arange(layout.parts + 1) * share)
        return cuts, torch.nn.functional.pad(a.pattern.keys, (0, 1), value=math.prod(op.shape))

    return (
        PackedMatrix((*a.pattern.derived((op, layout), make), a.values))
        if b is None
        else _paired(op, layout.parts, a, b)
    )


def multiply(op: Pointwise, layout: Parts, a: Matrix, b: Matrix | None = None) -> PackedMatrix:
    def make() -> Tensors:
        coordinates = zip(a.pattern.coordinates()[len(op.shape) - len(op.other) :], op.other, strict=True)
        places = ravel([c * (extent > 1) for c, extent in coordinates], op.other, a.pattern.keys)
        return torch.arange(layout.parts + 1) * len(places) // layout.parts, places

    if b is not None:
        return _paired(op, layout.parts, a, b)
    return PackedMatrix((*a.pattern.derived((op, layout), make), a.values), a.pattern, a.style)


def _paired(op: Pointwise, parts: int, a: Matrix, b: Matrix) -> PackedMatrix:
    longer = max(a.pattern.keys, b.pattern.keys, key=len)
    bounds = longer.new_zeros(parts + 1)
    bounds[:-1] = longer[torch.arange(parts, device="cpu") * len(longer) // parts] if len(longer) else 0
    bounds[0], bounds[-1] = 0, math.prod(op.shape)
    return PackedMatrix(
        tuple(t for m in (a, b) for t in (torch.searchsorted(m.pattern.keys, bounds), m.pattern.keys, m.values))
    )


def summed(op: SparseSum, layout: Parts, matrix: Matrix) -> PackedMatrix:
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
        return (balanced_cuts(starts, layout.parts), starts, firsts), Pattern(op.output.shape_at(), keys)

    indices, pattern = matrix.pattern.derived((op, layout), make)
    own, values = matrix.style, ordered.values.to(getattr(torch, op.output.dtype))
    dense_axes = own.dense_axes if op.keepdim else sum(axis >= matrix.ndim - own.dense_axes for axis in kept)
    style = own if op.keepdim and own.block == (1, 1) else Style(dense_axes=dense_axes)
    return PackedMatrix((*indices, values), pattern if sparse else None, style)
