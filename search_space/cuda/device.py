"""The limits that a GPU sets a kernel, and the analytic model of a kernel's time.

Choices and code depend on the architecture and on the shared memory alone, so that a candidate made on one machine
is the same candidate on the card that measures it. The number of multiprocessors enters only the ranking.
"""

from __future__ import annotations

import dataclasses
import re
from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.search_space.hardware import KIB, LARGE_SHARED, SHARED_BYTES, SMALL_SHARED_BYTES, WGMMA, Hardware
from tilewright.search_space.integers import ceil_div, round_up
from tilewright.search_space.space import Cost, Knobs, Space, Workload

WARP, WARPGROUP = 32, 128
WARPGROUPS = "warpgroups"  # the engine that uses wgmma
VECTOR_BYTES = 16  # the widest load, and the alignment of every operand
MOST_THREADS = 1024
SWIZZLE_BYTES = 1024  # the period of TMA's swizzle, on a multiple of which its tiles start
_REGISTERS, _THREAD_REGISTERS = 65536, 255  # of a multiprocessor, and the most for one thread
_RESIDENT_THREADS, _RESIDENT_BLOCKS = 2048, 32  # the most that a multiprocessor holds at once

# For each multiprocessor and cycle, from NVIDIA's data sheets. mma.sync reaches about 5/8 of Hopper's peak.
_PRODUCTS = {"sm_80": {"cores": 64, "tensor": 1024}, "sm_90": {"cores": 128, "tensor": 1280, WARPGROUPS: 2048}}
_MEMORY_BYTES = {"sm_80": 11, "sm_90": 14}  # to and from the device's memory
_L2_BYTES, _SHARED_BYTES, _INSTRUCTIONS = 60, 128, 96  # bytes from L2 and shared memory, and threads' instructions
# The cycles of one wait for memory, and of a kernel's launch.
_LATENCY, LAUNCH_CYCLES = 700, 4000
_LONE_WARP_STALLS = 0.25  # the share of its time that a scheduler with one warp is idle
_DOUBLING_SPILL = 100  # the bytes that a thread has to spill to double a kernel's time
_MOST_SPLIT_BLOCKS = 1200  # the most blocks that cutting a sum may lead to
_REPORT = re.compile(r"^ptxas: (\w{1,40}) has (\d{1,3}) registers and spills (\d{1,9}) bytes$", re.MULTILINE)


@dataclass(frozen=True)
class Work:
    """The resources that one kernel of a candidate takes.

    Attributes:
        kernel: The kernel's name.
        shape: A key under which kernels of one name take about the same registers.
        registers: The registers of a thread. This is an estimate, until ptxas has reported on the shape.
        shared: The bytes of shared memory of a block.
        instructions: The instructions of all threads of a block.
        loaded: The bytes that a block reads from L2.
        waits: The number of times in a row that a block waits for memory.
        traffic: The bytes that all blocks move to and from the device's memory.
        products: The cycles of a block's multiplications.
        shared_reads: The bytes that a block reads from shared memory.
        others: The cycles of the small kernels before and after this one.
        spilled: The bytes of registers that a thread spills, as ptxas reported them.
    """

    kernel: str
    shape: Hashable
    blocks: int
    threads: int
    registers: int
    shared: int
    instructions: float
    loaded: float
    waits: float
    traffic: float
    products: float = 0
    shared_reads: float = 0
    others: float = 0
    spilled: int = 0
    features: Mapping[str, float] = field(default_factory=dict)


def report_line(kernel: str, registers: int, spilled: int) -> str:
    """Return the line of a record's log from which `CudaSpace.note` reads ptxas's report back."""
    return f"ptxas: {kernel} has {registers} registers and spills {spilled} bytes"


def shared_limit(hardware: Hardware) -> int:
    return SHARED_BYTES[hardware.isa] if LARGE_SHARED in hardware.extensions else SMALL_SHARED_BYTES


def register_limit(threads: int) -> int:
    return min(_REGISTERS // round_up(threads, 4 * WARP) // 8 * 8, _THREAD_REGISTERS)


def product_cycles(hardware: Hardware, products: float, unit: str) -> float:
    return products / _PRODUCTS[hardware.isa][unit]


def pass_cycles(hardware: Hardware, moved: float) -> float:
    """Estimate the cycles of a small kernel that moves this many bytes through L2."""
    return LAUNCH_CYCLES + 2 * _LATENCY + moved / (_L2_BYTES * hardware.cores)


def powers(least: int, most: int, cover: int | None = None) -> list[int]:
    """Return the powers of two in a range, the largest first, but none beyond the first that reaches `cover`."""
    sizes = [1 << power for power in range(most.bit_length()) if least <= 1 << power]
    return [size for size in reversed(sizes) if cover is None or size == sizes[0] or size < 2 * cover]


def splits(blocks: int, steps: int, least: int = 2) -> list[int]:
    """Return the numbers of parts into which a sum may be cut.

    Blocks must stay few, and each part must keep `least` steps.
    """
    many = (
        parts
        for parts in (2, 3, 4, 6, 8, 12, 16, 32)
        if blocks * parts <= _MOST_SPLIT_BLOCKS and steps >= least * parts
    )
    return [1, *(parts for parts in many if ceil_div(steps, parts) * (parts - 1) < steps)]


def cost_of(work: Work, hardware: Hardware) -> Cost:
    """Model a kernel's time from its occupancy and from what it asks of each of a multiprocessor's resources."""
    registers = round_up(min(max(work.registers, 1), register_limit(work.threads)), 8)
    room = (shared_limit(hardware) + KIB) // (work.shared + KIB)
    resident = min(_RESIDENT_THREADS // work.threads, _RESIDENT_BLOCKS, _REGISTERS // (registers * work.threads), room)
    blocks_per_core = max(ceil_div(work.blocks, hardware.cores), 1)
    together = max(min(resident, blocks_per_core), 1)
    # Each of four schedulers needs a warp, and a second one to hide the first one's stalls.
    warps = together * work.threads / WARP / 4
    busy = min(warps, 1) * (1 - _LONE_WARP_STALLS / max(warps, 1))
    parts = {
        "products": blocks_per_core * work.products / busy,
        "instructions": blocks_per_core * (work.instructions / _INSTRUCTIONS) / busy,
        "shared_reads": blocks_per_core * work.shared_reads / _SHARED_BYTES,
        "l2": blocks_per_core * work.loaded / _L2_BYTES,
        "waits": ceil_div(blocks_per_core, together) * work.waits * _LATENCY,
        "memory": work.traffic / (_MEMORY_BYTES[hardware.isa] * hardware.cores),
    }
    # These times overlap, though never fully. Their 3-norm lies between the longest of them and their sum.
    cycles = sum(part**3 for part in parts.values()) ** (1 / 3) * (1 + work.spilled / _DOUBLING_SPILL)
    cycles += LAUNCH_CYCLES + work.others
    features = {
        **{f"{name}_share": part / cycles for name, part in parts.items()},
        "others_share": work.others / cycles,
        "block_threads": work.threads,
        "thread_registers": work.registers,
        "spilled": work.spilled,
        "shared_share": work.shared / shared_limit(hardware),
        "resident_blocks": together,
        "resident_warps": 4 * warps,
        "waves": work.blocks / (hardware.cores * max(resident, 1)),
        "evenness": work.blocks / (blocks_per_core * hardware.cores),
    }
    return Cost("gpu", cycles, {**features, **work.features})


class CudaSpace(Space):
    """The base class of GPU spaces. It corrects its estimates of registers by what ptxas reports."""

    def __init__(self, workload: Workload) -> None:
        self._reported: dict[Hashable, tuple[int, int]] = {}
        super().__init__(workload)

    @abstractmethod
    def works(self, knobs: Knobs) -> Sequence[Work]:
        """Return the work of each step's kernel."""

    def costs(self, knobs: Knobs) -> Sequence[Cost]:
        costs = [cost_of(self._as_reported(work), self.workload.hardware) for work in self.works(knobs)]
        return costs or [Cost("gpu", 1, {})]  # the program's outputs may all be empty

    def flags(self, knobs: Knobs) -> frozenset[str]:
        flags = self.workload.hardware.vector.flags
        if any(work.shared > SMALL_SHARED_BYTES for work in self.works(knobs)):
            flags |= {LARGE_SHARED}
        if knobs.get("engine") == WARPGROUPS:
            flags |= {WGMMA}
        return flags

    def note(self, knobs: Knobs, log: str) -> bool:
        reports = {kernel: (int(registers), int(spilled)) for kernel, registers, spilled in _REPORT.findall(log)}
        if not reports:
            return False
        known = len(self._reported)
        for work in self.works(knobs):
            if work.kernel in reports:
                self._reported.setdefault((work.kernel, work.shape), reports[work.kernel])
        return len(self._reported) > known

    def _as_reported(self, work: Work) -> Work:
        registers, spilled = self._reported.get((work.kernel, work.shape), (work.registers, 0))
        return dataclasses.replace(work, registers=registers, spilled=spilled)
