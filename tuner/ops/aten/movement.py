"""Lowerings of operators that only move elements. They become index arithmetic, and copy nothing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.aten.registry import Complex, OutputSpec, at, cast, compute, each_part, lowering, replaced, select
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import Expr, Size, below, checked, index_atom
from tilewright.search_space.ir.simplify import never_negative

aten = torch.ops.aten

lowering("clone", "alias", "detach", "lift_fresh", "lift_fresh_copy")(lambda out, x, **_: x)
lowering("expand")(lambda out, x, *_, **__: compute(out.shape, lambda *i: at(x, i)))


@lowering(aten.view.default, torch_compat.aten_unsafe_view, "squeeze", "unsqueeze")
def _view(out: OutputSpec, x: Any, *_: Any) -> Any:
    return each_part(lambda part: tensors.reshaped(part, out.shape), x)


@lowering("permute")
def _permute(_: OutputSpec, x: Any, order: Sequence[int]) -> Any:
    return each_part(lambda part: tensors.permuted(part, [axis % len(order) for axis in order]), x)


@lowering("transpose", "t")
def _transpose(out: OutputSpec, x: Any, a: int = 0, b: int = -1) -> Any:
    order = list(range(len(x.shape)))
    if order:
        order[a], order[b] = order[b], order[a]
    return _permute(out, x, order)


def with_an_axis(x: Any) -> Any:
    """torch lets an operator name axis 0 of a tensor that has none."""
    return x if x.shape else _view(OutputSpec((1,), x.dtype), x)


def _from_start(place: Size, extent: Size) -> Size:
    return place if never_negative(place) or not never_negative(-place) else place + extent


def _start(start: Size | None, extent: Size) -> Size:
    """As Python clips a slice's start. Past the end, the slice is empty anyway."""
    start = _from_start(start or 0, extent)
    return start if never_negative(start) else index_atom("most", start, 0)


@lowering("slice")
def _slice(out: OutputSpec, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1) -> Any:
    dim %= len(x.shape)
    return compute(out.shape, lambda *i: x[replaced(i, dim, _start(start, x.shape[dim]) + i[dim] * step)])


@lowering("select")
def _select(out: OutputSpec, x: Any, dim: int, index: Size) -> Any:
    dim %= len(x.shape)
    place = _from_start(index, x.shape[dim])
    if not (never_negative(place) and never_negative(x.shape[dim] - 1 - place)):
        place = checked(cast(place, "int64"), x.shape[dim])
    return compute(out.shape, lambda *i: x[(*i[:dim], place, *i[dim:])])


@lowering("unfold")
def _unfold(out: OutputSpec, x: Any, dim: int, _: int, step: int) -> Any:
    if not x.shape:
        return compute(out.shape, lambda *_: x[()])
    dim %= len(x.shape)
    return compute(out.shape, lambda *i: x[replaced(i[:-1], dim, i[dim] * step + i[-1])])


@lowering("diagonal")
def _diagonal(out: OutputSpec, x: Any, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    shifts = {first % len(x.shape): max(-offset, 0), second % len(x.shape): max(offset, 0)}

    def element(*i: Size) -> Any:
        others = iter(i)
        return x[[i[-1] + shifts[axis] if axis in shifts else next(others) for axis in range(len(x.shape))]]

    return compute(out.shape, element)


@lowering("split_with_sizes")
def _split(_: OutputSpec, x: Any, sizes: Sequence[Size], dim: int = 0) -> Any:
    dim %= len(x.shape)
    starts = itertools.accumulate(sizes, initial=0)
    return [
        _slice(OutputSpec(replaced(x.shape, dim, n), x.dtype), x, dim, start)
        for n, start in zip(sizes, starts, strict=False)
    ]


@lowering("slice_scatter")
def _slice_scatter(
    out: OutputSpec, x: Any, part: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    dim %= len(x.shape)

    def element(*i: Size) -> Any:
        place = i[dim] - _start(start, x.shape[dim])
        inside = ~below(place, 0) & below(place, part.shape[dim] * step) & below(place % step, 1)
        return select(inside, cast(part[replaced(i, dim, place // step)], out.dtype), x[i])

    return compute(out.shape, element)


@lowering("select_scatter")
def _select_scatter(out: OutputSpec, x: Any, part: Any, dim: int, index: Size) -> Any:
    dim %= len(x.shape)
    return _slice_scatter(out, x, _view(OutputSpec(replaced(x.shape, dim, 1), part.dtype), part), dim, index)


@lowering("cat")
def _cat(out: OutputSpec, parts: Sequence[Any], dim: int = 0) -> Any:
    dim %= len(out.shape)
    parts = [part for part in parts if math.prod(part.shape) != 0]
    starts = list(itertools.accumulate((part.shape[dim] for part in parts), initial=0))

    def element(*i: Size) -> Any:
        values = [
            cast(part[replaced(i, dim, i[dim] - start)], out.dtype) for part, start in zip(parts, starts, strict=False)
        ]
        value = values.pop() if values else cast(0, out.dtype)
        for earlier, end in reversed(list(zip(values, starts[1:], strict=False))):
            value = select(below(i[dim], end), earlier, value)
        return value

    return compute(out.shape, element)


@lowering("constant_pad_nd")
def _pad(out: OutputSpec, x: Any, pad: Sequence[Size], value: Any = 0) -> Any:
    before, fill = [0] * (len(x.shape) - len(pad) // 2) + list(pad[::2])[::-1], cast(value, out.dtype)
    if isinstance(x, Complex):
        return Complex(*(tensors.padded(getattr(x, p), before, out.shape, getattr(fill, p)) for p in ("real", "imag")))
    return tensors.padded(x, before, out.shape, fill)


@lowering("replication_pad1d", "replication_pad2d", "replication_pad3d")
def _pad_with_edges(out: OutputSpec, x: Any, pad: Sequence[Size], mirrored: bool = False) -> Any:
    before = [0] * (len(x.shape) - len(pad) // 2) + list(pad[::2])[::-1]

    def source(index: Size, shift: Size, extent: Size, size: Size) -> Size:
        edge = index if (shift, extent) == (0, size) else index_atom("clamp", index - shift, 0, extent - 1)
        return 2 * edge - (index - shift) if mirrored else edge

    return compute(out.shape, lambda *i: x[list(map(source, i, before, x.shape, out.shape))])


lowering("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(functools.partial(_pad_with_edges, mirrored=True))


@lowering("flip")
def _flip(out: OutputSpec, x: Any, dims: Sequence[int]) -> Any:
    flipped = {dim % max(len(x.shape), 1) for dim in dims}
    return compute(
        out.shape, lambda *i: x[[x.shape[a] - 1 - index if a in flipped else index for a, index in enumerate(i)]]
    )


@lowering("repeat")
def _repeat(out: OutputSpec, x: Any, _: Sequence[Size]) -> Any:
    own = slice(len(out.shape) - len(x.shape), None)
    return compute(
        out.shape, lambda *i: x[[index_atom("remainder", index, n) for index, n in zip(i[own], x.shape, strict=True)]]
    )


@lowering("tril")
def _tril(out: OutputSpec, x: Any, diagonal: Size = 0) -> Any:
    return compute(out.shape, lambda *i: select(below(i[-1] - i[-2], diagonal + 1), x[i], cast(0, out.dtype)))


@lowering("triu")
def _triu(out: OutputSpec, x: Any, diagonal: Size = 0) -> Any:
    return compute(out.shape, lambda *i: select(below(i[-1] - i[-2], diagonal), cast(0, out.dtype), x[i]))


@lowering("view_as_real")
def _view_as_real(out: OutputSpec, x: Complex) -> Any:
    return compute(out.shape, lambda *i: select(below(i[-1], 1), x.real[i[:-1]], x.imag[i[:-1]]))


@lowering("view_as_complex")
def _view_as_complex(out: OutputSpec, x: Expr) -> Any:
    return compute(out.shape, lambda *i: Complex(x[(*i, 0)], x[(*i, 1)]))


@lowering("embedding")
def _embedding(out: OutputSpec, table: Any, indices: Expr, *_: Any) -> Any:
    return compute(out.shape, lambda *i: table[checked(indices[i[:-1]], table.shape[0]), i[-1]])


@lowering("gather")
def _gather(out: OutputSpec, x: Any, dim: int, indices: Expr, **_: Any) -> Any:
    if math.prod(out.shape) == 0:  # then the indices may have any rank
        return compute(out.shape, lambda *_: cast(0, out.dtype))
    x = with_an_axis(x)
    dim %= len(x.shape)
    return compute(out.shape, lambda *i: x[replaced(i or [0], dim, checked(indices[i], x.shape[dim]))])


@lowering("index_select")
def _index_select(out: OutputSpec, x: Any, dim: int, indices: Expr) -> Any:
    x = with_an_axis(x)
    dim %= len(x.shape)
    return compute(
        out.shape, lambda *i: x[replaced(i, dim, checked(at(indices, i[dim : dim + 1] or [0]), x.shape[dim]))]
    )


@lowering("index", torch_compat.aten_unsafe_index)
def _index(out: OutputSpec, x: Any, indices: Sequence[Expr | None]) -> Any:
    """The indices' shared axes stand where they stood if they are neighbours, and else in front."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in given.values()):
        raise InputError("indexing by a mask gives a shape that depends on the data")
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    shared = slice(first, first + len(out.shape) - len(x.shape) + len(given))

    def element(*i: Size) -> Any:
        others = iter((*i[: shared.start], *i[shared.stop :]))

        def place(axis: int) -> Size:
            value = cast(at(given[axis], i[shared]), "int64")
            return checked(select(value < 0, value + x.shape[axis], value), x.shape[axis])

        return x[[place(axis) if axis in given else next(others) for axis in range(len(x.shape))]]

    return compute(out.shape, element)
