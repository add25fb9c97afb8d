"""Each pass on a tiny float graph. The tests name the steps that must result, so a lost fusion fails."""

import math

import pytest
import torch
import torch.nn.functional as F
from graphs import Lambda, TracedModel, layers
from small_networks import with_statistics
from torch import nn, randn
from torch.testing import assert_close

from tilewright.graph.facts import tensor_of
from tilewright.graph.fake_tensors import is_size, operand, root
from tilewright.graph.lowering.operators import step_operator
from tilewright.graph.printing import graph_lines, operator_name


def traced_like_eager(model, *inputs, free=()):
    """Capture the model, and check that the rewritten graph gives eager's values and strides."""
    traced = TracedModel(model, *inputs, free=free)
    expected = model(*inputs)
    results = traced.run(traced.graph())
    assert_close(results, list(expected) if isinstance(expected, tuple) else [expected], check_stride=True)
    return traced


def test_the_passes_leave_the_captured_graph_as_it_was():
    traced = TracedModel(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), randn(4, 8))
    before = graph_lines(traced.captured.traced)
    assert traced.steps() == ["linear[bias,relu]"]
    assert graph_lines(traced.captured.traced) == before


def test_repeated_calls_and_idle_copies_are_removed():
    traced = traced_like_eager(lambda x: x.clone().sin() * x.sin(), randn(4, 8))
    assert traced.steps("canonicalize") == ["aten.sin", "aten.mul.Tensor"]


def test_returned_tensors_are_not_made_one():
    traced = TracedModel(lambda x: (x.sin(), x.sin()), randn(4, 8))
    assert traced.steps("canonicalize") == ["aten.sin", "aten.sin"]


def test_attention_reads_grouped_heads_without_their_copies():
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(2, 2, 3, 5, 8).reshape(2, 6, 5, 8) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    traced = traced_like_eager(attend, randn(2, 6, 5, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8))
    assert traced.steps() == ["group[scaled_dot_product_flash_attention_for_cpu]"]


@pytest.mark.parametrize(
    ("formula", "steps"),
    [
        (lambda x: x * torch.sigmoid(x), ["linear[bias,silu]"]),
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), ["linear[bias,gelu]"]),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), ["linear[bias,gelu_tanh]"]),
        (lambda x: x * torch.sigmoid(1.702 * x), ["linear[bias]", "group[mul,sigmoid]"]),
    ],
)
def test_only_a_true_gelu_or_silu_is_named(formula, steps):
    model = Lambda(lambda self, x: formula(self.layer(x)), layer=nn.Linear(8, 8))
    assert traced_like_eager(model, randn(4, 8)).steps() == steps


def test_a_cast_moves_into_the_kernel_that_computes_its_tensor():
    def forward(self, x):
        return self.layer(x.sin().view(8, 4).to(torch.bfloat16))

    traced = traced_like_eager(Lambda(forward, layer=nn.Linear(4, 4, dtype=torch.bfloat16)), randn(4, 8))
    assert traced.steps() == ["group[sin,to_copy]", "linear[bias]"]
    assert traced.steps(narrow_early=False) == ["group[sin]", "group[to_copy]", "linear[bias]"]


def test_only_a_product_with_a_weight_is_a_layer():
    model = Lambda(lambda self, x, y: (x @ self.weight, x @ y), weight=randn(8, 6))
    traced = traced_like_eager(model, randn(4, 8), randn(8, 6))
    assert traced.steps() == ["linear", "group[mm]"]
    (layer,) = layers(traced.graph())
    assert (layer.op.n, layer.op.k) == (6, 8)
    assert traced.captured.traced.inputs[layer.parts[0].weight.position].name == "weight"


def test_a_vector_that_is_added_to_a_product_becomes_its_bias():
    model = Lambda(lambda self, x: (x @ self.weight + self.vector).relu(), weight=randn(8, 6), vector=randn(6))
    traced = traced_like_eager(model, randn(2, 4, 8))
    assert traced.steps() == ["linear[bias,relu]"]
    assert traced.steps(fold_biases=False) == ["linear", "group[add,relu]"]


def test_a_batch_norm_is_folded_into_its_convolution():
    model = with_statistics(nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU6()))
    traced = traced_like_eager(model, randn(2, 3, 6, 6))
    assert traced.steps("fuse_epilogues") == ["conv2d[bias,batch_norm,relu6]"]
    assert traced.steps("fuse_epilogues", fold_batch_norms=False)[0] == "conv2d"


def test_projections_of_one_input_are_merged():
    def forward(self, x):
        return self.q(x) * self.k(x) + self.v(x)

    model = Lambda(forward, q=nn.Linear(8, 6), k=nn.Linear(8, 6, bias=False), v=nn.Linear(8, 6))
    traced = traced_like_eager(model, randn(2, 4, 8), free=[(0, 0), (0, 1)])
    assert traced.steps() == ["linear[bias]", "group[mul,add]"]
    (merged,) = layers(traced.graph())
    assert (merged.width, [bool(part.bias) for part in merged.parts]) == (18, [True, False, True])
    assert len(layers(traced.graph(merge_projections=False))) == 3


def test_a_merged_projection_that_is_returned_gets_memory_of_its_own():
    model = Lambda(lambda self, x: (self.q(x), self.k(x).sin()), q=nn.Linear(8, 6), k=nn.Linear(8, 6))
    assert traced_like_eager(model, randn(4, 8)).steps() == ["linear[bias]", "group[clone]", "group[sin]"]


@pytest.mark.parametrize(
    ("forward", "steps"),
    [
        (lambda self, x: (self.layer(x) + x).relu(), ["linear[bias,residual,relu]"]),
        (lambda self, x: x + F.hardswish(self.layer(x)), ["linear[bias,hardswish,residual]"]),
        (lambda self, x: self.layer(x) + x[:1], ["linear[bias]", "group[add]"]),  # a residual is not broadcast
        (lambda self, x: (y := self.layer(x)).relu() * y, ["linear[bias]", "group[relu,mul]"]),  # y is needed too
    ],
)
def test_epilogues(forward, steps):
    assert traced_like_eager(Lambda(forward, layer=nn.Linear(8, 8)), randn(2, 4, 8)).steps() == steps


def test_each_kind_of_epilogue_has_its_knob():
    traced = TracedModel(Lambda(lambda self, x: (self.layer(x) + x).relu(), layer=nn.Linear(8, 8)), randn(4, 8))
    assert traced.steps(activation_epilogues=False) == ["linear[bias,residual]", "group[relu]"]
    assert traced.steps(residual_epilogues=False) == ["linear[bias]", "group[add,relu]"]


def test_images_stay_channels_last_between_convolutions():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1))
    graph = traced_like_eager(model, randn(2, 3, 8, 8)).graph()
    assert list(map(operator_name, graph.steps)) == [
        *("group[clone]", "conv2d[bias]", "group[tanh]", "group[max_pool2d_with_indices]", "conv2d[bias]"),
        "group[clone]",
    ]
    for step in graph.steps[1:]:
        assert tensor_of(operand(step)).is_contiguous(memory_format=torch.channels_last)


def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def test_a_norm_is_one_group():
    traced = traced_like_eager(rms_norm, randn(4, 8), randn(8))
    assert traced.steps() == ["group[pow,mean,add,rsqrt,mul]"]
    assert traced.steps(max_group_nodes=3) == ["group[pow,mean,add]", "group[rsqrt,mul]"]
    assert traced.steps(max_group_operands=2) == ["group[pow,mean,add,rsqrt,mul]", "group[mul]"]


def test_a_group_ends_where_something_outside_it_reads_from_it():
    model = Lambda(lambda self, x: (y := x.sin()) * self.layer(y), layer=nn.Linear(8, 8))
    assert traced_like_eager(model, randn(4, 8)).steps() == ["group[sin]", "linear[bias]", "group[mul]"]


def test_a_group_with_two_results_runs_before_the_copies_that_restore_their_layouts():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2, return_indices=True))
    steps = traced_like_eager(model, randn(2, 3, 8, 8)).steps()
    assert steps[2:] == ["group[max_pool2d_with_indices]", "group[clone]", "group[clone]"]


def test_a_size_is_an_operand_of_its_group():
    traced = traced_like_eager(lambda x: x + torch.arange(x.shape[1]), randn(2, 5), free=[(0, 1)])
    graph = traced.graph()
    arange = graph.steps[0]
    assert operator_name(arange) == "group[arange]" and is_size(operand(arange))
    assert root(operand(graph.steps[1], 1)).args[0] is arange
    longer = randn(2, 9)
    assert_close(traced.run(graph, [longer]), [longer + torch.arange(9)])
    # Stored records of this group have these fields, so they must not change.
    fields = step_operator(arange).at([(5,)]).to_dict()
    assert (fields["digest"], fields["inputs"], fields["layouts"]) == ("49bf4368153b6360", "uint8[s0]", "(0) > (0)")
