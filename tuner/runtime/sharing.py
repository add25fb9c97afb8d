"""Shares the CPUs with other processes. sharing.c decides how many threads fit; this connects it to launchers and to
torch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

from tilewright.runtime import openmp
from tilewright.search_space import cpus

_adapts = True
_team_size: Callable[[int], int] | None = None


def keep_thread_counts() -> None:
    """Run kernels on exactly the threads that were asked for, in a process that measures them. Call it before any
    kernel is loaded."""
    global _adapts
    _adapts = False


def connect(launcher: ctypes.CDLL) -> None:
    """Let a launcher narrow its team when CPUs are short. Bundles and saved models may carry one that cannot."""
    global _team_size
    if _adapts and hasattr(launcher, "tilewright_share"):
        allowed = sorted(cpus.allowed())
        launcher.tilewright_share((ctypes.c_int * len(allowed))(*allowed), len(allowed), cpus.usable())
        _team_size = _team_size or launcher.tilewright_team_size


def limit_torch(threads: int) -> contextlib.AbstractContextManager[None]:
    """Return a context in which torch's operators, which now use `threads`, use no more than kernels would."""
    fitting = _team_size(threads) if _team_size else threads
    return _torch_threads(fitting, threads) if fitting < threads else contextlib.nullcontext()


@contextlib.contextmanager
def _torch_threads(threads: int, before: int) -> Iterator[None]:
    """`torch.set_num_threads` would change other threads' default too, and drop oneDNN's cached primitives."""
    set_openmp, set_mkl = _setters()
    set_openmp(threads)
    mkl_before = set_mkl(threads)
    try:
        yield
    finally:
        set_mkl(mkl_before)
        set_openmp(before)


@functools.cache
def _setters() -> tuple[Callable[[int], int], Callable[[int], int]]:
    """Return the functions that set this thread's count for OpenMP and for MKL. On Arm, torch has no MKL."""
    library = openmp.loaded()
    assert library
    return library.omp_set_num_threads, getattr(library, "MKL_Set_Num_Threads_Local", lambda _: 0)
