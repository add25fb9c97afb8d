"""The graph that every capture produces, and that the passes and the lowering take."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Sequence
from typing import Self

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument

from tilewright import torch_compat
from tilewright.graph.editing import is_unused
from tilewright.graph.facts import GraphInput, InputKind, facts, module_of, set_facts, set_module, value
from tilewright.graph.fake_tensors import expression, is_view
from tilewright.ops.aten import caches
from tilewright.runtime.plan.sizes import SizeRead


class ModelGraph:
    """Describes one call of a model as a functional graph of ATen operators, whose weights are inputs.

    FX holds the nodes. Each has a fake result, whose sizes may be symbolic, and its `NodeFacts`. The passes add two
    further kinds of operator: a `Layer`, whose kernel takes packed weights, and a `Group` of fused operators.

    Attributes:
        module: The FX module, which also holds the tensors that the graph has as literals.
        inputs: The name and the kind of each placeholder, in order.
    """

    def __init__(self, module: GraphModule, inputs: Sequence[GraphInput]) -> None:
        self.module = module
        self.inputs = tuple(inputs)
        self._positions = {graph_input.name: position for position, graph_input in enumerate(self.inputs)}
        if len(self._positions) != len(self.inputs):
            raise ValueError("the inputs of a graph must have different names")
        for node in self.nodes:
            if facts(node).module is None:
                set_module(node, module_of(node))
        for position, (node, graph_input) in enumerate(zip(self.placeholders, self.inputs, strict=True)):
            set_facts(node, dataclasses.replace(facts(node), input=graph_input, position=position))

    @classmethod
    def with_weights(cls, module: GraphModule, weights: Collection[int]) -> Self:
        """Wrap a module whose inputs at the positions `weights` are weights. Inputs take their placeholders' names."""
        inputs = [
            GraphInput(node.name, InputKind.WEIGHT if position in weights else InputKind.CALL)
            for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        ]
        return cls(module, inputs)

    def copy(self) -> Self:
        """Return a graph with nodes of its own, which shares the fake tensors and the literals."""
        copied = Graph()
        copied.output(copied.graph_copy(self.fx, {}))
        return type(self)(torch_compat.lazy_graph_module(self.module, copied), self.inputs)

    @property
    def fx(self) -> Graph:
        return self.module.graph

    @property
    def nodes(self) -> list[Node]:
        """List the nodes in order. The list is a snapshot, so the graph may be changed while it is walked."""
        return list(self.fx.nodes)

    @property
    def placeholders(self) -> list[Node]:
        return list(self.fx.find_nodes(op="placeholder"))

    @property
    def outputs(self) -> Sequence[Argument]:
        """List what the graph returns: nodes, and plain values such as None."""
        returned = self.fx.output_node().args[0]
        assert isinstance(returned, list | tuple)
        return returned

    @property
    def steps(self) -> list[Node]:
        """List the nodes that do work on tensors. Each is one kernel, or one call of torch."""
        return [node for node in self.fx.nodes if is_step(node)]

    @property
    def symbols(self) -> dict[sympy.Symbol, SizeRead]:
        """Map each symbolic size to where it is read. An input that is the number itself is preferred to a tensor."""
        sources: dict[sympy.Symbol, SizeRead] = {}
        for position, node in enumerate(self.placeholders):
            example = value(node)
            if isinstance(example, torch.SymInt):
                if isinstance(symbol := expression(example), sympy.Symbol):
                    sources[symbol] = SizeRead(position)
            elif isinstance(example, torch.Tensor) and example.layout == torch.strided:
                entries = [(extent, SizeRead(position, "shape", axis)) for axis, extent in enumerate(example.shape)]
                entries += [(step, SizeRead(position, "strides", axis)) for axis, step in enumerate(example.stride())]
                for extent, source in entries:
                    if isinstance(symbol := expression(extent), sympy.Symbol):
                        sources.setdefault(symbol, source)
        return sources

    def calls_of(self, target: object) -> list[Node]:
        """List the nodes that call this operator."""
        return list(self.fx.find_nodes(op="call_function", target=target))  # type: ignore[arg-type]

    def remove_unused(self) -> None:
        """Erase every node that no output and no effect depends on."""
        for node in reversed(self.nodes):
            if is_unused(node):
                self.fx.erase_node(node)

    def positions(self, kind: InputKind) -> list[int]:
        """List the positions of the inputs of one kind."""
        return [position for position, graph_input in enumerate(self.inputs) if graph_input.kind is kind]

    def position_of(self, name: str) -> int:
        """Return the position of the input with this name."""
        return self._positions[name]


def append_placeholder(graph: Graph, name: str) -> Node:
    """Add an input after all others to a graph that is being captured, and return its node."""
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        return graph.placeholder(f"{name}_{len(graph.find_nodes(op='placeholder'))}")


def is_step(node: Node) -> bool:
    """Tell whether the node does work on tensors. Views and arithmetic on sizes cost nothing in a plan."""
    if node.op != "call_function" or node.target in (operator.getitem, caches.write):
        return False
    if isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool):
        return False
    return not is_view(node)


def results_of(step: Node) -> list[Node]:
    """List the nodes of a step's results in order: the step itself, or the items of its tuple that are used."""
    if isinstance(value(step), tuple):
        return sorted(step.users, key=item_index)
    return [step]


def item_index(item: Node) -> int:
    """Return the index that a `getitem` node takes from a tuple."""
    index = item.args[1]
    assert isinstance(index, int)
    return index
