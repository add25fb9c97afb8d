"""This module translates TIR's expressions into the indices and the values of a program."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from tilewright.errors import InputError
from tilewright.schedules.reading.exact_floats import is_hidden
from tilewright.schedules.reading.nodes import Node, dtype_of, kind_of
from tilewright.search_space.arguments import one_of
from tilewright.search_space.ir.expressions import (
    DTYPES,
    INTEGERS,
    OPERATIONS,
    REALS,
    Expr,
    Size,
    apply,
    below,
    cast,
    checked,
    const,
    index_atom,
    nodes,
    select,
    shifted,
)
from tilewright.search_space.ir.simplify import Ranges, bounds, never_negative

INDEX_OPERATIONS: dict[str, Callable[..., Size]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    **{kind: functools.partial(index_atom, op) for kind, op in (("FloorDiv", "quotient"), ("FloorMod", "remainder"))},
    **{kind: functools.partial(index_atom, op) for kind, op in (("Min", "least"), ("Max", "most"))},
}
_RELATIONS: dict[str, Callable[..., Expr]] = {
    "LT": below,
    "GT": lambda a, b: below(b, a),
    "LE": lambda a, b: below(a, b + 1),
    "GE": lambda a, b: below(b, a + 1),
}
_BINARY = {
    **{kind: kind.lower() for kind in ("Add", "Sub", "Mul", "Min", "Max", "LT", "LE", "EQ", "NE", "And", "Or")},
    **{f"Bitwise{op.title()}": op for op in ("and", "or", "xor")},
    "Mod": "fmod",
}
_CALLS: dict[str, Callable[..., Expr]] = {
    "fabs": lambda x: apply("abs", x),
    "nearbyint": lambda x: apply("round", x),
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "sigmoid": lambda x: 1 / (apply("exp", -x) + 1),
    "exp2": lambda x: apply("pow", cast(2, x.dtype), x),
    "log2": lambda x: apply("log", x) * (1 / math.log(2)),
    "log10": lambda x: apply("log", x) * (1 / math.log(10)),
    "isnan": lambda x: apply("ne", x, x),
    "fma": lambda a, b, c: a * b + c,
    "likely": lambda x: x,
}
_DIVISIONS = ("Div", "Mod", "FloorDiv", "FloorMod")
FOLDS = {"Add": "sum", "Mul": "prod", "Max": "max", "Min": "min", "Or": "max", "And": "min"}


class Values:
    """A translator of the expressions of one store.

    Args:
        contents: The tensor that each buffer holds so far.
        known: The index that each loop variable and run-time size stands for.
        bound: The expression that each other variable stands for.
        ranges: The least and the greatest value of each of the program's variables.
    """

    def __init__(
        self, contents: Mapping[Node, Expr], known: Mapping[Node, Size], bound: Mapping[Node, Node], ranges: Ranges
    ) -> None:
        self.contents, self.known, self.bound, self.ranges = contents, known, bound, ranges

    def index(self, node: Node) -> Size | None:
        """Return an expression as an index, or None if it is not arithmetic on loop variables and sizes."""
        kind = kind_of(node)
        if kind == "Var":
            return self.index(self.bound[node]) if node in self.bound else self.known.get(node)
        if kind in ("IntImm", "Cast") and dtype_of(node) in ("int32", "int64"):
            return int(node.value) if kind == "IntImm" else self.index(node.value)
        if kind not in INDEX_OPERATIONS or (a := self.index(node.a)) is None or (b := self.index(node.b)) is None:
            return None
        return INDEX_OPERATIONS[kind](a, b) if not kind.startswith("Floor") or never_negative(b - 1) else None

    def value(self, node: Node, guards: Sequence[Expr] = ()) -> Expr:
        """Return an expression as a value. It is only computed where all the conditions `guards` hold."""
        kind, dtype = kind_of(node), one_of("a dtype", dtype_of(node), DTYPES)
        # Arithmetic on values is done in their dtype, where it wraps.
        if kind == "Var" and node not in self.bound and (size := self.index(node)) is not None:
            return cast(size, dtype)
        if kind in ("IntImm", "FloatImm"):
            return const(node.value, dtype)
        if kind == "Var" and node in self.bound:
            return self.value(self.bound[node], guards)
        if is_hidden(node):
            return self.value(node.args[0], guards)
        if kind == "TensorLoad":
            return self._element(node, guards)
        if kind in _RELATIONS and (a := self.index(node.a)) is not None and (b := self.index(node.b)) is not None:
            return _RELATIONS[kind](a, b)
        if kind == "Select" or (kind == "Call" and node.op.name.endswith("if_then_else")):
            test, if_true, if_false = (
                node.args if kind == "Call" else (node.condition, node.true_value, node.false_value)
            )
            holds = cast(self.value(test, guards), "bool")
            return select(holds, self.value(if_true, (*guards, holds)), self.value(if_false, (*guards, ~holds)))
        if kind == "Cast":
            return cast(self.value(node.value, guards), dtype)
        if kind == "Call":
            name = node.op.name.partition(".")[2]
            if name not in _CALLS and name not in OPERATIONS:
                raise InputError(f"the function {name} is not supported")
            operands = [self.value(arg, guards) for arg in node.args]
            return _CALLS[name](*operands) if name in _CALLS else apply(name, *operands)
        if kind in ("Not", "BitwiseNot"):
            return ~self.value(node.a, guards)
        if kind == "Var":
            raise InputError(f"{node.name} is neither an axis of the store that uses it, nor a run-time size")
        left, right = self.value(node.a, guards), self.value(node.b, guards)
        if guards and kind in _DIVISIONS and dtype in INTEGERS and right.op != "const":
            # A program computes both sides of a condition, and the side that is not taken must not fail.
            right = select(functools.reduce(operator.and_, guards), right, 1)
        return _binary(kind, left, right)

    def _element(self, node: Node, guards: Sequence[Expr]) -> Expr:
        """Translate a load, which stands under the conditions `guards`.

        An index that comes from data is checked at run time, and under a guard it is first clamped to the extent. An
        unguarded load that provably leaves the buffer is refused.
        """
        if (tensor := self.contents.get(node.source)) is None:
            raise InputError(f"{node.source.name} is read before it is written, or within its own reduction")
        indices = []
        for subscript, extent in zip(node.indices, tensor.shape, strict=True):
            if (index := self.index(subscript)) is None:
                value = cast(self.value(subscript, guards), "int64")
                index = checked(apply("min", apply("max", value, 0), extent - 1) if guards else value, extent)
            ends = None if guards else bounds(index, self.ranges)
            plain = isinstance(index, int) or all(atom.op in ("var", "sym") for atom in nodes(index))
            if ends and plain and (never_negative(-1 - ends[0]) or never_negative(ends[1] - extent)):
                raise InputError(f"{node} reads outside {node.source.name}, whose shape is {tensor.shape}")
            indices.append(index)
        return tensor[indices]


def _binary(kind: str, a: Expr, b: Expr) -> Expr:
    """Return the IR for the binary TIR node of this kind."""
    real = a.dtype in REALS
    if kind in ("GT", "GE"):
        return apply("lt" if kind == "GT" else "le", b, a)
    if kind in ("Div", "FloorDiv", "FloorMod"):
        if kind == "Div":
            return apply("div" if real else "truncdiv", a, b)
        quotient = apply("floor", a / b) if real else apply("floordiv", a, b)
        return quotient if kind == "FloorDiv" else a - quotient * b
    if kind in ("LShift", "RShift"):
        return shifted(a, b, left=kind == "LShift")
    if kind not in _BINARY:
        raise InputError(f"{kind} is not supported with these operands")
    return apply(_BINARY[kind], a, b)
