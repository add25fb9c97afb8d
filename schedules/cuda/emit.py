"""A thin layer over TVM's IR builder, for the code of one GPU thread."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.search_space.cuda.device import VECTOR_BYTES
from tilewright.search_space.ir.expressions import HALVES
from tilewright.search_space.specs import DTYPE_BYTES

# A TIR expression. Where a value is known as the kernel is emitted, a Python number stands in for one.
TirExpr: TypeAlias = tirx.Expr


def let(value: TirExpr) -> TirExpr:
    """Compute `value` once, here."""
    return value if isinstance(value, int | tirx.Var) else T.Bind(value)


def as_type(dtype: str, value: TirExpr) -> TirExpr:
    return tirx.const(value, dtype) if isinstance(value, int | float) else value.astype(dtype)


def word(value: TirExpr) -> TirExpr:
    """Convert a value to uint32."""
    return as_type("uint32", value & 0xFFFFFFFF if isinstance(value, int) else value)


def long(value: TirExpr) -> TirExpr:
    """Convert a value to int64. Offsets into operands are 64 bits wide, and those within a block 32."""
    return value if isinstance(value, int) else value.astype("int64")


def short(value: TirExpr) -> TirExpr:
    """Convert a value to int32."""
    return value if isinstance(value, int) else let(value.astype("int32"))


def minimum(a: TirExpr, b: TirExpr) -> TirExpr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(a, b)


def ceil_div(a: TirExpr, b: int) -> TirExpr:
    return (a + (b - 1)) // b


def log2(value: TirExpr) -> int | None:
    """Return the logarithm of a constant power of two, and None for any other value."""
    return value.value.bit_length() - 1 if isinstance(value, tirx.IntImm) and value.value.bit_count() == 1 else None


def pure(name: str, dtype: str, *operands: TirExpr) -> TirExpr:
    """Call a primitive of device.cuh that has no side effect."""
    return tirx.call_pure_extern(dtype, name, *operands)


def perform(name: str, *operands: TirExpr) -> None:
    """Call a primitive of device.cuh or hopper.cuh for its side effect."""
    T.evaluate(tirx.call_extern("void", name, *operands))


def select(condition: TirExpr, a: TirExpr, b: TirExpr) -> TirExpr:
    return pure("tw_select", str(a.ty.dtype), condition, a, b)


def all_of(*conditions: TirExpr) -> TirExpr:
    undecided = [condition for condition in conditions if condition is not True]
    return functools.reduce(tirx.And, undecided) if undecided else True


def barrier() -> None:
    perform("tw_barrier")


def warp_barrier() -> None:
    perform("tw_warp_barrier")


@contextmanager
def loop(count: TirExpr, rolled: bool = False) -> Iterator[TirExpr]:
    """Open a loop from 0 to `count`. nvcc may unroll it, unless it is to stay `rolled`."""
    if isinstance(count, int) and count == 1:
        yield 0
    else:
        count = let(count)
        with T.serial(
            0 if isinstance(count, int) else tirx.const(0, count.ty.dtype),
            count,
            annotations={"disable_unroll": True} if rolled else None,
        ) as step:
            yield step


@contextmanager
def unrolled(count: int) -> Iterator[TirExpr]:
    with T.unroll(0, count) as step:
        yield step


@contextmanager
def when(condition: TirExpr) -> Iterator[None]:
    if condition is True:
        yield
    else:
        with T.If(condition), T.Then():
            yield


def either(condition: TirExpr, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    with T.If(condition):
        with T.Then():
            then()
        with T.Else():
            otherwise()


def register_dtype(dtype: str) -> str:
    """Return the dtype in which registers hold `dtype`: float32 for narrow floats, and int32 for other narrow types."""
    if DTYPE_BYTES[dtype] >= 4:
        return dtype
    return "float32" if "float" in dtype else "int32"


def values_of(words: Sequence[TirExpr], dtype: str, count: int) -> list[TirExpr]:
    """Unpack `count` elements of `dtype` from 32-bit words."""
    bits = 8 * DTYPE_BYTES[dtype]
    if bits == 64:
        pairs = (words[2 * i].astype("uint64") | words[2 * i + 1].astype("uint64") << 32 for i in range(count))
        return [let(_value(pair.astype("int64"), dtype)) for pair in pairs]
    fields = (words[i * bits // 32] >> word(i * bits % 32) for i in range(count))
    return [let(_value(field if bits == 32 else field & word(2**bits - 1), dtype)) for field in fields]


def words_of(values: Sequence[TirExpr], dtype: str) -> list[TirExpr]:
    """Pack elements into 32-bit words, as they are stored. Halves are rounded to nearest even."""
    bits = 8 * DTYPE_BYTES[dtype]
    if bits == 64:
        wholes = [let(pure("tw_double_bits", "int64", v) if dtype == "float64" else v) for v in values]
        return [word(whole.astype("uint64") >> shift) for whole in wholes for shift in (0, 32)]
    fields = [_field(value, dtype) << word(i * bits % 32) for i, value in enumerate(values)]
    return [functools.reduce(operator.or_, fields[i : i + 32 // bits]) for i in range(0, len(fields), 32 // bits)]


def _value(field: TirExpr, dtype: str) -> TirExpr:
    """Convert the stored bits of one element of `dtype` to the type that registers hold it in."""
    if dtype in ("float32", "bfloat16"):
        return pure("tw_float", "float32", field << word(32 - 8 * DTYPE_BYTES[dtype]))
    if dtype in ("float16", "float8_e5m2"):
        return pure("tw_widen_float16", "float32", field << word(16 - 8 * DTYPE_BYTES[dtype]))
    if dtype == "float8_e4m3fn":
        # With one more exponent bit it is a float16 of 1/256 the size. Its one NaN has all bits set.
        size = let(field & word(0x7F))
        half = (field & word(0x80)) << word(8) | select(tirx.EQ(size, word(0x7F)), word(0x7E00), size << word(7))
        return _value(half, "float16") * 256.0
    if dtype == "float64":
        return pure("tw_double", dtype, field)
    return (tirx.NE(field, word(0)) if dtype == "bool" else field.astype(dtype)).astype(register_dtype(dtype))


def _field(value: TirExpr, dtype: str) -> TirExpr:
    if dtype in ("float32", *HALVES):
        return pure("tw_float_bits" if dtype == "float32" else f"tw_round_{dtype}", "uint32", value)
    return word(value) if dtype == "int32" else word(value) & word(256 ** DTYPE_BYTES[dtype] - 1)


def exchanged(value: TirExpr, dtype: str, lanes: int) -> TirExpr:
    """Return the value of the lane whose number differs in the bits `lanes`.

    All of a block's threads must ask together.
    """
    words = [
        let(tirx.call_extern("uint32", "tw_exchange", bits, lanes)) for bits in words_of([value], register_dtype(dtype))
    ]
    return values_of(words, register_dtype(dtype), 1)[0]


class Registers:
    """A thread's own array, in registers. Every index must be a constant once loops are unrolled."""

    def __init__(self, dtype: str, count: int, fill: TirExpr = None) -> None:
        self.dtype, self.count = dtype, count
        self._buffer = T.alloc_buffer((count,), dtype, scope="local", layout=None)
        if fill is not None:
            with unrolled(count) as index:
                self[index] = as_type(dtype, fill)

    @classmethod
    def of(cls, values: Sequence[TirExpr]) -> Registers:
        registers = cls(str(values[0].ty.dtype), len(values))
        for index, value in enumerate(values):
            registers[index] = value
        return registers

    def __getitem__(self, index: TirExpr) -> TirExpr:
        return tirx.BufferLoad(self._buffer, [index])

    def __setitem__(self, index: TirExpr, value: TirExpr) -> None:
        T.buffer_store(self._buffer, value, [index])

    def __iter__(self) -> Iterator[TirExpr]:
        return map(self.__getitem__, range(self.count))

    def at(self, index: TirExpr) -> TirExpr:
        return tirx.address_of(self[index])


class DeviceMemory:
    """An array of bytes in global or shared memory.

    An access starts on a multiple of its size, or of a vector if it is longer.
    """

    def __init__(self, buffer: tirx.Buffer) -> None:
        self._buffer = buffer

    def at(self, offset: TirExpr) -> TirExpr:
        return tirx.address_of(tirx.BufferLoad(self._buffer, [offset]))

    def load(self, offset: TirExpr, size: int, present: TirExpr = True, once: bool = False) -> list[TirExpr]:
        """Load `size` bytes as words, or zeros unless `present`.

        `once` is for a constant that the block reads only once.
        """
        if size <= 4 and present is True:
            return [let(tirx.call_extern("uint32", f"tw_load{size}", self.at(offset)))]
        words, piece = Registers("uint32", max(size // 4, 1), None if present is True else 0), min(size, VECTOR_BYTES)
        with when(present):
            for start in range(0, size, piece):
                if size <= 4:
                    words[0] = self.load(offset, size)[0]
                else:
                    perform(
                        "tw_stream16" if once and piece == VECTOR_BYTES else f"tw_load{piece}",
                        words.at(start // 4),
                        self.at(offset + start),
                    )
        return list(words)

    def store(self, offset: TirExpr, size: int, words: Sequence[TirExpr]) -> None:
        piece = min(size, VECTOR_BYTES)
        for start in range(0, size, piece):
            perform(f"tw_store{piece}", self.at(offset + start), *words[start // 4 :][:4])

    def read(self, index: TirExpr, dtype: str, count: int = 1) -> list[TirExpr]:
        """Load `count` elements of `dtype`, from the element `index` on."""
        return values_of(self.load(index * DTYPE_BYTES[dtype], count * DTYPE_BYTES[dtype]), dtype, count)

    def write(self, index: TirExpr, dtype: str, values: Sequence[TirExpr]) -> None:
        self.store(index * DTYPE_BYTES[dtype], len(values) * DTYPE_BYTES[dtype], words_of(values, dtype))
