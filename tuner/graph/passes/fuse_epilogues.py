"""Fuses the activation, the residual sum and the rounding that follow a layer into the layer's kernel."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, TypeVar

from torch.fx import Node

from tilewright.graph.facts import tensor_of
from tilewright.graph.fake_tensors import aten, operand, same_shape
from tilewright.graph.int8_layers import CalibratedLayer, CodeScaling
from tilewright.graph.int8_operators import DEQUANTIZE, QUANTIZE
from tilewright.graph.layers import ImageLayer, Layer
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.passes.absorption import Absorbed, AbsorptionRule, absorb, have_one_dtype, summand
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.graph_knobs import GraphKnobs
from tilewright.search_space.ir.expressions import CODES
from tilewright.search_space.operators.epilogue import spelled
from tilewright.search_space.specs import FLOATS

AnyLayer = TypeVar("AnyLayer", bound=Layer)

_ACTIVATIONS = {getattr(aten, name).default: name for name in ("relu", "silu", "gelu", "hardswish")}
_CLAMPS = (aten.hardtanh.default, aten.clamp.default)


def fuse_epilogues(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Grow each layer's epilogue. The three kinds of step share a pass, since they may follow a layer in any order."""
    rules: list[AbsorptionRule] = []
    if knobs.activation_epilogues:
        rules.append(_with_activation)
    if knobs.residual_epilogues:
        rules.append(_with_residual)
    if knobs.rounding_epilogues:
        rules.append(_with_rounding)
    absorb(graph, rules)


def _with_activation(layer: Layer, result: Node, user: Node) -> Absorbed | None:
    step = activation_name(user)
    if step is None or not _can_append(layer, step):
        return None
    return Absorbed(_with_step(layer, step))


def activation_name(node: Node) -> str | None:
    """Return the step of an epilogue that computes the same as the node, if it is such an activation."""
    if node.target in _CLAMPS and node.args[1:] == (0, 6):
        return "relu6"
    if node.target is aten.gelu.default and node.kwargs.get("approximate") == "tanh":
        return "gelu_tanh"
    return _ACTIVATIONS.get(node.target)


def _with_residual(layer: Layer, result: Node, user: Node) -> Absorbed | None:
    residual = summand(result, user)
    if residual is None or not layer.takes_residual or not _can_append(layer, "residual"):
        return None
    if not same_shape(tensor_of(residual), tensor_of(result)):
        return None
    if isinstance(layer, CalibratedLayer):
        return _with_int8_residual(layer, residual, user)
    return Absorbed(_with_step(layer, "residual"), residual) if have_one_dtype(residual, result, user) else None


def _with_int8_residual(layer: CalibratedLayer, residual: Node, user: Node) -> Absorbed | None:
    """Add a residual of any float dtype. A residual that was dequantised is read as its codes."""
    residual_dtype = dtype_of(tensor_of(residual).dtype)
    if residual_dtype not in FLOATS:
        return None
    scaling = _channel_scaling(layer, residual) if residual.target is DEQUANTIZE else None
    if scaling:
        residual, residual_dtype = operand(residual), CODES
    grown = _with_step(layer, "residual", dtype=tensor_of(user).dtype, residual_dtype=residual_dtype)
    return Absorbed(dataclasses.replace(grown, residual=scaling), residual)


def _with_rounding(layer: Layer, result: Node, user: Node) -> Absorbed | None:
    """Let an int8 layer store the codes that the next one reads."""
    if not isinstance(layer, CalibratedLayer) or layer.output or user.target is not QUANTIZE:
        return None
    scaling = _channel_scaling(layer, user)
    return Absorbed(dataclasses.replace(layer.with_op(dtype=CODES), output=scaling)) if scaling else None


def _can_append(layer: Layer, step: str) -> bool:
    """Tell whether the step can end the layer's epilogue, which has each step once and nothing after a rounding."""
    is_rounded = isinstance(layer, CalibratedLayer) and layer.output is not None
    return layer.takes_epilogue and step not in layer.epilogue and not is_rounded


def _with_step(layer: AnyLayer, step: str, **fields: Any) -> AnyLayer:
    return layer.with_op(epilogue=spelled([*layer.epilogue, step]), **fields)


def _channel_scaling(layer: Layer, conversion: Node) -> CodeScaling | None:
    """Return the vectors that a node quantises or dequantises with, if they run along the layer's channels."""
    shape = tensor_of(operand(conversion, 1)).shape
    channel_axis = 1 - tensor_of(conversion).ndim if isinstance(layer, ImageLayer) else -1  # counted from the last
    if len(shape) >= -channel_axis and shape[channel_axis] == math.prod(shape) == layer.width:
        return CodeScaling.of(conversion)
    return None
