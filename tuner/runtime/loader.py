"""Opens a kernel's library and connects it to the launcher."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from pathlib import Path

import torch
import tvm_ffi  # noqa: F401 (kernels link against its library)

from tilewright.errors import Error

# TVM's code calls its runtime through these variables.
_HOOKS = {
    "__TVMBackendParallelLaunch": "tilewright_launch",
    "__TVMBackendAllocWorkspace": "tilewright_allocate",
    "__TVMBackendFreeWorkspace": "tilewright_free",
}
_TORCH_THREAD_COUNT = "_ZN2at15get_num_threadsEv"


class Launcher:
    """The native half of the runtime. invoke.c describes the three functions."""

    def __init__(self, path: Path) -> None:
        self._library = library = _open(path)
        with contextlib.suppress(AttributeError):  # then the launcher asks OpenMP
            _point(library, "tilewright_thread_count", ctypes.CDLL(torch._C.__file__)[_TORCH_THREAD_COUNT])
        self._borrowed = torch.Tensor.__dlpack_c_exchange_api__, torch.Tensor, torch.empty_like, torch.Tensor.is_neg
        library.tilewright_functions.restype = ctypes.py_object
        functions = library.tilewright_functions(*map(ctypes.py_object, self._borrowed))
        self.call, self.signature, self.make_layer = functions

    def open_kernel(self, path: Path) -> int:
        """The address of its entry point, which takes the size, the packed constants, the other inputs
        and the output, all contiguous. It checks nothing."""
        library = _open(path)
        for variable, service in _HOOKS.items():
            with contextlib.suppress(ValueError):  # a kernel has only the variables that it uses
                _point(library, variable, self._library[service])
        return ctypes.cast(library["__tvm_ffi_main"], ctypes.c_void_p).value or 0


open_launcher = functools.cache(Launcher)


def _open(path: Path) -> ctypes.PyDLL:
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise Error(f"cannot load {path}: {error}") from None


def _point(library: ctypes.CDLL, variable: str, function: ctypes._CFuncPtr) -> None:
    ctypes.c_void_p.in_dll(library, variable).value = ctypes.cast(function, ctypes.c_void_p).value
