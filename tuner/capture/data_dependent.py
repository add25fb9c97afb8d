"""Lets a plan run a graph in which some sizes or numbers depend on the data, as those of `x[mask]` and `x.item()` do.

A plan knows every size before it starts. So the nodes that touch such a value are hidden from the passes and from the
plan's arithmetic: each becomes a call of torch, on objects of which the graph knows nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph

from tilewright.graph.facts import set_value, value
from tilewright.graph.fake_tensors import depends_on_data
from tilewright.graph.sparse.steps import SparseStep


@dataclass(frozen=True)
class _TorchCall:
    """The target of a node that no pass may recognise."""

    function: Callable[..., Any]

    @property
    def __name__(self) -> str:
        return self.function.__name__.partition(".")[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def hide_data_dependent_values(graph: Graph) -> None:
    """Leave each node that gives or reads a value of unknown size to torch, and drop that value's fake result."""
    unknown = {node for node in graph.nodes if depends_on_data(value(node))}
    for node in graph.nodes:
        touches_unknown = node in unknown or not unknown.isdisjoint(node.all_input_nodes)
        if touches_unknown and callable(node.target) and not isinstance(node.target, SparseStep):
            node.target = _TorchCall(node.target)
    for node in unknown:
        set_value(node, None)
