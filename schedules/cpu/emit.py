"""A thin layer over TVM's IR builder, for kernels that are written as explicit vector code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from tvm import tirx
from tvm.ir import Call, PointerType, PrimType
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tilewright.search_space.specs import DTYPE_BYTES

# A TIR expression. Where a value is known as the kernel is emitted, a Python number stands in for one.
TirExpr: TypeAlias = tirx.Expr

_DLTENSOR_DATA, _DLTENSOR_SHAPE, _DLTENSOR_STRIDES, _DLTENSOR_BYTE_OFFSET = 1, 2, 3, 8  # TVM's numbers for these fields
_CPU = 1
# Operands are declared this long. Only their addresses matter.
_ANY_LENGTH = 1 << 62


def index(value: TirExpr) -> TirExpr:
    """Return a number as a TIR index. Indices are 64 bits wide, so an operand may have more than 2^31 elements."""
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def let(value: TirExpr) -> TirExpr:
    """Compute `value` once, here."""
    if isinstance(value, int):
        return value
    # TVM's range analysis fails on a vector of comparisons, and does not look inside a call.
    return T.Bind(
        Call("tirx.reinterpret", [value], ret_ty=value.ty) if str(value.ty.dtype).startswith("boolx") else value
    )


def opaque(value: TirExpr) -> TirExpr:
    """Compute `value` once, in a form that TVM's simplifier cannot see through.

    The simplifier expands a chain of `let`s into a tree, and runs for minutes on nested divisions or on one polynomial
    of another. So the value goes through a cell of memory, which LLVM removes again.
    """
    if isinstance(value, int):
        return value
    dtype, lanes = str(value.ty.dtype).partition("x")[0], lanes_in(value)
    if dtype == "bool":
        byte = opaque(value.astype(vector_type("uint8", lanes)))
        return let(tirx.NE(byte, like(byte, 0)))
    cell = Memory.stack(dtype, lanes)
    cell.store(0, value, lanes)
    return let(cell.load(0, lanes))


def minimum(a: TirExpr, b: TirExpr) -> TirExpr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else T.min(index(a), index(b))


def maximum(a: TirExpr, b: TirExpr) -> TirExpr:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else T.max(index(a), index(b))


def distance(start: TirExpr, stop: TirExpr) -> TirExpr:
    """Return stop − start, as a Python number if `stop` was written as `start` plus a constant."""
    if (
        isinstance(stop, tirx.Add)
        and isinstance(stop.b, tirx.IntImm)
        and not isinstance(start, int)
        and stop.a.same_as(start)
    ):
        return int(stop.b.value)
    return stop - start


def ceil_steps(length: TirExpr, step: int) -> TirExpr:
    """Return how many steps cover a length that is not negative."""
    return -(-length // step) if isinstance(length, int) else opaque(tirx.truncdiv(length + (step - 1), index(step)))


def digits(number: TirExpr, counts: Sequence[TirExpr]) -> list[TirExpr]:
    """Return the indices of point `number` in a row-major grid of these counts. The first count is not used."""
    indices = []
    for count in reversed(counts[1:]):
        if isinstance(count, int) and count == 1:
            indices.append(0)
        else:
            outer = opaque(tirx.truncdiv(number, index(count)))
            indices.append(opaque(number - outer * count))
            number = outer
    return [number, *reversed(indices)][: len(counts)]


@contextmanager
def loop(start: TirExpr, stop: TirExpr) -> Iterator[TirExpr]:
    with T.serial(index(0), index(let(stop - start))) as step:
        yield step + start


@contextmanager
def when(condition: TirExpr) -> Iterator[None]:
    if condition is True:
        yield
    else:
        with T.If(condition), T.Then():
            yield


@contextmanager
def tasks(count: TirExpr, threads: int) -> Iterator[TirExpr]:
    """Open a loop whose iterations up to `threads` threads share, by the launcher's work stealing."""
    if threads == 1:
        with loop(0, count) as task:
            yield task
    else:
        T.evaluate(tirx.call_extern("int32", "tilewright_plan", index(count), tirx.const(threads, "int32")))
        with T.parallel(index(0), index(count)) as task:
            yield task


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def splat(value: TirExpr, lanes: int) -> TirExpr:
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def zeros(dtype: str, lanes: int) -> TirExpr:
    return splat(tirx.const(0, dtype), lanes)


def lanes_in(value: TirExpr) -> int:
    return int(value.ty.dtype.lanes)


def like(other: TirExpr, number: float) -> TirExpr:
    """Return a constant with the dtype and the lanes of `other`."""
    return splat(tirx.const(number, str(other.ty.dtype).partition("x")[0]), lanes_in(other))


def constants(dtype: str, values: Sequence[float]) -> TirExpr:
    return tirx.Shuffle([tirx.const(value, dtype) for value in values], list(range(len(values))))


def bits_as(dtype: str, value: TirExpr) -> TirExpr:
    """Reinterpret a value's bits as however many lanes of `dtype` they fill."""
    if isinstance(value, tirx.IntImm):
        value = let(value)  # TVM takes a reinterpreted 0 for a null pointer
    size = value.ty.dtype.bits * value.ty.dtype.lanes // 8
    return tirx.reinterpret(vector_type(dtype, size // PrimType(dtype).dtype.itemsize), value)


def intrinsic(name: str, dtype: str, lanes: int, *operands: TirExpr) -> TirExpr:
    return tirx.call_llvm_pure_intrin(vector_type(dtype, lanes), f"llvm.{name}", *operands)


def fold_lanes(vector: TirExpr, lanes: int, combine: Callable[[TirExpr, TirExpr], TirExpr]) -> TirExpr:
    """Reduce the lanes of a vector to a scalar, by combining its halves."""
    while lanes > 1:
        vector, lanes = let(vector), lanes // 2
        vector = combine(*(tirx.Shuffle([vector], list(range(start, start + lanes))) for start in (0, lanes)))
    return vector


def _exchanged(a: TirExpr, b: TirExpr, lanes: int, bit: int) -> list[TirExpr]:
    """Swap the upper runs of `bit` lanes in `a` with the lower ones in `b`."""
    low = [lanes + j - bit if j & bit else j for j in range(lanes)]
    return [opaque(tirx.Shuffle([a, b], [lane + shift for lane in low])) for shift in (0, bit)]


def transposed(vectors: Sequence[TirExpr]) -> list[TirExpr]:
    """Transpose a square that is given as its rows. Its side must be a power of two."""
    lanes, vectors = len(vectors), list(vectors)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        for i in (i for i in range(lanes) if not i & bit):
            vectors[i], vectors[i + bit] = _exchanged(vectors[i], vectors[i + bit], lanes, bit)
    return vectors


def pair_sums(a: TirExpr, b: TirExpr, level: int) -> TirExpr:
    """Compute one level of the tree in `lane_sums`, as two blends and a swap.

    LLVM would turn two shuffles into a slow horizontal add.
    """
    lanes, bit = lanes_in(a), 1 << level
    blend = [j + lanes if j & bit else j for j in range(lanes)]
    kept, swapped = (opaque(tirx.Shuffle(pair, blend)) for pair in ([a, b], [b, a]))
    return let(kept + tirx.Shuffle([swapped], [j ^ bit for j in range(lanes)]))


def lane_sums(vectors: Sequence[TirExpr], level: int = 0) -> TirExpr:
    """Return the vector whose lane i is the sum of vector i. The first `level` levels of the tree are done already."""
    while len(vectors) > 1:
        vectors, level = [pair_sums(a, b, level) for a, b in zip(vectors[::2], vectors[1::2], strict=True)], level + 1
    return vectors[0]


def widen(stored: TirExpr, dtype: str, lanes: int) -> TirExpr:
    """Convert the stored bits of `lanes` values of `dtype` to float32."""
    value, floats = bits_as(_storage(dtype), stored), vector_type("float32", lanes)
    if dtype == "bfloat16":
        return tirx.reinterpret(floats, value.astype(vector_type("uint32", lanes)) << 16)
    if dtype == "float8_e5m2":
        return bits_as("float16", value.astype(vector_type("uint16", lanes)) << 8).astype(floats)
    if dtype == "float8_e4m3fn":
        # With one more exponent bit it is a float16 of 1/256 the size. Its one NaN has all bits set.
        code = let(value.astype(vector_type("int32", lanes)))
        half = ((code & 0x80) << 8) | tirx.Select((code & 0x7F) == 0x7F, (code & 0) | 0x7E00, (code & 0x7F) << 7)
        return bits_as("float16", half.astype(vector_type("uint16", lanes))).astype(floats) * 256.0
    return value.astype(floats)


def narrow(value: TirExpr, dtype: str) -> TirExpr:
    """Return what is stored for a value of `dtype`. A half comes as float32, and is rounded to nearest even."""
    if dtype == "bfloat16":
        bits = let(bits_as("uint32", value))
        rounded = (bits + ((bits >> 16) & like(bits, 1)) + like(bits, 0x7FFF)) >> 16
        # Rounding would carry some NaNs into infinity or zero.
        value = tirx.Select((bits & like(bits, 0x7FFFFFFF)) > like(bits, 0x7F800000), like(bits, 0x7FC0), rounded)
    return value.astype(vector_type(_storage(dtype), lanes_in(value)))


@dataclass(frozen=True, eq=False)
class Memory:
    """A flat array. bfloat16 and 8-bit floats are held as their bits, since TVM would expand them lane by lane."""

    buffer: tirx.Buffer
    dtype: str

    @classmethod
    def of(cls, tensor: TirExpr, dtype: str) -> Memory:
        """Return the data of a contiguous DLPack tensor of any rank, which may start at any element."""
        pointer = PointerType(PrimType(_storage(dtype)), "global")
        data = tirx.tvm_struct_get(tensor, 0, _DLTENSOR_DATA, "handle")
        offset = tirx.tvm_struct_get(tensor, 0, _DLTENSOR_BYTE_OFFSET, "uint64")
        start = T.Bind(Call("tirx.handle_add_byte_offset", [data, offset], ret_ty=pointer))
        return cls(T.decl_buffer((index(_ANY_LENGTH),), _storage(dtype), data=start, align=1, layout=None), dtype)

    @classmethod
    def workspace(cls, dtype: str, elements: TirExpr) -> Memory:
        """Allocate scratch memory from the launcher, private to the thread that runs this statement."""
        return cls(T.alloc_buffer((index(elements),), _storage(dtype), layout=None), dtype)

    @classmethod
    def stack(cls, dtype: str, elements: int, volatile: bool = False) -> Memory:
        """Allocate a small array. LLVM keeps it in registers if every index is a constant, unless it is `volatile`."""
        notes = {"disable_lower_builtin": True, **({"tirx.volatile": True} if volatile else {})}
        return cls(T.alloc_buffer((elements,), _storage(dtype), layout=None, annotations=notes), dtype)

    @property
    def storage(self) -> str:
        return _storage(self.dtype)

    @property
    def itemsize(self) -> int:
        return int(PrimType(self.storage).dtype.itemsize)

    def after(self, offset: TirExpr, dtype: str | None = None) -> Memory:
        """Return the part of this array that starts at `offset`, by default with the same dtype."""
        dtype = dtype or self.dtype
        pointer = PointerType(PrimType(_storage(dtype)), "global")
        start = T.Bind(Call("tirx.handle_add_byte_offset", [self.address(offset), index(0)], ret_ty=pointer))
        return Memory(T.decl_buffer((index(_ANY_LENGTH),), _storage(dtype), data=start, align=1, layout=None), dtype)

    def address(self, offset: TirExpr) -> TirExpr:
        return tirx.address_of(self.load(offset))

    def load(self, offset: TirExpr, lanes: int = 1, mask: TirExpr = None) -> TirExpr:
        if mask is None:
            return tirx.BufferLoad(self.buffer, [_span(offset, lanes)])
        return tirx.op.masked_load(vector_type(self.storage, lanes), self.buffer, _span(offset, lanes), mask)

    def store(self, offset: TirExpr, value: TirExpr, lanes: int = 1, mask: TirExpr = None) -> None:
        if mask is None:
            T.buffer_store(self.buffer, value, [_span(offset, lanes)])
        else:
            T.evaluate(tirx.op.masked_store(self.buffer, value, _span(offset, lanes), mask))

    def load_float(self, offset: TirExpr, lanes: int = 1) -> TirExpr:
        return widen(self.load(offset, lanes), self.dtype, lanes)

    def prefetch(self, offset: TirExpr, level: int, write: bool = False) -> None:
        """Ask for a line in cache `level`. An address past the end is harmless."""
        T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", self.address(offset), int(write), 4 - level, 1))


def function_of(names: Sequence[str], body: Callable[[TirExpr, dict[str, TirExpr]], None]) -> tirx.PrimFunc:
    """Return a kernel whose `body` gets its arguments: the size, and bare DLPack tensors by name.

    The kernel checks nothing. The runtime does that.
    """
    size = tirx.Var("size", "int64")
    with IRBuilder() as builder, T.prim_func():
        T.func_name("main")
        T.arg("size", size)
        tensors = {name: T.arg(name, T.handle()) for name in names}
        with T.attr("default", "device_id", 0), T.attr("default", "device_type", _CPU):
            body(size, tensors)
    return builder.get()


def extent_of(tensor: TirExpr, axis: int) -> TirExpr:
    return _field_entry(tensor, _DLTENSOR_SHAPE, axis)


def stride_of(tensor: TirExpr, axis: int) -> TirExpr:
    return _field_entry(tensor, _DLTENSOR_STRIDES, axis)


def _field_entry(tensor: TirExpr, field: int, axis: int) -> TirExpr:
    address = [tirx.tvm_struct_get(tensor, 0, field, "handle"), tirx.const(0, "uint64")]
    start = T.Bind(Call("tirx.handle_add_byte_offset", address, ret_ty=PointerType(PrimType("int64"), "global")))
    return tirx.BufferLoad(T.decl_buffer((axis + 1,), "int64", data=start, layout=None), [axis])


def _storage(dtype: str) -> str:
    if dtype == "bool":
        return "uint8"
    return f"uint{8 * DTYPE_BYTES[dtype]}" if dtype == "bfloat16" or dtype.startswith("float8") else dtype


def _span(offset: TirExpr, lanes: int) -> TirExpr:
    return index(offset) if lanes == 1 else tirx.Ramp(index(offset), index(1), lanes)
