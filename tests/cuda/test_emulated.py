"""The .cu files themselves, run on the CPU: fragment layouts, pipelines, weight permutations and decoding."""

import dataclasses
import random

import pytest
import random_graphs
import torch
from gpu_cases import assert_correct, random_product, sample_of, space_of
from magnitudes import ROUNDING_FORMATS, assert_normalises_any_row, assert_rounds_any_magnitude
from random_formats import random_operator

import tilewright as tw
from tilewright.measure.check import WrongResult
from tilewright.ops.weights.bits import pack_bits
from tilewright.schedules.cuda import hopper, staging
from tilewright.search_space.weight_formats import CODE_TYPES


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("seed", range(5))
def test_random_products(on_emulator, dtype, seed):
    rng = random.Random(f"{dtype} {seed}")
    space = space_of(random_product(rng, dtype))
    assert_correct(on_emulator(space, space.sample(rng)))


@pytest.mark.parametrize("seed", range(24))
def test_random_low_bit_formats(on_emulator, seed):
    rng = random.Random(seed)
    space = space_of(random_operator(rng))
    assert_correct(on_emulator(space, space.sample(rng)))


@pytest.mark.parametrize("seed", range(12))
def test_products_by_warpgroups(on_emulator, seed):
    """The emulator holds three blocks, so each takes several tiles, and its ring goes round."""
    rng = random.Random(seed)
    while not (space := space_of(random_product(rng, ("float16", "bfloat16", "int8")[seed % 3]))).warpgroups.tilings:
        pass
    assert_correct(on_emulator(space, sample_of(space, "warpgroups", rng)))


@pytest.mark.parametrize("seed", range(12))
def test_low_bit_formats_by_warpgroups(on_emulator, seed):
    rng = random.Random(f"warpgroups {seed}")
    space = space_of(dataclasses.replace(random_operator(rng), m=rng.randint(5, 150)))
    assert_correct(on_emulator(space, sample_of(space, "warpgroups", rng)))


@pytest.mark.parametrize("k", [64, 328])
def test_two_warpgroups_take_turns(on_emulator, k):
    space = space_of(tw.ops.linear(130, 150, k, dtype="float16", bias=True))
    knobs = space.nearest({"engine": "warpgroups", "block_m": 64, "block_n": 32, "turns": 2, "stages": 4})
    assert knobs["turns"] == 2
    assert_correct(on_emulator(space, knobs))


def test_the_emulator_shows_a_buffer_that_is_released_early(on_emulator, monkeypatch):
    release = hopper.Ring.release
    monkeypatch.setattr(hopper.Ring, "release", lambda ring, back=1, condition=True: back == 2 and release(ring))
    space = space_of(tw.ops.linear(64, 64, 1024, dtype="float16"))
    with pytest.raises(WrongResult):
        assert_correct(on_emulator(space, space.nearest({"engine": "warpgroups"})))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(20))
def test_random_programs(on_emulator, seed):
    random_graphs.compare(seed, lambda op, rng: on_emulator(space := space_of(op), space.sample(rng)))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name, kind in CODE_TYPES.items()
        for dtype in ("float16", "bfloat16", *["int8"] * bool(kind.grid))
    ],
)
def test_every_code_decodes_to_its_level(on_emulator, name, dtype):
    """Times the identity, each code comes out by itself, from every place in a chunk."""
    kind = CODE_TYPES[name]
    usable = torch.tensor([code for code, level in enumerate(kind.levels) if level == level])
    codes = usable[torch.randperm(16 * 128, generator=torch.Generator().manual_seed(0)) % len(usable)].view(16, 128)
    weight = tw.QuantizedWeight(tw.WeightFormat(name, scales="none"), (16, 128), pack_bits(codes.byte(), kind.bits))
    space = space_of(tw.ops.quantized_linear(tw.Dynamic(8), 16, 128, weight.format, dtype=dtype, out_dtype="float32"))
    kernel = on_emulator(space, space.nearest({"engine": "gemv_mma", "slices": 1, "split": 1}))
    result = kernel(torch.eye(128).to(getattr(torch, dtype)), weight)
    torch.testing.assert_close(
        result.T, torch.tensor(kind.levels).float()[codes], rtol=0, atol=1.2e-7 * (name == "nf4")
    )


@pytest.mark.parametrize("form", ROUNDING_FORMATS[1:3], ids=str)
def test_int8_activations_of_any_magnitude(on_emulator, form):
    assert_rounds_any_magnitude(lambda op: on_emulator(space := space_of(op), space.analytic_best), form)


@pytest.mark.parametrize("name", ["layer_norm", "std"])
def test_norms_of_constant_offset_huge_and_tiny_rows(on_emulator, name):
    assert_normalises_any_row(lambda op: on_emulator(s := space_of(op), s.analytic_best), name, 768, torch.float32)


def test_operands_that_are_contiguous_along_different_axes(on_emulator):
    x, y = torch.randn(44, 76), torch.randn(76, 44)
    space = space_of(tw.ops.from_function(lambda x, y: x + y.t(), [x, y]))
    assert torch.equal(on_emulator(space, space.nearest({"vector": 4, "turned": 4}))(x, y), x + y.t())


@pytest.mark.parametrize(("m", "engine", "k"), [(1, "gemv", 1024), (3, "gemv_mma", 1160), (12, "gemv_mma", 640)])
def test_codes_that_are_loaded_a_round_early(on_emulator, m, engine, k):
    space = space_of(tw.ops.quantized_linear(m, 72, k, "uint4", group_size=32, dtype="float16"))
    knobs = space.nearest({"engine": engine, "tiles": 2, "slices": 4, "ahead": 1, "split": 1})
    assert knobs["early"]
    assert_correct(on_emulator(space, knobs))


def test_logarithms_of_powers_are_whole(on_emulator):
    x = 2.0 ** torch.arange(-40, 41)
    space = space_of(tw.ops.from_function(torch.log2, [x]))
    assert on_emulator(space, space.analytic_best)(x).tolist() == list(range(-40, 41))


def test_a_long_sum_stays_within_the_tolerance_although_tensor_cores_truncate(on_emulator):
    space = space_of(tw.ops.linear(32, 32, 16384, dtype="float16"))
    assert_correct(on_emulator(space, {**space.analytic_best, "split": 1}))


@pytest.mark.parametrize("omitted", ["barrier", "perform"])
def test_the_emulator_shows_a_missing_barrier_or_wait(on_emulator, monkeypatch, omitted):
    real = getattr(staging, omitted)
    monkeypatch.setattr(staging, omitted, lambda *call: real(*call) if call and call[0] != "tw_wait" else None)
    space = space_of(tw.ops.linear(64, 64, 256, dtype="float16"))
    with pytest.raises(WrongResult):
        assert_correct(on_emulator(space, space.nearest({"tile_m": 32, "tile_n": 32, "block_k": 32})))
