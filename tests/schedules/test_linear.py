import dataclasses
import math
import random
import re

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.measure.check import check
from tilewright.ops import registry
from tilewright.search_space.hardware import ISAS, Hardware, detect
from tilewright.search_space.space import Workload

RUNNABLE = [name for name, isa in ISAS.items() if isa.flags <= detect().flags]
ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "silu": F.silu}


def space_of(op, hardware=None, threads=2, size=None):
    return registry.space_of(Workload(op, op.sizes[-1] if size is None else size, hardware or detect(), threads))


def assert_correct(kernel, size):
    constants, cases = registry.tensor_side(kernel.op).cases(size, torch.Generator().manual_seed(1))
    error = check(kernel.bind(**constants), cases, getattr(torch, kernel.op.dtype))
    assert error < (1e-4 if kernel.op.dtype == "float32" else 0.2)


def random_operator(rng):
    bias, m = rng.random() < 0.5, rng.choice([1, rng.randint(2, 20), rng.randint(21, 150)])
    return tw.ops.linear(
        tw.Dynamic(m) if rng.random() < 0.25 else m,
        rng.choice([rng.randint(1, 20), rng.randint(21, 400), 16 * rng.randint(1, 12) + rng.randint(0, 2)]),
        rng.choice([rng.randint(1, 40), rng.randint(41, 1500), rng.randint(41, 1500)]),
        dtype=rng.choice(["float32", "float32", "float16", "bfloat16"]),
        bias=bias,
        epilogue=rng.choice([None, None, *ACTIVATIONS, "residual", "residual+relu", "gelu+silu+gelu_tanh+residual"]),
        alpha=rng.choice([1.0, -0.7]),
        beta=rng.choice([1.0, 0.0, 2.5]) if bias else 1.0,
        weight_layout=rng.choice(["nk", "kn"]),
        transpose_output=rng.random() < 0.25,
    )


@pytest.mark.parametrize("seed", range(150))
def test_random_operators_and_knobs_match_the_reference(build, seed):
    rng = random.Random(seed)
    op, isa = random_operator(rng), rng.choice(RUNNABLE)
    # Small caches make small problems take every kind of blocking.
    hardware = dataclasses.replace(detect(), isa=isa, l1=rng.choice([4, 32]) << 10, l2=rng.choice([32, 1024]) << 10)
    if isa != detect().isa or rng.random() < 0.3:
        hardware = dataclasses.replace(hardware, extensions=())
    space = space_of(op, hardware, threads=rng.choice([1, 2, 3, 8]))
    assert_correct(build(space, space.sample(rng)), op.sizes[0])


@pytest.mark.parametrize(
    "shape",
    [
        (64, 65, 256),
        (9, 3073, 64),
        (127, 96, 96),
        (33, 70, 1),
        (0, 8, 8),
        (4, 0, 8),
        (4, 8, 0),
        (1, 1, 4099),
        (999, 20, 130),
    ],
)
def test_ragged_and_empty_shapes(build, shape):
    space = space_of(tw.ops.linear(*shape, bias=True))
    assert_correct(build(space, space.analytic_best), shape[0])


def test_small_integers_come_out_exact_under_every_knob_value(build):
    op = tw.ops.linear(29, 6 * detect().vector.lanes + 4, 2100)
    space = space_of(op, dataclasses.replace(detect(), l2=128 << 10), threads=4)
    x, weight = (torch.randint(-4, 5, (rows, op.k)).float() for rows in (op.m, op.n))
    rng, seen = random.Random(0), set()
    for knobs in (space.sample(rng) for _ in range(500)):
        values = {(name, value) for name, value in knobs.items() if not name.startswith("block")}
        if not values <= seen:
            seen |= values
            assert torch.equal(build(space, knobs)(x, weight), x @ weight.T), knobs
    assert {("slices", 2), ("pack_x", 1), ("inner", "n"), ("outer", "n"), ("prefetch", "panel")} <= seen


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_follow_torch_over_the_whole_line(build, name, dtype):
    extremes = [math.nan, math.inf, -math.inf, 1e30, -1e30, 0.0, 88.8, -88.8, -104.5, 65504.0]
    x = torch.cat([torch.tensor(extremes), torch.linspace(-30, 30, 6001)]).to(getattr(torch, dtype))[:, None]
    space = space_of(tw.ops.linear(len(x), 19, 1, dtype=dtype, epilogue=name))
    y = build(space, space.analytic_best)(x, torch.ones(19, 1, dtype=x.dtype))
    expected = ACTIVATIONS[name](x.double()).expand(-1, 19)
    rtol = 6e-7 if dtype == "float32" else torch.finfo(x.dtype).eps
    torch.testing.assert_close(y.double(), expected, rtol=rtol, atol=1e-6, equal_nan=True)


def test_a_nan_stays_in_its_row_and_beta_zero_ignores_the_bias(build):
    space = space_of(tw.ops.linear(5, 33, 101, bias=True, beta=0, epilogue="relu"))
    x, weight, bias = torch.randn(5, 101), torch.randn(33, 101), torch.full((33,), math.nan)
    x[1, 0], x[3, 100] = math.nan, math.inf
    expected = torch.addmm(bias, x, weight.T, beta=0).relu()
    actual = build(space, space.analytic_best)(x, weight, bias)
    torch.testing.assert_close(actual, expected, equal_nan=True, atol=1e-4, rtol=1e-4)


def test_halves_are_summed_in_float32(build):
    for dtype in (torch.float16, torch.bfloat16):
        space = space_of(tw.ops.linear(2, 16, 8192, dtype=dtype))
        y = build(space, space.analytic_best)(torch.ones(2, 8192, dtype=dtype), torch.ones(16, 8192, dtype=dtype))
        assert y.tolist() == [[8192.0] * 16] * 2


@pytest.mark.parametrize(
    ("isa", "instruction"), [("avx2", "vfmadd.*ymm"), ("avx512", "vfmadd.*zmm"), ("neon", r"fmla\s+v\d+\.4s")]
)
def test_one_generator_vectorises_for_every_instruction_set(compiled, isa, instruction):
    space = space_of(tw.ops.linear(48, 96, 64, bias=True, epilogue="gelu+silu"), Hardware("test", isa))
    knobs = space.analytic_best
    assembly = compiled(space, knobs).inspect_source("asm")
    assert len(re.findall(instruction, assembly)) >= knobs["rows"] * knobs["vectors"]
    assert not re.search(r"\b(expf|erff|tanhf)\b", assembly)


@pytest.mark.parametrize("unroll", [2, 4])
def test_a_tile_that_takes_every_register_keeps_its_sums_there(compiled, unroll):
    space = space_of(tw.ops.linear(468, 768, 1693), Hardware("test", "avx2"))
    assembly = compiled(space, space.nearest({"vectors": 3, "rows": 4, "unroll": unroll})).inspect_source("asm")
    loops = [text for _, text in re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\tj\w+\t\1$", assembly, re.M | re.S)]
    (inner,) = (text for text in loops if text.count("vfmadd") == 12 * unroll)
    assert not re.search(r"vmov\w+\t%ymm\d+, .*\(", inner)


@pytest.mark.parametrize("inner", ["m", "n"])
@pytest.mark.parametrize("m", [75, tw.Dynamic(75)], ids=str)
def test_prefetching_for_the_next_task_and_leftover_columns(build, m, inner):
    op = tw.ops.linear(m, 8 * detect().vector.lanes + 1, 1001)
    space = space_of(op, dataclasses.replace(detect(), l2=64 << 10))
    wanted = {"inner": inner, "prefetch": "next"}
    knobs = next(knobs for knobs in space if wanted.items() <= knobs.items())
    assert space.layouts(knobs)["weight"].strips[-1].along_k
    assert_correct(build(space, knobs), 75)
