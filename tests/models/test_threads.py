"""Threads that call a compiled model while it is traced."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

from tilewright import torch_compat
from tilewright.capture import tracing_lock

pytestmark = pytest.mark.filterwarnings("ignore:no tuned kernel ran")
WAIT = 60  # seconds after which a thread that never came fails the test


class Halves(nn.Module):
    """Two graphs, with a call of `between` that is not traced."""

    def __init__(self, between=lambda: None):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32))
        self.between = torch.compiler.disable(between)

    def forward(self, x):
        x = self.first(x).relu()
        self.between()
        return self.second(x)


def in_threads(function, inputs):
    start = threading.Barrier(len(inputs))

    def call(x):
        start.wait(WAIT)
        with torch.no_grad():
            return function(x)

    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(call, inputs))


def test_the_first_calls_come_at_once_and_trace_each_graph_once(untuned):
    fast, inputs = untuned(model := Halves()), [randn(rows, 32) for rows in range(2, 10)]
    assert_close(in_threads(fast, inputs), list(map(model, inputs)), atol=1e-4, rtol=1e-4)
    assert [graph.calls for graph in fast.forward.backend.graphs] == [8, 8]


def test_warm_calls_overlap(in_torch):
    meeting = []
    fast = in_torch(Halves(lambda: [each.wait(WAIT) for each in meeting]))
    expected = fast(x := randn(3, 32))
    meeting.append(threading.Barrier(4))
    assert_close(in_threads(fast, [x] * 4), [expected] * 4)


def test_calls_stay_compiled_while_another_thread_traces(in_torch):
    fast, done, counts = in_torch(model := Halves()), threading.Event(), []
    expected = fast(x := randn(3, 32))

    def work(new):
        if new is None:
            while not done.is_set():
                counts.append(assert_close(fast(x), expected))
            return
        try:
            assert_close([fast(each) for each in new], list(map(model, new)))
        finally:
            done.set()

    in_threads(work, [None, None, [randn(1, 32), randn(2, 5, 32)]])
    assert [graph.calls for graph in fast.forward.backend.graphs] == [len(counts) + 1] * 2 + [1] * 4
    assert not torch_compat.dynamo_config.specialize_float


def test_warm_calls_of_several_graphs_trace_no_more(in_torch):
    fast = in_torch(nn.Linear(8, 8))
    inputs = [randn(shape) for shape in ((1, 8), (3, 8), (2, 3, 8), (1, 3, 8))]
    for x in inputs:
        fast(x)
    in_threads(lambda x: [fast(x) for _ in range(500)], inputs * 2)
    assert len(fast.forward.backend.graphs) == 4


def test_a_model_may_wait_for_a_thread_that_calls_another(in_torch, monkeypatch):
    monkeypatch.setattr(tracing_lock, "_PATIENCE_SECONDS", 0.05)
    inner, x, seen = in_torch(layer := nn.Linear(32, 32)), randn(3, 32), []
    model = Halves(lambda: seen.extend(in_threads(inner, [x])))
    assert_close(in_torch(model)(x), model(x))
    assert_close(seen, [layer(x)] * 2)


def test_a_first_call_that_fails_lets_the_others_in(in_torch, monkeypatch):
    monkeypatch.setattr(tracing_lock, "_PATIENCE_SECONDS", WAIT)
    fast = in_torch(model := Halves())
    with pytest.raises(RuntimeError):
        fast(randn(3, 5))
    assert not (tracing_lock.lock._waiting or tracing_lock.lock._running)
    assert_close(in_threads(fast, [x := randn(3, 32)]), [model(x)])


COLD_BACK_END = """
import faulthandler, sys, torch
from concurrent.futures import ThreadPoolExecutor
faulthandler.dump_traceback_later(120, exit=True)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
fast = torch.compile(lambda x: model(x), backend="tilewright", options={"db": sys.argv[1]})
inputs = [torch.randn(shape) for shape in ((1, 8), (3, 8), (2, 3, 8))] * 2
with ThreadPoolExecutor(len(inputs)) as pool:
    results = list(pool.map(torch.no_grad()(fast), inputs))
print(all(torch.allclose(result, model(x), atol=1e-5) for result, x in zip(results, inputs)))
"""


def test_the_first_calls_of_a_process_may_reach_the_back_end_at_once(python, db):
    assert python(COLD_BACK_END, db).strip() == "True"
