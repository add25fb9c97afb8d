"""Lowerings of indexed writes. A program only reads, so each position looks for the entries that name it."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.ops.aten.movement import with_an_axis
from tilewright.ops.aten.registry import (
    Complex,
    OutputSpec,
    at,
    cast,
    compute,
    converted,
    each_part,
    is_tensor,
    lowering,
    replaced,
    select,
)
from tilewright.ops.aten.scans import combined, scanned
from tilewright.ops.aten.sorting import Order, over_any
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import REALS, Expr, Size, apply, below, checked, compute_dtype
from tilewright.search_space.ir.simplify import flatten, unflatten

aten = torch.ops.aten
Indices = Sequence[Size]
_NO_ENTRY = cast(-1, "int32")
_KINDS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


@dataclass(frozen=True)
class _Writes:
    """The entries of a scatter. Both functions take the indices of an element of the result, and those of an entry."""

    rows: Sequence[Size]  # the result's shape, with 1 on the axes that all share their entries' places
    entries: Sequence[Size]
    places: Callable[[Indices, Indices], Mapping[int, Size]]  # where an entry goes, on each indexed axis
    value: Callable[[Indices, Indices], Any]

    def hits(self, i: Indices, r: Indices) -> Expr:
        same = (apply("eq", cast(place, "int32"), i[axis]) for axis, place in self.places(i, r).items())
        return functools.reduce(operator.and_, same)

    def applied(self, out: OutputSpec, x: Any, how: str | None, include_self: bool = True) -> Any:
        """`how` is torch's name for the reduction. With None, the last entry wins."""
        if math.prod(self.entries) == 0:
            return x
        if isinstance(x, Complex):
            if how not in (None, "add", "sum"):
                raise InputError("complex numbers can only be written or added")
            return Complex(
                *(self._part(p, x.dtype).applied(out, getattr(x, p), how, include_self) for p in ("real", "imag"))
            )
        return self._overwritten(x) if how is None else self._reduced(out, x, how, include_self)

    def _part(self, part: str, dtype: str) -> _Writes:
        return dataclasses.replace(self, value=lambda i, r: getattr(cast(self.value(i, r), dtype), part))

    def _overwritten(self, x: Expr) -> Any:
        def number(i: Indices, r: Indices) -> Any:
            return select(self.hits(i, r), cast(flatten(r, self.entries), "int32"), _NO_ENTRY)

        last = over_any("max", self.rows, self.entries, number, _NO_ENTRY)

        def element(*i: Size) -> Any:
            entry = self._entry(at(last, i))
            return select(at(last, i) < 0, x[i], cast(self.value(i, unflatten(entry, self.entries)), x.dtype))

        return compute(x.shape, element)

    def _reduced(self, out: OutputSpec, x: Expr, how: str, include_self: bool) -> Any:
        kind, dtype = "sum" if how == "mean" else _KINDS.get(how, how), compute_dtype(x.dtype)
        counts = tensors.reduce("sum", self.rows, self.entries, lambda i, r: cast(self.hits(i, r), "int32"))

        def term(i: Indices, r: Indices) -> Any:
            return cast(cast(self.value(i, r), x.dtype), dtype)

        if self._is_worth_sorting(out, x.shape):
            totals = self._totals_by_sorting(kind, x.shape, term)
        else:
            nothing = tensors.identity(kind, dtype)
            totals = over_any(
                kind, x.shape, self.entries, lambda i, r: select(self.hits(i, r), term(i, r), nothing), nothing
            )

        def element(*i: Size) -> Any:
            value = combined(kind, cast(x[i], dtype), totals[i]) if include_self else totals[i]
            if how == "mean":
                count = apply("max", at(counts, i) + int(include_self), 1)
                value = value / cast(count, dtype) if dtype in REALS else _floored(value, count)
            value = cast(value, x.dtype)
            return value if include_self else select(at(counts, i) > 0, value, x[i])

        return compute(x.shape, element)

    @property
    def _indexed_axes(self) -> list[int]:
        return list(self.places([0] * len(self.rows), [0] * len(self.entries)))

    def _is_worth_sorting(self, out: OutputSpec, shape: Indices) -> bool:
        """For m entries of c elements into n places, an entry costs n · c steps, or 3m + n + 16c if they are sorted."""
        if list(self.rows) != _only(shape, self._indexed_axes):
            return False
        m, n, elements = (out.expected(math.prod(extents)) for extents in (self.entries, self.rows, shape))
        return n > 0 and elements > 2 * (3 * m + n + 16 * elements // n)

    def _totals_by_sorting(self, kind: str, shape: Indices, term: Callable[[Indices, Indices], Expr]) -> Any:
        """Sorted by their places, the entries form runs. A scan within runs leaves each total at the end of its own."""
        axes, count, origin = self._indexed_axes, math.prod(self.entries), [0] * len(shape)
        extents, shared = [shape[axis] for axis in axes], tensors.placed(shape, axes, [1] * len(axes))

        def place(entry: Size) -> Any:
            return cast(flatten(list(self.places(origin, unflatten(entry, self.entries)).values()), extents), "int32")

        def position(i: Indices, r: Indices) -> Any:
            named = apply("eq", runs[r], flatten([i[axis] for axis in axes], extents))
            return select(named, cast(r[0], "int32"), _NO_ENTRY)

        places = compute([count], place)
        order = Order(0).first(places, count)
        # As a reduction it is stored. A gather would be repeated for each term of the scan.
        runs = tensors.reduce("sum", [count], [count], lambda e, r: select(apply("eq", order[e], r[0]), places[r], 0))
        terms = compute([count, *shared], lambda e, *i: term(i, unflatten(self._entry(order[e]), self.entries)))
        sums = scanned(kind, terms, 0, tensors.reshaped(runs, [count, *[1] * len(shape)]))
        ends, nothing = over_any("max", self.rows, [count], position, _NO_ENTRY), tensors.identity(kind, sums.dtype)
        return compute(shape, lambda *i: select(at(ends, i) < 0, nothing, at(sums, (self._entry(at(ends, i)), *i))))

    def _entry(self, number: Expr) -> Size:
        """Tuning draws indices below a program's smallest bound, so this one, which always holds, is loose."""
        return checked(apply("max", number, 0), math.prod(self.entries) + math.prod(self.rows))


def _floored(total: Expr, count: Expr) -> Expr:
    return apply("floordiv", cast(total, "int64"), cast(count, "int64"))


def _from_start(index: Expr, extent: Size) -> Size:
    """As in Python, a negative index counts from the end."""
    value = cast(index, "int64")
    return checked(select(value < 0, value + extent, value), extent)


def _only(shape: Indices, axes: Any) -> list[Size]:
    return [extent if axis in axes else 1 for axis, extent in enumerate(shape)]


def _shaped(out: OutputSpec, result: Any) -> Any:
    return each_part(lambda part: tensors.reshaped(part, out.shape), result)


@lowering("scatter", "scatter_reduce")
def _scatter(
    out: OutputSpec, x: Any, dim: int, index: Expr, source: Any, reduce: str | None = None, include_self: bool = True
) -> Any:
    if math.prod(index.shape) == 0:  # then it may have any rank
        return x
    x, index, source = with_an_axis(x), with_an_axis(index), with_an_axis(source) if is_tensor(source) else source
    dim %= len(x.shape)
    # An index that was expanded is the same along its new axes.
    varying = {
        a for a, n in enumerate(index.shape) if n != 1 and (index.op != "compute" or f"i{a}" in index.body.variables)
    }
    rows = _only(x.shape, {dim, *varying})
    writes = _Writes(
        rows,
        [index.shape[dim]],
        lambda i, r: {dim: checked(index[replaced(i, dim, *r)], x.shape[dim])},
        lambda i, r: source[replaced(i, dim, *r)] if is_tensor(source) else source,
    )
    written = writes.applied(out, x, reduce, include_self)
    smaller = [axis for axis, extent in enumerate(index.shape) if axis != dim and extent != x.shape[axis]]

    def element(*i: Size) -> Any:
        inside = (below(i[axis], index.shape[axis]) for axis in smaller)
        return select(functools.reduce(operator.and_, inside), written[i], x[i])

    return _shaped(out, compute(x.shape, element) if smaller else written)


lowering("scatter_add")(functools.partial(_scatter, reduce="sum"))


def _along(x: Any, dim: int, index: Expr, source: Any, place: Callable[[Expr, Size], Size] = checked) -> _Writes:
    """Whole slices of x, at a list of places. `source` has a slice for each, or is one value."""
    dim, index = dim % len(x.shape), with_an_axis(index)
    return _Writes(
        _only(x.shape, [dim]),
        index.shape,
        lambda _, r: {dim: place(index[r], x.shape[dim])},
        lambda i, r: at(source, replaced(i, dim, *r)),
    )


@lowering("index_copy", "index_reduce")
def _index_copy(
    out: OutputSpec, x: Any, dim: int, index: Expr, source: Any, reduce: str | None = None, include_self: bool = True
) -> Any:
    x = with_an_axis(x)
    return _shaped(out, _along(x, dim, index, source).applied(out, x, reduce, include_self))


@lowering("index_add")
def _index_add(out: OutputSpec, x: Any, dim: int, index: Expr, source: Any, alpha: Any = 1) -> Any:
    if alpha == 1:
        return _index_copy(out, x, dim, index, source, "sum")
    terms = converted(source, "uint8" if source.dtype == "bool" else source.dtype)
    factor = cast(cast(alpha, source.dtype), terms.dtype)
    return _index_copy(out, x, dim, index, compute(terms.shape, lambda *i: terms[i] * factor), "sum")


@lowering("index_fill")
def _index_fill(out: OutputSpec, x: Any, dim: int, index: Expr, value: Any) -> Any:
    x = with_an_axis(x)
    return _shaped(out, _along(x, dim, index, value, _from_start).applied(out, x, None))


@lowering("index_put")
def _index_put(out: OutputSpec, x: Any, indices: Sequence[Expr | None], values: Any, accumulate: bool = False) -> Any:
    """`values` broadcasts to the shape of x[indices]."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in given.values()):
        return _put_by_mask(x, given, values, accumulate)
    rank = max(len(index.shape) for index in given.values())
    shapes = [(1,) * (rank - len(index.shape)) + index.shape for index in given.values()]
    entries = [next((n for n in extents if n != 1), 1) for extents in zip(*shapes, strict=True)]
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0

    def value(i: Indices, r: Indices) -> Any:
        others = [index for axis, index in enumerate(i) if axis not in given]
        return at(values, (*others[:first], *r, *others[first:]))

    def places(_: Indices, r: Indices) -> dict[int, Size]:
        return {axis: _from_start(at(index, r), x.shape[axis]) for axis, index in given.items()}

    return _Writes(_only(x.shape, given), entries, places, value).applied(out, x, "sum" if accumulate else None)


def _put_by_mask(x: Any, given: Mapping[int, Expr], values: Any, accumulate: bool) -> Any:
    (first, mask), *others = given.items()
    end = first + len(mask.shape)
    selected = len(values.shape) - 1 - (len(x.shape) - end)  # the axis of `values` that counts the mask's trues
    if others or (selected >= 0 and values.shape[selected] != 1):
        raise InputError("a mask must be the only index, and all the places that it selects must get the same value")
    if mask.shape != x.shape[first:end]:
        raise InputError(f"a mask of shape {mask.shape} cannot index axes of shape {x.shape[first:end]}")

    def element(*i: Size) -> Any:
        value = cast(at(values, (*i[:first], 0, *i[end:])), x.dtype)
        if accumulate:
            value = x[i] | value if x.dtype == "bool" else x[i] + value
        return select(mask[i[first:end]], value, x[i])

    return compute(x.shape, element)
