"""Merges the layers that read one tensor, such as attention's Q, K and V, into one wider layer."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable

from torch.fx import Node

from tilewright.graph.editing import inserted, replace
from tilewright.graph.facts import facts, set_facts, tensor_of, value
from tilewright.graph.fake_tensors import aten, dense_like, expression, is_dense, operand
from tilewright.graph.layers import Layer, layer_of
from tilewright.graph.model_graph import ModelGraph
from tilewright.search_space.graph_knobs import GraphKnobs


def merge_projections(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Merge layers that read the same x and differ only in width and bias. Each becomes a slice of the result."""
    if not knobs.merge_projections:
        return
    alike: dict[Hashable, dict[Node, Layer]] = defaultdict(dict)
    for node in graph.nodes:
        layer = layer_of(node)
        if layer and layer.can_merge and is_dense(tensor_of(node)):
            kind = layer.with_op(n=1, bias=False) if layer.has_bias else layer.with_op(n=1)
            leading_axes = tuple(map(expression, tensor_of(node).shape[:-1]))
            alike[operand(node), kind.op, leading_axes][node] = layer
    for layers in alike.values():
        if len(layers) > 1:
            _merge(layers)


def _merge(layers: dict[Node, Layer]) -> None:
    """Replace these layers by one wide layer, and each of their results by a slice of its columns."""
    first = next(iter(layers))
    width = sum(layer.width for layer in layers.values())
    merged = layers[first].with_op(n=width)
    if any(layer.has_bias for layer in layers.values()):
        merged = merged.with_op(bias=True)
    merged = dataclasses.replace(merged, parts=tuple(layer.parts[0] for layer in layers.values()))
    example = tensor_of(first)
    result = dense_like(example, range(example.ndim), (*example.shape[:-1], width))
    whole = inserted(first, merged, *first.args, result=result)
    start = 0
    for node, layer in layers.items():
        # The slice keeps the old result's strides, until `propagate_layouts` gives it and its users the true ones.
        columns = inserted(node, aten.slice.Tensor, whole, -1, start, start + layer.width, result=value(node))
        set_facts(columns, dataclasses.replace(facts(columns), is_merged_slice=True))
        replace(node, columns)
        node.graph.erase_node(node)
        start += layer.width
