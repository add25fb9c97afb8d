"""Sampled candidates of every family, compiled for both architectures. Nothing is launched."""

import ctypes
import random
import re

import pytest
import torch
import torch.nn.functional as F
from gpu_cases import space_of

import tilewright as tw
from tilewright.ops import registry
from tilewright.runtime import nvcc
from tilewright.schedules.cuda.codegen import source_of
from tilewright.search_space.cuda import device

pytestmark = pytest.mark.skipif(not nvcc.find(), reason="no nvcc")


def function(call, *shapes):
    return tw.ops.from_function(call, [torch.empty(shape, dtype=torch.float16) for shape in shapes])


OPERATORS = {
    "float32": lambda: tw.ops.linear(tw.Dynamic(1000), 3073, 768, bias=True, epilogue="gelu"),
    "float16": lambda: tw.ops.linear(4096, 4096, 4096, dtype="float16"),
    "bfloat16": lambda: tw.ops.batch_matmul(12, 300, 200, 64, dtype="bfloat16", transpose_a=True),
    "int8": lambda: tw.ops.batch_matmul(2, 512, 512, 512, dtype="int8", transpose_b=True),
    "uint4, one row": lambda: tw.ops.quantized_linear(1, 8192, 8192, "uint4", group_size=128, dtype="float16"),
    "nf4": lambda: tw.ops.quantized_linear(64, 4096, 4096, "nf4", group_size=64, dtype="bfloat16"),
    "int2 times int8": lambda: tw.ops.quantized_linear(300, 4096, 4096, "int2", group_size=128, activations="int8"),
    "layer norm": lambda: function(lambda x, w: F.layer_norm(x, w.shape, w), (4096, 4096), (4096,)),
    "transposed sum": lambda: function(lambda x, y: (x + y.t(), x.sum(0)), (2048, 2048), (2048, 2048)),
}


def built(space, knobs, output):
    source = output.with_suffix(".cu")
    source.write_text(source_of(registry.schedule(space, knobs), space.workload.hardware.isa))
    return nvcc.build(source, output, space.workload.hardware.isa)


@pytest.mark.parametrize("isa", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", OPERATORS)
def test_candidates_compile_within_the_limits(tmp_path, monkeypatch, name, isa):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"--keep --keep-dir {tmp_path}")
    space = space_of(OPERATORS[name](), isa)
    knobs = space.analytic_best if isa == "sm_90" else space.sample(random.Random(0))
    registers = dict(re.findall(r"(\w+) has (\d+) registers", built(space, knobs, tmp_path / "kernel.cubin")))
    for launch in registry.schedule(space, knobs).launches:
        assert int(registers[launch.name]) <= device.register_limit(launch.threads)
        assert launch.threads <= device.MOST_THREADS and launch.shared <= device.shared_limit(space.workload.hardware)
    tensor_cores = "block_m" in knobs and name != "float32" and knobs.get("engine") != "gemv"
    instruction = "wgmma.mma_async" if knobs.get("engine") == "warpgroups" else "mma.sync"
    assert (instruction in (tmp_path / "kernel.ptx").read_text()) == tensor_cores


def test_a_library_links_and_needs_no_cuda_library(tmp_path):
    space = space_of(tw.ops.linear(tw.Dynamic(8), 64, 4096, dtype="float16"))
    built(space, space.nearest({"split": 4}), tmp_path / "it's a $(name).so")
    assert ctypes.CDLL(str(tmp_path / "it's a $(name).so"))["__tvm_ffi_main"]


@pytest.mark.parametrize("name", ["float16", "int2 times int8"])
def test_a_kernel_that_trades_registers_starts_with_all_of_them(tmp_path, name):
    """With fewer, its warpgroups would wait for ever for theirs."""
    space = space_of(OPERATORS[name]())
    knobs = space.nearest({"engine": "warpgroups", "block_m": 128, "block_n": 256, "tiles": 1, "warps_n": 8})
    assert "product has 168 registers" in built(space, knobs, tmp_path / "kernel.so")
    assert "tw_take_registers(232)" in (tmp_path / "kernel.cu").read_text()


def test_spills_rule_a_candidate_out_and_teach_the_model(tmp_path):
    space = space_of(OPERATORS["float16"]())
    knobs = space.nearest({"block_m": 128, "block_n": 128, "tile_m": 64, "tile_n": 64, "block_k": 32})
    text = source_of(registry.schedule(space, knobs), "sm_90")
    (tmp_path / "tight.cu").write_text(re.sub(r"__launch_bounds__\(\d+\)", "__launch_bounds__(1024)", text))
    with pytest.raises(nvcc.Unfit, match="spills") as unfit:
        nvcc.build(tmp_path / "tight.cu", tmp_path / "tight.cubin", "sm_90")
    relative = space.nearest({**knobs, "stages": 4})
    before = space.estimate(relative)
    assert space.note(knobs, str(unfit.value))
    assert space.estimate(relative) > 2 * before and space.costs(relative)[0].features["spilled"] > 128
