"""A program's expressions as TIR, at one point of a loop nest: scalars, or vectors along one axis."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tilewright.schedules.cpu import vector_math
from tilewright.schedules.cpu.codes import CodeMemory, load_codes, store_codes, write_codes
from tilewright.schedules.cpu.emit import (
    Expr,
    Memory,
    constants,
    fold_lanes,
    index,
    intrinsic,
    let,
    like,
    loop,
    narrow,
    opaque,
    splat,
    when,
    widen,
)
from tilewright.schedules.cpu.loops.arithmetic import computed, converted, held_as
from tilewright.search_space.ir import expressions as source
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import BAD_INDEX, CODES, HALVES, REALS, ZERO_DIVISOR, Size, terms_of


@dataclass(frozen=True)
class Scope:
    """The buffers by name, the values of symbols and loop variables, and scalars that are `known` already.

    A kernel that multiplies in AVX-512's bfloat16 also rounds with it: `native_bfloat16`. Both flush subnormals.
    """

    lanes: int
    memories: Mapping[str, Memory]
    numbers: Mapping[str, Expr]
    known: Mapping[source.Expr, Expr] = dataclasses.field(default_factory=dict)
    native_bfloat16: bool = False

    def at(self, **numbers: Expr) -> Scope:
        return dataclasses.replace(self, numbers={**self.numbers, **{name: let(v) for name, v in numbers.items()}})

    def having(self, **memories: Memory) -> Scope:
        return dataclasses.replace(self, memories={**self.memories, **memories})

    def index(self, size: Size) -> Expr:
        return Values(self).index(size)


class Values:
    """With an `axis`, lane i is i steps along it from the scope's point. `count` is the number of live
    lanes if not all are: the others hold anything, and touch no memory.

    Each value is computed once, so an instance serves only the statement list in which it was made.
    """

    def __init__(self, scope: Scope, axis: str | None = None, count: Expr = None) -> None:
        self.scope, self.axis, self.count = scope, axis, count
        self.lanes = scope.lanes if axis else 1
        self.scalars = Values(scope) if axis else self
        self._known: dict[source.Expr, Expr] = {} if axis else dict(scope.known)

    @functools.cached_property
    def mask(self) -> Expr:
        return _first_lanes(self.count, self.lanes)

    def index(self, size: Size) -> Expr:
        """At the first lane."""
        terms = [
            functools.reduce(operator.mul, map(self.scalars._atom, atoms), f) for atoms, f in terms_of(size).items()
        ]
        # The constant comes last, where it becomes part of an address.
        return functools.reduce(operator.add, reversed(terms), 0)

    def __call__(self, root: source.Expr) -> Expr:
        pending = [root]
        while pending:
            node = pending[-1]
            uniform = self.axis is not None and self.axis not in node.variables
            operands = () if uniform or node in self._known or self._needs_lanes(node) else node.args
            if missing := [arg for arg in operands if isinstance(arg, source.Expr) and arg not in self._known]:
                pending += reversed(missing)
                continue
            if pending.pop() not in self._known:
                value = splat(self.scalars(node), self.lanes) if uniform else self._computed(node)
                self._known[node] = (let if uniform or node.op in ("const", "read") else opaque)(value)
        return self._known[root]

    def know(self, values: Mapping[source.Expr, Expr]) -> None:
        """Take these as computed. They must come from an enclosing statement list."""
        self._known |= values

    def branch(self) -> Values:
        """Return the values for a branch of this statement list. What is computed there stays there."""
        inner = Values(self.scope, self.axis, self.count)
        inner.scalars.know(self.scalars._known)
        inner.know(self._known)
        return inner

    def store(self, buffer: str, offset: Size, value: Expr) -> None:
        memory = self.scope.memories[buffer]
        if isinstance(memory, CodeMemory):
            return store_codes(self, memory, offset, value)
        if memory.dtype == "bfloat16" and self.scope.native_bfloat16 and self.axis:
            stored = let(tirx.call_pure_extern(f"uint16x{self.lanes}", "to_bfloat16", value))
        else:
            stored = let(converted(value, "bool", "uint8") if memory.dtype == "bool" else narrow(value, memory.dtype))
        self.scatter(memory, offset, stored)

    def scatter(self, memory: Memory, offset: Size, stored: Expr) -> None:
        """Store the live lanes as they are, at whatever stride `offset` has."""
        if self.axis is None:
            memory.store(self.index(offset), stored)
        elif stride(offset, self.axis) == 1:
            self._store_lanes(memory, offset, stored)
        else:
            staged = Memory.stack(memory.dtype, self.lanes)
            staged.store(0, stored, self.lanes)
            with loop(0, self.live) as lane:
                memory.store(self.lane(lane).index(offset), staged.load(lane))

    def write(self, effect: source.Expr) -> None:
        buffer, offset, value = effect.buffer, effect.offset, effect.value
        memories = self.scope.memories
        if isinstance(memory := memories[buffer], CodeMemory):
            return write_codes(self, memory, offset, value)
        copies = value.op == "read" and value.buffer in memories  # then it needs no conversion
        if copies and self.axis and stride(offset, self.axis) == stride(value.offset, self.axis) == 1:
            return self._store_lanes(memory, offset, self.load_lanes(memories[value.buffer], value.offset))
        # The store rounds anyway.
        rounds = value.op == "cast" and value.dtype in HALVES and value.value.dtype == "float32"
        self.store(buffer, offset, self(value.value if rounds else value))

    def load_lanes(self, memory: Memory, offset: Size) -> Expr:
        if not self._exact_width:
            return memory.load(self.index(offset), self.lanes, None if self.count is None else self.mask)
        live = let(memory.load(self.index(offset), self.count))
        # TVM wants as many lanes to pick from as the result has.
        return tirx.Shuffle([live] * self.lanes, [min(lane, self.count - 1) for lane in range(self.lanes)])

    def _store_lanes(self, memory: Memory, offset: Size, stored: Expr) -> None:
        if self._exact_width:
            memory.store(self.index(offset), tirx.Shuffle([stored], list(range(self.count))), self.count)
        elif self.count is not None and "int" in memory.storage:
            # If LLVM sees that one lane is live, it stores that lane as wide as it was before a truncation.
            hidden = Memory.stack("int64", 1, volatile=True)
            hidden.store(0, index(self.count))
            memory.store(self.index(offset), stored, self.lanes, _first_lanes(hidden.load(0), self.lanes))
        else:
            memory.store(self.index(offset), stored, self.lanes, None if self.count is None else self.mask)

    @property
    def _exact_width(self) -> bool:
        """Before AVX-512, a few narrower accesses are faster than a masked one."""
        return isinstance(self.count, int) and self.lanes < 16

    @property
    def live(self) -> Expr:
        return self.lanes if self.count is None else self.count

    def lane(self, lane: Expr) -> Values:
        assert self.axis
        return Values(self.scope.at(**{self.axis: self.scope.numbers[self.axis] + lane}))

    def _by_lane(self, dtype: str, element: Callable[[Values], Expr]) -> Expr:
        staged = Memory.stack("uint8" if dtype == "bool" else held_as(dtype), self.lanes)
        staged.store(0, like(staged.load(0, self.lanes), 0), self.lanes)
        with loop(0, self.live) as lane:
            value = element(self.lane(lane))
            staged.store(lane, converted(value, "bool", "uint8") if dtype == "bool" else value)
        loaded = staged.load(0, self.lanes)
        return converted(loaded, "uint8", "bool") if dtype == "bool" else loaded

    def _needs_lanes(self, node: source.Expr) -> bool:
        return self.axis is not None and (source.can_divide_by_zero(node) or _library_name(node) is not None)

    def _computed(self, node: source.Expr) -> Expr:
        if self._needs_lanes(node):
            return self._by_lane(node.dtype, lambda lane: lane(node))
        if node.op == "const":
            return tirx.const(float(node.number) if node.dtype in REALS else node.number, node.dtype)
        if node.op == "read":
            return self._read(node)
        if node.op in ("index", "negative"):
            value = self._indices(node.value)
            return value if node.op == "index" else value < like(value, 0)
        operands, dtype = [self._known[arg] for arg in node.args], node.args[-1].dtype
        if node.op == "cast":
            return converted(operands[0], dtype, node.dtype)
        if node.op == "select":
            return tirx.Select(*operands)
        if name := _library_name(node):
            result = tirx.call_pure_extern(dtype, name, *operands)
            if node.op != "fmod":
                return result
            # Where LLVM knows the dividend to be finite and the divisor not zero, it forgets that either may be a NaN.
            a, b = operands
            return tirx.Select(tirx.And(tirx.EQ(a, a), tirx.EQ(b, b)), result, a + b)
        if node.op in ("sin", "cos"):
            return self._sine(node, operands[0])
        if source.can_divide_by_zero(node):
            self._fail(tirx.EQ(operands[1], like(operands[1], 0)), ZERO_DIVISOR)
        if node.op == "sub" and dtype in REALS and node.left.op == "mul":
            # Fused, x·s − max(x·s) would not be 0 at the maximum, and its exp could overflow.
            operands[0] = intrinsic("arithmetic.fence", dtype, self.lanes, operands[0])
        return computed(node.op, dtype, *operands)

    def _sine(self, node: source.Expr, x: Expr) -> Expr:
        """Larger angles than the polynomial reduces go to libm."""
        result, angles = (Memory.stack(node.dtype, self.lanes) for _ in range(2))
        result.store(0, vector_math.sine(x, int(node.op == "cos")), self.lanes)
        large = converted(vector_math.magnitude(x) > like(x, vector_math.LARGEST_ANGLE), "bool", "int32")
        with when(fold_lanes(large, self.lanes, operator.or_) > 0):
            angles.store(0, x, self.lanes)
            with loop(0, self.lanes) as lane:
                exact = tirx.call_pure_extern("float64", node.op, angles.load(lane).astype("float64"))
                angles.store(lane, exact.astype(node.dtype))
            result.store(
                0,
                tirx.Select(large > like(large, 0), angles.load(0, self.lanes), result.load(0, self.lanes)),
                self.lanes,
            )
        return result.load(0, self.lanes)

    def _indices(self, size: Size) -> Expr:
        if self.axis is None:
            return index(self.index(size))
        if (step := stride(size, self.axis)) is None:
            return self._by_lane("int64", lambda lane: index(lane.index(size)))
        return splat(index(self.index(size)), self.lanes) + splat(index(self.index(step)), self.lanes) * constants(
            "int64", range(self.lanes)
        )

    def _read(self, node: source.Expr) -> Expr:
        (buffer, offset), lanes = node.args, self.lanes
        memory, step = self.scope.memories[buffer], stride(offset, self.axis) if self.axis else 1
        if node.dtype == CODES:
            assert isinstance(memory, CodeMemory)
            return load_codes(self, memory, offset) if step == 1 else self._by_lane(CODES, lambda lane: lane(node))
        if step == 1:
            stored = self.load_lanes(memory, offset)
        elif step is None or self.count is not None:
            return self._by_lane(node.dtype, lambda lane: lane(node))
        elif step == -1:
            stored = tirx.Shuffle([memory.load(self.index(offset) - (lanes - 1), lanes)], list(reversed(range(lanes))))
        elif step == 2:  # two loads that end at the last element
            first = let(self.index(offset))
            halves = [memory.load(first + start, lanes) for start in (0, lanes - 1)]
            stored = tirx.Shuffle(halves, [2 * i + (2 * i >= lanes) for i in range(lanes)])
        else:
            first, gap = let(self.index(offset)), let(self.index(step))
            stored = tirx.Shuffle([memory.load(first + gap * i) for i in range(lanes)], list(range(lanes)))
        if node.dtype == "bool":
            return converted(stored, "uint8", "bool")
        return widen(stored, node.dtype, lanes) if node.dtype in HALVES else stored

    def _atom(self, atom: source.Expr) -> Expr:
        if atom.op in ("var", "sym"):
            return self.scope.numbers[atom.name]
        if atom not in self._known:
            self._known[atom] = self._made_atom(atom)
        return self._known[atom]

    def _made_atom(self, atom: source.Expr) -> Expr:
        if atom.op == "checked":
            value, bound = self(atom.value), index(let(self.index(atom.bound)))
            bad = let(tirx.Or(value < index(0), value >= bound))
            self._fail(bad, BAD_INDEX)
            return opaque(tirx.Select(bad, index(0), value))
        args: list[Any] = [self.index(arg) for arg in atom.args]
        if all(isinstance(arg, int) for arg in args):
            return source.index_atom(atom.op, *args)
        a, b, *high = map(index, args)
        if atom.op == "clamp":
            return opaque(tirx.Max(tirx.Min(a, high[0]), b))
        if atom.op in ("least", "most"):
            return opaque((tirx.Min if atom.op == "least" else tirx.Max)(a, b))
        # Divisors are extents, so they are positive.
        a, b = let(a), let(b)
        quotient = opaque(tirx.Div(tirx.Select(a < index(0), a - b + 1, a), b))
        return quotient if atom.op == "quotient" else opaque(a - b * quotient)

    def _fail(self, condition: Expr, code: int) -> None:
        with when(condition):
            self.scope.memories["failure"].store(0, tirx.const(code, "int32"))


def _first_lanes(count: Expr, lanes: int) -> Expr:
    return let(constants("int32", range(lanes)) < splat(index(count).astype("int32"), lanes))


def _library_name(node: source.Expr) -> str | None:
    """The libm function for what has no polynomial here."""
    if node.op == "fmod" and node.dtype in REALS:
        return "fmodf" if node.dtype == "float32" else "fmod"
    return node.op if node.op in ("erf", "pow") and node.dtype == "float64" else None
