"""This module lists the stores of a PrimFunc in order, each with the loops and the block around it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import tvm

from tilewright.errors import InputError
from tilewright.schedules.reading.nodes import Node, find, is_integer, kind_of, substituted, variables_in


@dataclass(frozen=True)
class Context:
    """The loops and blocks that surround a statement.

    Attributes:
        axes: The range of each variable that the statement may use. A block's own axes hide the loops around it,
            however those were tiled.
        loops: The range of every loop around the statement, outermost first.
        block: The innermost block that has axes, if any.
        bindings: The axes of all blocks around the statement, as expressions of the loops.
        predicates: The conditions of those blocks, likewise.
        initialises: True if the statement lies in a block's `init`.
    """

    axes: Mapping[Node, Node] = field(default_factory=dict)
    loops: Mapping[Node, Node] = field(default_factory=dict)
    block: Node | None = None
    bindings: Mapping[Node, Node] = field(default_factory=dict)
    predicates: tuple[Node, ...] = ()
    initialises: bool = False

    @property
    def stepping(self) -> set[Node]:
        """The loops that step the axes. Any other loop only repeats the statement."""
        return variables_in([self.bindings.get(axis, axis) for axis in self.axes])


@dataclass(frozen=True)
class Store:
    """A store with its context. `bound` has the expressions that the variables of `Bind` statements stand for."""

    statement: Node
    context: Context
    bound: Mapping[Node, Node]

    @property
    def buffer(self) -> Node:
        return self.statement.buffer

    @property
    def loads(self) -> list[Node]:
        return find([self.statement.value, *self.bound.values()], tvm.ir.TensorLoad)


def stores_of(function: Node) -> list[Store]:
    """Return a function's stores in order.

    They are read one after the other, each over its whole buffer. A function in which that is not what they mean is
    refused.
    """
    stores = list(_walk(function.body, Context(), {}))
    _refuse_overwritten_operands(stores)
    _refuse_carried_values(stores)
    return stores


def is_reduced(axis: Node) -> bool:
    return bool(axis.iter_type == axis.CommReduce)


def _walk(statement: Node, context: Context, bound: dict[Node, Node]) -> Iterator[Store]:
    """Yield the stores within a statement. The kinds that are skipped, allocations and no-ops, compute nothing."""
    kind = kind_of(statement)
    if kind == "BufferStore":
        yield Store(statement, context, dict(bound))
    elif kind == "SeqStmt":
        for part in statement.seq:
            yield from _walk(part, context, bound)
    elif kind == "Bind":
        bound[statement.var] = statement.value
    elif kind == "For":
        loop = {statement.loop_var: tvm.ir.Range.from_min_extent(statement.min, statement.extent)}
        inner = dataclasses.replace(context, axes={**context.axes, **loop}, loops={**context.loops, **loop})
        yield from _walk(statement.body, inner, dict(bound))
    elif kind == "SBlockRealize":
        block, inner = statement.block, _entered(statement, context)
        if block.init is not None:
            spatial = {axis.var: axis.dom for axis in block.iter_vars if not is_reduced(axis)}
            yield from _walk(block.init, dataclasses.replace(inner, axes=spatial, initialises=True), dict(bound))
        yield from _walk(block.body, inner, dict(bound))


def _entered(realize: Node, context: Context) -> Context:
    """Return the context inside a block, which has the block's axes and their bindings to the outer loops."""
    block = realize.block
    if not _only_ends_a_tiling(realize.predicate, realize):
        raise InputError(f"the block {block.name_hint} has a `where`; write it as if_then_else in the stored value")
    if not len(block.iter_vars):
        return context
    values = substituted(realize.iter_values, context.bindings)
    return dataclasses.replace(
        context,
        axes={axis.var: axis.dom for axis in block.iter_vars},
        block=block,
        bindings={**context.bindings, **{axis.var: v for axis, v in zip(block.iter_vars, values, strict=True)}},
        predicates=(*context.predicates, substituted(realize.predicate, context.bindings)),
    )


def _only_ends_a_tiling(predicate: Node, realize: Node) -> bool:
    """Return whether a predicate just keeps axes within their extents, as a split that does not divide must."""
    if kind_of(predicate) == "And":
        return _only_ends_a_tiling(predicate.a, realize) and _only_ends_a_tiling(predicate.b, realize)
    if kind_of(predicate) != "LT":
        return is_integer(predicate, 1)
    same = tvm.sym.Analyzer().can_prove_equal
    axes = zip(realize.iter_values, realize.block.iter_vars, strict=True)
    return any(same(predicate.a, value) and same(predicate.b, axis.dom.min + axis.dom.extent) for value, axis in axes)


def _refuse_overwritten_operands(stores: Sequence[Store]) -> None:
    """Refuse a `Bind` whose loads change before its variable is used, since the expression is read at that use."""
    for writer, reader in itertools.combinations([store for store in stores if store.bound], 2):
        used = variables_in([reader.statement.value, reader.statement.indices])
        for variable, value in reversed(list(reader.bound.items())):
            if variable in used:
                used |= variables_in(value)
                sources = {load.source for load in find(value, tvm.ir.TensorLoad)}
                if variable in writer.bound and writer.buffer in sources:
                    raise InputError(f"{variable.name} is used after a store to {writer.buffer.name}, which it loads")


def _refuse_carried_values(stores: Sequence[Store]) -> None:
    """Refuse a loop that two stores share, unless each iteration keeps to its own elements."""
    for reader in stores:
        for load, writer in itertools.product(reader.loads, stores):
            if writer is reader or not load.source.same_as(writer.buffer):
                continue
            same_element = {a for a, b in zip(load.indices, writer.statement.indices, strict=True) if a.same_as(b)}
            shares_an_axis = (set(reader.context.axes) & set(writer.context.axes)) - same_element
            if shares_an_axis or _reduction_loops(writer.context) & reader.context.stepping:
                raise InputError(
                    f"{load.source.name} is read in a loop that is still writing it, and a scan cannot be scheduled"
                )


def _reduction_loops(context: Context) -> set[Node]:
    """Return the loops that only step a block's reduction axes."""
    if context.block is None or context.initialises:
        return set()
    reduced = variables_in([context.bindings[axis.var] for axis in context.block.iter_vars if is_reduced(axis)])
    spatial = variables_in([context.bindings[axis.var] for axis in context.block.iter_vars if not is_reduced(axis)])
    return reduced - spatial
