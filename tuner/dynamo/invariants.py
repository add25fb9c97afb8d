"""Splits off the steps of a compiled graph that give the same result in many calls, as saving a model folds them.

Literals, such as `arange(1)`, depend on no input. They have no kernel, so each would interrupt the native run of the
other steps. Invariants, such as a resized position embedding, depend only on weights and sizes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from tilewright import torch_compat
from tilewright.graph import fake_tensors
from tilewright.graph.editing import call_with
from tilewright.graph.facts import GraphInput, InputKind, facts, set_value, tensor_of, value
from tilewright.graph.groups import Group
from tilewright.graph.model_graph import ModelGraph, is_step
from tilewright.ops.aten import caches

_LARGEST_LITERAL = 1 << 20  # in elements; a larger tensor is not worth keeping in memory between calls
# Invariant steps that write fewer elements than this take microseconds, which is not worth a second plan.
_LEAST_INVARIANT_ELEMENTS = 1 << 18


class Split(NamedTuple):
    """A graph in two parts, whose nodes have the names that they had in the whole.

    Attributes:
        prologue: Takes the inputs of the whole graph, and returns the tensors that stay the same.
        rest: Takes the inputs of the whole graph and then those tensors, and returns the outputs of the whole graph.
    """

    prologue: ModelGraph
    rest: ModelGraph


def without_literals(graph: ModelGraph) -> tuple[ModelGraph, list[torch.Tensor]]:
    """Return a graph that takes this one's literals as further inputs, and their values."""
    literals = _derived_nodes(graph, ())
    # A tensor that the graph holds as an attribute may be the user's, and change. So nothing is computed from it.
    literals |= {node for node in graph.nodes if node.op == "get_attr" and fake_tensors.is_plain(value(node))}
    if (split := _split(graph, literals)) is None:
        return graph, []
    values: dict[Node, object] = {}
    for node in split.prologue.nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(str(node.target))(graph.module)
        elif node.op == "call_function":
            values[node] = call_with(node, values.__getitem__)
    results = split.prologue.fx.output_node().all_input_nodes
    return split.rest, [_with_traced_strides(values[node], tensor_of(node)) for node in results]


def split_at_invariants(graph: ModelGraph) -> Split | None:
    """Split off what depends only on weights and sizes. Return None if that is little work at the traced sizes."""
    invariants = _derived_nodes(graph, [node for node in graph.nodes if fake_tensors.is_size(node) or _is_weight(node)])
    results = (result for node in invariants if is_step(node) for result in _results(node))
    if sum(map(_traced_elements, results)) < _LEAST_INVARIANT_ELEMENTS:
        return None
    return _split(graph, invariants)


def _is_weight(node: Node) -> bool:
    return facts(node).is_weight and fake_tensors.is_plain(value(node))


def _derived_nodes(graph: ModelGraph, sources: Collection[Node]) -> set[Node]:
    """Return the sources and all that is computed from them alone, unless it must be a new tensor in every call."""
    must_be_new = fake_tensors.returned(graph.fx)
    for node in graph.nodes:
        if node.target in (caches.write, caches.APPENDED) or torch_compat.mutates(node.target):
            must_be_new.update(map(fake_tensors.root, node.all_input_nodes))
    # A step with several results runs as a whole or not at all.
    must_be_new |= {node.all_input_nodes[0] for node in must_be_new if node.target is operator.getitem}
    derived = set(sources)
    for node in graph.nodes:
        if node.op != "call_function" or node in must_be_new or not derived.issuperset(node.all_input_nodes):
            continue
        if _is_pure(node) and (sources or all(map(_is_small, _results(node)))):
            derived.add(node)
    return derived


def _is_pure(node: Node) -> bool:
    """Tell whether a node gives the same number, or the same tensors on the CPU, whenever its operands are the same."""
    target = node.target
    if isinstance(value(node), torch.SymFloat):
        return True
    if isinstance(target, torch_compat.OpOverload):
        is_random = torch.Tag.nondeterministic_seeded in target.tags
        if target.namespace != "aten" or is_random or torch_compat.mutates(target):
            return False
    elif not (isinstance(target, Group) or target is operator.getitem):
        return False
    return all(fake_tensors.is_plain(result) and result.is_cpu for result in _results(node))


def _results(node: Node) -> Sequence[object]:
    result = value(node)
    return result if isinstance(result, tuple | list) else [result]


def _is_small(result: object) -> bool:
    if not isinstance(result, torch.Tensor) or not fake_tensors.static((*result.shape, *result.stride())):
        return False
    return _traced_elements(result) <= _LARGEST_LITERAL


def _traced_elements(result: object) -> int:
    return math.prod(map(fake_tensors.hint, result.shape)) if isinstance(result, torch.Tensor) else 0


def _split(graph: ModelGraph, shared: set[Node]) -> Split | None:
    """Move the `shared` nodes into a prologue. Return None if the other nodes read no tensor that it would compute."""
    readers = {node for node in graph.nodes if node not in shared and not fake_tensors.is_size(node)}
    read = (node for node in graph.nodes if node in shared and not readers.isdisjoint(node.users))
    owners = (fake_tensors.root(node) for node in read if isinstance(value(node), torch.Tensor))
    names = list(dict.fromkeys(node.name for node in owners if node.op != "placeholder"))
    if not names:
        return None

    prologue, nodes = _detached_copy(graph)
    prologue.fx.output_node().args = ([nodes[name] for name in names],)
    _erase_unused(prologue, nodes.keys())

    rest, nodes = _detached_copy(graph)
    inputs = list(graph.inputs)
    with rest.fx.inserting_before(next(node for node in rest.nodes if node.op != "placeholder")):
        for name in names:
            placeholder = rest.fx.placeholder(f"precomputed_{len(inputs)}")
            set_value(placeholder, value(nodes[name]))
            nodes[name].replace_all_uses_with(placeholder)
            inputs.append(GraphInput(placeholder.name, InputKind.WEIGHT))
    _erase_unused(rest, {node.name for node in shared})
    return Split(prologue, ModelGraph(rest.module, inputs))


def _detached_copy(graph: ModelGraph) -> tuple[ModelGraph, dict[str, Node]]:
    """Return a copy, and its nodes by their names in the original. A plan computes sizes from the inputs' shapes, so in
    the copy no size keeps a tensor in use."""
    copy = graph.copy()
    for original, node in zip(graph.nodes, copy.nodes, strict=True):
        node.name = original.name
        if node.op == "call_function" and fake_tensors.is_size(node):
            node.target, node.args, node.kwargs = int, (), {}
    return copy, {node.name: node for node in copy.nodes}


def _erase_unused(graph: ModelGraph, names: Collection[str]) -> None:
    """Erase those of the named nodes that no other node needs. A group that stays keeps a node for each result."""
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.name not in names or node.op in ("placeholder", "output") or not needed.isdisjoint(node.users):
            needed.add(node)
    needed |= {item for node in needed if isinstance(node.target, Group) for item in node.users}
    for node in reversed(graph.nodes):
        if node not in needed:
            graph.fx.erase_node(node)


def _with_traced_strides(tensor: object, traced: torch.Tensor) -> torch.Tensor:
    assert isinstance(tensor, torch.Tensor)
    if tensor.stride() == traced.stride():
        return tensor
    return tensor.new_empty_strided(traced.shape, traced.stride()).copy_(tensor)
