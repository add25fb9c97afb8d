"""Runs the C compiler, which builds the launcher and links kernels. Serving a bundle never needs it."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tilewright import digests
from tilewright.errors import TuningError
from tilewright.runtime import cache, nvcc
from tilewright.search_space.hardware import Hardware

LAUNCHER_SOURCES = [
    Path(__file__).with_name(name) for name in ("launcher.c", "sharing.c", "invoke.c", "python.h", "team.h")
]


def compiler() -> list[str]:
    """Return the C compiler's command, which `CC` may name."""
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if not shutil.which(command[0]):
        raise TuningError(
            f"building kernels needs a C compiler, and {command[0]!r} was not found: install gcc or set CC"
        )
    return command


def launcher() -> Path:
    """Return the launcher's library, which is built if the cache does not have it."""
    return openmp_library(LAUNCHER_SOURCES)


def openmp_library(sources: Sequence[Path], *options: str) -> Path:
    """Return a cached library of these sources, which borrows torch's OpenMP runtime."""
    key = f"{sources[0].stem}-{digests.of_bytes(*(s.read_bytes() for s in sources), platform.machine(), *options)}"
    if cached := cache.find(key):
        return cached
    with cache.scratch() as folder:
        objects = {Path(folder, f"{source.stem}.o"): source for source in sources if source.suffix == ".c"}
        library = Path(folder, "library.so")
        for compiled, source in objects.items():
            run("-c", "-O2", "-fPIC", "-fopenmp", *options, source, "-o", compiled)
        # Kernels ask for the launcher by this name, so those of two releases can share a process.
        run("-shared", "-pthread", f"-Wl,-soname,libtilewright-{key}.so", *objects, "-o", library)
        return cache.store(key, library)


def require(gpu: bool) -> None:
    """Raise an error if a compiler that building needs is missing."""
    compiler()
    if gpu:
        nvcc.compiler()


def code_suffix(hardware: Hardware) -> str:
    """Return the suffix of the file that TVM generates for this hardware."""
    return ".cu" if hardware.gpu else ".o"


def finish(code: Path, library: Path, hardware: Hardware) -> str:
    """Turn generated code into a library, which needs no TVM, and return the compiler's report."""
    if hardware.gpu:
        return nvcc.build(code, library, hardware.isa)
    link(code, library)
    return ""


def link(compiled: Path, library: Path) -> None:
    """Link a CPU kernel's object file against the launcher."""
    run("-shared", "-nostdlib", compiled, launcher(), "-o", library)


def run(*arguments: str | Path) -> None:
    """Run the C compiler, and raise an error with its message if it fails."""
    command = compiler()
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise TuningError(f"{shlex.join(command)} exited with status {done.returncode}: {done.stderr.strip()}")
