"""The `doctor` command takes each step from detection to a running kernel, so the first failure names its cause."""

from __future__ import annotations

import platform
import shlex

from tilewright import ops
from tilewright.errors import TuningError
from tilewright.measure import binaries, pool
from tilewright.measure.bench import Rejected, open_bench
from tilewright.measure.conditions import Conditions
from tilewright.ops import registry
from tilewright.records import text
from tilewright.runtime import cache, nvcc, targets, toolchain
from tilewright.search_space.hardware import KIB, detect
from tilewright.search_space.space import Workload


def run(target: str) -> None:
    """Print the versions, hardware and compilers that were detected, then build and check one kernel for `target`."""
    targets.checked(target)
    _show("python", platform.python_version())
    for name, version in binaries.versions().items():
        _show(name, version)
    hardware = detect()
    _show("cpu", hardware.model)
    _show("instructions", " ".join((hardware.isa, *hardware.extensions)))
    _show("caches", f"L1 {hardware.l1 // KIB} KiB, L2 {hardware.l2 // KIB} KiB, L3 {hardware.l3 // KIB} KiB")
    _show("usable cores", hardware.cores)
    _show("kernel cache", cache.directory())
    _show("c compiler", shlex.join(toolchain.compiler()))
    with pool.processes() as processes:
        processes.start(builders=1)
        _show("default threads", pool.thread_count(None))
        hardware, threads = processes.hardware(target), pool.thread_count(None, target)
        if hardware.gpu:
            _show("gpu", f"{hardware.model}, {hardware.isa}, {hardware.cores} multiprocessors")
            _show("nvcc", nvcc.compiler())
        op = ops.linear(64, 100, 200, bias=True, epilogue="gelu")
        space = registry.space_of(Workload(op, 64, hardware, threads))
        with open_bench(processes, space, Conditions()) as bench:
            try:
                _show("test kernel", f"built and checked, largest error {bench.check(space.analytic_best):.1e}")
            except Rejected as rejected:
                raise TuningError(f"the test kernel failed with {rejected.status}: {rejected.log}") from None
            if limits := bench.limits():
                flops, bandwidth = limits[0] / 1e9, limits[1] / 1e9
                _show("measured limits", f"{flops:.0f} GFLOP/s in float32, {bandwidth:.0f} GB/s read")
            elif not hardware.gpu:
                _show("measured limits", "none, since the machine is too busy to time anything")


def _show(name: str, value: object) -> None:
    print(f"{name:<16} {text.printable(value)}", flush=True)
