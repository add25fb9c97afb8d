"""Torch's OpenMP runtime, whose threads kernels share. Importing this module does not load torch."""

from __future__ import annotations

import contextlib
import ctypes
import os

from tilewright.errors import Error

_SOFT_PAUSE = 1  # omp_pause_soft: the threads end, and the settings stay


def _torch() -> ctypes.CDLL:
    """Its library, if that is loaded. A symbol is also sought in those that it links against, whatever their names."""
    return ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)


def share() -> None:
    """Let libraries that are linked against no OpenMP runtime find torch's. On Arm, torch keeps it to itself."""
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the library's path
    try:
        ctypes.CDLL(None).dladdr(_torch().omp_get_max_threads, found)
    except (AttributeError, OSError) as error:
        raise Error(f"kernels run on torch's OpenMP threads, and this torch has none: {error}") from None
    ctypes.CDLL(os.fsdecode(found[0] or b""), os.RTLD_GLOBAL | os.RTLD_NOLOAD)


def end_idle_threads() -> None:
    """Call it before a fork. The child inherits this thread's team but not its members, and would wait for them for
    ever. With the team ended, each process starts its own at its next parallel loop."""
    with contextlib.suppress(AttributeError, OSError):  # without torch there is no team
        _torch().omp_pause_resource_all(_SOFT_PAUSE)
