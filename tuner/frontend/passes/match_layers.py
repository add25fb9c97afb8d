"""Finds a graph's layers, merges those that share an input, and fuses what follows the others into them."""

from __future__ import annotations

import dataclasses
import json
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from tilewright import ops, torch_compat
from tilewright.frontend import sparse_product
from tilewright.frontend.passes import fake_tensors
from tilewright.frontend.passes.fake_tensors import aten, dense_like, inserted, is_plain, replace, value
from tilewright.frontend.passes.layers import (
    Convolution,
    Layer,
    Norm,
    Part,
    QuantizedLayer,
    Source,
    SparseLayer,
    layer_of,
)
from tilewright.ops import registry
from tilewright.search_space.operators.base import FLOATS, dtype_of
from tilewright.search_space.operators.epilogue import spelled

_ACTIVATIONS: dict[Any, str] = {aten.relu.default: "relu", aten.silu.default: "silu", aten.gelu.default: "gelu"}


def match_layers(graph: Graph) -> None:
    """Each layer's node keeps the fake tensor of the last node that it stands for, until layouts are settled."""
    for node in list(graph.nodes):
        operands = [value(source) for source in (node, *node.all_input_nodes)]
        tensors = [each for each in operands if isinstance(each, torch.Tensor)]
        fit = all(map(is_plain, tensors)) and tensors and dtype_of(tensors[0].dtype) in FLOATS
        if fit and (found := _linear(node) or _convolution(node) or _quantized(node) or _sparse(node)):
            _become(node, *found, like=node)
    graph.eliminate_dead_code()
    _absorb_all(graph, _with_bias, _with_norm)
    sharing: dict[Any, list[Node]] = {}
    for node in graph.nodes:
        if (layer := layer_of(node)) and _may_merge(layer) and fake_tensors.is_dense(value(node)):
            kind = dataclasses.replace(layer.op, n=1, bias=False)
            sharing.setdefault(
                (node.args[0], kind, tuple(map(fake_tensors.expression, value(node).shape[:-1]))), []
            ).append(node)
    for nodes in sharing.values():
        if len(nodes) > 1:
            _merge(nodes)
    graph.eliminate_dead_code()
    _absorb_all(graph, _with_activation, _with_residual)


def _become(last: Node, layer: Layer, *operands: Any, like: Node) -> Node:
    node = inserted(last, layer, *operands, result=value(last), like=like)
    replace(last, node)
    return node


def _linear(node: Node) -> tuple[Layer, Any] | None:
    if node.target not in (aten.mm.default, aten.addmm.default, aten.bmm.default) or node.kwargs:
        return None
    arguments: Any = node.args
    *added, x, weight = arguments
    shape, source = value(weight).shape, Source.of(weight, (-1, -2))
    # torch broadcasts the weight when x cannot be viewed as a matrix.
    shared = len(shape) == 2 or fake_tensors.same(shape[0], 1) or fake_tensors.same(value(weight).stride(0), 0)
    bias = Source.of(added[0]) if added and value(added[0]).shape == shape[-1:] else None
    if source is None or not shared or (added and bias is None):
        return None
    op = ops.linear(1, int(shape[-1]), int(shape[-2]), dtype=value(node).dtype, bias=bool(bias))
    return Layer(op, (Part(source, bias),)), x


def _convolution(node: Node) -> tuple[Layer, Any] | None:
    if node.target is not aten.convolution.default or fake_tensors.gpu_of(node):
        return None
    arguments: Any = node.args
    x, weight, bias, stride, padding, dilation, transposed, _, groups = arguments
    sources = [Source.of(each) for each in (weight, bias) if each is not None]
    settings = (*stride, *padding, *dilation, groups)
    if transposed or value(x).ndim != 4 or None in sources or not all(isinstance(n, int) for n in settings):
        return None
    filters, _, *kernel = map(int, value(weight).shape)
    options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    # A kernel is for one size of image, and `int` makes the graph so too.
    channels, height, width = map(int, value(x).shape[1:])
    op = ops.conv2d(
        *(1, channels, height, width, filters, (kernel[0], kernel[1])),
        **options,
        layout="nhwc",
        dtype=value(node).dtype,
        bias=bias is not None,
    )
    return Convolution(op, (Part(*filter(None, sources)),)), x


def _quantized(node: Node) -> tuple[Layer, Any] | None:
    if node.target is not torch.ops.tilewright.quantized_linear.default:
        return None
    arguments: Any = node.args
    x, handle, described = arguments[:3]
    op: Any = registry.operator_from(json.loads(described))
    fits = dtype_of(value(x).dtype) == op.dtype and value(x).ndim and value(x).shape[-1] == op.k
    if handle.op != "placeholder" or op.epilogue or not fits:
        return None
    return QuantizedLayer(dataclasses.replace(op, m=1), (Part(Source(handle.meta["place"])),)), x


def _sparse(node: Node) -> tuple[Layer, Any] | None:
    if node.target is not sparse_product.OPERATOR:
        return None
    arguments: Any = node.args
    x, handle, described = arguments
    return SparseLayer(sparse_product.described_operator(described), (Part(Source(handle.meta["place"])),)), x


def _may_merge(layer: Layer) -> bool:
    if isinstance(layer, QuantizedLayer):
        return not layer.op.weight.act_order and layer.op.weight.scales != "tensor"
    return not isinstance(layer, Convolution | SparseLayer)


def _merge(nodes: list[Node]) -> None:
    layers: list[Any] = [node.target for node in nodes]
    first, n = nodes[0], sum(layer.op.n for layer in layers)
    op = dataclasses.replace(layers[0].op, n=n, bias=any(layer.op.bias for layer in layers))
    merged = type(layers[0])(op, tuple(layer.parts[0] for layer in layers))
    result = dense_like(value(first), range(value(first).ndim), (*value(first).shape[:-1], n))
    whole, start = inserted(first, merged, *first.args, result=result), 0
    for node, layer in zip(nodes, layers, strict=True):
        part = inserted(node, aten.slice.Tensor, whole, -1, start, start := start + layer.op.n, result=value(node))
        part.meta["merged"] = True
        replace(node, part)


def _absorb_all(graph: Graph, *rules: Any) -> None:
    """A rule takes a layer, the node with its result and that node's only user, and gives the layer that
    includes the user, with any further operand."""
    for node in [node for node in graph.nodes if layer_of(node)]:
        while (layer := layer_of(node)) and len(layer.parts) == 1:
            chain = [node]
            while len(chain[-1].users) == 1 and _only_reshapes(layer, user := next(iter(chain[-1].users))):
                chain.append(user)
            if len(chain[-1].users) != 1:
                break
            user = last = next(iter(chain[-1].users))
            if not (found := next(filter(None, (rule(layer, chain[-1], user) for rule in rules)), None)):
                break
            if not isinstance(value(user), torch.Tensor):  # batch norm has further results, unused
                chain.append(user)
                last = next(iter(user.users))
            node = _become(last, found[0], *node.args, *found[1:], like=node)
            for old in reversed([*chain, last]):
                graph.erase_node(old)


def _only_reshapes(layer: Layer, node: Node) -> bool:
    """Whether it changes the batch axes alone."""
    return (
        node.target in fake_tensors.RESHAPES
        and not isinstance(layer, Convolution | SparseLayer)
        and value(node).ndim > 0
        and fake_tensors.same(value(node).shape[-1], layer.op.n)
    )


def _added(result: Node, user: Node) -> Any:
    others = [argument for argument in user.args if argument is not result]
    if user.target is not aten.add.Tensor or user.kwargs or len(others) != 1 or not isinstance(others[0], Node):
        return None
    other, own = value(others[0]), value(result)
    return others[0] if is_plain(other) and other.dtype == own.dtype == value(user).dtype else None


def _with_bias(layer: Layer, result: Node, user: Node) -> tuple[Layer] | None:
    other = _added(result, user) if type(layer) in (Layer, SparseLayer) and not layer.op.bias else None
    if other is None or not (source := Source.of(other)) or value(other).shape != (layer.width,):
        return None
    return (type(layer)(dataclasses.replace(layer.op, bias=True), (Part(layer.parts[0].weight, source),)),)


def _with_norm(layer: Layer, result: Node, user: Node) -> tuple[Layer] | None:
    batch_norm = torch_compat.aten_native_batch_norm_legit_no_training.default
    if user.target is not batch_norm or not isinstance(layer, Convolution):
        return None
    arguments: Any = user.args
    sources: Any = [each and Source.of(each) for each in arguments[1:5]]
    known = all(source or each is None for source, each in zip(sources, arguments[1:5], strict=True))
    first_only = [(each.target, each.args[1]) for each in user.users] == [(operator.getitem, 0)]
    if layer.norm or not known or not first_only or not isinstance(eps := arguments[6], float):
        return None
    return (dataclasses.replace(layer, op=dataclasses.replace(layer.op, bias=True), norm=Norm(*sources, eps=eps)),)  # type: ignore[misc]


def _with_step(layer: Layer, step: str) -> Layer:
    return dataclasses.replace(layer, op=dataclasses.replace(layer.op, epilogue=spelled([*layer.op.steps, step])))


def _with_activation(layer: Layer, result: Node, user: Node) -> tuple[Layer] | None:
    step = _ACTIVATIONS.get(user.target, "") + "_tanh" * (user.kwargs.get("approximate") == "tanh")
    return (_with_step(layer, step),) if step and step not in layer.op.steps else None


def _with_residual(layer: Layer, result: Node, user: Node) -> tuple[Layer, Node] | None:
    other = None if isinstance(layer, SparseLayer) else _added(result, user)
    if other is None or "residual" in layer.op.steps or not fake_tensors.same_shape(value(other), value(result)):
        return None
    return _with_step(layer, "residual"), other
