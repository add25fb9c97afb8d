"""A program's expressions as TIR, in one thread. Reads and writes that fill an aligned vector become one access."""

from __future__ import annotations

import functools
import operator
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tvm import tirx

from tilewright.schedules.cuda.arithmetic import computed, converted, is_set
from tilewright.schedules.cuda.emit import TirExpr, as_type, let, log2, register_dtype, select, when
from tilewright.schedules.cuda.launches import FAILURE, Thread
from tilewright.search_space.cuda.device import VECTOR_BYTES
from tilewright.search_space.cuda.gemm import divisor
from tilewright.search_space.ir.expressions import (
    BAD_INDEX,
    HALVES,
    REALS,
    ZERO_DIVISOR,
    Expr,
    Size,
    can_divide_by_zero,
    nodes,
    terms_of,
)
from tilewright.search_space.specs import DTYPE_BYTES


def vectors(accesses: Iterable[Expr]) -> Iterator[list[Expr]]:
    """Group reads, or writes, into runs of neighbours that each fill an aligned vector."""
    groups: dict[tuple[str, Size, str], dict[int, Expr]] = defaultdict(dict)
    for access in accesses:
        constant = terms_of(access.offset).get((), 0)
        groups[access.buffer, access.offset - constant, access.dtype][constant] = access
    for (_, base, dtype), left in groups.items():
        width = divisor(base, VECTOR_BYTES // DTYPE_BYTES[dtype])
        while left:
            for first in [offset for offset in sorted(left) if offset % width == 0]:
                if all(first + i in left for i in range(width)):
                    yield [left.pop(first + i) for i in range(width)]
            width //= 2


class ThreadValues:
    """An emitter of expressions in one thread. Calling it with an expression of the IR returns that in TIR.

    Each value is computed once, so an instance serves only the statement list in which it was made.
    """

    def __init__(self, thread: Thread, numbers: Mapping[str, TirExpr], outer: ThreadValues | None = None) -> None:
        self.thread, self.numbers = thread, numbers
        self.known: ChainMap[Expr, TirExpr] = outer.known.new_child() if outer else ChainMap()
        self._runs: dict[Expr, list[Expr]] = {}

    def at(self, numbers: Mapping[str, TirExpr]) -> ThreadValues:
        """Return an emitter with further variables set, which knows all that this one does."""
        return ThreadValues(
            self.thread, {**self.numbers, **{name: let(value) for name, value in numbers.items()}}, self
        )

    def index(self, size: Size) -> TirExpr:
        terms = [functools.reduce(operator.mul, map(self, atoms), f) for atoms, f in terms_of(size).items()]
        # The constant comes last, where it becomes part of an address.
        return functools.reduce(operator.add, reversed(terms), 0)

    def load(self, item: Sequence[Expr]) -> None:
        """Load all that the expressions read, so that the loads are in flight together."""
        reads = [node for node in nodes(item) if node.op == "read" and node not in self.known]
        self._runs |= {read: run for run in vectors(reads) for read in run}
        for read in reads:
            self(read)

    def write(self, effects: Sequence[Expr], live: TirExpr = True) -> None:
        for run in vectors(effects):
            # The store rounds anyway.
            stored = (effect.value for effect in run)
            rounded = (
                v.value if v.op == "cast" and v.dtype in HALVES and v.value.dtype == "float32" else v for v in stored
            )
            values, offset = list(map(self, rounded)), as_type("int64", self.index(run[0].offset))
            with when(live):
                self.thread.memories[run[0].buffer].write(offset, run[0].dtype, values)

    def __call__(self, root: Expr) -> TirExpr:
        """Emit an expression and return its value. A subexpression is emitted only once."""
        if root.op in ("var", "sym"):
            return self.numbers[root.name] if root.op == "var" else self.thread.symbols[root.name]
        pending = [root]
        while pending:
            node = pending[-1]
            operands = () if node in self.known else node.args
            if missing := [arg for arg in operands if isinstance(arg, Expr) and arg not in self.known]:
                pending += reversed(missing)
            elif pending.pop() not in self.known:
                self.known[node] = let(self._computed(node))
        return self.known[root]

    def _computed(self, node: Expr) -> TirExpr:
        """Emit one node, given the values of its operands in `known`."""
        if node.op == "const":
            return tirx.const(float(node.number) if node.dtype in REALS else node.number, register_dtype(node.dtype))
        if node.op == "read":
            run = self._runs.get(node, [node])
            offset = as_type("int64", self.index(run[0].offset))
            self.known.update(
                zip(run, self.thread.memories[node.buffer].read(offset, node.dtype, len(run)), strict=True)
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
        if not isinstance(node.args[0], Expr):
            return _atom(node.op, *(as_type("int64", let(self.index(arg))) for arg in node.args))
        operands = [self.known[arg] for arg in node.args]
        if node.op == "cast":
            return converted(operands[0], node.dtype)
        if node.op == "select":
            return select(is_set(operands[0]), *operands[1:])
        if can_divide_by_zero(node):
            self._fail(tirx.Not(is_set(operands[1])), ZERO_DIVISOR)
        return computed(node.op, node.args[-1].dtype, *operands)

    def _fail(self, condition: TirExpr, code: int) -> None:
        with when(condition):
            self.thread.memories[FAILURE].write(0, "int32", [as_type("int32", code)])


def _atom(op: str, a: TirExpr, b: TirExpr, high: TirExpr = None) -> TirExpr:
    if op == "clamp":
        return tirx.Max(tirx.Min(a, high), b)
    if op in ("least", "most"):
        return tirx.Min(a, b) if op == "least" else tirx.Max(a, b)
    # Divisors are extents, so they are positive.
    bits = log2(b)
    quotient = let(tirx.Div(select(a < 0, a - b + 1, a), b) if bits is None else a >> bits)
    return quotient if op == "quotient" else a - b * quotient
