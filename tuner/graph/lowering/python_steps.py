"""The Python functions of a plan's operator steps, which call torch."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from tilewright.graph.editing import call_with
from tilewright.graph.facts import tensor_of
from tilewright.graph.layers import Layer
from tilewright.graph.sparse.steps import Runner, SparseStep
from tilewright.runtime import dlpack, gpu
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.sparse_kernel import SparseKernel

StepFunction = Callable[..., Any]


def in_torch(node: Node, module: GraphModule) -> StepFunction:
    """Return the function that runs the node in torch. It takes the operands that `lower` gives the step."""
    target = node.target
    if isinstance(target, str):  # The node reads a literal tensor, which is an attribute of the module.
        attribute = operator.attrgetter(target)
        return lambda: attribute(module)
    if isinstance(target, Layer):
        return _layer_in_torch(target, tensor_of(node).ndim)
    sources = node.all_input_nodes
    if list(node.args) == sources and not node.kwargs:
        return target

    def call(*operands: object) -> object:
        return call_with(node, dict(zip(sources, operands, strict=True)).__getitem__)

    return call


def sparse_launch(node: Node, kernel: Kernel) -> StepFunction:
    """Return the function that runs a sparse step on its kernel. It takes the same operands as `in_torch`'s."""
    assert isinstance(node.target, SparseStep) and isinstance(kernel, SparseKernel)
    runner, sources = Runner(node.target, kernel), node.all_input_nodes

    def call(*operands: Any) -> object:
        value_of = dict(zip(sources, operands, strict=True)).__getitem__
        return runner(*map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))

    return call


def _layer_in_torch(layer: Layer, rank: int) -> StepFunction:
    """Return a function of the layer's weights, then the extents of its result, and then its operands."""
    positions = [source.position for source in layer.sources]
    count = len(positions)

    def call(*operands: Any) -> torch.Tensor:
        weights = dict(zip(positions, operands[:count], strict=True))
        shape = operands[count : count + rank]
        return layer(weights, *operands[count + rank :]).reshape(shape)

    return call


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor to an aligned address if need be. The copy keeps the strides, which the kernel may rely on."""
    if dlpack.aligned(tensor):
        return tensor
    return tensor.as_strided([dlpack.reach(tensor)], [1]).clone().as_strided(tensor.shape, tensor.stride())


def waiting_for_gpu(function: StepFunction) -> StepFunction:
    """Make a step return only once the GPU has finished it, so that its time can be taken."""

    def call(*operands: object) -> object:
        result = function(*operands)
        gpu.finish()
        return result

    return call
