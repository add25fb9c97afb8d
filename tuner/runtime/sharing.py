"""Shares the CPUs with other processes.

sharing.c decides how many threads fit. This module connects it to launchers and to torch.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from tilewright.runtime import openmp
from tilewright.search_space import cpus

ReturnT = TypeVar("ReturnT")

_adapts = True
_team_size: Callable[[int], int] | None = None


def keep_thread_counts() -> None:
    """Run kernels on exactly the threads that were asked for, in a process that measures them.

    Call this before any kernel is loaded.
    """
    global _adapts
    _adapts = False


def connect(launcher: ctypes.CDLL) -> None:
    """Let a launcher narrow its team when CPUs are short. Bundles and saved models may carry one that cannot."""
    global _team_size
    if _adapts and hasattr(launcher, "tilewright_share"):
        allowed = sorted(cpus.allowed())
        launcher.tilewright_share((ctypes.c_int * len(allowed))(*allowed), len(allowed), cpus.usable())
        _team_size = _team_size or launcher.tilewright_team_size


class TorchLimit:
    """A context in which torch's operators, which would use `threads`, use no more than kernels do.

    It changes only the calling thread's count. `torch.set_num_threads` would change other threads' default too, and
    drop oneDNN's cached primitives.
    """

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._mkl_before: int | None = None  # None while no limit is in force

    def __enter__(self) -> None:
        if _team_size and (fitting := _team_size(self._threads)) < self._threads:
            set_openmp, set_mkl = _setters()
            set_openmp(fitting)
            self._mkl_before = set_mkl(fitting)

    def __exit__(self, *_: object) -> None:
        if self._mkl_before is not None:
            set_openmp, set_mkl = _setters()
            set_mkl(self._mkl_before)
            set_openmp(self._threads)
            self._mkl_before = None


class _Loop(threading.local):
    """Holds the limit of the loop that this thread is in, if it is in one."""

    limit: TorchLimit | None = None


_loop = _Loop()


@contextlib.contextmanager
def around_compiled_calls(threads: int) -> Iterator[None]:
    """Limit torch in a loop that runs its operators between compiled calls, as transformers' `generate` does."""
    outer, limit = _loop.limit, TorchLimit(threads)
    _loop.limit = outer or limit
    try:
        with contextlib.nullcontext() if outer else limit:
            yield
    finally:
        _loop.limit = outer


def compiled_call(function: Callable[..., ReturnT], *arguments: object) -> ReturnT:
    """Make one compiled call, with the limit of a loop around it lifted and then chosen anew.

    Dynamo would trace the model again for each thread count that it saw.
    """
    if (limit := _loop.limit) is None:
        return function(*arguments)
    _loop.limit = None
    limit.__exit__()
    try:
        return function(*arguments)
    finally:
        limit.__enter__()
        _loop.limit = limit


@functools.cache
def _setters() -> tuple[Callable[[int], int], Callable[[int], int]]:
    """Return the functions that set this thread's count for OpenMP and for MKL. On Arm, torch has no MKL."""
    library = openmp.runtime()
    return library.omp_set_num_threads, getattr(library, "MKL_Set_Num_Threads_Local", lambda _: 0)
