"""This module lowers operators that only move elements. They become index arithmetic, and copy nothing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import overload

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.aten.registry import (
    Argument,
    Complex,
    OutputSpec,
    Value,
    at,
    cast,
    cast_like,
    compute,
    each_part,
    lowering,
    replaced,
    select,
)
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import Expr, Size, below, checked, index_atom
from tilewright.search_space.ir.simplify import never_negative

aten = torch.ops.aten

lowering("clone", "alias", "detach", "lift_fresh", "lift_fresh_copy")(lambda out, x, **_: x)
lowering("expand")(lambda out, x, *_, **__: compute(out.shape, lambda *i: at(x, i)))


@lowering(aten.view.default, torch_compat.aten_unsafe_view, "squeeze", "unsqueeze")
def _view(out: OutputSpec, x: Value, *_: object) -> Value:
    return each_part(lambda part: tensors.reshaped(part, out.shape), x)


@lowering("permute")
def _permute(_: OutputSpec, x: Value, order: Sequence[int]) -> Value:
    return each_part(lambda part: tensors.permuted(part, [axis % len(order) for axis in order]), x)


@lowering("transpose", "t")
def _transpose(out: OutputSpec, x: Value, a: int = 0, b: int = -1) -> Value:
    order = list(range(len(x.shape)))
    if order:
        order[a], order[b] = order[b], order[a]
    return _permute(out, x, order)


@overload
def with_an_axis(x: Expr) -> Expr: ...
@overload
def with_an_axis(x: Value) -> Value: ...
def with_an_axis(x: Value) -> Value:
    """Give a tensor with no axes one of extent 1, since torch lets an operator name axis 0 of such a tensor."""
    return x if x.shape else _view(OutputSpec((1,), x.dtype), x)


def _from_start(index: Size, extent: Size) -> Size:
    """Turn an index that is known to be negative, and so counts from the end, into one from the start."""
    return index if never_negative(index) or not never_negative(-index) else index + extent


def _start(start: Size | None, extent: Size) -> Size:
    """Clip a slice's start as Python does. A start past the end needs no clipping, since the slice is then empty."""
    start = _from_start(start or 0, extent)
    return start if never_negative(start) else index_atom("most", start, 0)


@lowering("slice")
def _slice(
    out: OutputSpec, x: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    dim %= len(x.shape)
    return compute(out.shape, lambda *i: x[replaced(i, dim, _start(start, x.shape[dim]) + i[dim] * step)])


@lowering("select")
def _select(out: OutputSpec, x: Value, dim: int, index: Size) -> Value:
    """Lower taking one index along `dim`. An index that may be out of range is checked at run time."""
    dim %= len(x.shape)
    position = _from_start(index, x.shape[dim])
    if not (never_negative(position) and never_negative(x.shape[dim] - 1 - position)):
        position = checked(cast(position, "int64"), x.shape[dim])
    return compute(out.shape, lambda *i: x[(*i[:dim], position, *i[dim:])])


@lowering("unfold")
def _unfold(out: OutputSpec, x: Value, dim: int, _: int, step: int) -> Value:
    """Lower sliding windows: `dim` counts the windows, and a new last axis runs within each."""
    if not x.shape:
        return compute(out.shape, lambda *_: x[()])
    dim %= len(x.shape)
    return compute(out.shape, lambda *i: x[replaced(i[:-1], dim, i[dim] * step + i[-1])])


@lowering("diagonal")
def _diagonal(out: OutputSpec, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    """Lower a diagonal. The other axes keep their order, and a new last axis steps along both of its axes."""
    shifts = {first % len(x.shape): max(-offset, 0), second % len(x.shape): max(offset, 0)}

    def element(*i: Size) -> Value:
        others = iter(i)
        return x[[i[-1] + shifts[axis] if axis in shifts else next(others) for axis in range(len(x.shape))]]

    return compute(out.shape, element)


@lowering("split_with_sizes")
def _split(_: OutputSpec, x: Value, sizes: Sequence[Size], dim: int = 0) -> list[Value]:
    dim %= len(x.shape)
    starts = itertools.accumulate(sizes, initial=0)
    return [
        _slice(OutputSpec(replaced(x.shape, dim, n), x.dtype), x, dim, start)
        for n, start in zip(sizes, starts, strict=False)
    ]


@lowering("slice_scatter")
def _slice_scatter(
    out: OutputSpec,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: int = 1,
) -> Value:
    """Lower a write to a slice as a choice, for each element, between `part` and `x`."""
    dim %= len(x.shape)

    def element(*i: Size) -> Value:
        position = i[dim] - _start(start, x.shape[dim])
        inside = ~below(position, 0) & below(position, part.shape[dim] * step) & below(position % step, 1)
        return select(inside, cast(part[replaced(i, dim, position // step)], out.dtype), x[i])

    return compute(out.shape, element)


@lowering("select_scatter")
def _select_scatter(out: OutputSpec, x: Value, part: Value, dim: int, index: Size) -> Value:
    dim %= len(x.shape)
    return _slice_scatter(out, x, _view(OutputSpec(replaced(x.shape, dim, 1), part.dtype), part), dim, index)


@lowering("cat")
def _cat(out: OutputSpec, parts: Sequence[Value], dim: int = 0) -> Value:
    """Lower a concatenation as a chain of choices by the index along `dim`. Empty parts are left out."""
    dim %= len(out.shape)
    parts = [part for part in parts if math.prod(part.shape) != 0]
    starts = list(itertools.accumulate((part.shape[dim] for part in parts), initial=0))

    def element(*i: Size) -> Value:
        values = [
            cast(part[replaced(i, dim, i[dim] - start)], out.dtype) for part, start in zip(parts, starts, strict=False)
        ]
        value = values.pop() if values else cast(0, out.dtype)
        for earlier, end in reversed(list(zip(values, starts[1:], strict=False))):
            value = select(below(i[dim], end), earlier, value)
        return value

    return compute(out.shape, element)


@lowering("constant_pad_nd")
def _pad(out: OutputSpec, x: Value, pad: Sequence[Size], value: Argument = 0) -> Value:
    """Lower padding with a constant. A complex tensor's two parts are padded separately."""
    before = _padding_before(x, pad)
    if isinstance(x, Complex):
        fill = cast_like(value, x)
        return Complex(
            tensors.padded(x.real, before, out.shape, fill.real), tensors.padded(x.imag, before, out.shape, fill.imag)
        )
    return tensors.padded(x, before, out.shape, cast_like(value, x))


def _padding_before(x: Value, pad: Sequence[Size]) -> list[Size]:
    """Return the padding before each axis of x. torch lists (before, after) pairs, from the last axis backwards."""
    unpadded_axes = len(x.shape) - len(pad) // 2
    return [*[0] * unpadded_axes, *reversed(pad[::2])]


@lowering("replication_pad1d", "replication_pad2d", "replication_pad3d")
def _pad_with_edges(out: OutputSpec, x: Value, pad: Sequence[Size], mirrored: bool = False) -> Value:
    """Lower padding that repeats the edge or, if `mirrored`, reflects the tensor about it."""
    before = _padding_before(x, pad)

    def source(index: Size, shift: Size, extent: Size, size: Size) -> Size:
        edge = index if (shift, extent) == (0, size) else index_atom("clamp", index - shift, 0, extent - 1)
        return 2 * edge - (index - shift) if mirrored else edge

    return compute(out.shape, lambda *i: x[list(map(source, i, before, x.shape, out.shape))])


lowering("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(functools.partial(_pad_with_edges, mirrored=True))


@lowering("flip")
def _flip(out: OutputSpec, x: Value, dims: Sequence[int]) -> Value:
    flipped = {dim % max(len(x.shape), 1) for dim in dims}
    return compute(
        out.shape, lambda *i: x[[x.shape[a] - 1 - index if a in flipped else index for a, index in enumerate(i)]]
    )


@lowering("repeat")
def _repeat(out: OutputSpec, x: Value, _: Sequence[Size]) -> Value:
    trailing = slice(len(out.shape) - len(x.shape), None)
    return compute(
        out.shape,
        lambda *i: x[[index_atom("remainder", index, n) for index, n in zip(i[trailing], x.shape, strict=True)]],
    )


@lowering("tril")
def _tril(out: OutputSpec, x: Value, diagonal: Size = 0) -> Value:
    return compute(out.shape, lambda *i: select(below(i[-1] - i[-2], diagonal + 1), x[i], cast(0, out.dtype)))


@lowering("triu")
def _triu(out: OutputSpec, x: Value, diagonal: Size = 0) -> Value:
    return compute(out.shape, lambda *i: select(below(i[-1] - i[-2], diagonal), cast(0, out.dtype), x[i]))


@lowering("view_as_real")
def _view_as_real(out: OutputSpec, x: Complex) -> Value:
    def element(*i: Size) -> Expr:
        return select(below(i[-1], 1), x.real[i[:-1]], x.imag[i[:-1]])

    return compute(out.shape, element)


@lowering("view_as_complex")
def _view_as_complex(out: OutputSpec, x: Expr) -> Value:
    return compute(out.shape, lambda *i: Complex(x[(*i, 0)], x[(*i, 1)]))


@lowering("embedding")
def _embedding(out: OutputSpec, table: Value, indices: Expr, *_: object) -> Value:
    return compute(out.shape, lambda *i: table[checked(indices[i[:-1]], table.shape[0]), i[-1]])


@lowering("gather")
def _gather(out: OutputSpec, x: Value, dim: int, indices: Expr, **_: object) -> Value:
    """Lower a gather along `dim`, whose indices are checked at run time."""
    if math.prod(out.shape) == 0:  # then the indices may have any rank
        return compute(out.shape, lambda *_: cast(0, out.dtype))
    x = with_an_axis(x)
    dim %= len(x.shape)
    return compute(out.shape, lambda *i: x[replaced(i or [0], dim, checked(indices[i], x.shape[dim]))])


@lowering("index_select")
def _index_select(out: OutputSpec, x: Value, dim: int, indices: Expr) -> Value:
    x = with_an_axis(x)
    dim %= len(x.shape)
    return compute(
        out.shape, lambda *i: x[replaced(i, dim, checked(at(indices, i[dim : dim + 1] or [0]), x.shape[dim]))]
    )


@lowering("index", torch_compat.aten_unsafe_index)
def _index(out: OutputSpec, x: Value, indices: Sequence[Expr | None]) -> Value:
    """Lower indexing by tensors.

    The axes that the indices broadcast to take the place of the indexed axes if those are adjacent, and else come
    first.
    """
    by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in by_axis.values()):
        raise InputError("indexing by a mask gives a shape that depends on the data")
    first = min(by_axis) if max(by_axis) - min(by_axis) == len(by_axis) - 1 else 0
    shared = slice(first, first + len(out.shape) - len(x.shape) + len(by_axis))

    def element(*i: Size) -> Value:
        others = iter((*i[: shared.start], *i[shared.stop :]))

        def source_index(axis: int) -> Size:
            value = cast(at(by_axis[axis], i[shared]), "int64")
            return checked(select(value < 0, value + x.shape[axis], value), x.shape[axis])

        return x[[source_index(axis) if axis in by_axis else next(others) for axis in range(len(x.shape))]]

    return compute(out.shape, element)
