"""Runs the passes over a graph."""

from __future__ import annotations

import torch

from tilewright import torch_compat
from tilewright.graph.facts import value
from tilewright.graph.fake_tensors import Unsupported
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.passes import canonicalize, fuse, match_layers, narrow, propagate_layouts
from tilewright.graph.passes.store_codes import store_codes
from tilewright.graph.passes.write_caches import write_caches
from tilewright.search_space.graph_knobs import DEFAULT_KNOBS, GraphKnobs


def run_passes(graph: ModelGraph, knobs: GraphKnobs = DEFAULT_KNOBS) -> ModelGraph:
    """Return a copy of the graph that is made of layers, fused groups, views and what is left to torch."""
    if any(
        torch_compat.free_unbacked_symbols(value(node))
        for node in graph.nodes
        if isinstance(value(node), torch.Tensor | torch.SymInt)
    ):
        raise Unsupported("one of its shapes depends on the data")
    graph = graph.copy()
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
        rewrite(graph.fx)
    return graph
