"""Captures tiny models as graphs, and describes and runs those graphs without building any kernel."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn

from tilewright.capture.ahead_of_time import capture
from tilewright.capture.examples import Example
from tilewright.graph.facts import tensor_of
from tilewright.graph.fake_tensors import hint, operand
from tilewright.graph.groups import Group
from tilewright.graph.layers import layer_of
from tilewright.graph.lowering.assembly import lower
from tilewright.graph.lowering.choices import KernelCall
from tilewright.graph.pipeline import run_passes
from tilewright.graph.printing import operator_name
from tilewright.runtime import torch_arrays
from tilewright.runtime.plan.driver import ConstantTable
from tilewright.search_space.graph_knobs import GraphKnobs


class Lambda(nn.Module):
    """A module whose forward is `function(self, *inputs)`, and whose attributes are the keyword arguments."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if isinstance(member, torch.Tensor) else member)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


class TracedModel:
    """One call of a model, captured with the (input, axis) pairs in `free` left symbolic."""

    def __init__(self, model, *args, free=(), **kwargs):
        self.example = Example(model, args, kwargs)
        self.captured = capture(self.example, self.example.tensors, free)

    def graph(self, until=None, **knobs):
        return run_passes(self.captured.traced, GraphKnobs(**knobs), until)

    def steps(self, until=None, **knobs):
        """Name each step as the `graph` command does, such as "linear[bias,relu]" or "group[mul,add]"."""
        return list(map(operator_name, self.graph(until, **knobs).steps))

    def run(self, graph, tensors=None):
        """Run the graph's plan with every step in torch, and return its outputs."""
        plan = lower(graph, {}).driver(waits=False).bind(ConstantTable([], [].__getitem__), torch_arrays)
        return plan.run([*(tensors or self.example.tensors), *self.captured.constants])


def layers(graph):
    return [layer for layer in map(layer_of, graph.steps) if layer]


@dataclass(eq=False)
class UnbuiltKernel:
    """Has what `lower` reads of a kernel, so that a plan can be written and examined, though not run."""

    op: object
    target: str = "cpu"

    @property
    def code(self):
        return self


def planned(graph, in_torch=(), **options):
    """Lower the graph as if each layer and group had a kernel, but for the steps at the indices `in_torch`."""
    calls = {}
    for index, node in enumerate(graph.steps):
        if index in in_torch:
            continue
        if layer := layer_of(node):
            sizes = layer.sizes(tensor_of(operand(node)))
            calls[node] = KernelCall(UnbuiltKernel(layer.at(*map(hint, sizes))), sizes)
        elif isinstance(node.target, Group):
            calls[node] = KernelCall(UnbuiltKernel(SimpleNamespace(can_fail=False)), [])
    return lower(graph, calls, **options)
