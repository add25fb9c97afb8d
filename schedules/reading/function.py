"""This module translates a PrimFunc to a program of the IR.

Each store must fill a whole buffer, pointwise or by a reduction.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tvm

from tilewright.errors import InputError
from tilewright.schedules.reading.bindings import refuse_partial_blocks
from tilewright.schedules.reading.fields import refuse_unread
from tilewright.schedules.reading.nodes import Node, dtype_of, is_integer, kind_of
from tilewright.schedules.reading.stores import Store, stores_of
from tilewright.schedules.reading.values import FOLDS, INDEX_OPERATIONS, Values
from tilewright.search_space.arguments import one_of
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import DTYPES, OPERATIONS, Expr, Size, apply, cast, nodes
from tilewright.search_space.ir.program import Operand, Program, Symbols
from tilewright.search_space.ir.simplify import ranges_of
from tilewright.search_space.specs import Dynamic


@dataclass(frozen=True)
class ReadFunction:
    """A PrimFunc as it was read.

    Attributes:
        order: The position among the function's parameters of each input, and then of each output.
        text: The names of the program's operations, for people to read.
    """

    program: Program
    order: tuple[int, ...]
    text: str


def read(function: Node, dynamic: Mapping[Node, Dynamic], constants: Sequence[int] = ()) -> ReadFunction:
    """Return the program that a PrimFunc computes, or raise an `InputError` that says what cannot be read."""
    if not isinstance(function, tvm.tirx.PrimFunc):
        raise InputError(f"expected a TIR PrimFunc, not a {type(function).__name__}")
    refuse_unread(function)
    return _Reader(function, dynamic).read(constants)


class _Reader:
    """A reader of one PrimFunc. `contents` has the tensor that each buffer holds after the stores read so far."""

    def __init__(self, function: Node, dynamic: Mapping[Node, Dynamic]) -> None:
        self.function, self.dynamic = function, {getattr(key, "name", key): size for key, size in dynamic.items()}
        self.symbols, self.sizes = Symbols(), dict[Node, Size]()
        self.contents: dict[Node, Expr] = {}

    def read(self, constants: Sequence[int]) -> ReadFunction:
        """Return the function as a program. `constants` are the positions of the inputs that `bind` fixes."""
        params, stores = list(self.function.params), stores_of(self.function)
        if scalars := [param.name for param in params if kind_of(param.ty) != "BufferType"]:
            raise InputError(f"the parameter {scalars[0]} is not a buffer; pass a number as a buffer with no axes")
        written = {store.buffer for store in stores}
        order = sorted(range(len(params)), key=lambda position: params[position] in written)
        count = sum(param not in written for param in params)
        if not isinstance(constants, list | tuple) or not all(position in range(count) for position in constants):
            raise InputError(f"constants must list places among the {count} inputs, from 0; not {constants!r}")
        operands = []
        for number, param in enumerate(params[position] for position in order):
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
            self.contents[store.buffer] = self._stored(store)
        refuse_partial_blocks(stores, set(params))
        results = tuple(self.contents[params[position]] for position in order[count:])
        program = Program(tuple(operands[:count]), tuple(operands[count:]), results, tuple(self.symbols.values))
        steps = (n.kind if n.op == "reduce" else n.op for n in program.nodes if n.op in OPERATIONS or n.op == "reduce")
        return ReadFunction(program, tuple(order), ",".join(dict.fromkeys(steps)) or "copy")

    def _shape(self, buffer: Node) -> tuple[Size, ...]:
        return tuple(self._extent(extent) for extent in buffer.shape)

    def _extent(self, node: Node) -> Size:
        """Translate a TIR extent to a size. A variable becomes a run-time size, and must be listed in `dynamic`."""
        if kind_of(node) == "Var" and node not in self.sizes:
            if not isinstance(size := self.dynamic.get(node.name), Dynamic):
                raise InputError(
                    f"give the sizes to tune {node.name} at, as in dynamic={{{node.name!r}: Dynamic(16, 128)}}"
                )
            self.sizes[node] = self.symbols.extent(size)
        if kind_of(node) in INDEX_OPERATIONS:
            return INDEX_OPERATIONS[kind_of(node)](self._extent(node.a), self._extent(node.b))
        if kind_of(node) not in ("Var", "IntImm", "Cast"):
            raise InputError(f"the extent {node} must be arithmetic on constants and run-time sizes")
        if kind_of(node) == "Cast":
            return self._extent(node.value)
        return self.sizes[node] if kind_of(node) == "Var" else int(node.value)

    def _stored(self, store: Store) -> Expr:
        """Return the tensor that a store leaves in its buffer."""
        buffer, value = store.buffer, store.statement.value
        shape, spans = self._shape(buffer), store.context.axes
        extents = {name: self._extent_of(span, store) for name, span in spans.items()}
        starts = {name: self._fixed(span.min, "start", store) for name, span in spans.items()}
        targets = [store.bound.get(index, index) for index in store.statement.indices]
        spatial = [index for index in targets if not is_integer(index, 0)]
        whole = all((1 if is_integer(i, 0) else extents.get(i)) == n for i, n in zip(targets, shape, strict=True))
        if not whole or len(set(spatial)) < len(spatial) or any(starts[index] != 0 for index in spatial):
            raise InputError(
                f"a store must cover {buffer.name}, with one loop variable an axis; scatters cannot be scheduled"
            )
        inner = {name: extent for name, extent in extents.items() if name not in set(spatial) and extent != 1}

        def evaluated(node: Node, indices: Sequence[Size], terms: Sequence[Size] = ()) -> Expr:
            """Return the node's value at these indices and terms. Refuse one that reads the buffer's other elements."""
            pairs = (*zip(targets, indices, strict=True), *zip(inner, terms, strict=False))
            known = {**starts, **self.sizes, **{name: starts[name] + at for name, at in pairs if name in starts}}
            ranges = ranges_of(tensors.axes("i", shape) | tensors.axes("r", list(inner.values())))
            result = Values(self.contents, known, store.bound, ranges).value(node)
            before = self.contents.get(buffer)
            if any(n.op == "load" and n.tensor is before and n.indices != tuple(indices) for n in nodes(result)):
                raise InputError(
                    f"an element of {buffer.name} is computed from others of it, and a scan cannot be scheduled"
                )
            return result

        if not inner:
            return tensors.compute(shape, lambda *i: evaluated(value, i))
        sides = [value.a, value.b] if kind_of(value) in FOLDS else []
        running = [side for side in sides if kind_of(side) == "TensorLoad" and side.source.same_as(buffer)]
        if len(running) != 1:
            raise InputError(
                f"{buffer.name} is stored in a loop that does not index it, but not as a sum, product, max or min"
            )
        if dtype_of(value) == "bool" and kind_of(value) == "Add":
            raise InputError(f"{buffer.name} is a sum of booleans; cast them to integers, or reduce them with Or")
        kind, term = FOLDS[kind_of(value)], sides[1] if sides[0].same_as(running[0]) else sides[0]
        start = tensors.compute(shape, lambda *i: evaluated(running[0], i))
        before = self.contents.pop(buffer)
        folded = tensors.reduce(kind, shape, list(inner.values()), lambda i, r: evaluated(term, i, r))
        if before.op == "compute" and before.body == tensors.identity(kind, before.dtype):
            return tensors.converted(folded, before.dtype)
        op = tensors.REDUCTIONS[kind]
        return tensors.compute(shape, lambda *i: cast(apply(op, folded[i], cast(start[i], folded.dtype)), before.dtype))

    def _extent_of(self, span: Node, store: Store) -> Size:
        """Return the extent of a loop. A loop of negative extent runs as often as an empty one."""
        extent = self._fixed(span.extent, "extent", store)
        return max(extent, 0) if isinstance(extent, int) else extent

    def _fixed(self, node: Node, role: str, store: Store) -> Size:
        """Translate a loop's bound to a size, and refuse one that varies. `role` names it in the error."""
        size = Values({}, self.sizes, {}, {}).index(node)
        if size is None:
            raise InputError(f"the {role} {node} of a loop around {store.buffer.name} depends on a loop or on data")
        return size
