"""Recognises a GELU or a SiLU that a model spells out, so that it can become the epilogue of a layer."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Node

from tilewright import torch_compat
from tilewright.graph.editing import call_with, inserted, replace
from tilewright.graph.facts import tensor_of, value
from tilewright.graph.fake_tensors import aten, is_plain, packet
from tilewright.graph.model_graph import ModelGraph
from tilewright.search_space.graph_knobs import GraphKnobs

_SMOOTH_OPERATORS = (aten.tanh, aten.erf, aten.sigmoid, aten.add, aten.mul, aten.div, aten.pow)
# Each activation is an operator with its keyword arguments.
_ACTIVATIONS: tuple[tuple[Callable[..., torch.Tensor], dict[str, str]], ...] = (
    (aten.gelu.default, {}),
    (aten.gelu.default, {"approximate": "tanh"}),
    (aten.silu.default, {}),
)
_MOST_FORMULA_NODES = 12


def name_activations(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Replace each formula in one tensor that is a GELU or a SiLU with that operator."""
    if not knobs.name_activations:
        return
    replaced = False
    for x in graph.nodes:
        # Each of these formulas reads x at least twice.
        is_candidate = len(x.users) > 1 and any(map(_is_smooth, x.users)) and is_plain(value(x))
        if is_candidate and tensor_of(x).is_floating_point():
            replaced |= _replace_formula(x)
    if replaced:
        graph.remove_unused()


def _replace_formula(x: Node) -> bool:
    """Evaluate the nodes that depend on x alone on a grid, and replace the first that agrees with an activation.

    Smooth functions that agree on a fine grid are taken to be the same. Returns whether a node was replaced.
    """
    if _next_node({x}) is None:
        return False
    with torch_compat.unset_fake_temporarily():
        grid = torch.linspace(-12, 12, 193, dtype=torch.float64, device="cpu")
        results = {x: grid}
        while len(results) <= _MOST_FORMULA_NODES:
            node = _next_node(set(results))
            if node is None or tensor_of(node).dtype != tensor_of(x).dtype:
                break
            results[node] = call_with(node, results.__getitem__)
            for activation, options in _ACTIVATIONS:
                if torch.allclose(results[node], activation(grid, **options), rtol=0, atol=1e-7):
                    replace(node, inserted(node, activation, x, kwargs=options, result=value(node)))
                    return True
    return False


def _next_node(known: set[Node]) -> Node | None:
    """Return the first smooth operator in the graph that reads only the `known` nodes, if there is one."""
    users = (user for node in known for user in node.users if user not in known)
    return min((user for user in users if _is_smooth(user) and known.issuperset(user.all_input_nodes)), default=None)


def _is_smooth(node: Node) -> bool:
    return packet(node) in _SMOOTH_OPERATORS and not node.kwargs.get("rounding_mode")
