"""Moves the conversions that feed a layer up to where their tensor is computed, so that its kernel stores it narrow.

These conversions are autocast's casts, and the roundings of a calibrated model.
"""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from tilewright.graph import fake_tensors
from tilewright.graph.editing import inserted, repeated, replace
from tilewright.graph.facts import tensor_of, value
from tilewright.graph.fake_tensors import MAX_POOL, aten, is_view, operand, packet, same
from tilewright.graph.int8_operators import QUANTIZE
from tilewright.graph.model_graph import ModelGraph
from tilewright.ops.aten.tracing import memory_order
from tilewright.search_space.graph_knobs import GraphKnobs

_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.convolution)


class _VectorView(NamedTuple):
    """The shape that a vector is viewed in, and the permutation that is then applied to it."""

    shape: list[int]
    permutation: list[int]


def narrow_early(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Move each rounding, and each narrowing cast that only products read, directly behind its tensor's producer."""
    if not knobs.narrow_early:
        return
    conversions = [node for node in graph.nodes if node.target is QUANTIZE or fake_tensors.is_cast(node)]
    for node in conversions:
        if (node.target is QUANTIZE or _narrows_for_products(node)) and fake_tensors.is_plain(value(node)):
            _hoist(node)
    if conversions:
        graph.remove_unused()


def _narrows_for_products(cast: Node) -> bool:
    return tensor_of(cast).itemsize < tensor_of(operand(cast)).itemsize and _only_products_read(cast)


def _only_products_read(node: Node) -> bool:
    return all(_only_products_read(user) if is_view(user) else packet(user) in _PRODUCTS for user in node.users)


def _hoist(conversion: Node) -> None:
    """Convert the tensor that the conversion's operand views, and take the same views of the result."""
    source, *vectors = conversion.all_input_nodes
    owner, views = source, []
    while is_view(owner):
        views.append(owner)
        owner = operand(owner)
    if owner.op != "call_function" or any(vector.op != "placeholder" for vector in vectors):
        return
    if views and not (
        all(map(fake_tensors.keeps_elements, views))
        and fake_tensors.has_no_gaps(tensor_of(owner))
        and fake_tensors.same_strides(tensor_of(conversion), tensor_of(source))
    ):
        return
    if vectors and not views and _is_pooled(owner) and tensor_of(vectors[0]).shape[-2:] == (1, 1):
        _round_before_pooling(conversion, pooled=owner)
        return
    successor = owner.next
    if vectors and views:
        along = _along_owner(tensor_of(owner), tensor_of(source), tensor_of(vectors[0]))
        if along is None:
            return
        vectors = [_viewed(vector, successor, along) for vector in vectors]
    if successor is conversion:
        return
    converted = repeated(conversion, successor, owner, *vectors, like=owner)
    for view in reversed(views):
        converted = repeated(view, conversion, converted, *view.args[1:], like=view)
    replace(conversion, converted)


def _is_pooled(node: Node) -> bool:
    """Tell whether the node is the values of a max pool, with one reader and with the pool's indices unused."""
    if node.target is not operator.getitem or node.args[1] != 0:
        return False
    pool = operand(node)
    return packet(pool) is MAX_POOL and len(pool.users) == len(node.users) == 1


def _round_before_pooling(rounding: Node, pooled: Node) -> None:
    """Pool the codes instead of the values. Rounding keeps the order of a channel's values, so the result is equal."""
    pool = operand(pooled)
    x = operand(pool)
    codes = repeated(rounding, pool, x, *rounding.args[1:], like=x)
    new_pool = repeated(pool, rounding, codes, *pool.args[1:], like=pool)
    replace(rounding, repeated(pooled, rounding, new_pool, 0, like=pool))


def _along_owner(owner: torch.Tensor, view: torch.Tensor, vector: torch.Tensor) -> _VectorView | None:
    """Find how a vector along the view's channels must be viewed to broadcast over the same elements of the owner.

    The channels may span several axes of the owner, as heads and depth do. Returns None if they match no run of axes.
    """
    channel_axis = max(range(-vector.ndim, 0), key=lambda axis: vector.shape[axis])
    channel_stride, channels = view.stride(channel_axis), view.shape[channel_axis]
    order = memory_order(owner)
    shape, covered = [1] * owner.ndim, 1
    for axis in reversed(order):
        extent = owner.shape[axis]
        if not same(covered, channels) and not same(extent, 1) and same(owner.stride(axis), channel_stride * covered):
            shape[axis] = extent
            covered = covered * extent
    if not fake_tensors.static(shape) or not same(math.prod(shape), math.prod(vector.shape)):
        return None
    return _VectorView([int(shape[axis]) for axis in order], [order.index(axis) for axis in range(owner.ndim)])


def _viewed(vector: Node, before: Node, view: _VectorView) -> Node:
    reshaped = inserted(before, aten.view.default, vector, view.shape)
    return inserted(before, aten.permute.default, reshaped, view.permutation)
