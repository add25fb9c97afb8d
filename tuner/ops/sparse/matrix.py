"""`Matrix` is the one form in which sparse tensors of every layout are held."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from tilewright.search_space.operators.sparse import Shape

_Value = TypeVar("_Value")
BY_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
_TRANSPOSED = {torch.sparse_csr: torch.sparse_csc, torch.sparse_bsr: torch.sparse_bsc}
_TRANSPOSED |= {by_columns: by_rows for by_rows, by_columns in _TRANSPOSED.items()}


@dataclass(frozen=True)
class Style:
    """A style says how torch held a sparse tensor. Results that come from the tensor are returned in the same way.

    Attributes:
        layout: The tensor's layout in torch.
        block: The shape of a block in a blocked layout.
        dense_axes: The number of trailing axes that are stored densely.
        index: The dtype of the indices.
    """

    layout: torch.layout = torch.sparse_coo
    block: tuple[int, int] = (1, 1)
    dense_axes: int = 0
    index: torch.dtype = torch.int64


class _Memoizing:
    """An object that never changes, and so can keep whatever is derived from it."""

    def __init__(self) -> None:
        self._derived: dict[Hashable, Any] = {}

    def derived(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Return the value that is kept under `key`. The first time, `make` computes it, on the CPU."""
        if key not in self._derived:
            with torch.device("cpu"):
                self._derived[key] = make()
        value: _Value = self._derived[key]
        return value


class Pattern(_Memoizing):
    """The positions at which a sparse tensor stores elements.

    Attributes:
        shape: The shape of the tensor.
        keys: The row-major offsets of the stored elements, which are in range, distinct and ascending. A block or a
            dense axis counts element by element.
    """

    def __init__(self, shape: Sequence[int], keys: torch.Tensor) -> None:
        super().__init__()
        self.shape, self.keys = tuple(shape), keys

    def coordinates(self) -> list[torch.Tensor]:
        """Return the stored elements' indices along each axis."""
        return unravel(self.keys, self.shape)

    def rows_and_columns(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the stored elements' rows and columns, in the matrix that has the batch along its diagonal."""
        height, width = (max(extent, 1) for extent in (1, 1, *self.shape)[-2:])
        rows = self.keys // width
        columns = self.keys - rows * width
        return rows, columns + rows // height * width if len(self.shape) > 2 else columns

    def permuted(self, axes: Shape) -> tuple[Pattern, torch.Tensor]:
        """Return the pattern with its axes permuted, and the former position of each of its elements."""

        def make() -> tuple[Pattern, torch.Tensor]:
            coordinates, shape = self.coordinates(), [self.shape[axis] for axis in axes]
            keys, order = ravel([coordinates[axis] for axis in axes], shape, self.keys).sort()
            return Pattern(shape, keys), order

        return self.derived(("permuted", axes), make)


class Matrix(_Memoizing):
    """A sparse tensor of any rank, with one value for each key of its pattern. The values never change."""

    def __init__(self, pattern: Pattern, values: torch.Tensor, style: Style) -> None:
        super().__init__()
        self.pattern, self.values, self.style = pattern, values, style
        self.shape, self.dtype, self.ndim = pattern.shape, values.dtype, len(pattern.shape)

    def with_values(self, values: torch.Tensor) -> Matrix:
        return Matrix(self.pattern, values, self.style)

    def permuted(self, axes: Shape) -> Matrix:
        """Return the tensor with its axes permuted, in the style that torch would give the result."""

        def make() -> Matrix:
            """Permute the elements. Swapping the last two sparse axes transposes a compressed layout and its blocks."""
            pattern, order = self.pattern.permuted(axes)
            sparse_axes = self.ndim - self.style.dense_axes
            keeps_dense_axes = sorted(axes[:sparse_axes]) == list(range(sparse_axes))
            style = Style(dense_axes=self.style.dense_axes if keeps_dense_axes else 0)
            if self.style.layout in _TRANSPOSED and axes == swapped(self.ndim, sparse_axes - 2, sparse_axes - 1):
                style = dataclasses.replace(
                    self.style, layout=_TRANSPOSED[self.style.layout], block=self.style.block[::-1]
                )
            return Matrix(pattern, self.values.index_select(0, order), style)

        return self if axes == tuple(range(self.ndim)) else self.derived(("permuted", axes), make)

    def transposed(self) -> Matrix:
        return self.permuted(swapped(self.ndim, -2, -1))

    def to_dense(self) -> torch.Tensor:
        return (
            self.values.new_zeros(math.prod(self.shape)).index_copy_(0, self.pattern.keys, self.values).view(self.shape)
        )


class SciPyMatrix(Protocol):
    """A sparse matrix or array of SciPy, which is recognised by this method so that SciPy need not be imported."""

    def tocoo(self) -> object: ...


# What a caller may pass as a sparse operand.
SparseInput = torch.Tensor | SciPyMatrix | Matrix


def swapped(rank: int, first: int, second: int) -> Shape:
    """Return the permutation of `rank` axes that swaps two of them."""
    axes = list(range(rank))
    axes[first], axes[second] = axes[second], axes[first]
    return tuple(axes)


def unravel(keys: torch.Tensor, shape: Sequence[int]) -> list[torch.Tensor]:
    """Turn row-major offsets into an index tensor for each axis."""
    coordinates = []
    for extent in reversed(shape[1:]):
        outer = keys // max(extent, 1)
        coordinates.append(keys - outer * extent)
        keys = outer
    return [keys, *reversed(coordinates)][: len(shape)]


def ravel(coordinates: Sequence[torch.Tensor], shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Turn an index tensor for each axis into row-major offsets. `like` gives their shape if there is no axis."""
    pairs = zip(coordinates, shape, strict=True)
    return functools.reduce(lambda keys, pair: keys * pair[1] + pair[0], pairs, torch.zeros_like(like))


def starts_of(counts: torch.Tensor) -> torch.Tensor:
    """Return the offsets at which consecutive runs of these lengths start, followed by the end of the last."""
    return torch.nn.functional.pad(counts.cumsum(-1), (1, 0))
