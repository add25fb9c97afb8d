"""Gives layers the layouts that their kernels have, and carries the change through the graph."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from tilewright.graph import fake_tensors
from tilewright.graph.facts import facts, value
from tilewright.graph.fake_tensors import copied, dense_like, evaluated, is_view, replace
from tilewright.graph.layers import layer_of
from tilewright.graph.passes import fuse


def propagate_layouts(graph: Graph) -> None:
    """What the caller gets, and what an unknown operator reads, keeps the strides that it has in eager."""
    pinned = {
        _owner(source)
        for node in graph.nodes
        if not (is_view(node) or layer_of(node) or fuse.takes_any_strides(node))
        and not isinstance(value(node), torch.SymInt)
        for source in node.all_input_nodes
    }
    changed: set[Node] = set()
    known: dict[str, Any] = {}  # repeated layers ask the same, and symbolic answers are slow
    for node in list(graph.nodes):
        before = value(node)
        if layer := layer_of(node):
            order = layer.order(before.ndim)
            for operand in node.all_input_nodes:
                own = layer.order(value(operand).ndim)
                if not fake_tensors.is_dense(value(operand), own):
                    node.replace_input_with(operand, copied(operand, node, dense_like(value(operand), own)))
            if not fake_tensors.is_dense(before, order):
                node.meta["val"] = dense_like(before, order)
        elif node.op == "call_function" and (facts(node).is_merged_slice or changed.intersection(node.all_input_nodes)):
            _run_again(node, known)
        if value(node) is before:
            continue
        if node in pinned and isinstance(before, torch.Tensor):
            if facts(node).is_merged_slice or not fake_tensors.same_strides(value(node), before):
                replace(node, copied(node, node.next, before))
        else:
            changed.add(node)


def _layout(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return item.dtype, item.device, item.shape, item.stride(), item.storage_offset()
    return list(map(_layout, item)) if isinstance(item, list | tuple) else item


def _owner(node: Node) -> Node:
    while is_view(node) and not facts(node).is_merged_slice:
        node = node.all_input_nodes[0]
    return node


def _run_again(node: Node, known: dict[str, Any]) -> None:
    if isinstance(value(node), torch.SymInt):  # the program's own numbers stay those of eager
        return
    question = repr((node.target, torch.fx.node.map_arg((node.args, node.kwargs), lambda each: _layout(value(each)))))
    try:
        node.meta["val"] = known[question] = known[question] if question in known else evaluated(node)
    except (RuntimeError, ValueError):
        if node.target not in fake_tensors.RESHAPES:
            raise
        source = node.all_input_nodes[0]
        node.update_arg(0, copied(source, node, dense_like(value(source), range(value(source).ndim))))
        node.meta["val"] = evaluated(node)
