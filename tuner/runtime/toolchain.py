"""The C compiler, which builds the launcher and links kernels. Serving a bundle never needs it."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from tilewright.errors import TuningError
from tilewright.runtime import cache

LAUNCHER_SOURCE = Path(__file__).with_name("launcher.c")


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if not shutil.which(command[0]):
        raise TuningError(
            f"building kernels needs a C compiler, and {command[0]!r} was not found: install gcc or set CC"
        )
    return command


def launcher() -> Path:
    return openmp_library(LAUNCHER_SOURCE)


def openmp_library(source: Path, *options: str) -> Path:
    """`source` as a cached library that borrows torch's OpenMP runtime."""
    key = f"{source.stem}-{cache.digest(source.read_bytes(), platform.machine(), *options)}"
    if found := cache.find(key):
        return found
    with cache.scratch() as folder:
        compiled, library = Path(folder, "code.o"), Path(folder, "code.so")
        _run("-c", "-O2", "-fPIC", "-fopenmp", *options, source, "-o", compiled)
        # Kernels ask for the launcher by this name, so those of two releases can share a process.
        _run("-shared", "-pthread", f"-Wl,-soname,libtilewright-{key}.so", compiled, "-o", library)
        return cache.store(key, library)


def link(compiled: Path, library: Path) -> None:
    _run("-shared", "-nostdlib", compiled, launcher(), "-o", library)


def _run(*arguments: str | Path) -> None:
    command = compiler()
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise TuningError(f"{shlex.join(command)} exited with status {done.returncode}: {done.stderr.strip()}")
