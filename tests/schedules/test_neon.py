"""NEON kernels, executed under emulation. Needs Debian's gcc-aarch64-linux-gnu and qemu-user-static."""

import random
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tilewright.ops import registry
from tilewright.runtime import toolchain
from tilewright.runtime.kernel import pack
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.space import Workload

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64-static"
pytestmark = pytest.mark.skipif(not all(map(shutil.which, (COMPILER, EMULATOR))), reason="no aarch64 emulator")


@pytest.mark.parametrize(
    "op",
    [
        tw.ops.linear(37, 101, 333, bias=True, epilogue="gelu"),
        tw.ops.linear(1, 24, 9000, epilogue="silu"),
        tw.ops.linear(tw.Dynamic(21), 50, 70, dtype="float16", epilogue="residual+relu", transpose_output=True),
        tw.ops.linear(19, 65, 131, dtype="bfloat16", bias=True, epilogue="gelu_tanh"),
    ],
    ids=str,
)
def test_neon_kernels_match_the_reference(compiled, tmp_path, op):
    size, dtype = op.sizes[0], getattr(torch, op.dtype)
    space = registry.space_of(Workload(op, size, Hardware("test", "neon", l2=64 << 10), 2))
    constants, cases = registry.tensor_side(op).cases(size, torch.Generator().manual_seed(0))
    case = cases[-1]
    for knobs in (space.analytic_best, space.sample(random.Random(0))):
        compiled(space, knobs).write_to_file(str(tmp_path / "kernel.o"))
        sources = [Path(__file__).with_name("harness.c"), toolchain.LAUNCHER_SOURCES[0], "kernel.o"]
        subprocess.run([COMPILER, "-w", "-static", "-fopenmp", *sources, "-o", "run"], cwd=tmp_path, check=True)
        out = torch.full(case.expected.shape, torch.nan, dtype=dtype)
        tensors = [*pack(op, constants, space.layout(knobs)), *case.variables.values(), out]
        files = [tmp_path / str(number) for number in range(len(tensors))]
        for file, tensor in zip(files, tensors, strict=True):
            file.write_bytes(tensor.contiguous().view(torch.uint8).numpy().tobytes())
        subprocess.run([EMULATOR, tmp_path / "run", str(len(case.variables["x"])), *files], check=True)
        out = torch.frombuffer(bytearray(files[-1].read_bytes()), dtype=dtype).view(out.shape)
        assert ((out - case.expected).abs() <= case.tolerance).all(), knobs
