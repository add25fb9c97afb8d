"""A CPU or a GPU as the search space sees it: instruction set, registers, caches and cores."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tilewright.errors import Error, InputError
from tilewright.search_space import cpus
from tilewright.search_space.cpu_flags import usable_flags

KIB = 1024
CACHE_LINE = 64
# Data-centre cards have the extension LARGE_SHARED, and SHARED_BYTES of shared memory a block. Others have less.
LARGE_SHARED = "large_shared"
SHARED_BYTES, SMALL_SHARED_BYTES = {"sm_80": 163 * KIB, "sm_90": 227 * KIB}, 99 * KIB
# The extension for Hopper's warpgroup products. Later cards run all other code for sm_90, but not these.
WGMMA = "wgmma"


@dataclass(frozen=True)
class Isa:
    """A vector instruction set. Flags are spelled as in /proc/cpuinfo."""

    name: str
    machine: str
    lanes: int  # float32 values in a register
    registers: int
    flags: frozenset[str]
    extensions: frozenset[str] = frozenset()  # optional flags that some kernels can use

    @property
    def gpu(self) -> bool:
        return self.machine == "cuda"


_AVX2 = frozenset({"sse2", "avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_AMX = frozenset({"amx_tile", "amx_bf16", "amx_int8"})

# Widest first: detection takes the first that the CPU has.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512", "x86_64", 16, 32, _AVX512, _AMX | {"avx512_bf16", "avx512_vnni"}),
        Isa("avx2", "x86_64", 8, 16, _AVX2, frozenset({"avx_vnni"})),
        Isa("sse2", "x86_64", 4, 16, frozenset({"sse2"})),
        Isa("neon", "aarch64", 4, 32, frozenset({"asimd"}), frozenset({"asimddp", "i8mm", "bf16"})),
        Isa("sm_80", "cuda", 32, 255, frozenset({"sm_80"}), frozenset({LARGE_SHARED})),
        Isa("sm_90", "cuda", 32, 255, frozenset({"sm_90"}), frozenset({LARGE_SHARED, WGMMA})),
    )
}


@dataclass(frozen=True)
class Hardware:
    """A description of one CPU or GPU.

    Cache sizes are in bytes: `l1` and `l2` of one core, and `l3` of the last level. A GPU's cores are its
    multiprocessors, and they share its `l2`.
    """

    model: str
    isa: str
    extensions: tuple[str, ...] = ()
    l1: int = 32 * KIB
    l2: int = 512 * KIB
    l3: int = 16 * KIB * KIB
    cores: int = 1

    @property
    def vector(self) -> Isa:
        return ISAS[self.isa]

    @property
    def gpu(self) -> bool:
        return self.vector.gpu

    @property
    def flags(self) -> frozenset[str]:
        """The instructions that kernels may use here."""
        return self.vector.flags.union(self.extensions)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "extensions": list(self.extensions)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Hardware:
        try:
            hardware = cls(**{**data, "extensions": tuple(data.get("extensions", ()))})
        except TypeError as error:
            raise InputError(f"not a hardware description: {error}") from None
        if hardware.isa not in ISAS:
            raise InputError(f"unknown instruction set {hardware.isa!r}")
        amounts = (hardware.l1, hardware.l2, hardware.l3, hardware.cores)
        if not all(type(amount) is int and amount > 0 for amount in amounts):
            raise InputError("cache sizes and the core count must be positive integers")
        return hardware


def typical(isa: str) -> Hardware:
    """Return the GPU that a pack is made for while nothing is known of the one that will measure it."""
    cards = {"sm_80": ("NVIDIA A100", 40, 108), "sm_90": ("NVIDIA H100", 50, 132)}
    model, cache, multiprocessors = cards[isa]
    extensions = tuple(sorted(ISAS[isa].extensions))
    return Hardware(model, isa, extensions, SHARED_BYTES[isa], cache << 20, cache << 20, multiprocessors)


def detect() -> Hardware:
    """Describe this machine's CPU. `TILEWRIGHT_ISA` selects a narrower instruction set than the CPU's best."""
    return _detect(os.environ.get("TILEWRIGHT_ISA", "").lower())


@functools.cache
def _detect(wanted: str) -> Hardware:
    """Describe this CPU, with the instruction set named `wanted`, or with its best one if that is empty."""
    info = _cpu_info()
    flags = usable_flags(info.get("flags", "").split())
    if flags & _AMX and not may_use_tiles():
        flags -= _AMX
    usable = [isa for isa in ISAS.values() if isa.machine == platform.machine() and isa.flags <= flags]
    if not usable:
        raise Error(f"Tilewright runs on Linux on x86-64 and aarch64, not {platform.system()} on {platform.machine()}")
    chosen = [isa for isa in usable if wanted in ("", isa.name)]
    if not chosen:
        raise InputError(f"TILEWRIGHT_ISA={wanted}, but this CPU runs {', '.join(i.name for i in usable)}")
    isa = chosen[0]
    # A narrower set is asked for to reach older CPUs, which lack its later extensions.
    extensions = tuple(sorted(isa.extensions & flags)) if isa is usable[0] else ()
    return Hardware(_model(info), isa.name, extensions, cores=cpus.usable(), **_caches())


def may_use_tiles() -> bool:
    """Ask Linux for AMX's registers, by arch_prctl(ARCH_REQ_XCOMP_PERM). Without that, using them kills a process."""
    return platform.machine() == "x86_64" and bool(ctypes.CDLL(None).syscall(158, 0x1023, 18) == 0)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cpu_info() -> dict[str, str]:
    first_core = _read(Path("/proc/cpuinfo")).split("\n\n")[0]
    pairs = (line.partition(":") for line in first_core.splitlines())
    return {name.strip().lower(): " ".join(value.split()) for name, _, value in pairs}


def _model(info: Mapping[str, str]) -> str:
    if "cpu part" in info:
        return f"Arm {info.get('cpu implementer')}/{info['cpu part']}"
    # Hypervisors give several generations one name, so the numbers belong to the model.
    return f"{info.get('model name')} ({info.get('cpu family')}/{info.get('model')})"


def _caches() -> dict[str, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        level, size = _read(folder / "level"), _read(folder / "size").removesuffix("K")
        if level in ("1", "2", "3") and size.isdigit() and _read(folder / "type") != "Instruction":
            sizes[f"l{level}"] = int(size) * KIB
    return {name: size for name, size in sizes.items() if size}
