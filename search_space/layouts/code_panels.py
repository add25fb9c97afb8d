"""The packed form of a quantised weight.

It is one array of bytes: all codes, then all scales and zeros, then the order of the inputs. Codes
and scales each run panel by panel and within a panel along K, so a thread reads two steady streams.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.integers import ceil_div, round_up
from tilewright.search_space.ir.expressions import Expr
from tilewright.search_space.layouts.base import Layout
from tilewright.search_space.layouts.panels import Strip
from tilewright.search_space.specs import DTYPE_BYTES
from tilewright.search_space.weight_formats import WeightFormat


@dataclass(frozen=True)
class CodePanels(Layout):
    """A quantised weight in panels. A column's codes are a stream of bits, lowest first, cut into units of `run` cells.

    A cell is the fewest bytes that hold whole codes: one, or three or five. A panel stores a
    unit as (byte of the cell, column, cell), so `run` bytes of a column are adjacent, and one shift
    and mask give a code from each of them. Every block of K is padded to whole units.
    With subgroups, a unit's inputs go `by_field`, so that no step mixes the inputs of two subgroups.

    `sources` is the constant stage that gives the codes, scales and zeros, unless the constant is a `QuantizedWeight`.
    """

    tag = "code_panels"

    n: int
    k: int
    weight: WeightFormat
    lanes: int
    vectors: int
    run: int
    sources: tuple[tuple[str, Expr], ...] = ()

    @functools.cached_property
    def bits(self) -> int:
        return self.weight.codes.bits

    @property
    def planes(self) -> int:
        """The number of bytes in a cell."""
        return self.bits // math.gcd(self.bits, 8)

    @property
    def fields(self) -> int:
        """The number of codes in a cell."""
        return 8 * self.planes // self.bits

    @property
    def unit(self) -> int:
        """The number of codes in a unit."""
        return self.run * self.fields

    @property
    def by_field(self) -> bool:
        """True if consecutive inputs lie in the same field of consecutive cells, and not in the fields of one cell."""
        return self.weight.subgroup_size is not None

    def input_at(self, cell: int, field: int) -> int:
        """Return the index, within its unit, of the input whose code lies in this cell and field."""
        return field * self.run + cell if self.by_field else cell * self.fields + field

    @property
    def parts(self) -> int:
        """The number of subgroups in a block, each with scales of its own. It is 1 without subgroups."""
        return self.block // (self.weight.subgroup_size or self.block)

    @property
    def unit_bytes(self) -> int:
        return self.run * self.planes

    @functools.cached_property
    def block(self) -> int:
        return self.weight.block(self.k)

    @property
    def blocks(self) -> int:
        return ceil_div(self.k, self.block)

    @property
    def last_block(self) -> int:
        return self.k - (self.blocks - 1) * self.block

    def units_in(self, length: int) -> int:
        return ceil_div(length, self.unit)

    @property
    def block_units(self) -> int:
        return self.units_in(self.block)

    @property
    def units(self) -> int:
        """The number of units in a whole column."""
        return (self.blocks - 1) * self.block_units + self.units_in(self.last_block)

    @property
    def groups(self) -> int:
        return self.weight.groups(self.k)

    @property
    def blocks_per_group(self) -> int:
        return (self.weight.group_size or 0) // self.block if self.groups > 1 else self.blocks

    @property
    def scale_bytes(self) -> int:
        return 0 if self.weight.scales == "none" else DTYPE_BYTES[self.weight.scale_dtype]

    @property
    def zero_bytes(self) -> int:
        return 0 if self.weight.zeros == "none" else DTYPE_BYTES[self.weight.zero_dtype]

    @property
    def factor_bytes(self) -> int:
        """The bytes of one subgroup's factors."""
        return DTYPE_BYTES[self.weight.factor_dtype] if self.weight.subgroup_size else 0

    @property
    def group_bytes(self) -> int:
        """The bytes of one column's group.

        A panel stores a group as its scales, its zeros, and each subgroup's factors.
        """
        return self.scale_bytes + self.zero_bytes + self.factor_bytes * self.parts * self.blocks_per_group

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @functools.cached_property
    def strips(self) -> tuple[Strip, ...]:
        """The whole panels, and then the narrower last one.

        A strip's `offset` counts columns, for codes and scales alike.
        """
        full, rest = divmod(self.n, self.width)
        # With a run of one byte, a register holds four vectors' columns.
        narrow = round_up(rest, self.lanes * (4 if self.run == 1 else 1))
        whole = Strip(0, full, 0, self.width, self.width, 0)
        last = Strip(full, 1, full * self.width, rest, narrow, full * self.width)
        return tuple(strip for strip in (whole, last) if strip.count and strip.columns)

    @property
    def count(self) -> int:
        return sum(strip.count for strip in self.strips)

    @property
    def columns(self) -> int:
        """The number of stored columns, padding included."""
        return sum(strip.count * strip.width for strip in self.strips)

    @property
    def scales_at(self) -> int:
        """The byte offset of the scales and zeros."""
        return round_up(self.columns * self.units * self.unit_bytes, CACHE_LINE)

    @property
    def order_at(self) -> int:
        """The byte offset of the inputs' order, which is stored as int32 if the weight has `act_order`."""
        return round_up(self.scales_at + self.columns * self.groups * self.group_bytes, CACHE_LINE)

    @property
    def bytes(self) -> int:
        return self.order_at + (4 * self.k if self.weight.act_order else 0)
