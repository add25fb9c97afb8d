"""Measures the roofline of this machine: its peak rate of multiply-adds, and its read bandwidth."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tilewright.measure import timing
from tilewright.ops.packing import memory
from tilewright.runtime import openmp, toolchain
from tilewright.search_space.hardware import Hardware

_OPTIONS = {"avx512": ("-mavx512f",), "avx2": ("-mavx2", "-mfma")}
# For each CPU flag, the instruction that limits int8 arithmetic and the products that it computes per lane. The first
# flag that the CPU has applies.
_INTEGER_STEPS = {
    "avx512_vnni": ("vpdpbusd %1, %1, %0", 4),
    "avx_vnni": ("%{vex%} vpdpbusd %1, %1, %0", 4),
    "avx2": ("vpmaddubsw %1, %0, %0", 4),
    "sse2": ("pmaddwd %1, %0", 2),
    "asimddp": (".arch armv8.2-a+dotprod; sdot %0.4s, %1.16b, %1.16b", 4),
    "asimd": ("smlal %0.4s, %1.4h, %1.4h", 1),
}
_STEPS = 2000
_PIECE_BYTES = 1 << 20
# Each read probe has a number of streams and a prefetch distance in bytes. Which is fastest depends on the CPU.
_READS = ((1, 0), (1, 4096), (2, 0), (4, 0), (8, 0))


@dataclass(frozen=True)
class RooflineProbe:
    """A call to time, and the number of operations or bytes that it processes."""

    call: timing.Call
    amount: int


def probes(hardware: Hardware, arithmetic: str) -> tuple[RooflineProbe, list[RooflineProbe]]:
    """Return the multiply-add probe and the read probes. They run on torch's threads."""
    isa, threads = hardware.vector, torch.get_num_threads()
    accumulators = isa.registers * 3 // 4
    options = [*_OPTIONS.get(isa.name, ()), "-ffp-contract=fast", f"-DLANES={isa.lanes}", f"-DSUMS={accumulators}"]
    products = 1
    if arithmetic == "int8":
        instruction, products = next(step for flag, step in _INTEGER_STEPS.items() if flag in hardware.flags)
        options.append(f'-DINSTRUCTION="{instruction}"')
    openmp.share()
    library = ctypes.CDLL(str(toolchain.openmp_library([Path(__file__).with_name("limits.c")], *options)))
    library.multiply_add.argtypes = [ctypes.c_int64] * 2
    library.read_memory.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 4]

    pieces = 128 * threads
    operations = pieces * _STEPS * accumulators * isa.lanes * products * 2
    multiply = RooflineProbe(functools.partial(library.multiply_add, pieces, _STEPS), operations)
    megabytes = min(16 * threads, 256)
    size = megabytes * _PIECE_BYTES
    blocks = itertools.cycle(
        [memory.allocate(size // 4, torch.float32).fill_(1) for _ in range(timing.cold_copies(size, hardware))]
    )

    def read(streams: int, ahead: int) -> None:
        library.read_memory(next(blocks).data_ptr(), megabytes, _PIECE_BYTES, streams, ahead)

    return multiply, [RooflineProbe(functools.partial(read, *pattern), size) for pattern in _READS]


def measure(
    hardware: Hardware, arithmetic: str, time: Callable[[Sequence[timing.Call], timing.Goal], timing.Timing]
) -> tuple[float, float] | None:
    """Return the best operations/s and bytes/s at torch's thread count, or None if the timing was disturbed."""
    multiply, reads = probes(hardware, arithmetic)
    all_probes = [multiply, *reads]
    timed = time([probe.call for probe in all_probes], timing.Goal(0.15, most=200))
    peak, *bandwidths = (probe.amount / min(samples) for probe, samples in zip(all_probes, timed.samples, strict=True))
    return None if timed.disturbance else (peak, max(bandwidths))
