"""The base class of layouts, and the simple ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Layout:
    """The packed form of a constant.

    Bundles store `tag` and the fields, so the bytes that they stand for never change.
    """

    tag: ClassVar[str]

    @property
    def dtype(self) -> str:
        """The dtype in which a CPU's kernel reads the packed constant."""
        return "uint8"


# The layout of each constant, by name. A constant that has none is copied as it is.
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
    """A sparse matrix, cut into segments: the elements of one block of rows within one range of columns.

    Attributes:
        height: The rows in a block.
        block_k: The columns in a range.
        sort: 1 if a band's segments are in order of length.
        band: The blocks in a band.
        granule: Parts begin at multiples of this many blocks.
    """

    tag = "segments"

    height: int
    block_k: int
    sort: int
    band: int
    granule: int
