"""Passes over the operators that round a calibrated model's activations to codes, and turn codes back into values."""

from __future__ import annotations

import dataclasses

from tilewright import torch_compat
from tilewright.graph.editing import erase_unused, inserted, replace
from tilewright.graph.facts import facts, set_facts, tensor_of, value
from tilewright.graph.fake_tensors import aten, operand, packet
from tilewright.graph.int8_operators import DEQUANTIZE, QUANTIZE
from tilewright.graph.model_graph import ModelGraph
from tilewright.search_space.graph_knobs import GraphKnobs


def cancel_roundings(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Reuse codes that are dequantised and then quantised again with the same vectors."""
    for node in graph.calls_of(QUANTIZE):
        first_source = source = operand(node)
        while packet(source) in (aten.detach, aten.alias):
            source = operand(source)
        node.update_arg(0, source)
        erase_unused(first_source)
        if source.target is DEQUANTIZE and source.args[1:3] == node.args[1:]:
            replace(node, operand(source))
            erase_unused(node)


def spell_out_roundings(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Turn the roundings that joined no layer into pointwise operators, which fuse with the work around them."""
    for node in (*graph.calls_of(QUANTIZE), *graph.calls_of(DEQUANTIZE)):
        x, multiplier, offset = node.args[:3]
        if node.target is QUANTIZE:
            scaled = inserted(node, aten.addcmul.default, offset, x, multiplier)
            set_facts(scaled, dataclasses.replace(facts(scaled), starts_rounding=True))
            result = inserted(node, aten.floor.default, scaled)
        else:
            centred = inserted(node, aten.sub.Tensor, x, inserted(node, aten.floor.default, offset))
            result = inserted(node, aten.div.Tensor, centred, multiplier)
        cast, dtype = torch_compat.aten_to_copy.default, tensor_of(node).dtype
        replace(node, inserted(node, cast, result, kwargs={"dtype": dtype}, result=value(node)))
        graph.fx.erase_node(node)
