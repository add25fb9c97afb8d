"""A thin layer over TVM's IR builder, for the code of one GPU thread."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.search_space.cuda.device import VECTOR_BYTES
from tilewright.search_space.ir.expressions import HALVES
from tilewright.search_space.operators.base import DTYPE_BYTES

Expr = Any  # a TIR expression, or a Python number where the value is known


def let(value: Expr) -> Expr:
    """Compute `value` once, here."""
    return value if isinstance(value, int | tirx.Var) else T.Bind(value)


def as_type(dtype: str, value: Expr) -> Expr:
    return tirx.const(value, dtype) if isinstance(value, int | float) else value.astype(dtype)


def word(value: Expr) -> Expr:
    return as_type("uint32", value & 0xFFFFFFFF if isinstance(value, int) else value)


def long(value: Expr) -> Expr:
    """Offsets into operands are 64 bits wide, and those within a block 32."""
    return value if isinstance(value, int) else value.astype("int64")


def short(value: Expr) -> Expr:
    return value if isinstance(value, int) else let(value.astype("int32"))


def minimum(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(a, b)


def ceil_div(a: Expr, b: int) -> Expr:
    return (a + (b - 1)) // b


def log2(value: Expr) -> int | None:
    """None unless it is a constant power of two."""
    return value.value.bit_length() - 1 if isinstance(value, tirx.IntImm) and value.value.bit_count() == 1 else None


def pure(name: str, dtype: str, *operands: Expr) -> Expr:
    return tirx.call_pure_extern(dtype, name, *operands)


def perform(name: str, *operands: Expr) -> None:
    T.evaluate(tirx.call_extern("void", name, *operands))


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    return pure("tw_select", str(a.ty.dtype), condition, a, b)


def all_of(*conditions: Expr) -> Expr:
    open_ones = [condition for condition in conditions if condition is not True]
    return functools.reduce(tirx.And, open_ones) if open_ones else True


def barrier() -> None:
    perform("tw_barrier")


def warp_barrier() -> None:
    perform("tw_warp_barrier")


@contextmanager
def loop(count: Expr, rolled: bool = False) -> Iterator[Expr]:
    """nvcc may unroll it, unless it is to stay `rolled`."""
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
def unrolled(count: int) -> Iterator[Expr]:
    with T.unroll(0, count) as step:
        yield step


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    if condition is True:
        yield
    else:
        with T.If(condition), T.Then():
            yield


def either(condition: Expr, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    with T.If(condition):
        with T.Then():
            then()
        with T.Else():
            otherwise()


def held_as(dtype: str) -> str:
    """Narrow floats are held as float32, and narrow integers and bool as int32."""
    return dtype if DTYPE_BYTES[dtype] >= 4 else "float32" if "float" in dtype else "int32"


def values_of(words: Sequence[Expr], dtype: str, count: int) -> list[Expr]:
    """The elements that lie in some words."""
    bits = 8 * DTYPE_BYTES[dtype]
    if bits == 64:
        pairs = (words[2 * i].astype("uint64") | words[2 * i + 1].astype("uint64") << 32 for i in range(count))
        return [let(_value(pair.astype("int64"), dtype)) for pair in pairs]
    fields = (words[i * bits // 32] >> word(i * bits % 32) for i in range(count))
    return [let(_value(field if bits == 32 else field & word(2**bits - 1), dtype)) for field in fields]


def words_of(values: Sequence[Expr], dtype: str) -> list[Expr]:
    """Elements as they are stored. Halves are rounded to nearest even."""
    bits = 8 * DTYPE_BYTES[dtype]
    if bits == 64:
        wholes = [let(pure("tw_double_bits", "int64", v) if dtype == "float64" else v) for v in values]
        return [word(whole.astype("uint64") >> shift) for whole in wholes for shift in (0, 32)]
    fields = [_field(value, dtype) << word(i * bits % 32) for i, value in enumerate(values)]
    return [functools.reduce(operator.or_, fields[i : i + 32 // bits]) for i in range(0, len(fields), 32 // bits)]


def _value(field: Expr, dtype: str) -> Expr:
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
    return (tirx.NE(field, word(0)) if dtype == "bool" else field.astype(dtype)).astype(held_as(dtype))


def _field(value: Expr, dtype: str) -> Expr:
    if dtype in ("float32", *HALVES):
        return pure("tw_float_bits" if dtype == "float32" else f"tw_round_{dtype}", "uint32", value)
    return word(value) if dtype == "int32" else word(value) & word(256 ** DTYPE_BYTES[dtype] - 1)


def exchanged(value: Expr, dtype: str, lanes: int) -> Expr:
    """The value of the lane whose number differs in these bits. All threads of the block must ask together."""
    words = [let(tirx.call_extern("uint32", "tw_exchange", each, lanes)) for each in words_of([value], held_as(dtype))]
    return values_of(words, held_as(dtype), 1)[0]


class Registers:
    """A thread's own array. Every index must be known."""

    def __init__(self, dtype: str, count: int, fill: Expr = None) -> None:
        self.dtype, self.count = dtype, count
        self._buffer = T.alloc_buffer((count,), dtype, scope="local", layout=None)
        if fill is not None:
            with unrolled(count) as place:
                self[place] = as_type(dtype, fill)

    @classmethod
    def of(cls, values: Sequence[Expr]) -> Registers:
        registers = cls(str(values[0].ty.dtype), len(values))
        for place, value in enumerate(values):
            registers[place] = value
        return registers

    def __getitem__(self, place: Expr) -> Expr:
        return tirx.BufferLoad(self._buffer, [place])

    def __setitem__(self, place: Expr, value: Expr) -> None:
        T.buffer_store(self._buffer, value, [place])

    def __iter__(self) -> Iterator[Expr]:
        return map(self.__getitem__, range(self.count))

    def at(self, place: Expr) -> Expr:
        return tirx.address_of(self[place])


class DeviceMemory:
    """Bytes, global or shared. An access starts on a multiple of its size, or of a vector if it is longer."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def at(self, offset: Expr) -> Expr:
        return tirx.address_of(tirx.BufferLoad(self._buffer, [offset]))

    def load(self, offset: Expr, size: int, there: Expr = True, once: bool = False) -> list[Expr]:
        """Words, or zeros if they are not `there`. `once` is for a constant that the block will not read again."""
        if size <= 4 and there is True:
            return [let(tirx.call_extern("uint32", f"tw_load{size}", self.at(offset)))]
        words, piece = Registers("uint32", max(size // 4, 1), None if there is True else 0), min(size, VECTOR_BYTES)
        with when(there):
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

    def store(self, offset: Expr, size: int, words: Sequence[Expr]) -> None:
        piece = min(size, VECTOR_BYTES)
        for start in range(0, size, piece):
            perform(f"tw_store{piece}", self.at(offset + start), *words[start // 4 :][:4])

    def read(self, place: Expr, dtype: str, count: int = 1) -> list[Expr]:
        return values_of(self.load(place * DTYPE_BYTES[dtype], count * DTYPE_BYTES[dtype]), dtype, count)

    def write(self, place: Expr, dtype: str, values: Sequence[Expr]) -> None:
        self.store(place * DTYPE_BYTES[dtype], len(values) * DTYPE_BYTES[dtype], words_of(values, dtype))
