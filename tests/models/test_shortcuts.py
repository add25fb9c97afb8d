"""A call like an earlier one skips Dynamo, and must still follow everything that Dynamo's guards would notice."""

import collections
import contextlib
import gc
import random
import sys
import threading
import types
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import tilewright as tw
from tilewright.dynamo.shortcuts import Shortcuts
from tilewright.graph.weights.snapshots import Snapshot, layout_addresses, write_addresses

FACTOR = 2.0
UNRELATED = 0
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def through_dynamo(monkeypatch):
    """A list that grows with each call that takes no shortcut."""
    calls, record = [], Shortcuts.record
    monkeypatch.setattr(Shortcuts, "record", lambda *arguments: calls.append(None) or record(*arguments))
    return calls


def settle(fast, through_dynamo, *args, **kwargs):
    """Call the model until it takes its shortcut."""
    for _ in range(40):
        through_dynamo.clear()
        result = fast(*args, **kwargs)
        if not through_dynamo:
            return result
    pytest.fail("no call took a shortcut")


class Slotted:
    __slots__ = ("value",)


def scaled(x, by=3.0, *, shift=0.0):
    return x * by + shift


class Knobs(nn.Module):
    """Its result depends on one of each kind of thing that a guard reads."""

    shared = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
        self.steps = nn.Sequential(collections.OrderedDict(relu=nn.ReLU(), sigmoid=nn.Sigmoid()))
        self.numbers, self.table, self.flags = [1.0, [2.0]], {"a": 1.0}, {"on"}
        self.ordered = collections.OrderedDict(a=1.0, b=2.0)
        self.options, self.slotted, self.local = (
            types.SimpleNamespace(scale=1.0, optional=1),
            Slotted(),
            threading.local(),
        )
        self.slotted.value = self.local.value = cell = 1.0
        self.closure = lambda x: x * cell

    @property
    def optional(self):
        return self.options.optional

    def forward(self, x, extra=1.0):
        y = self.steps(self.norm(self.linear(x)))
        for value in self.ordered.values():
            y = y * 2 + value
        y = scaled(self.closure(y)) * FACTOR * self.shared * self.options.scale * self.slotted.value * self.local.value
        y = y * self.numbers[0] * self.numbers[1][0] * self.table["a"] * extra + getattr(self, "late", 0.0)
        y = y + 8 * hasattr(self, "optional")
        return y + ("on" in self.flags) + 2 * self.training + 4 * self.linear.weight.requires_grad


CHANGES = {
    "attribute": lambda m, patch: setattr(m.norm, "eps", 0.5),
    "new attribute": lambda m, patch: setattr(m, "late", 3.0),
    "new buffer": lambda m, patch: m.register_buffer("late", torch.ones(8)),
    "class attribute": lambda m, patch: patch.setattr(Knobs, "shared", 3.0),
    "class": lambda m, patch: setattr(m.steps.relu, "__class__", nn.Tanh),
    "dictionary of attributes": lambda m, patch: setattr(m.norm, "__dict__", vars(m.norm) | {"eps": 0.5}),
    "global": lambda m, patch: patch.setattr(sys.modules[__name__], "FACTOR", 3.0),
    "default": lambda m, patch: patch.setattr(scaled, "__defaults__", (5.0,)),
    "keyword default": lambda m, patch: patch.setitem(scaled.__kwdefaults__, "shift", 5.0),
    "default of forward": lambda m, patch: patch.setattr(Knobs.forward, "__defaults__", (5.0,)),
    "closure": lambda m, patch: setattr(m.closure.__closure__[0], "cell_contents", 3.0),
    "nested list": lambda m, patch: m.numbers[1].insert(0, 5.0),
    "dictionary": lambda m, patch: m.table.update(a=3.0),
    "order": lambda m, patch: m.ordered.update(a=m.ordered.pop("a")),
    "set": lambda m, patch: m.flags.clear(),
    "namespace": lambda m, patch: setattr(m.options, "scale", 3.0),
    "property": lambda m, patch: delattr(m.options, "optional"),
    "slot": lambda m, patch: setattr(m.slotted, "value", 3.0),
    "thread-local": lambda m, patch: setattr(m.local, "value", 3.0),
    "hook": lambda m, patch: m.linear.register_forward_hook(lambda _, __, y: y.flip(-1)),
    "mode": lambda m, patch: m.train(),
    "submodule": lambda m, patch: m.steps.append(nn.Tanh()),
    "requires_grad": lambda m, patch: m.requires_grad_(False),
    "parameter": lambda m, patch: setattr(m.linear, "weight", nn.Parameter(torch.randn(8, 8))),
    "packed weight": lambda m, patch: m.linear.weight.data.neg_(),
    "packed weight's storage": lambda m, patch: setattr(m.linear.weight, "data", torch.randn(8, 8)),
    "packed weight's strides": lambda m, patch: setattr(m.linear.weight, "data", m.linear.weight.data.T),
    "unpacked weight's storage": lambda m, patch: setattr(m.norm.weight, "data", torch.randn(8)),
    "forward": lambda m, patch: setattr(m, "forward", torch.cos),
    "forward of the class": lambda m, patch: patch.setattr(Knobs, "forward", lambda _, x: x.cos()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_followed(untuned, through_dynamo, monkeypatch, change):
    model, x = Knobs().eval(), torch.randn(4, 8)
    fast = untuned(model)
    before = settle(fast, through_dynamo, x)
    assert_close(before, model(x))
    CHANGES[change](model, monkeypatch)
    assert not torch.allclose(before, model(x))
    for _ in range(4):
        assert_close(fast(x), model(x))


def test_a_change_that_is_undone_or_unrelated_keeps_the_shortcut(untuned, through_dynamo, monkeypatch):
    model, x = Knobs().eval(), torch.randn(4, 8)
    settle(fast := untuned(model), through_dynamo, x)
    monkeypatch.setattr(sys.modules[__name__], "UNRELATED", 1)
    model.train().eval()
    model.linear.register_forward_hook(print).remove()
    assert_close(fast(x + 1), model(x + 1))
    assert not through_dynamo


@pytest.mark.filterwarnings("ignore:no tuned kernel ran")
def test_other_arguments_and_settings_go_through_dynamo(untuned, through_dynamo):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(8, 8)
    settle(fast := untuned(model), through_dynamo, x)
    for other in (x.T, x[:4], torch.randn(9, 8)[1:]):
        assert_close(fast(other), model(other))
        assert through_dynamo.pop() is None
    for context in (lambda: torch.autocast("cpu"), lambda: torch.compiler.set_stance("force_eager"), torch.enable_grad):
        settle(fast, through_dynamo, x)
        with context():
            result, expected = fast(x), model(x)
        assert through_dynamo
        assert (result.dtype, result.requires_grad) == (expected.dtype, expected.requires_grad)


def test_constant_arguments_and_shared_tensors_are_told_apart(untuned, through_dynamo):
    def function(x, y, scale):
        return (x - 2 * y) * scale

    x, y = torch.randn(2, 4, 8).unbind()
    fast, x, y = untuned(function), x.clone(), y.clone()
    for arguments in [(x, x, 2)] * 4 + [(x, y, 2)] * 4 + [(y, x, 2), (x, x, 2), (x, y, 3)]:
        assert_close(fast(*arguments), function(*arguments))
    assert_close(settle(fast, through_dynamo, y, x, 2), function(y, x, 2))


class Effects(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.linear, self.effect, self.log, self.last = nn.Linear(8, 8), effect, [], None
        self.register_buffer("total", torch.zeros(4, 8))

    def forward(self, x):
        y = self.linear(x)
        if self.effect == "appends":
            self.log.append(1)
        elif self.effect == "keeps its result":
            self.last = y
        elif self.effect == "keeps its argument":
            self.last = x
        elif self.effect == "updates a buffer":
            self.total += y
        elif self.effect == "breaks":
            torch._dynamo.graph_break()
            y = y + 1
        elif self.effect == "draws":
            y = y + random.random()
        return (y, self.log) if self.effect == "returns its list" else (y,)


@pytest.mark.parametrize(
    "effect",
    ["appends", "keeps its result", "keeps its argument", "updates a buffer", "breaks", "draws", "returns its list"],
)
def test_a_call_that_does_more_than_its_graph_takes_no_shortcut(untuned, through_dynamo, effect):
    model, x = Effects(effect), torch.randn(4, 8)
    fast = untuned(model)
    for _ in range(5):
        fast(x)
    result = fast(other := torch.randn(4, 8))
    assert len(through_dynamo) == 6
    assert effect != "keeps its argument" or model.last is other
    assert effect != "returns its list" or result[1] is model.log


@pytest.mark.parametrize("stores", [False, True])
def test_a_value_that_is_only_passed_on_is_followed(untuned, through_dynamo, stores):
    def function(x):
        if stores:
            log["request"] = local.request
        return x.cos(), None if stores else local.request

    local, log, x = threading.local(), {}, torch.randn(4, 8)
    local.request = "first"
    settle(fast := untuned(function), through_dynamo, x)
    local.request = "second"
    returned = fast(x)[1]
    assert (log["request"] if stores else returned) == "second"


def test_a_number_that_is_read_from_a_tensor_is_no_constant(untuned):
    fast = untuned(lambda x: (x.cos(), x.sum().item()))
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for x in torch.randn(6, 4, 8):
            assert fast(x.clone())[1] == pytest.approx(x.sum().item(), abs=1e-4)


def test_an_argument_that_is_marked_as_static_may_be_replaced(untuned):
    fast, x = untuned(lambda x, weight: nn.functional.linear(x, weight)), torch.randn(4, 8)
    first, second = torch.randn(8, 8), torch.randn(8, 8)
    for weight in [first] * 4 + [second]:
        torch._dynamo.mark_static_address(weight, guard=False)
        torch._dynamo.mark_static(weight)
        assert_close(fast(x, weight), x @ weight.T)


def test_a_reset_of_dynamo_ends_the_shortcuts(untuned, through_dynamo, monkeypatch):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.SiLU()), torch.randn(4, 8)
    settle(fast := untuned(model), through_dynamo, x)
    monkeypatch.setattr(torch._C._nn, "silu", torch.cos)  # Dynamo has no guard on this
    torch.compiler.reset()
    assert_close(fast(x), model(x))
    assert_close(settle(fast, through_dynamo, x), model(x))


def test_a_model_that_changes_now_and_then_keeps_getting_shortcuts(untuned, through_dynamo):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    fast = untuned(model)
    for _ in range(6):
        model[0].weight = nn.Parameter(torch.randn(8, 8))
        assert_close(settle(fast, through_dynamo, x), model(x))
        for _ in range(100):
            fast(x)


def test_results_have_eagers_form_and_are_new(untuned, through_dynamo):
    def function(x):
        y = x.cos()
        output = transformers.modeling_outputs.BaseModelOutput(last_hidden_state=y, attentions=(x.sin(),))
        return {"pair": Pair(y, None), "list": [x + 1, 3], "output": output}

    x, fast = torch.randn(4, 8), untuned(function)
    first, second, expected = settle(fast, through_dynamo, x), fast(x), function(x)
    assert_close(first, expected)
    assert [type(part) for part in first.values()] == [type(part) for part in expected.values()]
    assert first["output"].last_hidden_state is first["output"][0] is first["pair"].first
    assert first["output"].hidden_states is None
    assert first["list"] is not second["list"]
    assert first["list"][0].data_ptr() != second["list"][0].data_ptr()


def test_a_transformer_runs_natively_and_reports_a_bad_index(untuned, through_dynamo):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).eval()
    inputs = {"input_ids": torch.randint(20, (1, 6)), "attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0]])}
    fast = untuned(model)
    assert_close(settle(fast, through_dynamo, **inputs), model(**inputs))
    assert not tw.explain(fast).fallback
    with pytest.raises(IndexError):
        fast(**inputs | {"input_ids": inputs["input_ids"] + 20})
    model.config.output_hidden_states = True
    assert len(fast(**inputs).hidden_states) == 2


class ResizedTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Parameter(torch.randn(600, 512)), nn.Linear(8, 8)

    def forward(self, x):
        rows = self.table.softmax(0)[: x.shape[0], :8].cumsum(0)
        return self.linear(self.linear(x) + rows * (3 / x.shape[0]))


def test_what_depends_only_on_weights_and_sizes_is_computed_once(untuned, through_dynamo):
    def softmax_calls():
        return sum(step.calls for step in tw.explain(fast).tuned if "softmax" in step.operator)

    fast = untuned(model := ResizedTable())
    for rows in (4, 6, 4):
        x = torch.randn(rows, 8)
        settle(fast, through_dynamo, x)
        before = softmax_calls()
        assert_close(fast(x + 1), model(x + 1))
        assert softmax_calls() == before > 0
    for _ in range(10):
        model.table.data[:4].add_(1)
        for _ in range(2):
            assert_close(fast(x), model(x))


@pytest.mark.parametrize("next_call", [torch.no_grad, torch.enable_grad])
def test_a_shortcut_keeps_no_argument_and_no_replaced_weight(untuned, through_dynamo, next_call):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    settle(fast := untuned(model), through_dynamo, x)
    argument, weight = weakref.ref(x), weakref.ref(model[0].weight)
    model[0].weight, x = nn.Parameter(torch.randn(8, 8)), torch.randn(4, 8)
    with next_call():
        fast(x)
    gc.collect()
    assert (argument(), weight()) == (None, None)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [torch.Tensor.t_, lambda x: x.data.zero_(), lambda x: setattr(x, "data", x.double()), lambda x: x.set_(x.clone())],
)
def test_a_snapshot_sees_each_change_to_a_tensor(mode, change):
    with mode():
        torch._lazy_clone(tensor := torch.ones(2, 3))
        snapshot = Snapshot(layout_addresses([tensor]) + write_addresses([tensor]))
        assert (tensor + 1).sum() == 12
        assert snapshot.is_unchanged()
        change(tensor)
        assert not snapshot.is_unchanged()


def test_a_snapshot_sees_a_counted_write():
    snapshot = Snapshot(write_addresses([tensor := torch.ones(2)]))
    tensor.add_(1)
    assert not snapshot.is_unchanged()
