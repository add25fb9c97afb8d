"""Models whose `forward` looks at the weight of a layer that has become a low-bit one."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from torch.testing import assert_close

import tilewright as tw
from tilewright.serving.low_bit_weight import LowBitWeight

IDS = torch.tensor([[5, 9, 3, 1]])


def test_t5_is_traced_and_served_without_copying_a_weight(untuned, quick_kernels, monkeypatch):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "vocab_size": 64}
    config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    tw.quantize(model, "uint4", group_size=32, skip=["lm_head"])
    with monkeypatch.context() as patch:
        patch.setattr(LowBitWeight, "portable_copy", lambda _: pytest.fail("a weight was unpacked"))
        expected = model.generate(IDS, max_new_tokens=2, min_new_tokens=2)
    fast = untuned(model)
    assert torch.equal(fast.generate(IDS, max_new_tokens=2, min_new_tokens=2), expected)
    assert any("n=32, k=64" in step.operator for step in tw.explain(fast).tuned)


def test_the_weight_is_a_copy_of_the_moment_when_it_was_asked_for(quick_kernels):
    first, second = (tw.QuantizedWeight.from_float(torch.randn(16, 32), "uint4", 32) for _ in range(2))
    layer = tw.QuantizedLinear(first)
    layer(torch.randn(1, 32))
    weight = layer.weight
    layer.load_state_dict(tw.QuantizedLinear(second).state_dict())
    assert (weight.shape, weight.format, weight.dtype) == (first.shape, first.format, torch.float32)
    assert_close(copy.deepcopy(weight).tensors, first.tensors)
    assert_close(layer.weight.dequantize(), second.dequantize())


def low_bit_layer():
    return tw.QuantizedLinear(tw.QuantizedWeight.from_float(torch.randn(16, 32), "uint4", 32), torch.randn(16))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_write_to_the_bias_takes_effect(untuned, quick_kernels, is_compiled):
    layer, x = low_bit_layer(), torch.randn(2, 32)
    run, bias = untuned(layer) if is_compiled else layer, layer.bias
    for write in (
        lambda: None,
        lambda: layer.bias.add_(1),
        lambda: layer.bias.data.mul_(2),
        lambda: layer.bias.numpy().fill(3),
        lambda: setattr(layer.bias, "data", torch.randn(16)),
        lambda: setattr(layer.bias, "data", torch.randn(32)[::2]),
        lambda: layer.bias.add_(1),
        lambda: layer.load_state_dict(low_bit_layer().state_dict()),
        bias.share_memory_,
        bias.zero_,
    ):
        write()
        assert_close(run(x), x @ layer.weight.dequantize().T + bias, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.scales.mul_(2),
        lambda weight: weight.scales.data.mul_(2),
        lambda weight: weight.codes[0].zero_(),
        lambda weight: weight.codes.__setitem__(0, 1),
        lambda weight: weight.scales.split(8)[1].zero_(),
        lambda weight: torch.neg(weight.scales, out=weight.scales),
        lambda weight: weight.codes.numpy().fill(0),
        lambda weight: setattr(weight.scales, "data", weight.scales * 2),
        lambda weight: setattr(weight, "scales", weight.scales * 2),
    ],
)
def test_a_write_to_the_weight_is_refused_and_one_to_a_copy_of_it_is_not(write, mode):
    layer = low_bit_layer()
    before = layer.weight.dequantize()
    with mode():
        with pytest.raises((tw.InputError, ValueError), match="read-only"):
            write(layer.weight)
        for own in (copy.deepcopy(layer.weight), pickle.loads(pickle.dumps(layer.weight))):
            write(own)
            assert not torch.equal(own.dequantize(), before)
    assert torch.equal(layer.weight.dequantize(), before)


def test_a_compiled_graph_keeps_no_weight_that_its_layer_has_given_up(untuned, quick_kernels):
    layer = low_bit_layer()
    fast, weight = untuned(layer), weakref.ref(layer.low_bit_weight)
    fast(torch.randn(2, 32))
    layer.load_state_dict(low_bit_layer().state_dict())
    fast(torch.randn(2, 32))  # a call's shortcut holds the model's tensors until a call finds that they have changed
    gc.collect()
    assert weight() is None
