import warnings

import pytest
import torch

import tilewright as tw
from tilewright.graph import verifier
from tilewright.graph.lowering import catalog
from tilewright.graph.lowering.choices import InTorch, KernelCall
from tilewright.graph.lowering.operators import step_operator
from tilewright.ops import registry
from tilewright.search_space.hardware import detect
from tilewright.search_space.space import Workload
from tilewright.serving import low_bit_weight


@pytest.fixture(autouse=True)
def inference():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def sound_graphs(monkeypatch):
    """Fail when a pass breaks a graph. A compiled model would run it in torch, and so still give the right result."""
    monkeypatch.setattr(verifier, "BrokenGraph", pytest.fail.Exception)


@pytest.fixture(scope="session")
def default_kernel(build):
    kernels = {}

    def kernel(op):
        if op not in kernels:
            space = registry.space_of(Workload(op, op.sizes[-1], detect(), 2))
            kernels[op] = build(space, space.analytic_best)
        return kernels[op]

    return kernel


@pytest.fixture
def untuned(monkeypatch, default_kernel):
    """`tw.compile` with a default kernel for every step that can have one. That spares the tuning."""

    def call_for(_, node):
        step = step_operator(node)
        if isinstance(step, InTorch):
            return step
        return KernelCall(default_kernel(step.at([(8,) * len(step.sizes)])), step.sizes)

    monkeypatch.setattr(catalog.Catalog, "call_for", call_for)
    return tw.compile


@pytest.fixture
def in_torch(db):
    """`tw.compile` with no kernel, so that the rewritten graph runs in torch."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no tuned kernel ran")
        yield lambda model: tw.compile(model, db)


@pytest.fixture(params=["untuned", "in_torch"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def quick_kernels(monkeypatch, default_kernel):
    monkeypatch.setattr(low_bit_weight, "load", lambda op, **_: default_kernel(op))
