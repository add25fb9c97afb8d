"""Computes once what a compiled graph would otherwise compute from nothing in every call, such as `arange(1)`.

Such steps have no kernel, and each would interrupt the native run of the others. What depends on a weight is left in
the graph, since a compiled model's weights may change.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from tilewright import torch_compat
from tilewright.graph import fake_tensors
from tilewright.graph.editing import call_with
from tilewright.graph.facts import GraphInput, InputKind, set_value, tensor_of, value
from tilewright.graph.groups import Group
from tilewright.graph.model_graph import ModelGraph
from tilewright.ops.aten import caches

_MOST_ELEMENTS = 1 << 20  # a larger tensor is not worth keeping in memory between calls


def with_literals_as_inputs(original: ModelGraph) -> tuple[ModelGraph, list[torch.Tensor]]:
    """Return a copy of the graph that takes such tensors as further inputs, after its own, and the tensors."""
    graph = original.copy()
    known = _computed(graph)
    read = [fake_tensors.root(node) for node in known if not all(user in known for user in node.users)]
    literals = {node: _with_traced_strides(known[node], node) for node in read}
    for node in graph.fx.find_nodes(op="get_attr", sort=False):
        attribute = operator.attrgetter(str(node.target))(graph.module)
        if fake_tensors.is_plain(attribute) and fake_tensors.is_plain(value(node)):
            literals[node] = attribute
    if not literals:
        return original, []

    inputs, first_step = list(graph.inputs), graph.nodes[len(graph.inputs)]
    with graph.fx.inserting_before(first_step):
        for node in literals:
            placeholder = graph.fx.placeholder(f"literal_{len(inputs)}")
            set_value(placeholder, value(node))
            node.replace_all_uses_with(placeholder)
            inputs.append(GraphInput(placeholder.name, InputKind.WEIGHT))
    for node in reversed(graph.nodes):
        if (node in known or node in literals) and not node.users:
            graph.fx.erase_node(node)
    return ModelGraph(graph.module, inputs), list(literals.values())


def _computed(graph: ModelGraph) -> dict[Node, object]:
    """Run each node that depends on no input, unless its result must be a new tensor in every call."""
    must_be_new = fake_tensors.returned(graph.fx)
    for node in graph.nodes:
        if node.target is caches.write or torch_compat.mutates(node.target):
            must_be_new.update(map(fake_tensors.root, node.all_input_nodes))
    # A step with several results runs as a whole or not at all.
    must_be_new |= {node.all_input_nodes[0] for node in must_be_new if node.target is operator.getitem}
    known: dict[Node, object] = {}
    for node in graph.nodes:
        if node not in must_be_new and all(source in known for source in node.all_input_nodes) and _can_keep(node):
            known[node] = call_with(node, known.__getitem__)
    return known


def _can_keep(node: Node) -> bool:
    """Tell whether a node gives the same small tensors whenever its operands are the same."""
    target = node.target
    if isinstance(target, torch_compat.OpOverload):
        is_pure = target.namespace == "aten" and torch.Tag.nondeterministic_seeded not in target.tags
    else:
        is_pure = isinstance(target, Group) or target is operator.getitem
    results = value(node) if isinstance(value(node), tuple | list) else [value(node)]
    return is_pure and not torch_compat.mutates(target) and all(map(_is_small, results))


def _is_small(result: object) -> bool:
    if not (fake_tensors.is_plain(result) and fake_tensors.static((*result.shape, *result.stride()))):
        return False
    return result.is_cpu and result.numel() <= _MOST_ELEMENTS


def _with_traced_strides(tensor: object, node: Node) -> torch.Tensor:
    assert isinstance(tensor, torch.Tensor)
    traced = tensor_of(node)
    if tensor.stride() == traced.stride():
        return tensor
    return tensor.new_empty_strided(traced.shape, traced.stride()).copy_(tensor)
