import functools
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from tvm import te, topi

import tilewright as tw
from tilewright.cost_model import prior
from tilewright.cost_model.candidates import CandidatePool
from tilewright.measure.check import WrongResult
from tilewright.measure.conditions import Conditions
from tilewright.measure.dense_problem import DenseProblem
from tilewright.migrations import knobs as migrations
from tilewright.search.strategy import Strategy
from tilewright.search_space.passes import outliers, plan

ALGORITHMS = ["winograd4", "winograd2"]


def with_algorithm(space, algorithm, rng=None):
    draws = (space.sample(rng or random.Random(seed)) for seed in range(200))
    return next(knobs for knobs in draws if knobs["algorithm"] == algorithm)


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions_pass_their_check(space_of, build, seed):
    rng = random.Random(seed)
    op = tw.ops.conv2d(
        rng.choice([1, 2, tw.Dynamic(2)]),
        *(rng.randint(least, most) for least, most in ((16, 70), (3, 15), (3, 15), (16, 70))),
        3,
        padding=(rng.randint(0, 2), rng.randint(0, 1)),
        layout=rng.choice(["nchw", "nhwc"]),
        bias=rng.random() < 0.5,
        epilogue=rng.choice([None, "relu", "residual+silu"]),
    )
    space = space_of(op, rng)
    kernel = build(space, with_algorithm(space, rng.choice(ALGORITHMS), rng))
    assert DenseProblem(space.workload, Conditions(seed=seed)).check(kernel) < 1e-3


def assert_as_eager(result, x, weight, padding=1, rounding=0.0):
    """Each output is held to the sizes of its own terms, so that a huge pixel excuses only those that read it."""
    exact = F.conv2d(x.double(), weight.double(), padding=padding)
    sizes = F.conv2d(x.double().abs(), weight.double().abs(), padding=padding)
    finite = exact.isfinite()
    torch.testing.assert_close(result.double()[~finite], exact[~finite], equal_nan=True)
    assert ((result - exact).abs() <= 1e-5 * sizes + rounding * exact.abs())[finite].all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("dtype", "layout", "padding"), [("float32", "nhwc", 1), ("float32", "nchw", 0), ("bfloat16", "nchw", 2)]
)
def test_an_outlier_reaches_only_the_outputs_that_read_it(space_of, build, algorithm, dtype, layout, padding):
    torch.manual_seed(0)
    space = space_of(tw.ops.conv2d(2, 24, 10, 7, 20, 3, padding=padding, layout=layout, dtype=dtype))
    dtype = getattr(torch, dtype)
    weight = (torch.randn(20, 24, 3, 3) / 15 * (torch.rand(20, 24, 3, 3) > 0.2)).to(dtype)
    layer = build(space, with_algorithm(space, algorithm)).bind(weight=weight)
    rounding = 2**-8 if dtype == torch.bfloat16 else 0
    for outlier in (1e4, 1e6, 1e8, -3.3e38, math.nan, math.inf):
        for row, column in itertools.product(range(10), range(7)):
            x = torch.randn(2, 24, 10, 7).relu().to(dtype)
            x[1, 5, row, column] = outlier
            assert_as_eager(layer(x), x, weight, padding, rounding)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_uneven_channels_black_regions_and_infinite_weights(space_of, build, algorithm):
    torch.manual_seed(0)
    space = space_of(tw.ops.conv2d(1, 16, 14, 14, 16, 3))
    kernel = build(space, with_algorithm(space, algorithm))
    x, weight = torch.randn(1, 16, 14, 14).relu(), torch.randn(16, 16, 3, 3) / 12
    huge, hiding, black, small, infinite = x.clone(), x.clone(), x.clone(), weight.clone(), weight.clone()
    huge[:, 3] *= 1e8
    hiding[:, 3], hiding[0, 7, 6, 6] = 1e8 + 1e7 * x[:, 3], 1e6
    small[:, 3] /= 1e8
    black[..., 3:9, 5:] = 0
    infinite[2, 4, 1, 0] = math.inf
    spread = torch.zeros_like(x)
    spread[..., ::3, ::3] = x[..., ::3, ::3]
    cases = (huge, weight), (hiding, small), (black, weight), (spread, weight), (x * 1e37, weight / 100), (x, infinite)
    for case in cases:
        assert_as_eager(kernel(*case), *case, padding=0)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("size", [7, 13, 14])
def test_no_tile_of_an_ordinary_image_is_summed_directly(space_of, build, algorithm, size):
    torch.manual_seed(0)
    space = space_of(tw.ops.conv2d(4, 32, size, size, 16, 3, padding=1, layout="nhwc"))
    kernel = build(space, with_algorithm(space, algorithm))
    x, weight = (torch.randn(4, 32, size, size) - 0.5).relu(), torch.randn(16, 32, 3, 3)
    (packed,), (layout,) = kernel.code.pack({"weight": weight}, None), kernel.code.layouts.values()
    packed[layout.ends[0] : layout.ends[1]] = math.nan  # the taps, which only a direct sum reads
    layer = kernel.bind_packed((packed,))
    assert layer(x).isfinite().all()
    x[0, 0, 0, 0] = 1e8
    assert layer(x)[0].isnan().any() and layer(x)[1:].isfinite().all()


def test_filters_that_are_not_packed_are_repaired_too(space_of, build):
    torch.manual_seed(0)

    def block(x, weight):
        return F.conv2d(x, weight, padding=1), weight * 2

    x, weight = torch.randn(1, 16, 9, 9), torch.randn(16, 16, 3, 3)
    space = space_of(tw.ops.from_function(block, (x, weight), constants=[1]))
    knobs = with_algorithm(space, "winograd4")
    x[0, 0, 1, 1], x[0, 1, 7, 7] = 1e8, math.nan
    assert not space.layouts(knobs)
    assert_as_eager(build(space, knobs)(x, weight)[0], x, weight)


def test_a_convolution_in_te_is_repaired_too(space_of, build):
    torch.manual_seed(0)
    x, weight = te.placeholder((1, 16, 9, 9)), te.placeholder((16, 16, 3, 3))
    space = space_of(tw.ops.from_te([x, weight, topi.nn.conv2d_nchw(x, weight, 1, 1, 1)], constants=[1]))
    x, weight = torch.randn(1, 16, 9, 9), torch.randn(16, 16, 3, 3)
    x[0, 0, 1, 1], x[0, 1, 7, 7] = 1e8, -math.inf
    assert_as_eager(build(space, with_algorithm(space, "winograd4"))(x, weight), x, weight)


def test_the_check_catches_a_kernel_that_spreads_an_outlier(space_of, build, monkeypatch):
    monkeypatch.setattr(outliers, "_MOST_ENERGY", 1e30)
    monkeypatch.setattr(plan, "plan", plan.plan.__wrapped__)
    space = space_of(tw.ops.conv2d(1, 16, 8, 8, 16, 3, padding=1))
    with pytest.raises(WrongResult):
        DenseProblem(space.workload, Conditions()).check(build(space, with_algorithm(space, "winograd4")))


def test_a_search_leaves_an_algorithm_that_keeps_failing(space_of):
    space = space_of(tw.ops.conv2d(1, 96, 24, 24, 96, 3, padding=1, layout="nhwc"))
    strategy = Strategy(CandidatePool(space, False, [prior.shipped()]), seed=0)
    batches = []
    for _ in range(3):
        batches.append([proposal.knobs for proposal in strategy.propose(4)])
        strategy.observe([(knobs, 1.0 if knobs["algorithm"] == "direct" else None) for knobs in batches[-1]])
    first, _, last = ([knobs["algorithm"] for knobs in batch] for batch in batches)
    assert first == ["winograd4"] * 4 and last.count("direct") >= 3


def test_a_wide_layer_passes_its_check_at_the_border(space_of, build):
    space = space_of(tw.ops.conv2d(1, 48, 22, 22, 528, 3, padding=1, layout="nhwc"))
    assert DenseProblem(space.workload, Conditions()).check(build(space, with_algorithm(space, "winograd4"))) < 1e-3


@pytest.mark.parametrize(("algorithm", "most"), [("direct", 1e-6), ("winograd2", 1e-6), ("winograd4", 4e-6)])
def test_the_error_is_what_the_manual_states(space_of, build, algorithm, most):
    torch.manual_seed(0)
    x, weight = torch.randn(1, 256, 14, 14).relu(), torch.randn(64, 256, 3, 3)
    space = space_of(tw.ops.conv2d(1, 256, 14, 14, 64, 3, padding=1))
    exact = F.conv2d(x.double(), weight.double(), padding=1)
    assert (build(space, with_algorithm(space, algorithm))(x, weight) - exact).norm() < most * exact.norm()


def test_a_users_convolution_is_offered_it_too(space_of, build):
    def block(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=1).relu(), second, padding=1) + x

    inputs = torch.randn(1, 16, 10, 7), torch.randn(24, 16, 3, 3) / 12, torch.randn(16, 24, 3, 3) / 12
    space = space_of(tw.ops.from_function(block, inputs, constants=[1, 2]))
    kernel = build(space, with_algorithm(space, "winograd4"))
    torch.testing.assert_close(kernel(*inputs), block(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"kernel": 5}, {"dtype": "int8"}, {"channels": 3}], ids=str
)
def test_other_convolutions_have_one_algorithm(space_of, options):
    make = functools.partial(tw.ops.conv2d, batch=1, channels=32, height=12, width=12, filters=32, kernel=3)
    assert list(space_of(make(**options)).algorithms) == ["direct"]


@pytest.mark.parametrize("padding", [0, 2])
def test_an_image_of_run_time_height(space_of, build, padding):
    function, weight = functools.partial(F.conv2d, padding=padding), torch.randn(16, 16, 3, 3)
    options = {"constants": [1], "dynamic": {0: {2: tw.Dynamic(7)}}}
    space = space_of(tw.ops.from_function(function, (torch.randn(2, 16, 7, 6), weight), **options))
    kernel, x = build(space, with_algorithm(space, "winograd4")), torch.randn(2, 16, 13, 6)
    torch.testing.assert_close(kernel(x, weight), function(x, weight), atol=1e-3, rtol=1e-4)


def test_a_record_from_before_winograd_keeps_its_algorithm(space_of, build):
    space = space_of(tw.ops.conv2d(tw.Dynamic(1, 2), 32, 14, 14, 32, 3, layout="nhwc"))
    assert "direct" not in space.offered()
    old = {"threads": 1, "vectors": 2, "rows": 6, "block_m": 2, "block_n": 1, "block_k": 3, "outer": "m", "unroll": 4}
    knobs = migrations.candidate(space, {f"0.{name}": value for name, value in {**old, "prefetch": 0}.items()}, 1)
    assert knobs["algorithm"] == "direct" and space.candidate(knobs) == knobs
    x, weight = torch.randn(1, 32, 14, 14), torch.randn(32, 32, 3, 3)
    x[0, 0, 5, 5] = torch.inf
    torch.testing.assert_close(build(space, knobs)(x, weight), F.conv2d(x, weight), atol=1e-4, rtol=1e-4)
