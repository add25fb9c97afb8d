"""The pointwise stage of a TE definition, applied to the sums of one register tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi

from tilewright.schedules.cpu import vector_math
from tilewright.schedules.cpu.emit import Expr, Memory, index, lanes_of, loop
from tilewright.schedules.definitions.linear import Contraction


class Epilogue:
    """`memories` holds the definition's inputs and its output, by name."""

    def __init__(self, definition: Contraction, memories: Mapping[str, Memory], transposed: bool, lanes: int):
        self.definition = definition
        self.memories = memories
        self.transposed = transposed
        self.lanes = lanes

    def finish(self, sums: Memory, slot: Expr, stride: int, row: Expr, rows: Expr, column: Expr, columns: int) -> None:
        """Write the outputs of the tile whose sums start at `slot`, `stride` apart from row to row."""
        whole, rest = divmod(columns, self.lanes)

        def vector(r: Expr, start: Expr, lanes: int) -> None:
            with lanes_of(lanes) as lane:
                self._element(sums.load(slot + r * stride + start + lane), row + r, column + start + lane)

        with loop(0, rows) as r:
            if whole:
                with loop(0, whole) as v:
                    vector(r, v * self.lanes, self.lanes)
            if rest:
                vector(r, whole * self.lanes, rest)

    def _element(self, product: Expr, row: Expr, column: Expr) -> None:
        result, output = self.definition.result, self.definition.output
        position = (column, row) if self.transposed else (row, column)
        axes = {axis.var: value for axis, value in zip(result.op.axis, position, strict=True)}

        def lower(call: Any) -> Expr:
            if call.op.name in vector_math.FUNCTIONS:
                return vector_math.FUNCTIONS[call.op.name](*call.args)
            if call.op.name != "te.tensor_load":
                return call
            tensor, *indices = call.args
            if tensor.same_as(self.definition.product):
                return product
            return self.memories[tensor.name].load_float(_flat(tensor, [axes[axis] for axis in indices]))

        value = tvm_ffi.structural_map(result.op.body[0], (tvm.ir.Call, lower))
        self.memories[output.name].store_float(_flat(output, position), value)


def _flat(tensor: Any, position: Sequence[Expr]) -> Expr:
    offset = index(position[0])
    for extent, coordinate in zip(tensor.shape[1:], position[1:], strict=True):
        offset = offset * extent.astype("int64") + coordinate
    return offset
