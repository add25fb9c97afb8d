"""Takes out repeated and idle work, so that a model has one form however it was spelled or traced."""

from __future__ import annotations

import sympy
import torch
from torch.fx import Node

from tilewright import torch_compat
from tilewright.graph import fake_tensors
from tilewright.graph.editing import inserted, replace
from tilewright.graph.facts import tensor_of, value
from tilewright.graph.fake_tensors import ATTENTION, aten, hint, is_plain, operand, same
from tilewright.graph.int8_operators import QUANTIZE
from tilewright.graph.model_graph import ModelGraph
from tilewright.search_space.graph_knobs import GraphKnobs


def canonicalize(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Remove copies that change nothing and calls that repeat an earlier one, and simplify attention and `cat`."""
    returned = fake_tensors.returned(graph.fx)
    first_calls: dict[str, Node] = {}
    for node in graph.nodes:
        if node.target is aten.cat.default:
            _drop_empty_parts(node)
        if node.target is ATTENTION:
            _equate_key_lengths(node)
            _share_repeated_heads(node)
        # A returned tensor must keep its own memory, since the caller may write to it.
        if node in returned or node.op != "call_function":
            continue
        if node.target is aten.clone.default and _copies_nothing(node):
            replace(node, operand(node))
        elif _is_repeatable(node):
            call = repr((node.target, torch.fx.node.map_arg((node.args, node.kwargs), _identity)))
            first = first_calls.setdefault(call, node)
            if first is not node:
                replace(node, first)
    graph.remove_unused()


def _identity(node: Node) -> Node | int | sympy.Expr:
    """Identify an operand. Two nodes that compute the same size count as one."""
    return fake_tensors.expression(value(node)) if fake_tensors.is_size(node) else node


def _copies_nothing(clone: Node) -> bool:
    """Tell whether the clone's users cannot tell it from its source. Dropout leaves such clones behind."""
    source = value(operand(clone))
    if not (is_plain(source) and fake_tensors.same_strides(tensor_of(clone), source)):
        return False
    # A view such as as_strided addresses the storage itself, and would see other elements in the source's.
    if any(getattr(user.target, "is_view", False) and not fake_tensors.is_view(user) for user in clone.users):
        return False
    return same(source.storage_offset(), 0)


def _is_repeatable(node: Node) -> bool:
    """Tell whether a second call with the same arguments would give the same tensor, and do nothing else."""
    target = node.target
    return (
        isinstance(target, torch_compat.OpOverload)
        and (target.namespace == "aten" or target is QUANTIZE)
        and isinstance(value(node), torch.Tensor)
        and torch.Tag.nondeterministic_seeded not in target.tags
        and not node.is_impure()
    )


def _drop_empty_parts(cat: Node) -> None:
    """Drop the empty tensors from a `cat`. A cache starts as an empty vector, which torch joins to any tensor."""
    parts: list[Node] = []
    torch.fx.node.map_arg(cat.args[0], parts.append)
    kept = [part for part in parts if not any(same(extent, 0) for extent in tensor_of(part).shape)]
    # An empty part can still decide the dtype of the result.
    if len(kept) < len(parts) and any(tensor_of(part).dtype == tensor_of(cat).dtype for part in kept):
        cat.update_arg(0, kept)


def _equate_key_lengths(attention: Node) -> None:
    """Make torch record that the keys, the values and the mask have one length. Comparing the sizes does that."""
    key_length = tensor_of(operand(attention, 1)).shape[2]
    lengths = [tensor_of(operand(attention, 2)).shape[2]]
    mask = attention.kwargs.get("attn_mask")
    if isinstance(mask, Node):
        lengths += tensor_of(mask).shape[-1:]
    for length in lengths:
        if hint(length) == hint(key_length):
            bool(length == key_length)


def _share_repeated_heads(attention: Node) -> None:
    """Pass grouped keys and values without the copies that repeat each head, since attention shares heads itself."""
    keys, values = _before_repeating(operand(attention, 1)), _before_repeating(operand(attention, 2))
    if keys and values and fake_tensors.same_shape(tensor_of(keys), tensor_of(values)):
        attention.update_arg(1, inserted(attention, aten.select.int, keys, 2, 0))
        attention.update_arg(2, inserted(attention, aten.select.int, values, 2, 0))


def _before_repeating(heads: Node) -> Node | None:
    """Return the view (batch, heads, repeats, tokens, depth) that `heads` is a copy of, if its repeats are all one."""
    if heads.target not in fake_tensors.RESHAPES or operand(heads).target is not aten.clone.default:
        return None
    source = operand(operand(heads))
    expanded, result = tensor_of(source), tensor_of(heads)
    if expanded.ndim != 5 or not all(same(expanded.shape[axis], result.shape[axis]) for axis in (0, -2, -1)):
        return None
    return source if same(expanded.stride(2), 0) else None
