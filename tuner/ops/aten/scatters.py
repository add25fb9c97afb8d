"""This module lowers indexed writes. A program only reads, so each position looks for the entries that name it."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from tilewright.errors import InputError
from tilewright.ops.aten.movement import with_an_axis
from tilewright.ops.aten.registry import (
    Argument,
    Complex,
    OutputSpec,
    RealOrComplex,
    Value,
    at,
    cast,
    cast_like,
    compute,
    each_part,
    is_tensor,
    lowering,
    replaced,
    select,
)
from tilewright.ops.aten.scans import combined, scanned
from tilewright.ops.aten.sorting import Order, reduce_or_default
from tilewright.search_space.ir import expressions, tensors
from tilewright.search_space.ir.expressions import REALS, Expr, Size, apply, below, checked, compute_dtype
from tilewright.search_space.ir.simplify import flatten, unflatten

aten = torch.ops.aten
Indices = Sequence[Size]
_NO_ENTRY = cast(-1, "int32")
_KINDS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


@dataclass(frozen=True)
class _Writes:
    """The entries that a scatter writes.

    Both functions take the indices of an element of the result, and those of an entry.

    Attributes:
        rows: The result's shape, with extent 1 on each axis that is not indexed and along which no target varies.
        entries: The shape of the entries.
        targets: A function that returns the index to which an entry goes, for each indexed axis.
        value: A function that returns the value that an entry writes.
    """

    rows: Sequence[Size]
    entries: Sequence[Size]
    targets: Callable[[Indices, Indices], Mapping[int, Size]]
    value: Callable[[Indices, Indices], Argument]

    def hits(self, i: Indices, r: Indices) -> Expr:
        """Return the condition that entry r goes to element i."""
        same = (apply("eq", cast(target, "int32"), i[axis]) for axis, target in self.targets(i, r).items())
        return functools.reduce(operator.and_, same)

    def applied(self, out: OutputSpec, x: Value, reduce: str | None, include_self: bool = True) -> Value:
        """Return x with the entries written. `reduce` is torch's name for a reduction, or None if the last one wins."""
        if math.prod(self.entries) == 0:
            return x

        def write(writes: _Writes, part: Expr) -> Expr:
            return writes._overwritten(part) if reduce is None else writes._reduced(out, part, reduce, include_self)

        if not isinstance(x, Complex):
            return write(self, x)
        if reduce not in (None, "add", "sum"):
            raise InputError("complex numbers can only be written or added")
        return Complex(write(self._part("real", x.dtype), x.real), write(self._part("imag", x.dtype), x.imag))

    def _part(self, part: Literal["real", "imag"], dtype: str) -> _Writes:
        return dataclasses.replace(self, value=lambda i, r: getattr(cast(self.value(i, r), dtype), part))

    def _overwritten(self, x: Expr) -> Expr:
        """Give each element of x the value of the last entry that goes to it, if there is one."""

        def number(i: Indices, r: Indices) -> Expr:
            return select(self.hits(i, r), cast(flatten(r, self.entries), "int32"), _NO_ENTRY)

        last = reduce_or_default("max", self.rows, self.entries, number, _NO_ENTRY)

        def element(*i: Size) -> Expr:
            entry = self._entry(at(last, i))
            return select(at(last, i) < 0, x[i], cast_like(self.value(i, unflatten(entry, self.entries)), x))

        return compute(x.shape, element)

    def _reduced(self, out: OutputSpec, x: Expr, reduce: str, include_self: bool) -> Expr:
        """Reduce, for each element of x, the entries that go to it."""
        kind, dtype = "sum" if reduce == "mean" else _KINDS.get(reduce, reduce), compute_dtype(x.dtype)
        counts = tensors.reduce("sum", self.rows, self.entries, lambda i, r: cast(self.hits(i, r), "int32"))

        def term(i: Indices, r: Indices) -> Expr:
            return expressions.cast(cast_like(self.value(i, r), x), dtype)

        if self._is_worth_sorting(out, x.shape):
            totals = self._totals_by_sorting(kind, x.shape, term)
        else:
            identity = tensors.identity(kind, dtype)
            totals = reduce_or_default(
                kind, x.shape, self.entries, lambda i, r: select(self.hits(i, r), term(i, r), identity), identity
            )

        def element(*i: Size) -> Expr:
            value = combined(kind, expressions.cast(x[i], dtype), totals[i]) if include_self else totals[i]
            if reduce == "mean":
                count = apply("max", at(counts, i) + int(include_self), 1)
                value = value / expressions.cast(count, dtype) if dtype in REALS else _floored(value, count)
            value = cast_like(value, x)
            return value if include_self else select(at(counts, i) > 0, value, x[i])

        return compute(x.shape, element)

    @property
    def _indexed_axes(self) -> list[int]:
        return list(self.targets([0] * len(self.rows), [0] * len(self.entries)))

    def _is_worth_sorting(self, out: OutputSpec, shape: Indices) -> bool:
        """Return whether it is cheaper to sort the entries than to let each element look at all of them.

        With m entries of c elements and n targets, an entry costs n · c steps, or 3m + n + 16c if they are sorted.
        """
        if list(self.rows) != _keeping_axes(shape, self._indexed_axes):
            return False
        m, n, elements = (out.expected(math.prod(extents)) for extents in (self.entries, self.rows, shape))
        return n > 0 and elements > 2 * (3 * m + n + 16 * elements // n)

    def _totals_by_sorting(self, kind: str, shape: Indices, term: Callable[[Indices, Indices], Expr]) -> Expr:
        """Return each element's total of the entries that go to it.

        Sorted by their targets, the entries form runs. A scan within runs leaves each run's total at its end.
        """
        axes, count, origin = self._indexed_axes, math.prod(self.entries), [0] * len(shape)
        extents, shared = [shape[axis] for axis in axes], tensors.placed(shape, axes, [1] * len(axes))

        def target(entry: Size) -> Expr:
            return cast(flatten(list(self.targets(origin, unflatten(entry, self.entries)).values()), extents), "int32")

        def position(i: Indices, r: Indices) -> Expr:
            named = apply("eq", runs[r], flatten([i[axis] for axis in axes], extents))
            return select(named, cast(r[0], "int32"), _NO_ENTRY)

        targets = compute([count], target)
        order = Order(0).first(targets, count)
        # As a reduction, `runs` is stored. A gather would be repeated for each term of the scan.
        runs = tensors.reduce("sum", [count], [count], lambda e, r: select(apply("eq", order[e], r[0]), targets[r], 0))
        terms = compute([count, *shared], lambda e, *i: term(i, unflatten(self._entry(order[e]), self.entries)))
        sums = scanned(kind, terms, 0, tensors.reshaped(runs, [count, *[1] * len(shape)]))
        ends = reduce_or_default("max", self.rows, [count], position, _NO_ENTRY)

        def total(*i: Size) -> Expr:
            end = at(ends, i)
            return select(end < 0, tensors.identity(kind, sums.dtype), at(sums, (self._entry(end), *i)))

        return compute(shape, total)

    def _entry(self, number: Expr) -> Size:
        """Turn an entry's number into an index.

        The check always holds. Its bound is loose on purpose, since tuning draws indices below a program's smallest
        bound.
        """
        return checked(apply("max", number, 0), math.prod(self.entries) + math.prod(self.rows))


def _floored(total: Expr, count: Expr) -> Expr:
    return apply("floordiv", cast(total, "int64"), cast(count, "int64"))


def _from_start(index: Expr, extent: Size) -> Size:
    """Turn a value into a checked index. As in Python, a negative one counts from the end."""
    value = cast(index, "int64")
    return checked(select(value < 0, value + extent, value), extent)


def _keeping_axes(shape: Indices, axes: Collection[int]) -> list[Size]:
    """Return a shape in which all axes but these have extent 1."""
    return [extent if axis in axes else 1 for axis, extent in enumerate(shape)]


def _reshaped(out: OutputSpec, result: Value) -> Value:
    return each_part(lambda part: tensors.reshaped(part, out.shape), result)


@lowering("scatter", "scatter_reduce")
def _scatter(
    out: OutputSpec,
    x: Value,
    dim: int,
    index: Expr,
    source: Argument,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    """Lower a scatter along `dim`. On the other axes, positions beyond the extents of `index` keep x's values."""
    if math.prod(index.shape) == 0:  # then it may have any rank
        return x
    x, index, source = with_an_axis(x), with_an_axis(index), with_an_axis(source) if is_tensor(source) else source
    dim %= len(x.shape)
    # An index that was expanded is the same along its new axes.
    varying = {
        a for a, n in enumerate(index.shape) if n != 1 and (index.op != "compute" or f"i{a}" in index.body.variables)
    }
    rows = _keeping_axes(x.shape, {dim, *varying})
    writes = _Writes(
        rows,
        [index.shape[dim]],
        lambda i, r: {dim: checked(index[replaced(i, dim, *r)], x.shape[dim])},
        lambda i, r: source[replaced(i, dim, *r)] if is_tensor(source) else source,
    )
    written = writes.applied(out, x, reduce, include_self)
    smaller = [axis for axis, extent in enumerate(index.shape) if axis != dim and extent != x.shape[axis]]

    def element(*i: Size) -> Value:
        inside = (below(i[axis], index.shape[axis]) for axis in smaller)
        return select(functools.reduce(operator.and_, inside), written[i], x[i])

    return _reshaped(out, compute(x.shape, element) if smaller else written)


lowering("scatter_add")(functools.partial(_scatter, reduce="sum"))


def _slice_writes(
    x: Value, dim: int, index: Expr, source: Argument, to_index: Callable[[Expr, Size], Size] = checked
) -> _Writes:
    """Return the writes of whole slices of x at a list of indices. `source` has a slice for each, or is one value."""
    dim, index = dim % len(x.shape), with_an_axis(index)
    return _Writes(
        _keeping_axes(x.shape, [dim]),
        index.shape,
        lambda _, r: {dim: to_index(index[r], x.shape[dim])},
        lambda i, r: at(source, replaced(i, dim, *r)),
    )


@lowering("index_copy", "index_reduce")
def _index_copy(
    out: OutputSpec,
    x: Value,
    dim: int,
    index: Expr,
    source: Value,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    x = with_an_axis(x)
    return _reshaped(out, _slice_writes(x, dim, index, source).applied(out, x, reduce, include_self))


@lowering("index_add")
def _index_add(out: OutputSpec, x: Value, dim: int, index: Expr, source: RealOrComplex, alpha: Argument = 1) -> Value:
    """Lower `index_add` as an `index_copy` that sums, after scaling the source by `alpha`."""
    if alpha == 1:
        return _index_copy(out, x, dim, index, source, "sum")
    terms = each_part(lambda part: tensors.converted(part, "uint8" if part.dtype == "bool" else part.dtype), source)
    factor = cast_like(cast(alpha, source.dtype), terms)
    return _index_copy(out, x, dim, index, compute(terms.shape, lambda *i: terms[i] * factor), "sum")


@lowering("index_fill")
def _index_fill(out: OutputSpec, x: Value, dim: int, index: Expr, value: Argument) -> Value:
    x = with_an_axis(x)
    return _reshaped(out, _slice_writes(x, dim, index, value, _from_start).applied(out, x, None))


@lowering("index_put")
def _index_put(
    out: OutputSpec, x: Value, indices: Sequence[Expr | None], values: Value, accumulate: bool = False
) -> Value:
    """Lower x[indices] = values, where `values` broadcasts to the shape of x[indices]."""
    by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in by_axis.values()):
        return _put_by_mask(x, by_axis, values, accumulate)
    rank = max(len(index.shape) for index in by_axis.values())
    shapes = [(1,) * (rank - len(index.shape)) + index.shape for index in by_axis.values()]
    entries = [next((n for n in extents if n != 1), 1) for extents in zip(*shapes, strict=True)]
    first = min(by_axis) if max(by_axis) - min(by_axis) == len(by_axis) - 1 else 0

    def value(i: Indices, r: Indices) -> Value:
        others = [index for axis, index in enumerate(i) if axis not in by_axis]
        return at(values, (*others[:first], *r, *others[first:]))

    def targets(_: Indices, r: Indices) -> dict[int, Size]:
        return {axis: _from_start(at(index, r), x.shape[axis]) for axis, index in by_axis.items()}

    return _Writes(_keeping_axes(x.shape, by_axis), entries, targets, value).applied(
        out, x, "sum" if accumulate else None
    )


def _put_by_mask(x: Value, by_axis: Mapping[int, Expr], values: Value, accumulate: bool) -> Value:
    """Lower x[mask] = values, where every position that the mask selects gets the same values."""
    (first, mask), *others = by_axis.items()
    end = first + len(mask.shape)
    selected = len(values.shape) - 1 - (len(x.shape) - end)  # the axis of `values` that counts the mask's trues
    if others or (selected >= 0 and values.shape[selected] != 1):
        raise InputError("a mask must be the only index, and all the places that it selects must get the same value")
    if mask.shape != x.shape[first:end]:
        raise InputError(f"a mask of shape {mask.shape} cannot index axes of shape {x.shape[first:end]}")

    def element(*i: Size) -> Value:
        old, new = x[i], at(values, (*i[:first], 0, *i[end:]))
        if not accumulate:
            value = cast(new, x.dtype)
        elif isinstance(old, Complex):
            value = old + cast_like(new, old)
        else:
            addend = cast_like(new, old)
            value = old | addend if x.dtype == "bool" else old + addend
        return select(mask[i[first:end]], value, old)

    return compute(x.shape, element)
