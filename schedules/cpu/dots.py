"""One step of a low-bit product: each 32-bit lane multiplies one, two or four values of K and adds them up.

Operands are passed as their bits, in uint32 lanes. A code is unsigned and x is signed.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx

from tilewright.schedules.cpu.emit import Expr, bits_as, intrinsic, let, splat, vector_type


@dataclass(frozen=True)
class Dot:
    """float32 multiply-add. A run of steps adds into a partial sum, from `begin` to `end`."""

    products: ClassVar[int] = 1
    x_dtype: ClassVar[str] = "float32"
    sum_dtype: ClassVar[str] = "float32"

    lanes: int
    largest_code: int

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
    """Pairs of int16 in plain arithmetic, which LLVM matches to `pmaddwd`, or to `smull` and `addp`."""

    products = 2
    x_dtype = "int16"
    sum_dtype = "int32"

    def step(self, partial: Expr, x: Expr, codes: Expr) -> Expr:
        wide = vector_type("int32", 2 * self.lanes)
        terms = let(bits_as("int16", x).astype(wide) * bits_as("int16", codes).astype(wide))
        even, odd = (tirx.Shuffle([terms], list(range(start, 2 * self.lanes, 2))) for start in (0, 1))
        return partial + let(even + odd)


@dataclass(frozen=True)
class Vnni(Dot):
    products = 4
    x_dtype = "int8"
    sum_dtype = "int32"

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
        name = "x86.avx2.pmadd.ub.sw" if self.lanes == 8 else "x86.avx512.pmaddubs.w.512"
        pairs = intrinsic(name, "int16", 2 * self.lanes, bits_as("int8", codes), bits_as("int8", x))
        if partial is None:
            return pairs
        # It never saturates. LLVM would reorder plain additions, and then run out of registers.
        return intrinsic("sadd.sat", "int16", 2 * self.lanes, partial, pairs)

    def end(self, total: Expr, partial: Expr) -> Expr:
        name = "x86.avx2.pmadd.wd" if self.lanes == 8 else "x86.avx512.pmaddw.d.512"
        return total + intrinsic(name, "int32", self.lanes, partial, splat(tirx.const(1, "int16"), 2 * self.lanes))


# Look-up multiplies nothing, but has the types of a byte product.
DOTS = {"fma": Dot, "portable": Portable, "vnni": Vnni, "sdot": Sdot, "maddubs": Maddubs, "lookup": Vnni}
