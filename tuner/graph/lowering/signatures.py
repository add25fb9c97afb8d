"""Connects a group's node with the signatures of kernels: which extents are free, and how operands lie in memory."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import sympy
import torch
from torch.fx import Graph, Node

from tilewright.graph import fake_tensors
from tilewright.graph.facts import facts, tensor_of, value
from tilewright.graph.fake_tensors import Extent, expression, hint, is_dense, is_size, operands_of, root, same
from tilewright.graph.groups import Group
from tilewright.ops.aten.functions import from_function
from tilewright.ops.aten.tracing import memory_order
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.ir.program import Operand
from tilewright.search_space.operators.group_signature import GroupSignature, OperandSignature, Spacing
from tilewright.search_space.operators.programs import Grouped
from tilewright.search_space.passes.canonicalize import rounded_once
from tilewright.search_space.specs import Dynamic

SizePoint = tuple[int, ...]  # a value for each of an operator's run-time sizes


def operand_dtype(source: Node) -> str:
    """Name the dtype in which a kernel takes the node. It takes a size as the length of a vector of bytes."""
    return "uint8" if is_size(source) else dtype_of(tensor_of(source).dtype)


def operand_shape(source: Node) -> Sequence[Extent]:
    """Return the shape in which a kernel takes the node."""
    return [value(source)] if is_size(source) else tensor_of(source).shape


def signature_of(node: Node, any_batch: bool, any_length: bool) -> GroupSignature:
    """Return the signature of a kernel for a group's node. It leaves every symbolic extent to run time.

    Args:
        node: The node of a group.
        any_batch: Leave the batch to run time too, even if the graph has fixed it.
        any_length: Do the same for the length of the sequences.
    """
    sources = operands_of(node)
    activations = [source for source in sources if not facts(root(source)).is_weight]
    rank = max(len(operand_shape(source)) for source in sources)
    batched = [source for source in activations if len(operand_shape(source)) == rank > 1]
    first_extents = [operand_shape(source)[0] for source in batched]
    batch = None
    if any_batch and first_extents and fake_tensors.static(first_extents):
        batch = max(map(expression, first_extents))
    length = _fixed_length(node.graph) if any_length else None

    names: dict[sympy.Expr | str, str] = {}
    inputs = []
    for source in sources:
        extents: list[int | sympy.Expr | str] = list(map(expression, operand_shape(source)))
        if source in batched and extents[0] == batch:
            extents[0] = "batch"
        if source in activations:
            extents = ["length" if extent == length else extent for extent in extents]
        shape = [
            extent if isinstance(extent, int) else names.setdefault(extent, f"s{len(names)}") for extent in extents
        ]
        inputs.append(_operand_signature(source, tuple(shape)))
    return GroupSignature(tuple(inputs), tuple(tuple(memory_order(result)) for result in value(node)))


def sizes_at(signature: GroupSignature, node: Node) -> list[Extent] | None:
    """Return the signature's run-time sizes at a group's node, or None unless it fits the node in every call."""
    sources, results = operands_of(node), value(node)
    if len(sources) != len(signature.inputs):
        return None
    if [result.ndim for result in results] != list(map(len, signature.output_orders)):
        return None
    sizes: dict[str, Extent] = {}
    for operand, source in zip(signature.inputs, sources, strict=True):
        shape = operand_shape(source)
        if operand_dtype(source) != operand.dtype or len(shape) != len(operand.shape):
            return None
        if not is_size(source) and not _accepts_strides(operand, tensor_of(source)):
            return None
        for wanted, extent in zip(operand.shape, shape, strict=True):
            if not same(wanted if isinstance(wanted, int) else sizes.setdefault(wanted, extent), extent):
                return None
    if not all(map(is_dense, results, signature.output_orders)):
        return None
    return list(sizes.values())


@functools.lru_cache(maxsize=256)
def group_operator(group: Group, signature: GroupSignature, points: tuple[SizePoint, ...]) -> Grouped:
    """Trace the group into an operator that has this signature, and is tuned at `points`."""
    values = dict(zip(signature.size_names, zip(*points, strict=True), strict=True))
    sizes = {name: Dynamic(max(column)) for name, column in values.items()}
    dynamic = {
        position: {axis: sizes[extent] for axis, extent in enumerate(operand.shape) if isinstance(extent, str)}
        for position, operand in enumerate(signature.inputs)
    }
    examples = list(map(_example, signature.inputs))
    traced = from_function(group.kernel_function, examples, dynamic, ())
    outputs = tuple(
        Operand.dense(output.name, output.shape, output.dtype, order)
        for output, order in zip(traced.program.outputs, signature.output_orders, strict=True)
    )
    if outputs != traced.program.outputs:
        # torch gives the results in another layout, so the baseline must pay for a copy too.
        def with_copies(*operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(map(_in_order, group.kernel_function(*operands), signature.output_orders))

        traced = from_function(with_copies, examples, dynamic, ())
    program = dataclasses.replace(rounded_once(traced.program), outputs=outputs, symbols=tuple(values.items()))
    return Grouped(group.digest, group.text, program, traced.graph, traced.origin, signature.layouts)


def _operand_signature(source: Node, shape: tuple[int | str, ...]) -> OperandSignature:
    """Describe an operand with the tightest spacing that holds for it in every call."""
    if is_size(source):
        return OperandSignature(operand_dtype(source), shape, (0,))
    tensor, owner = tensor_of(source), root(source)
    # A part of a larger tensor may lack gaps only because some size is 1 in this graph.
    is_whole = owner is source or _same_product(tensor.shape, tensor_of(owner).shape)
    spacings = list(Spacing) if is_whole else [Spacing.STRIDED, Spacing.SCATTERED]
    order = _memory_order(source)
    options = (OperandSignature(operand_dtype(source), shape, order, spacing) for spacing in spacings)
    return next(option for option in options if _accepts_strides(option, tensor))


def _same_product(a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    """Tell whether two shapes have equally many elements in every call. Slow symbolic products come last."""
    return math.prod(map(hint, a)) == math.prod(map(hint, b)) and same(math.prod(a), math.prod(b))


def _accepts_strides(operand: OperandSignature, tensor: torch.Tensor) -> bool:
    if operand.spacing is Spacing.DENSE:
        return is_dense(tensor, operand.order)
    axis = operand.innermost_axis
    if operand.spacing is Spacing.SCATTERED or axis is None:
        return True
    return same(tensor.shape[axis], 1) or same(tensor.stride(axis), 1)


def _memory_order(source: Node) -> tuple[int, ...]:
    tensor, declared = tensor_of(source), facts(root(source)).memory_order
    if declared is not None and len(declared) == tensor.ndim and is_dense(tensor, declared):
        return declared
    return tuple(memory_order(tensor))


def _fixed_length(graph: Graph) -> int | None:
    """Return the extent of axis 1 of the first input that is token ids or a batch of sequences, if that is fixed."""
    for node in graph.find_nodes(op="placeholder"):
        tensor = value(node)
        if facts(node).is_weight or not isinstance(tensor, torch.Tensor):
            continue
        if tensor.ndim == (3 if tensor.is_floating_point() else 2):
            length = expression(tensor.shape[1])
            return length if isinstance(length, int) and length > 1 else None
    return None


def _example(operand: OperandSignature) -> torch.Tensor:
    """Make a tensor without data whose gaps tell the tracer which of the operand's strides are free."""
    shape = [extent if isinstance(extent, int) else 2 for extent in operand.shape]
    strides = [0] * len(shape)
    step = 2 if operand.spacing is Spacing.SCATTERED else 1
    for axis in reversed(operand.order):
        strides[axis] = step
        step *= shape[axis]
        if operand.spacing is not Spacing.DENSE and shape[axis] > 1:
            step *= 2
    return torch.empty_strided(shape, strides, dtype=getattr(torch, operand.dtype), device="meta")


def _in_order(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """Copy the tensor so that its axes lie in memory in this order."""
    return tensor.permute(order).contiguous().movedim(tuple(range(len(order))), order)
