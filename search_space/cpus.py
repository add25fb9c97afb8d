"""The CPUs that this process may use: its affinity, and the quotas of its control groups."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable(root: Path = Path("/")) -> int:
    """How many threads can run without a pause. A quota is rounded down, since a throttled thread stalls the rest."""
    return max(int(min([len(allowed()), *_quotas(root)])), 1)


def allowed() -> frozenset[int]:
    """Under OMP_PROC_BIND, loading OpenMP pins this thread to one CPU, and only its places know the others."""
    found = set(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):  # it is not loaded
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        for place in range(openmp.omp_get_num_places()):
            openmp.omp_get_place_proc_ids(place, numbers := (ctypes.c_int * openmp.omp_get_place_num_procs(place))())
            found.update(numbers)
    return frozenset(found)


def _quotas(root: Path) -> Iterator[float]:
    """In CPUs. Version 2 keeps both numbers in one file, and says "max" for none; version 1 says -1."""
    for folder in _groups(root):
        words = " ".join(_read(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
        if len(words) == 2 and all(map(str.isdigit, words)):
            yield int(words[0]) / int(words[1])


def _groups(root: Path) -> Iterator[Path]:
    """The folders of this process's groups, and of all their parents that it can see."""
    memberships = (line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines())
    own = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _read(root / "proc/self/mountinfo").splitlines():
        (_, _, _, top, mounted, *_, kind, _, options) = line.split(" ")
        group = own.get("") if kind == "cgroup2" else own.get("cpu") if "cpu" in options.split(",") else None
        if group:
            # A container is often shown its own group as the whole tree.
            inner = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
            yield from (root / mounted.lstrip("/") / each for each in (inner, *inner.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
