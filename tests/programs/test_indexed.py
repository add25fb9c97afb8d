"""Scans, sorts, scatters and transposed convolutions, against eager."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.ops import registry
from tilewright.ops.aten.ties import stable_ties


def coarse(*shape):
    """With many ties, and some NaNs and infinities."""
    x = torch.randint(-40, 40, shape).float()
    return x.masked_fill(x == 0, math.nan).masked_fill(x == 1, math.inf).masked_fill(x == 2, -math.inf)


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def places(bound, *shape):
    return torch.randint(0, bound, shape)


def agree(kernel, function, inputs):
    with stable_ties(["aten.topk.default"]):
        torch.testing.assert_close(kernel(*inputs), function(*inputs), atol=1e-4, rtol=1e-5, equal_nan=True)


rand = torch.randn
# A function, its inputs at a size n, and the axes that have that size.
CASES = {
    "cumsum": (lambda x: x.cumsum(1), lambda n: [rand(3, n)], {0: 1}),
    "cumsum of a mask's columns": (lambda x: x.cumsum(0), lambda n: [rand(n, 5) > 0], {0: 0}),
    "cumsum with NaNs": (lambda x: x.cumsum(-1), lambda n: [coarse(8, n)], {0: 1}),
    "cumprod": (lambda x: x.cumprod(0), lambda n: [1 + rand(n) / 20], {0: 0}),
    "sort": (lambda x: tuple(x.sort()), lambda n: [coarse(3, n)], {0: 1}),
    "argsort": (lambda x: x.argsort(dim=0, descending=True, stable=True), lambda n: [places(9, n, 3)], {0: 0}),
    "topk": (lambda x: tuple(x.topk(5)), lambda n: [coarse(3, n)], {0: 1}),
    "smallest": (lambda x: tuple(x.topk(4, 0, largest=False)), lambda n: [coarse(n, 2).log().bfloat16()], {0: 0}),
    "scatter": (lambda x, i, y: x.scatter(1, i, y), lambda n: [rand(4, n), places(n, 3, 9), rand(5, 11)], {0: 1}),
    "scatter a value": (lambda x, i: x.scatter(1, i, 2.5), lambda n: [rand(n, 8), places(8, n, 2)], {0: 0, 1: 0}),
    "scatter_add of rows": (
        lambda x, i, y: x.scatter_add(0, i[:, None].expand_as(y), y),
        lambda n: [rand(200, 40), places(200, n), coarse(n, 40)],
        {1: 0, 2: 0},
    ),
    "scatter_reduce": (
        lambda x, i, y: [x.scatter_reduce(0, i, y, how, include_self=how == "amax") for how in ("amax", "mean")],
        lambda n: [rand(50, 2), places(50, n, 2), coarse(n, 2)],
        {1: 0, 2: 0},
    ),
    "index_copy": (
        lambda x, i, y: x.index_copy(1, i, y),
        lambda n: [rand(2, n, 8), places(n, 6), rand(2, 6, 8)],
        {0: 1},
    ),
    "index_add": (
        lambda x, i, y: x.index_add(0, i, y, alpha=2),
        lambda n: [rand(n, 64), places(n, n) ** 2 // n // 4, coarse(n, 64)],
        {0: 0, 1: 0, 2: 0},
    ),
    "index_fill": (lambda x, i: x.index_fill(1, i, -1), lambda n: [rand(3, n), places(2 * n, 4) - n], {0: 1}),
    "index_put": (
        lambda x, i, j, y: put(x, (i, slice(None), j), y),
        lambda n: [rand(4, 3, 5), places(8, n, 1) - 4, places(5, 2), rand(n, 2, 3)],
        {1: 0, 3: 0},
    ),
    "accumulate": (
        lambda x, i, y: x.index_put((i,), y, accumulate=True),
        lambda n: [places(9, 7, 3), places(7, n), places(9, 3)],
        {1: 0},
    ),
    "transposed convolution": (
        lambda x, w, b: F.conv_transpose1d(x, w, b, stride=3, padding=2, output_padding=1, groups=2),
        lambda n: [rand(2, 4, n), rand(4, 3, 4), rand(6)],
        {0: 2},
    ),
    "mask": (lambda x, y: put(x, y > 0, 3.0), lambda n: [rand(n, 4, 2), rand(n, 4)], {0: 0, 1: 0}),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_eager(name, kernel_of):
    function, inputs, _ = CASES[name]
    op = tw.ops.from_function(function, inputs(300))
    registry.dense_side(op).confirm(1)
    agree(kernel_of(op, random.Random(name)), function, inputs(300))


@pytest.mark.parametrize("name", CASES)
def test_agrees_at_run_time_sizes(name, kernel_of):
    function, inputs, axes = CASES[name]
    size = tw.Dynamic(200)
    op = tw.ops.from_function(function, inputs(200), dynamic={place: {axis: size} for place, axis in axes.items()})
    registry.dense_side(op).confirm(200)
    kernel = kernel_of(op)
    for n in (5, 16, 200, 1031):
        agree(kernel, function, inputs(n))


@pytest.mark.parametrize("name", ["cumsum", "topk"])
def test_a_long_row_takes_linear_work(name, kernel_of):
    function, inputs, _ = CASES[name]
    op = tw.ops.from_function(function, inputs(50_257))
    assert op.program.flops(1) < 64 * 3 * 50_257
    agree(kernel_of(op), function, inputs(50_257))


@pytest.mark.parametrize("name", ["scatter", "scatter a value", "index_copy", "index_add", "index_fill", "accumulate"])
def test_an_index_out_of_range_fails_the_call(name, fused):
    function, inputs, _ = CASES[name]
    x, index, *rest = inputs(300)
    kernel = fused(function, x, index, *rest)
    for wrong in (300, -301, 2**32):
        index.view(-1)[1] = wrong
        with pytest.raises(tw.InputError, match="out of range"):
            kernel(x, index, *rest)


@pytest.mark.parametrize("name", ["scatter_add of rows", "scatter_reduce", "index_put"])
def test_no_entries_change_nothing(name, fused):
    function, inputs, axes = CASES[name]
    size = tw.Dynamic(200)
    agree(
        fused(function, *inputs(200), dynamic={place: {axis: size} for place, axis in axes.items()}),
        function,
        inputs(0),
    )


def test_k_may_be_a_run_time_size(fused):
    def half(x):
        return tuple(x.topk(x.shape[0] // 2))

    agree(fused(half, rand(40), dynamic={0: {0: tw.Dynamic(40)}}), half, [coarse(101)])


def test_a_mask_takes_one_value():
    with pytest.raises(tw.InputError, match="must get the same value"):
        tw.ops.from_function(put, (rand(4), rand(4) > 0, rand(2)))
