"""This module finds the instructions that this process's CPU has, spelled as in /proc/cpuinfo.

That file alone cannot be trusted. Under an emulator such as QEMU or Valgrind it describes the host.
"""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterable

# glibc's indices of CPUID's leaves, from <sys/platform/x86.h>, and the registers of a leaf.
_LEAF_1, _LEAF_7, _LEAF_7_1 = 0, 1, 6
_EAX, _EBX, _ECX, _EDX = range(4)
# The leaf, the register and the bit of each flag. Every x86-64 CPU has sse2.
CPUID_BITS = {
    "fma": (_LEAF_1, _ECX, 12),
    "movbe": (_LEAF_1, _ECX, 22),
    "avx": (_LEAF_1, _ECX, 28),
    "f16c": (_LEAF_1, _ECX, 29),
    "bmi1": (_LEAF_7, _EBX, 3),
    "avx2": (_LEAF_7, _EBX, 5),
    "bmi2": (_LEAF_7, _EBX, 8),
    "avx512f": (_LEAF_7, _EBX, 16),
    "avx512dq": (_LEAF_7, _EBX, 17),
    "avx512cd": (_LEAF_7, _EBX, 28),
    "avx512bw": (_LEAF_7, _EBX, 30),
    "avx512vl": (_LEAF_7, _EBX, 31),
    "avx512_vnni": (_LEAF_7, _ECX, 11),
    "amx_bf16": (_LEAF_7, _EDX, 22),
    "amx_tile": (_LEAF_7, _EDX, 24),
    "amx_int8": (_LEAF_7, _EDX, 25),
    "avx_vnni": (_LEAF_7_1, _EAX, 4),
    "avx512_bf16": (_LEAF_7_1, _EAX, 5),
}

_AT_HWCAP, _AT_HWCAP2 = 16, 26
# The entry of the auxiliary vector and the bit of each of Arm's flags.
HWCAP_BITS = {"asimd": (_AT_HWCAP, 1), "asimddp": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13), "bf16": (_AT_HWCAP2, 14)}


def usable_flags(listed: Iterable[str]) -> set[str]:
    """Return the flags that this process can use, given those that /proc/cpuinfo lists.

    On x86 CPUID and that file must both have a flag, since Linux leaves out what it has not enabled or knows as faulty.
    """
    if platform.system() != "Linux":
        return set()
    if platform.machine() == "aarch64":
        return _arm_flags()
    return set(listed) - _denied_by_cpuid()


def _arm_flags() -> set[str]:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return {flag for flag, (entry, bit) in HWCAP_BITS.items() if getauxval(entry) >> bit & 1}


def _denied_by_cpuid() -> set[str]:
    """Return the flags that CPUID did not report when this process started. glibc tells that from release 2.33."""
    read_leaf = getattr(ctypes.CDLL(None), "__x86_get_cpuid_feature_leaf", None)
    if read_leaf is None:
        return set()
    read_leaf.argtypes, read_leaf.restype = [ctypes.c_uint], ctypes.POINTER(ctypes.c_uint32)
    return {flag for flag, (leaf, register, bit) in CPUID_BITS.items() if not read_leaf(leaf)[register] >> bit & 1}
