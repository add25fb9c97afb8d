"""Passes that fold an operator which reads only a layer's result and weights into the layer's own constants."""

from __future__ import annotations

import operator

from torch.fx import Node

from tilewright import torch_compat
from tilewright.graph.facts import tensor_of
from tilewright.graph.fake_tensors import aten
from tilewright.graph.int8_layers import CalibratedLinear
from tilewright.graph.layers import FoldedNorm, ImageLayer, Layer, WeightView
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.passes.absorption import Absorbed, absorb, have_one_dtype, summand
from tilewright.search_space.graph_knobs import GraphKnobs


def fold_biases(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Make a weight that is added to each row of a layer's result the layer's bias."""
    if knobs.fold_biases:
        absorb(graph, [_with_bias])


def fold_batch_norms(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Fold each batch norm that directly follows a convolution into that convolution."""
    if knobs.fold_batch_norms:
        absorb(graph, [_with_norm])


def fold_gains(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Fold a number or a vector that multiplies the result of an int8 linear layer into the layer's scales."""
    if knobs.fold_gains:
        absorb(graph, [_with_gain])


def _with_bias(layer: Layer, result: Node, user: Node) -> Absorbed | None:
    vector = summand(result, user)
    if vector is None or not have_one_dtype(vector, result, user):
        return None
    bias = _channel_vector(vector, layer)
    biased = layer.with_bias(bias) if bias else None
    return Absorbed(biased) if biased else None


def _with_norm(layer: Layer, result: Node, user: Node) -> Absorbed | None:
    """Fold an inference-mode batch norm into the convolution before it, or return None if `user` is not one."""
    if user.target is not torch_compat.aten_native_batch_norm_legit_no_training.default:
        return None
    if not isinstance(layer, ImageLayer) or layer.norm:
        return None
    if [(item.target, item.args[1]) for item in user.users] != [(operator.getitem, 0)]:
        return None
    scale_node, shift_node, _, _, _, eps = user.args[1:7]
    scale, shift, mean, variance = map(WeightView.of, user.args[1:5])
    all_are_weights = (scale or scale_node is None) and (shift or shift_node is None)
    if not (all_are_weights and mean and variance and isinstance(eps, float)):
        return None
    return Absorbed(layer.with_norm(FoldedNorm(scale, shift, mean, variance, eps)))


def _with_gain(layer: Layer, result: Node, user: Node) -> Absorbed | None:
    """Fold a multiplication by a number or a per-channel weight into an int8 linear layer, or return None."""
    factors = [argument for argument in user.args if argument is not result]
    if not isinstance(layer, CalibratedLinear) or user.target is not aten.mul.Tensor or len(factors) != 1:
        return None
    factor = factors[0]
    if isinstance(factor, int | float):
        return Absorbed(layer.with_gain(float(factor)))
    gain = _channel_vector(factor, layer) if isinstance(factor, Node) else None
    return Absorbed(layer.with_gain(gain).with_op(dtype=tensor_of(user).dtype)) if gain else None


def _channel_vector(node: Node, layer: Layer) -> WeightView | None:
    """Describe the node if it is a weight with one element for each of the layer's channels."""
    vector = WeightView.of(node)
    return vector if vector and tensor_of(node).shape == (layer.width,) else None
