"""Runs the passes over a graph."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilewright import torch_compat
from tilewright.graph import fake_tensors
from tilewright.graph.fake_tensors import Unsupported, value
from tilewright.graph.layers import Layer
from tilewright.graph.passes import canonicalize, fuse, match_layers, narrow, propagate_layouts
from tilewright.graph.passes.store_codes import store_codes
from tilewright.graph.passes.write_caches import write_caches


def partitioned(module: GraphModule, weights: Collection[int]) -> GraphModule:
    """A copy made of layers, fused groups, views and what is left to torch. `weights` are places of inputs."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        node.meta["place"] = place
        if place in weights:
            node.meta["weight"] = True
    if any(
        torch_compat.free_unbacked_symbols(value(node))
        for node in graph.nodes
        if isinstance(value(node), torch.Tensor | torch.SymInt)
    ):
        raise Unsupported("one of its shapes depends on the data")
    copy = GraphModule(module, graph)
    for rewrite in (
        canonicalize.canonicalize,
        narrow.narrow_early,
        match_layers.match_layers,
        narrow.spell_out_roundings,
        propagate_layouts.propagate_layouts,
        store_codes,
        write_caches,
        fuse.fuse,
    ):
        rewrite(graph)
    return copy


def description(node: Node) -> str:
    """What a step computes, at the sizes that were traced."""
    target: Any = node.target
    if isinstance(target, Layer):
        return str(target.at(*map(fake_tensors.hint, target.sizes(value(node.all_input_nodes[0])))))
    if isinstance(target, fuse.Group):
        return f"group({target.text})"
    return str(target) if isinstance(target, torch_compat.OperatorBase) else getattr(target, "__name__", str(target))
