"""This module packs sparse operands into the tensors that each family's kernel takes, in the schedule's order."""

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

# A long sum is split into pieces of this many values, which threads can share out.
_PIECE = 2048


@dataclass(frozen=True)
class PackedMatrix:
    """The packed sparse operands of one kernel.

    Attributes:
        tensors: The arguments that the kernel takes for them.
        pattern: The result's pattern, if the result is sparse and the operands decide it.
        style: The style in which such a result is returned.
    """

    tensors: Tensors
    pattern: Pattern | None = None
    style: Style = Style()  # noqa: RUF009 (frozen)


def spmm(op: Spmm, layout: Panels | Segments, matrix: Matrix) -> PackedMatrix:
    """Pack a matrix into dense panels or into segments.

    Panels and blocks are padded with zeros, which would turn an infinity in x into a NaN. So they are followed by the
    matrix in CSR form, on which the kernel can fall back.
    """
    matrix = matrix.transposed() if op.flipped else matrix
    if isinstance(layout, Panels):
        weight = torch.zeros(op.rows, op.columns).index_put_(matrix.pattern.rows_and_columns(), matrix.values)
        tensors: Tensors = (panels.pack({"weight": weight.flatten()}, layout),)
        stored = weight.numel()
    else:
        packed = storage(op, matrix.pattern, layout)
        values = packed.values(matrix)
        tensors, stored = (*packed.indices, memory.duplicate(values)), len(values)
        if layout.height == 1:
            return PackedMatrix(tensors)
    if stored == len(matrix.values):  # no padding, so nothing to fall back on
        return PackedMatrix((*tensors, *[torch.zeros(0)] * 3))
    # An empty array of values would mean that there is no fallback, so one spare value is added.
    exact = torch.nn.functional.pad(widened(matrix.values), (0, 1))
    return PackedMatrix((*tensors, *matrix.pattern.derived(plain_rows, lambda: plain_rows(matrix.pattern)), exact))


def sddmm(op: Sddmm, layout: Segments, matrix: Matrix) -> PackedMatrix:
    """Pack the sampling matrix into segments, with the offset at which each one's results are written."""
    packed = storage(op, matrix.pattern, layout)
    return PackedMatrix((*packed.indices, packed.values(matrix), packed.pattern_offsets), matrix.pattern, matrix.style)


def spgemm(op: Spgemm, layout: Parts, a: Matrix, b: Matrix) -> PackedMatrix:
    """Pack both matrices in CSR form, and split a's rows into parts with equally many multiplications."""
    starts, columns = a.pattern.derived(plain_rows, lambda: plain_rows(a.pattern))
    other_starts, other_columns = b.pattern.derived(
        Spgemm, lambda: plain_rows(Pattern((op.columns, b.shape[-1]), b.pattern.keys))
    )
    work = starts_of(other_starts.diff().index_select(0, columns) + 1).index_select(0, starts)
    return PackedMatrix(
        (balanced_cuts(work, layout.parts).int(), starts, columns, a.values, other_starts, other_columns, b.values)
    )


def add(op: Pointwise, layout: Parts, a: Matrix, b: Matrix | None = None) -> PackedMatrix:
    """Pack the operands of a sum. If `b` is None, the other operand is dense, and each part gets equally many rows."""

    def make() -> Tensors:
        share = ceil_div(math.prod(op.shape[:-1]), layout.parts) * math.prod(op.shape[-1:])
        cuts = torch.searchsorted(a.pattern.keys, torch.arange(layout.parts + 1) * share)
        return cuts, torch.nn.functional.pad(a.pattern.keys, (0, 1), value=math.prod(op.shape))

    if b is not None:
        return _paired(op, layout.parts, a, b)
    return PackedMatrix((*a.pattern.derived((op, layout), make), a.values))


def multiply(op: Pointwise, layout: Parts, a: Matrix, b: Matrix | None = None) -> PackedMatrix:
    """Pack the operands of an elementwise product.

    If `b` is None, the other operand is dense, and each element of `a` gets the offset at which it reads that.
    """

    def make() -> Tensors:
        coordinates = zip(a.pattern.coordinates()[len(op.shape) - len(op.other) :], op.other, strict=True)
        indices = [index if extent > 1 else torch.zeros_like(index) for index, extent in coordinates]
        offsets = ravel(indices, op.other, a.pattern.keys)
        return torch.arange(layout.parts + 1) * len(offsets) // layout.parts, offsets

    if b is not None:
        return _paired(op, layout.parts, a, b)
    return PackedMatrix((*a.pattern.derived((op, layout), make), a.values), a.pattern, a.style)


def _paired(op: Pointwise, parts: int, a: Matrix, b: Matrix) -> PackedMatrix:
    """Pack two sparse operands, and cut both at the same keys, so that each part can merge its share alone."""
    longer = max(a.pattern.keys, b.pattern.keys, key=len)
    bounds = longer.new_zeros(parts + 1)
    bounds[:-1] = longer[torch.arange(parts, device="cpu") * len(longer) // parts] if len(longer) else 0
    bounds[0], bounds[-1] = 0, math.prod(op.shape)
    tensors: list[torch.Tensor] = []
    for matrix in (a, b):
        tensors += [torch.searchsorted(matrix.pattern.keys, bounds), matrix.pattern.keys, matrix.values]
    return PackedMatrix(tuple(tensors))


def summed(op: SparseSum, layout: Parts, matrix: Matrix) -> PackedMatrix:
    """Order the values so that the terms of each result are adjacent, and split long sums into pieces."""
    sparse, kept = isinstance(op.output, SparseSpec), [axis for axis in range(matrix.ndim) if axis not in op.axes]
    ordered = matrix.permuted((*kept, *op.axes))

    def make() -> tuple[Tensors, Pattern]:
        """Return the index tensors and the result's pattern.

        The tensors are the cuts between parts, the start of each piece, and the first piece of each result.
        """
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
    source_style, values = matrix.style, ordered.values.to(getattr(torch, op.output.dtype))
    dense_axes = (
        source_style.dense_axes if op.keepdim else sum(axis >= matrix.ndim - source_style.dense_axes for axis in kept)
    )
    style = source_style if op.keepdim and source_style.block == (1, 1) else Style(dense_axes=dense_axes)
    return PackedMatrix((*indices, values), pattern if sparse else None, style)
