"""This module summarises a pattern for the keys of records, and draws random patterns that fit a summary."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch

from tilewright import temporary
from tilewright.ops.sparse.matrix import Pattern
from tilewright.search_space.operators.sparse import Shape, Structure

_SAMPLE = 4096  # the number of elements from which the block height and the band are estimated
_BLOCKS = (16, 8, 6, 4, 3, 2)  # the block heights that are tried
_FULL = 0.9  # the share of a block that must be stored


def summary(pattern: Pattern) -> Structure:
    """Return the structure of a pattern, which is computed only once."""
    return pattern.derived(Structure, lambda: _summary(pattern))


def _summary(pattern: Pattern) -> Structure:
    """Compute a pattern's structure. Each figure is rounded coarsely, so that similar matrices share records."""
    if not (count := len(pattern.keys)):
        return Structure(0)
    height, width = (1, 1, *pattern.shape)[-2:]
    keys, rows = pattern.keys, math.prod(pattern.shape[:-1])
    lengths = (keys // width).unique_consecutive(return_counts=True)[1].double()
    spread = max(float(lengths.square().sum()) * rows / count**2 - 1, 0) ** 0.5  # deviation over mean

    picks = torch.randint(count, (_SAMPLE,), generator=torch.Generator().manual_seed(0))
    row, column = keys[picks] // width, keys[picks] % width

    def is_full(block: int) -> bool:
        """Return whether nearly all of the aligned `block` rows around a sampled non-zero have its column too."""
        block_keys = ((row - row % block).unsqueeze(1) + torch.arange(block)) * width + column.unsqueeze(1)
        is_stored = keys[torch.searchsorted(keys, block_keys).clamp_(max=count - 1)] == block_keys
        return float(is_stored.double().mean()) >= _FULL

    # Nine in ten non-zeros lie within this many columns of the diagonal.
    reach = float((column - (row % height).double() * width / height).abs().quantile(0.9))
    return Structure(
        nnz=round(2 ** (round(4 * math.log2(count)) / 4)),
        skew=max(math.ceil(math.log(max(spread, 1), 4)), 0),
        block=next(filter(is_full, _BLOCKS), 1),
        band=4 ** round(math.log(max(reach, 1), 4)) if reach < width / 8 else 0,
    )


def random_pattern(shape: Shape, structure: Structure, generator: torch.Generator) -> Pattern:
    """Draw a pattern with this structure. It stands in where a record is all that is left of a matrix."""
    total, block = math.prod(shape), structure.block
    if not total or not structure.nnz:
        return Pattern(shape, torch.zeros(0, dtype=torch.int64))
    height, width = (1, 1, *shape)[-2:]
    # So many draws leave the wanted count once duplicates are gone.
    draws = math.ceil(-total * math.log1p(-min(structure.nnz / total, 0.99)) / block)
    uniform = torch.rand(draws, dtype=torch.float64, generator=generator)
    row = (uniform ** (1 + structure.skew) * (total // width)).long() // block * block
    column = torch.randint(width, (draws,), generator=generator)
    if structure.band:
        column = (row % height * width // height + column % (2 * structure.band) - structure.band) % width
    keys = ((row.unsqueeze(1) + torch.arange(block)) * width + column.unsqueeze(1)).unique()
    return Pattern(shape, keys[keys < total])


class Samples:
    """The keys of the operands that an operator was made from. Workers get them through a file."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self.keys = [pattern.keys for pattern in patterns]
        self._file: Path | None = None

    def __getstate__(self) -> object:
        return {"keys": self.keys, "_file": None}

    def file(self) -> str:
        """Return the path of a temporary file that holds the keys, and lasts as long as this object."""
        if self._file is None:
            cleanup = contextlib.ExitStack()
            weakref.finalize(self, cleanup.close)
            path = cleanup.enter_context(temporary.folder()) / "keys.pt"
            torch.save(self.keys, path)
            self._file = path
        return str(self._file)
