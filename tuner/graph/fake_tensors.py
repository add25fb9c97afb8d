"""Reads shapes, strides and views off a graph's fake tensors. Nothing here adds a guard on a symbolic size."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import TypeGuard

import sympy
import torch
from torch.fx import Graph, Node
from torch.utils.weak import WeakTensorKeyDictionary

from tilewright import torch_compat
from tilewright.graph.facts import tensor_of, value
from tilewright.ops.aten.tracing import memory_order
from tilewright.runtime import gpu

aten = torch.ops.aten

Extent = int | torch.SymInt

ATTENTION = torch_compat.aten_scaled_dot_product_flash_attention_for_cpu.default
MAX_POOL = aten.max_pool2d_with_indices
RESHAPES = (aten.view.default, torch_compat.aten_unsafe_view.default)
_OTHER_VIEWS = {
    getattr(aten, name)
    for name in (
        *("alias", "detach", "diagonal", "expand", "permute", "select", "slice", "split", "split_with_sizes"),
        *("squeeze", "t", "transpose", "unbind", "unfold", "unsqueeze"),
    )
}
# These views have each of their source's elements exactly once, as reshapes do.
_REARRANGEMENTS = (aten.permute, aten.transpose, aten.t, aten.unsqueeze, aten.squeeze, aten.alias, aten.detach)
# A fake tensor never changes and is slow to ask, and repeated blocks share theirs.
_is_plain_by_tensor = WeakTensorKeyDictionary()


class Unsupported(Exception):
    """The whole graph must run in torch. The message is the reason."""


def packet(node: Node) -> object:
    """Return the node's operator without its overload, such as `aten.add`, or None if it is not one of torch's."""
    return getattr(node.target, "overloadpacket", None)


def operand(node: Node, index: int = 0) -> Node:
    """Return a positional argument that is known to be a node."""
    argument = node.args[index]
    assert isinstance(argument, Node)
    return argument


def operands_of(node: Node) -> list[Node]:
    """List the positional arguments that are nodes, with any repeats. A layer or a group has no other arguments."""
    return [argument for argument in node.args if isinstance(argument, Node)]


def is_plain(item: object) -> TypeGuard[torch.Tensor]:
    """Tell whether the item is a tensor that a kernel could take."""
    if not isinstance(item, torch.Tensor):
        return False
    answer: bool | None = _is_plain_by_tensor.get(item)
    if answer is None:
        answer = _is_plain_by_tensor[item] = (
            (item.device.type == "cpu" or gpu.holds(item))  # a fake tensor takes far longer over `is_cpu`
            and item.layout == torch.strided
            and not (item.is_neg() or item.is_complex() or item.is_nested)
            and not any(same(extent, 0) for extent in item.shape)
        )
    return answer


def is_size(node: Node) -> bool:
    """Tell whether the node is a symbolic integer, which a plan computes from the sizes of the inputs."""
    return isinstance(value(node), torch.SymInt)


def gpu_of(node: Node) -> torch.device | None:
    """Return the device of the node's first operand if that is a GPU, and otherwise None."""
    sources = node.all_input_nodes
    return tensor_of(sources[0]).device if sources and gpu.holds(value(sources[0])) else None


def target_of(node: Node) -> str:
    """Return the target that the node's kernel is for: "cpu" or "cuda"."""
    return "cuda" if gpu_of(node) else "cpu"


def is_view(node: Node) -> bool:
    """Tell whether the node is a view that a plan expresses as an offset and strides, at no cost."""
    if node.target is operator.getitem:
        return is_view(operand(node))
    return (node.target in RESHAPES or packet(node) in _OTHER_VIEWS) and is_plain(value(operand(node)))


def keeps_elements(view: Node) -> bool:
    """Tell whether the view has each element of its source exactly once."""
    return view.target in RESHAPES or packet(view) in _REARRANGEMENTS


def is_cast(node: Node) -> bool:
    """Tell whether the node only changes a tensor's dtype."""
    return node.target is torch_compat.aten_to_copy.default and set(node.kwargs) == {"dtype"}


def root(node: Node) -> Node:
    """Return the node whose memory this one views, or the node itself if it is no view."""
    while is_view(node):
        node = operand(node)
    return node


def returned(graph: Graph) -> set[Node]:
    """Return the nodes whose memory the caller gets, through any kind of view."""
    nodes: set[Node] = set()
    pending = list(graph.output_node().all_input_nodes)
    while pending:
        node = pending.pop()
        nodes.add(node)
        if is_view(node) or getattr(node.target, "is_view", False):
            pending.append(node.all_input_nodes[0])
    return nodes


def expression(extent: Extent) -> int | sympy.Expr:
    """Return the extent as an int if it is fixed, and otherwise as a sympy expression."""
    formula = extent.node.expr if isinstance(extent, torch.SymInt) else extent
    return formula if getattr(formula, "free_symbols", None) else int(formula)


def hint(extent: Extent) -> int:
    """Return the extent's value in the call that was traced."""
    if type(extent) is int:  # most are, and every pass asks thousands of times
        return extent
    return int(extent.node.hint if isinstance(extent, torch.SymInt) else extent)


def static(extents: Iterable[Extent]) -> bool:
    """Tell whether all the extents are fixed."""
    return all(isinstance(expression(extent), int) for extent in extents)


def depends_on_data(result: object) -> bool:
    """Tell whether a node's fake result is a number that only the data decides, or has such a size."""
    if isinstance(result, list | tuple):
        return any(map(depends_on_data, result))
    is_symbolic = isinstance(result, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_symbolic and bool(torch_compat.free_unbacked_symbols(result))


def same(a: Extent, b: Extent) -> bool:
    """Tell whether two extents are known to be equal in every call."""
    if type(a) is int and type(b) is int:
        return a == b
    if hint(a) != hint(b):
        return False
    return bool(expression(a) == expression(b) or torch_compat.statically_known_true(a == b))


def same_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Tell whether two tensors are known to have one shape in every call."""
    return a.ndim == b.ndim and all(map(same, a.shape, b.shape))


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Tell whether two tensors of one shape have the same strides, on the axes that have more than one element."""
    axes = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(same(extent, 1) or same(stride_a, stride_b) for extent, stride_a, stride_b in axes)


def is_dense(tensor: torch.Tensor, order: Sequence[int] | None = None) -> bool:
    """Tell whether the tensor has no gaps, and its axes lie in `order` from the outermost. The default is row-major."""
    shape, strides = tensor.shape, tensor.stride()
    axes = [axis for axis in reversed(range(tensor.ndim) if order is None else order) if not same(shape[axis], 1)]
    # Multiplying symbolic sizes is slow, so a step is computed only once it is needed.
    steps = itertools.accumulate((shape[axis] for axis in axes), operator.mul, initial=1)
    for axis, step in zip(axes, steps, strict=False):
        if not (same(strides[axis], step) or _same_unless_empty(tensor, strides[axis], step)):
            return False
    return True


def has_no_gaps(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor is dense, with its axes in any order."""
    return is_plain(tensor) and is_dense(tensor, memory_order(tensor))


def _same_unless_empty(tensor: torch.Tensor, stride: Extent, step: Extent) -> bool:
    """Tell whether a stride equals `step` whenever the tensor has elements. An empty tensor may have any layout.

    torch builds strides from max(1, extent) where an extent, such as n - 2, might be 0.
    """
    formula = expression(stride)
    if hint(stride) != hint(step) or isinstance(formula, int):
        return False
    extents = {expression(extent) for extent in tensor.shape}
    maxima = [part for part in sympy.preorder_traversal(formula) if type(part).__name__ == "Max"]
    unguarded = {part: part.args[1] for part in maxima if part.args[0] == 1 and part.args[1] in extents}
    unguarded = {part: extent for part, extent in unguarded.items() if len(part.args) == 2}
    return bool(unguarded) and bool(sympy.expand(formula.xreplace(unguarded) - expression(step)) == 0)


def strided_like(
    tensor: torch.Tensor, shape: Sequence[Extent], strides: Sequence[Extent], dtype: torch.dtype
) -> torch.Tensor:
    """Make a fake tensor on the device of the fake `tensor`, and in its fake mode."""
    with tensor.fake_mode:  # type: ignore[attr-defined]
        return torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)


def with_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Make a fake tensor with this one's shape and strides, and another dtype."""
    return strided_like(tensor, tensor.shape, tensor.stride(), dtype)


def dense_like(
    tensor: torch.Tensor, order: Sequence[int] | None = None, shape: Sequence[Extent] | None = None
) -> torch.Tensor:
    """Make a fake tensor with no gaps. By default it has the shape of `tensor`, and its axes lie in the same order."""
    extents: list[Extent] = list(tensor.shape if shape is None else shape)
    strides: list[Extent] = [0] * len(extents)
    step: Extent = 1
    for axis in reversed(memory_order(tensor) if order is None else order):
        strides[axis] = step
        step = step * extents[axis]
    return strided_like(tensor, extents, strides, tensor.dtype)
