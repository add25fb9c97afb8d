import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.measure.check import check
from tilewright.ops import registry
from tilewright.workloads import files

DTYPES = ["float32"] * 3 + ["float16", "bfloat16"]
EPILOGUES = [None, "relu", "residual+gelu", "silu"]


def extent(rng, most):
    size = rng.choice([1, rng.randint(2, most)] + [rng.randint(2, most)] * 3)
    return tw.Dynamic(size) if rng.random() < 0.2 else size


def random_batch_matmul(rng):
    turned = {name: rng.random() < 0.5 for name in ("transpose_a", "transpose_b")}
    shape = extent(rng, 4), extent(rng, 90), extent(rng, 90), extent(rng, 300)
    return tw.ops.batch_matmul(*shape, dtype=rng.choice(DTYPES), epilogue=rng.choice(EPILOGUES), **turned)


def random_conv2d(rng):
    groups = rng.choice([1, 1, 1, 2, 24])
    channels, filters = (groups * (rng.choice([1, 1, 2]) if groups > 2 else rng.randint(1, 40)) for _ in range(2))
    pairs = {
        name: (rng.randint(*ends), rng.randint(*ends))
        for name, ends in (("stride", (1, 2)), ("padding", (0, 2)), ("dilation", (1, 2)))
    }
    options = {"layout": rng.choice(["nchw", "nhwc"]), "bias": rng.random() < 0.5, "epilogue": rng.choice(EPILOGUES)}
    image, kernel = (rng.randint(5, 24), rng.randint(5, 24)), rng.choice([1, 3, (2, 3)])
    return tw.ops.conv2d(
        extent(rng, 3), channels, *image, filters, kernel, groups=groups, dtype=rng.choice(DTYPES), **pairs, **options
    )


def random_attention(rng):
    kv_heads, lengths = rng.randint(1, 3), (rng.choice([1, extent(rng, 100)]), extent(rng, 400))
    options = {
        "causal": rng.random() < 0.4,
        "mask": rng.choice([None, None, "bool", "float", "padding"]),
        "dtype": rng.choice(DTYPES),
    }
    heads, depth = kv_heads * rng.choice([1, 2, 3]), rng.choice([16, 40, 64])
    return tw.ops.attention(
        extent(rng, 3), heads, *lengths, depth, kv_heads=kv_heads, scale=rng.choice([None, 0.3]), **options
    )


@pytest.mark.parametrize("make", [random_batch_matmul, random_conv2d, random_attention])
@pytest.mark.parametrize("seed", range(30))
def test_random_operators_and_knobs_match_the_reference_and_torch(kernel_of, make, seed):
    rng = random.Random(seed)
    op = make(rng)
    side = registry.tensor_side(op)
    constants, cases = side.cases(op.sizes[-1], torch.Generator().manual_seed(0))
    layer = kernel_of(op, rng).bind(**constants)
    check(layer, cases, None)
    wide = {name: t.double() if t.is_floating_point() else t for name, t in {**constants, **cases[0].variables}.items()}
    assert_close(
        layer(**cases[0].variables).double(),
        side.baseline()(**wide),
        rtol=1e-4 if op.dtype == "float32" else 1e-2,
        atol=1e-4,
    )
    assert registry.operator_from(op.to_dict()) == op


def test_attention_reads_slices_of_a_cache_in_place_at_any_length(kernel_of):
    kernel = kernel_of(tw.ops.attention(1, 6, tw.Dynamic(1), tw.Dynamic(100), 32, kv_heads=2))
    keys, values = randn(2, 1, 2, 700, 32)
    for number, (queries, length) in enumerate(((1, 1), (1, 613), (5, 40))):
        q, k, v = randn(1, queries, 6, 32).transpose(1, 2), keys[:, :, :length], values[:, :, :length]
        assert_close(kernel(q, k, v), F.scaled_dot_product_attention(q, k, v, enable_gqa=True))
        assert len(kernel._shortcuts) == number + 1  # only a call with no copy leaves one


@pytest.mark.parametrize("queries", [2, 40])
def test_attention_with_a_masked_row_a_nan_and_huge_scores(kernel_of, queries):
    q, (k, v), mask = randn(1, 2, queries, 16) * 1e4, randn(2, 1, 2, 300, 16), torch.rand(1, 1, queries, 300) < 0.5
    mask[..., 0, :], mask[..., 1, :280], q[0, 1, 1, 3] = False, False, math.nan
    y = kernel_of(tw.ops.attention(1, 2, queries, 300, 16, mask="bool"))(q, k, v, mask)
    assert not y[:, :, 0].any() and y[0, 1, 1].isnan().all()
    assert_close(y[0, 0], F.scaled_dot_product_attention(q, k, v, mask)[0, 0], rtol=0.05, atol=0.05)


def test_attention_needs_no_memory_for_its_scores(space_of):
    assert (
        space_of(tw.ops.attention(1, 8, 100_000, 100_000, 64, causal=True, mask="padding")).plans["direct"].scratch
        == {}
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tw.ops.conv2d(1, 6, 8, 8, 4, 3, groups=4), "groups=4 must divide"),
        (lambda: tw.ops.conv2d(1, 4, 2, 8, 4, 3), "does not fit"),
        (lambda: tw.ops.conv2d(1, 4, 8, 8, 4, (1, 2, 3)), "one number or two"),
        (lambda: tw.ops.attention(1, 6, 8, 8, 16, kv_heads=4), "kv_heads=4 must divide"),
        (lambda: tw.ops.attention(1, 6, tw.Dynamic(1, 8), tw.Dynamic(1, 2, 3), 16), "tuned side by side"),
    ],
)
def test_bad_arguments_name_their_cause(make, message):
    with pytest.raises(tw.InputError, match=message):
        make()


def test_workload_files_and_the_command_line(cli, db, tmp_path):
    path = tmp_path / "layers.toml"
    path.write_text("""
[stem]
op = "conv2d"
channels = 8
height = 9
width = 9
filters = 32
kernel = [3, 1]
padding = "1 x 0"
layout = "channels_last"

[decode]
op = "attention"
heads = 4
queries = 1
keys = [16, 64]
depth = 32
""")
    conv = tw.ops.conv2d(1, 8, 9, 9, 32, (3, 1), padding=(1, 0), layout="nhwc")
    assert files.read(path) == [("stem", conv), ("decode", tw.ops.attention(1, 4, 1, tw.Dynamic(16, 64), 32))]
    target = ["conv2d", "--channels", 8, "--height", 9, "--width", 9, "--filters", 32]
    target += ["--kernel", "3x1", "--padding", "1x0", "--layout", "nhwc"]
    assert cli("tune", *target, "--trials", 1, "--db", db)[0] == 0
    (row,) = json.loads(cli("bench", "--rounds", 2, "--format", "json", "--db", db)[1])
    assert row["operator"] == conv.to_dict() and row["over_onednn"] > 0 and max(row["error"], row["peer_error"]) < 1e-4
    assert "--heads: heads is not a field of conv2d" in cli("tune", *target, "--heads", 2)[2]


def test_an_int8_product_is_never_taken_term_by_term():
    """That would take minutes at this size."""
    op = tw.ops.batch_matmul(1, 1024, 1024, 2048, dtype="int8")
    _, (case,) = registry.tensor_side(op).cases(1, torch.Generator().manual_seed(0))
    assert torch.equal(case.expected.double(), case.variables["a"].double() @ case.variables["b"].double())
