"""This module lays out a sparse matrix in segments, for the kernels of the products.

Rows are grouped into blocks, blocks into bands, and bands into parts with equally many non-zeros. A band is a list
of segments, each the stored columns of one block within one range of columns.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from tilewright.ops.sparse.matrix import Matrix, Pattern, starts_of
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.layouts.base import Segments
from tilewright.search_space.operators.sparse import SHORT_COLUMNS, SparseProduct

# Kernels prefetch for columns up to this far past the last.
_READ_AHEAD = 128
# A row costs as much as this many non-zeros.
_ROW_COST = 3


@dataclass(frozen=True)
class Storage:
    """The index tensors of a pattern in the `Segments` layout.

    Attributes:
        indices: The kernel's first tensors: parts, bands, firsts, starts, rows and columns.
        sources: The position in the pattern of each stored value, or the pattern's length for a zero of padding. It is
            None if the values are in the pattern's order.
        pattern_offsets: The position in the pattern at which each segment starts, if blocks are single rows.
    """

    indices: tuple[torch.Tensor, ...]
    sources: torch.Tensor | None
    pattern_offsets: torch.Tensor

    def values(self, matrix: Matrix) -> torch.Tensor:
        """Return a matrix's values in the order in which the kernel reads them."""
        values = widened(matrix.values)
        if self.sources is None:
            return values
        padded = len(self.sources) > len(values)
        return (torch.cat([values, values.new_zeros(1)]) if padded else values).index_select(0, self.sources)


def widened(values: torch.Tensor) -> torch.Tensor:
    """Convert halves to float32, and leave other dtypes as they are."""
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values


def storage(op: SparseProduct, pattern: Pattern, layout: Segments) -> Storage:
    """Return a pattern's storage in this layout, which is computed only once."""
    return pattern.derived((Storage, layout), lambda: _storage(op, pattern, **vars(layout)))


def plain_rows(pattern: Pattern) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a pattern in CSR form: the offset at which each row starts, and the column of each element."""
    rows, columns = pattern.rows_and_columns()
    return starts_of(rows.bincount(minlength=math.prod(pattern.shape[:-1]))).int(), columns.int()


def balanced_cuts(work: torch.Tensor, parts: int) -> torch.Tensor:
    """Split items into parts with equal work, and return each part's first item, followed by the end.

    `work` has the total work before each item, followed by the total of all.
    """
    cuts = torch.searchsorted(work, torch.arange(parts + 1) * work[-1] // parts)
    cuts[-1] = len(work) - 1
    return cuts


def _storage(
    op: SparseProduct, pattern: Pattern, parts: int, height: int, block_k: int, sort: int, band: int, granule: int
) -> Storage:
    """Compute a pattern's index tensors. The arguments after `pattern` are the fields of `Segments`.

    schedules/cpu/sparse/rows.py says what each tensor holds.
    """
    rows, columns = pattern.rows_and_columns()
    block_count, sources = ceil_div(op.rows, height), None
    # From here on, a row is a block of rows, which stores each column that any of its rows has.
    if height > 1:
        blocks, numbers = (rows // height * op.columns + columns).unique(return_inverse=True)
        sources = torch.full((len(blocks), height), len(rows))
        sources[numbers, rows % height] = torch.arange(len(rows))
        rows, columns = blocks // max(op.columns, 1), blocks % max(op.columns, 1)
    lengths = rows.bincount(minlength=block_count)
    cuts = balanced_cuts(starts_of(lengths + _ROW_COST), parts)
    cuts[:-1] = ((cuts[:-1] + granule // 2) // granule * granule).clamp_(max=block_count)
    bands = torch.cat([cuts, torch.arange(0, block_count, band)]).unique()

    ranges, segment_rows, range_of = 1, torch.arange(block_count), torch.zeros(())
    if block_k:
        ranges = max(ceil_div(op.columns, block_k), 1)
        segments, lengths = (rows * ranges + columns // block_k).unique_consecutive(return_counts=True)
        segment_rows, range_of = segments // ranges, segments % ranges
    del rows
    pattern_offsets, band_of = starts_of(lengths), torch.searchsorted(bands, segment_rows, right=True) - 1
    starts = pattern_offsets
    if sort or block_k:
        # The CPU predicts where loops end when equally long segments follow each other.
        order = lengths.argsort(stable=True) if sort else torch.arange(len(segment_rows))
        order = order[(band_of * ranges + range_of.long())[order].argsort(stable=True)]
        segment_rows, lengths, pattern_offsets = segment_rows[order], lengths[order], pattern_offsets[order]
        starts = starts_of(lengths)
        old_positions = (pattern_offsets - starts[:-1]).repeat_interleave(lengths).add_(torch.arange(len(columns)))
        columns, sources = columns[old_positions], old_positions if sources is None else sources[old_positions]

    firsts = starts_of(band_of.bincount(minlength=len(bands) - 1))
    columns = torch.nn.functional.pad(
        columns.to(torch.int16 if op.columns <= SHORT_COLUMNS else torch.int32), (0, _READ_AHEAD)
    )
    indices = (
        *(index.int() for index in (torch.searchsorted(bands, cuts), bands, firsts, starts, segment_rows)),
        columns,
    )
    return Storage(indices, None if sources is None else sources.flatten().int(), pattern_offsets.int())
