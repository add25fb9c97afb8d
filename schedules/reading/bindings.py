"""This module checks that the loops around a block visit the axes that it declares, since only those are read."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import tvm
from tvm import tirx

from tilewright.errors import InputError
from tilewright.schedules.reading.nodes import Node, is_integer, kind_of, variables_in
from tilewright.schedules.reading.stores import Context, Store, is_reduced


def refuse_partial_blocks(stores: Sequence[Store], params: Collection[Node]) -> None:
    """Raise an `InputError` for a block whose loops skip or repeat some of its points, where that would show."""
    for store in stores:
        context, block = store.context, store.context.block
        if block is None or context.initialises:
            continue
        around = {variable: span for variable, span in context.loops.items() if variable not in context.axes}
        if not any(load.source.same_as(store.buffer) for load in store.loads):  # then storing again changes nothing
            around = {variable: span for variable, span in around.items() if variable in context.stepping}
        if _visit_once(around, block.iter_vars, context):
            continue
        # A stage that is computed within its reader's loops computes only what they read, and some of that twice.
        is_stage = store.buffer not in params
        if not (is_stage and _reduces_whole(around, context)):
            raise InputError(
                f"the loops around the block {block.name_hint} must visit each point of its axes once, "
                "and a reduction's first point first"
            )


def _reduces_whole(loops: Mapping[Node, Node], context: Context) -> bool:
    """Return whether each element that the block computes takes all of its terms, once."""
    assert context.block is not None
    reduced = [axis for axis in context.block.iter_vars if is_reduced(axis)]
    reducing = variables_in([context.bindings[axis.var] for axis in reduced])
    order = [variable for variable, span in loops.items() if not is_integer(span.extent, 1)]
    outermost = next((depth for depth, variable in enumerate(order) if variable in reducing), len(order))
    reducing_loops = {variable: span for variable, span in loops.items() if variable in reducing}
    return context.stepping.issuperset(order[outermost:]) and _visit_once(reducing_loops, reduced, context)


def _visit_once(loops: Mapping[Node, Node], axes: Sequence[Node], context: Context) -> bool:
    """Return whether the iterations of these loops and the points of these axes correspond one to one."""
    same, values = tvm.sym.Analyzer().can_prove_equal, [context.bindings[axis.var] for axis in axes]
    untiled = {
        value: axis
        for value, axis in zip(values, axes, strict=True)
        if value in loops and same(loops[value].min, axis.dom.min) and same(loops[value].extent, axis.dom.extent)
    }
    if len(untiled) == len(axes) == len(loops):
        return True

    conditions = [part for whole in context.predicates for part in _conjuncts(whole) if variables_in(part) & set(loops)]
    predicate = tirx.all(*conditions) if conditions else tirx.const(True)
    walks = tvm.sym.detect_iter_map(values, dict(loops), predicate, "bijective").indices
    if len(walks) != len(axes):
        return False
    for axis, walk in zip(axes, walks, strict=True):
        extent, step = (walk.args[0].extent, walk.args[0].scale) if len(walk.args) else (1, tirx.const(1))
        forwards = is_integer(step, 1) and same(walk.base, axis.dom.min)
        backwards = is_integer(step, -1) and same(walk.base, axis.dom.min + axis.dom.extent - 1)
        if len(walk.args) > 1 or not same(extent, axis.dom.extent):
            return False
        if not (forwards or (backwards and not is_reduced(axis))):
            return False
    return True


def _conjuncts(predicate: Node) -> list[Node]:
    return [*_conjuncts(predicate.a), *_conjuncts(predicate.b)] if kind_of(predicate) == "And" else [predicate]
