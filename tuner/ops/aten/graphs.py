"""This module stores an ATen graph as JSON data. Its hash names a traced operator, and workers replay it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.ops.aten.caches import CACHED_ATTENTION
from tilewright.ops.aten.codes import DECODE, ENCODE

_PYTHON_FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in (
        (operator, ("getitem", "add", "sub", "mul", "neg", "floordiv", "truediv", "mod", "pow")),
        (math, ("sqrt", "floor", "ceil", "trunc")),
        (torch, ("sym_float", "sym_int", "sym_max", "sym_min", "sym_sum")),
    )
    for name in names
} | {torch_compat.SYM_SQRT_NAME: torch_compat.sym_sqrt}
_OWN_OPERATORS = tuple(map(str, (CACHED_ATTENTION, ENCODE, DECODE)))
_TORCH_VALUES = (torch.dtype, torch.layout, torch.memory_format)


def name_of(target: object) -> str:
    """Return the name under which a node's target is stored."""
    return next((name for name, function in _PYTHON_FUNCTIONS.items() if function is target), str(target))


def to_data(graph: torch.fx.Graph, literals: Mapping[torch.fx.Node, torch.Tensor]) -> list[Any]:
    """Return a graph as JSON data: [kind or target, arguments, keywords] for each node, with no source names."""
    positions = {node: position for position, node in enumerate(graph.nodes)}

    def encoded(value: object) -> object:
        if isinstance(value, torch.fx.Node):
            return {"node": positions[value]}
        if isinstance(value, list | tuple):
            return list(map(encoded, value))
        if isinstance(value, float | complex):
            return {type(value).__name__: repr(value)}
        if isinstance(value, (*_TORCH_VALUES, torch.device)):
            return {"torch": str(value).removeprefix("torch.")}
        if value is None or isinstance(value, int | str):
            return value
        raise InputError(f"an operator's argument of type {type(value).__name__} cannot be traced")

    def entry(node: torch.fx.Node) -> list[object]:
        if node in literals:
            return ["literal", [encoded(literals[node].tolist())], {"dtype": encoded(literals[node].dtype)}]
        target = name_of(node.target) if node.op == "call_function" else node.op
        return [target, encoded(node.args), {name: encoded(value) for name, value in sorted(node.kwargs.items())}]

    return list(map(entry, graph.nodes))


def replayed(data: Sequence[Any] | None, device: torch.device) -> Callable[..., Any] | None:
    """Return a stored graph as a function of its inputs on `device`.

    Return None if there is no graph, or if this process lacks one of its operators.
    """
    graph = torch.fx.Graph()
    nodes: list[torch.fx.Node] = []

    def decoded(value: object) -> Any:
        if not isinstance(value, dict):
            return list(map(decoded, value)) if isinstance(value, list) else value
        ((kind, text),) = value.items()
        if kind == "torch":
            return device if text.startswith(("cpu", "cuda")) else getattr(torch, text)
        if kind == "node":
            return nodes[text]
        return complex(text) if kind == "complex" else float(text)

    for target, arguments, keywords in data or ():
        args, kwargs = tuple(decoded(arguments)), {name: decoded(value) for name, value in keywords.items()}
        if target in ("placeholder", "output"):
            nodes.append(graph.placeholder(f"x{len(nodes)}") if target == "placeholder" else graph.output(*args))
        elif target in ("literal", *_OWN_OPERATORS, *_PYTHON_FUNCTIONS) or target.partition(".")[0] in (
            "aten",
            "prims",
        ):
            function: Any = torch.tensor if target == "literal" else _PYTHON_FUNCTIONS.get(target)
            function = function or operator.attrgetter(target)(torch.ops)
            on_device = {"device": device} if target == "literal" and isinstance(args[0], list) else {}
            nodes.append(graph.call_function(function, args, kwargs | on_device))
        else:
            return None
    return torch.fx.GraphModule(torch.nn.Module(), graph).forward if data else None
