"""What every layout is, and the layouts that need few words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Layout:
    """`tag` and the fields are stored in bundles, so the bytes that they stand for never change."""

    tag: ClassVar[str]

    @property
    def dtype(self) -> str:
        """That in which a CPU's kernel reads it."""
        return "uint8"


# By the name of a constant. One that has none is copied as it is.
Layouts = Mapping[str, Layout]


@dataclass(frozen=True)
class Omitted(Layout):
    """The constant went into another's packing, and the kernel does not read it."""

    tag = "omitted"


@dataclass(frozen=True)
class PitchedRows(Layout):
    """A GPU's weight, as (n, k) if `along_k` and else as (k, n), with `pitch` elements from row to row."""

    tag = "pitched_rows"

    along_k: int
    pitch: int


@dataclass(frozen=True)
class Fragments(Layout):
    """A GPU's quantised weight, as `CodeTiles` describes it."""

    tag = "fragments"


@dataclass(frozen=True)
class Parts(Layout):
    """A sparse tensor's elements, in runs of about equal work."""

    tag = "parts"

    parts: int


@dataclass(frozen=True)
class Segments(Parts):
    """A sparse matrix in blocks of `height` rows, bands of `band` blocks, and ranges of `block_k` columns. Parts begin
    at multiples of `granule` blocks. With `sort`, a band's segments are in order of length."""

    tag = "segments"

    height: int
    block_k: int
    sort: int
    band: int
    granule: int
