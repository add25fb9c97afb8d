"""This module turns TE into the blocks of TIR that are read, and that a user's schedule transforms.

TVM's `create_prim_func` makes the blocks. It drops a reduction's `where` and `init`, and simplifies floats as if they
were real numbers, so each stage that this would change is first written in a form that survives it.
"""

from __future__ import annotations

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import te, tirx

from tilewright.errors import InputError
from tilewright.schedules.reading.exact_floats import kept_exact
from tilewright.schedules.reading.fields import refuse_unread
from tilewright.schedules.reading.nodes import Node, dtype_of, is_integer, kind_of, substituted, variables_in
from tilewright.schedules.reading.values import FOLDS
from tilewright.search_space.arguments import one_of
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import DTYPES, REALS, compute_dtype


def blocks_of(arguments: Sequence[Node]) -> Node:
    """Return a PrimFunc that takes a buffer for each of these tensors, and has a block for each stage."""
    refuse_unread(list(arguments))
    listed = {tensor.op for tensor in arguments}
    for stage in stages_of(arguments):
        if kind_of(stage) == "PlaceholderOp" and stage not in listed:
            raise InputError(f"the placeholder {stage.name} is read, but is not among the tensors")
    rewritten = _rewritten(arguments)
    try:
        return te.create_prim_func(rewritten)
    except (RuntimeError, TypeError, ValueError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise InputError(f"TVM cannot make a function of these tensors: {reason}") from None


def stages_of(arguments: Sequence[Node]) -> list[Node]:
    """Return the operations that the tensors depend on, each after those that it reads."""
    ordered: dict[Node, None] = {}
    pending = [(tensor.op, False) for tensor in reversed(arguments)]
    while pending:
        stage, inputs_done = pending.pop()
        if inputs_done:
            ordered[stage] = None
        elif stage not in ordered:
            pending += [(stage, True), *((tensor.op, False) for tensor in stage.input_tensors)]
    return list(ordered)


def _rewritten(arguments: Sequence[Node]) -> list[Node]:
    """Return the tensors of a copy of the graph, whose stages keep their names."""
    copies: dict[Node, Node] = {}

    def copy_of(tensor: Node) -> Node:
        return copies[tensor.op].output(tensor.value_index)

    for stage in stages_of(arguments):
        if kind_of(stage) == "PlaceholderOp":
            copies[stage] = stage
        elif kind_of(stage) == "ExternOp":
            buffers = stage.input_placeholders, stage.output_placeholders
            parts = list(map(copy_of, stage.inputs)), *buffers, stage.body
            copies[stage] = tvm.get_global_func("te.ExternOp")(stage.name, stage.tag, stage.attrs, *parts)
        else:
            body = [
                _plain_reduction(stage.name, value) if kind_of(value) == "Reduce" else value for value in stage.body
            ]
            body = kept_exact(tvm_ffi.structural_map(body, (te.Tensor, copy_of)))
            copies[stage] = tvm.get_global_func("te.ComputeOp")(stage.name, stage.tag, stage.attrs, stage.axis, body)
    return list(map(copy_of, arguments))


def _plain_reduction(name: str, reduction: Node) -> Node:
    """Return the same reduction with `where` as part of its term, and `init` as its reducer's first value."""
    if len(reduction.source) != 1:
        raise InputError(f"{name} is a reduction of several values, which is not supported")
    if is_integer(reduction.condition, 1) and not len(reduction.init):
        return reduction

    reducer, dtype = reduction.combiner, one_of("a dtype", dtype_of(reduction), DTYPES)
    (total,), (item,), (combined,), (source,) = reducer.lhs, reducer.rhs, reducer.result, reduction.source
    sides = [combined.a, combined.b] if kind_of(combined) in FOLDS else []
    terms = [side for side in sides if total not in variables_in(side)]
    if len(terms) != 1 or not any(side.same_as(total) for side in sides):
        raise InputError(f"the reducer of {name} is not a sum, product, max or min")

    term = substituted(terms[0], {item: source})
    if not is_integer(reduction.condition, 1):
        neutral = tensors.identity(FOLDS[kind_of(combined)], compute_dtype(dtype)).number
        neutral = tirx.const(float(neutral) if dtype in REALS else neutral, dtype)
        term = tirx.if_then_else(reduction.condition, term, neutral)
    first = reduction.init[0].astype(dtype) if len(reduction.init) else reducer.identity_element[0]
    reducer = tirx.CommReducer([total], [item], [type(combined)(total, item)], [first])
    # `init` stays, since TVM finds through it the stage that it reads.
    return tirx.Reduce(reducer, [term], reduction.axis, tirx.const(True), 0, reduction.init)
