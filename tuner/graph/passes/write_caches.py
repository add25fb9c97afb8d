"""Turns each addition to a cache into a write, which a plan leaves to the kernel that computes the new tokens."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.fx import Graph, Node

from tilewright.graph import fake_tensors
from tilewright.graph.facts import facts, set_facts, value
from tilewright.graph.fake_tensors import copied, dense_like, evaluated, is_dense, is_plain
from tilewright.ops.aten import caches


def write_caches(graph: Graph) -> None:
    """Readers then read the cache itself, and only their place in the graph keeps them after the write."""
    for node in graph.find_nodes(op="call_function", target=caches.APPENDED):
        arguments: Any = node.args
        window, new = arguments
        if is_plain(value(new)) and is_plain(value(window)) and is_dense(value(window), caches.TOKENS_FIRST):
            laid_out = copied(new, node, dense_like(value(new), caches.TOKENS_FIRST))
            with graph.inserting_before(node):
                graph.call_function(caches.write, (window, laid_out))
            set_facts(
                window, dataclasses.replace(facts(window), memory_order=caches.TOKENS_FIRST)
            )  # with one row, its strides do not tell
            readers = list(node.users)
            node.replace_all_uses_with(window)
            graph.erase_node(node)
            _view_again(readers)


def _view_again(nodes: list[Node]) -> None:
    for node in filter(fake_tensors.is_view, nodes):
        node.meta["val"] = evaluated(node)
        _view_again(list(node.users))
