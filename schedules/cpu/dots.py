"""One step of a low-bit product: each 32-bit lane multiplies one, two or four values of K and adds them up.

Operands are passed as their bits, in uint32 lanes. A code is unsigned and x is signed.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.emit import Expr, bits_as, intrinsic, let, splat, vector_type

_PAIR_SUMS = {"sse2": "x86.sse2.pmadd.wd", "avx2": "x86.avx2.pmadd.wd", "avx512": "x86.avx512.pmaddw.d.512"}
_PINNED = """
define {words} @pinned({words} %value) {{
  %same = call {words} asm "", "={register},0"({words} %value) nounwind memory(none)
  ret {words} %same
}}
"""


def pinned(dtype: str, value: Expr) -> Expr:
    """A running integer sum, hidden from LLVM. It would do all products first and then run out of registers."""
    words = bits_as("uint32", value)
    return bits_as(dtype, tirx.call_pure_extern(words.ty, "pinned", words))


@dataclass(frozen=True)
class Dot:
    """float32 multiply-add. A run of steps adds into a partial sum, from `begin` to `end`."""

    products: ClassVar[int] = 1
    x_dtype: ClassVar[str] = "float32"
    sum_dtype: ClassVar[str] = "float32"

    isa: str
    lanes: int
    largest_code: int

    def declare(self) -> AbstractContextManager[Any]:
        """The scope in which `pinned` may be used."""
        source = _PINNED.format(words=f"<{self.lanes} x i32>", register="w" if self.isa == "neon" else "v")
        scope: AbstractContextManager[Any] = T.attr(0, "pragma_import_llvm", source)
        return scope

    @property
    def longest_run(self) -> int:
        return sys.maxsize

    @property
    def code_shift(self) -> int:
        """What the decoder must subtract from each code."""
        return 0

    def begin(self, total: Expr) -> Expr:
        return total

    def step(self, partial: Expr, x: Expr, codes: Expr) -> Expr:
        return bits_as("float32", x) * bits_as("float32", codes) + partial

    def end(self, total: Expr, partial: Expr) -> Expr:
        return partial


@dataclass(frozen=True)
class Portable(Dot):
    """Pairs of int16, which every instruction set can multiply and which never saturate."""

    products = 2
    x_dtype = "int16"
    sum_dtype = "int32"

    def step(self, partial: Expr, x: Expr, codes: Expr) -> Expr:
        return pinned("int32", partial + self.pair_sums(bits_as("int16", x), bits_as("int16", codes)))

    def pair_sums(self, a: Expr, b: Expr) -> Expr:
        if self.isa in _PAIR_SUMS:
            return intrinsic(_PAIR_SUMS[self.isa], "int32", self.lanes, a, b)
        wide = vector_type("int32", 2 * self.lanes)
        terms = let(a.astype(wide) * b.astype(wide))
        even, odd = (tirx.Shuffle([terms], list(range(start, 2 * self.lanes, 2))) for start in (0, 1))
        return let(even + odd)


@dataclass(frozen=True)
class Vnni(Portable):
    products = 4
    x_dtype = "int8"

    def step(self, partial: Expr, x: Expr, codes: Expr) -> Expr:
        name = f"x86.avx512.vpdpbusd.{32 * self.lanes}"
        return intrinsic(name, "int32", self.lanes, partial, bits_as("int8", codes), bits_as("int8", x))


@dataclass(frozen=True)
class Sdot(Vnni):
    @property
    def code_shift(self) -> int:
        return 128 if self.largest_code > 127 else 0  # both of its operands are signed

    def step(self, partial: Expr, x: Expr, codes: Expr) -> Expr:
        return intrinsic("aarch64.neon.sdot", "int32", self.lanes, partial, bits_as("int8", codes), bits_as("int8", x))


@dataclass(frozen=True)
class Maddubs(Vnni):
    """`vpmaddubsw` adds two products in an int16, and a run of steps stays there."""

    @property
    def longest_run(self) -> int:
        # A step adds at most 2 · code · 128 in size. A power of two divides the unrolled loop evenly.
        return 1 << (32767 // (2 * self.largest_code * 128)).bit_length() - 1

    def begin(self, total: Expr) -> Expr:
        return None

    def step(self, partial: Expr, x: Expr, codes: Expr) -> Expr:
        name = "x86.avx2.pmadd.ub.sw" if self.isa == "avx2" else "x86.avx512.pmaddubs.w.512"
        pairs = intrinsic(name, "int16", 2 * self.lanes, bits_as("int8", codes), bits_as("int8", x))
        return pairs if partial is None else pinned("int16", partial + pairs)

    def end(self, total: Expr, partial: Expr) -> Expr:
        return pinned("int32", total + self.pair_sums(partial, splat(tirx.const(1, "int16"), 2 * self.lanes)))


# Look-up multiplies nothing, but has the types of a byte product.
DOTS = {"fma": Dot, "portable": Portable, "vnni": Vnni, "sdot": Sdot, "maddubs": Maddubs, "lookup": Vnni}
