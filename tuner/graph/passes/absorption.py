"""Lets layers absorb the operators that follow them. The passes that fold weights and fuse epilogues build on this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from tilewright.graph import fake_tensors
from tilewright.graph.editing import erase_unused, inserted, replace
from tilewright.graph.facts import tensor_of, value
from tilewright.graph.fake_tensors import aten
from tilewright.graph.layers import Layer, layer_of
from tilewright.graph.model_graph import ModelGraph


class Absorbed(NamedTuple):
    """A layer that includes one more operator, and the residual that it reads if that operator added one."""

    layer: Layer
    residual: Node | None = None


# A rule is given a layer, the node that holds the layer's result, and that node's only user. It returns None if the
# layer cannot absorb the user.
AbsorptionRule = Callable[[Layer, Node, Node], Absorbed | None]


def absorb(graph: ModelGraph, rules: Sequence[AbsorptionRule]) -> None:
    """Let each layer absorb the operators after it, one by one, for as long as one of the rules applies."""
    for node in graph.nodes:
        current: Node | None = node
        while current:
            current = _absorb_next(current, rules)


def _absorb_next(node: Node, rules: Sequence[AbsorptionRule]) -> Node | None:
    """Return the node of the grown layer, or None if nothing was absorbed."""
    layer = layer_of(node)
    if layer is None or len(layer.parts) > 1:
        return None
    result, user = node, _only_user(node)
    while user and _reshapes_leading_axes(user, layer):
        result, user = user, _only_user(user)
    if user is None:
        return None
    for rule in rules:
        if absorbed := rule(layer, result, user):
            # A batch norm gives a tuple, of which only the first item is used.
            last = user if isinstance(value(user), torch.Tensor) else next(iter(user.users))
            operands = (*node.args, absorbed.residual) if absorbed.residual else node.args
            grown = inserted(last, absorbed.layer, *operands, result=value(last), like=node)
            replace(last, grown)
            erase_unused(last)
            return grown
    return None


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _reshapes_leading_axes(node: Node, layer: Layer) -> bool:
    """Tell whether the node is a reshape of the layer's result that leaves each row as it is."""
    if not layer.takes_rows or node.target not in fake_tensors.RESHAPES:
        return False
    shape = tensor_of(node).shape
    return len(shape) > 0 and fake_tensors.same(shape[-1], layer.width)


def summand(result: Node, user: Node) -> Node | None:
    """Return the tensor that `user` adds to `result`, or None if the user is anything but a plain sum of two."""
    others = [argument for argument in user.args if argument is not result]
    if user.target is not aten.add.Tensor or user.kwargs or len(others) != 1:
        return None
    other = others[0]
    return other if isinstance(other, Node) and fake_tensors.is_plain(value(other)) else None


def have_one_dtype(*nodes: Node) -> bool:
    """Tell whether the nodes' tensors all have the same dtype."""
    return len({tensor_of(node).dtype for node in nodes}) == 1
