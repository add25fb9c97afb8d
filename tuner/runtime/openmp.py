"""Finds the process's one OpenMP runtime, whose threads kernels share with torch.

Importing this module does not load torch.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os

from tilewright.errors import Error

_SOFT_PAUSE = 1  # omp_pause_soft: the threads end, and the settings stay


def loaded() -> ctypes.CDLL | None:
    """Return a library through which the runtime's functions are found: it defines them, or links against them."""
    for name in ("libtorch_cpu.so", None, "libgomp.so.1"):
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(name, os.RTLD_NOLOAD), "omp_get_max_threads"):
                return library
    return None


@functools.cache
def runtime() -> ctypes.CDLL:
    """Return what `loaded` finds, or raise an error if there is no runtime."""
    if (library := loaded()) is None:
        raise Error("kernels run on torch's OpenMP threads, and this torch has none")
    return library


def path() -> str:
    """Return the path of the runtime's own library."""
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the path
    ctypes.CDLL(None).dladdr(runtime().omp_get_max_threads, info)
    return os.fsdecode(info[0] or b"")


def share() -> None:
    """Let libraries that are linked against no OpenMP runtime find this one. On Arm, torch keeps it to itself."""
    if not hasattr(ctypes.CDLL(None), "omp_get_max_threads") or _address(ctypes.CDLL(None)) != _address(loaded()):
        ctypes.CDLL(path(), os.RTLD_GLOBAL | os.RTLD_NOLOAD)


def _address(library: ctypes.CDLL | None) -> int | None:
    return None if library is None else ctypes.cast(library.omp_get_max_threads, ctypes.c_void_p).value


def end_idle_threads() -> None:
    """End this thread's team before a fork.

    The child would inherit the team but not its members, and would wait for them for ever. With the team ended, each
    process starts its own at its next parallel loop.
    """
    with contextlib.suppress(AttributeError):  # without a runtime there is no team
        loaded().omp_pause_resource_all(_SOFT_PAUSE)  # type: ignore[union-attr]
