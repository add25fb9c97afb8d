"""Cuts an exported graph into sparse steps and the dense regions between them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tilewright import torch_compat
from tilewright.dynamo.sparse import products, rules
from tilewright.dynamo.sparse.steps import Rule, SparseStep
from tilewright.graph import sparse_product
from tilewright.graph.fake_tensors import Unsupported
from tilewright.ops.sparse.matrix import Matrix
from tilewright.ops.sparse.reading import is_sparse, read
from tilewright.search_space.operators.sparse import Spmm

MakeStep = Callable[[Any, Rule | None], SparseStep]
Compile = Callable[[GraphModule], Callable[..., Any]]

_EPILOGUES = ("relu", "gelu", "silu")


def plan(
    module: GraphModule, sparse: Collection[int], steady: Mapping[int, Matrix], step: MakeStep, compile_region: Compile
) -> Callable[..., Any]:
    """A function of the graph's inputs, of which those at the places `sparse` come as a `Matrix`. `steady` has those
    that seldom change. Their products with dense tensors are layers of the dense regions."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.find_nodes(op="call_function", target=torch_compat.aten_assert_tensor_metadata.default):
        graph.erase_node(node)
    maybe = _maybe_sparse(module, graph, sparse)
    inputs = list(graph.find_nodes(op="placeholder"))
    handles = _make_layers(graph, maybe, {inputs[place]: matrix for place, matrix in steady.items()})
    steps = {
        n: rules.rule_for(n.target)
        for n in graph.nodes
        if n.op == "call_function" and maybe & {n, *n.all_input_nodes} and n not in handles
    }
    for node in list(steps):
        _fuse_sampling(node, maybe, steps)
    for node in list(steps):
        _fuse_epilogue(node, maybe, steps)
    for node, rule in steps.items():
        node.target = _function(step(node.target, rule))
    outside = {*steps, *handles}
    for dense, run in itertools.groupby(list(graph.nodes), lambda n: n.op == "call_function" and n not in outside):
        if dense and not all(map(_is_trivial, nodes := list(run))):
            _outline(graph, nodes, compile_region)
    return GraphModule(module, graph).forward


def _name(node: Any) -> str:
    return torch_compat.operator_name(getattr(node, "target", None))


def _is_trivial(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _maybe_sparse(module: GraphModule, graph: Graph, places: Collection[int]) -> set[Node]:
    """The other nodes are surely dense. Steps look at what they are given, so doubt costs only speed."""
    maybe = {node for place, node in enumerate(graph.find_nodes(op="placeholder")) if place in places}
    for node in list(graph.nodes):
        if node.op == "get_attr" and is_sparse(operator.attrgetter(node.target)(module)):
            with graph.inserting_after(node):
                maybe.add(matrix := graph.call_function(read, (node, "a constant of the model")))
            node.replace_all_uses_with(matrix, lambda user, matrix=matrix: user is not matrix)
        if node.op != "call_function":
            continue
        name, operands = _name(node), [isinstance(x, Node) and x in maybe for x in node.args]
        if torch_compat.mutates(node.target):
            if operands[:1] == [True]:
                _make_dense(node, maybe)
        elif name in (*rules.PRODUCTS, "linear", "add", "sub"):
            maybe |= {node} if operands[:2] == [True, True] else set()
        elif name in rules.SCALED_PRODUCTS:
            maybe |= {node} if operands[0] else set()
        elif name != "to_dense" and (maybe & set(node.all_input_nodes) or is_sparse(node.meta.get("val"))):
            maybe.add(node)
    return maybe


def _make_layers(graph: Graph, maybe: set[Node], matrices: Mapping[Node, Matrix]) -> list[Node]:
    """Returns the nodes that make the matrices' handles."""
    handles: dict[Node, Node] = {}
    operators: list[Spmm] = []

    def handle_of(matrix: Matrix, _: Any = operators) -> torch.Tensor:  # the graph keeps them alive through it
        return sparse_product.handle_of(matrix)

    for node in list(graph.nodes):
        name, arguments = _name(node), list[Any](node.args)
        if name in rules.SCALED_PRODUCTS:
            arguments = [*arguments[1:], arguments[0]]
        if (
            name not in (*rules.PRODUCTS, *rules.SCALED_PRODUCTS, "linear")
            or node.kwargs
            or not rules.rule_for(node.target)
        ):
            continue
        a, b, bias = list[Any]([*arguments, None])[:3]
        source, x = (a, b) if a in maybe else (b, a)
        right, transpose, views = source is b, name == "linear", []
        while _name(source) in ("t", "numpy_T", "mT"):
            views.append(source)
            source, transpose = source.args[0], not transpose
        if source not in matrices or {x, bias} & maybe or (name == "linear" and not right):
            continue
        example: Any = x.meta.get("val")
        if not sparse_product.fits(matrices[source], example, right, transpose):
            continue
        op, described = sparse_product.operator_for(matrices[source], example, right, transpose)
        operators.append(op)
        if source not in handles:
            with graph.inserting_after(list(graph.find_nodes(op="placeholder"))[-1]):
                handles[source] = graph.call_function(handle_of, (source,))
        with graph.inserting_before(node):
            result = graph.call_function(sparse_product.OPERATOR, (x, handles[source], described))
            if bias is not None:
                result = graph.call_function(torch.ops.aten.add.Tensor, (result, bias))
        result.meta = dict(node.meta)
        node.replace_all_uses_with(result)
        for old in (node, *views):
            if not old.users:
                graph.erase_node(old)
    return list(handles.values())


def _make_dense(change: Node, maybe: set[Node]) -> None:
    """Sparse values never change. So one that `change` writes to is dense from the start, if that costs little: it is
    a vector, such as the sums of rows, or the result of an operator that has no rule to keep it sparse."""
    views = [change.all_input_nodes[0]]
    while _is_trivial(views[-1]):
        views.append(views[-1].all_input_nodes[0])
    owner, example = views[-1], views[-1].meta.get("val")
    made = owner.op == "call_function" and owner.target is not read and isinstance(example, torch.Tensor)
    if not made or is_sparse(example) or (rules.rule_for(owner.target) and not _is_vector(example)):
        raise Unsupported(f"it changes a sparse tensor in place, by {_name(change)}")
    with owner.graph.inserting_after(owner):
        dense = owner.graph.call_function(torch.ops.aten.to_dense.default, (owner,))
    dense.meta = dict(owner.meta)
    owner.replace_all_uses_with(dense, lambda user: user is not dense)
    maybe.difference_update(views[:-1])


def _is_vector(example: Any) -> bool:
    return all(isinstance(n, int) for n in example.shape) and sum(n > 1 for n in example.shape) <= 1


def _only_feeds(source: Any, node: Node) -> bool:
    """Whether `source` may be computed later, as a part of `node`."""
    if not isinstance(source, Node) or source.op != "call_function" or list(source.users) != [node]:
        return False
    while (source := source.next) is not node:
        if torch_compat.mutates(source.target) or not isinstance(source.target, torch_compat.OpOverload | str):
            return False
    return True


def _fuse_sampling(node: Node, maybe: set[Node], steps: dict[Node, Rule | None]) -> None:
    """s * (a @ b), also where a number scales the product."""
    if _name(node) != "mul":
        return
    for s, other in (node.args, node.args[::-1]):
        scaled = _name(other) in ("mul", "div") and isinstance(other.args[1], int | float) and other.args[1]  # type: ignore[union-attr]
        inner: Any = other.args[0] if scaled else other  # type: ignore[union-attr]
        dense = _name(inner) in ("matmul", "mm", "bmm") and not maybe & set(inner.all_input_nodes)
        if s in maybe and dense and _only_feeds(other, node) and (not scaled or _is_scaling(inner, other, node)):
            node.args, steps[node] = (s, *inner.args), products.sampled
            if scaled:
                assert isinstance(other, Node)
                node.replace_all_uses_with(other)
                node.append(other)
                other.args, steps[other] = (node, other.args[1]), rules.rule_for(other.target)
                maybe.add(other)
            node.graph.erase_node(inner)
            return


def _is_scaling(inner: Node, scaling: Any, node: Node) -> bool:
    dtypes = {each.meta["val"].dtype for each in (inner, scaling, node)}
    return _only_feeds(inner, scaling) and not scaling.kwargs and len(dtypes) == 1


def _fuse_epilogue(node: Node, maybe: set[Node], steps: dict[Node, Rule | None]) -> None:
    """A product with a dense result takes in the sum and the activation after it."""
    if node in maybe or _name(node) not in (*rules.PRODUCTS, "linear") or steps[node] is None:
        return
    while len(node.users) == 1 and "epilogue" not in node.kwargs:
        (user,) = node.users
        name = _name(user).removesuffix("_")
        if user in steps or user.kwargs or not _only_feeds(node, user):
            return
        others = [x for x in user.args if x is not node]
        bias = others[0].meta.get("val") if len(others) == 1 and isinstance(others[0], Node) else None
        if (
            name == "add"
            and not torch_compat.mutates(user.target)
            and node.args[2:] in ((), (None,))
            and getattr(bias, "ndim", 0) == 1
        ):
            user.prepend(node)
            node.args = (*node.args[:2], *others)
        elif name in _EPILOGUES and not others:
            node.kwargs = {"epilogue": name}
        else:
            return
        user.replace_all_uses_with(node)
        node.graph.erase_node(user)


def _outline(graph: Graph, nodes: Sequence[Node], compile_region: Compile) -> None:
    region, inside = Graph(), set(nodes)
    inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    copies = {x: region.placeholder(f"x{number}") for number, x in enumerate(inputs)}
    for node in nodes:
        copies[node] = region.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    region.output(tuple(copies[node] for node in outputs))
    with graph.inserting_before(nodes[0]):
        call = graph.call_function(_function(compile_region(GraphModule({}, region))), tuple(inputs))
        for number, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, number)))
    for node in reversed(nodes):
        graph.erase_node(node)


def _function(target: Callable[..., Any]) -> Callable[..., Any]:
    """FX generates code only for plain functions."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    return call
