"""Low-bit weights whose scales are searched for, and whose rounding errors are made to cancel."""

import copy

import pytest
import torch
from small_networks import change
from torch import nn, randn

import tilewright as tw
from tilewright.quantization import low_bit

pytestmark = pytest.mark.usefixtures("quick_kernels")


def correlated(rows, k=200):
    """Most of their variance lies in a few directions, as that of real activations does."""
    mixing = randn(k, k, generator=torch.Generator().manual_seed(1)) / torch.arange(1, k + 1)[:, None]
    return randn(rows, k) @ mixing


FORMATS = [
    tw.WeightFormat("int4", 32, scale_dtype="float16"),
    tw.WeightFormat("uint4", 64),
    tw.WeightFormat("uint3", 32, zeros="rescale"),
    tw.WeightFormat("nf4", 64),
    tw.WeightFormat("int4", scales="tensor"),
    tw.WeightFormat("int2"),
]


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_a_search_beats_plain_rounding_and_calibration_beats_both(form):
    searched, x = nn.Sequential(nn.Linear(200, 48, bias=False)), correlated(500)
    weight, fitted = searched[0].weight.clone(), copy.deepcopy(searched)
    tw.quantize(searched, form)
    tw.quantize(fitted, form, calibration=[correlated(256) for _ in range(4)])
    weights = tw.QuantizedWeight.from_float(weight, form), searched[0].weight, fitted[0].weight
    assert len({(each.format, each.nbytes) for each in weights}) == 1
    assert change(weights[1].dequantize(), weight) < change(weights[0].dequantize(), weight)
    errors = [change(x @ each.dequantize().T, x @ weight.T) for each in weights]
    assert errors[2] < 0.6 * min(errors[:2])
    assert change(fitted(x), x @ weights[2].dequantize().T) < 1e-5


def test_negative_scales_run_with_int8_activations():
    model, x = nn.Sequential(nn.Linear(64, 48, bias=False)), randn(5, 64)
    tw.quantize(model, "int4", 32, activations="int8")
    assert (model[0].weight.scales < 0).any() and change(model(x), x @ model[0].weight.dequantize().T) < 0.01


class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.unused = (nn.Linear(64, 48, bias=False) for _ in range(3))

    def forward(self, x):
        return 20 * self.loud(x) + self.quiet(x)


@pytest.mark.parametrize(("most", "loud"), [(0.5, "int4"), (0.02, "int8"), (0.001, None)])
def test_a_budget_widens_the_layer_that_matters(most, loud):
    model = Uneven()
    report = tw.quantize(model, "int4", 32, calibration=[randn(64, 64) for _ in range(8)], max_error=most)
    assert report.error <= most and ("loud" in report.wide) == (loud != "int4")
    assert (model.loud.weight.format.dtype if "loud" in report.layers else None) == loud
    assert model.quiet.weight.format.dtype == ("int4" if loud else "int8")


def test_moments_that_do_not_fit_together_give_the_same_codes(monkeypatch):
    model, batches = Uneven(), [randn(64, 64), torch.zeros(3, 64)]
    twin = copy.deepcopy(model)
    tw.quantize(model, "int4", 32, calibration=batches)
    monkeypatch.setattr(low_bit, "_MOMENT_BYTES", 1)
    tw.quantize(twin, "int4", 32, calibration=batches)
    assert all(torch.equal(tensor, twin.state_dict()[name]) for name, tensor in model.state_dict().items())


def test_an_input_that_overflows_is_named_and_changes_nothing():
    model = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 48))
    model[0].weight.fill_(3e38)
    with pytest.raises(tw.InputError, match=r"on calibration\[0\], the input of 1 is not finite"):
        tw.quantize(model, "int4", 32, calibration=[randn(4, 64)])
    assert all(type(layer) is nn.Linear and not layer._forward_pre_hooks for layer in model)
