"""Finds the products and convolutions whose weights can be packed, and makes layers of them.

A layer's node keeps the fake tensor of the node that it replaces, until `propagate_layouts` settles the layouts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from tilewright import ops
from tilewright.graph import fake_tensors, int8_operators
from tilewright.graph.editing import erase_unused, inserted, replace
from tilewright.graph.facts import tensor_of, value
from tilewright.graph.fake_tensors import aten, is_plain, operand, operands_of, same
from tilewright.graph.int8_layers import CalibratedConvolution, CalibratedLinear, CalibratedPart
from tilewright.graph.layers import Convolution, Layer, LayerPart, LinearLayer, WeightView
from tilewright.graph.low_bit import layers as low_bit_layers
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.sparse import layers as sparse_layers
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.graph_knobs import GraphKnobs
from tilewright.search_space.ir.expressions import CODES
from tilewright.search_space.operators.int8 import Int8Conv2d, Int8Linear
from tilewright.search_space.operators.named import Conv2d
from tilewright.search_space.specs import FLOATS

# A matcher returns the layer that a node becomes and the layer's operand x, or None if the node is not of its kind.
Matcher = Callable[[Node], tuple[Layer, Node] | None]


def match_layers(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Replace each node that a matcher recognises with a layer."""
    for node in graph.nodes:
        if node.op != "call_function" or fake_tensors.is_view(node) or not _kernel_could_take(node):
            continue
        for matcher in _MATCHERS:
            if match := matcher(node):
                layer, x = match
                replace(node, inserted(node, layer, x, result=value(node)))
                erase_unused(node)
                break


def _kernel_could_take(node: Node) -> bool:
    """Tell whether the node gives a float tensor, and a kernel could take that and all the tensors that it reads."""
    result = value(node)
    if not (is_plain(result) and dtype_of(result.dtype) in FLOATS):
        return False
    return all(is_plain(item) for item in map(value, node.all_input_nodes) if isinstance(item, torch.Tensor))


def _match_linear(node: Node) -> tuple[Layer, Node] | None:
    """Return the layer and its input if the node multiplies by one weight matrix, and otherwise None."""
    if node.target not in (aten.mm.default, aten.addmm.default, aten.bmm.default) or node.kwargs:
        return None
    *summands, x, weight_node = operands_of(node)
    matrix = tensor_of(weight_node)
    weight = WeightView.of(weight_node, axes=(-1, -2))
    # Where x cannot be viewed as a matrix, torch broadcasts the weight over a batch and calls bmm.
    is_one_matrix = matrix.ndim == 2 or same(matrix.shape[0], 1) or same(matrix.stride(0), 0)
    if weight is None or not is_one_matrix:
        return None
    bias = None
    if summands:
        bias = WeightView.of(summands[0])
        if bias is None or tensor_of(summands[0]).shape != matrix.shape[-1:]:
            return None
    k, n = map(int, matrix.shape[-2:])
    op = ops.linear(1, n, k, dtype=tensor_of(node).dtype, bias=bias is not None)
    return LinearLayer(op, (LayerPart(weight, bias),)), x


def _match_convolution(node: Node) -> tuple[Layer, Node] | None:
    """Return the layer and its input if the node is a 1-D or 2-D convolution that a kernel can run, or None."""
    if node.target is not aten.convolution.default or fake_tensors.gpu_of(node):
        return None
    _, _, bias_node, stride, padding, dilation, transposed, _, groups = node.args
    rank = tensor_of(operand(node)).ndim
    weight, bias = WeightView.of(node.args[1]), WeightView.of(bias_node)
    if transposed or rank not in (3, 4) or weight is None or (bias is None and bias_node is not None):
        return None
    fields = _convolution_fields(tensor_of(operand(node, 1)), stride, padding, dilation, groups)
    if fields is None:
        return None
    op = Conv2d(**fields, dtype=dtype_of(tensor_of(node).dtype), bias=bias is not None)
    return Convolution(op, (LayerPart(weight, bias),), one_axis=rank == 3), _images(node)


def _match_int8(node: Node) -> tuple[Layer, Node] | None:
    """Return the layer and its input if the node is a calibrated int8 product or convolution, or None."""
    if node.target not in (int8_operators.LINEAR, int8_operators.CONVOLUTION):
        return None
    offset, weight, scale, shift = map(WeightView.of, node.args[1:5])
    if not (offset and weight and scale and shift):
        return None
    parts, dtype = (CalibratedPart(weight, shift, scale=scale),), dtype_of(tensor_of(node).dtype)
    codes, matrix = operand(node), tensor_of(operand(node, 2))
    if node.target is int8_operators.LINEAR:
        n, k = map(int, matrix.shape)
        return CalibratedLinear(op=Int8Linear(1, n, k, dtype, x_dtype=CODES), parts=parts, offset=offset), codes
    fields = _convolution_fields(matrix, *node.args[6:])
    if fields is None:
        return None
    op = Int8Conv2d(**fields, dtype=dtype, x_dtype=CODES)
    return CalibratedConvolution(op=op, parts=parts, one_axis=tensor_of(codes).ndim == 3, offset=offset), _images(node)


def _convolution_fields(
    weight: torch.Tensor, stride: object, padding: object, dilation: object, groups: object
) -> dict[str, Any] | None:
    """Return the fields of a `Conv2d` for one image as large as a window, or None if a setting is not a constant."""
    filters, channels, *taps = map(int, weight.shape)

    def pair(setting: object, for_no_height: int) -> tuple[int, int] | None:
        if not (isinstance(setting, Sequence) and all(isinstance(number, int) for number in setting)):
            return None
        return setting[0] if len(taps) == 2 else for_no_height, setting[-1]

    kernel, strides, borders, spacings = pair(taps, 1), pair(stride, 1), pair(padding, 0), pair(dilation, 1)
    if not (kernel and strides and borders and spacings and isinstance(groups, int)):
        return None
    height, width = ((count - 1) * spacing + 1 for count, spacing in zip(kernel, spacings, strict=True))
    return {
        **{"batch": 1, "channels": channels * groups, "height": height, "width": width, "filters": filters},
        **{"kernel": kernel, "stride": strides, "padding": borders, "dilation": spacings},
        **{"groups": groups, "layout": "nhwc"},
    }


def _images(convolution: Node) -> Node:
    """Return the convolution's operand with four axes. A sequence is given a height of 1."""
    x = operand(convolution)
    return inserted(convolution, aten.unsqueeze.default, x, 2) if tensor_of(x).ndim == 3 else x


_MATCHERS: tuple[Matcher, ...] = (
    _match_linear,
    _match_convolution,
    _match_int8,
    low_bit_layers.match_linear,
    low_bit_layers.match_rows,
    sparse_layers.match_product,
)
