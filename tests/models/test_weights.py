"""Packed weights are never stale, nor another instance's."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.graph.weights import packing


def network():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))


def follows(fast, model, shape=(4, 32)):
    assert_close(fast(x := randn(shape)), model(x), atol=1e-4, rtol=1e-4)


def replace_twice(model):
    for _ in range(2):  # the second may get the first weight's address
        model[0].weight.data = randn(32, 32)


CHANGES = [
    lambda model: model.load_state_dict(network().state_dict()),
    lambda model: model.load_state_dict(network().state_dict(), assign=True),
    lambda model: model[0].weight.mul_(2),
    lambda model: model[2].bias.add_(1),
    lambda model: model[2].weight[3].zero_(),
    lambda model: setattr(model[0].weight, "data", model[0].weight.data.T),
    lambda model: setattr(model[0], "weight", nn.Parameter(randn(32, 32))),
    lambda model: model[0].weight.data.add_(1),
    lambda model: model[2].bias.data.copy_(randn(32)),
    lambda model: model[2].weight.data[5, 7].fill_(50),
    lambda model: model[2].weight.detach().numpy().fill(0.5),
    replace_twice,
]


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_output_follows_the_weights(untuned, mode, release):
    with mode():
        fast = untuned(model := network(), release_weights=release)
        follows(fast, model)
        assert tw.explain(fast).tuned and not tw.explain(fast).fallback
        for change in CHANGES:
            change(model)
            follows(fast, model)


def test_the_back_end_follows_inference_tensors(untuned):
    with torch.inference_mode():
        follows(fast := torch.compile(model := network(), backend="tilewright"), model)
        model[0].weight.mul_(2)
        follows(fast, model)
        assert tw.explain(fast).tuned and not tw.explain(fast).fallback


def test_instances_share_a_graph_but_not_their_weights(untuned):
    models = [network() for _ in range(3)]
    compiled = [torch.compile(model, backend="tilewright") for model in models]
    for fast, model in [*zip(compiled, models, strict=True)] * 2:
        follows(fast, model)
        assert tw.explain(fast).tuned


def test_a_copy_runs_on_its_own_weights(untuned):
    fast = untuned(model := network())
    follows(fast, model)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        twin[0].weight.zero_()
        assert_close(twin(randn(2, 32))[0], twin[2](twin[0].bias.relu()))
    follows(fast, model)


def test_running_statistics_are_followed(untuned):
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16)).eval()
    follows(fast := untuned(model), model, (1, 3, 8, 8))
    model.train()(randn(4, 3, 8, 8) * 9 + 5)
    follows(fast, model.eval(), (1, 3, 8, 8))


def test_tied_weights_are_packed_once_and_freed_with_the_model(untuned):
    gc.collect()
    before, model = len(packing._packed_weights), network()
    model[2].weight = model[0].weight
    fast = untuned(model)
    for rows in (4, 1):  # two graphs
        follows(fast, model, (rows, 32))
    assert len(packing._packed_weights) == before + 1
    del model, fast
    torch._dynamo.reset()
    gc.collect()
    assert len(packing._packed_weights) == before


def resident():
    with open("/proc/self/statm") as file:  # noqa: PTH123
        return int(file.read().split()[1]) * 4096


def test_released_weights_leave_memory_and_the_model_whole(untuned):
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(3)))
    expected, total = model(x := randn(2, 4096)), model[1].weight.sum()
    fast, before = untuned(model, release_weights=True), resident()
    assert_close(fast(x), expected)
    assert resident() - before < 100e6  # the weights have 200 MB
    assert_close((model(x), model.state_dict()["1.weight"].sum()), (expected, total))


def test_the_twin_follows_later_attributes_and_hooks(in_torch):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.scale = nn.Linear(16, 16), 2.0

        def forward(self, x):
            return nn.functional.dropout(self.layer(x), 0.5, self.training) * self.scale

    model, x = Scaled(), torch.randn(4, 16)
    fast = in_torch(model)
    model.eval().scale = 3.0
    torch.testing.assert_close(fast(x), model(x))
    model.layer.register_forward_hook(lambda _, __, y: y + 1)
    torch.testing.assert_close(fast(x), model(x))
