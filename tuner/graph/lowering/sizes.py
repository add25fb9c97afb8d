"""Writes a plan's size arithmetic, from torch's symbolic sizes and from the sizes of kernels' programs."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from tilewright.graph.fake_tensors import Extent, Unsupported, expression
from tilewright.graph.model_graph import ModelGraph
from tilewright.runtime.plan.sizes import OPERATIONS, SizeProgram, SizeRead
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.ir.expressions import Expr, Index
from tilewright.search_space.ir.program import Program

# The plan's operation for each class of sympy's or torch's expressions.
_SYMPY_OPERATIONS = {
    **{name: name.lower() for name in ("Add", "Mul", "Min", "Max", "Abs")},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "pow"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "truediv"),
    **dict.fromkeys(("floor", "FloorToInt"), "floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "ceil"),
    **{"TruncToInt": "trunc", "RoundToInt": "round", "ToFloat": "float", "OpaqueUnaryFn_sqrt": "sqrt"},
    **{"StrictLessThan": "lt", "LessThan": "le", "Equality": "eq", "Unequality": "ne"},
    **{"And": "and_", "Or": "or_", "Not": "not_"},
}
# The plan's operation for each operation on sizes in a kernel's program.
_IR_OPERATIONS = {
    **{"quotient": "floordiv", "remainder": "mod", "least": "min", "most": "max"},
    **{"and": "and_", "or": "or_", "not": "not_"},
}


class _Kind(enum.IntEnum):
    """The kinds of register, in the order in which a size program has them."""

    READ = 0
    LITERAL = 1
    OPERATION = 2


class Term(NamedTuple):
    """A register of the program that is being written, by its kind and its number among the registers of that kind."""

    kind: _Kind
    number: int


class SizeTable:
    """Builds a `SizeProgram`, and hands out indices among the numbers that the program computes.

    The number at index 0 is 0. A table starts with a read for each symbolic size of its graph, so all tables of one
    graph have the same reads.
    """

    def __init__(self, graph: ModelGraph | None = None) -> None:
        symbols = graph.symbols if graph else {}
        self.reads = list(symbols.values())
        self._terms = {symbol: Term(_Kind.READ, number) for number, symbol in enumerate(symbols)}
        self._literals: dict[tuple[type, float], int] = {}  # The type is in the key since 1, 1.0 and True are equal.
        self._operations: dict[tuple[str, tuple[Term, ...]], int] = {}
        self._conditions: dict[Term, None] = {}
        self._numbers: list[Term] = []
        self._indices: dict[tuple[Term, ...], int] = {}
        self.index_of(0)

    def term(self, extent: Extent | Term) -> Term:
        """Return the register that holds a size of the graph."""
        return extent if isinstance(extent, Term) else self.symbolic(expression(extent), self._terms)

    def symbolic(self, formula: sympy.Basic | int, known: dict[sympy.Basic, Term]) -> Term:
        """Return the register of a sympy expression. `known` holds those of its symbols, and gains its parts'."""
        if isinstance(formula, int):
            return self._literal(formula)
        if formula in known:
            return known[formula]
        kind = type(formula).__name__
        if kind in ("BooleanTrue", "BooleanFalse"):
            return self._literal(bool(formula))
        if formula.is_Number:
            return self._literal(int(formula) if formula.is_Integer else float(formula))
        if kind in ("GreaterThan", "StrictGreaterThan"):
            return self.symbolic(formula.reversed, known)
        if kind not in _SYMPY_OPERATIONS:
            raise Unsupported(f"the size {formula} depends on the data, or is too irregular")
        known[formula] = self.apply(_SYMPY_OPERATIONS[kind], *(self.symbolic(part, known) for part in formula.args))
        return known[formula]

    def apply(self, name: str, *operands: Extent | Term) -> Term:
        """Return the register of an operation's result. More than two operands are combined from the left."""
        terms = tuple(map(self.term, operands))
        if len(terms) > 2:
            return functools.reduce(functools.partial(self.apply, name), terms)
        if all(term.kind is _Kind.LITERAL for term in terms):
            literals = list(self._literals)
            return self._literal(OPERATIONS[name](*(literals[term.number][1] for term in terms)))
        return Term(_Kind.OPERATION, self._operations.setdefault((name, terms), len(self._operations)))

    def product(self, factors: Iterable[Extent | Term]) -> Term:
        """Return the register of a product, which is 1 if there are no factors."""
        return self.apply("mul", 1, 1, *factors)

    def read(self, read: SizeRead) -> Term:
        """Add a read of a size that the call gives, and return its register."""
        self.reads.append(read)
        return Term(_Kind.READ, len(self.reads) - 1)

    def require(self, condition: Term) -> None:
        """Make the program refuse the calls in which this register is false."""
        self._conditions[condition] = None

    def require_program(self, program: Program, sizes: Sequence[Extent]) -> None:
        """Require that a kernel's program runs at these sizes, as `Program.runs_at` decides it."""
        terms = {name: self.term(size) for (name, _), size in zip(program.symbols, sizes, strict=True)}
        for extent in program.extents:
            self.require(self.apply("lt", 0, self._from_ir(extent, terms)))
        if program.conditions:
            at_least_two = {name: self.apply("max", term, 2) for name, term in terms.items()}
            for condition in program.conditions:
                self.require(self._from_ir(condition, at_least_two))

    def index_of(self, *items: Extent | Term) -> int:
        """Return the index at which these lie side by side among the numbers. They are added if need be."""
        terms = tuple(map(self.term, items))
        if terms not in self._indices:
            self._indices[terms] = len(self._numbers)
            self._numbers += terms
        return self._indices[terms]

    def layout(self, tensor: torch.Tensor, owner: torch.Tensor, start: Extent | None = None) -> int:
        """Put a view's offset in bytes from its owner, its shape and its strides among the numbers. Return the index.

        Args:
            tensor: The view.
            owner: The tensor whose memory it views.
            start: The view's storage offset, if it is not the one that `tensor` has.
        """
        offset = expression(tensor.storage_offset() if start is None else start) - expression(owner.storage_offset())
        return self.index_of(self.symbolic(offset * tensor.itemsize, self._terms), *tensor.shape, *tensor.stride())

    def stack(self, slots: Sequence[Sequence[Term]]) -> list[int]:
        """Lay slots end to end, each rounded up to whole cache lines from the longest of its sizes in bytes.

        Returns:
            The index of each slot's start among the numbers, and then the index of the last slot's end.
        """
        starts = [self.term(0)]
        for sizes in slots:
            # Flooring the quotient by a negative number rounds up.
            negative_lines = self.apply("floordiv", self.apply("max", 0, *dict.fromkeys(sizes)), -CACHE_LINE)
            starts.append(self.apply("add", starts[-1], self.apply("mul", negative_lines, -CACHE_LINE)))
        return list(map(self.index_of, starts))

    def sizes(self) -> SizeProgram:
        """Return the program that computes every number that has been handed out."""
        first_register = (0, len(self.reads), len(self.reads) + len(self._literals))

        def registers(terms: Iterable[Term]) -> list[int]:
            return [first_register[kind] + number for kind, number in terms]

        operations = [(name, registers(terms)) for name, terms in self._operations]
        literals = [number for _, number in self._literals]
        return SizeProgram(self.reads, literals, operations, registers(self._conditions), registers(self._numbers))

    def _literal(self, number: float) -> Term:
        return Term(_Kind.LITERAL, self._literals.setdefault((type(number), number), len(self._literals)))

    def _from_ir(self, size: int | Index | Expr, symbols: Mapping[str, Term]) -> Term:
        """Return the register of a size or a condition of a kernel's program."""
        if isinstance(size, int):
            return self._literal(size)
        if isinstance(size, Index):
            monomials = [
                self.apply("mul", 1, factor, *(self._from_ir(atom, symbols) for atom in atoms))
                for atoms, factor in size.terms.items()
            ]
            return self.apply("add", 0, *monomials)
        if size.op == "sym":
            return symbols[size.name]
        if size.op == "const":
            return self._literal(size.number)
        parts = [self._from_ir(part, symbols) for part in size.args]
        if size.op == "clamp":
            number, lowest, highest = parts
            return self.apply("max", self.apply("min", number, highest), lowest)
        if size.op == "negative":
            return self.apply("lt", parts[0], 0)
        return self.apply(_IR_OPERATIONS[size.op], *parts)


def reader(reads: Sequence[SizeRead]) -> Callable[[Sequence[Any]], tuple[int, ...]]:
    """Return the function from a graph's inputs to the values of its reads."""

    def read(inputs: Sequence[Any]) -> tuple[int, ...]:
        sizes = []
        for position, field, axis in reads:
            if field == "shape":
                sizes.append(inputs[position].size(axis))
            elif field == "strides":
                sizes.append(inputs[position].stride(axis))
            else:
                sizes.append(inputs[position])
        return tuple(sizes)

    return read
