"""Two ways to keep the test for spilled codes out of an inner loop, by emitting the loop once for each case."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tvm import tirx

from tilewright.schedules.cpu.codes import ESCAPE_BITS, CodeMemory, lanes_equal, limited_bits, out_of_line, rarely
from tilewright.schedules.cpu.emit import Memory, index, let, when, zeros
from tilewright.schedules.cpu.loops.values import Scope
from tilewright.search_space.ir.expressions import (
    CODES,
    Expr,
    nodes,
)


def optimistically(scope: Scope, expressions: Sequence[Expr], emit: Callable[[Scope], None]) -> None:
    """Emit a small piece of work first as if no code spilled, and again in a branch that is taken if one did.

    That keeps branches out of its inner loop. The work must give the same result when it is repeated.
    """
    if not any(node.dtype == CODES for node in nodes(tuple(expressions))):
        emit(scope)
        return
    largest = Memory.stack("uint32", scope.lanes)
    largest.store(0, zeros("uint32", scope.lanes), scope.lanes)
    coded = {name: memory for name, memory in scope.memories.items() if isinstance(memory, CodeMemory)}
    emit(scope.having(**{name: replace(memory, largest=largest) for name, memory in coded.items()}))
    with rarely(tirx.NE(lanes_equal(limited_bits(largest.load(0, scope.lanes)), ESCAPE_BITS), index(0))), out_of_line():
        emit(scope)


def by_marks(scope: Scope, expressions: Sequence[Expr]) -> Iterator[Scope]:
    """Yield the scope in which to compute the expressions.

    If they read codes, yield two, each in a branch of its own. In the first no code has spilled, so all are loaded as
    plain bytes.
    """
    read = {node.buffer for node in nodes(tuple(expressions)) if (node.op, node.dtype) == ("read", CODES)}
    coded = {name: memory for name, memory in scope.memories.items() if name in read and isinstance(memory, CodeMemory)}
    if not coded:
        yield scope
        return
    marked = let(functools.reduce(tirx.Or, (memory.any_marked for memory in coded.values())))
    with when(tirx.Not(marked)):
        yield scope.having(**{name: replace(memory, may_spill=False) for name, memory in coded.items()})
    with when(marked):
        yield scope
