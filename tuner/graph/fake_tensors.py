"""What a graph's fake tensors say of shapes, strides and views. Nothing here adds a guard."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from tilewright import torch_compat
from tilewright.graph.facts import module_of, set_module, set_value, value
from tilewright.ops.aten.tracing import memory_order
from tilewright.runtime import gpu

aten = torch.ops.aten

Extent = Any  # an int or a SymInt

RESHAPES = (aten.view.default, torch_compat.aten_unsafe_view.default)
_VIEWS = {
    getattr(aten, name)
    for name in (
        *("alias", "detach", "diagonal", "expand", "permute", "select", "slice", "split", "split_with_sizes"),
        *("squeeze", "t", "transpose", "unbind", "unfold", "unsqueeze"),
    )
}


NO_KERNEL = "Tilewright has no kernel for this operator here"


class Unsupported(Exception):
    """The whole graph must run in torch. The message is the reason."""


def packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def is_plain(item: Any) -> bool:
    """Whether it is a tensor that a kernel could take."""
    return (
        isinstance(item, torch.Tensor)
        and (item.is_cpu or gpu.holds(item))
        and item.layout == torch.strided
        and not (item.is_neg() or item.is_complex() or item.is_nested)
        and not any(same(extent, 0) for extent in item.shape)
    )


def gpu_of(node: Node) -> torch.device | None:
    """The device of its first operand, if that is a GPU."""
    first = next(map(value, node.all_input_nodes), None)
    return first.device if first is not None and gpu.holds(first) else None


def target_of(node: Node) -> str:
    return "cuda" if gpu_of(node) else "cpu"


def is_view(node: Node) -> bool:
    source: Any = node.args[0] if node.args else None
    if node.target is operator.getitem:
        return is_view(source)
    return (node.target in RESHAPES or packet(node) in _VIEWS) and is_plain(value(source))


def is_cast(node: Node) -> bool:
    """Whether it only changes a tensor's dtype."""
    return node.target is torch_compat.aten_to_copy.default and set(node.kwargs) == {"dtype"}


def of_extent(size: int) -> torch.Tensor:
    """The target of a node that hands a group a run-time size, as the length of a tensor whose elements are never
    read."""
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def is_extent(node: Node) -> bool:
    return node.target is of_extent


def root(node: Node) -> Node:
    """The node whose memory this one views."""
    while is_view(node):
        node = node.args[0]  # type: ignore[assignment]
    return node


def returned(graph: torch.fx.Graph) -> set[Node]:
    """The nodes whose memory the caller gets, through any kind of view."""
    found, todo = set(), list(graph.output_node().all_input_nodes)
    while todo:
        found.add(node := todo.pop())
        if is_view(node) or getattr(node.target, "is_view", False):
            todo.append(node.all_input_nodes[0])
    return found


def expression(extent: Extent) -> Any:
    """An int, or a sympy expression."""
    found = extent.node.expr if isinstance(extent, torch.SymInt) else extent
    return found if getattr(found, "free_symbols", None) else int(found)


def hint(extent: Extent) -> int:
    """Its value in the call that was traced."""
    return int(extent.node.hint if isinstance(extent, torch.SymInt) else extent)


def static(extents: Iterable[Extent]) -> bool:
    return all(isinstance(expression(extent), int) for extent in extents)


def same(a: Extent, b: Extent) -> bool:
    return bool(expression(a) == expression(b) or (hint(a) == hint(b) and torch_compat.statically_known_true(a == b)))


def same_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.ndim == b.ndim and all(map(same, a.shape, b.shape))


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all(same(n, 1) or same(s, t) for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def is_dense(tensor: torch.Tensor, order: Sequence[int] | None = None) -> bool:
    """Whether it has no gaps, with its axes in this order from the outermost. By default, their own order."""
    step: Extent = 1
    for axis in reversed(range(tensor.ndim) if order is None else order):
        if not same(tensor.shape[axis], 1):
            if not (same(tensor.stride(axis), step) or _same_unless_empty(tensor, tensor.stride(axis), step)):
                return False
            step = step * tensor.shape[axis]
    return True


def _same_unless_empty(tensor: torch.Tensor, stride: Extent, step: Extent) -> bool:
    """torch builds strides from max(1, extent) where an extent might be 0, as n - 2. An empty tensor has any layout."""
    if hint(stride) != hint(step) or static([stride]):
        return False
    extents, own = {expression(extent) for extent in tensor.shape}, expression(stride)
    guarded = (part for part in sympy.preorder_traversal(own) if type(part).__name__ == "Max" and len(part.args) == 2)
    plain = {part: part.args[1] for part in guarded if part.args[0] == 1 and part.args[1] in extents}
    return bool(plain) and bool(sympy.expand(own.xreplace(plain) - expression(step)) == 0)


def dense_like(tensor: Any, order: Sequence[int] | None = None, shape: Sequence[Extent] | None = None) -> torch.Tensor:
    """A fake tensor with no gaps. By default its axes lie in the order of those of `tensor`."""
    shape, step = list(tensor.shape if shape is None else shape), 1
    strides = [0] * len(shape)
    for axis in reversed(memory_order(tensor) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    with tensor.fake_mode:
        return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)


def inserted(before: Node, target: Any, *args: Any, result: Any = None, like: Node | None = None) -> Node:
    """A new node. It counts as part of the module that `like` or `before` is in. By default it is run to find
    its result."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    set_module(node, module_of(like or before))
    set_value(node, evaluated(node) if result is None else result)
    return node


def copied(source: Node, before: Node, result: torch.Tensor) -> Node:
    """A copy with the strides of `result`. Every step's results get the strides of their fake tensors."""
    return inserted(before, aten.clone.default, source, result=result, like=source)


def evaluated(node: Node) -> Any:
    arguments: Any = torch.fx.node.map_arg((node.args, node.kwargs), value)
    with torch_compat.detect_fake_mode(arguments), torch_compat.enable_python_dispatcher():
        return node.target(*arguments[0], **arguments[1])  # type: ignore[operator]


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
