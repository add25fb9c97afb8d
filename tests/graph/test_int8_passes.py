"""The passes over a calibrated model, whose layers must hand codes to each other."""

import pytest
import torch
from graphs import Lambda, TracedModel, layers
from small_networks import bert, change, resnet
from torch import nn, randn

import tilewright as tw
from tilewright.graph.facts import tensor_of
from tilewright.graph.fake_tensors import operand, root
from tilewright.graph.int8_operators import DEQUANTIZE, QUANTIZE
from tilewright.graph.printing import operator_name
from tilewright.ops.codes import STORAGE_DTYPE


def calibrated(model, *args, **kwargs):
    tw.quantize(model, "int8", activations="int8", calibration=[kwargs or args])
    return TracedModel(model, *args, **kwargs)


@pytest.fixture(scope="module")
def text_model():
    torch.manual_seed(0)
    model, tokens = bert()
    return calibrated(model, **tokens())


@pytest.fixture(scope="module")
def image_model():
    torch.manual_seed(0)
    model, images = resnet()
    return calibrated(model, **images(2))


def test_codes_that_are_decoded_and_rounded_again_are_reused():
    def forward(self, codes):
        values = DEQUANTIZE(codes, self.multiplier, self.offset, torch.float32)
        return QUANTIZE(values, self.multiplier, self.offset) + 1

    traced = TracedModel(Lambda(forward, multiplier=torch.ones(8), offset=torch.ones(8) / 2), torch.ones(4, 8))
    assert traced.steps() == ["group[add]"]


def test_a_layer_stores_the_codes_that_the_next_one_reads():
    traced = calibrated(nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8)), randn(32, 16))
    graph = traced.graph()
    rounding, first, second = graph.steps
    assert operator_name(rounding) == "group[addcmul,floor,to_copy,encode]"
    assert (first.target.op.dtype, first.target.epilogue) == ("codes", ("relu",))
    assert root(operand(second)) is first and tensor_of(first).dtype == STORAGE_DTYPE
    assert len(traced.steps(rounding_epilogues=False)) == 4


def test_a_factor_joins_the_scales():
    model = Lambda(lambda self, x: self.layer(x) * self.gain * 0.5, layer=nn.Linear(16, 8), gain=randn(8))
    traced = calibrated(model, x := randn(32, 16))
    assert traced.steps()[1:] == ["int8_linear"]
    assert traced.steps(fold_gains=False)[1:] == ["int8_linear", "group[mul]"]
    assert change(traced.run(traced.graph())[0], model(x)) < 1e-5


def test_attention_between_int8_layers_reads_bfloat16_and_writes_codes(text_model):
    graph = text_model.graph()
    attention = next(step for step in graph.steps if "attention" in operator_name(step))
    assert operator_name(attention).endswith("addcmul,floor,to_copy,encode]")
    assert [tensor_of(source).dtype for source in attention.args[:3]] == [torch.bfloat16] * 3
    merged = layers(graph)[0]
    assert [len(part.unbiased) for part in merged.parts] == [0, 32, 0]
    assert layers(text_model.graph(narrow_attention=False))[0].op.dtype == "float32"


def test_a_norm_rounds_its_own_result(text_model):
    norms = [name for name in text_model.steps() if "native_layer_norm" in name]
    assert len(norms) == 5 and all(name.endswith("encode]") for name in norms[:4])


def test_a_shortcut_is_stored_in_bfloat16(image_model):
    def residual_dtypes(**knobs):
        return [layer.op.residual_dtype for layer in layers(image_model.graph(**knobs)) if layer.op.residual_dtype]

    assert residual_dtypes() == ["bfloat16", "codes"]
    assert residual_dtypes(narrow_shortcuts=False) == ["float32", "codes"]


def test_a_max_pool_reads_and_writes_codes(image_model):
    assert [name for name in image_model.steps() if "max_pool" in name] == [
        "group[decode,max_pool2d_with_indices,encode]"
    ]


@pytest.mark.parametrize("name", ["text_model", "image_model"])
@pytest.mark.parametrize("knob", ["narrow_early", "fold_batch_norms", "residual_epilogues", "rounding_epilogues"])
def test_a_knob_changes_results_only_by_rounding(request, name, knob):
    traced = request.getfixturevalue(name)
    assert change(traced.run(traced.graph(**{knob: False}))[0], traced.run(traced.graph())[0]) < 0.02
