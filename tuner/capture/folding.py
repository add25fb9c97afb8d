"""Computes once, while a model is captured, all that depends on its weights alone."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from tilewright import torch_compat
from tilewright.graph.facts import set_value, value
from tilewright.graph.fake_tensors import Unsupported, is_cast, root
from tilewright.ops.sparse.matrix import Matrix


def fold_constants(module: GraphModule, weights: Sequence[torch.Tensor | Matrix]) -> list[torch.Tensor | Matrix]:
    """Compute each node that no input of the call bears on, and make it an input if the rest of the graph reads it.

    Return the values of those new inputs.

    Args:
        module: The graph, whose last inputs are the weights. It is changed in place.
    """
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch_compat.aten_assert_tensor_metadata.default):
        graph.erase_node(node)
    graph.eliminate_dead_code()
    _merge_equal_scalars(graph)
    inputs = list(graph.find_nodes(op="placeholder"))
    known = _known_values(module, dict(zip(inputs[len(inputs) - len(weights) :], weights, strict=True)))
    # A view stays in the graph, so that the memory behind it is stored once.
    read = dict.fromkeys(root(node) for node in known if any(user not in known for user in node.users))
    folded: list[torch.Tensor | Matrix] = []
    for node in read:
        if node.op == "placeholder":
            continue
        fake, tensor = value(node), known[node]
        if isinstance(tensor, Matrix):
            fake = dataclasses.replace(fake, is_steady=True)
        elif not (isinstance(fake, torch.Tensor) and isinstance(tensor, torch.Tensor)):
            raise Unsupported(f"it reads a number out of a weight, by {node.target}")
        elif tensor.stride() != fake.stride():
            tensor = tensor.new_empty_strided(fake.shape, fake.stride()).copy_(tensor)
        with graph.inserting_after(inputs[-1]):
            inputs.append(graph.placeholder(f"folded_{len(inputs)}"))
        set_value(inputs[-1], fake)
        folded.append(tensor)
        node.replace_all_uses_with(inputs[-1])
    for node in reversed(known):
        if node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    return folded


def _merge_equal_scalars(graph: Graph) -> None:
    """Keep one node for each scalar. As separate inputs, equal ones would hide that their users repeat each other."""
    first: dict[str, Node] = {}
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.scalar_tensor.default):
        kept = first.setdefault(repr((node.args, node.kwargs)), node)
        if kept is not node and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(kept)
            graph.erase_node(node)


def _known_values(module: GraphModule, weights: dict[Node, object]) -> dict[Node, object]:
    """Return the value of each weight, of each literal, and of each node that reads only such values, in order."""
    known = dict(weights)
    for node in module.graph.nodes:
        if node.op == "get_attr":
            known[node] = literal = operator.attrgetter(node.target)(module)
            if not isinstance(literal, torch.Tensor):
                raise Unsupported("it has a branch or a loop of torch's, such as torch.cond")
            mode = value(module.graph.find_nodes(op="placeholder")[0]).fake_mode
            set_value(node, mode.from_tensor(literal, static_shapes=True))
        elif node.op == "call_function" and all(map(known.__contains__, node.all_input_nodes)) and _can_fold(node):
            arguments: Any = map_arg((node.args, node.kwargs), known.__getitem__)  # type: ignore[arg-type]
            known[node] = node.target(*arguments[0], **arguments[1])
    return known


def _can_fold(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_size = isinstance(value(node), torch.SymInt)
    return not (is_random or is_size or torch_compat.mutates(node.target) or _is_cast_of_filters(node))


def _is_cast_of_filters(node: Node) -> bool:
    """Tell whether the node is autocast's cast of a convolution's weight.

    A layer's packing makes that cast itself, after it has folded a batch norm in.
    """
    return is_cast(node) and node.all_input_nodes[0].op == "placeholder" and all(map(_is_convolution_layer, node.users))


def _is_convolution_layer(node: Node) -> bool:
    if node.target is not torch.ops.aten.convolution.default:
        return False
    is_transposed = node.args[6]
    return not is_transposed and value(node).ndim <= 4
