"""Passes that keep tensors between int8 layers in bfloat16, which rounds far less than those layers do anyway."""

from __future__ import annotations

import dataclasses

import torch
from torch.fx import Node

from tilewright.graph import fake_tensors
from tilewright.graph.editing import evaluated
from tilewright.graph.facts import set_value, tensor_of, value
from tilewright.graph.fake_tensors import ATTENTION, operand, operands_of, same, with_dtype
from tilewright.graph.int8_layers import CalibratedLayer, CalibratedLinear
from tilewright.graph.int8_operators import QUANTIZE
from tilewright.graph.model_graph import ModelGraph
from tilewright.search_space.graph_knobs import GraphKnobs


def narrow_attention(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Run attention in bfloat16 where int8 layers compute its operands and its result is rounded to codes.

    The keys lose their bias first. It can be large enough to swamp them in bfloat16, and softmax ignores it.
    """
    if knobs.narrow_attention:
        for attention in graph.calls_of(ATTENTION):
            _narrow_attention(attention)


def narrow_shortcuts(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Store in bfloat16 what one int8 layer computes only for another to add just before it rounds to codes."""
    if not knobs.narrow_shortcuts:
        return
    for node in graph.nodes:
        layer = node.target
        if isinstance(layer, CalibratedLayer) and layer.output and layer.op.residual_dtype == "float32":
            shortcut = operand(node, 1)
            if isinstance(shortcut.target, CalibratedLayer) and len(shortcut.users) == 1:
                shortcut.target = shortcut.target.with_op(dtype="bfloat16")
                _give_bfloat16(shortcut)
                node.target = layer.with_op(residual_dtype="bfloat16")


def _narrow_attention(attention: Node) -> None:
    """Make an attention and its q, k and v bfloat16, if only int8 layers feed it and its result is quantised."""
    query, key, values = operands_of(attention)[:3]
    readers = [reader for result in attention.users for reader in result.users]
    if tensor_of(query).dtype != torch.float32 or [reader.target for reader in readers] != [QUANTIZE]:
        return
    layers: dict[Node, CalibratedLinear] = {}  # a model may compute several of the three in one layer
    for owner in map(fake_tensors.root, (query, key, values)):
        if not isinstance(owner.target, CalibratedLinear):
            return
        layers[owner] = owner.target
    views = [view for owner in layers for view in _views_of(owner)]
    narrowed = [*layers, *views]
    if attention.kwargs.get("attn_mask") in narrowed:
        return
    if any(user is not attention and user not in views for node in narrowed for user in node.users):
        return
    key_columns = _key_columns(query, key, values)
    if key_columns is None:
        return

    key_owner = fake_tensors.root(key)
    unbiased = dataclasses.replace(layers[key_owner].parts[0], unbiased=key_columns)
    layers[key_owner] = dataclasses.replace(layers[key_owner], parts=(unbiased,))
    for owner, layer in layers.items():
        owner.target = layer.with_op(dtype="bfloat16")
        _give_bfloat16(owner)
    for view in views:
        set_value(view, evaluated(view))
    result, *statistics = value(attention)
    set_value(attention, (with_dtype(result, torch.bfloat16), *statistics))
    for item in attention.users:
        _give_bfloat16(item)


def _key_columns(query: Node, key: Node, values: Node) -> range | None:
    """Return the keys' columns in their layer's result, or None unless the queries and values read none of them."""
    key_columns = _columns(key)
    if key_columns is None:
        return None
    for other in (query, values):
        if fake_tensors.root(other) is fake_tensors.root(key):
            columns = _columns(other)
            if columns is None or set(columns) & set(key_columns):
                return None
    return key_columns


def _columns(heads: Node) -> range | None:
    """Return the columns of a layer's result that `heads` views, if they are one run and each row is a token."""
    view, width = tensor_of(heads), tensor_of(fake_tensors.root(heads)).shape[-1]
    _, head_count, _, depth = view.shape
    start = view.storage_offset()
    axes = zip(view.shape[1:], view.stride()[1:], (depth, width, 1), strict=True)
    if not all(same(stride, wanted) or same(extent, 1) for extent, stride, wanted in axes):
        return None
    if not fake_tensors.static((start, head_count, depth)) or start + head_count * depth > width:
        return None
    return range(int(start), int(start + head_count * depth))


def _views_of(node: Node) -> list[Node]:
    """List the single tensors that view the node, directly or not, each after its source."""
    views = []
    for user in node.users:
        if fake_tensors.is_view(user) and isinstance(value(user), torch.Tensor):
            views += [user, *_views_of(user)]
    return views


def _give_bfloat16(node: Node) -> None:
    set_value(node, with_dtype(tensor_of(node), torch.bfloat16))
