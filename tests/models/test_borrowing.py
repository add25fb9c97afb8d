"""Tuning and saving leave the user's model as it was."""

import contextlib
import functools

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.capture.model_state import ModelState
from tilewright.models.tuning.requests import usage_of
from tilewright.models.tuning.sites import find_sites

pytestmark = pytest.mark.filterwarnings("ignore:.*default schedules")

NETWORK = None


class Holder:
    network = None

    def __call__(self, x):
        return type(self).network(x)

    def method(self, x):
        return self.network.forward(x)


def with_default(network):
    return lambda x, *, inner=network: inner(x)


FUNCTIONS = {
    "closure": lambda network: lambda x: network(x),
    "global": lambda _: lambda x: sum(NETWORK.forward(part) for part in [x]),
    "bound method": lambda network: network.forward,
    "partial": lambda network: functools.partial(lambda inner, x: inner(x), network),
    "default": with_default,
    "attribute of a class": lambda _: Holder(),
    "method of an object": lambda _: Holder().method,
}


def profile(model, *args):
    return find_sites(model, usage_of(model, args, generate=False), 1)


@pytest.fixture
def network(monkeypatch):
    torch.manual_seed(0)
    made = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    monkeypatch.setitem(globals(), "NETWORK", made)
    monkeypatch.setattr(Holder, "network", made)
    return made


@contextlib.contextmanager
def left_alone(model):
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    yield
    assert_close(dict(model.state_dict()), before, atol=0, rtol=0)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_function_is_saved_for_inference_and_its_modules_are_left_alone(network, kind, tmp_path):
    x = randn(3, 4)
    with left_alone(network):
        tw.save_model(FUNCTIONS[kind](network), tmp_path / "m", x, db=tmp_path / "none.db", dynamic={})
    assert_close(tw.load_model(tmp_path / "m")(x), network.eval()(x))


@pytest.mark.parametrize("kind", ["closure", "attribute of a class"])
def test_tuning_a_function_leaves_its_modules_alone(network, kind):
    with left_alone(network):
        assert profile(FUNCTIONS[kind](network), randn(3, 4))


def test_a_function_that_writes_to_a_tensor_around_it_is_refused(tmp_path):
    total = torch.zeros(3)
    with pytest.raises(tw.InputError, match="cannot be saved"):
        tw.save_model(lambda x: x + total.add_(1), tmp_path / "m", randn(2, 3), db=tmp_path / "none.db")
    assert not total.any()


class Learner(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.table, self.head = write, nn.Parameter(randn(600, 512)), nn.Linear(512, 4)

    def forward(self, x):
        self.write(self.table)
        return self.head(x + self.table[0])


WRITES = {
    "in place": lambda table: table.mul_(2),
    "through data": lambda table: table.data[7].add_(1),
    "through NumPy": torch.compiler.disable(lambda table: table.detach().numpy().fill(1)),
    "by a new tensor": torch.compiler.disable(lambda table: setattr(table, "data", table * 2)),
    "by max_norm": lambda table: nn.functional.embedding(torch.tensor([3]), table, max_norm=1),
}


@pytest.mark.parametrize("kind", WRITES)
def test_a_large_parameter_that_the_model_changes_is_put_back(kind, tmp_path):
    model, x = Learner(WRITES[kind]), randn(2, 512)
    address = model.table.data_ptr()
    with left_alone(model):
        assert profile(model, x)
    with left_alone(model), pytest.raises(tw.InputError, match="cannot be saved"):
        tw.save_model(model, tmp_path / "m", x, db=tmp_path / "none.db", dynamic={})
    assert model.table.data_ptr() == address


def test_a_large_parameter_that_is_only_read_is_not_copied():
    model, x = Learner(lambda table: None), randn(2, 512)
    (request,) = usage_of(model, x, generate=False).requests
    with torch.profiler.profile(profile_memory=True) as profiler, ModelState(model).watching():
        request(model)
    assert 0 < max(event.cpu_memory_usage for event in profiler.events()) < model.table.nbytes
