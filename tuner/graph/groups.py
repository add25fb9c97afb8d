"""A fused group: several operators of a graph that one kernel computes."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Self

import torch
from torch.fx import Graph, GraphModule, Node

from tilewright.ops.aten import graphs

_LONGEST_TEXT = 200

GroupFunction = Callable[..., tuple[torch.Tensor, ...]]


@dataclass(frozen=True)
class Group:
    """The operator of a node that takes tensors and sizes, and gives a tuple of tensors.

    Attributes:
        digest: A hash of `kernel_graph`. It holds no shape, so the group finds its records at any size.
        text: The names of the fused operators.
        graph: The fused operators, as an ATen graph.
        kernel_graph: The same graph in a kernel's calling convention. A kernel takes only tensors, so it gets each
            size as the length of a vector of bytes that it never reads.
    """

    __name__ = "group"  # FX names a node after its target

    digest: str
    text: str = field(compare=False)
    graph: Graph = field(compare=False, repr=False)
    kernel_graph: Graph = field(compare=False, repr=False)

    @classmethod
    def of(cls, graph: Graph, sizes: Collection[Node]) -> Self:
        """Make the group of a graph in which the placeholders `sizes` are numbers.

        Raises:
            InputError: An operator has an argument that cannot be stored as data.
        """
        kernel_graph = _with_sizes_as_lengths(graph, sizes) if sizes else graph
        digest = hashlib.sha256(json.dumps(graphs.to_data(kernel_graph, {})).encode()).hexdigest()[:16]
        packets = (getattr(node.target, "overloadpacket", None) for node in graph.nodes)
        names = dict.fromkeys(packet.__name__.strip("_") for packet in packets if packet is not None)
        return cls(digest, ",".join(names)[:_LONGEST_TEXT], graph, kernel_graph)

    @functools.cached_property
    def kernel_function(self) -> GroupFunction:
        """Return the function that the group's kernel is traced from."""
        return GraphModule(torch.nn.Module(), self.kernel_graph).forward

    @functools.cached_property
    def _function(self) -> GroupFunction:
        if self.kernel_graph is self.graph:
            return self.kernel_function
        return GraphModule(torch.nn.Module(), self.graph).forward

    def __call__(self, *operands: torch.Tensor | int) -> tuple[torch.Tensor, ...]:
        """Run the group in torch."""
        return self._function(*operands)


def _with_sizes_as_lengths(graph: Graph, sizes: Collection[Node]) -> Graph:
    converted = Graph()
    copies = {node: converted.placeholder(node.name) for node in graph.find_nodes(op="placeholder")}
    for size in sizes:
        copies[size] = converted.call_function(torch.ops.aten.sym_size.int, (copies[size], 0))
    converted.output(converted.graph_copy(graph, copies))
    return converted
