"""The plans of tiny graphs, and the steps of whole blocks of common models."""

import dataclasses

import pytest
import torch
from graphs import Lambda, TracedModel, planned
from language_models import tiny
from small_networks import bert, resnet
from torch import nn, randn
from torch.testing import assert_close

from tilewright.graph.facts import module_of
from tilewright.graph.printing import operator_name
from tilewright.models.saving.generation import Generation
from tilewright.ops.aten import caches
from tilewright.runtime.plan.plan import KernelStep, OperandStorage, OperatorStep
from tilewright.runtime.plan.sizes import SizeEvaluator
from tilewright.search_space.graph_knobs import GraphKnobs


@pytest.fixture(scope="module")
def text_model():
    torch.manual_seed(0)
    model, tokens = bert()
    return TracedModel(model, tokens()["input_ids"])


@pytest.fixture(scope="module")
def image_model():
    torch.manual_seed(0)
    model, images = resnet()
    return TracedModel(model, **images(2))


@pytest.fixture(scope="module")
def decoding_step():
    torch.manual_seed(0)
    with torch.no_grad():
        return Generation(tiny(num_hidden_layers=1), None).entry_points["step"].graphs[0].graph


def steps_in(graph, module):
    return [operator_name(step) for step in graph.steps if module_of(step).startswith(module)]


def chain(count):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(count)))
    return TracedModel(model, randn(4, 16), free=[(0, 0)]).graph()


def test_a_bert_block_is_seven_kernels(text_model):
    assert steps_in(text_model.graph(), "encoder.layer.1") == [
        "linear[bias]",
        "group[scaled_dot_product_flash_attention_for_cpu]",
        "linear[bias,residual]",
        "group[native_layer_norm]",
        "linear[bias,gelu]",
        "linear[bias,residual]",
        "group[native_layer_norm]",
    ]


def test_a_resnet_block_is_three_kernels(image_model):
    assert steps_in(image_model.graph(), "resnet.encoder.stages.0.layers.1") == [
        "conv2d[bias,batch_norm,relu]",
        "conv2d[bias,batch_norm,relu]",
        "conv2d[bias,batch_norm,residual,relu]",
    ]


def test_a_llama_block_is_eleven_kernels(decoding_step):
    assert steps_in(decoding_step, "model.layers.0") == [
        "group[pow,mean,add,rsqrt,mul]",
        "linear",
        "group[mul,neg,cat,add]",
        "group[mul,neg,cat,add,clone]",
        "group[clone]",
        "group[cached_attention]",
        "linear[residual]",
        "group[pow,mean,add,rsqrt,mul]",
        "linear",
        "group[silu,mul]",
        "linear[residual]",
    ]


@pytest.mark.parametrize("name", ["text_model", "image_model"])
def test_the_plainest_knobs_give_the_same_results(request, name):
    traced = request.getfixturevalue(name)
    switches = {field.name: False for field in dataclasses.fields(GraphKnobs) if field.default is True}
    plainest, default = traced.graph(**switches, max_group_nodes=1), traced.graph()
    assert len(plainest.steps) > len(default.steps)
    assert_close(traced.run(plainest), traced.run(default))


def test_kernels_store_new_tokens_straight_into_the_cache(decoding_step):
    lowered = planned(decoding_step, embed_weights=True)
    assert len(decoding_step.calls_of(caches.write)) == 2
    assert all(isinstance(step, KernelStep) for step in lowered.plan.steps)
    cache = next(position for position, entry in enumerate(decoding_step.inputs) if entry.name.startswith("cache"))
    results = [step.operands[-1] for step in lowered.plan.steps]
    assert sum((result.storage, result.index) == (OperandStorage.OBJECT, cache) for result in results) == 2


def test_tokens_that_torch_computes_are_copied_into_the_cache(decoding_step):
    values = list(map(operator_name, decoding_step.steps)).index("group[clone]")
    operators = planned(decoding_step, in_torch=[values]).operators
    assert [node.target for node in operators].count(caches.write) == 1


def test_a_chain_of_layers_takes_turns_in_two_slots():
    plan = planned(chain(6)).plan
    numbers = SizeEvaluator(plan.sizes).evaluate([10])
    *inner, last = [step.operands[-1] for step in plan.steps]
    tensor_bytes = 10 * 16 * 4
    assert [(result.storage, numbers[result.index]) for result in inner] == [
        (OperandStorage.ARENA, offset) for offset in (0, tensor_bytes, 0, tensor_bytes, 0)
    ]
    assert numbers[plan.arena] == 2 * tensor_bytes
    assert last.storage is OperandStorage.OBJECT  # the caller's result never lies in the arena


def test_a_slot_is_kept_until_its_last_reader():
    def forward(self, x):
        early = self.a(x)
        return self.d(self.c(self.b(early))) + early

    model = Lambda(forward, **{name: nn.Linear(16, 16) for name in "abcd"})
    steps = planned(TracedModel(model, randn(4, 16)).graph()).plan.steps
    assert len({step.operands[-1].index for step in steps[:3]}) == 3


def test_what_torch_reads_is_not_in_the_arena():
    first, second, third = planned(chain(3), in_torch=[1]).plan.steps
    assert (type(first), type(second), type(third)) == (KernelStep, OperatorStep, KernelStep)
    assert first.operands[-1].storage is OperandStorage.OBJECT


def test_torch_runs_ahead_of_the_kernels_that_it_does_not_need():
    model = Lambda(lambda self, x: (self.a(x), x.sin(), self.b(x.cos())), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    plan = planned(TracedModel(model, randn(4, 8)).graph(), in_torch=[1]).plan
    assert [type(step) for step in plan.steps if step.timer >= 0] == [OperatorStep, KernelStep, KernelStep, KernelStep]


def test_a_plan_refuses_an_empty_batch():
    assert SizeEvaluator(planned(chain(1)).plan.sizes).evaluate([0]) is None


def test_embedded_weights_follow_the_packed_ones():
    model = Lambda(lambda self, x: self.layer(x) * self.gain, layer=nn.Linear(8, 8), gain=randn(8))
    graph = TracedModel(model, randn(4, 8)).graph()
    lowered = planned(graph, embed_weights=True)
    assert lowered.embedded == [graph.position_of("gain")]
    constants = (OperandStorage.PACKED, OperandStorage.CONSTANT)
    operands = [operand for step in lowered.plan.steps for operand in step.operands if operand.storage in constants]
    assert [(operand.storage, operand.index) for operand in operands] == [
        (OperandStorage.PACKED, 0),
        (OperandStorage.PACKED, 1),
        (OperandStorage.CONSTANT, 2),
    ]
