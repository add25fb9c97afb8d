"""The code of each instruction in search_space/instructions.py. Operands come as 32-bit words, of whatever type."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.emit import TirExpr, bits_as, intrinsic, let, splat, vector_type
from tilewright.search_space.hardware import Isa
from tilewright.search_space.instructions import MADDUBS, Instruction

_PAIR_SUMS = {"sse2": "x86.sse2.pmadd.wd", "avx2": "x86.avx2.pmadd.wd", "avx512": "x86.avx512.pmaddw.d.512"}
# These work on tile registers, by their numbers: see `MatrixTile`.
TILE_INTRINSICS = {"amx_bf16": "tdpbf16ps", "amx_int8": "tdpbsud", "amx_u8": "tdpbusd"}
# TVM's LLVM back end has no bfloat type, so these are reached through a wrapper that is inlined.
_BFLOAT_INTRINSICS = {
    "dpbf16": "x86.avx512bf16.dpbf16ps.512",
    "bfdot": "aarch64.neon.bfdot.v4f32.v8bf16",
    "bfmmla": "aarch64.neon.bfmmla",
}
_BFLOAT_WRAPPER = """
declare {sums} @llvm.{intrinsic}({sums}, {halves}, {halves})
define {sums} @{name}({sums} %sum, {words} %x, {words} %w) {{
  %a = bitcast {words} %x to {halves}
  %b = bitcast {words} %w to {halves}
  %r = call {sums} @llvm.{intrinsic}({sums} %sum, {halves} %a, {halves} %b)
  ret {sums} %r
}}
"""
_PINNED = """
define {words} @pinned({words} %value) {{
  %same = call {words} asm "", "={register},0"({words} %value) nounwind memory(none)
  ret {words} %same
}}
"""
_ORDERED_FMA = """
define {sums} @ordered_fma({sums} %sum, {sums} %x, {sums} %w) {{
  %r = call {sums} asm sideeffect "vfmadd231ps $2, $3, $0", "=x,0,x,x"({sums} %sum, {sums} %x, {sums} %w) nounwind
  ret {sums} %r
}}
"""


def pinned(dtype: str, value: TirExpr) -> TirExpr:
    """Hide a running integer sum from LLVM, which would do all the products first and then run out of registers."""
    words = bits_as("uint32", value)
    return bits_as(dtype, tirx.call_pure_extern(words.ty, "pinned", words))


@dataclass(frozen=True)
class Multiplier:
    """An instruction on one instruction set. A run of steps adds into a partial sum, from `begin` to `end`.

    Attributes:
        largest_code: The greatest value in an unsigned right side.
        ordered: True if AVX2's multiply-adds stay in place and in the order written. In an unrolled tile that takes
            every register, LLVM would load ahead and then keep a sum on the stack, which halves the speed.
    """

    instruction: Instruction
    isa: Isa
    largest_code: int = 255
    ordered: bool = False

    def declare(self) -> AbstractContextManager[object]:
        """Return the scope in which the instruction's steps, and `pinned`, may be used."""
        name, lanes = self.instruction.name, self.isa.lanes
        types = {"sums": f"<{lanes} x float>", "words": f"<{lanes} x i32>", "halves": f"<{2 * lanes} x bfloat>"}
        source = _ORDERED_FMA if self.ordered else _PINNED
        if name in _BFLOAT_INTRINSICS:
            source = _BFLOAT_WRAPPER
        register = "w" if self.isa.name == "neon" else "v"
        source = source.format(name=name, intrinsic=_BFLOAT_INTRINSICS.get(name), register=register, **types)
        scope: AbstractContextManager[object] = T.attr(0, "pragma_import_llvm", source)
        return scope

    @property
    def longest_run(self) -> int:
        """The most steps between `begin` and `end`.

        `vpmaddubsw` adds two products in an int16, and a run of steps stays there. A step adds at most 2 · code · 128
        in size. A power of two divides an unrolled loop evenly.
        """
        if self.instruction is not MADDUBS:
            return sys.maxsize
        return 1 << (32767 // (2 * self.largest_code * 128)).bit_length() - 1

    def begin(self, total: TirExpr) -> TirExpr:
        return None if self.instruction is MADDUBS else total

    def step(self, partial: TirExpr, x: TirExpr, weight: TirExpr) -> TirExpr:
        return _STEPS[self.instruction.name](self, partial, x, weight)

    def end(self, total: TirExpr, partial: TirExpr) -> TirExpr:
        if self.instruction is not MADDUBS:
            return partial
        return _portable(self, total, partial, splat(tirx.const(1, "int16"), 2 * self.isa.lanes))


_Intrinsic = Callable[[Multiplier, TirExpr, TirExpr, TirExpr], TirExpr]


def _fma(multiplier: Multiplier, total: TirExpr, x: TirExpr, weight: TirExpr) -> TirExpr:
    x, weight = bits_as("float32", x), bits_as("float32", weight)
    return tirx.call_extern(total.ty, "ordered_fma", total, x, weight) if multiplier.ordered else x * weight + total


def _bfloat(multiplier: Multiplier, total: TirExpr, x: TirExpr, weight: TirExpr) -> TirExpr:
    return tirx.call_pure_extern(
        total.ty, multiplier.instruction.name, total, bits_as("uint32", x), bits_as("uint32", weight)
    )


def _portable(multiplier: Multiplier, total: TirExpr, x: TirExpr, weight: TirExpr) -> TirExpr:
    """Multiply pairs of int16, which every instruction set can do and which never saturates."""
    a, b, lanes = bits_as("int16", x), bits_as("int16", weight), multiplier.isa.lanes
    if multiplier.isa.name in _PAIR_SUMS:
        return pinned("int32", total + intrinsic(_PAIR_SUMS[multiplier.isa.name], "int32", lanes, a, b))
    terms = let(a.astype(vector_type("int32", 2 * lanes)) * b.astype(vector_type("int32", 2 * lanes)))
    even, odd = (tirx.Shuffle([terms], list(range(start, 2 * lanes, 2))) for start in (0, 1))
    return pinned("int32", total + let(even + odd))


def _maddubs(multiplier: Multiplier, partial: TirExpr, x: TirExpr, codes: TirExpr) -> TirExpr:
    name = "x86.avx2.pmadd.ub.sw" if multiplier.isa.name == "avx2" else "x86.avx512.pmaddubs.w.512"
    pairs = intrinsic(name, "int16", 2 * multiplier.isa.lanes, bits_as("int8", codes), bits_as("int8", x))
    return pairs if partial is None else pinned("int16", partial + pairs)


def _on_bytes(name: str) -> _Intrinsic:
    def step(multiplier: Multiplier, total: TirExpr, x: TirExpr, weight: TirExpr) -> TirExpr:
        operands = [bits_as("int8", x), bits_as("int8", weight)]
        if multiplier.instruction.unsigned:  # x86 takes the unsigned operand first
            operands.reverse()
        return intrinsic(name.format(bits=32 * multiplier.isa.lanes), "int32", multiplier.isa.lanes, total, *operands)

    return step


_STEPS: dict[str, _Intrinsic] = {
    "fma": _fma,
    **dict.fromkeys(_BFLOAT_INTRINSICS, _bfloat),
    **dict.fromkeys(("vnni", "vnni_u8"), _on_bytes("x86.avx512.vpdpbusd.{bits}")),
    **{name: _on_bytes(f"aarch64.neon.{name}") for name in ("sdot", "udot", "usdot", "usmmla")},
    "i8mm": _on_bytes("aarch64.neon.smmla"),
    "portable": _portable,
    "maddubs": _maddubs,
}
