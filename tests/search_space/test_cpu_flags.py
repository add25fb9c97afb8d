"""The instruction set is the CPU's own, also where /proc/cpuinfo describes another. Needs qemu-user-static."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.search_space import cpu_flags
from tilewright.search_space.hardware import ISAS, detect

EMULATOR = "qemu-x86_64-static"
needs_emulator = pytest.mark.skipif(
    detect().isa not in ("avx2", "avx512") or not shutil.which(EMULATOR), reason=f"it needs AVX2 and {EMULATOR}"
)


def emulated(cpu, source, *arguments):
    command = [EMULATOR, "-cpu", cpu, sys.executable, "-c", source, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def flags_of_kernels(machine):
    return {flag for isa in ISAS.values() if isa.machine == machine for flag in isa.flags | isa.extensions}


def test_the_cpu_is_asked_about_every_flag_that_a_kernel_may_need():
    assert flags_of_kernels("x86_64") == {"sse2", *cpu_flags.CPUID_BITS}
    assert flags_of_kernels("aarch64") == set(cpu_flags.HWCAP_BITS)


def test_a_real_cpu_keeps_the_flags_that_its_records_are_stored_under():
    listed, known = set(Path("/proc/cpuinfo").read_text().split()), flags_of_kernels(platform.machine())
    assert cpu_flags.usable_flags(listed) & known == listed & known


@needs_emulator
@pytest.mark.parametrize(("cpu", "isa"), [("Haswell", "avx2"), ("Haswell,-fma", "sse2"), ("Nehalem", "sse2")])
def test_an_emulated_cpu_has_only_its_own_instructions(cpu, isa):
    source = "from tilewright.search_space.hardware import detect; print(detect().isa, *detect().extensions)"
    assert emulated(cpu, source) == [isa]


@needs_emulator
@pytest.mark.filterwarnings("ignore:.*default schedules")
def test_an_older_cpu_is_served_by_the_narrower_kernels_of_a_folder(tmp_path, db, monkeypatch):
    cpu, narrower = ("Haswell", "avx2") if detect().isa == "avx512" else ("Nehalem", "sse2")
    torch.manual_seed(0)
    model, x = torch.nn.Linear(32, 48).eval(), torch.ones(4, 32)
    for isa in (detect().isa, narrower):
        monkeypatch.setenv("TILEWRIGHT_ISA", isa)
        tw.save_model(model, tmp_path / "model", (x,), db=db)
    monkeypatch.delenv("TILEWRIGHT_ISA")
    source = """
import sys, numpy as np, tilewright as tw
served = tw.load_model(sys.argv[1])
print(served.hardware.split()[-1], *served(np.ones((4, 32), np.float32))[0])
"""
    isa, *row = emulated(cpu, source, tmp_path / "model")
    assert isa == narrower
    np.testing.assert_allclose(np.array(row, float), model(x)[0].detach(), atol=1e-5)
