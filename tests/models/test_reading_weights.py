"""Models whose `forward` looks at the weight of a layer that has become a low-bit one."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import tilewright as tw
from tilewright.quantization import quantized_linear

IDS = torch.tensor([[5, 9, 3, 1]])


def test_t5_is_traced_and_served_without_copying_a_weight(untuned, quick_kernels, monkeypatch):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "vocab_size": 64}
    config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    tw.quantize(model, "uint4", group_size=32, skip=["lm_head"])
    with monkeypatch.context() as patch:
        patch.setattr(quantized_linear, "_portable_copy", lambda _: pytest.fail("a weight was unpacked"))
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
