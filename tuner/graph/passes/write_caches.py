"""Turns each addition to a cache into a write, which a plan leaves to the kernel that computes the new tokens."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from torch.fx import Node

from tilewright.graph.editing import copied, evaluated
from tilewright.graph.facts import facts, module_of, set_facts, set_module, set_value, value
from tilewright.graph.fake_tensors import dense_like, is_dense, is_plain, is_view, operands_of
from tilewright.graph.model_graph import ModelGraph
from tilewright.ops.aten import caches
from tilewright.search_space.graph_knobs import GraphKnobs


def write_caches(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Replace each `appended` with a write of the new tokens, which are first given the cache's layout.

    Its users then read the cache itself. Only their position in the graph keeps them after the write, and nothing reads
    the write, so later passes must neither reorder nodes nor remove unused ones.
    """
    for node in graph.calls_of(caches.APPENDED):
        window, tokens = operands_of(node)
        cache, new = value(window), value(tokens)
        if not (is_plain(new) and is_plain(cache) and is_dense(cache, caches.TOKENS_FIRST)):
            continue
        laid_out = copied(tokens, node, dense_like(new, caches.TOKENS_FIRST))
        with graph.fx.inserting_before(node):
            set_module(graph.fx.call_function(caches.write, (window, laid_out)), module_of(node))
        set_facts(window, dataclasses.replace(facts(window), memory_order=caches.TOKENS_FIRST))
        readers = list(node.users)
        node.replace_all_uses_with(window)
        graph.fx.erase_node(node)
        _evaluate_views_again(readers)


def _evaluate_views_again(nodes: Iterable[Node]) -> None:
    """Update the views among the nodes, and their own views, whose offsets now count from the cache's start."""
    for node in filter(is_view, nodes):
        set_value(node, evaluated(node))
        _evaluate_views_again(node.users)
