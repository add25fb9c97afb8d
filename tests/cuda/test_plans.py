"""Compiled graphs whose kernels the driver launches on the emulated GPU."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilewright as tw
from tilewright.graph.lowering import catalog
from tilewright.graph.lowering.choices import InTorch, KernelCall
from tilewright.graph.lowering.operators import step_operator
from tilewright.ops import registry
from tilewright.runtime import gpu
from tilewright.runtime.plan.plan import KernelStep, OperandStorage
from tilewright.search_space.space import Workload


class Model(nn.Module):
    """Its kernels pass a tensor on whole, as a view that is not aligned, and through an operator that has no kernel."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        hidden = self.second(self.first(x))
        shifted = hidden.view(-1)[1 : 1 + 32 * (len(x) - 1)].view(-1, 32)
        return self.third(torch.special.erfcx(self.third(shifted).abs()))


@pytest.fixture
def compiled_for_gpu(on_emulator, monkeypatch, db):
    """Return `tw.compile`, with the first candidate as the kernel of each step that can have one."""
    torch._dynamo.reset()
    kernels = {}

    def call_for(_, node):
        step = step_operator(node)
        if isinstance(step, InTorch):
            return step
        op = step.at([(8,) * len(step.sizes)])
        if op not in kernels:
            space = registry.space_of(Workload(op, op.sizes[0], gpu.detect(), 1))
            kernels[op] = on_emulator(space, space.analytic_best)
        return KernelCall(kernels[op], step.sizes)

    monkeypatch.setattr(catalog.Catalog, "call_for", call_for)
    return lambda model: tw.compile(model, db)


def test_a_gpus_kernels_are_steps_of_the_plan(compiled_for_gpu, monkeypatch):
    torch.manual_seed(0)
    model, streams = Model().eval(), []
    monkeypatch.setattr(gpu, "current_stream", lambda device: streams.append(device) or 0)
    fast = compiled_for_gpu(model)
    with torch.no_grad():
        for x in (torch.randn(5, 16), torch.randn(9, 16), torch.randn(7 * 16 + 1)[1:].view(7, 16)):
            assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    drivers = [planned.driver for graph in fast.forward.backend.graphs for planned in graph._plans.values()]
    assert sum(driver.calls for driver in drivers) == len(streams) == 3
    kernel_steps = [step for step in drivers[0].plan.steps if isinstance(step, KernelStep)]
    assert len(kernel_steps) >= 4 and kernel_steps[0].operands[-1].storage == OperandStorage.ARENA
    assert kernel_steps[1].operands[-1].storage == OperandStorage.OBJECT  # its view must be copied
