import functools
import random

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.measure.conditions import Conditions
from tilewright.measure.dense_problem import DenseProblem
from tilewright.migrations import knobs as migrations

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
