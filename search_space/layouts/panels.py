"""The packed right side of a dense contraction."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

from tilewright.search_space.integers import round_up
from tilewright.search_space.ir.expressions import Expr, fixed
from tilewright.search_space.layouts.base import Layout


@dataclass(frozen=True)
class Strip:
    """A strip is `count` neighbouring weight panels of one shape."""

    first: int  # index of the first panel
    count: int
    column: int  # first output column
    columns: int  # output columns of each panel
    width: int  # stored columns of each panel, padding included
    offset: int  # elements before the strip in the packed weight
    along_k: bool = False  # stored as (width, k) for dot products, not as (k, width)


@dataclass(frozen=True)
class Panels(Layout):
    """Panels of `vectors` registers' width, each contiguous over all of k. A batch of matrices lies one after another.

    Attributes:
        packing: The consecutive values of k that lie side by side in each column.
        align: k is padded with zeros to a multiple of this.
        edge: How the columns past the last whole panel are stored: in a "padded" panel, in a "narrow" one of whole
            vectors, or with "dots" also a few along k.
        source: The constant stage: a tensor (batch axes…, n, the axes of k…) over the flat constants.
        batch: The number of batch axes in `source`.
        tables: Further constant stages, in the dtype of `source`. They follow the last matrix, each with no gaps.
    """

    tag = "panels"

    n: int
    k: int
    lanes: int
    vectors: int
    packing: int = 1
    align: int = 1
    edge: str = "dots"
    source: Expr | None = None
    batch: int = 0
    tables: tuple[Expr, ...] = ()

    @property
    def dtype(self) -> str:
        assert self.source is not None
        return self.source.dtype

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def depth(self, strip: Strip) -> int:
        """Return the stored length of k, zero padding included."""
        return round_up(self.k, self.lanes * self.packing if strip.along_k else self.align)

    @functools.cached_property
    def strips(self) -> tuple[Strip, ...]:
        """The whole panels, the narrower last one, and the columns that are stored for dot products."""
        # A last vector with few live lanes costs k multiply-adds a row. Its columns as dot products
        # cost two loads for each vector of K and about eight operations to sum the lanes.
        spare = self.n % self.lanes
        dots = spare if self.edge == "dots" and spare * (2 * self.k / self.lanes + 8) < 0.75 * self.k else 0
        full, rest = divmod(self.n - dots, self.width)
        shapes = [
            (full, self.width, self.width, False),
            (1, rest, round_up(rest, self.width if self.edge == "padded" else self.lanes), False),
            (1, dots, dots, True),
        ]
        strips: list[Strip] = []
        first = column = offset = 0
        for count, columns, width, along_k in shapes:
            if count and columns:
                strips.append(Strip(first, count, column, columns, width, offset, along_k))
                first, column = first + count, column + count * columns
                offset += count * width * self.depth(strips[-1])
        return tuple(strips)

    @property
    def count(self) -> int:
        return sum(strip.count for strip in self.strips)

    @property
    def elements(self) -> int:
        return sum(strip.count * strip.width * self.depth(strip) for strip in self.strips)

    @property
    def ends(self) -> list[int]:
        """The offsets in elements at which the batch of matrices ends, and then each table."""
        assert self.source is not None
        matrices = fixed(math.prod(self.source.shape[: self.batch])) * self.elements
        tables = [fixed(math.prod(table.shape)) for table in self.tables]
        return list(itertools.accumulate(tables, initial=matrices))
