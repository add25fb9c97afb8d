"""Gives the codes between a calibrated model's steps their compact format, which `search_space/ir/codes.py` defines.

Earlier passes see codes as float32 tensors of whole numbers. This pass runs once the layouts are settled, since a
tensor in the compact format cannot be copied into another layout.
"""

from __future__ import annotations

import dataclasses
import functools
import operator

from torch.fx import Node

from tilewright.graph import fake_tensors
from tilewright.graph.editing import inserted, repeated, replace
from tilewright.graph.facts import facts, set_facts, set_value, tensor_of
from tilewright.graph.fake_tensors import MAX_POOL, operand, packet
from tilewright.graph.int8_layers import CalibratedLayer
from tilewright.graph.model_graph import ModelGraph
from tilewright.ops.aten.codes import DECODE, ENCODE
from tilewright.ops.aten.tracing import memory_order
from tilewright.ops.codes import STORAGE_DTYPE
from tilewright.search_space.graph_knobs import GraphKnobs


def store_codes(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Make int8 layers write and read the compact format, and convert wherever they meet any other step."""
    layers = {node: node.target for node in graph.nodes if isinstance(node.target, CalibratedLayer)}
    if not layers:
        return
    for node, layer in layers.items():
        if layer.output:
            floats = tensor_of(node)
            set_value(node, fake_tensors.with_dtype(floats, STORAGE_DTYPE))
            replace(node, inserted(node.next, DECODE, node, result=floats, like=node))

    @functools.cache
    def encoded(node: Node) -> Node:
        """Return a node with the same codes in the compact format. They are encoded as far up as views allow."""
        if node.target is DECODE:
            return operand(node)
        if fake_tensors.keeps_elements(node) and fake_tensors.has_no_gaps(tensor_of(operand(node))):
            return repeated(node, node.next, encoded(operand(node)), *node.args[1:], like=node)
        return inserted(node.next, ENCODE, node, memory_order(tensor_of(node)), like=node)

    for node, layer in layers.items():
        node.update_arg(0, encoded(operand(node, 0)))
        if layer.residual:
            node.update_arg(1, encoded(operand(node, 1)))
    graph.remove_unused()
    _join_pools(graph)


def _join_pools(graph: ModelGraph) -> None:
    """Make a max pool's kernel read and write codes itself. Otherwise a pool would be a group of its own."""
    joining: list[Node] = []
    for decode in graph.calls_of(DECODE):
        if [packet(user) for user in decode.users] == [MAX_POOL]:
            joining += decode.users
    for encode in graph.calls_of(ENCODE):
        source = operand(encode)
        if source.target is operator.getitem and packet(operand(source)) is MAX_POOL:
            joining.append(encode)
    for node in joining:
        set_facts(node, dataclasses.replace(facts(node), joins_source=True))
