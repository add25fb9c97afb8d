"""Checks that a pass has left a graph sound.

It runs after every pass, so it compares sizes by their values in the call that was traced, and never asks sympy.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from tilewright.errors import Error
from tilewright.graph.facts import facts, value
from tilewright.graph.fake_tensors import RESHAPES, Unsupported, hint, operands_of
from tilewright.graph.groups import Group
from tilewright.graph.layers import Layer
from tilewright.graph.model_graph import ModelGraph


class BrokenGraph(Error, Unsupported):
    """A pass has broken a graph. That is no fault of the model's, so a compiled model runs the graph in torch."""


class _Fault(Exception):
    """The first fault that was found, as a clause that names the node."""


def verify(graph: ModelGraph, original: ModelGraph, after: str, layouts_are_settled: bool = False) -> None:
    """Raise `BrokenGraph` unless the graph is well formed, and takes and returns what the original does.

    Args:
        graph: The graph to check.
        original: The graph before any pass.
        after: The name of the pass that ran last, which the error blames.
        layouts_are_settled: The operands and results of layers must already lie as their kernels need.
    """
    try:
        _check_inputs(graph)
        defined: set[Node] = set()
        reshapes: dict[tuple[int, int], Node] = {}  # Repeated blocks share their fake tensors.
        for node in graph.fx.nodes:
            for source in node.all_input_nodes:
                if source not in defined:
                    raise _Fault(f"{node} reads {source}, which does not come before it in the graph")
            defined.add(node)
            target = node.target
            if isinstance(target, Layer):
                _check_layer(node, target, len(graph.inputs), layouts_are_settled)
            elif isinstance(target, Group):
                _check_group(node, target)
            elif target is RESHAPES[0] or target is RESHAPES[1]:
                reshapes.setdefault((id(value(node)), id(value(node.all_input_nodes[0]))), node)
        for reshape in reshapes.values():
            _check_reshape(reshape)
        _check_outputs(graph, original)
    except _Fault as fault:
        raise BrokenGraph(f"the pass {after} broke the graph: {fault}; this is a bug in Tilewright") from None


def _check_inputs(graph: ModelGraph) -> None:
    if [facts(node).position for node in graph.placeholders] != list(range(len(graph.inputs))):
        raise _Fault("its inputs are no longer those that were captured")


def _check_outputs(graph: ModelGraph, original: ModelGraph) -> None:
    """Check that the caller gets tensors of the dtypes, shapes and strides that eager gives."""
    if len(graph.outputs) != len(original.outputs):
        raise _Fault(f"it has {len(graph.outputs)} outputs, and had {len(original.outputs)}")
    for index, (output, in_eager) in enumerate(zip(graph.outputs, original.outputs, strict=True)):
        expected = value(in_eager) if isinstance(in_eager, Node) else None
        result = value(output) if isinstance(output, Node) else None
        if result is expected or not isinstance(expected, torch.Tensor) or expected.layout != torch.strided:
            continue
        if not isinstance(result, torch.Tensor) or _layout(result) != _layout(expected):
            raise _Fault(f"output {index} is {_layout(result)}, and was {_layout(expected)}")


def _check_layer(node: Node, layer: Layer, input_count: int, layouts_are_settled: bool) -> None:
    operands = operands_of(node)
    expected = 2 if "residual" in layer.epilogue else 1
    if len(node.args) != expected or len(operands) != expected:
        raise _Fault(f"the layer {node} has {len(node.args)} operands, and its epilogue calls for {expected}")
    if not all(0 <= source.position < input_count for source in layer.sources):
        raise _Fault(f"the layer {node} reads a weight that is not an input of the graph")
    result = _tensor(node)
    shape = _shape(result)
    if layer.takes_rows and shape[-1:] != [layer.width]:
        raise _Fault(f"the layer {node} computes {layer.width} columns, and its result has the shape {shape}")
    if expected == 2 and math.prod(_shape(_tensor(operands[1]))) != math.prod(shape):
        raise _Fault(f"the layer {node} has the shape {shape}, and its residual {_shape(_tensor(operands[1]))}")
    if layouts_are_settled:
        for member in (*operands, node):
            tensor = _tensor(member)
            if not _is_dense(tensor, layer.order(tensor.ndim)):
                raise _Fault(f"{member} is {_layout(tensor)}, which is not the layout of the layer {node}")


def _check_group(node: Node, group: Group) -> None:
    expected = len(group.graph.find_nodes(op="placeholder"))
    if len(node.args) != expected:
        raise _Fault(f"the group {node} has {len(node.args)} operands, and takes {expected}")
    for source in node.args:
        if not (isinstance(source, Node) and isinstance(value(source), torch.Tensor | torch.SymInt)):
            raise _Fault(f"the group {node} has the operand {source}, which is neither a tensor nor a size")
    # A kernel writes every result, and a plan finds each one's memory through its node.
    indices = [user.args[1] if user.target is operator.getitem else None for user in node.users]
    if len(indices) != len(value(node)) or set(indices) != set(range(len(indices))):
        raise _Fault(f"the users of the group {node} do not take each of its results exactly once")


def _check_reshape(node: Node) -> None:
    """Catch a reshape whose fake result was not updated when its source changed."""
    result, source = value(node), value(node.all_input_nodes[0])
    if not (isinstance(result, torch.Tensor) and isinstance(source, torch.Tensor)):
        return
    if result.dtype != source.dtype or math.prod(_shape(result)) != math.prod(_shape(source)):
        raise _Fault(f"{node} is {_layout(result)}, which cannot be a view of {_layout(source)}")


def _tensor(node: Node) -> torch.Tensor:
    tensor = value(node)
    if not isinstance(tensor, torch.Tensor):
        raise _Fault(f"{node} has no fake tensor")
    return tensor


def _shape(tensor: torch.Tensor) -> list[int]:
    return list(map(hint, tensor.shape))


def _is_dense(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    shape, strides, step = _shape(tensor), tensor.stride(), 1
    for axis in reversed(order):
        if shape[axis] != 1 and hint(strides[axis]) != step:
            return 0 in shape
        step *= shape[axis]
    return True


def _layout(tensor: object) -> str:
    """Spell a tensor's dtype, its shape and the strides that matter: those of axes with several elements."""
    if not isinstance(tensor, torch.Tensor):
        return repr(tensor)
    shape = _shape(tensor)
    strides = [hint(stride) for extent, stride in zip(shape, tensor.stride(), strict=True) if extent > 1]
    return f"{tensor.dtype}{shape}" if 0 in shape else f"{tensor.dtype}{shape} with the strides {strides}"
