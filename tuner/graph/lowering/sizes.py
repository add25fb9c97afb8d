"""Writes a plan's size arithmetic, from torch's symbolic sizes and from those of kernels' programs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph

from tilewright.graph.facts import value
from tilewright.graph.fake_tensors import Extent, Unsupported, expression
from tilewright.runtime.plan.sizes import OPERATIONS, SizeProgram, SizeRead
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.ir.expressions import Index
from tilewright.search_space.ir.program import Program

# Our operation for each of sympy's and torch's classes, and for each node of the IR.
_NAMES = {
    **{name: name.lower() for name in ("Add", "Mul", "Min", "Max", "Abs")},
    **dict.fromkeys(("FloorDiv", "CleanDiv", "quotient"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod", "remainder"), "mod"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "pow"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "truediv"),
    **dict.fromkeys(("floor", "FloorToInt"), "floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "ceil"),
    **{"TruncToInt": "trunc", "RoundToInt": "round", "ToFloat": "float", "OpaqueUnaryFn_sqrt": "sqrt"},
    **{"StrictLessThan": "lt", "LessThan": "le", "Equality": "eq", "Unequality": "ne"},
    **{name: f"{name.lower()}_" for name in ("And", "Or", "Not", "and", "or", "not")},
    "least": "min",
    "most": "max",
}


class Term(NamedTuple):
    """A read, a literal or an operation, by its place among those of its kind."""

    kind: int
    number: int


_READ, _LITERAL, _OPERATION = range(3)


class SizeTable:
    """Hands out places among a plan's numbers. Place 0 holds 0. All tables of one graph have the same reads."""

    def __init__(self, graph: Graph) -> None:
        reads: dict[Any, SizeRead] = {}
        for place, node in enumerate(graph.find_nodes(op="placeholder")):
            given = value(node)
            found: list[tuple[Extent, SizeRead]] = [(given, SizeRead(place))] if isinstance(given, torch.SymInt) else []
            if isinstance(given, torch.Tensor) and given.layout == torch.strided:
                found += [(extent, SizeRead(place, "shape", axis)) for axis, extent in enumerate(given.shape)]
                found += [(step, SizeRead(place, "strides", axis)) for axis, step in enumerate(given.stride())]
            for extent, read in found:
                if getattr(symbol := expression(extent), "is_Symbol", False):
                    reads[symbol] = reads.get(symbol, read) if read.field else read
        self.reads = list(reads.values())
        self.symbols = {symbol: Term(_READ, number) for number, symbol in enumerate(reads)}
        self._known: dict[Any, Term] = dict(self.symbols)
        self._literals: dict[tuple[type, float], int] = {}
        self._operations: dict[tuple[str, tuple[Term, ...]], int] = {}
        self._conditions: dict[Term, None] = {}
        self._numbers: list[Term] = []
        self._places: dict[tuple[Term, ...], int] = {}
        self.place(0)

    def term(self, extent: Extent | Term) -> Term:
        return extent if isinstance(extent, Term) else self.symbolic(expression(extent), self._known)

    def symbolic(self, item: Any, known: dict[Any, Term]) -> Term:
        """A sympy expression. `known` has the terms for its symbols, and gains those for its parts."""
        if isinstance(item, int):
            return self._literal(item)
        if item not in known:
            kind = type(item).__name__
            if kind in ("BooleanTrue", "BooleanFalse"):
                return self._literal(bool(item))
            if item.is_Number:
                return self._literal(int(item) if item.is_Integer else float(item))
            if kind in ("GreaterThan", "StrictGreaterThan"):
                return self.symbolic(item.reversed, known)
            if kind not in _NAMES:
                raise Unsupported(f"the size {item} depends on the data, or is too irregular")
            known[item] = self.apply(_NAMES[kind], *(self.symbolic(part, known) for part in item.args))
        return known[item]

    def apply(self, name: str, *operands: Extent | Term) -> Term:
        terms = tuple(map(self.term, operands))
        if len(terms) > 2:
            return functools.reduce(functools.partial(self.apply, name), terms)
        if all(term.kind == _LITERAL for term in terms):
            literals = list(self._literals)
            return self._literal(OPERATIONS[name](*(literals[term.number][1] for term in terms)))
        return Term(_OPERATION, self._operations.setdefault((name, terms), len(self._operations)))

    def read(self, read: SizeRead) -> Term:
        """A further one."""
        self.reads.append(read)
        return Term(_READ, len(self.reads) - 1)

    def require(self, condition: Term) -> None:
        self._conditions[condition] = None

    def require_program(self, program: Program, sizes: Sequence[Extent]) -> None:
        """That its kernel runs at these sizes: see `Program.runs_at`."""
        terms = {name: self.term(size) for (name, _), size in zip(program.symbols, sizes, strict=True)}
        for extent in program.extents:
            self.require(self.apply("lt", 0, self._from_ir(extent, terms)))
        lifted = {name: self.apply("max", term, 2) for name, term in terms.items() if program.conditions}
        for condition in program.conditions:
            self.require(self._from_ir(condition, lifted))

    def place(self, *items: Extent | Term) -> int:
        """Where these lie, side by side."""
        terms = tuple(map(self.term, items))
        if terms not in self._places:
            self._places[terms] = len(self._numbers)
            self._numbers += terms
        return self._places[terms]

    def layout(self, tensor: torch.Tensor, owner: torch.Tensor, start: Extent | None = None) -> int:
        """Its offset in bytes from `owner`, its shape and its strides. `start` replaces its storage offset."""
        offset = expression(tensor.storage_offset() if start is None else start) - expression(owner.storage_offset())
        return self.place(self.symbolic(offset * tensor.itemsize, self._known), *tensor.shape, *tensor.stride())

    def stack(self, slots: Sequence[Sequence[Term]]) -> list[int]:
        """Lay slots end to end, each as long as the longest of its sizes. Returns the places of their starts, and then
        that of the last one's end."""
        ends = [self.term(0)]
        for sizes in slots:
            lines = self.apply("floordiv", self.apply("max", 0, *dict.fromkeys(sizes)), -CACHE_LINE)
            ends.append(self.apply("add", ends[-1], self.apply("mul", lines, -CACHE_LINE)))
        return list(map(self.place, ends))

    def sizes(self) -> SizeProgram:
        starts = 0, len(self.reads), len(self.reads) + len(self._literals)

        def registers(terms: Any) -> list[int]:
            return [starts[kind] + number for kind, number in terms]

        operations = [(name, registers(terms)) for name, terms in self._operations]
        literals = [number for _, number in self._literals]
        return SizeProgram(self.reads, literals, operations, registers(self._conditions), registers(self._numbers))

    def _literal(self, number: float) -> Term:
        return Term(_LITERAL, self._literals.setdefault((type(number), number), len(self._literals)))

    def _from_ir(self, item: Any, symbols: Mapping[str, Term]) -> Term:
        if isinstance(item, int):
            return self._literal(item)
        if isinstance(item, Index):
            terms = ([factor, *(self._from_ir(a, symbols) for a in atoms)] for atoms, factor in item.terms.items())
            return self.apply("add", 0, *(self.apply("mul", 1, *factors) for factors in terms))
        if item.op in ("sym", "const"):
            return symbols[item.name] if item.op == "sym" else self._literal(item.number)
        parts = [self._from_ir(part, symbols) for part in item.args]
        if item.op == "clamp":
            return self.apply("max", self.apply("min", parts[0], parts[2]), parts[1])
        return self.apply("lt", parts[0], 0) if item.op == "negative" else self.apply(_NAMES[item.op], *parts)


def reader(reads: Sequence[SizeRead]) -> Callable[[Sequence[Any]], tuple[int, ...]]:
    """The function from a graph's inputs to the values of its reads."""

    def read(inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple(
            [
                inputs[place].size(axis) if field == "shape" else inputs[place].stride(axis) if field else inputs[place]
                for place, field, axis in reads
            ]
        )

    return read
