"""Gives layers the layouts that their kernels have, and carries the change through the graph."""

from __future__ import annotations

import operator
from collections.abc import Hashable

import torch
from torch.fx import Node

from tilewright.graph import fake_tensors
from tilewright.graph.editing import copied, evaluated, replace
from tilewright.graph.facts import facts, set_value, tensor_of, value
from tilewright.graph.fake_tensors import dense_like, is_dense, is_size, is_view, operand
from tilewright.graph.layers import Layer, layer_of
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.passes.fuse_groups import takes_any_strides
from tilewright.search_space.graph_knobs import GraphKnobs


def propagate_layouts(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Lay out each layer's operands and result as its kernel does, and work out the strides of all that follows.

    What the caller gets, and what an operator reads that may depend on strides, keeps the strides that it has in eager.
    A copy restores them where need be.
    """
    pinned = {
        _owner(source)
        for node in graph.nodes
        if not (is_view(node) or is_size(node) or layer_of(node) or takes_any_strides(node))
        for source in node.all_input_nodes
    }
    changed: set[Node] = set()
    results: dict[Hashable, object] = {}  # Repeated blocks make the same calls, and a call on symbolic sizes is slow.
    for node in graph.nodes:
        in_eager, is_merged_slice = value(node), facts(node).is_merged_slice
        if layer := layer_of(node):
            _lay_out_layer(node, layer)
        elif node.op == "call_function" and (is_merged_slice or changed.intersection(node.all_input_nodes)):
            _evaluate_again(node, results)
        if value(node) is in_eager:
            continue
        if node not in pinned or not isinstance(in_eager, torch.Tensor):
            changed.add(node)
        elif is_merged_slice or not fake_tensors.same_strides(tensor_of(node), in_eager):
            replace(node, copied(node, node.next, in_eager))


def _owner(node: Node) -> Node:
    """Return the node whose memory this one views in eager, where a merged slice is still a tensor of its own."""
    while is_view(node) and not facts(node).is_merged_slice:
        node = operand(node)
    return node


def _lay_out_layer(node: Node, layer: Layer) -> None:
    for source in node.all_input_nodes:
        tensor = tensor_of(source)
        order = layer.order(tensor.ndim)
        if not is_dense(tensor, order):
            node.replace_input_with(source, copied(source, node, dense_like(tensor, order)))
    result = tensor_of(node)
    order = layer.order(result.ndim)
    if not is_dense(result, order):
        set_value(node, dense_like(result, order))


def _evaluate_again(node: Node, results: dict[Hashable, object]) -> None:
    """Update the node's fake result after its operands' strides have changed. `results` remembers earlier calls."""
    if is_size(node):  # A number that the model computes, even from a stride, stays what it is in eager.
        return
    sources = node.all_input_nodes
    arguments = repr(torch.fx.node.map_arg((node.args, node.kwargs), lambda source: f"operand {sources.index(source)}"))
    # Only a view's result depends on where its source starts, and each layer's cache starts somewhere else.
    with_offsets = node.target is operator.getitem or not takes_any_strides(node)
    call = node.target, arguments, *(_layout(value(source), with_offsets) for source in sources)
    try:
        if call not in results:
            results[call] = evaluated(node)
        set_value(node, results[call])
    except (RuntimeError, ValueError):
        if node.target not in fake_tensors.RESHAPES:
            raise
        # The new strides do not allow this reshape as a view, so it is given a contiguous copy.
        source = operand(node)
        node.update_arg(0, copied(source, node, dense_like(tensor_of(source), range(tensor_of(source).ndim))))
        set_value(node, evaluated(node))


def _layout(item: object, with_offset: bool) -> Hashable:
    """Return all that an operator's fake result can depend on in one of its operands."""
    if isinstance(item, torch.Tensor):
        extents = (*item.shape, *item.stride(), item.storage_offset() if with_offset else 0)
        return item.dtype, item.device, *map(fake_tensors.expression, extents)
    if isinstance(item, list | tuple):
        return tuple(_layout(part, with_offset) for part in item)
    return fake_tensors.expression(item) if isinstance(item, torch.SymInt) else repr(item)
