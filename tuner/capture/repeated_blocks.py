"""Lowers Dynamo's graph to ATen, and traces each repeated block only once.

Dynamo has by then unrolled the model's Python, so layer indices and caches are plain nodes. Two runs of nodes are the
same block if they make the same calls, with the same constants, on tensors of the same symbolic layout. AOTAutograd
traces one of them alone, and then the graph with an opaque operator in the place of each. Copies of the trace replace
those.

A block changes none of its inputs and returns new tensors, so AOTAutograd still sees every mutation and alias that
matters outside it. Whatever does not qualify stays in the graph, and is traced as usual.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tilewright import torch_compat
from tilewright.capture.fake_layouts import layout_of
from tilewright.graph.facts import value
from tilewright.graph.fake_tensors import is_dense
from tilewright.ops.aten.tracing import memory_order

# A block's own trace costs about as much as this many nodes.
_FEWEST_SAVED_NODES = 24
_FEWEST_NODES = 3

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def lowered(module: GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Callable[..., Any]:
    """What AOTAutograd makes of `module` with `compiler` for its ATen graph. Call it under the tracing lock."""

    def inlining(aten: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        _inline(aten)
        return compiler(aten, examples)

    try:
        _calls[:] = _repeated(module.graph)
        if _calls:
            return _through_aot(_outlined(module), inputs, inlining)
    except _Differs:
        pass
    finally:
        _calls.clear()
    return _through_aot(module, inputs, compiler)


def _through_aot(module: GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Callable[..., Any]:
    def with_gradients(graph: GraphModule, _: Any) -> Any:
        if _calls:
            raise _Differs
        return torch_compat.make_boxed_func(graph.forward)

    lower = torch_compat.aot_autograd(inference_compiler=compiler, fw_compiler=with_gradients)
    compiled: Callable[..., Any] = lower(module, inputs)
    return compiled


class _Differs(Exception):
    """A block is not called as it was traced."""


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


class _Run:
    """Consecutive nodes of Dynamo's graph."""

    def __init__(self, nodes: Sequence[Node], forms: dict[Node, int]) -> None:
        self.nodes, own = nodes, set(nodes)
        self.inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in own))
        self.outputs = [node for node in nodes if not own.issuperset(node.users)]
        places = {node: place for place, node in enumerate((*self.inputs, *nodes))}
        wiring = tuple((forms[node], *map(places.get, node.all_input_nodes)) for node in nodes)
        self.key = wiring, tuple(map(places.get, self.outputs))


@dataclass(frozen=True)
class _Block:
    """The ATen graph of a run, and the settings and inputs that it was traced with."""

    module: GraphModule
    conditions: Hashable


@dataclass(frozen=True)
class _Call:
    run: _Run
    block: _Block


_calls: list[_Call] = []  # those of the graph that is being lowered


def _repeated(graph: Graph) -> list[_Call]:
    """The longest runs that repeat: first those between nodes that do not, then those of ever smaller modules."""
    nodes = list(itertools.takewhile(torch_compat.keeps_settings, graph.nodes))
    forms = _forms(nodes)
    stretches: list[Sequence[Node]] = [
        list(group) for repeats, group in itertools.groupby(nodes, forms.__contains__) if repeats
    ]
    blocks: dict[Hashable, _Block | None] = {}
    found: list[_Call] = []
    depth = 0
    while stretches:
        alike = defaultdict(list)
        for stretch in stretches:
            for _, group in itertools.groupby(stretch, lambda node: _modules(node)[:depth]):  # noqa: B023
                if len(members := list(group)) >= _FEWEST_NODES:
                    run = _Run(members, forms)
                    alike[run.key].append(run)
        stretches = []
        for key, runs in alike.items():
            if key not in blocks and (len(runs) - 1) * len(runs[0].nodes) >= _FEWEST_SAVED_NODES:
                blocks[key] = _traced(runs[0])
            if block := blocks.get(key):
                found += (_Call(run, block) for run in runs)
            else:
                stretches += (run.nodes for run in runs if any(len(_modules(node)) > depth for node in run.nodes))
        depth += 1
    return found


def _modules(node: Node) -> list[str]:
    return list(node.meta.get("nn_module_stack") or ())


def _forms(nodes: Sequence[Node]) -> dict[Node, int]:
    """For each node that may be in a block, a number that it shares with those that make the same call."""
    layouts = {node: layout_of(_example(node)) for node in nodes}
    given = {id(_example(node)) for node in nodes if node.op == "placeholder"}
    numbers: dict[Hashable, int] = {}
    forms = {}
    for node in nodes:
        own = [layouts.get(each) for each in (node, *node.all_input_nodes)]
        # One that returns an input of the graph has most likely written to it, as to a cache.
        writes = isinstance(_example(node), torch.Tensor) and id(_example(node)) in given
        if torch_compat.is_torch_call(node) and None not in own and not writes:
            places: dict[Node, Any] = {source: _Place(place) for place, source in enumerate(node.all_input_nodes)}
            arguments = repr(torch.fx.node.map_arg((node.args, node.kwargs), places.__getitem__))
            forms[node] = numbers.setdefault((node.target, arguments, *own), len(numbers))
    counts = Counter(forms.values())
    return {node: form for node, form in forms.items() if counts[form] > 1}


@dataclass(frozen=True)
class _Place:
    place: int


def _traced(run: _Run) -> _Block | None:
    """None if the run is no function from tensors and sizes to new tensors."""
    if not all(isinstance(_example(node), torch.Tensor | torch.SymInt) for node in run.inputs):
        return None
    if not (run.outputs and all(isinstance(_example(node), torch.Tensor) for node in run.outputs)):
        return None
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in run.inputs}
    for place, node in enumerate(run.nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta["custom"] = {"place": place}  # torch passes it on to the ATen nodes
    graph.output(tuple(copies[node] for node in run.outputs))
    with torch_compat.detect_fake_mode():
        inputs = [_like(_example(node)) for node in run.inputs]
    conditions, found = _conditions(inputs), []

    def keep(aten: GraphModule, _: Any) -> Callable[..., Any]:
        found.extend([aten] * (not torch_compat.changes_inputs()))
        return torch_compat.boxed(lambda _: None)

    # It may work only under settings that the graph makes, such as autocast. A real error comes again in the graph.
    with contextlib.suppress(Exception), torch_compat.quiet_tracing():
        _through_aot(GraphModule(torch.nn.Module(), graph), inputs, keep)
    return _Block(found[0], conditions) if found and _is_function(found[0].graph, run) else None


def _is_function(graph: Graph, run: _Run) -> bool:
    inputs, results = graph.find_nodes(op="placeholder"), _results(graph)
    if (len(inputs), len(results)) != (len(run.inputs), len(run.outputs)):
        return False
    memories = Counter(x.untyped_storage() for x in map(value, (*inputs, *results)) if isinstance(x, torch.Tensor))
    # A later write to a result must reach each element once, and no other tensor.
    return all(
        memories[x.untyped_storage()] == 1 and layout_of(x) is not None and is_dense(x, memory_order(x))
        for x in map(value, results)
    )


def _results(graph: Graph) -> Sequence[Node]:
    results: Any = graph.output_node().args[0]
    return list(results)


def _like(example: Any) -> Any:
    """A tensor of the present fake mode, on memory of its own."""
    if not isinstance(example, torch.Tensor):
        return example
    shape, strides, offset = example.shape, example.stride(), example.storage_offset()
    if isinstance(offset, int) and not offset:
        like = torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)
    else:
        reach = 1 + offset + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        like = torch.empty(reach, dtype=example.dtype, device=example.device).as_strided(shape, strides, offset)
    return like.requires_grad_(example.requires_grad)


def _conditions(inputs: Sequence[Any]) -> Hashable:
    return torch_compat.tracing_settings(), layout_of([torch_compat.unwrapped(each) for each in inputs], grads=False)


def _outlined(module: GraphModule) -> GraphModule:
    """A copy with one node for each of `_calls`."""
    graph, copies = Graph(), dict[Node, Node]()
    ends = {call.run.nodes[-1]: number for number, call in enumerate(_calls)}
    inside = {node for call in _calls for node in call.run.nodes}
    for node in module.graph.nodes:
        if node not in inside:
            _annotate(copies.setdefault(node, graph.node_copy(node, copies.__getitem__)), like=node)
        elif node in ends:
            run = _calls[ends[node]].run
            results = graph.call_function(_checked_call, (ends[node], *map(copies.__getitem__, run.inputs)))
            copies |= {
                x: graph.call_function(operator.getitem, (results, place)) for place, x in enumerate(run.outputs)
            }
    copy = GraphModule(module, graph)
    copy.meta.update(module.meta)
    _annotate(copy, like=module)
    return copy


def _annotate(copy: Any, like: Any) -> None:
    """Dynamo says in attributes of its own where inputs came from."""
    vars(copy).update({name: item for name, item in vars(like).items() if name not in vars(copy)})


def _checked_call(number: int, *inputs: Any) -> Any:
    """Dynamo's examples show a tensor's last layout, and not the settings. Here both are those of the call itself."""
    if _conditions(inputs) != _calls[number].block.conditions:
        raise _Differs
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    return _OPAQUE(number, tensors, [each for each in inputs if not isinstance(each, torch.Tensor)])


def _opaque_results(number: int, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
    return [_like(value(node)) for node in _results(_calls[number].block.module.graph)]


torch.library.custom_op("tilewright::repeated_block", _opaque_results, mutates_args=()).register_fake(_opaque_results)
_OPAQUE = torch.ops.tilewright.repeated_block.default
torch.fx.node.has_side_effect(_OPAQUE)  # a block may assert or draw random numbers, though nothing reads its results


def _inline(module: GraphModule) -> None:
    graph = module.graph
    sizes: dict[Any, Node] = {}  # the first node that computes each
    for node in list(graph.nodes):
        if node.target is _OPAQUE:
            with graph.inserting_before(node):
                results = _pasted(module, node, sizes)
            for user in list(node.users):
                user.replace_all_uses_with(results[user.args[1]])
                graph.erase_node(user)
            graph.erase_node(node)
        elif isinstance(value(node), torch.SymInt):
            sizes.setdefault(layout_of(value(node)), node)
    graph.eliminate_dead_code()
    module.recompile()


def _pasted(module: GraphModule, opaque: Any, sizes: dict[Any, Node]) -> list[Node]:
    """Copy the block into the graph, and return its results. The copies share their fake tensors."""
    number, tensors, numbers = opaque.args
    call, given = _calls[number], {True: iter(tensors), False: iter(numbers)}
    block = call.block.module
    copies: dict[Node, Any] = {}
    for node in block.graph.nodes:
        size = layout_of(value(node)) if isinstance(value(node), torch.SymInt) else None
        if node.op == "placeholder":
            copies[node] = next(given[isinstance(value(node), torch.Tensor)])
        elif size in sizes:
            copies[node] = sizes[size]
        elif node.op != "output":
            copies[node] = copy = module.graph.node_copy(node, copies.__getitem__)
            origin = call.run.nodes[copy.meta.pop("custom", {}).get("place", 0)]
            copy.meta |= {name: origin.meta.get(name) for name in ("nn_module_stack", "stack_trace")}
            if node.op == "get_attr":
                copy.target = f"block{number}{node.target}"
                setattr(module, copy.target, getattr(block, node.target))
            if size is not None:
                sizes[size] = copy
    return [copies[node] for node in _results(block.graph)]
