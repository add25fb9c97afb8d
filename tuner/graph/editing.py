"""Inserts, replaces and erases the nodes of a graph, and keeps their fake results and modules up to date."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from tilewright import torch_compat
from tilewright.graph.facts import module_of, set_module, set_value, value
from tilewright.graph.fake_tensors import aten


def call_with(node: Node, argument_for: Callable[[Node], Any]) -> Any:
    """Call the node's operator, with `argument_for` giving the value of each node among its arguments."""
    assert callable(node.target)
    args = torch.fx.node.map_arg(node.args, argument_for)
    kwargs = torch.fx.node.map_arg(node.kwargs, argument_for)
    return node.target(*args, **kwargs)


def evaluated(node: Node) -> object:
    """Compute the node's fake result from those of its operands."""
    operands = list(map(value, node.all_input_nodes))
    with torch_compat.detect_fake_mode(operands), torch_compat.enable_python_dispatcher():
        return call_with(node, value)


def inserted(
    before: Node,
    target: Callable[..., object],
    *args: Any,
    kwargs: dict[str, Any] | None = None,
    result: object = None,
    like: Node | None = None,
) -> Node:
    """Insert a call into the graph, and return its node.

    Args:
        before: The node that the call is put in front of.
        target: The operator.
        args: The operator's positional arguments.
        kwargs: The operator's keyword arguments.
        result: The call's fake result. By default the operator is run to find it.
        like: The node whose module the call counts as part of. The default is `before`.
    """
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    set_module(node, module_of(like or before))
    set_value(node, evaluated(node) if result is None else result)
    return node


def repeated(node: Node, before: Node, *args: Any, like: Node) -> Node:
    """Insert the node's call again, with other positional arguments."""
    assert callable(node.target)
    return inserted(before, node.target, *args, kwargs=dict(node.kwargs), like=like)


def copied(source: Node, before: Node, result: torch.Tensor) -> Node:
    """Insert a copy of `source` that has the strides of `result`, as a plan gives every step's result its fake's."""
    return inserted(before, aten.clone.default, source, result=result, like=source)


def replace(old: Node, new: Node) -> None:
    """Make the users of `old` read `new` instead, except for `new` itself."""
    old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)


def is_unused(node: Node) -> bool:
    """Tell whether the node can be erased: nothing reads it, and it is neither an input nor called for its effect."""
    return not node.users and not node.is_impure()


def erase_unused(node: Node) -> None:
    """Erase the node if it is unused, and then whatever only it has read."""
    pending = [node] if is_unused(node) else []
    while pending:
        unused = pending.pop()
        sources = unused.all_input_nodes
        unused.graph.erase_node(unused)
        pending += filter(is_unused, sources)
