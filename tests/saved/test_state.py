"""Entry points over each kind of state, on small modules that are written by hand."""

import copy
import dataclasses
import math
import types
import warnings

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
from tilewright.capture.entry_points import EntryPointDefinition
from tilewright.models.saving.captured_model import CapturedModel
from tilewright.models.saving.save import save
from tilewright.models.saving.stateful import Call, Scenario, StatefulGroup
from tilewright.ops.aten import caches
from tilewright.runtime.saved import numpy_arrays
from tilewright.runtime.saved.inputs import Input

WIDTH, VOCABULARY = 16, 20
TOKEN = Input("token", "int64", (None, 1))
HIDDEN = {"kind": "overwritten", "dtype": "float32", "shape": [None, WIDTH], "batch_axis": 0}
MEMORY = {"kind": "written once", "dtype": "float32", "shape": [None, None, WIDTH], "batch_axis": 0}
PAST = {"kind": "appended", "dtype": "float32", "shape": [None, None, 1, WIDTH], "batch_axis": 1, "length_axis": 0}


def tokens(batch, length, seed=0):
    return torch.randint(VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def saved(model, folder, state, definitions, scenarios):
    group = StatefulGroup(model, state, definitions, scenarios)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*default schedules")
        warnings.filterwarnings("error", ".*needs torch")
        save(CapturedModel(model, (tokens(2, 1),), None, {}), folder / "model", folder / "none.db", 2, stateful=group)
    return tw.load_model(folder / "model")


class Cell(torch.nn.Module):
    """A recurrent cell, whose result is also its new state."""

    def __init__(self):
        super().__init__()
        self.embedding, self.recurrent = torch.nn.Embedding(VOCABULARY, WIDTH), torch.nn.Linear(WIDTH, WIDTH)

    def step(self, state, token):
        state["hidden"] = torch.tanh(self.embedding(token[:, 0]) + self.recurrent(state["hidden"]))
        return state["hidden"]

    def forward(self, ids):
        state = {"hidden": torch.zeros(len(ids), WIDTH)}
        return [self.step(state, token) for token in ids.split(1, 1)][-1]


def cell_step(model, **changes):
    definition = EntryPointDefinition(model.step, [TOKEN], ["hidden"], ["hidden"], new_positions=(0, 1))
    return {"step": dataclasses.replace(definition, **changes)}


CELL_SCENARIOS = [Scenario(rows, [Call("step", [tokens(rows, 1, seed)]) for seed in range(3)]) for rows in (2, 1)]


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    torch.manual_seed(0)
    model = Cell()
    served = saved(model, tmp_path_factory.mktemp("cell"), {"hidden": HIDDEN}, cell_step(model), CELL_SCENARIOS)
    return types.SimpleNamespace(model=model, served=served, step=served.entry_points["step"].run)


def feed(step, state, ids):
    return torch.from_numpy([step([token.numpy()], state) for token in ids.split(1, 1)][-1])


@pytest.mark.parametrize("rows", [1, 5])
def test_overwritten_state_carries_from_call_to_call(cell, rows):
    ids, state = tokens(rows, 7), cell.served.new_state(rows)
    feed(cell.step, state, ids[:, :4]).fill_(9)  # the result is the caller's own
    assert_close(feed(cell.step, state, ids[:, 4:]), cell.model(ids))
    assert state.length == 7
    assert_close(cell.step([ids[:, :1]], state), cell.model(torch.cat([ids, ids[:, :1]], 1)))


def test_overwritten_state_outlives_a_failure_and_forks_and_restarts(cell):
    ids, state = tokens(3, 4), cell.served.new_state(3)
    feed(cell.step, state, ids[:, :2])
    fork = state.fork()
    with pytest.raises(tw.InputError, match=r"out of range.*token"):
        cell.step([np.full((3, 1), VOCABULARY)], state)
    with pytest.raises(tw.InputError, match=r"token has shape \(2, 1\), hidden has shape \(3, 16\)"):
        cell.step([np.zeros((2, 1), np.int64)], state)
    with pytest.raises(tw.InputError, match="step needs a state"):
        cell.step([ids[:, :1]])
    for continued in (state, fork):
        assert_close(feed(cell.step, continued, ids[:, 2:]), cell.model(ids))
    state.truncate(3)
    assert state.length == 0
    assert_close(feed(cell.step, state, ids), cell.model(ids))


def test_state_may_be_overwritten_in_place(cell, tmp_path):
    def in_place(state, token):
        return state["hidden"].copy_(cell.model.step(dict(state), token)) * 2

    served = saved(cell.model, tmp_path, {"hidden": HIDDEN}, cell_step(cell.model, function=in_place), CELL_SCENARIOS)
    assert_close(feed(served.entry_points["step"].run, served.new_state(3), tokens(3, 4)), cell.model(tokens(3, 4)) * 2)


@pytest.mark.parametrize(
    ("state", "changes", "message"),
    [
        ({}, {}, "uses the state hidden, which is not declared"),
        ({"hidden": HIDDEN}, {"writes": []}, "assigns the state hidden, and does not declare"),
        ({"hidden": HIDDEN}, {"new_positions": None}, "needs new_positions"),
        ({"hidden": HIDDEN, "past": PAST}, {}, "must append to past"),
        ({"hidden": HIDDEN}, {"function": lambda state, token: state.update(hidden=token)}, "declared as float32"),
        ({"hidden": HIDDEN}, {"writes": [], "function": lambda state, token: state["hidden"].add_(1)}, "declares so"),
    ],
)
def test_a_definition_must_agree_with_the_declarations(cell, tmp_path, state, changes, message):
    with pytest.raises(tw.InputError, match=message):
        saved(cell.model, tmp_path, state, cell_step(cell.model, **changes), CELL_SCENARIOS)


def test_a_graph_whose_new_state_is_wrong_is_not_saved(cell, tmp_path):
    def differs_when_traced(state, token):
        result = cell.model.step(state, token)
        state["hidden"] = result if type(token) is torch.Tensor else result + 1
        return result

    definitions = cell_step(cell.model, function=differs_when_traced)
    with pytest.raises(tw.Error, match=r"was not saved.*the state hidden differs from eager"):
        saved(cell.model, tmp_path, {"hidden": HIDDEN}, definitions, CELL_SCENARIOS)


class Translator(Cell):
    """An encoder and a decoder with all three kinds of state: the source, a recurrent cell, and the cell's past."""

    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Linear(WIDTH, WIDTH)

    def encode(self, state, source):
        state["memory"] = self.encoder(self.embedding(source))

    def decode(self, state, token, mask):
        query = self.step(state, token)[:, None, None]
        past = caches.APPENDED(caches.window(state["past"], mask.shape[1]), query)
        attended = caches.CACHED_ATTENTION(query, past, past, torch.where(mask, 0.0, -math.inf)[:, None, None], 1.0)
        return self.read(attended[:, 0], state["memory"])

    def read(self, query, memory):
        return ((query * memory).sum(2, keepdim=True).softmax(1) * memory).sum(1)

    def translate(self, source, target):
        """Return the result for the last token of the target, with no state."""
        past = torch.stack([self(target[:, :stop]) for stop in range(1, target.shape[1] + 1)], 1)
        attended = (past[:, -1:] @ past.mT).softmax(2) @ past
        return self.read(attended, self.encoder(self.embedding(source)))


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    torch.manual_seed(0)
    model, state = Translator(), {"memory": MEMORY, "hidden": HIDDEN, "past": PAST}
    definitions = {
        "encode": EntryPointDefinition(model.encode, [Input("source", "int64", (None, None))], writes=["memory"]),
        "step": EntryPointDefinition(
            model.decode, [TOKEN, Input("mask", "bool", (None, None))], list(state), ["hidden"], (0, 1), (1, 1)
        ),
    }

    def scenario(rows):
        steps = [Call("step", [tokens(rows, 1, stop), torch.ones(rows, stop, dtype=torch.bool)]) for stop in (1, 2, 3)]
        return Scenario(rows, [Call("encode", [tokens(rows, 5)]), *steps])

    served = saved(model, tmp_path_factory.mktemp("translator"), state, definitions, [scenario(2), scenario(1)])
    return types.SimpleNamespace(model=model, served=served)


def encoded(served, source):
    served.entry_points["encode"].run([source.numpy()], state := served.new_state(len(source)))
    return state


def decoded(served, state, target):
    def step(inputs, state):
        return served.entry_points["step"].run([*inputs, np.ones((state.batch, state.length + 1), bool)], state)

    return feed(step, state, target)


@pytest.mark.parametrize(("rows", "source_length", "target_length"), [(3, 9, 4), (1, 2, 6)])
def test_steps_read_what_encode_wrote_once(translator, rows, source_length, target_length):
    source, target = tokens(rows, source_length), tokens(rows, target_length, seed=1)
    result = decoded(translator.served, encoded(translator.served, source), target)
    assert_close(result, translator.model.translate(source, target))


def test_calls_out_of_order_are_refused_and_change_nothing(translator):
    served, source, target = translator.served, tokens(2, 4), tokens(2, 3, seed=1)
    encode, step = served.entry_points["encode"].run, served.entry_points["step"].run
    with pytest.raises(tw.InputError, match="memory has no value yet"):
        decoded(served, state := served.new_state(2), target)
    with pytest.raises(tw.InputError, match="state is for a batch of 2, and the call has one of 3"):
        encode([tokens(3, 4)], state)
    with pytest.raises(tw.InputError, match=r"source has shape \(2, 1\), but"):  # no scenario has checked it
        encode([tokens(2, 1)], state)
    encode([source], state)
    with pytest.raises(tw.InputError, match="memory is written once"):
        encode([source.flip(1)], state)
    with pytest.raises(tw.InputError, match="mask has 5 positions, but the state has 0 and the call adds 1"):
        step([target[:, :1], torch.ones(2, 5, dtype=torch.bool)], state)
    assert_close(decoded(served, state, target), translator.model.translate(source, target))


@pytest.mark.parametrize("rows", [[2, 0, 1], [1, 1, 0, 2, 1], [2]])
def test_reordering_moves_every_kind_of_state(translator, monkeypatch, rows):
    served, source, start = translator.served, tokens(3, 6), tokens(3, 3, seed=1)
    decoded(served, state := encoded(served, source), start)
    original = copy.deepcopy(state)
    with pytest.raises(tw.InputError, match="rows from 0 to 2"):
        state.reorder([0, 3])
    allocate = numpy_arrays.allocate
    with monkeypatch.context() as patch, pytest.raises(tw.Error, match="more than there is"):
        patch.setattr(
            numpy_arrays, "allocate", lambda shape, dtype: allocate([2**60] if len(shape) == 3 else shape, dtype)
        )
        state.reorder(rows)
    assert all(np.array_equal(state.filled(name), original.filled(name)) for name in state.declarations)
    state.reorder(rows)
    rest = tokens(len(rows), 2, seed=2)
    expected = translator.model.translate(source[rows], torch.cat([start[rows], rest], 1))
    assert_close(decoded(served, state, rest), expected)


def test_every_kind_of_state_runs_without_torch(translator, python):
    script = """
import sys, numpy as np, tilewright as tw
served = tw.load_model(sys.argv[1])
served.entry_points["encode"].run([np.array([[3, 4, 5]])], state := served.new_state(1))
for stop, token in enumerate([7, 8, 9], 1):
    result = served.entry_points["step"].run([np.array([[token]]), np.ones((1, stop), bool)], state)
print("torch" in sys.modules, *result[0])
"""
    has_torch, *result = python(script, translator.served.path).split()
    assert has_torch == "False"
    expected = translator.model.translate(torch.tensor([[3, 4, 5]]), torch.tensor([[7, 8, 9]]))
    assert_close(torch.tensor([list(map(float, result))]), expected)
