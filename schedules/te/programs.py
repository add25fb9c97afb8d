"""A program in TE, a stage for each of its tensors. It is what the program means, with no schedule."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

from tvm import te, tirx

from tilewright.schedules.te import dense
from tilewright.search_space.ir.expressions import CODES, REALS, TENSORS, Expr, Size, nodes, terms_of
from tilewright.search_space.ir.program import Program
from tilewright.search_space.ir.tensors import REDUCTIONS, axes, identity
from tilewright.search_space.operators.programs import ProgramOperator

# The TE tensor for each tensor of the IR, and the TE variable for the name of each run-time size.
_Known: TypeAlias = dict[Expr | str, te.Tensor | tirx.Var]

_OPERATIONS: dict[str, Callable[..., tirx.Expr]] = {
    **{name: getattr(tirx, name.title()) for name in ("add", "sub", "mul", "div")},
    **{name: getattr(tirx, name.upper()) for name in ("lt", "le", "eq")},
    **{name: getattr(tirx, name) for name in ("floor", "ceil", "trunc", "sqrt", "exp", "log", "log1p", "erf", "tanh")},
    **{name: getattr(tirx, name) for name in ("log2", "log10", "sin", "cos", "abs", "floordiv", "truncdiv")},
    "round": tirx.nearbyint,
    "pow": tirx.power,
    "expm1": lambda x: tirx.exp(x) - 1,
    "neg": lambda x: -x,
    "ne": lambda a, b: tirx.Not(tirx.EQ(a, b)),
    "min": lambda a, b: tirx.Select(tirx.Or(a < b, tirx.Not(tirx.EQ(a, a))), a, b),
    "max": lambda a, b: tirx.Select(tirx.Or(a > b, tirx.Not(tirx.EQ(a, a))), a, b),
    "fmod": lambda a, b: tirx.fmod(a, b) if "float" in str(a.ty.dtype) else tirx.truncmod(a, b),
    **{name: getattr(tirx, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "select": tirx.Select,
    "quotient": tirx.floordiv,
    "remainder": tirx.floormod,
    "least": tirx.min,
    "most": tirx.max,
    "clamp": lambda x, low, high: tirx.max(tirx.min(x, high), low),
    "checked": lambda x, _: x,
    "index": lambda x: x,
    "negative": lambda x: x < 0,
}
_LOGICAL = {"and": tirx.And, "min": tirx.And, "or": tirx.Or, "max": tirx.Or, "not": tirx.Not, "xor": tirx.NE}


def placeholders(program: Program) -> _Known:
    """Return a variable for each run-time size, by its name, and a contiguous placeholder for each input's tensor."""
    known: _Known = {name: te.var(name, "int64") for name, _ in program.symbols}
    for operand in program.inputs:
        dtype = "float32" if operand.tensor.dtype == CODES else operand.tensor.dtype
        known[operand.tensor] = te.placeholder(_shape(operand.tensor.shape, known), dtype, operand.name)
    return known


def converted(value: tirx.Expr, dtype: str) -> tirx.Expr:
    """Return a value in one of the IR's dtypes. In TE, codes are float32 that is rounded down."""
    return tirx.floor(value.astype("float32")) if dtype == CODES else value.astype(dtype)


def define(op: ProgramOperator) -> list[te.Tensor]:
    """Return the program's placeholders and then its outputs. A read outside a tensor takes the nearest element."""
    program, known = op.program, placeholders(op.program)
    outputs = []
    for operand, result in zip(program.outputs, program.results, strict=True):
        tensor = _tensor(result, known)
        outputs.append(
            te.compute(tensor.shape, functools.partial(_element, tensor), operand.name, varargs_names=_names(result))
        )
    return [*(known[operand.tensor] for operand in program.inputs), *outputs]


def _element(tensor: te.Tensor, *indices: tirx.Expr) -> tirx.Expr:
    return tensor(*indices)


def _names(tensor: Expr) -> list[str]:
    return list(axes("i", tensor.shape))


def _shape(shape: tuple[Size, ...], known: _Known) -> list[tirx.Expr]:
    return [_value(extent, known, {}) for extent in shape]


def _tensor(root: Expr, known: _Known) -> te.Tensor:
    for node in nodes(root, into_tensors=True):
        if node.op in TENSORS and node not in known:
            known[node] = _attention(node, known) if node.op == "attention" else _stage(node, known)
    return known[root]


def _attention(node: Expr, known: _Known) -> te.Tensor:
    q, k, v, bias = map(known.get, (node.q, node.k, node.v, node.bias))
    return dense.attention(q, k, v, bias, node.causal, float(node.scale.number))


def _stage(node: Expr, known: _Known) -> te.Tensor:
    """Return the `te.compute` of one tensor of the program, which is pointwise or a reduction."""
    over = axes("r", node.over) if node.op == "reduce" else {}
    inner = {
        name: te.reduce_axis((tirx.const(0, "int64"), _value(extent, known, {})), name) for name, extent in over.items()
    }

    def element(*indices: tirx.Expr) -> tirx.Expr:
        body = _value(
            node.body,
            known,
            {**dict(zip(_names(node), indices, strict=True)), **{n: r.var for n, r in inner.items()}},
        )
        if not inner:
            return body
        combine = _operation(REDUCTIONS[node.kind], node.dtype)
        start = _value(identity(node.kind, node.dtype), known, {})
        return te.comm_reducer(lambda a, b: combine(a, b), lambda _: start)(body, axis=list(inner.values()))

    return te.compute(_shape(node.shape, known), element, f"t{len(known)}", varargs_names=_names(node))


def _operation(op: str, dtype: str) -> Callable[..., tirx.Expr]:
    return _LOGICAL[op] if dtype == "bool" and op in _LOGICAL else _OPERATIONS[op]


def _value(item: Expr | Size, known: _Known, variables: Mapping[str, tirx.Expr]) -> tirx.Expr:
    """Translate a value or a size into TE. `variables` has TE's variable for each of the IR's loop variables."""
    done: dict[Expr, tirx.Expr] = {}

    def translated(part: Expr | Size) -> tirx.Expr:
        if isinstance(part, Expr):
            return done[part]
        terms = (math.prod((done[atom] for atom in atoms), start=factor) for atoms, factor in terms_of(part).items())
        return sum(terms, tirx.const(0, "int64"))

    for node in (node for node in nodes(item) if node.op not in TENSORS):
        op, args = node.op, node.args
        if op in ("var", "sym"):
            done[node] = (variables if op == "var" else known)[args[0]]
        elif op == "const":
            done[node] = tirx.const(float(args[0]) if node.dtype in REALS else args[0], node.dtype)
        elif op == "load":
            source, zero = known[args[0]], tirx.const(0, "int64")
            done[node] = source(
                *(_OPERATIONS["clamp"](translated(i), zero, n - 1) for i, n in zip(args[1:], source.shape, strict=True))
            )
        else:
            operands = list(map(translated, args))
            done[node] = converted(operands[0], node.dtype) if op == "cast" else _operation(op, node.dtype)(*operands)
    return translated(item)
