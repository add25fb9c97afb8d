"""Text that shows a graph and its steps to a person."""

from __future__ import annotations

from torch.fx import Node

from tilewright import torch_compat
from tilewright.graph.facts import value
from tilewright.graph.fake_tensors import hint
from tilewright.graph.groups import Group
from tilewright.graph.layers import Layer


def description(node: Node) -> str:
    """Say what a step computes, at the sizes that were traced."""
    target = node.target
    if isinstance(target, Layer):
        return str(target.at(*map(hint, target.sizes(value(node.all_input_nodes[0])))))
    if isinstance(target, Group):
        return f"group({target.text})"
    return str(target) if isinstance(target, torch_compat.OperatorBase) else getattr(target, "__name__", str(target))
