"""A low-bit layer on the emulated GPU, which has its own copies of the weight and the bias."""

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw


@pytest.mark.filterwarnings("ignore:(?s).*default schedule")
def test_a_layer_on_a_gpu_follows_its_bias_and_its_state_dict(emulated, db):
    def layer_of(seed):
        torch.manual_seed(seed)
        weight = tw.QuantizedWeight.from_float(torch.randn(16, 128), "uint4", 32)
        return tw.QuantizedLinear(weight, torch.randn(16), m=2, db=db, fallback=True)

    layer, x = layer_of(0), torch.randn(2, 128)
    for change in (lambda: None, lambda: layer.bias.add_(1), lambda: layer.load_state_dict(layer_of(1).state_dict())):
        change()
        assert_close(layer(x), x @ layer.weight.dequantize().T + layer.bias, atol=1e-3, rtol=1e-3)
    assert layer.low_bit_weight.kernel is None  # nothing was packed for the CPU
