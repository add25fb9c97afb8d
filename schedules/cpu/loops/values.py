"""This module emits a program's expressions as TIR at one point of a loop nest: scalars, or vectors along one axis."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

from tvm import tirx

from tilewright.schedules.cpu import vector_math
from tilewright.schedules.cpu.codes import ESCAPE_BITS, CodeMemory, lanes_equal, limited_bits, rarely
from tilewright.schedules.cpu.emit import (
    Memory,
    TirExpr,
    bits_as,
    constants,
    fold_lanes,
    index,
    intrinsic,
    lanes_in,
    let,
    like,
    loop,
    narrow,
    opaque,
    splat,
    vector_type,
    when,
    widen,
)
from tilewright.schedules.cpu.loops.arithmetic import computed, converted
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.codes import ESCAPE
from tilewright.search_space.ir.expressions import (
    BAD_INDEX,
    CODES,
    HALVES,
    REALS,
    ZERO_DIVISOR,
    Expr,
    Size,
    can_divide_by_zero,
    compute_dtype,
    index_atom,
    terms_of,
)


@dataclass(frozen=True)
class Scope:
    """The names that expressions may refer to at one point of a kernel.

    Attributes:
        lanes: The float32 values in a vector.
        memories: The buffers, by name.
        numbers: The values of the symbols and the loop variables, by name.
        known: The scalars that were computed already.
        native_bfloat16: True if the kernel multiplies in AVX-512's bfloat16, and so also rounds with it. Both flush
            subnormals.
    """

    lanes: int
    memories: Mapping[str, Memory]
    numbers: Mapping[str, TirExpr]
    known: Mapping[Expr, TirExpr] = dataclasses.field(default_factory=dict)
    native_bfloat16: bool = False

    def at(self, **numbers: TirExpr) -> Scope:
        """Return this scope with these variables set."""
        return dataclasses.replace(self, numbers={**self.numbers, **{name: let(v) for name, v in numbers.items()}})

    def having(self, **memories: Memory) -> Scope:
        """Return this scope with these buffers added."""
        return dataclasses.replace(self, memories={**self.memories, **memories})

    def index(self, size: Size) -> TirExpr:
        return Values(self).index(size)


class Values:
    """An emitter of expressions at the point of a scope. Calling it with an expression of the IR returns that in TIR.

    With an `axis`, lane i is i steps along it from the scope's point. `count` is the number of live lanes if not all
    are: the others hold anything, and touch no memory.

    Each value is computed once, so an instance serves only the statement list in which it was made.
    """

    def __init__(self, scope: Scope, axis: str | None = None, count: TirExpr = None) -> None:
        self.scope, self.axis, self.count = scope, axis, count
        self.lanes = scope.lanes if axis else 1
        self.scalars = Values(scope) if axis else self
        self._known: dict[Expr, TirExpr] = {} if axis else dict(scope.known)

    @functools.cached_property
    def mask(self) -> TirExpr:
        return _first_lanes(self.count, self.lanes)

    def index(self, size: Size) -> TirExpr:
        """Return the value of a size at the first lane."""
        terms = [
            functools.reduce(operator.mul, map(self.scalars._atom, atoms), f) for atoms, f in terms_of(size).items()
        ]
        # The constant comes last, where it becomes part of an address.
        return functools.reduce(operator.add, reversed(terms), 0)

    def __call__(self, root: Expr) -> TirExpr:
        """Emit an expression and return its value. A subexpression is emitted only once.

        One that does not depend on the vector axis is computed as a scalar, and then broadcast.
        """
        pending = [root]
        while pending:
            node = pending[-1]
            uniform = self.axis is not None and self.axis not in node.variables
            operands = () if uniform or node in self._known or self._needs_lanes(node) else node.args
            if missing := [arg for arg in operands if isinstance(arg, Expr) and arg not in self._known]:
                pending += reversed(missing)
                continue
            if pending.pop() not in self._known:
                value = splat(self.scalars(node), self.lanes) if uniform else self._computed(node)
                simple = uniform or node.op in ("const", "read")
                self._known[node] = let(value) if simple else opaque(value)
        return self._known[root]

    def know(self, values: Mapping[Expr, TirExpr]) -> None:
        """Take these as computed. They must come from an enclosing statement list."""
        self._known |= values

    def branch(self) -> Values:
        """Return the values for a branch of this statement list. What is computed there stays there."""
        inner = Values(self.scope, self.axis, self.count)
        inner.scalars.know(self.scalars._known)
        inner.know(self._known)
        return inner

    def store(self, buffer: str, offset: Size, value: TirExpr) -> None:
        memory = self.scope.memories[buffer]
        if isinstance(memory, CodeMemory):
            return _store_codes(self, memory, offset, value)
        if memory.dtype == "bfloat16" and self.scope.native_bfloat16 and self.axis:
            stored = let(tirx.call_pure_extern(f"uint16x{self.lanes}", "to_bfloat16", value))
        else:
            stored = let(converted(value, "bool", "uint8") if memory.dtype == "bool" else narrow(value, memory.dtype))
        self.scatter(memory, offset, stored)

    def scatter(self, memory: Memory, offset: Size, stored: TirExpr) -> None:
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

    def write(self, effect: Expr) -> None:
        """Compute the value of a `write` effect, and store it."""
        buffer, offset, value = effect.buffer, effect.offset, effect.value
        memories = self.scope.memories
        if isinstance(memory := memories[buffer], CodeMemory):
            return _write_codes(self, memory, offset, value)
        copies = value.op == "read" and value.buffer in memories  # then it needs no conversion
        if copies and self.axis and stride(offset, self.axis) == stride(value.offset, self.axis) == 1:
            return self._store_lanes(memory, offset, self.load_lanes(memories[value.buffer], value.offset))
        # The store rounds anyway.
        rounds = value.op == "cast" and value.dtype in HALVES and value.value.dtype == "float32"
        self.store(buffer, offset, self(value.value if rounds else value))

    def load_lanes(self, memory: Memory, offset: Size) -> TirExpr:
        if not self._exact_width:
            return memory.load(self.index(offset), self.lanes, None if self.count is None else self.mask)
        live = let(memory.load(self.index(offset), self.count))
        # TVM wants as many lanes to pick from as the result has.
        return tirx.Shuffle([live] * self.lanes, [min(lane, self.count - 1) for lane in range(self.lanes)])

    def _store_lanes(self, memory: Memory, offset: Size, stored: TirExpr) -> None:
        """Store the live lanes of a vector at consecutive offsets."""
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
        """True if a partial vector is moved by narrower accesses, which before AVX-512 are faster than a masked one."""
        return isinstance(self.count, int) and self.lanes < 16

    @property
    def live(self) -> TirExpr:
        return self.lanes if self.count is None else self.count

    def lane(self, lane: TirExpr) -> Values:
        assert self.axis
        return Values(self.scope.at(**{self.axis: self.scope.numbers[self.axis] + lane}))

    def _by_lane(self, dtype: str, element: Callable[[Values], TirExpr]) -> TirExpr:
        """Compute a vector one lane at a time, in a scalar loop."""
        staged = Memory.stack("uint8" if dtype == "bool" else compute_dtype(dtype), self.lanes)
        staged.store(0, like(staged.load(0, self.lanes), 0), self.lanes)
        with loop(0, self.live) as lane:
            value = element(self.lane(lane))
            staged.store(lane, converted(value, "bool", "uint8") if dtype == "bool" else value)
        loaded = staged.load(0, self.lanes)
        return converted(loaded, "uint8", "bool") if dtype == "bool" else loaded

    def _needs_lanes(self, node: Expr) -> bool:
        return self.axis is not None and (can_divide_by_zero(node) or _library_name(node) is not None)

    def _computed(self, node: Expr) -> TirExpr:
        """Emit one node, given the values of its operands in `_known`."""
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
        if can_divide_by_zero(node):
            self._fail(tirx.EQ(operands[1], like(operands[1], 0)), ZERO_DIVISOR)
        if node.op == "sub" and dtype in REALS and node.left.op == "mul":
            # Fused, x·s − max(x·s) would not be 0 at the maximum, and its exp could overflow.
            operands[0] = intrinsic("arithmetic.fence", dtype, self.lanes, operands[0])
        return computed(node.op, dtype, *operands)

    def _sine(self, node: Expr, x: TirExpr) -> TirExpr:
        """Return a sine or a cosine. Angles too large for the polynomial's reduction go to libm."""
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

    def _indices(self, size: Size) -> TirExpr:
        if self.axis is None:
            return index(self.index(size))
        if (step := stride(size, self.axis)) is None:
            return self._by_lane("int64", lambda lane: index(lane.index(size)))
        return splat(index(self.index(size)), self.lanes) + splat(index(self.index(step)), self.lanes) * constants(
            "int64", range(self.lanes)
        )

    def _read(self, node: Expr) -> TirExpr:
        """Emit a vector read, in the cheapest way that its stride along the vector axis allows."""
        (buffer, offset), lanes = node.args, self.lanes
        memory, step = self.scope.memories[buffer], stride(offset, self.axis) if self.axis else 1
        if node.dtype == CODES:
            assert isinstance(memory, CodeMemory)
            return _load_codes(self, memory, offset) if step == 1 else self._by_lane(CODES, lambda lane: lane(node))
        if step == 1:
            stored = self.load_lanes(memory, offset)
        elif step is None or self.count is not None:
            return self._by_lane(node.dtype, lambda lane: lane(node))
        elif step == -1:
            stored = tirx.Shuffle([memory.load(self.index(offset) - (lanes - 1), lanes)], list(reversed(range(lanes))))
        elif step == 2:  # two loads that end at the last element
            first = let(self.index(offset))
            halves = [memory.load(first + start, lanes) for start in (0, lanes - 1)]
            stored = tirx.Shuffle(halves, [2 * i if 2 * i < lanes else 2 * i + 1 for i in range(lanes)])
        else:
            first, gap = let(self.index(offset)), let(self.index(step))
            stored = tirx.Shuffle([memory.load(first + gap * i) for i in range(lanes)], list(range(lanes)))
        if node.dtype == "bool":
            return converted(stored, "uint8", "bool")
        return widen(stored, node.dtype, lanes) if node.dtype in HALVES else stored

    def _atom(self, atom: Expr) -> TirExpr:
        if atom.op in ("var", "sym"):
            return self.scope.numbers[atom.name]
        if atom not in self._known:
            self._known[atom] = self._computed_atom(atom)
        return self._known[atom]

    def _computed_atom(self, atom: Expr) -> TirExpr:
        """Emit a scalar index operation other than a sum or a product. A bad `checked` index fails, and reads as 0."""
        if atom.op == "checked":
            value, bound = self(atom.value), index(let(self.index(atom.bound)))
            bad = let(tirx.Or(value < index(0), value >= bound))
            self._fail(bad, BAD_INDEX)
            return opaque(tirx.Select(bad, index(0), value))
        args = [self.index(arg) for arg in atom.args]
        if all(isinstance(arg, int) for arg in args):
            return index_atom(atom.op, *args)
        a, b, *high = map(index, args)
        if atom.op == "clamp":
            return opaque(tirx.Max(tirx.Min(a, high[0]), b))
        if atom.op in ("least", "most"):
            return opaque(tirx.Min(a, b) if atom.op == "least" else tirx.Max(a, b))
        # Divisors are extents, so they are positive.
        a, b = let(a), let(b)
        quotient = opaque(tirx.Div(tirx.Select(a < index(0), a - b + 1, a), b))
        return quotient if atom.op == "quotient" else opaque(a - b * quotient)

    def _fail(self, condition: TirExpr, code: int) -> None:
        with when(condition):
            self.scope.memories["failure"].store(0, tirx.const(code, "int32"))


def _first_lanes(count: TirExpr, lanes: int) -> TirExpr:
    return let(constants("int32", range(lanes)) < splat(index(count).astype("int32"), lanes))


def _library_name(node: Expr) -> str | None:
    """Return the libm function for an operation that has no polynomial here, and else None."""
    if node.op == "fmod" and node.dtype in REALS:
        return "fmodf" if node.dtype == "float32" else "fmod"
    return node.op if node.op in ("erf", "pow") and node.dtype == "float64" else None


def _load_codes(values: Values, memory: CodeMemory, offset: Size) -> TirExpr:
    """Return consecutive codes as float32."""
    lanes, result = values.lanes, Memory.stack("float32", values.lanes)
    whole = let(values.load_lanes(memory, offset).astype(vector_type("int32", lanes)))
    result.store(0, whole.astype(vector_type("float32", lanes)), lanes)
    if memory.may_spill and memory.largest:
        _watch(values, memory.largest, result.load(0, lanes))
    elif memory.may_spill:
        with _when_any(values, lanes_equal(whole, ESCAPE)):
            spilled = values.branch().load_lanes(memory.floats, offset)
            result.store(0, tirx.Select(tirx.EQ(whole, like(whole, ESCAPE)), spilled, result.load(0, lanes)), lanes)
    return result.load(0, lanes)


def _store_codes(values: Values, memory: CodeMemory, offset: Size, value: TirExpr) -> None:
    """Round float32 values down, and store them as codes."""
    if memory.largest:
        _watch(values, memory.largest, value)
        values.scatter(memory, offset, _as_bytes(value))
        return
    limited = limited_bits(bits_as("uint32", value))
    values.scatter(memory, offset, _as_bytes(bits_as("float32", limited)))
    with _when_any(values, lanes_equal(limited, ESCAPE_BITS)):
        _spill(values.branch(), memory, offset, let(intrinsic("floor", "float32", values.lanes, value)))


def _write_codes(values: Values, memory: CodeMemory, offset: Size, value: Expr) -> None:
    """Compute and store codes. Those that are only moved, as into a padded image, stay bytes."""
    while value.op == "floor" or (value.op == "cast" and value.dtype == CODES and value.value.dtype == "float32"):
        value = value.value  # the store rounds down anyway
    axis = values.axis
    if axis and value.op == "select" and value.dtype == CODES and axis not in value.condition.variables:
        condition = values.scalars(value.condition)
        for wanted, side in ((condition, value.if_true), (tirx.Not(condition), value.if_false)):
            with when(wanted):
                _write_codes(values.branch(), memory, offset, side)
    elif axis and (value.op, value.dtype) == ("read", CODES) and stride(value.offset, axis) == 1:
        _copy_codes(values, memory, offset, value)
    else:
        _store_codes(values, memory, offset, values(value))


def _as_bytes(value: TirExpr) -> TirExpr:
    lanes = lanes_in(value)
    return let(let(value.astype(vector_type("int32", lanes))).astype(vector_type("uint8", lanes)))


def _watch(values: Values, largest: Memory, value: TirExpr) -> None:
    """Raise `largest` to the bits of the live float32 codes, so that `optimistically` sees whether one spilled."""
    lanes, bits = values.scope.lanes, let(bits_as("uint32", value))
    if values.axis is None:
        bits = splat(bits, lanes)
    elif values.count is not None:
        bits = tirx.Select(values.mask, bits, like(bits, 0))
    largest.store(0, tirx.Max(largest.load(0, lanes), bits), lanes)


def _when_any(values: Values, lanes: TirExpr) -> AbstractContextManager[None]:
    """Open the rare branch in which one of the live lanes has its bit set in `lanes`."""
    if values.count is not None:
        lanes = lanes & ((index(1) << index(values.count)) - 1)
    return rarely(tirx.NE(lanes, index(0)))


def _copy_codes(values: Values, memory: CodeMemory, offset: Size, read: Expr) -> None:
    """Copy a vector of codes as bytes, and their floats too if one has spilled."""
    origin = values.scope.memories[read.buffer]
    assert isinstance(origin, CodeMemory)
    low_bytes = let(values.load_lanes(origin, read.offset))
    values.scatter(memory, offset, low_bytes)
    if origin.may_spill:
        with _when_any(values, lanes_equal(low_bytes, ESCAPE)):
            inner = values.branch()
            _spill(inner, memory, offset, let(inner.load_lanes(origin.floats, read.offset)))


def _spill(values: Values, memory: CodeMemory, offset: Size, floats: TirExpr) -> None:
    """Store a vector of codes in the plane of floats, and mark their offsets."""
    values.scatter(memory.floats, offset, floats)
    if values.axis is None:
        memory.mark(values.index(offset))
    elif stride(offset, values.axis) == 1:
        first = let(values.index(offset))
        memory.mark(first, first + values.live - 1)
    else:
        with loop(0, values.live) as lane:
            memory.mark(values.lane(lane).index(offset))
