"""A program's expressions as TIR, in one thread. Reads and writes that fill an aligned vector become one access."""

from __future__ import annotations

import functools
import operator
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tvm import tirx

from tilewright.schedules.cuda.arithmetic import computed, converted, is_set
from tilewright.schedules.cuda.emit import Expr, as_type, held_as, let, log2, select, when
from tilewright.schedules.cuda.launches import FAILURE, Thread
from tilewright.search_space.cuda.device import VECTOR_BYTES
from tilewright.search_space.cuda.gemm import divisor
from tilewright.search_space.ir import expressions as source
from tilewright.search_space.ir.expressions import BAD_INDEX, HALVES, REALS, ZERO_DIVISOR, Size, nodes, terms_of
from tilewright.search_space.operators.base import DTYPE_BYTES


def vectors(accesses: Iterable[source.Expr]) -> Iterator[list[source.Expr]]:
    """Reads, or writes, as runs of neighbours."""
    groups: dict[tuple[str, Size, str], dict[int, source.Expr]] = defaultdict(dict)
    for access in accesses:
        constant = terms_of(access.offset).get((), 0)
        groups[access.buffer, access.offset - constant, access.dtype][constant] = access
    for (_, base, dtype), left in groups.items():
        width = divisor(base, VECTOR_BYTES // DTYPE_BYTES[dtype])
        while left:
            for first in [place for place in sorted(left) if place % width == 0]:
                if all(first + i in left for i in range(width)):
                    yield [left.pop(first + i) for i in range(width)]
            width //= 2


class ThreadValues:
    """Each value is computed once, so an instance serves only the statement list in which it was made. `at` makes one
    for further variables, which knows all that this one does."""

    def __init__(self, thread: Thread, numbers: Mapping[str, Expr], outer: ThreadValues | None = None) -> None:
        self.thread, self.numbers = thread, numbers
        self.known: ChainMap[source.Expr, Expr] = outer.known.new_child() if outer else ChainMap()
        self._runs: dict[source.Expr, list[source.Expr]] = {}

    def at(self, numbers: Mapping[str, Expr]) -> ThreadValues:
        return ThreadValues(
            self.thread, {**self.numbers, **{name: let(value) for name, value in numbers.items()}}, self
        )

    def index(self, size: Size) -> Expr:
        terms = [functools.reduce(operator.mul, map(self, atoms), f) for atoms, f in terms_of(size).items()]
        # The constant comes last, where it becomes part of an address.
        return functools.reduce(operator.add, reversed(terms), 0)

    def load(self, item: Any) -> None:
        """All that `item` reads, so that the loads are in flight together."""
        reads = [node for node in nodes(item) if node.op == "read" and node not in self.known]
        self._runs |= {read: run for run in vectors(reads) for read in run}
        for read in reads:
            self(read)

    def write(self, effects: Sequence[source.Expr], live: Expr = True) -> None:
        for run in vectors(effects):
            # The store rounds anyway.
            stored = (effect.value for effect in run)
            rounded = (
                v.value if v.op == "cast" and v.dtype in HALVES and v.value.dtype == "float32" else v for v in stored
            )
            values, place = list(map(self, rounded)), as_type("int64", self.index(run[0].offset))
            with when(live):
                self.thread.memories[run[0].buffer].write(place, run[0].dtype, values)

    def __call__(self, root: source.Expr) -> Expr:
        if root.op in ("var", "sym"):
            return (self.numbers if root.op == "var" else self.thread.symbols)[root.name]
        pending = [root]
        while pending:
            node = pending[-1]
            operands = () if node in self.known else node.args
            if missing := [arg for arg in operands if isinstance(arg, source.Expr) and arg not in self.known]:
                pending += reversed(missing)
            elif pending.pop() not in self.known:
                self.known[node] = let(self._computed(node))
        return self.known[root]

    def _computed(self, node: source.Expr) -> Expr:
        if node.op == "const":
            return tirx.const(float(node.number) if node.dtype in REALS else node.number, held_as(node.dtype))
        if node.op == "read":
            run = self._runs.get(node, [node])
            place = as_type("int64", self.index(run[0].offset))
            self.known.update(
                zip(run, self.thread.memories[node.buffer].read(place, node.dtype, len(run)), strict=True)
            )
            return self.known[node]
        if node.op in ("index", "negative"):
            value = as_type("int64", self.index(node.value))
            return value if node.op == "index" else (value < 0).astype("int32")
        if node.op == "checked":
            value = self(node.value)
            bad = let(tirx.Or(value < 0, value >= self.index(node.bound)))
            self._fail(bad, BAD_INDEX)
            return select(bad, as_type("int64", 0), value)
        if not isinstance(node.args[0], source.Expr):
            return _atom(node.op, *(as_type("int64", let(self.index(arg))) for arg in node.args))
        operands = [self.known[arg] for arg in node.args]
        if node.op == "cast":
            return converted(operands[0], node.dtype)
        if node.op == "select":
            return select(is_set(operands[0]), *operands[1:])
        if source.can_divide_by_zero(node):
            self._fail(tirx.Not(is_set(operands[1])), ZERO_DIVISOR)
        return computed(node.op, node.args[-1].dtype, *operands)

    def _fail(self, condition: Expr, code: int) -> None:
        with when(condition):
            self.thread.memories[FAILURE].write(0, "int32", [as_type("int32", code)])


def _atom(op: str, a: Expr, b: Expr, high: Expr = None) -> Expr:
    if op == "clamp":
        return tirx.Max(tirx.Min(a, high), b)
    if op in ("least", "most"):
        return (tirx.Min if op == "least" else tirx.Max)(a, b)
    # Divisors are extents, so they are positive.
    bits = log2(b)
    quotient = let(tirx.Div(select(a < 0, a - b + 1, a), b) if bits is None else a >> bits)
    return quotient if op == "quotient" else a - b * quotient
