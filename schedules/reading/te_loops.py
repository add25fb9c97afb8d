"""This module turns TE into plain loops that do, step by step, what each stage says.

TVM builds these, and a program is compared with the result. So they take nothing from `create_prim_func` or from the
reader, and a meaning that either loses shows as a difference.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from tilewright.schedules.reading.nodes import Node, dtype_of, is_call, kind_of, substituted
from tilewright.schedules.reading.te_blocks import stages_of


def loops_of(arguments: Sequence[Node]) -> Node:
    """Return a PrimFunc that takes a buffer for each of these tensors."""
    buffers: dict[tuple[Node, int], Node] = {}
    statements = []
    for stage in stages_of(arguments):
        outputs = [stage.output(number) for number in range(stage.num_outputs)]
        for tensor in outputs:
            buffers[_key(tensor)] = tirx.decl_buffer(tensor.shape, tensor.dtype, tensor.name, layout=None)
        if kind_of(stage) == "ExternOp":
            pairs = zip((*stage.input_placeholders, *stage.output_placeholders), (*stage.inputs, *outputs), strict=True)
            statements.append(substituted(stage.body, {buffer: buffers[_key(tensor)] for buffer, tensor in pairs}))
        elif kind_of(stage) == "ComputeOp":
            for tensor, value in zip(outputs, stage.body, strict=True):
                element = _element(buffers[_key(tensor)], [axis.var for axis in stage.axis], value, buffers)
                statements.append(_in_loops(stage.axis, element))
    params = [buffers.pop(_key(tensor)) for tensor in arguments]
    body = [*map(tirx.AllocBuffer, buffers.values()), *statements]
    return tirx.PrimFunc(params, tirx.SeqStmt(body) if len(body) > 1 else body[0]).with_attr("s_tir", True)


def _key(tensor: Node) -> tuple[Node, int]:
    """Return a dictionary key for a tensor. A tensor with no axes cannot be a key itself, since it refuses ==."""
    return tensor.op, tensor.value_index


def _element(buffer: Node, indices: Sequence[Node], value: Node, buffers: Mapping[tuple[Node, int], Node]) -> Node:
    """Return the statement that computes one element of a stage."""

    def store(stored: Node) -> Node:
        return tirx.BufferStore(buffer, _over_buffers(stored, buffers).astype(buffer.dtype), indices)

    if kind_of(value) != "Reduce":
        return store(value)
    reducer = value.combiner
    first = value.init[0] if len(value.init) else reducer.identity_element[0]
    operands = {reducer.lhs[0]: tirx.BufferLoad(buffer, indices), reducer.rhs[0]: value.source[0]}
    update = store(substituted(reducer.result[0], operands))
    update = tirx.IfThenElse(_over_buffers(value.condition, buffers), update, None)
    return tirx.SeqStmt([store(first), _in_loops(value.axis, update)])


def _over_buffers(value: Node, buffers: Mapping[tuple[Node, int], Node]) -> Node:
    def loaded(call: Node) -> Node:
        if not is_call(call, "te.tensor_load"):
            return call
        tensor, *indices = call.args
        return tirx.BufferLoad(buffers[_key(tensor)], indices)

    return tvm_ffi.structural_map(value, (tvm.ir.Call, loaded))


def _in_loops(axes: Sequence[Node], body: Node) -> Node:
    """Wrap `body` in a loop for each axis. Each loop has a variable of its own, since stages may share an axis."""
    for axis in reversed(axes):
        step = tirx.Var(axis.var.name, dtype_of(axis.var))
        start, extent = (bound.astype(dtype_of(step)) for bound in (axis.dom.min, axis.dom.extent))
        body = tirx.For(step, start, extent, tirx.ForKind.SERIAL, substituted(body, {axis.var: step}))
    return body
