"""AMX kernels, as machine code. Where the CPU has AVX-512 but no AMX, amx.c executes their tile instructions."""

import ctypes
import dataclasses
import random
import subprocess
from pathlib import Path

import pytest
import torch
from instruction_cases import narrow_products, with_instruction

from tilewright.measure.check import check
from tilewright.ops import registry
from tilewright.search_space.hardware import detect
from tilewright.search_space.space import Workload

FLAGS = ("amx_bf16", "amx_int8", "amx_tile", "avx512_bf16", "avx512_vnni")
OPERANDS = {"amx_bf16": "bfloat16", "amx_int8": "int8", "amx_u8": "uint8"}
each_product = pytest.mark.parametrize(
    ("dot", "op"),
    [(dot, op) for dot, dtype in OPERANDS.items() for op in narrow_products(dtype)],
    ids=str,
)


def space_of(op):
    hardware = dataclasses.replace(detect(), isa="avx512", extensions=FLAGS, l1=4 << 10, l2=64 << 10)
    return registry.space_of(Workload(op, op.sizes[0], hardware, 2))


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    if not detect().flags.issuperset(FLAGS[3:]):
        pytest.skip("the rest of these kernels needs AVX-512")
    library = tmp_path_factory.mktemp("amx") / "amx.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("amx.c"), "-o", library], check=True)
    emulator = ctypes.CDLL(library)
    emulator.start()
    yield ctypes.c_long.in_dll(emulator, "products")
    emulator.stop()


@each_product
def test_tiles_are_the_first_choice_and_are_released(compiled, dot, op):
    space = space_of(op)
    assert dot in space.analytic_best.values() and "amx_tile" in space.flags(space.analytic_best)
    assembly = compiled(space, space.analytic_best).inspect_source("asm")
    assert all(name in assembly for name in ("ldtilecfg", "tileloadd", "tdpb", "tilerelease"))


@each_product
@pytest.mark.parametrize("seed", range(2))
def test_products_match_the_reference(tiles, build, dot, op, seed):
    space, before = space_of(op), tiles.value
    kernel = build(space, with_instruction(space, dot, random.Random(seed)))
    constants, cases = registry.tensor_side(op).cases(op.sizes[0], torch.Generator().manual_seed(0))
    check(kernel.bind(**constants), cases, getattr(torch, op.output.dtype))
    assert tiles.value > before or "amx_tile" in detect().flags
