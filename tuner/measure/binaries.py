"""Names the cached library of a candidate. Only libraries that passed the check are cached."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import json
from pathlib import Path

from tilewright import digests, vendored_xgboost
from tilewright.runtime import nvcc, toolchain
from tilewright.search_space.space import Knobs, Space


def key(space: Space, knobs: Knobs) -> str:
    """Return the cache key of a candidate's library."""
    workload = space.workload
    candidate = json.dumps(
        [workload.op.to_dict(), workload.size, workload.threads, knobs, sorted(space.flags(knobs))], sort_keys=True
    )
    return f"{workload.op.family}-{digests.of_bytes(generator(), candidate)}"


@functools.cache
def generator() -> str:
    """Return a hash of everything that turns knobs into code, so that no cached binary outlives a change to it."""
    sources = [*toolchain.LAUNCHER_SOURCES, Path(toolchain.__file__), Path(nvcc.__file__)]
    for package in ("tilewright.schedules", "tilewright.search_space"):
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        sources += sorted(
            path for path in Path(spec.origin).parent.rglob("*") if path.suffix in (".py", ".cuh", ".json")
        )
    return digests.of_bytes(_version("apache-tvm"), *(source.read_bytes() for source in sources))


@functools.cache
def versions() -> dict[str, str]:
    """Return the versions of the software, as they are stored in a record."""
    tools = {name: _version(name) for name in ("tilewright", "apache-tvm", "apache-tvm-ffi", "torch")}
    return {**tools, "xgboost": vendored_xgboost.xgboost_version(), "generator": generator()[:12]}


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
