import itertools
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from tilewright.ops import registry
from tilewright.runtime import loader, nvcc, toolchain
from tilewright.runtime.code import Code, Variant
from tilewright.runtime.kernel import kernel_for
from tilewright.schedules.cuda.codegen import source_of


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    folder = shutil.copytree(Path(__file__).with_name("emulator"), tmp_path_factory.mktemp("cuda") / "emulator")
    command = ["g++", "-O2", "-std=c++17", "-shared", "-fPIC", "emulator.cc", "-o", "emulator.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder


@pytest.fixture
def emulated(emulator, monkeypatch, private_cache):
    """This process and its processes take the CPU for a GPU, and run the .cu files there."""
    monkeypatch.setenv("NVCC", str(emulator / "nvcc"))
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(emulator / "cache"))
    monkeypatch.syspath_prepend(emulator)
    runpy.run_path(str(emulator / "sitecustomize.py"))["install"](monkeypatch.setattr)


@pytest.fixture
def on_emulator(emulated, tmp_path):
    """A kernel for any candidate, not yet checked."""
    numbers = itertools.count()

    def build(space, knobs):
        source, workload = tmp_path / f"{next(numbers)}.cu", space.workload
        source.write_text(source_of(registry.schedule(space, knobs), workload.hardware.isa))
        nvcc.build(source, source.with_suffix(".so"), workload.hardware.isa)
        launcher = loader.open_launcher(toolchain.launcher())
        variant = Variant(workload.size, knobs, launcher.open_kernel(source.with_suffix(".so")), space.layouts(knobs))
        return kernel_for(Code(workload.op, launcher, [variant]), 1, None, "cuda")

    return build
