"""Transposed convolutions, against eager."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw


@pytest.mark.parametrize("seed", range(8))
def test_random_windows(kernel_of, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    stride, dilation, window = ([rng.choice(values) for _ in "hw"] for values in ((1, 2, 3), (1, 1, 2), (1, 2, 3, 7)))
    groups, channels, filters = rng.choice([1, 1, 3]), rng.choice([1, 5, 17]), rng.choice([1, 4, 18])
    function = functools.partial(
        F.conv_transpose2d,
        stride=stride,
        padding=[rng.randint(0, 1) for _ in "hw"],
        output_padding=[rng.randrange(step) for step in stride],
        groups=groups,
        dilation=dilation,
    )
    x = torch.randn(2, groups * channels, 5, 6)
    weight, bias = torch.randn(groups * channels, filters, *window), torch.randn(groups * filters)
    dynamic = rng.choice([{}, {0: {0: tw.Dynamic(2)}}, {0: {3: tw.Dynamic(6)}}])
    op = tw.ops.from_function(function, (x, weight, bias), constants=rng.choice([[], [1, 2]]), dynamic=dynamic)
    x = torch.randn([7 if axis in dynamic.get(0, ()) else extent for axis, extent in enumerate(x.shape)])
    torch.testing.assert_close(kernel_of(op, rng)(x, weight, bias), function(x, weight, bias), atol=1e-4, rtol=1e-4)


def test_an_infinite_weight_or_pixel_reaches_only_its_own_outputs(fused):
    torch.manual_seed(0)
    function = functools.partial(F.conv_transpose2d, stride=2, padding=1)
    x, weight = torch.randn(1, 4, 5, 5), torch.randn(4, 3, 3, 3)
    weight[1, 2, 0, 1], x[0, 3, 4, 0] = math.inf, -math.inf
    expected = function(x.double(), weight.double()).float()
    assert expected.isinf().any()
    torch.testing.assert_close(fused(function, x, weight)(x, weight), expected, equal_nan=True)


def test_a_wide_layer_of_stride_3_is_tuned(db):
    torch.manual_seed(0)
    function = functools.partial(F.conv_transpose2d, stride=3, output_padding=2)
    x, weight = torch.randn(1, 100, 7, 7), torch.randn(100, 100, 3, 3)
    op = tw.ops.from_function(function, (x, weight), constants=[1])
    assert {record.status for record in tw.tune(op, db, trials=1, progress=False).records} == {"ok"}
    torch.testing.assert_close(tw.load(op, db)(x, weight), function(x, weight), atol=1e-4, rtol=1e-4)
