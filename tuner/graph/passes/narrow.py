"""Moves the conversions that feed a layer up to where their tensor is computed, so that its kernel stores it narrow.

They are autocast's casts, and the roundings of a calibrated model.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from tilewright import torch_compat
from tilewright.graph import fake_tensors
from tilewright.graph.facts import facts, set_facts, value
from tilewright.graph.fake_tensors import (
    aten,
    has_no_gaps,
    inserted,
    is_plain,
    is_view,
    keeps_elements,
    packet,
    repeated,
    replace,
    same,
)
from tilewright.graph.int8_operators import DEQUANTIZE, QUANTIZE
from tilewright.ops.aten.tracing import memory_order

POOL = aten.max_pool2d_with_indices
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.convolution)


def feeds_layers(node: Node) -> bool:
    return all(feeds_layers(user) if is_view(user) else packet(user) in _PRODUCTS for user in node.users)


def narrow_early(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=QUANTIZE):
        source: Any = node.args[0]
        while packet(source) in (aten.detach, aten.alias):
            node.update_arg(0, source := source.args[0])
        if source.target is DEQUANTIZE and source.args[1:3] == node.args[1:]:
            replace(node, source.args[0])
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        is_cast = fake_tensors.is_cast(node) and value(node).itemsize < value(node.args[0]).itemsize
        if (node.target is QUANTIZE or (is_cast and feeds_layers(node))) and is_plain(value(node)):
            _hoist(node)
    graph.eliminate_dead_code()


def _hoist(node: Node) -> None:
    source, *vectors = node.all_input_nodes
    owner, path = source, []
    while is_view(owner):
        path.append(owner)
        owner = owner.all_input_nodes[0]
    if owner.op != "call_function" or any(vector.op != "placeholder" for vector in vectors):
        return
    if path and not all(map(keeps_elements, path)):
        return
    if path and not (has_no_gaps(value(owner)) and fake_tensors.same_strides(value(node), value(source))):
        return
    if vectors and not path and _is_pooled(owner) and value(vectors[0]).shape[-2:] == (1, 1):
        return _round_before_pooling(node, owner.all_input_nodes[0])
    after = owner.next
    if vectors and path:
        if (spread := _channels(value(owner), value(source), value(vectors[0]))) is None:
            return
        vectors = [_viewed(vector, after, *spread) for vector in vectors]
    if after is node:
        return
    new = repeated(node, after, owner, *vectors, like=owner)
    for step in reversed(path):
        new = repeated(step, node, new, *step.args[1:], like=step)
    replace(node, new)


def _round_before_pooling(node: Node, pool: Node) -> None:
    """Pool the codes instead, since rounding keeps the order of a channel's values."""
    x = pool.all_input_nodes[0]
    codes = repeated(node, pool, x, *node.args[1:], like=x)
    pooled = repeated(pool, node, codes, *pool.args[1:], like=pool)
    replace(node, repeated(node.all_input_nodes[0], node, pooled, 0, like=pool))


def _is_pooled(node: Node) -> bool:
    pool = node.all_input_nodes[0] if node.target is operator.getitem else None
    alone = pool is not None and len(pool.users) == len(node.users) == 1
    return alone and packet(pool) is POOL and bool(node.args[1] == 0)  # type: ignore[arg-type]


def _channels(owner: torch.Tensor, view: torch.Tensor, vector: torch.Tensor) -> tuple[list[int], list[int]] | None:
    """The shape and the order of axes in which a vector along the view's channels lies along the owner's."""
    axis = max(range(-vector.ndim, 0), key=lambda axis: vector.shape[axis])
    step, count, order = view.stride(axis), view.shape[axis], memory_order(owner)
    shape, taken = [1] * owner.ndim, 1
    for place in reversed(order):
        if not same(taken, count) and not same(owner.shape[place], 1) and same(owner.stride(place), step * taken):
            shape[place], taken = owner.shape[place], taken * owner.shape[place]
    if not fake_tensors.static(shape) or not same(math.prod(shape), math.prod(vector.shape)):
        return None
    return [int(shape[place]) for place in order], [order.index(place) for place in range(owner.ndim)]


def _viewed(vector: Node, before: Node, shape: list[int], order: list[int]) -> Node:
    return inserted(before, aten.permute.default, inserted(before, aten.view.default, vector, shape), order)


def spell_out_roundings(graph: Graph) -> None:
    """Those that joined no layer become pointwise operators, which fuse with the work around them."""
    for node in [node for node in graph.nodes if node.target in (QUANTIZE, DEQUANTIZE)]:
        x, multiplier, offset = node.args[:3]
        if node.target is QUANTIZE:
            scaled = inserted(node, aten.addcmul.default, offset, x, multiplier)
            set_facts(scaled, dataclasses.replace(facts(scaled), starts_rounding=True))
            result = inserted(node, aten.floor.default, scaled)
        else:
            centred = inserted(node, aten.sub.Tensor, x, inserted(node, aten.floor.default, offset))
            result = inserted(node, aten.div.Tensor, centred, multiplier)
        converted = inserted(node, torch_compat.aten_to_copy.default, result, result=value(node))
        converted.kwargs = {"dtype": value(node).dtype}
        replace(node, converted)
        graph.erase_node(node)
