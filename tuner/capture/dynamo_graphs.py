"""Lowers a graph of Dynamo's to ATen, through the same `RepeatedCalls` as a capture ahead of time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import Argument

from tilewright import torch_compat
from tilewright.capture.repeated_calls import RepeatedCalls

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def lowered(module: GraphModule, inputs: Sequence[object], compiler: Compiler) -> Callable[..., Any]:
    """Return what AOTAutograd makes of `module`, with `compiler` for its ATen graph. Hold the tracing lock."""

    def with_gradients(graph: GraphModule, _: object) -> object:
        return torch_compat.make_boxed_func(graph.forward)

    lower = torch_compat.aot_autograd(inference_compiler=compiler, fw_compiler=with_gradients)
    compiled: Callable[..., Any] = lower(_through_repeated_calls(module), inputs)
    return compiled


def _through_repeated_calls(module: GraphModule) -> GraphModule:
    """Return a copy in which one node makes a `RepeatedCalls`, and the others pass their calls to that."""
    graph, copies = Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            copies[node] = graph.node_copy(node)
            _copy_annotations(node, copies[node])
    calls = graph.call_function(_start)
    for node in module.graph.nodes:
        if node in copies:
            continue
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "output":
            graph.output(map_arg(args[0], lambda result: graph.call_function(_traced, (calls, result))))
        else:
            function, args = _function_and_arguments(module, node, args)
            copies[node] = graph.call_function(_passing_on(function), (calls, args, kwargs))
            copies[node].meta = dict(node.meta)
    copy = torch_compat.lazy_graph_module(module, graph)
    copy.meta.update(module.meta)
    _copy_annotations(module, copy)
    return copy


def _copy_annotations(original: object, copy: object) -> None:
    """Copy the attributes in which Dynamo says where inputs came from."""
    vars(copy).update({name: item for name, item in vars(original).items() if name not in vars(copy)})


def _function_and_arguments(
    module: GraphModule, node: Node, args: Sequence[Argument]
) -> tuple[Callable[..., Any], Sequence[Argument]]:
    """Spell a node's call as a `TorchFunctionMode` would see it: a tensor's methods and properties are functions."""
    first = node.args[0] if node.args else None
    on_tensor = isinstance(first, Node) and type(first.meta.get("example_value")) is torch_compat.FakeTensor
    if node.target is getattr and on_tensor and args[1] in ("T", "mT"):
        return getattr(torch.Tensor, str(args[1])).__get__, args[:1]
    if callable(node.target):
        return node.target, args
    name = node.target
    if node.op == "call_module":
        return module.get_submodule(name), args
    if on_tensor and hasattr(torch.Tensor, name):
        return getattr(torch.Tensor, name), args
    return lambda owner, *others, **named: getattr(owner, name)(*others, **named), args


def _start() -> RepeatedCalls:
    return RepeatedCalls()


def _passing_on(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(calls: RepeatedCalls, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return calls.call(function, tuple(args), dict(kwargs))

    return call


def _traced(calls: RepeatedCalls, result: object) -> object:
    return calls.traced(result)
