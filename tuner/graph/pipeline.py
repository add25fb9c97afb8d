"""Runs the passes over a graph, in order, and verifies the graph after each."""

from __future__ import annotations

from collections.abc import Callable

import torch

from tilewright.errors import InputError
from tilewright.graph.facts import value
from tilewright.graph.fake_tensors import Unsupported, depends_on_data
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.passes.canonicalize import canonicalize
from tilewright.graph.passes.fold_weights import fold_batch_norms, fold_biases, fold_gains
from tilewright.graph.passes.fuse_epilogues import fuse_epilogues
from tilewright.graph.passes.fuse_groups import fuse_groups
from tilewright.graph.passes.fuse_sparse_epilogues import fuse_sparse_epilogues
from tilewright.graph.passes.match_layers import match_layers
from tilewright.graph.passes.merge_projections import merge_projections
from tilewright.graph.passes.name_activations import name_activations
from tilewright.graph.passes.narrow_early import narrow_early
from tilewright.graph.passes.narrow_int8 import narrow_attention, narrow_shortcuts
from tilewright.graph.passes.propagate_layouts import propagate_layouts
from tilewright.graph.passes.roundings import cancel_roundings, spell_out_roundings
from tilewright.graph.passes.store_codes import store_codes
from tilewright.graph.passes.write_caches import write_caches
from tilewright.graph.verifier import verify
from tilewright.search_space.graph_knobs import DEFAULT_KNOBS, GraphKnobs

GraphPass = Callable[[ModelGraph, GraphKnobs], None]  # A pass rewrites the graph in place.

# The passes by name, in the order in which they run.
PASSES: dict[str, GraphPass] = {
    graph_pass.__name__: graph_pass
    for graph_pass in (
        canonicalize,
        name_activations,
        cancel_roundings,
        narrow_early,
        match_layers,
        fold_biases,
        fold_batch_norms,
        fold_gains,
        narrow_attention,
        merge_projections,
        fuse_epilogues,
        fuse_sparse_epilogues,
        narrow_shortcuts,
        spell_out_roundings,
        propagate_layouts,
        store_codes,
        write_caches,
        fuse_groups,
    )
}
CAPTURE = "capture"  # the name of the stage before the first pass


def run_passes(graph: ModelGraph, knobs: GraphKnobs = DEFAULT_KNOBS, until: str | None = None) -> ModelGraph:
    """Return a copy of the graph that is made of layers, fused groups, views and what is left to torch.

    Args:
        graph: The graph as it was captured. It is not changed.
        knobs: The choices that the passes make.
        until: The last pass to run, or "capture" for none. Only a graph that has been through all can be lowered.

    Raises:
        Unsupported: The graph cannot run as a plan.
        BrokenGraph: A pass has a bug.
    """
    names = passes_until(until)
    _refuse_data_dependent_shapes(graph)
    rewritten, layouts_are_settled = graph.copy(), False
    for name in names:
        PASSES[name](rewritten, knobs)
        layouts_are_settled |= name == "propagate_layouts"
        verify(rewritten, graph, name, layouts_are_settled)
    return rewritten


def passes_until(last: str | None) -> list[str]:
    """Name the passes up to and including `last`, or all of them. An unknown name is an error that lists them."""
    stages = [CAPTURE, *PASSES]
    if last is None:
        return stages[1:]
    if last not in stages:
        raise InputError(f"there is no pass {last!r}; in order, the stages are {', '.join(stages)}")
    return stages[1 : stages.index(last) + 1]


def _refuse_data_dependent_shapes(graph: ModelGraph) -> None:
    # Repeated blocks share their fake tensors, so each is looked at once.
    results = {id(result): result for result in map(value, graph.nodes)}
    for result in results.values():
        if isinstance(result, torch.Tensor | torch.SymInt) and depends_on_data(result):
            raise Unsupported("one of its shapes depends on the data")
