"""The process's one OpenMP runtime, whose threads kernels share with torch. Importing this module does not load
torch."""

from __future__ import annotations

import contextlib
import ctypes
import os

from tilewright.errors import Error

_SOFT_PAUSE = 1  # omp_pause_soft: the threads end, and the settings stay


def loaded() -> ctypes.CDLL | None:
    """A library through which the runtime is found. A symbol is also sought in those that a library links against."""
    for name in ("libtorch_cpu.so", None, "libgomp.so.1"):
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(name, os.RTLD_NOLOAD), "omp_get_max_threads"):
                return library
    return None


def path() -> str:
    """Of the runtime's own library."""
    if (library := loaded()) is None:
        raise Error("kernels run on torch's OpenMP threads, and this torch has none")
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the path
    ctypes.CDLL(None).dladdr(library.omp_get_max_threads, found)
    return os.fsdecode(found[0] or b"")


def share() -> None:
    """Let libraries that are linked against no OpenMP runtime find this one. On Arm, torch keeps it to itself."""
    if not hasattr(ctypes.CDLL(None), "omp_get_max_threads") or _address(ctypes.CDLL(None)) != _address(loaded()):
        ctypes.CDLL(path(), os.RTLD_GLOBAL | os.RTLD_NOLOAD)


def _address(library: ctypes.CDLL | None) -> int | None:
    return library and ctypes.cast(library.omp_get_max_threads, ctypes.c_void_p).value  # type: ignore[return-value]


def end_idle_threads() -> None:
    """Call it before a fork. The child inherits this thread's team but not its members, and would wait for them for
    ever. With the team ended, each process starts its own at its next parallel loop."""
    with contextlib.suppress(AttributeError):  # without a runtime there is no team
        loaded().omp_pause_resource_all(_SOFT_PAUSE)  # type: ignore[union-attr]
