"""The instructions that multiply in a contraction on a CPU. Each has its intrinsic in schedules/cpu/gemm/intrinsics.py.

Operands are cut into 32-bit words along k. A step multiplies one word of a row of the left side by one word of each
column in a vector of the right side, and adds the products to that column's sum.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.search_space.hardware import Hardware
from tilewright.search_space.specs import DTYPE_BYTES


@dataclass(frozen=True, eq=False)
class Instruction:
    """An instruction is one way to multiply and add.

    Attributes:
        operands: The dtype of the left side. Bytes on the right side are signed.
        accumulator: The dtype of the sums.
        flags: The instruction sets that have the instruction, each with the flags that it needs there.
        rows, steps: The rows, and the steps of each row, that one instruction takes.
        tile_registers: The number of dedicated registers that hold sums, as in AMX, or 0.
        cost: The time of one step of one row and vector, in multiply-add instructions.
        unsigned: True if the instruction takes the right side's bytes as unsigned.
    """

    name: str
    operands: str
    accumulator: str
    flags: Mapping[str, tuple[str, ...]]
    rows: int = 1
    steps: int = 1
    tile_registers: int = 0
    cost: float = 1
    unsigned: bool = False

    @property
    def packing(self) -> int:
        """The values of k in a word."""
        return 4 // DTYPE_BYTES[self.operands]

    @property
    def depth(self) -> int:
        """The values of k that one instruction takes."""
        return self.packing * self.steps

    def runs_on(self, hardware: Hardware) -> bool:
        return hardware.isa in self.flags and hardware.flags.issuperset(self.flags[hardware.isa])

    def most_rows(self, vectors: int, hardware: Hardware, spare: int = 1) -> int:
        """Return the most rows that a tile of sums can have, if it is `vectors` wide.

        Beside the sums, the registers hold the right side's vectors and `spare` more for each step.
        """
        if self.tile_registers:
            return self.rows * min(self.tile_registers // vectors, 2)
        return (hardware.vector.registers - self.steps * (vectors + spare)) // vectors // self.rows * self.rows


_EVERYWHERE = dict.fromkeys(("avx512", "avx2", "sse2", "neon"), ())
_AMX_INT8 = {"avx512": ("amx_tile", "amx_int8", "avx512_vnni")}  # VNNI sums the rows of the left side

# Among those with the same operands and rows, the better comes first.
INSTRUCTIONS = {
    row.name: row
    for row in (
        Instruction("fma", "float32", "float32", _EVERYWHERE),
        Instruction("dpbf16", "bfloat16", "float32", {"avx512": ("avx512_bf16",)}),
        Instruction("bfdot", "bfloat16", "float32", {"neon": ("bf16",)}),
        Instruction("bfmmla", "bfloat16", "float32", {"neon": ("bf16",)}, rows=2, steps=2, cost=0.5),
        Instruction("amx_bf16", "bfloat16", "float32", {"avx512": ("amx_tile", "amx_bf16")}, 16, 16, 4, cost=1 / 8),
        Instruction("vnni", "int8", "int32", {"avx512": ("avx512_vnni",), "avx2": ("avx_vnni",)}, unsigned=True),
        Instruction("sdot", "int8", "int32", {"neon": ("asimddp",)}),
        Instruction("i8mm", "int8", "int32", {"neon": ("i8mm",)}, rows=2, steps=2, cost=0.5),
        Instruction("amx_int8", "int8", "int32", _AMX_INT8, 16, 16, 4, 1 / 8, unsigned=True),
        Instruction("vnni_u8", "uint8", "int32", {"avx512": ("avx512_vnni",), "avx2": ("avx_vnni",)}),
        Instruction("usdot", "uint8", "int32", {"neon": ("i8mm",)}),
        Instruction("udot", "uint8", "int32", {"neon": ("asimddp",)}, unsigned=True),
        Instruction("usmmla", "uint8", "int32", {"neon": ("i8mm",)}, rows=2, steps=2, cost=0.5),
        Instruction("amx_u8", "uint8", "int32", {"avx512": ("amx_tile", "amx_int8")}, 16, 16, 4, 1 / 8),
        Instruction("portable", "int16", "int32", _EVERYWHERE, cost=1.6),
    )
}
# These are only for codes of a few bits. Two products of bytes would saturate the int16 that `vpmaddubsw` sums them in,
# and a table look-up takes the place of a multiplication.
MADDUBS = Instruction("maddubs", "int8", "int32", dict.fromkeys(("avx512", "avx2"), ()), cost=1.6, unsigned=True)
LOOKUP = Instruction("lookup", "int8", "int32", dict.fromkeys(("avx512", "avx2", "neon"), ()), cost=1.6, unsigned=True)
INSTRUCTIONS |= {row.name: row for row in (MADDUBS, LOOKUP)}


def instructions_for(operands: str, hardware: Hardware) -> list[Instruction]:
    """Return the instructions for a dtype: the best one that takes a row at a time, then those that take several.

    If the hardware does not multiply this dtype, the result is the instruction that takes it widened.
    """
    general = (instruction for instruction in INSTRUCTIONS.values() if instruction not in (MADDUBS, LOOKUP))
    native = [
        instruction for instruction in general if instruction.operands == operands and instruction.runs_on(hardware)
    ]
    widening = INSTRUCTIONS["portable" if "int" in operands else "fma"]
    vector = next((instruction for instruction in native if instruction.rows == 1), None)
    return [vector, *(instruction for instruction in native if instruction.rows > 1)] if vector else [widening]
