"""NEON kernels, executed under emulation. Needs Debian's gcc-aarch64-linux-gnu and qemu-user-static."""

import functools
import random
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from instruction_cases import narrow_products, with_instruction

import tilewright as tw
from tilewright.ops import codes, registry
from tilewright.ops.packing.constants import pack
from tilewright.runtime import toolchain
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.instructions import INSTRUCTIONS
from tilewright.search_space.space import Workload
from tilewright.search_space.specs import FLOATS
from tilewright.search_space.weight_formats import CODE_TYPES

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
def test_dense_kernels_match_the_reference(assert_correct, op):
    space = space_of(op)
    for knobs in (space.analytic_best, space.sample(random.Random(0))):
        assert_correct(space, knobs)


@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_low_bit_kernels_match_the_reference(assert_correct, dtype):
    rng, quantized = random.Random(dtype), functools.partial(tw.ops.quantized_linear, n=37, k=300, group_size=64)
    spaces = [space_of(quantized(m=rng.choice([2, 40]), weight=dtype, dtype=rng.choice(FLOATS), bias=True))]
    if CODE_TYPES[dtype].grid:
        spaces.append(space_of(quantized(m=3, weight=dtype, activations="int8", epilogue="silu"), "asimddp"))
        spaces.append(space_of(quantized(m=40, weight=dtype, activations="int8")))
    for space in spaces:
        for dot in space.knobs[1].choices(space.analytic_best):
            assert_correct(space, space.nearest({**space.sample(rng), "dot": dot}))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int2"])
def test_integer_results_are_exact_with_sdot(assert_correct, dtype):
    space = space_of(
        tw.ops.quantized_linear(9, 21, 200, tw.WeightFormat(dtype, scales="none"), dtype="int8"), "asimddp"
    )
    assert space.analytic_best["dot"] == "sdot"
    assert_correct(space, space.analytic_best)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tw.ops.from_function(lambda x, y: (x.sin() + y.t()).softmax(1), [torch.ones(9, 37), torch.ones(37, 9)]),
        lambda: tw.ops.from_function(lambda x, y: (x + y.t()).bfloat16().erf(), [torch.ones(9, 37), torch.ones(37, 9)]),
        lambda: tw.ops.conv2d(1, 5, 9, 11, 21, 3, padding=1, bias=True, epilogue="silu"),
        lambda: tw.ops.conv2d(1, 10, 9, 11, 10, 5, padding=2, groups=10, epilogue="hardswish"),
        lambda: tw.ops.from_function(F.scaled_dot_product_attention, [torch.ones(1, 2, 19, 24)] * 3),
    ],
)
def test_programs_match_the_reference(assert_correct, make):
    space = space_of(make())
    assert_correct(space, space.analytic_best)


@pytest.mark.parametrize("dot", ["bfdot", "bfmmla", "sdot", "i8mm", "udot", "usdot", "usmmla"])
@pytest.mark.parametrize("number", range(4))
def test_products_by_each_instruction(assert_correct, compiled, dot, number):
    op = narrow_products(INSTRUCTIONS[dot].operands)[number]
    space = space_of(op, "asimddp", *(() if dot == "udot" else ("bf16", "i8mm")))
    knobs = with_instruction(space, dot, random.Random(number))
    assert {"i8mm": "smmla"}.get(dot, dot) in compiled(space, knobs).inspect_source("asm")
    assert_correct(space, knobs)


def space_of(op, *extensions):
    return registry.space_of(Workload(op, op.sizes[0], Hardware("test", "neon", extensions, l2=64 << 10), 2))


@pytest.fixture(scope="module")
def assert_correct(compiled, tmp_path_factory):
    folder = tmp_path_factory.mktemp("neon")
    sources = [Path(__file__).with_name("harness.c"), *toolchain.LAUNCHER_SOURCES[:2]]
    subprocess.run([COMPILER, "-w", "-c", "-fopenmp", *sources], cwd=folder, check=True)
    return functools.partial(run_and_compare, compiled, folder)


def run_and_compare(compiled, folder, space, knobs):
    op = space.workload.op
    constants, cases = registry.tensor_side(op).cases(op.sizes[0], torch.Generator().manual_seed(0))
    case, dtype = cases[-1], getattr(torch, op.output.dtype)
    compiled(space, knobs).write_to_file(str(folder / "kernel.o"))
    subprocess.run([COMPILER, "-static", "-fopenmp", *folder.glob("*.o"), "-lm", "-o", "run"], cwd=folder, check=True)
    out = torch.full(case.expected.shape, torch.nan).to(dtype)
    tensors = [*pack(op, constants, space.layouts(knobs)), *case.variables.values(), out]
    files = [folder / str(number) for number in range(len(tensors))]
    for file, tensor in zip(files, tensors, strict=True):
        file.write_bytes(tensor.contiguous().view(torch.uint8).numpy().tobytes())
    subprocess.run(
        [EMULATOR, "-cpu", "max", folder / "run", str(len(next(iter(case.variables.values())))), *files], check=True
    )
    out = codes.plain(torch.frombuffer(bytearray(files[-1].read_bytes()), dtype=dtype).view(out.shape))
    assert ((out - case.expected).abs() <= case.tolerance).all(), knobs
