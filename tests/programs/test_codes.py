"""Kernels on codes, the rounded activations of a calibrated model, at values that do not fit in a byte."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tilewright as tw
from tilewright.ops import codes, registry
from tilewright.ops.aten.codes import DECODE, ENCODE
from tilewright.search_space.operators.int8 import Int8Conv2d, Int8Linear
from tilewright.search_space.specs import Dynamic

EDGES = [-3e38, -math.inf, -300.5, -1, -0.25, -0.0, 0, 0.5, 254, 254.75, 255, 255.5, 256, 3e9, 3e38, math.inf, math.nan]
CHANNELS_LAST = (0, 2, 3, 1)


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (40, 64)])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_kernels_store_and_load_any_number(fused, shape, order):
    x = torch.full(shape, 7.5)
    store, load = fused(lambda x: ENCODE(x, order), x), fused(lambda stored: DECODE(stored) * 2, ENCODE(x, order))
    for number in EDGES:
        x[-1, -1] = number
        assert_close(codes.decode(store(x)), x.floor(), rtol=0, atol=0, equal_nan=True)
        assert_close(load(ENCODE(x, order)), x.floor() * 2, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(3))
def test_one_spilled_code_is_found_wherever_it_lies(kernel_of, seed):
    weight, x = torch.randint(-128, 128, (20, 150), dtype=torch.int8), torch.randint(255, (19, 150)).float()
    kernel = kernel_of(Int8Linear(19, 20, 150, x_dtype="codes"), random.Random(seed))
    layer = kernel.bind(weight=weight, scale=torch.ones(20), shift=torch.zeros(20))
    for place in range(0, x.numel(), 7):
        changed = x.clone()
        changed.view(-1)[place] = -1000
        assert torch.equal(layer(ENCODE(changed, (0, 1))), changed @ weight.float().T)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (16, 16)])
def test_a_nan_reaches_only_the_windows_that_read_it(kernel_of, channels, groups):
    """Rows of three channels are padded to whole words, which then cover a part of the next pixel."""
    op = Int8Conv2d(2, channels, 6, 20, 16, 3, padding=1, groups=groups, layout="nhwc", x_dtype="codes")
    weight, x = torch.randint(1, 128, (16, channels // groups, 3, 3)), torch.randint(255, (2, channels, 6, 20)).float()
    x[1, 0, 0, 9] = math.nan
    vectors = {"zero": torch.zeros(channels, dtype=torch.uint8), "scale": torch.ones(16), "shift": torch.zeros(16)}
    found = kernel_of(op).bind(weight=weight.to(torch.int8), **vectors)(ENCODE(x, CHANNELS_LAST))
    assert_close(found, F.conv2d(x.double(), weight.double(), padding=1, groups=groups).float(), equal_nan=True)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_layer_is_exact_at_every_border(space_of, build, stride):
    """Tiles inside the image, at its sides and at its top or bottom each have code of their own."""
    op = Int8Conv2d(1, 16, Dynamic(6), Dynamic(32), 16, 3, stride, 1, groups=16, layout="nhwc", x_dtype="codes")
    space, weight = space_of(op), torch.randint(-128, 128, (16, 1, 3, 3))
    knobs = {name: 0 if name.endswith("staged") else value for name, value in space.analytic_best.items()}
    vectors = {"zero": torch.zeros(16, dtype=torch.uint8), "scale": torch.ones(16), "shift": torch.zeros(16)}
    layer = build(space, space.nearest(knobs)).bind(weight=weight.to(torch.int8), **vectors)
    for width, largest in itertools.product(range(1, 50), (255, 260)):
        x = torch.randint(largest, (1, 16, 5, width)).float()
        assert torch.equal(layer(ENCODE(x, CHANNELS_LAST)), F.conv2d(x, weight.float(), None, stride, 1, groups=16))


def test_real_unsigned_integers_are_not_taken_for_codes():
    with pytest.raises(tw.InputError, match="dtype of example input 0"):
        tw.ops.from_function(lambda x: x.float(), [torch.zeros(4, dtype=torch.uint64)])


def test_a_spilled_code_is_found_in_an_image_that_is_padded_by_columns(kernel_of):
    """With one channel and these taps, the padded image lies so that a tile's later rows come first in memory."""
    op = Int8Conv2d(2, 1, 8, 139, 2, (2, 3), stride=2, padding=(1, 0), x_dtype="codes")
    weight, x = torch.randint(1, 128, (2, 1, 2, 3)), torch.randint(255, (2, 1, 8, 139)).float()
    vectors = {"zero": torch.zeros(1, dtype=torch.uint8), "scale": torch.ones(2), "shift": torch.zeros(2)}
    layer = kernel_of(op).bind(weight=weight.to(torch.int8), **vectors)
    for place in range(0, x.numel(), 3):
        changed = x.clone()
        changed.view(-1)[place] = -1000
        assert torch.equal(layer(ENCODE(changed, (0, 1, 2, 3))), F.conv2d(changed, weight.float(), None, 2, (1, 0)))


@pytest.mark.parametrize("epilogue", [None, "relu", "relu6"])
def test_the_tuner_checks_kernels_on_inputs_and_results_that_spill(epilogue):
    op = Int8Linear(200, 64, 32, "codes", epilogue, x_dtype="codes")
    _, (case, *_) = registry.tensor_side(op).cases(op.sizes[0], torch.Generator().manual_seed(0))
    assert codes.decode(case.variables["x"]).max() > 255 and case.expected.max() > 255
