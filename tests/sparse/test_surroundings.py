"""A model with sparse tensors follows the variables around it, wherever its code reads them."""

import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilewright as tw
from tilewright.dynamo.sparse import serving

pytestmark = pytest.mark.filterwarnings("ignore:no tuned kernel ran")

SCALE, CALLS, SEEN = 2.0, 0, []
OPTIONS = types.SimpleNamespace(shift=1.0, unread=0)
TABLE = {"factors": [1.0]}
HEAD = nn.Linear(3, 3)
OFFSET = torch.ones(3)


@torch.no_grad()
def helper(x):
    return x * TABLE["factors"][0] + OPTIONS.shift + OFFSET


class Inner(nn.Module):
    power = 1

    @property
    def scale(self):
        return SCALE

    def forward(self, x):
        return HEAD(helper(x)) ** self.power * self.scale


class Propagate(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.layers = nn.Sequential(last)

    def forward(self, adjacency, x):
        return self.layers(adjacency @ x)


@pytest.fixture
def inputs():
    return torch.eye(4).to_sparse(), torch.randn(4, 3)


@pytest.fixture
def traces(monkeypatch):
    made, capture = [], serving.capture_sparse_call
    monkeypatch.setattr(serving, "capture_sparse_call", lambda *arguments: made.append(None) or capture(*arguments))
    return made


def test_variables_that_inner_code_reads_are_followed(db, inputs, traces, monkeypatch):
    model = Propagate(Inner())
    fast = tw.compile(model, db)
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: monkeypatch.setitem(globals(), "OFFSET", torch.zeros(3)),
        lambda: monkeypatch.setattr(OPTIONS, "shift", -1.0),
        lambda: monkeypatch.setitem(TABLE, "factors", [5.0]),
        lambda: TABLE["factors"].insert(0, 7.0),
        lambda: monkeypatch.setattr(Inner, "power", 2),
        lambda: HEAD.register_parameter("bias", nn.Parameter(torch.ones(3))),
        lambda: monkeypatch.setitem(globals(), "helper", torch.sin),
    ]
    for change in changes:
        change()
        assert_close(fast(*inputs), model(*inputs))
    assert len(traces) == len(changes)
    assert not any("whole graph" in entry.operator for entry in tw.explain(fast).fallback)


def test_what_leaves_the_graph_right_costs_no_trace(db, inputs, traces, monkeypatch):
    fast = tw.compile(model := Propagate(Inner()), db)
    fast(*inputs)
    monkeypatch.setattr(OPTIONS, "unread", 1)
    monkeypatch.setitem(globals(), "SCALE", float("2"))
    HEAD.weight.mul_(2), OFFSET.add_(1)
    assert_close(fast(*inputs), model(*inputs))
    assert len(traces) == 1


def test_a_model_that_sets_globals_does_so_once_in_each_call(db, inputs, monkeypatch):
    class Counting(nn.Module):
        def forward(self, x):
            global CALLS
            CALLS += 1
            SEEN.append(CALLS)
            return x * CALLS

    monkeypatch.setitem(globals(), "CALLS", 0)
    monkeypatch.setitem(globals(), "SEEN", [])
    fast = tw.compile(Propagate(Counting()), db)
    for count in (1, 2, 3):
        assert_close(fast(*inputs), inputs[1] * count)
    assert SEEN == [1, 2, 3]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("as_module", [False, True])
def test_torchscript_that_makes_a_computed_sparse_tensor_dense_runs_as_in_eager(as_module):
    class Densify(torch.nn.Module):
        def forward(self, x):
            return x.to_dense()

    def densify(x):
        return x.to_dense()

    scripted = torch.jit.script(Densify() if as_module else densify)
    matrix = torch.eye(4).to_sparse()
    result = tw.jit(lambda a: scripted(a * 2), matrix)
    assert result.layout == torch.strided
    assert torch.equal(result, 2 * torch.eye(4))
