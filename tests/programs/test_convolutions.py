"""Depthwise convolutions, images of any size, and the layers of a calibrated model."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tilewright as tw
from tilewright.measure.check import check
from tilewright.ops import codes, registry
from tilewright.search_space.operators.int8 import Int8Conv2d, Int8Linear
from tilewright.search_space.passes.sliding import SlidingSum


def window(rng):
    ends = {"stride": (1, 2), "padding": (0, 3), "dilation": (1, 2)}
    return {name: (rng.randint(*own), rng.randint(*own)) for name, own in ends.items()}


def image(rng):
    sides = rng.randint(13, 40), rng.randint(23, 70)
    return map(tw.Dynamic, sides) if rng.random() < 0.4 else sides


def ends(rng):
    epilogue = rng.choice([None, "relu", "gelu", "residual", "residual+relu", "relu6", "hardswish"])
    rounded = rng.choice(["codes", "codes", "codes", "uint8"])
    residual = rng.choice([rounded, rounded, "float32", "bfloat16"]) if "residual" in (epilogue or "") else None
    dtype = rng.choice([rounded, rounded, "float32", "bfloat16"])
    return {"dtype": dtype, "epilogue": epilogue, "residual_dtype": residual, "x_dtype": rounded}


def depthwise(rng):
    groups, width = rng.randint(8, 40), rng.choice([1, 1, 1, 2, 4, 8])
    options = {"dtype": rng.choice(["float32", "float32", "bfloat16"]), "layout": rng.choice(["nchw", "nhwc"])}
    options |= {"epilogue": rng.choice([None, "relu6", "residual+hardswish"]), "bias": rng.random() < 0.5}
    kernel, channels = rng.choice([3, 5, 7, (1, 11)]), groups * width
    return tw.ops.conv2d(2, channels, *image(rng), channels, kernel, groups=groups, **window(rng), **options)


def int8_convolution(rng):
    groups = rng.choice([1, 1, 1, 2, 24])
    channels, filters = (groups * (1 if groups > 2 else rng.choice([3, 16, rng.randint(1, 70)])) for _ in range(2))
    shape = rng.randint(1, 2), channels, *image(rng), filters, rng.choice([1, 3, (2, 5)])
    return Int8Conv2d(*shape, groups=groups, layout="nhwc", **window(rng), **ends(rng))


def int8_linear(rng):
    m = rng.choice([1, tw.Dynamic(rng.randint(2, 90)), rng.randint(2, 90)])
    return Int8Linear(m, rng.randint(1, 200), rng.choice([64, rng.randint(1, 900)]), **ends(rng))


@pytest.mark.parametrize("make", [depthwise, int8_convolution, int8_linear])
@pytest.mark.parametrize("seed", range(16))
def test_random_operators_and_knobs_match_the_reference_and_torch(kernel_of, make, seed):
    rng = random.Random(seed)
    side = registry.tensor_side(op := make(rng))
    constants, cases = side.cases(op.sizes[-1], torch.Generator().manual_seed(0))
    layer = kernel_of(op, rng).bind(**constants)
    check(layer, cases, None)
    given = {name: x.float() if x.is_floating_point() else x for name, x in (constants | cases[0].variables).items()}
    found, expected = (codes.plain(y).float() for y in (layer(**cases[0].variables), side.baseline()(**given)))
    close = {"codes": (0, 1), "uint8": (0, 1), "bfloat16": (1e-2, 1e-3), "float32": (1e-4, 1e-4)}[op.dtype]
    assert_close(found, expected, rtol=close[0], atol=close[1])
    assert found.unique().numel() > 1 and registry.operator_from(op.to_dict()) == op


@pytest.mark.parametrize("isa_seed", range(4))
@pytest.mark.parametrize("code", [-128, 127])
def test_extreme_codes_do_not_saturate(kernel_of, isa_seed, code):
    x, weight = torch.full((7, 4096), 255, dtype=torch.uint8), torch.full((20, 4096), code, dtype=torch.int8)
    kernel = kernel_of(Int8Linear(7, 20, 4096), random.Random(isa_seed))
    assert (kernel(x, weight, torch.ones(20), torch.zeros(20)) == 255 * code * 4096).all()


@pytest.mark.parametrize(("groups", "kernel", "stride"), [(1, 3, 1), (1, 3, 2), (1, 1, 2), (32, 7, 1), (2, 3, 1)])
def test_one_kernel_serves_every_image(kernel_of, groups, kernel, stride):
    options = {"stride": stride, "padding": kernel // 2, "groups": groups}
    op = tw.ops.conv2d(tw.Dynamic(1), 32, tw.Dynamic(20), tw.Dynamic(20), 32, kernel, layout="nhwc", **options)
    layer = kernel_of(op).bind(weight=(weight := torch.randn(32, 32 // groups, kernel, kernel)))
    for batch, height, width in ((1, 1, 1), (3, 2, 41), (1, 37, 3), (2, 20, 20), (1, 65, 50)):
        x = torch.randn(batch, 32, height, width)
        assert_close(layer(x), F.conv2d(x, weight, **options), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("groups", "slides"), [(64, True), (16, True), (2, False), (1, False)])
def test_narrow_groups_are_not_products(space_of, groups, slides):
    (plan,) = space_of(tw.ops.conv2d(1, 64, 14, 14, 64, 5, padding=2, groups=groups, layout="nhwc")).plans.values()
    assert any(isinstance(step, SlidingSum) for step in plan.steps) == slides


def test_a_nan_stays_in_its_window(kernel_of):
    x, weight = torch.randn(1, 16, 12, 12), torch.randn(16, 1, 3, 3)
    x[0, 5, 11, 11] = torch.nan
    found = kernel_of(tw.ops.conv2d(1, 16, 12, 12, 16, 3, padding=1, groups=16, epilogue="relu6"))(x, weight)
    assert_close(found, F.relu6(F.conv2d(x, weight, padding=1, groups=16)), equal_nan=True)
