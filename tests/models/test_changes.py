"""A compiled model follows what changes after its first call, and its calls leave nothing behind."""

import contextvars
import copy
import gc
import pickle
import sys
import tracemalloc
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd
from torch.testing import assert_close

import tilewright as tw
from tilewright.runtime.code import Code


def network():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))


def follows(fast, model, shape=(4, 32)):
    assert_close(fast(x := randn(shape)), model(x), atol=1e-4, rtol=1e-4)


class ThroughData(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(weight.grad)
            weight.grad = None


def functional_sgd(weights, gradients):
    options = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
    sgd(weights, gradients, [None] * len(weights), fused=True, lr=0.1, **options)


def functional_adamw(weights, gradients):
    moments, steps = ([torch.zeros_like(w) for w in weights] for _ in range(2)), [torch.ones(()) for _ in weights]
    options = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0, "eps": 1e-8, "amsgrad": False, "maximize": False}
    adamw(weights, gradients, *moments, [], steps, fused=True, lr=torch.tensor(0.1), **options)


def one_element(weights, _):
    gradient = torch.zeros_like(weights[2])
    gradient[17, 5] = 100
    functional_sgd([weights[2].data], [gradient])


STEPS = [
    *(
        lambda weights, _, kind=kind: kind(weights, lr=0.1, fused=True).step()
        for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)
    ),
    lambda weights, _: torch.optim.AdamW(weights, lr=0.1, foreach=True).step(),
    lambda weights, _: ThroughData(weights).step(),
    lambda weights, gradients: functional_sgd(weights[1::2], gradients[1::2]),  # the biases alone
    functional_adamw,
    torch.inference_mode()(functional_sgd),
    one_element,
]


@pytest.mark.parametrize("way", ["compile", "released", "back end"])
def test_the_output_follows_each_kind_of_optimiser(untuned, way):
    model = network()
    if way == "back end":
        fast = torch.compile(model, backend="tilewright")
    else:
        fast = untuned(model, release_weights=way == "released")
    follows(fast, model)
    for step in STEPS:
        before = copy.deepcopy(model.state_dict())
        for weight in (weights := list(model.parameters())):
            weight.grad = randn(weight.shape)
        step(weights, [weight.grad for weight in weights])
        assert not all(map(torch.equal, before.values(), weights))
        follows(fast, model)
    assert tw.explain(fast).tuned and not tw.explain(fast).fallback


def test_a_step_on_a_flat_buffer_reaches_the_weights_that_view_it(untuned):
    model = network()
    flat = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(flat, model.parameters())
    follows(fast := untuned(model), model)
    functional_sgd([flat], [randn(flat.shape)])
    follows(fast, model)


def test_only_the_stepped_weights_are_packed_again(untuned, monkeypatch):
    model, other, packed = network(), network(), []
    follows(fast := untuned(model), model)
    monkeypatch.setattr(Code, "pack", lambda *args, pack=Code.pack: packed.append(1) or pack(*args))
    model[0].requires_grad_(False)
    for each, count in ((other, 0), (model, 1)):
        each[2].weight.grad = randn(32, 32)
        torch.optim.AdamW(each.parameters(), fused=True, lr=0.1).step()
        follows(fast, model)
        assert len(packed) == count


def test_running_statistics_are_followed_where_they_serve_as_a_bias(untuned):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Linear(32, 32, bias=False), nn.BatchNorm1d(32)

        def forward(self, x):
            return self.layer(x) + self.norm.running_mean

    follows(fast := untuned(model := Shifted()), model)
    model.norm(randn(8, 32) + 5)
    follows(fast, model)


class Recurrent(nn.Module):
    scale = 1

    def __init__(self):
        super().__init__()
        self.h = None

    def forward(self, x):
        self.h = x if self.h is None else self.h + x
        return F.dropout(self.h, 1.0, self.training) * self.scale


@pytest.mark.parametrize("setter", ["original", "twin"])
def test_attributes_are_one_for_both_twins(in_torch, setter):
    fast, x = in_torch(model := Recurrent().eval()), torch.ones(2)
    one, other = (model, fast) if setter == "original" else (fast, model)
    assert [each(x)[0] for each in (fast, fast, model, fast)] == [1, 2, 3, 4] and model.h is fast.h
    one.h = None
    assert other.h is None and fast(x)[0] == 1
    one.scale = 10
    assert fast(x)[0] == 20
    del one.scale
    assert fast(x)[0] == 3
    one.train()
    assert other.training and fast(x)[0] == 0
    other.eval()
    assert fast(x)[0] == 5


def test_a_new_forward_is_followed_unless_it_wraps_the_twin(in_torch):
    fast, x = in_torch(model := nn.Identity()), torch.ones(2)
    assert fast(x)[0] == 1
    model.forward = types.MethodType(lambda _, x: x * 3, model)
    assert fast(x)[0] == 3
    del model.forward
    assert fast(x)[0] == 1
    model.forward = lambda x: fast(x) + 1
    assert (model(x)[0], fast(x)[0]) == (2, 1)
    holder = types.SimpleNamespace(fast=fast)
    model.forward = torch.no_grad()(lambda x: holder.fast(x) + 2)
    assert (model(x)[0], fast(x)[0]) == (3, 1)
    model.forward = fast.forward
    assert (model(x)[0], fast(x)[0]) == (1, 1)


def test_a_twin_is_used_like_its_model(untuned):
    class Registered(nn.Sequential):
        def __init_subclass__(cls):
            raise AssertionError("a twin is no new kind of model")

    fast = untuned(model := Registered(*network()))
    assert isinstance(fast, Registered) and repr(fast) == repr(model) and "forward" not in vars(model)
    assert type(fast[:1]) is Registered and type(fast).forward is Registered.forward
    follows(fast[:1], model[:1])
    for again in (untuned(fast), copy.copy(fast), untuned(nn.Sequential(fast))):
        follows(again, model)
        assert tw.explain(again).tuned
    follows(torch.compile(fast, backend="eager"), model)


def test_a_copy_has_attributes_of_its_own(in_torch):
    fast = in_torch(model := nn.Dropout(1.0).eval())
    for other in (copy.copy(fast), copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert not other.train()(torch.ones(2)).any() and not model.training
        assert tw.explain(other).fallback


def test_a_copy_keeps_a_replaced_forward_and_references_to_the_twin(in_torch):
    fast, x = in_torch(model := nn.Identity()), torch.ones(2)
    model.trainer = types.SimpleNamespace(model=fast)
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), copy.deepcopy(model).trainer.model):
        assert other.trainer.model is other and other is not fast and other(x)[0] == 1
    fast.forward = torch.neg
    assert [other(x)[0] for other in (fast, copy.copy(fast), copy.deepcopy(fast), model)] == [-1, -1, -1, 1]


def test_a_twin_can_be_patched_parametrised_and_replicated(untuned):
    fast = untuned(model := nn.Linear(32, 32))
    with mock.patch.object(fast, "forward", torch.neg):
        assert fast(torch.ones(1)) == -1
    follows(fast, model)
    assert tw.explain(fast).tuned
    nn.utils.parametrizations.weight_norm(fast)
    follows(fast, model)
    assert torch.equal(fast.weight, model.weight)
    nn.utils.parametrize.remove_parametrizations(fast, "weight")
    follows(fast, model)
    assert type(model) is type(fast._replicate_for_data_parallel()) is type(type(fast)(2, 2)) is nn.Linear


def test_calls_leave_nothing_behind(untuned):
    fast, x = untuned(network()), randn(4, 32)

    def held_after(calls):
        for _ in range(calls):
            fast(x)
        gc.collect()
        sys._clear_type_cache()  # it holds up to 4,096 names of attributes
        return tracemalloc.get_traced_memory()[0], len(contextvars.copy_context())

    held_after(3)
    tracemalloc.start()
    try:
        (before, variables), (after, variables_after) = held_after(100), held_after(500)
    finally:
        tracemalloc.stop()
    assert after - before < 500 * 16 and variables_after == variables
