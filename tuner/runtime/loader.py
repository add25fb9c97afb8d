"""Opens a kernel's library and connects it to the launcher."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch
import tvm_ffi

from tilewright.errors import Error

Function = Callable[..., None]

# TVM's code calls its runtime through these variables.
_HOOKS = {
    "__TVMBackendParallelLaunch": "tilewright_launch",
    "__TVMBackendAllocWorkspace": "tilewright_allocate",
    "__TVMBackendFreeWorkspace": "tilewright_free",
}
_TORCH_THREAD_COUNT = "_ZN2at15get_num_threadsEv"


def open_kernel(library: Path, launcher: Path) -> Function:
    """The entry point, which takes the packed constants, the other inputs and the output, all contiguous."""
    try:
        services = _open_launcher(launcher)
        handle = ctypes.CDLL(str(library))
    except OSError as error:
        raise Error(f"cannot load the kernel {library}: {error}") from None
    for variable, service in _HOOKS.items():
        with contextlib.suppress(ValueError):  # a kernel has only the variables that it uses
            _point(handle, variable, services[service])
    entry = ctypes.cast(handle["__tvm_ffi_main"], ctypes.c_void_p).value
    function: Function = tvm_ffi.Function.__from_extern_c__(entry, keep_alive_object=handle)
    return function


@functools.cache
def _open_launcher(path: Path) -> ctypes.CDLL:
    launcher = ctypes.CDLL(str(path))
    with contextlib.suppress(AttributeError):  # then the launcher asks OpenMP
        _point(launcher, "tilewright_thread_count", ctypes.CDLL(torch._C.__file__)[_TORCH_THREAD_COUNT])
    return launcher


def _point(library: ctypes.CDLL, variable: str, function: ctypes._CFuncPtr) -> None:
    ctypes.c_void_p.in_dll(library, variable).value = ctypes.cast(function, ctypes.c_void_p).value
