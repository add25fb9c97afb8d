"""The one form in which every sparse layout is held."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tilewright.search_space.operators.sparse import Shape

Made = TypeVar("Made")
BY_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
_TRANSPOSED = {torch.sparse_csr: torch.sparse_csc, torch.sparse_bsr: torch.sparse_bsc}
_TRANSPOSED |= {by_columns: by_rows for by_rows, by_columns in _TRANSPOSED.items()}


@dataclass(frozen=True)
class Style:
    """How torch held a tensor, which is how results that come from it are returned."""

    layout: torch.layout = torch.sparse_coo
    block: tuple[int, int] = (1, 1)
    dense_axes: int = 0
    index: torch.dtype = torch.int64


class _Memory:
    """Keeps what was derived from an object that never changes."""

    def __init__(self) -> None:
        self._derived: dict[Hashable, Any] = {}

    def derived(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._derived:
            with torch.device("cpu"):
                self._derived[key] = make()
        found: Made = self._derived[key]
        return found


class Pattern(_Memory):
    """`keys` are the flat positions of the stored elements: valid, distinct and ascending. A block or a dense axis
    counts element by element."""

    def __init__(self, shape: Sequence[int], keys: torch.Tensor) -> None:
        super().__init__()
        self.shape, self.keys = tuple(shape), keys

    def coordinates(self) -> list[torch.Tensor]:
        return unravel(self.keys, self.shape)

    def rows_and_columns(self) -> tuple[torch.Tensor, torch.Tensor]:
        """In the matrix that has a batch along its diagonal."""
        height, width = (max(extent, 1) for extent in (1, 1, *self.shape)[-2:])
        rows = self.keys // width
        columns = self.keys - rows * width
        return rows, columns + rows // height * width if len(self.shape) > 2 else columns

    def permuted(self, axes: Shape) -> tuple[Pattern, torch.Tensor]:
        """Also where each of its elements was."""

        def make() -> tuple[Pattern, torch.Tensor]:
            coordinates, shape = self.coordinates(), [self.shape[axis] for axis in axes]
            keys, order = ravel([coordinates[axis] for axis in axes], shape, self.keys).sort()
            return Pattern(shape, keys), order

        return self.derived(("permuted", axes), make)


class Matrix(_Memory):
    """A sparse tensor of any rank. Its values are private, and never change."""

    def __init__(self, pattern: Pattern, values: torch.Tensor, style: Style) -> None:
        super().__init__()
        self.pattern, self.values, self.style = pattern, values, style
        self.shape, self.dtype, self.ndim = pattern.shape, values.dtype, len(pattern.shape)

    def with_values(self, values: torch.Tensor) -> Matrix:
        return Matrix(self.pattern, values, self.style)

    def permuted(self, axes: Shape) -> Matrix:
        def make() -> Matrix:
            pattern, order = self.pattern.permuted(axes)
            own, first = self.style, self.ndim - self.style.dense_axes - 2
            style = Style(dense_axes=own.dense_axes if sorted(axes[: first + 2]) == [*range(first + 2)] else 0)
            if own.layout in _TRANSPOSED and axes == swapped(self.ndim, first, first + 1):
                style = dataclasses.replace(own, layout=_TRANSPOSED[own.layout], block=own.block[::-1])
            return Matrix(pattern, self.values.index_select(0, order), style)

        return self if axes == tuple(range(self.ndim)) else self.derived(("permuted", axes), make)

    def transposed(self) -> Matrix:
        return self.permuted(swapped(self.ndim, -2, -1))

    def to_dense(self) -> torch.Tensor:
        return (
            self.values.new_zeros(math.prod(self.shape)).index_copy_(0, self.pattern.keys, self.values).view(self.shape)
        )


def swapped(rank: int, first: int, second: int) -> Shape:
    axes = list(range(rank))
    axes[first], axes[second] = axes[second], axes[first]
    return tuple(axes)


def unravel(keys: torch.Tensor, shape: Sequence[int]) -> list[torch.Tensor]:
    coordinates = []
    for extent in reversed(shape[1:]):
        outer = keys // max(extent, 1)
        coordinates.append(keys - outer * extent)
        keys = outer
    return [keys, *reversed(coordinates)][: len(shape)]


def ravel(coordinates: Sequence[torch.Tensor], shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """`like` has the keys' shape, for when there is no coordinate."""
    pairs = zip(coordinates, shape, strict=True)
    return functools.reduce(lambda keys, pair: keys * pair[1] + pair[0], pairs, torch.zeros_like(like))


def starts_of(counts: torch.Tensor) -> torch.Tensor:
    """Where consecutive runs of these lengths start, and where the last one ends."""
    return torch.nn.functional.pad(counts.cumsum(-1), (1, 0))
