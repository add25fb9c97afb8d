"""A user's PrimFunc as a program. Each store must fill a whole buffer, pointwise or by a reduction."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi

from tilewright.errors import InputError
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import (
    DTYPES,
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
from tilewright.search_space.ir.program import Operand, Program, Symbols
from tilewright.search_space.ir.simplify import bounds, never_negative, ranges_of
from tilewright.search_space.operators.base import Dynamic, one_of

_INDEX: dict[str, Callable[..., Size]] = {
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
_FOLDS = {"Add": "sum", "Mul": "prod", "Max": "max", "Min": "min", "Or": "max", "And": "min"}


@dataclass(frozen=True)
class ReadFunction:
    """`order` has the place among the function's parameters of each input, and then of each output."""

    program: Program
    order: tuple[int, ...]
    text: str


@dataclass(frozen=True)
class _Store:
    statement: Any
    loops: Mapping[Any, Any]  # the extent of each variable around it
    bound: Mapping[Any, Any]  # the expressions that other variables stand for


def read(function: Any, dynamic: Mapping[Any, Dynamic], constants: Sequence[int] = ()) -> ReadFunction:
    if not isinstance(function, tvm.tirx.PrimFunc):
        raise InputError(f"expected a TIR PrimFunc, not a {type(function).__name__}")
    return _Reader(function, dynamic).read(constants)


def _kind(node: Any) -> str:
    return type(node).__name__


def _stores(statement: Any, loops: Mapping[Any, Any], bound: dict[Any, Any]) -> Iterator[_Store]:
    kind = _kind(statement)
    if kind == "BufferStore":
        yield _Store(statement, loops, dict(bound))
    elif kind == "SeqStmt":
        for each in statement.seq:
            yield from _stores(each, loops, bound)
    elif kind == "Bind":
        bound[statement.var] = statement.value
    elif kind == "For" and _is_zero(statement.min) and statement.step is None:
        yield from _stores(statement.body, {**loops, statement.loop_var: statement.extent}, bound)
    elif kind == "SBlockRealize" and not statement.block.match_buffers:
        # A block states its own axes, however the loops around it were tiled.
        block = statement.block
        if not all(_is_zero(axis.dom.min) for axis in block.iter_vars):
            raise InputError(f"the axes of the block {block.name_hint} must start at 0")
        if not _only_ends_a_tiling(statement.predicate, statement):
            raise InputError(f"the block {block.name_hint} has a `where`; write it as if_then_else in the stored value")
        own = {axis.var: axis.dom.extent for axis in block.iter_vars} or loops
        if block.init is not None:
            spatial = {axis.var: axis.dom.extent for axis in block.iter_vars if axis.iter_type == axis.DataPar}
            yield from _stores(block.init, spatial, bound)
        yield from _stores(block.body, own, bound)
    elif kind not in ("AllocBuffer", "DeclBuffer") and not (kind == "Evaluate" and _is_zero(statement.value)):
        raise InputError(
            f"cannot schedule this {kind} statement: only loops from 0, blocks and stores of whole buffers can be "
            "analysed; write a condition as if_then_else in the stored value"
        )


def _only_ends_a_tiling(predicate: Any, realize: Any) -> bool:
    """Whether it just keeps axes within their extents, as a split that does not divide must."""
    if _kind(predicate) == "And":
        return _only_ends_a_tiling(predicate.a, realize) and _only_ends_a_tiling(predicate.b, realize)
    if _kind(predicate) != "LT":
        return _kind(predicate) == "IntImm" and bool(predicate.value)
    same = tvm.sym.Analyzer().can_prove_equal
    axes = zip(realize.iter_values, realize.block.iter_vars, strict=True)
    return any(same(predicate.a, value) and same(predicate.b, axis.dom.extent) for value, axis in axes)


def _refuse_carried_values(stores: Sequence[_Store]) -> None:
    """Stores are read one after the other, each over its whole buffer. In a shared loop that is only what
    they mean if each iteration keeps to its own elements."""
    for reader in stores:
        loads: list[Any] = []
        for value in (reader.statement.value, *reader.bound.values()):
            tvm_ffi.structural_map(value, (tvm.ir.TensorLoad, lambda load, loads=loads: loads.append(load) or load))
        for load, writer in itertools.product(loads, stores):
            if writer is not reader and load.source.same_as(writer.statement.buffer):
                own = {a for a, b in zip(load.indices, writer.statement.indices, strict=True) if a.same_as(b)}
                if set(reader.loops) & set(writer.loops) - own:
                    raise InputError(
                        f"{load.source.name} is read in a loop that is still writing it, and a scan cannot be scheduled"
                    )


def _is_zero(node: Any) -> bool:
    return _kind(node) == "IntImm" and node.value == 0


class _Reader:
    def __init__(self, function: Any, dynamic: Mapping[Any, Dynamic]) -> None:
        self.function, self.dynamic = function, {getattr(key, "name", key): size for key, size in dynamic.items()}
        self.symbols, self.sizes = Symbols(), dict[Any, Size]()
        self.contents: dict[Any, Expr] = {}

    def read(self, constants: Sequence[int]) -> ReadFunction:
        params, stores = list(self.function.params), list(_stores(self.function.body, {}, {}))
        if scalars := [param.name for param in params if _kind(param.ty) != "BufferType"]:
            raise InputError(f"the parameter {scalars[0]} is not a buffer; pass a number as a buffer with no axes")
        _refuse_carried_values(stores)
        written = {store.statement.buffer for store in stores}
        order = sorted(range(len(params)), key=lambda place: params[place] in written)
        count = sum(param not in written for param in params)
        if not isinstance(constants, list | tuple) or not all(place in range(count) for place in constants):
            raise InputError(f"constants must list places among the {count} inputs, from 0; not {constants!r}")
        operands = []
        for number, param in enumerate(params[place] for place in order):
            if len(param.strides):
                raise InputError(f"the buffer {param.name} must be contiguous")
            name = f"x{number}" if number < count else f"out{number - count}"
            operands.append(
                Operand.dense(
                    name, self._shape(param), one_of("a dtype", str(param.dtype), DTYPES), constant=number in constants
                )
            )
            if number in constants and not all(isinstance(extent, int) for extent in operands[-1].shape):
                raise InputError(f"the constant {param.name} cannot have a run-time size")
            if number < count:
                self.contents[param] = operands[-1].tensor
        if unused := set(self.dynamic) - {variable.name for variable in self.sizes}:
            raise InputError(f"dynamic names {unused.pop()!r}, which is no extent of a parameter")

        for store in stores:
            self.contents[store.statement.buffer] = self._stored(store)
        results = tuple(self.contents[params[place]] for place in order[count:])
        program = Program(tuple(operands[:count]), tuple(operands[count:]), results, tuple(self.symbols.values))
        steps = (n.kind if n.op == "reduce" else n.op for n in program.nodes if n.op in OPERATIONS or n.op == "reduce")
        return ReadFunction(program, tuple(order), ",".join(dict.fromkeys(steps)) or "copy")

    def _shape(self, buffer: Any) -> tuple[Size, ...]:
        return tuple(self._extent(extent) for extent in buffer.shape)

    def _extent(self, node: Any) -> Size:
        if _kind(node) == "Var" and node not in self.sizes:
            if not isinstance(size := self.dynamic.get(node.name), Dynamic):
                raise InputError(
                    f"give the sizes to tune {node.name} at, as in dynamic={{{node.name!r}: Dynamic(16, 128)}}"
                )
            self.sizes[node] = self.symbols.extent(size)
        if _kind(node) in _INDEX:
            return _INDEX[_kind(node)](self._extent(node.a), self._extent(node.b))
        if _kind(node) not in ("Var", "IntImm", "Cast"):
            raise InputError(f"the extent {node} must be arithmetic on constants and run-time sizes")
        return (
            self.sizes[node]
            if _kind(node) == "Var"
            else self._extent(node.value)
            if _kind(node) == "Cast"
            else int(node.value)
        )

    def _stored(self, store: _Store) -> Expr:
        buffer, value = store.statement.buffer, store.statement.value
        shape, extents = self._shape(buffer), {name: self._fixed_extent(e, store) for name, e in store.loops.items()}
        places = [store.bound.get(index, index) for index in store.statement.indices]
        own = [index for index in places if not _is_zero(index)]
        whole = all((1 if _is_zero(i) else extents.get(i)) == n for i, n in zip(places, shape, strict=True))
        if not whole or len(set(own)) < len(own):
            raise InputError(
                f"a store must cover {buffer.name}, with one loop variable an axis; scatters cannot be scheduled"
            )
        inner = {name: extent for name, extent in extents.items() if name not in set(own) and extent != 1}

        def evaluated(node: Any, indices: Sequence[Size], terms: Sequence[Size] = ()) -> Expr:
            pairs = (*zip(places, indices, strict=True), *zip(inner, terms, strict=False))
            known = {
                **dict.fromkeys(extents, 0),
                **self.sizes,
                **{name: at for name, at in pairs if not _is_zero(name)},
            }
            ranges = ranges_of(tensors.axes("i", shape) | tensors.axes("r", list(inner.values())))
            result = _Values(self.contents, known, store.bound, ranges, buffer).value(node)
            before = self.contents.get(buffer)
            if any(n.op == "load" and n.tensor is before and n.indices != tuple(indices) for n in nodes(result)):
                raise InputError(
                    f"an element of {buffer.name} is computed from others of it, and a scan cannot be scheduled"
                )
            return result

        if not inner:
            return tensors.compute(shape, lambda *i: evaluated(value, i))
        sides = [value.a, value.b] if _kind(value) in _FOLDS else []
        running = [side for side in sides if _kind(side) == "TensorLoad" and side.source.same_as(buffer)]
        if len(running) != 1:
            raise InputError(
                f"{buffer.name} is stored in a loop that does not index it, but not as a sum, product, max or min"
            )
        kind, term = _FOLDS[_kind(value)], sides[sides[0].same_as(running[0])]
        start = tensors.compute(shape, lambda *i: evaluated(running[0], i))
        before = self.contents.pop(buffer)
        folded = tensors.reduce(kind, shape, list(inner.values()), lambda i, r: evaluated(term, i, r))
        if before.op == "compute" and before.body == tensors.identity(kind, before.dtype):
            return tensors.converted(folded, before.dtype)
        op = tensors.REDUCTIONS[kind]
        return tensors.compute(shape, lambda *i: cast(apply(op, folded[i], cast(start[i], folded.dtype)), before.dtype))

    def _fixed_extent(self, node: Any, store: _Store) -> Size:
        extent = _Values({}, self.sizes, {}, {}, None).index(node)
        if extent is None:
            raise InputError(
                f"the loop extent {node} around {store.statement.buffer.name} depends on a loop or on data"
            )
        return extent


class _Values:
    def __init__(
        self, contents: Mapping[Any, Expr], known: Mapping[Any, Size], bound: Mapping[Any, Any], ranges: Any, own: Any
    ) -> None:
        self.contents, self.known, self.bound, self.ranges, self.own = contents, known, bound, ranges, own

    def index(self, node: Any) -> Size | None:
        """None if it is not arithmetic on loop variables and sizes."""
        kind = _kind(node)
        if kind == "Var":
            return self.index(self.bound[node]) if node in self.bound else self.known.get(node)
        if kind in ("IntImm", "Cast") and str(node.ty.dtype) in ("int32", "int64"):
            return int(node.value) if kind == "IntImm" else self.index(node.value)
        if kind not in _INDEX or (a := self.index(node.a)) is None or (b := self.index(node.b)) is None:
            return None
        return _INDEX[kind](a, b) if not kind.startswith("Floor") or never_negative(b - 1) else None

    def value(self, node: Any, guarded: bool = False) -> Expr:
        """`guarded` is whether a condition may keep its reads from happening."""
        kind, dtype = _kind(node), one_of("a dtype", str(node.ty.dtype), DTYPES)
        # Arithmetic on values is done in their dtype, where it wraps.
        if kind == "Var" and node not in self.bound and (size := self.index(node)) is not None:
            return cast(size, dtype)
        if kind in ("IntImm", "FloatImm"):
            return const(node.value, dtype)
        if kind == "Var" and node in self.bound:
            return self.value(self.bound[node], guarded)
        if kind == "TensorLoad":
            return self._element(node, guarded)
        if kind in _RELATIONS and (a := self.index(node.a)) is not None and (b := self.index(node.b)) is not None:
            return _RELATIONS[kind](a, b)
        if kind == "Select" or (kind == "Call" and node.op.name.endswith("if_then_else")):
            condition, *sides = node.args if kind == "Call" else (node.condition, node.true_value, node.false_value)
            return select(self.value(condition, guarded), *(self.value(side, True) for side in sides))
        if kind == "Cast":
            return cast(self.value(node.value, guarded), dtype)
        if kind == "Call":
            name, operands = node.op.name.partition(".")[2], [self.value(arg, guarded) for arg in node.args]
            if name not in _CALLS and name not in OPERATIONS:
                raise InputError(f"the function {name} is not supported")
            return _CALLS[name](*operands) if name in _CALLS else apply(name, *operands)
        if kind in ("Not", "BitwiseNot"):
            return ~self.value(node.a, guarded)
        if not hasattr(node, "b"):
            raise InputError(f"the expression {node} is not supported")
        return _binary(kind, self.value(node.a, guarded), self.value(node.b, guarded))

    def _element(self, node: Any, guarded: bool) -> Expr:
        if (tensor := self.contents.get(node.source)) is None:
            raise InputError(f"{node.source.name} is read before it is written, or within its own reduction")
        indices = []
        for each, extent in zip(node.indices, tensor.shape, strict=True):
            if (index := self.index(each)) is None:
                value = cast(self.value(each, guarded), "int64")
                index = checked(apply("min", apply("max", value, 0), extent - 1) if guarded else value, extent)
            ends = None if guarded else bounds(index, self.ranges)
            plain = isinstance(index, int) or all(atom.op in ("var", "sym") for atom in nodes(index))
            if ends and plain and (never_negative(-1 - ends[0]) or never_negative(ends[1] - extent)):
                raise InputError(f"{node} reads outside {node.source.name}, whose shape is {tensor.shape}")
            indices.append(index)
        return tensor[indices]


def _binary(kind: str, a: Expr, b: Expr) -> Expr:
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
