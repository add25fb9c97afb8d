"""Finds a graph's layers, merges those that share an input, and fuses what follows the others into them."""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from tilewright import ops, torch_compat
from tilewright.graph import fake_tensors, int8_operators, sparse_layers
from tilewright.graph.facts import facts, set_facts, value
from tilewright.graph.fake_tensors import aten, dense_like, inserted, is_plain, replace
from tilewright.graph.int8_layers import Codes, Int8Convolution, Int8Part, Int8Step
from tilewright.graph.layers import (
    Convolution,
    FoldedNorm,
    Layer,
    LayerPart,
    OverImages,
    WeightView,
    layer_of,
)
from tilewright.graph.low_bit import layers as low_bit_layers
from tilewright.graph.low_bit.layers import QuantizedLayer
from tilewright.graph.passes.canonicalize import ATTENTION
from tilewright.graph.sparse_layers import SparseLayer
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.ir.expressions import CODES
from tilewright.search_space.operators.epilogue import spelled
from tilewright.search_space.operators.int8 import Int8Conv2d, Int8Linear
from tilewright.search_space.operators.named import Conv2d
from tilewright.search_space.specs import FLOATS

_ACTIVATIONS = {getattr(aten, name).default: name for name in ("relu", "silu", "gelu", "hardswish")}
_CLAMPS = (aten.hardtanh.default, aten.clamp.default)


def match_layers(graph: Graph) -> None:
    """Each layer's node keeps the fake tensor of the last node that it stands for, until layouts are settled."""
    for node in list(graph.nodes):
        operands = [value(source) for source in (node, *node.all_input_nodes)]
        tensors = [each for each in operands if isinstance(each, torch.Tensor)]
        fit = all(map(is_plain, tensors)) and tensors and dtype_of(tensors[0].dtype) in FLOATS
        if fit and (found := next(filter(None, (match(node) for match in _MATCHERS)), None)):
            _become(node, *found, like=node)
    graph.eliminate_dead_code()
    _absorb_all(graph, _with_bias, _with_norm, _with_gain)
    for node in graph.find_nodes(op="call_function", target=ATTENTION):
        _narrow_attention(node)
    sharing: dict[Any, list[Node]] = {}
    for node in graph.nodes:
        if (layer := layer_of(node)) and _may_merge(layer) and fake_tensors.is_dense(value(node)):
            kind = dataclasses.replace(layer.op, n=1, **{"bias": False} if layer.has_bias else {})
            sharing.setdefault(
                (node.args[0], kind, tuple(map(fake_tensors.expression, value(node).shape[:-1]))), []
            ).append(node)
    for nodes in sharing.values():
        if len(nodes) > 1:
            _merge(nodes)
    graph.eliminate_dead_code()
    _absorb_all(graph, _with_activation, _with_residual, _with_rounding)
    graph.eliminate_dead_code()
    for node in graph.nodes:
        _narrow_shortcut(node)
    for node in list(graph.nodes):
        if rows := low_bit_layers.match_rows(node):
            _become(node, *rows, like=node)
            graph.erase_node(node)


def _become(last: Node, layer: Layer, *operands: Any, like: Node) -> Node:
    node = inserted(last, layer, *operands, result=value(last), like=like)
    replace(last, node)
    return node


def _linear(node: Node) -> tuple[Layer, Any] | None:
    if node.target not in (aten.mm.default, aten.addmm.default, aten.bmm.default) or node.kwargs:
        return None
    arguments: Any = node.args
    *added, x, weight = arguments
    shape, source = value(weight).shape, WeightView.of(weight, (-1, -2))
    # torch broadcasts the weight when x cannot be viewed as a matrix.
    shared = len(shape) == 2 or fake_tensors.same(shape[0], 1) or fake_tensors.same(value(weight).stride(0), 0)
    bias = WeightView.of(added[0]) if added and value(added[0]).shape == shape[-1:] else None
    if source is None or not shared or (added and bias is None):
        return None
    op = ops.linear(1, int(shape[-1]), int(shape[-2]), dtype=value(node).dtype, bias=bool(bias))
    return Layer(op, (LayerPart(source, bias),)), x


def _convolution(node: Node) -> tuple[Layer, Any] | None:
    if node.target is not aten.convolution.default or fake_tensors.gpu_of(node):
        return None
    arguments: Any = node.args
    x, weight, bias, stride, padding, dilation, transposed, _, groups = arguments
    sources = [WeightView.of(each) for each in (weight, bias) if each is not None]
    settings = (*stride, *padding, *dilation, groups)
    if transposed or value(x).ndim not in (3, 4) or None in sources or not all(isinstance(n, int) for n in settings):
        return None
    op = Conv2d(**_window(weight, stride, padding, dilation, groups), dtype=value(node).dtype, bias=bias is not None)
    return Convolution(op, (LayerPart(*filter(None, sources)),), one_axis=value(x).ndim == 3), _as_images(x, node)


def _window(weight: Node, stride: Any, padding: Any, dilation: Any, groups: int) -> dict[str, Any]:
    """The fields of a convolution's operator, for one image that is as large as a window."""
    filters, channels, *kernel = map(int, value(weight).shape)
    given = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    pairs = {name: (own[0] if len(kernel) == 2 else int(name != "padding"), own[-1]) for name, own in given.items()}
    height, width = ((taps - 1) * apart + 1 for taps, apart in zip(pairs["kernel"], pairs["dilation"], strict=True))
    sizes = {"batch": 1, "channels": channels * groups, "height": height, "width": width, "filters": filters}
    return {**sizes, **pairs, "groups": groups, "layout": "nhwc"}


def _as_images(x: Node, reader: Node) -> Node:
    return inserted(reader, aten.unsqueeze.default, x, 2) if value(x).ndim == 3 else x


def _int8(node: Node) -> tuple[Layer, Any] | None:
    if node.target not in (int8_operators.LINEAR, int8_operators.CONVOLUTION):
        return None
    arguments: Any = node.args
    x, sources = arguments[0], [WeightView.of(each) for each in arguments[1:5]]
    offset, weight, scale, shift = sources
    if not (offset and weight and scale):
        return None
    parts, dtype = (Int8Part(weight, shift, scale=scale),), value(node).dtype
    if node.target is int8_operators.LINEAR:
        n, k = map(int, value(arguments[2]).shape)
        return Int8Step(Int8Linear(1, n, k, dtype, x_dtype=CODES), parts=parts, offset=offset), x
    op = Int8Conv2d(**_window(arguments[2], *arguments[6:]), dtype=dtype, x_dtype=CODES)
    return Int8Convolution(op, parts=parts, one_axis=value(x).ndim == 3, offset=offset), _as_images(x, node)


_MATCHERS = (_linear, _convolution, _int8, low_bit_layers.match_linear, sparse_layers.match_product)


def _narrow_attention(node: Node) -> None:
    """Between int8 layers, attention reads and multiplies bfloat16. That rounds far less than they do, once the
    keys are rid of their bias, which can be large and which softmax ignores."""
    sources: Any = node.args[:3]
    owners, readers = list(map(fake_tensors.root, sources)), [user for each in node.users for user in each.users]
    if value(sources[0]).dtype != torch.float32 or [user.target for user in readers] != [int8_operators.QUANTIZE]:
        return
    views = [view for owner in owners for view in _views(owner)]
    if not all(type(owner.target) is Int8Step for owner in owners) or node.kwargs.get("attn_mask") in views:
        return
    if any(user is not node and user not in views for view in views for user in view.users):
        return
    columns = list(map(_columns, sources, owners))
    if (keys := columns[1]) is None or any(
        owners[n] is owners[1] and (own is None or set(own) & set(keys)) for n, own in enumerate(columns) if n != 1
    ):
        return
    keyed: Any = owners[1].target
    owners[1].target = dataclasses.replace(keyed, parts=(dataclasses.replace(keyed.parts[0], unshifted=keys),))
    for owner in owners:
        owner.target = _changed(owner.target, dtype="bfloat16")
    for each in (*views, *node.users):
        with value(each).fake_mode:
            old = value(each)
            each.meta["val"] = (
                _in_bfloat16(old) if each in owners or each in node.users else fake_tensors.evaluated(each)
            )
    node.meta["val"] = (_in_bfloat16(value(node)[0]), *value(node)[1:])


def _columns(heads: Node, layer: Node) -> range | None:
    """Those of the layer's result that attention reads, if they are one run and each row is a token."""
    view, width = value(heads), value(layer).shape[-1]
    start, (count, depth) = view.storage_offset(), view.shape[1::2]
    pairs = zip(view.stride()[1:], (depth, width, 1), view.shape[1:], strict=True)
    plain = all(fake_tensors.same(own, wanted) or fake_tensors.same(extent, 1) for own, wanted, extent in pairs)
    if not (plain and fake_tensors.static((start, count, depth))) or start + count * depth > width:
        return None
    return range(int(start), int(start + count * depth))


def _narrow_shortcut(node: Node) -> None:
    """What one int8 layer computes only for another to add before it rounds to bytes is stored in bfloat16."""
    layer: Any = node.target
    if not (isinstance(layer, Int8Step) and layer.output and layer.op.residual_dtype == "float32"):
        return
    shortcut: Any = node.args[1]
    if isinstance(shortcut.target, Int8Step) and len(shortcut.users) == 1:
        shortcut.target, shortcut.meta["val"] = (
            _changed(shortcut.target, dtype="bfloat16"),
            _in_bfloat16(value(shortcut)),
        )
        node.target = _changed(layer, residual_dtype="bfloat16")


def _views(node: Node) -> list[Node]:
    """It and all that views it, each after its source."""
    alone = (user for user in node.users if fake_tensors.is_view(user) and isinstance(value(user), torch.Tensor))
    return [node, *(view for user in alone for view in _views(user))]


def _in_bfloat16(tensor: Any) -> torch.Tensor:
    with tensor.fake_mode:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.bfloat16, device=tensor.device)


def _may_merge(layer: Layer) -> bool:
    if isinstance(layer, QuantizedLayer):
        return not layer.op.weight.act_order and layer.op.weight.scales != "tensor"
    return not isinstance(layer, OverImages | SparseLayer)


def _merge(nodes: list[Node]) -> None:
    layers: list[Any] = [node.target for node in nodes]
    first, n = nodes[0], sum(layer.op.n for layer in layers)
    merged = _changed(layers[0], n=n, **{"bias": True} if any(layer.has_bias for layer in layers) else {})
    merged = dataclasses.replace(merged, parts=tuple(layer.parts[0] for layer in layers))
    result = dense_like(value(first), range(value(first).ndim), (*value(first).shape[:-1], n))
    whole, start = inserted(first, merged, *first.args, result=result), 0
    for node, layer in zip(nodes, layers, strict=True):
        part = inserted(node, aten.slice.Tensor, whole, -1, start, start := start + layer.op.n, result=value(node))
        set_facts(part, dataclasses.replace(facts(part), is_merged_slice=True))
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
        and not isinstance(layer, OverImages | SparseLayer)
        and value(node).ndim > 0
        and fake_tensors.same(value(node).shape[-1], layer.op.n)
    )


def _added(result: Node, user: Node, any_float: bool = False) -> Any:
    others = [argument for argument in user.args if argument is not result]
    if user.target is not aten.add.Tensor or user.kwargs or len(others) != 1 or not isinstance(others[0], Node):
        return None
    other, own = value(others[0]), value(result)
    if not is_plain(other):
        return None
    return (
        others[0]
        if other.dtype == own.dtype == value(user).dtype or (any_float and dtype_of(other.dtype) in FLOATS)
        else None
    )


def _with_bias(layer: Layer, result: Node, user: Node) -> tuple[Layer] | None:
    other = _added(result, user) if type(layer) in (Layer, SparseLayer) and not layer.op.bias else None
    if other is None or not (source := WeightView.of(other)) or value(other).shape != (layer.width,):
        return None
    return (type(layer)(dataclasses.replace(layer.op, bias=True), (LayerPart(layer.parts[0].weight, source),)),)


def _with_norm(layer: Layer, result: Node, user: Node) -> tuple[Layer] | None:
    batch_norm = torch_compat.aten_native_batch_norm_legit_no_training.default

    if user.target is not batch_norm or not isinstance(layer, OverImages):
        return None
    arguments: Any = user.args
    sources: Any = [each and WeightView.of(each) for each in arguments[1:5]]
    known = all(source or each is None for source, each in zip(sources, arguments[1:5], strict=True))
    first_only = [(each.target, each.args[1]) for each in user.users] == [(operator.getitem, 0)]
    if layer.norm or not known or not first_only or not isinstance(eps := arguments[6], float):
        return None
    biased: Any = _changed(layer, bias=isinstance(layer, Convolution))
    return (dataclasses.replace(biased, norm=FoldedNorm(*sources, eps=eps)),)  # type: ignore[misc]


def _with_gain(layer: Layer, result: Node, user: Node) -> tuple[Layer] | None:
    """A number or a vector that multiplies an int8 linear layer's result joins its scales."""
    others = [argument for argument in user.args if argument is not result]
    if type(layer) is not Int8Step or user.target is not aten.mul.Tensor or len(others) != 1:
        return None
    if isinstance(others[0], int | float):
        return (layer.with_gain(float(others[0])),)
    fits = isinstance(others[0], Node) and is_plain(value(others[0])) and value(others[0]).shape == (layer.width,)
    source = WeightView.of(others[0]) if fits else None
    return (_changed(layer.with_gain(source), dtype=value(user).dtype),) if source else None


def _changed(layer: Any, **fields: Any) -> Any:
    """With other fields of its operator."""
    return dataclasses.replace(layer, op=dataclasses.replace(layer.op, **fields))


def _with_step(layer: Layer, step: str, **fields: Any) -> Any:
    return _changed(layer, epilogue=spelled([*layer.op.steps, step]), **fields)


def _gives_floats(layer: Layer) -> bool:
    return not (isinstance(layer, Int8Step) and layer.output)


def _with_activation(layer: Layer, result: Node, user: Node) -> tuple[Layer] | None:
    step = _ACTIVATIONS.get(user.target, "") + "_tanh" * (user.kwargs.get("approximate") == "tanh")
    step = "relu6" if user.target in _CLAMPS and user.args[1:] == (0, 6) else step
    return (_with_step(layer, step),) if step and step not in layer.op.steps and _gives_floats(layer) else None


def _with_residual(layer: Layer, result: Node, user: Node) -> tuple[Layer, Node] | None:
    int8 = isinstance(layer, Int8Step)
    other = None if isinstance(layer, SparseLayer) or not _gives_floats(layer) else _added(result, user, any_float=int8)
    if other is None or "residual" in layer.op.steps or not fake_tensors.same_shape(value(other), value(result)):
        return None
    if not int8:
        return _with_step(layer, "residual"), other
    codes = _codes_of(layer, other) if other.target is int8_operators.DEQUANTIZE else None
    other = other.args[0] if codes else other
    residual_dtype = CODES if codes else dtype_of(value(other).dtype)
    added = _with_step(layer, "residual", dtype=value(user).dtype, residual_dtype=residual_dtype)
    return dataclasses.replace(added, residual=codes), other


def _with_rounding(layer: Layer, result: Node, user: Node) -> tuple[Layer] | None:
    """An int8 layer stores the codes that the next one reads."""
    fits = isinstance(layer, Int8Step) and user.target is int8_operators.QUANTIZE and _gives_floats(layer)
    codes = _codes_of(layer, user) if fits else None
    return (dataclasses.replace(_changed(layer, dtype=CODES), output=codes),) if codes else None


def _codes_of(layer: Layer, node: Node) -> Codes | None:
    """If they run along the layer's channels."""
    shape = value(node.all_input_nodes[1]).shape
    axis = 1 - value(node).ndim if isinstance(layer, OverImages) else -1
    return Codes.of(node) if len(shape) >= -axis and shape[axis] == math.prod(shape) == layer.width else None
