"""The look-up of rows in a weight that is packed for a low-bit product.

A row is one column of a panel, so it is read code by code.
"""

from __future__ import annotations

from collections.abc import Mapping

from tvm import tirx

from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    bits_as,
    digits,
    function_of,
    index,
    let,
    loop,
    minimum,
    narrow,
    opaque,
    when,
    widen,
)
from tilewright.schedules.cpu.gemm.decoders import with_factors
from tilewright.search_space.cpu.embedding import EmbeddingSpace
from tilewright.search_space.ir.expressions import BAD_INDEX
from tilewright.search_space.layouts.code_panels import CodePanels
from tilewright.search_space.space import Knobs
from tilewright.search_space.specs import DTYPE_BYTES


def schedule(space: EmbeddingSpace, knobs: Knobs) -> tirx.PrimFunc:
    """Return the kernel. An id outside the weight sets the failure flag, and reads the nearest row."""
    op, panels = space.op, space.panels
    dtypes = {"weight": "uint8", "ids": "int64", "out": op.dtype, "failure": "int32"}

    def body(size: TirExpr, tensors: Mapping[str, TirExpr]) -> None:
        """Emit the look-up, one code at a time. An id that is out of range is clamped and reported as a failure."""
        weight, ids, out, failure = (Memory.of(tensors[name], dtype) for name, dtype in dtypes.items())
        failure.store(0, tirx.const(0, "int32"))
        levels = Memory.stack("float32", len(op.weight.codes.levels))
        for code, level in enumerate(op.weight.codes.levels):
            levels.store(code, tirx.const(level, "float32"))
        with loop(0, size) as row:
            wanted = opaque(ids.load(row))
            number = opaque(tirx.max(minimum(wanted, op.n - 1), index(0)))
            with when(tirx.NE(number, wanted)):
                failure.store(0, tirx.const(BAD_INDEX, "int32"))
            column = _Column(weight, panels, number)
            with loop(0, op.k) as k:
                out.store(row * op.k + k, narrow(column.value(levels, opaque(k)), op.dtype))

    return function_of(list(dtypes), body)


class _Column:
    """A reader of one column of the packed panels, which is one row of the embedding."""

    def __init__(self, weight: Memory, panels: CodePanels, number: TirExpr) -> None:
        self._weight, self._panels, last = weight, panels, panels.strips[-1]
        panel, self._column = digits(number, [0, panels.width])
        self._first = opaque(panel * panels.width)
        self._width = opaque(tirx.Select(panel < last.first, index(panels.width), index(last.width)))

    def value(self, levels: Memory, k: TirExpr) -> TirExpr:
        """Return the dequantised value of input `k`. `levels` has the value of each code."""
        panels, form = self._panels, self._panels.weight
        group = digits(k, [0, form.group_size or panels.k])[0]
        start = let((self._first * panels.groups + group * self._width) * panels.group_bytes + panels.scales_at)

        def stored(dtype: str, before: TirExpr) -> TirExpr:
            size = DTYPE_BYTES[dtype]
            return self._weight.load(start + before * self._width + self._column * size, size)

        def real(dtype: str, before: int) -> TirExpr:
            return let(widen(stored(dtype, before), dtype, 1))

        scale = real(form.scale_dtype, 0) if panels.scale_bytes else tirx.const(1, "float32")
        zero = real(form.zero_dtype, panels.scale_bytes) if panels.zero_bytes else None
        if form.subgroup_size:
            subgroup = digits(k - group * form.group_size, [0, form.subgroup_size])[0]
            before = subgroup * panels.factor_bytes + (panels.scale_bytes + panels.zero_bytes)
            scale, zero = with_factors(form, scale, zero, stored(form.factor_dtype, before))
        level = levels.load(self._code(k))
        if zero is None:
            return level * scale
        return level * scale - zero if form.zeros == "rescale" else (level - zero) * scale

    def _code(self, k: TirExpr) -> TirExpr:
        """Return the code of input `k`. It may straddle two bytes of its cell."""
        panels = self._panels
        block, within = digits(k, [0, panels.block])
        unit, position = digits(within, [0, panels.unit])
        cell, field = (
            digits(position, [0, panels.run])[::-1] if panels.by_field else digits(position, [0, panels.fields])
        )
        plane, shift = digits(field * panels.bits, [0, 8])
        units = self._first * panels.units + (block * panels.block_units + unit) * self._width
        start = let(units * panels.unit_bytes + self._column * panels.run + cell)
        low, high = (
            bits_as("uint8", self._weight.load(start + byte * self._width * panels.run)).astype("int64")
            for byte in (plane, minimum(plane + 1, panels.planes - 1))
        )
        return opaque(((low | high << 8) >> shift) & index(2**panels.bits - 1))
