"""The CPUs that this process may use: its affinity, and the quotas of its control groups."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable(root: Path = Path("/")) -> int:
    """Return how many threads can run without a pause.

    A quota is rounded down, since a throttled thread stalls the rest.
    """
    return max(int(min([len(allowed()), *_quotas(root)])), 1)


def allowed() -> frozenset[int]:
    """Return the numbers of the CPUs that this process may run on.

    Under OMP_PROC_BIND, loading OpenMP pins this thread to one CPU, and only OpenMP's list of places has the others.
    """
    cpus = set(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):  # OpenMP is not loaded
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
        for omp_place in range(openmp.omp_get_num_places()):
            numbers = (ctypes.c_int * openmp.omp_get_place_num_procs(omp_place))()
            openmp.omp_get_place_proc_ids(omp_place, numbers)
            cpus.update(numbers)
    return frozenset(cpus)


def _quotas(root: Path) -> Iterator[float]:
    """Yield the quota of each control group that has one, in CPUs.

    Version 2 of cgroups keeps the quota and the period in one file, and says "max" for no quota. Version 1 says -1.
    """
    for folder in _groups(root):
        words = " ".join(_read(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
        if len(words) == 2 and all(map(str.isdigit, words)):
            yield int(words[0]) / int(words[1])


def _groups(root: Path) -> Iterator[Path]:
    """Yield the folders of this process's control groups, and of all their parents that it can see."""
    memberships = (line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines())
    group_of = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _read(root / "proc/self/mountinfo").splitlines():
        (_, _, _, top, mounted, *_, kind, _, options) = line.split(" ")
        if kind == "cgroup2":
            group = group_of.get("")
        elif "cpu" in options.split(","):
            group = group_of.get("cpu")
        else:
            continue
        if group:
            # A container is often shown its own group as the whole tree.
            inner = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
            yield from (root / mounted.lstrip("/") / folder for folder in (inner, *inner.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
