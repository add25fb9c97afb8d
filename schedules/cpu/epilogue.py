"""The pointwise stages of a TE definition, applied to the sums of one register tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi

from tilewright.schedules.cpu import vector_math
from tilewright.schedules.cpu.emit import Expr, Memory, index, lanes_of, loop, narrow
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
            self.vector(sums, slot + r * stride + start, row + r, column + start, lanes)

        with loop(0, rows) as r:
            if whole:
                with loop(0, whole) as v:
                    vector(r, v * self.lanes, self.lanes)
            if rest:
                vector(r, whole * self.lanes, rest)

    def vector(self, sums: Memory, start: Expr, row: Expr, column: Expr, lanes: int) -> None:
        """Each stage hands its vector to the next through memory, which LLVM turns back into a register.
        TVM's simplifier would otherwise expand a chain of activations into a tree, for minutes."""
        output = self.definition.output
        for stage in self.definition.stages:
            result = Memory.stack(sums.dtype, lanes)
            with lanes_of(lanes) as lane:
                result.store(lane, self._element(stage, sums.load(start + lane), self._position(row, column + lane)))
            sums, start = result, 0
        with lanes_of(lanes) as lane:
            out = self.memories[output.name]
            out.store(_flat(output, self._position(row, column + lane)), narrow(sums.load(lane), out.dtype))

    def _position(self, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        return (column, row) if self.transposed else (row, column)

    def _element(self, stage: Any, before: Expr, position: Sequence[Expr]) -> Expr:
        axes = {axis.var: at for axis, at in zip(stage.op.axis, position, strict=True)}

        def lower(call: Any) -> Expr:
            if function := vector_math.FUNCTIONS.get(call.op.name.removeprefix("tirx.")):
                return function(*call.args)
            if call.op.name != "te.tensor_load":
                return call
            tensor, *indices = call.args
            if tensor.name not in self.definition.inputs:
                return before
            memory, offset = self.memories[tensor.name], _flat(tensor, [axes[axis] for axis in indices])
            return memory.load(offset) if memory.dtype == "int32" else memory.load_float(offset)

        return tvm_ffi.structural_map(stage.op.body[0], (tvm.ir.Call, lower))


def _flat(tensor: Any, position: Sequence[Expr]) -> Expr:
    offset = index(position[0])
    for extent, coordinate in zip(tensor.shape[1:], position[1:], strict=True):
        offset = offset * extent.astype("int64") + coordinate
    return offset
