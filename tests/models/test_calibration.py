"""`quantize` with calibration inputs, and with a budget for the error."""

import copy
import math

import pytest
import torch
from small_networks import NETWORKS, change
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.quantization import budget
from tilewright.quantization.int8.modules import Int8Layer

pytestmark = pytest.mark.usefixtures("every_layer_saves_time")


def calibrate(model, batches, **options):
    return tw.quantize(model, "int8", activations="int8", calibration=batches, **options)


def calibrated(name):
    model, inputs = NETWORKS[name]()
    original = copy.deepcopy(model)
    return original, model, inputs, calibrate(model, [inputs() for _ in range(24)])


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)).eval()


@pytest.mark.parametrize("name", NETWORKS)
def test_a_compiled_model_is_as_close_as_the_uncompiled_one(either, name):
    original, model, inputs, report = calibrated(name)
    assert not report.wide and not any(type(each) in (nn.Linear, nn.Conv1d, nn.Conv2d) for each in model.modules())
    fast = either(model)
    for given in (inputs(), inputs(3, 41, 36)):
        expected, uncompiled = original(**given)[0], model(**given)[0]
        assert 0 < change(uncompiled, expected) < 0.06
        assert change(fast(**given)[0], expected) < 1.25 * change(uncompiled, expected)


def test_tensors_stay_bytes_between_convolutions(untuned):
    _, model, inputs, _ = calibrated("resnet")
    (fast := untuned(model))(**inputs())
    explained = tw.explain(fast)
    kernels = [entry for entry in explained.tuned if entry.operator.startswith("int8_conv2d")]
    floats = sum(entry.calls for entry in kernels if " dtype=codes" not in entry.operator)
    # The first block's shortcut is added as floats, and the last block is pooled.
    assert sum(entry.calls for entry in kernels) == 8 and floats <= 2 and not explained.fallback


@pytest.mark.parametrize("name", ["resnet", "convnext", "speech"])
def test_inputs_past_the_ranges_keep_their_error_and_a_nan_stays_in_its_row(either, name):
    original, model, inputs, _ = calibrated(name)
    ((key, x),) = inputs(4).items()
    x *= torch.tensor([1, 3, -10, 1]).view(-1, *[1] * (x.ndim - 1))
    x[3, 1, 20] = math.nan
    expected = original(**{key: x})[0]
    for found in (each(**{key: x})[0] for each in (model, either(model))):
        assert torch.equal(found.isnan(), expected.isnan()) and found[3].isnan().any()
        assert all(change(found[row], expected[row]) < 0.06 for row in range(3))


def test_a_budget_holds_at_ten_times_the_scale(untuned):
    model, x = mlp(), randn(64, 32)
    original = copy.deepcopy(model)
    assert not calibrate(model, [randn(64, 32) for _ in range(8)], max_error=0.05).wide
    for each in (model, untuned(model)):
        assert all(change(each(scale * x), original(scale * x)) < 0.05 for scale in (1, 3, 10, 1e30))


def test_a_feature_that_calibration_never_saw_reaches_the_output(untuned):
    """A reranker that was calibrated on irrelevant passages has such features."""
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)).eval()
    model[0].weight[0], model[0].bias[0] = torch.eye(32)[0] * 8, -10
    batches = [randn(64, 32).index_fill(1, torch.tensor(0), 0) for _ in range(8)]
    x = randn(4, 32).index_fill(1, torch.tensor(0), 3)
    expected = model(x)
    assert not calibrate(model, batches, max_error=0.05).wide
    assert change(model(x), expected) < 0.05 and change(untuned(model)(x), expected) < 0.05


def test_an_outlier_channel_is_smoothed_into_the_weights():
    model, gain = nn.Sequential(nn.Linear(64, 64, bias=False)), torch.ones(64)
    gain[3] = 300
    model[0].weight[:, 3] /= 300
    assert calibrate(model, [randn(64, 64) * gain for _ in range(8)]).error < 0.03  # one step for all gives 1


class Fragile(nn.Module):
    """Its second layer's inputs have a long tail, so most of them round to nothing."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(32, 32, bias=False) for _ in range(3))

    def forward(self, x):
        heavy = self.second(x**7) / (1 + (x**7).norm(dim=-1, keepdim=True))
        return self.first(x) + 8 * heavy + self.third(x.tanh())


def test_a_budget_keeps_the_fragile_layer_wide():
    model, batches = Fragile(), [randn(256, 32) for _ in range(12)]
    original = copy.deepcopy(model)
    assert calibrate(copy.deepcopy(model), batches).error > 0.1
    report = calibrate(model, batches, max_error=0.03)
    assert list(report.wide) == ["second"] and "second stays wide: narrow, it alone changes" in str(report)
    assert type(model.second) is nn.Linear and isinstance(model.first, Int8Layer) and report.error <= 0.03
    assert change(model(x := randn(256, 32)), original(x)) < 0.04


def test_a_budget_that_nothing_meets_leaves_every_layer_wide():
    report = calibrate(mlp(), [randn(8, 32) for _ in range(4)], max_error=1e-9)
    assert (report.layers, len(report.wide), report.error) == ((), 3, 0)


def test_what_saves_least_for_its_error_is_widened_first():
    errors, savings = [0.03, 0.03, 0.03, 0.001], [5, 1, 9, 1]

    def error_of(units):
        return math.hypot(*(errors[unit] for unit in units))

    assert budget.choose_widening(savings, error_of, error_of, 0.045).errors == {1: 0.03}


def test_the_held_out_batches_are_not_fitted():
    batches = [randn(8, 32) * (100 if place == 0 else 1) for place in range(4)]
    model, x = mlp(), randn(8, 32)
    expected = model(x)
    assert not calibrate(model, batches, max_error=0.1).wide
    assert change(model(x), expected) < 0.03  # steps that were fitted to the first batch would be far too coarse


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.qkv.bias[32:64] *= 1000

    def forward(self, x):
        heads = (each.unflatten(-1, (2, 16)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        return self.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class InPlace(nn.Module):
    class Block(nn.Sequential):
        def forward(self, x):
            return x.add_(self[0](x))

    def __init__(self):
        super().__init__()
        self.block = self.Block(nn.Conv2d(4, 4, 3, padding="same"))

    def forward(self, x):
        self.block(y := x * 2)
        return y


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.Linear(16, 8)), (2, 4, 8, 16)),
        (lambda: nn.Sequential(nn.MaxPool2d(2), nn.Conv1d(4, 8, 3, padding="valid")), (2, 8, 16)),
        (Attending, (2, 24, 32)),
        (InPlace, (2, 4, 8, 16)),
    ],
)
def test_rewrites_keep_the_meaning(either, make, shape):
    model, batches = make().eval(), [randn(shape) * torch.logspace(-1, 0.5, shape[-1]) for _ in range(32)]
    expected = model(batches[0])
    assert not calibrate(model, batches).wide
    assert change(either(model)(batches[0]), expected) < 1.3 * change(model(batches[0]), expected) < 0.04


def test_a_skipped_layer_reads_no_rounded_input():
    class Both(nn.Sequential):
        def forward(self, x):
            return self[0](x) * 0 + self[1](x)

    model, x = nn.Sequential(Both(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1))), 9 * randn(1, 4, 5, 5)
    expected = model(x)
    calibrate(model, [x / 9], skip="0.1")
    assert torch.equal(model(x), expected)


def test_a_loader_may_reuse_its_buffer():
    model, buffer, x = nn.Sequential(nn.Linear(8, 8)), torch.empty(64, 8), randn(64, 8)
    expected = model(8 * x)
    calibrate(model, (buffer.copy_(x * (8 - n)) for n in range(8)))
    assert change(model(8 * x), expected) < 0.02


@pytest.mark.parametrize("finish", [torch.sum, lambda y: y.masked_fill(torch.arange(32) > 20, -math.inf)])
def test_scalars_and_masked_scores_have_an_error(finish):
    with torch.inference_mode():
        model = mlp()
    model.register_forward_hook(lambda _, __, y: finish(y))
    report = calibrate(model, [randn(8, 32) for _ in range(8)], max_error=0.5)
    assert not report.wide and 0 < report.error < 0.5 and math.isfinite(report.largest_error)


BAD = [
    ([], "calibration is empty"),
    (iter(()), "calibration is empty"),
    (randn(4, 32), "must be a list of batches"),
    ([randn(4, 32), randn(4, 31)], r"fails on calibration\[1\].*\(4, 31\)"),
    ([randn(4, 32), randn(0, 32)], r"calibration\[1\] is empty"),
    ([randn(4, 32), torch.full((4, 32), math.nan)], r"calibration\[1\] is not finite"),
    ([torch.full((4, 32), -math.inf)], r"calibration\[0\] is not finite"),
    (["a sentence"], r"calibration\[0\] is a str"),
    ([{"x": randn(4, 32)}], r"fails on calibration\[0\]"),
]


@pytest.mark.parametrize(("batches", "message"), BAD)
def test_bad_calibration_is_named_and_changes_nothing(batches, message):
    model, x = mlp().train(), randn(4, 32)
    before = repr(model), model(x)
    with pytest.raises(tw.InputError, match=message):
        calibrate(model, batches)
    assert repr(model) == before[0] and torch.equal(model(x), before[1]) and model.training
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": None, "max_error": 0.1}, "max_error needs calibration"),
        ({"max_error": math.nan}, "positive number"),
        ({"max_error": 0.1}, "at least 2 calibration batches"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.quantize(mlp(), "int8", **{"activations": "int8", "calibration": [randn(4, 32)], **options})


def test_a_layer_that_was_not_called_stays_wide():
    model = Fragile()
    model.unused = nn.Linear(4, 4)
    assert calibrate(model, [randn(4, 32)]).wide == {"unused": "calibration never called it"}


def test_a_cast_after_calibration_is_refused():
    calibrate(model := mlp(), [randn(4, 32)])
    with pytest.raises(tw.InputError, match="cast it first"):
        model.bfloat16()(randn(4, 32).bfloat16())


@pytest.mark.parametrize("name", NETWORKS)
def test_a_checkpoint_and_a_copy_give_the_same_results(tmp_path, name):
    _, model, inputs, _ = calibrated(name)
    tw.save_quantized(model, tmp_path)
    loaded, given = tw.load_quantized(tmp_path, NETWORKS[name]()[0] if name == "speech" else None), inputs()
    for each in (loaded, copy.deepcopy(model)):
        assert_close(each(**given)[0], model(**given)[0], rtol=0, atol=0)
    with pytest.raises(tw.InputError, match="the model has no module"):
        tw.load_quantized(tmp_path, mlp())
