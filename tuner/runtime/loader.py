"""Opens a kernel's library and connects it to the launcher. Only calls on torch's tensors load torch."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import re
import threading
from pathlib import Path
from typing import IO

from tilewright import digests
from tilewright.errors import Error
from tilewright.runtime import openmp, sharing
from tilewright.runtime.plan.devices import DLPACK_CPU, CpuDevice, DeviceSettings
from tilewright.search_space import hardware

# TVM's code calls its runtime through these variables.
_HOOKS = {
    "__TVMBackendParallelLaunch": "tilewright_launch",
    "__TVMBackendAllocWorkspace": "tilewright_allocate",
    "__TVMBackendFreeWorkspace": "tilewright_free",
}


class Launcher:
    """The library that gives kernels their threads and scratch memory, and calls them on torch's tensors.

    Bundles and saved models carry their own, which may be an earlier release's. launcher.c and invoke.c describe its
    functions.
    """

    def __init__(self, path: Path) -> None:
        openmp.share()
        hardware.may_use_tiles()
        self._library = library = _open(path)
        sharing.connect(library)
        # This returns how many threads kernels would use in the calling thread. It calls through the library's
        # variable, so it follows `bind_torch`.
        self.thread_count = ctypes.PYFUNCTYPE(ctypes.c_int).in_dll(library, "tilewright_thread_count")

    def address_of(self, name: str) -> int:
        """Return the address of one of the library's symbols, or 0 if this release of it has none of that name."""
        return _address(getattr(self._library, name, None))

    def cpu(self, threads: int | None = None) -> CpuDevice:
        """Return the CPU as a device for the driver. `threads` limits its kernels, in place of the caller's count."""
        settings = DeviceSettings(
            DLPACK_CPU,
            threads=threads or 0,
            thread_count=ctypes.addressof(self.thread_count),
            set_thread_count=_address(openmp.runtime().omp_set_num_threads),
            lead=self.address_of("tilewright_lead"),
            expect=self.address_of("tilewright_expect"),
        )
        return CpuDevice(settings)

    def bind_torch(self) -> None:
        """Follow torch's thread count, and make `call`, `signature` and `make_layer`."""
        import torch

        from tilewright import torch_compat  # a saved model that needs no torch starts sooner without it

        if hasattr(self, "make_layer"):
            return
        with contextlib.suppress(AttributeError):  # then the launcher asks OpenMP
            _point(self._library, "tilewright_thread_count", torch_compat.thread_count_function())
        self._borrowed = (
            *(torch.Tensor.__dlpack_c_exchange_api__, torch.Tensor, torch.Tensor.is_neg, torch.Tensor.is_conj),
            *(torch_compat.is_jit_tracing, torch_compat.dispatch_mode_count),
        )
        self._library.tilewright_functions.restype = ctypes.py_object
        functions = self._library.tilewright_functions(*map(ctypes.py_object, self._borrowed))
        self.call, self.signature, self.make_layer = functions

    def open_kernel(self, path: Path) -> int:
        """Open a kernel's library, and return the address of its entry point.

        The entry point takes the size, the packed constants, the other inputs and the outputs. It checks no shape.
        """
        library = _open(path)
        for variable, service in _HOOKS.items():
            with contextlib.suppress(ValueError):  # a kernel has only the variables that it uses
                _point(library, variable, self._library[service])
        return _address(library["__tvm_ffi_main"])


_launchers: dict[str, Launcher] = {}
_libraries: dict[str, ctypes.PyDLL] = {}
_lock = threading.RLock()
# A forked child must not inherit the lock from a thread that it does not have.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def open_launcher(path: Path, *, for_torch: bool = True) -> Launcher:
    """Return the launcher in this file. Kernels find theirs by name, so all copies of one share an instance."""
    name = path.stem.rpartition("-")[0]
    if for_torch:
        import torch  # noqa: F401 (it loads the OpenMP runtime)
        import tvm_ffi  # noqa: F401 (older kernels, GPUs' and those of users' schedules link against its library)
    with _lock:
        if name not in _launchers:
            _launchers[name] = Launcher(path)
        if for_torch:
            _launchers[name].bind_torch()
        return _launchers[name]


def open_openmp(path: Path) -> ctypes.CDLL:
    """Return the process's OpenMP runtime, or else load this copy of torch's, which a later torch then uses too."""
    with _lock:
        # Saving a model reads the runtime's library by its name.
        return openmp.loaded() or _open(path, os.RTLD_GLOBAL, keep_readable=True)


def _open(path: Path, mode: int = os.RTLD_LOCAL, keep_readable: bool = False) -> ctypes.PyDLL:
    """Load a private copy of a library: overwriting a mapped file, as copying a new folder over it does, is a crash."""
    try:
        content = path.read_bytes()
        key = digests.of_bytes(content)
        if re.search("-[0-9a-f]{32}$", path.stem) and not path.stem.endswith(key):
            raise Error(f"cannot load {path}: it changed while it was read")
        with _lock:
            if key not in _libraries:
                try:
                    in_memory = os.fdopen(os.memfd_create(path.name[:200]), "wb")
                    _libraries[key] = _open_copy(in_memory, content, mode, keep_readable)
                except (AttributeError, OSError):  # the system does not let memory files be executed
                    import tempfile  # importing it takes milliseconds

                    _libraries[key] = _open_copy(tempfile.TemporaryFile(), content, mode, keep_readable)  # noqa: SIM115
            return _libraries[key]
    except OSError as error:
        raise Error(f"cannot load {path}: {error}") from None


def _open_copy(copy: IO[bytes], content: bytes, mode: int, keep_readable: bool) -> ctypes.PyDLL:
    """Load `content` through a file that has no name, and close that."""
    with copy, contextlib.ExitStack() as stack:
        copy.write(content)
        copy.flush()
        if keep_readable:
            return ctypes.PyDLL(f"/proc/self/fd/{fcntl.fcntl(copy, fcntl.F_DUPFD_CLOEXEC, 0)}", mode)
        # A library keeps its path as its name, and descriptors are used again. Whoever reads libraries by name,
        # as TVM's backtraces do, must then find nothing. So the path leads through a folder that is closed too.
        stack.callback(os.close, process := os.open("/proc/self", os.O_PATH))
        # The dynamic linker takes equal names for one library, so each spells the path in its own way.
        spelling = f"{len(_libraries):b}".replace("0", "//").replace("1", "/.")
        return ctypes.PyDLL(f"/proc/self/fd/{process}/fd{spelling}/{copy.fileno()}", mode)


def _address(function: ctypes._CDataType | None) -> int:
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def _point(library: ctypes.CDLL, variable: str, function: ctypes._CDataType) -> None:
    """Make one of a library's variables point at a function."""
    ctypes.c_void_p.in_dll(library, variable).value = _address(function)
