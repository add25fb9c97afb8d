"""A thin layer over TVM's IR builder, for kernels that are written as explicit vector code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.ir import Call, PointerType, PrimType
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tilewright.search_space.operators.base import DTYPE_BYTES

Expr = Any  # a TIR expression, or a Python number where the value is known

_DLTENSOR_DATA, _DLTENSOR_SHAPE, _DLTENSOR_STRIDES, _DLTENSOR_BYTE_OFFSET = 1, 2, 3, 8  # TVM's numbers for these fields
_CPU = 1
# Operands are declared this long. Only their addresses matter.
_ANY_LENGTH = 1 << 62


def index(value: Expr) -> Expr:
    """Indices are 64 bits wide, so an operand may have more than 2^31 elements."""
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def let(value: Expr) -> Expr:
    """Compute `value` once, here."""
    if isinstance(value, int):
        return value
    # TVM's range analysis fails on a vector of comparisons, and does not look inside a call.
    return T.Bind(
        Call("tirx.reinterpret", [value], ret_ty=value.ty) if str(value.ty.dtype).startswith("boolx") else value
    )


def opaque(value: Expr) -> Expr:
    """A value that TVM's simplifier cannot see through. It expands a chain of `let`s into a tree, and runs
    for minutes on nested divisions or on one polynomial of another. LLVM removes the memory again."""
    if isinstance(value, int):
        return value
    dtype, lanes = str(value.ty.dtype).partition("x")[0], lanes_in(value)
    if dtype == "bool":
        byte = opaque(value.astype(vector_type("uint8", lanes)))
        return let(tirx.NE(byte, like(byte, 0)))
    cell = Memory.stack(dtype, lanes)
    cell.store(0, value, lanes)
    return let(cell.load(0, lanes))


def minimum(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else T.min(index(a), index(b))


def maximum(a: Expr, b: Expr) -> Expr:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else T.max(index(a), index(b))


def distance(start: Expr, stop: Expr) -> Expr:
    """It is a Python number if `stop` was written as `start` plus one."""
    if (
        isinstance(stop, tirx.Add)
        and isinstance(stop.b, tirx.IntImm)
        and not isinstance(start, int)
        and stop.a.same_as(start)
    ):
        return int(stop.b.value)
    return stop - start


def ceil_steps(length: Expr, step: int) -> Expr:
    """How many steps cover a length that is not negative."""
    return -(-length // step) if isinstance(length, int) else opaque(tirx.truncdiv(length + (step - 1), index(step)))


def digits(number: Expr, counts: Sequence[Expr]) -> list[Expr]:
    """`number` as a place in a grid of these counts, the outermost first."""
    places = []
    for count in reversed(counts[1:]):
        if isinstance(count, int) and count == 1:
            places.append(0)
        else:
            outer = opaque(tirx.truncdiv(number, index(count)))
            places.append(opaque(number - outer * count))
            number = outer
    return [number, *reversed(places)][: len(counts)]


@contextmanager
def loop(start: Expr, stop: Expr) -> Iterator[Expr]:
    with T.serial(index(0), index(let(stop - start))) as step:
        yield step + start


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    if condition is True:
        yield
    else:
        with T.If(condition), T.Then():
            yield


@contextmanager
def tasks(count: Expr, threads: int) -> Iterator[Expr]:
    """A loop whose iterations up to `threads` threads share, by the launcher's work stealing."""
    if threads == 1:
        with loop(0, count) as task:
            yield task
    else:
        T.evaluate(tirx.call_extern("int32", "tilewright_plan", index(count), tirx.const(threads, "int32")))
        with T.parallel(index(0), index(count)) as task:
            yield task


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def zeros(dtype: str, lanes: int) -> Expr:
    return splat(tirx.const(0, dtype), lanes)


def lanes_in(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def like(other: Expr, number: float) -> Expr:
    """A constant with the dtype and the lanes of `other`."""
    return splat(tirx.const(number, str(other.ty.dtype).partition("x")[0]), lanes_in(other))


def constants(dtype: str, values: Sequence[float]) -> Expr:
    return tirx.Shuffle([tirx.const(value, dtype) for value in values], list(range(len(values))))


def bits_as(dtype: str, value: Expr) -> Expr:
    """The same bits as however many lanes of `dtype` they fill."""
    if isinstance(value, tirx.IntImm):
        value = let(value)  # TVM takes a reinterpreted 0 for a null pointer
    size = value.ty.dtype.bits * value.ty.dtype.lanes // 8
    return tirx.reinterpret(vector_type(dtype, size // PrimType(dtype).dtype.itemsize), value)


def intrinsic(name: str, dtype: str, lanes: int, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(vector_type(dtype, lanes), f"llvm.{name}", *operands)


def fold_lanes(vector: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    while lanes > 1:
        vector, lanes = let(vector), lanes // 2
        vector = combine(*(tirx.Shuffle([vector], list(range(start, start + lanes))) for start in (0, lanes)))
    return vector


def _exchanged(a: Expr, b: Expr, lanes: int, bit: int) -> list[Expr]:
    """Swap the upper runs of `bit` lanes in `a` with the lower ones in `b`."""
    low = [lanes + j - bit if j & bit else j for j in range(lanes)]
    return [opaque(tirx.Shuffle([a, b], [place + shift for place in low])) for shift in (0, bit)]


def transposed(vectors: Sequence[Expr]) -> list[Expr]:
    """A square, of a power of two."""
    lanes, vectors = len(vectors), list(vectors)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        for i in (i for i in range(lanes) if not i & bit):
            vectors[i], vectors[i + bit] = _exchanged(vectors[i], vectors[i + bit], lanes, bit)
    return vectors


def pair_sums(a: Expr, b: Expr, level: int) -> Expr:
    """One level of the tree in `lane_sums`, as two blends and a swap. LLVM would turn two shuffles into a slow
    horizontal add."""
    lanes, bit = lanes_in(a), 1 << level
    own, other = (
        opaque(tirx.Shuffle(pair, [j + lanes * bool(j & bit) for j in range(lanes)])) for pair in ([a, b], [b, a])
    )
    return let(own + tirx.Shuffle([other], [j ^ bit for j in range(lanes)]))


def lane_sums(vectors: Sequence[Expr], level: int = 0) -> Expr:
    """Lane i is the sum of vector i. The vectors may have been through the tree's first levels."""
    while len(vectors) > 1:
        vectors, level = [pair_sums(a, b, level) for a, b in zip(vectors[::2], vectors[1::2], strict=True)], level + 1
    return vectors[0]


def widen(stored: Expr, dtype: str, lanes: int) -> Expr:
    """The bits of `lanes` values of `dtype`, as float32."""
    value, wide = bits_as(_storage(dtype), stored), vector_type("float32", lanes)
    if dtype == "bfloat16":
        return tirx.reinterpret(wide, value.astype(vector_type("uint32", lanes)) << 16)
    if dtype == "float8_e5m2":
        return bits_as("float16", value.astype(vector_type("uint16", lanes)) << 8).astype(wide)
    if dtype == "float8_e4m3fn":
        # With one more exponent bit it is a float16 of 1/256 the size. Its one NaN has all bits set.
        code = let(value.astype(vector_type("int32", lanes)))
        half = ((code & 0x80) << 8) | tirx.Select((code & 0x7F) == 0x7F, (code & 0) | 0x7E00, (code & 0x7F) << 7)
        return bits_as("float16", half.astype(vector_type("uint16", lanes))).astype(wide) * 256.0
    return value.astype(wide)


def narrow(value: Expr, dtype: str) -> Expr:
    """What is stored for a value of `dtype`. A half comes as float32, and is rounded to nearest even."""
    if dtype == "bfloat16":
        bits = let(bits_as("uint32", value))
        rounded = (bits + ((bits >> 16) & like(bits, 1)) + like(bits, 0x7FFF)) >> 16
        # Rounding would carry some NaNs into infinity or zero.
        value = tirx.Select((bits & like(bits, 0x7FFFFFFF)) > like(bits, 0x7F800000), like(bits, 0x7FC0), rounded)
    return value.astype(vector_type(_storage(dtype), lanes_in(value)))


@dataclass(frozen=True, eq=False)
class Memory:
    """A flat array. bfloat16 and 8-bit floats are held as their bits, since TVM would expand them lane by lane."""

    buffer: Any
    dtype: str

    @classmethod
    def of(cls, tensor: Any, dtype: str) -> Memory:
        """The data of a contiguous DLPack tensor of any rank, which may start at any element."""
        pointer = PointerType(PrimType(_storage(dtype)), "global")
        data = tirx.tvm_struct_get(tensor, 0, _DLTENSOR_DATA, "handle")
        offset = tirx.tvm_struct_get(tensor, 0, _DLTENSOR_BYTE_OFFSET, "uint64")
        start = T.Bind(Call("tirx.handle_add_byte_offset", [data, offset], ret_ty=pointer))
        return cls(T.decl_buffer((index(_ANY_LENGTH),), _storage(dtype), data=start, align=1, layout=None), dtype)

    @classmethod
    def workspace(cls, dtype: str, elements: Expr) -> Memory:
        """Scratch from the launcher, private to the thread that runs this statement."""
        return cls(T.alloc_buffer((index(elements),), _storage(dtype), layout=None), dtype)

    @classmethod
    def stack(cls, dtype: str, elements: int, volatile: bool = False) -> Memory:
        """A small array, which LLVM keeps in registers if every index is a constant, unless it is `volatile`."""
        notes = {"disable_lower_builtin": True, **({"tirx.volatile": True} if volatile else {})}
        return cls(T.alloc_buffer((elements,), _storage(dtype), layout=None, annotations=notes), dtype)

    @property
    def storage(self) -> str:
        return _storage(self.dtype)

    @property
    def itemsize(self) -> int:
        return int(PrimType(self.storage).dtype.itemsize)

    def after(self, offset: Expr, dtype: str | None = None) -> Memory:
        """Return the part of this array that starts at `offset`, by default with the same dtype."""
        dtype = dtype or self.dtype
        pointer = PointerType(PrimType(_storage(dtype)), "global")
        start = T.Bind(Call("tirx.handle_add_byte_offset", [self.address(offset), index(0)], ret_ty=pointer))
        return Memory(T.decl_buffer((index(_ANY_LENGTH),), _storage(dtype), data=start, align=1, layout=None), dtype)

    def address(self, offset: Expr) -> Expr:
        return tirx.address_of(self.load(offset))

    def load(self, offset: Expr, lanes: int = 1, mask: Expr = None) -> Expr:
        if mask is None:
            return tirx.BufferLoad(self.buffer, [_span(offset, lanes)])
        return tirx.op.masked_load(vector_type(self.storage, lanes), self.buffer, _span(offset, lanes), mask)

    def store(self, offset: Expr, value: Expr, lanes: int = 1, mask: Expr = None) -> None:
        if mask is None:
            T.buffer_store(self.buffer, value, [_span(offset, lanes)])
        else:
            T.evaluate(tirx.op.masked_store(self.buffer, value, _span(offset, lanes), mask))

    def load_float(self, offset: Expr, lanes: int = 1) -> Expr:
        return widen(self.load(offset, lanes), self.dtype, lanes)

    def prefetch(self, offset: Expr, level: int, write: bool = False) -> None:
        """Ask for a line in cache `level`. An address past the end is harmless."""
        T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", self.address(offset), int(write), 4 - level, 1))


def function_of(names: Sequence[str], body: Callable[[Expr, dict[str, Expr]], None]) -> Any:
    """A kernel whose `body` gets its arguments: its size, and bare DLPack tensors by name. The runtime checks them."""
    size = tirx.Var("size", "int64")
    with IRBuilder() as builder, T.prim_func():
        T.func_name("main")
        T.arg("size", size)
        tensors = {name: T.arg(name, T.handle()) for name in names}
        with T.attr("default", "device_id", 0), T.attr("default", "device_type", _CPU):
            body(size, tensors)
    return builder.get()


def extent_of(tensor: Expr, axis: int) -> Expr:
    return _field_entry(tensor, _DLTENSOR_SHAPE, axis)


def stride_of(tensor: Expr, axis: int) -> Expr:
    return _field_entry(tensor, _DLTENSOR_STRIDES, axis)


def _field_entry(tensor: Expr, field: int, axis: int) -> Expr:
    address = [tirx.tvm_struct_get(tensor, 0, field, "handle"), tirx.const(0, "uint64")]
    start = T.Bind(Call("tirx.handle_add_byte_offset", address, ret_ty=PointerType(PrimType("int64"), "global")))
    return tirx.BufferLoad(T.decl_buffer((axis + 1,), "int64", data=start, layout=None), [axis])


def _storage(dtype: str) -> str:
    if dtype == "bool":
        return "uint8"
    return f"uint{8 * DTYPE_BYTES[dtype]}" if dtype == "bfloat16" or dtype.startswith("float8") else dtype


def _span(offset: Expr, lanes: int) -> Expr:
    return index(offset) if lanes == 1 else tirx.Ramp(index(offset), index(1), lanes)
