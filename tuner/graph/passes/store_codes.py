"""Gives the codes between a calibrated model's steps their compact format, that of search_space/ir/codes.py.

Earlier passes see codes as float32 tensors of whole numbers. This one runs once layouts are settled, since the compact
format cannot be copied into another.
"""

from __future__ import annotations

import dataclasses
import functools
import operator

import torch
from torch.fx import Graph, Node

from tilewright.graph.facts import facts, set_facts, value
from tilewright.graph.fake_tensors import has_no_gaps, inserted, keeps_elements, packet, repeated, replace
from tilewright.graph.int8_layers import Int8Step
from tilewright.graph.passes.narrow import POOL
from tilewright.ops.aten.codes import DECODE, ENCODE
from tilewright.ops.aten.tracing import memory_order
from tilewright.ops.codes import STORAGE_DTYPE


def store_codes(graph: Graph) -> None:
    """Make int8 layers write and read the compact format, and convert wherever they meet any other step."""
    layers = {node: node.target for node in graph.nodes if isinstance(node.target, Int8Step)}
    if not layers:
        return
    for node in (node for node, layer in layers.items() if layer.output):
        floats = value(node)
        with floats.fake_mode:
            node.meta["val"] = torch.empty_strided(floats.shape, floats.stride(), dtype=STORAGE_DTYPE, device="cpu")
        replace(node, inserted(node.next, DECODE, node, result=floats, like=node))

    @functools.cache
    def encoded(node: Node) -> Node:
        if node.target is DECODE:
            return node.all_input_nodes[0]
        if keeps_elements(node) and has_no_gaps(value(source := node.all_input_nodes[0])):
            return repeated(node, node.next, encoded(source), *node.args[1:], like=node)
        return inserted(node.next, ENCODE, node, memory_order(value(node)), like=node)

    for node, layer in layers.items():
        for place in (0, 1) if layer.residual else (0,):
            node.update_arg(place, encoded(node.args[place]))
    graph.eliminate_dead_code()
    _attach_to_pools(graph)


def _attach_to_pools(graph: Graph) -> None:
    """Make a max pool's kernel read and write codes itself. Otherwise a pool is a group of its own."""
    for node in graph.find_nodes(op="call_function", target=DECODE):
        if [packet(user) for user in node.users] == [POOL]:
            pool = next(iter(node.users))
            set_facts(pool, dataclasses.replace(facts(pool), joins_source=True))
    for node in graph.find_nodes(op="call_function", target=ENCODE):
        source = node.all_input_nodes[0]
        if source.target is operator.getitem and packet(source.all_input_nodes[0]) is POOL:
            set_facts(node, dataclasses.replace(facts(node), joins_source=True))
