"""Partitions what lies between the layers into fused groups.

A group holds no view and no size, so it is the same function of its inputs at any shape. Views stay outside,
where they cost nothing, and kernels read them in place. A size that an operator takes comes in as a tensor's length.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.graph import fake_tensors
from tilewright.graph.facts import facts, value
from tilewright.graph.fake_tensors import aten, is_plain, packet
from tilewright.graph.groups import Group
from tilewright.graph.passes.canonicalize import ATTENTION
from tilewright.ops.aten import caches, functions  # noqa: F401 (it registers the lowerings)
from tilewright.ops.aten.codes import DECODE, ENCODE
from tilewright.ops.aten.registry import lowering_of
from tilewright.ops.aten.tracing import decompositions
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.ir.expressions import DTYPES


def _packets(names: str, *private: Any) -> set[Any]:
    return {*(getattr(aten, name) for name in names.split()), *private}


# Beside the pointwise operators.
_FUSED = _packets(
    "clone where masked_fill gelu silu hardswish hardsigmoid hardtanh leaky_relu elu softplus mish cat "
    "sum mean amax amin var var_mean linalg_vector_norm native_layer_norm",
    torch_compat.aten_to_copy,
    torch_compat.aten_softmax,
    torch_compat.aten_safe_softmax,
    torch_compat.aten_log_softmax,
    torch_compat.aten_fused_rms_norm,
    torch_compat.aten_native_batch_norm_legit_no_training,
)
# These have schedules of their own, for the CPU only.
_PRODUCTS = _packets("mm bmm addmm baddbmm convolution", torch_compat.aten_scaled_dot_product_flash_attention_for_cpu)
# The others read their inputs many times over.
_ALONE = _PRODUCTS | _packets(
    "max_pool2d_with_indices avg_pool2d constant_pad_nd", torch_compat.aten_adaptive_avg_pool2d
)
_CONTIGUOUS_ALONE = _packets("native_group_norm")
_MOST_NODES, _MOST_OPERANDS, _MOST_AXES = 48, 24, 8


def takes_any_strides(node: Node) -> bool:
    if node.target is operator.getitem:
        return takes_any_strides(node.all_input_nodes[0])
    if node.target in (caches.APPENDED, caches.CACHED_ATTENTION):
        return True
    return packet(node) in _FUSED or packet(node) in _ALONE or torch.Tag.pointwise in getattr(node.target, "tags", ())


def fuse(graph: Graph) -> None:
    """A group runs where its last node stood. So it stays open only until something outside it reads from it."""
    members: dict[Node, list[Node]] = {}
    closed: set[Node] = set()
    for node in graph.nodes:
        feeding = {id(members[s]): members[s] for s in node.all_input_nodes if s in members}.values()
        if node.target is operator.getitem and feeding:
            members[node] = next(iter(feeding))
            members[node].append(node)
            closed.update([node] * (node.all_input_nodes[0] in closed))
            continue
        fusible = _is_fusible(node)
        lowered = fusible or _has_lowering(node)
        alone = lowered and (not fusible or _stands_alone(node))
        joined = [group for group in feeding if lowered and not alone and not closed.intersection(group)]
        if lowered and facts(node).joins_source:  # it directly follows its source, and is made to share its kernel
            joined, alone = list(feeding), True
        nodes = [*(member for group in joined for member in group), node]
        if len(nodes) > _MOST_NODES or len(_inputs(nodes)) + len(_outputs(nodes)) > _MOST_OPERANDS:
            joined, nodes = [], [node]
        closed.update(group[0] for group in feeding if not any(group is other for other in joined))
        if lowered:
            members.update(dict.fromkeys(nodes, nodes))
            closed.update([node] * (alone and not _is_rounded(node)))
    known: dict[str, Group] = {}
    for nodes in {id(nodes): nodes for nodes in members.values()}.values():
        _collapse(sorted(nodes), known)


def _is_rounded(node: Node) -> bool:
    """Whether it is attention whose result is only turned into codes, which its kernel then does."""
    readers = [reader for result in node.users for reader in result.users]
    return node.target is ATTENTION and len(readers) == 1 and facts(readers[0]).starts_rounding


def _is_fusible(node: Node) -> bool:
    target = node.target
    if target in (ENCODE, DECODE):
        return bool(value(node).ndim <= _MOST_AXES)
    if not isinstance(target, torch_compat.OpOverload) or (fake_tensors.gpu_of(node) and packet(node) in _PRODUCTS):
        return False
    wanted = takes_any_strides(node) or packet(node) in _CONTIGUOUS_ALONE or target.namespace not in ("aten", "prims")
    return wanted and _fits_a_kernel(node, node.all_input_nodes)


def _has_lowering(node: Node) -> bool:
    """Whether any other operator, such as an embedding or a range of run-time length, can be a CPU kernel of its
    own."""
    target = node.target
    if (
        not isinstance(target, torch_compat.OpOverload)
        or target.is_view
        or target in fake_tensors.RESHAPES
        or node.is_impure()
    ):
        return False
    sizes = [value(source) for source in node.all_input_nodes if _is_size(source)]
    tensors = [source for source in node.all_input_nodes if not _is_size(source)]
    return (
        torch.Tag.nondeterministic_seeded not in target.tags
        and _fits_a_kernel(node, tensors)
        and all(tensor.is_cpu for tensor in _result_tensors(node))
        and all(torch_compat.statically_known_true(size >= 1) for size in sizes)
    )


def _is_size(node: Node) -> bool:
    return isinstance(value(node), torch.SymInt)


def _result_tensors(node: Node) -> list[Any]:
    return [value(node)] if isinstance(value(node), torch.Tensor) else [value(user) for user in node.users]


def _fits_a_kernel(node: Node, sources: list[Node]) -> bool:
    if not (lowering_of(node.target) or node.target in decompositions()):
        return False
    if not 0 < len(node.all_input_nodes) < _MOST_OPERANDS or not isinstance(value(node), torch.Tensor | tuple | list):
        return False
    tensors = [*map(value, sources), *_result_tensors(node)]
    plain = (is_plain(tensor) and tensor.ndim <= _MOST_AXES and dtype_of(tensor.dtype) in DTYPES for tensor in tensors)
    return all(plain) and len({tensor.device for tensor in tensors}) == 1


def _stands_alone(node: Node) -> bool:
    if node.target in (ENCODE, DECODE):
        return False
    if packet(node) is aten.cat:  # unless it joins features, as a rotary embedding does
        axis: Any = node.args[1] if len(node.args) > 1 else 0
        return axis not in (-1, value(node).ndim - 1) or not fake_tensors.static(value(node).shape[-1:])
    return packet(node) in _ALONE or packet(node) in _CONTIGUOUS_ALONE or node.target.namespace != "aten"  # type: ignore[union-attr]


def _inputs(nodes: list[Node]) -> list[Node]:
    return list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in nodes))


def _outputs(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if any(user not in nodes for user in node.users)]


def _collapse(nodes: list[Node], known: dict[str, Group]) -> None:
    inputs, outputs, inner = _inputs(nodes), _outputs(nodes), Graph()
    copies = {source: inner.placeholder(f"x{place}") for place, source in enumerate(inputs)}
    for node in nodes:
        # A group is traced on the CPU, and serves any GPU.
        keywords = {
            name: each for name, each in node.kwargs.items() if name != "device" or not fake_tensors.gpu_of(node)
        }
        arguments: Any = (node.target, *torch.fx.node.map_arg((node.args, keywords), copies.__getitem__))
        copies[node] = inner.call_function(*arguments)
    inner.output(tuple(copies[node] for node in outputs))
    try:
        group = Group.of(inner, [copies[source] for source in inputs if _is_size(source)])
    except InputError:
        return
    group = known.setdefault(group.digest, group)
    last = nodes[-1]
    call = fake_tensors.inserted(last, group, *inputs, result=tuple(map(value, outputs)))
    for place, node in enumerate(outputs):
        result = fake_tensors.inserted(last, operator.getitem, call, place, result=value(node))
        node.replace_all_uses_with(result, delete_user_cb=lambda user: user not in nodes)
    for node in reversed(nodes):
        node.graph.erase_node(node)
