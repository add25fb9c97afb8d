"""Runs NVIDIA's compiler, which turns a candidate's .cu file into a library. Serving a bundle never needs it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from tilewright import temporary
from tilewright.errors import TuningError
from tilewright.search_space.cuda.device import report_line

# A few spilled words stay in L1. A candidate that spills more is not worth timing.
_MOST_SPILLED = 128
_SECONDS = 110
_KERNEL = re.compile(r"entry function '_ZL?(\d+)(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL)


class Unfit(TuningError):
    """A candidate that ptxas's report rules out. The message is that report."""


def find() -> str | None:
    """Return the path of nvcc, which `NVCC` may name, or None if there is none."""
    toolkits = (f"{root}/bin/nvcc" for root in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if root)
    names = [os.environ["NVCC"]] if os.environ.get("NVCC") else ["nvcc", *toolkits]
    return next(filter(None, map(shutil.which, names)), None)


def compiler() -> str:
    """Return the path of nvcc, or raise an error that says how to get it."""
    if (path := find()) is None:
        raise TuningError("building GPU kernels needs nvcc, which was not found: install the CUDA toolkit or set NVCC")
    return path


def build(source: Path, output: Path, arch: str) -> str:
    """Write a .so, or with less work a .cubin, and return what ptxas says of each kernel."""
    form = ["-shared", "-Xcompiler=-fPIC", "-Xlinker=-s"] if output.suffix == ".so" else ["-cubin"]
    code = "-gencode=arch=compute_90a,code=sm_90a" if b"wgmma." in source.read_bytes() else f"-arch={arch}"
    options = [code, "-std=c++17", "-w", "-Xptxas=-v", *form]
    # nvcc passes paths to a shell, so it gets only names of our own.
    with temporary.folder() as folder:
        shutil.copyfile(source, f"{folder}/kernel.cu")
        command = [compiler(), *options, "kernel.cu", "-o", f"kernel{output.suffix}"]
        try:
            environment = {**os.environ, "TMPDIR": "."}  # so that its intermediate files go with the folder
            done = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True, timeout=_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            raise TuningError(f"nvcc did not finish within {_SECONDS} s") from None
        if done.returncode:
            raise TuningError(
                f"nvcc exited with status {done.returncode}: {(done.stdout + done.stderr).strip()[:3000]}"
            )
        shutil.copyfile(f"{folder}/kernel{output.suffix}", output)
    entries = _KERNEL.findall(done.stdout + done.stderr)
    kernels = [(name[: int(length)], int(registers), int(spilled)) for length, name, spilled, registers in entries]
    report = "\n".join(report_line(*kernel) for kernel in kernels[:100])
    if any(spilled > _MOST_SPILLED for _, _, spilled in kernels):
        raise Unfit(report)
    return report
