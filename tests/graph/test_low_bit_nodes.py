"""Low-bit layers in a graph. The tests name the steps that must result, so a lost merge or fusion fails."""

import torch
import torch.nn.functional as F
from graphs import Lambda, TracedModel, layers
from torch import randn

import tilewright as tw
from tilewright.graph.low_bit.operators import carried_by
from tilewright.quantization.quantized_embedding import QuantizedEmbedding


def low_bit(n, k=32, bias=False, dtype="uint4", **options):
    weight = tw.QuantizedWeight.from_float(randn(n, k), dtype, **options or {"group_size": 32})
    return tw.QuantizedLinear(weight, randn(n) if bias else None)


def attention(**projections):
    return Lambda(lambda m, x: F.scaled_dot_product_attention(*(p(x) for p in (m.q, m.k, m.v))), **projections)


def test_query_key_and_value_are_one_layer_whose_weights_are_named_inputs():
    model = attention(q=low_bit(16, bias=True), k=low_bit(16), v=low_bit(16, bias=True))
    traced = TracedModel(model, randn(2, 1, 5, 32))
    assert traced.steps() == ["quantized_linear[bias]", "group[scaled_dot_product_flash_attention_for_cpu]"]
    graph = traced.graph()
    (merged,) = layers(graph)
    assert merged.op.n == 48
    assert [graph.inputs[part.weight.position].name for part in merged.parts] == [f"{p}._carrier" for p in "qkv"]
    assert [part.bias and graph.inputs[part.bias.position].name for part in merged.parts] == [
        "q._bias",
        None,
        "v._bias",
    ]
    arguments = [None, *traced.captured.constants]
    assert carried_by(arguments[merged.parts[1].weight.position]) is model.k.low_bit_weight
    assert torch.equal(merged.weight(arguments).dequantize()[16:32], model.k.weight.dequantize())
    assert torch.equal(merged.bias(arguments), torch.cat([model.q.bias, torch.zeros(16), model.v.bias]))


def test_weights_that_cannot_be_stacked_stay_apart():
    other_format = attention(q=low_bit(16), k=low_bit(16, dtype="int8"), v=low_bit(16))
    assert [len(layer.parts) for layer in layers(TracedModel(other_format, randn(2, 1, 5, 32)).graph())] == [2, 1]
    one_scale = attention(**{name: low_bit(16, dtype="int8", scales="tensor") for name in "qkv"})
    assert [len(layer.parts) for layer in layers(TracedModel(one_scale, randn(2, 1, 5, 32)).graph())] == [1, 1, 1]


def test_an_activation_and_a_residual_join_the_layer():
    model = Lambda(lambda m, x: x + m.down(F.silu(m.up(x))), up=low_bit(64), down=low_bit(32, 64))
    assert TracedModel(model, randn(2, 5, 32)).steps() == ["quantized_linear[silu]", "quantized_linear[residual]"]


def test_a_tied_embedding_and_head_read_one_input():
    head = low_bit(40)
    model = Lambda(lambda m, ids: m.head(m.embed(ids)), head=head, embed=QuantizedEmbedding(head, 1, tied=True))
    rows, product = layers(TracedModel(model, torch.tensor([[1, 2, 3]])).graph())
    assert (rows.op.family, product.op.family) == ("quantized_embedding", "quantized_linear")
    assert (rows.weight_sources, rows.variant) == (product.weight_sources, product.variant)
