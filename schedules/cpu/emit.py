"""A thin layer over TVM's IR builder, for kernels that are written as explicit vector code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.ir import Call, PointerType, PrimType
from tvm.tirx.script import builder as T

from tilewright.search_space.operators.base import DTYPE_BYTES, Operator

Expr = Any  # a TIR expression, or a Python number where the value is known

_DLTENSOR_DATA, _DLTENSOR_BYTE_OFFSET = 1, 8  # TVM's numbers for these fields
_CPU = 1


def index(value: Expr) -> Expr:
    """Indices are 64 bits wide, so an operand may have more than 2^31 elements."""
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def let(value: Expr) -> Expr:
    """Compute `value` once, here."""
    return value if isinstance(value, int) else T.Bind(value)


def opaque(value: Expr) -> Expr:
    """An index that TVM's simplifier cannot see through: on nested divisions it runs for minutes."""
    if isinstance(value, int):
        return value
    cell = Memory.stack("int64", 1)
    cell.store(0, value)
    return let(cell.load(0))


def minimum(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else T.min(index(a), index(b))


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
def lanes_of(count: int) -> Iterator[Expr]:
    """Scalar code over the yielded lane becomes one vector operation."""
    if count == 1:
        yield index(0)
    else:
        with T.vectorized(index(0), index(count)) as lane:
            yield lane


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


@dataclass(frozen=True)
class Memory:
    """A flat array. bfloat16 and 8-bit floats are held as their bits, since TVM would expand them lane by lane."""

    buffer: Any
    dtype: str

    @classmethod
    def of(cls, tensor: Any, dtype: str, elements: Expr) -> Memory:
        """The data of a contiguous DLPack tensor of any rank, which may start at any element."""
        pointer = PointerType(PrimType(_storage(dtype)), "global")
        data = tirx.tvm_struct_get(tensor, 0, _DLTENSOR_DATA, "handle")
        offset = tirx.tvm_struct_get(tensor, 0, _DLTENSOR_BYTE_OFFSET, "uint64")
        start = T.Bind(Call("tirx.handle_add_byte_offset", [data, offset], ret_ty=pointer))
        return cls(T.decl_buffer((index(elements),), _storage(dtype), data=start, align=1, layout=None), dtype)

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

    def load(self, offset: Expr, lanes: int = 1) -> Expr:
        return tirx.BufferLoad(self.buffer, [_span(offset, lanes)])

    def store(self, offset: Expr, value: Expr, lanes: int = 1) -> None:
        T.buffer_store(self.buffer, value, [_span(offset, lanes)])

    def load_float(self, offset: Expr, lanes: int = 1) -> Expr:
        return widen(self.load(offset, lanes), self.dtype, lanes)

    def store_rounded(self, offset: Expr, value: Expr) -> None:
        """Store a scalar. A float32 is rounded to nearest even."""
        if self.dtype == "bfloat16":
            bits = let(tirx.reinterpret("uint32", value))
            rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
            # Rounding would carry some NaNs into infinity or zero.
            value = tirx.Select((bits & 0x7FFFFFFF) > 0x7F800000, tirx.const(0x7FC0, "uint32"), rounded)
        self.store(offset, value.astype(self.storage))

    def prefetch(self, offset: Expr, level: int, write: bool = False) -> None:
        """Ask for a line in cache `level`. An address past the end is harmless."""
        address = tirx.address_of(self.load(offset))
        T.evaluate(tirx.call_intrin("void", "tirx.prefetch", address, int(write), 4 - level, 1))


@contextmanager
def entry_point(op: Operator, size: Expr, packed: Mapping[str, int]) -> Iterator[dict[str, Memory]]:
    """Declare what every kernel takes: the run-time size, the packed constants, the other inputs and
    the output. The runtime has checked them. `packed` gives the elements of repacked constants."""
    T.func_name("main")
    T.arg("size", size if op.dynamic else T.int64())
    tensors = {spec: T.arg(spec.name, T.handle()) for spec in (*op.constants, *op.variables, op.output)}
    with T.attr("default", "device_id", 0), T.attr("default", "device_type", _CPU):
        yield {
            spec.name: Memory.of(tensor, spec.dtype, packed.get(spec.name, math.prod(spec.shape_at(size))))
            for spec, tensor in tensors.items()
        }


def _storage(dtype: str) -> str:
    return f"uint{8 * DTYPE_BYTES[dtype]}" if dtype == "bfloat16" or dtype.startswith("float8") else dtype


def _span(offset: Expr, lanes: int) -> Expr:
    return index(offset) if lanes == 1 else tirx.Ramp(index(offset), index(1), lanes)
