"""Partitions what lies between the layers into fused groups.

A group holds no view and no arithmetic on sizes, so it is the same function of its operands at any shape. Views stay
outside, where they cost nothing, and kernels read them in place. A size that an operator takes is an operand too.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from tilewright import torch_compat
from tilewright.errors import InputError
from tilewright.graph import fake_tensors
from tilewright.graph.editing import inserted
from tilewright.graph.facts import facts, tensor_of, value
from tilewright.graph.fake_tensors import ATTENTION, aten, is_plain, is_size, operand, packet
from tilewright.graph.groups import Group
from tilewright.graph.model_graph import ModelGraph
from tilewright.ops.aten import caches, functions  # noqa: F401 (importing functions registers the lowerings)
from tilewright.ops.aten.codes import DECODE, ENCODE
from tilewright.ops.aten.registry import lowering_of
from tilewright.ops.aten.tracing import decompositions
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.graph_knobs import GraphKnobs
from tilewright.search_space.ir.expressions import DTYPES


def _packets(names: str, *private: object) -> set[object]:
    return {*(getattr(aten, name) for name in names.split()), *private}


# These operators fuse with their neighbours, as all pointwise ones do.
_FUSIBLE = _packets(
    "clone where masked_fill gelu silu hardswish hardsigmoid hardtanh leaky_relu elu softplus mish cat "
    "sum mean amax amin var var_mean linalg_vector_norm native_layer_norm",
    torch_compat.aten_to_copy,
    torch_compat.aten_softmax,
    torch_compat.aten_safe_softmax,
    torch_compat.aten_log_softmax,
    torch_compat.aten_fused_rms_norm,
    torch_compat.aten_native_batch_norm_legit_no_training,
)
# Products have schedules of their own, which exist for the CPU only.
_PRODUCTS = _packets("mm bmm addmm baddbmm convolution", torch_compat.aten_scaled_dot_product_flash_attention_for_cpu)
# These operators read their inputs many times over, so each is a group of its own.
_SOLITARY = _PRODUCTS | _packets(
    "max_pool2d_with_indices avg_pool2d constant_pad_nd", torch_compat.aten_adaptive_avg_pool2d
)
# These are groups of their own too, and they need the strides that they have in eager.
_SOLITARY_CONTIGUOUS = _packets("native_group_norm")
# A single operator with this many operands, or with more axes than this, is left to torch.
_TOO_MANY_OPERANDS = 24
_MOST_AXES = 8


@dataclass(eq=False)
class _Cluster:
    """The nodes of a group that is being formed. No further operator may join once it is closed."""

    nodes: list[Node]
    closed: bool


def fuse_groups(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Replace the operators that a kernel can compute with groups, each as large as the knobs allow.

    A group runs where its last operator stood. So it can grow only until something outside it reads from it.
    """
    cluster_of: dict[Node, _Cluster] = {}
    for node in graph.nodes:
        feeding = list(dict.fromkeys(cluster_of[source] for source in node.all_input_nodes if source in cluster_of))
        if node.target is operator.getitem and feeding:
            cluster_of[node] = feeding[0]
            feeding[0].nodes.append(node)
            continue
        joined: list[_Cluster] = []
        is_fusible = _is_fusible(node)
        if is_fusible or _can_be_a_kernel_alone(node):
            is_last = not is_fusible or _stands_alone(node)
            if facts(node).joins_source:
                joined, is_last = feeding, True
            elif not is_last:
                joined = [cluster for cluster in feeding if not cluster.closed]
            nodes = [*(member for cluster in joined for member in cluster.nodes), node]
            if joined and not _is_small_enough(nodes, knobs):
                joined, nodes = [], [node]
            closed = any(cluster.closed for cluster in joined) or (is_last and not _is_rounded_attention(node))
            cluster_of.update(dict.fromkeys(nodes, _Cluster(nodes, closed)))
        for cluster in feeding:
            if cluster not in joined:
                cluster.closed = True

    groups: dict[Hashable, Group] = {}
    for cluster in dict.fromkeys(cluster_of.values()):
        _collapse(sorted(cluster.nodes), groups)


def takes_any_strides(node: Node) -> bool:
    """Tell whether the node's operator is known to compute the same values whatever its operands' strides are."""
    if node.target is operator.getitem:
        return takes_any_strides(operand(node))
    if node.target in (caches.APPENDED, caches.CACHED_ATTENTION):
        return True
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or packet(node) in _FUSIBLE or packet(node) in _SOLITARY


def _is_fusible(node: Node) -> bool:
    """Tell whether the node is one of the operators that groups are made of, on tensors that a kernel can take."""
    target = node.target
    if target in (ENCODE, DECODE):
        return tensor_of(node).ndim <= _MOST_AXES
    if not isinstance(target, torch_compat.OpOverload) or (packet(node) in _PRODUCTS and fake_tensors.gpu_of(node)):
        return False
    is_custom = target.namespace not in ("aten", "prims")
    is_wanted = is_custom or takes_any_strides(node) or packet(node) in _SOLITARY_CONTIGUOUS
    return is_wanted and _fits_a_kernel(node, node.all_input_nodes)


def _can_be_a_kernel_alone(node: Node) -> bool:
    """Tell whether any other operator, such as an embedding or a range of run-time length, can be a CPU kernel."""
    target = node.target
    if not isinstance(target, torch_compat.OpOverload) or target.is_view or target in fake_tensors.RESHAPES:
        return False
    if node.is_impure() or torch.Tag.nondeterministic_seeded in target.tags:
        return False
    sizes = [value(source) for source in node.all_input_nodes if is_size(source)]
    return (
        _fits_a_kernel(node, [source for source in node.all_input_nodes if not is_size(source)])
        and all(tensor_of(result).is_cpu for result in _results(node))
        and all(torch_compat.statically_known_true(size >= 1) for size in sizes)
    )


def _fits_a_kernel(node: Node, tensor_operands: Sequence[Node]) -> bool:
    """Tell whether the operator has a lowering, and a kernel can take these operands and the operator's results."""
    if not (lowering_of(node.target) or node.target in decompositions()):
        return False
    if not 0 < len(node.all_input_nodes) < _TOO_MANY_OPERANDS:
        return False
    if not isinstance(value(node), torch.Tensor | tuple | list):
        return False
    devices = set()
    for tensor in map(value, (*tensor_operands, *_results(node))):
        if not (is_plain(tensor) and tensor.ndim <= _MOST_AXES and dtype_of(tensor.dtype) in DTYPES):
            return False
        devices.add(tensor.device)
    return len(devices) == 1


def _results(node: Node) -> list[Node]:
    """List the node itself if it gives one tensor, and otherwise the items of its result that are used."""
    return [node] if isinstance(value(node), torch.Tensor) else list(node.users)


def _stands_alone(node: Node) -> bool:
    """Tell whether a fusible operator is still better as a group of its own."""
    if node.target in (ENCODE, DECODE):
        return False
    if packet(node) is aten.cat:
        # Only a cat that joins features, as a rotary embedding's does, is fused.
        axis, result = node.args[1] if len(node.args) > 1 else 0, tensor_of(node)
        return axis not in (-1, result.ndim - 1) or not fake_tensors.static(result.shape[-1:])
    is_aten = getattr(node.target, "namespace", None) == "aten"
    return not is_aten or packet(node) in _SOLITARY or packet(node) in _SOLITARY_CONTIGUOUS


def _is_rounded_attention(node: Node) -> bool:
    """Tell whether the node is attention whose result is only rounded to codes, which its kernel then does."""
    if node.target is not ATTENTION:
        return False
    readers = [reader for result in node.users for reader in result.users]
    return len(readers) == 1 and facts(readers[0]).starts_rounding


def _is_small_enough(nodes: Sequence[Node], knobs: GraphKnobs) -> bool:
    operand_count = len(_inputs(nodes)) + len(_outputs(nodes))
    return len(nodes) <= knobs.max_group_nodes and operand_count <= knobs.max_group_operands


def _inputs(nodes: Sequence[Node]) -> list[Node]:
    members = set(nodes)
    return list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in members))


def _outputs(nodes: Sequence[Node]) -> list[Node]:
    members = set(nodes)
    return [node for node in nodes if not members.issuperset(node.users)]


def _collapse(nodes: Sequence[Node], groups: dict[Hashable, Group]) -> None:
    """Replace the nodes with one call of their group. Equal groups share one object, from `groups`."""
    inputs, outputs = _inputs(nodes), _outputs(nodes)
    spelling = _spelling(nodes, inputs, outputs)
    if spelling not in groups:  # Repeated blocks have the same groups, and making one is slow.
        try:
            group = _group_of(nodes, inputs, outputs)
        except InputError:  # An argument cannot be stored in a record, so torch runs these operators.
            return
        groups[spelling] = next((known for known in groups.values() if known == group), group)
    # The items of a tuple do not count as last: a reader of one item may stand before the next item.
    last = next(node for node in reversed(nodes) if node.target is not operator.getitem)
    members = set(nodes)
    call = inserted(last, groups[spelling], *inputs, result=tuple(map(value, outputs)))
    for index, node in enumerate(outputs):
        item = inserted(last, operator.getitem, call, index, result=value(node))
        node.replace_all_uses_with(item, delete_user_cb=lambda user: user not in members)
    for node in reversed(nodes):
        node.graph.erase_node(node)


def _spelling(nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> Hashable:
    """Return a value that is equal for two lists of nodes only if `_group_of` makes equal groups of them."""
    names = {node: f"node {index}" for index, node in enumerate((*inputs, *nodes))}
    arguments = [torch.fx.node.map_arg((node.args, node.kwargs), names.__getitem__) for node in nodes]
    gpus = [fake_tensors.gpu_of(node) for node in nodes if "device" in node.kwargs]
    sizes, returned = list(map(is_size, inputs)), [names[node] for node in outputs]
    return *(node.target for node in nodes), repr((arguments, gpus, sizes, returned))


def _group_of(nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> Group:
    """Copy `nodes` into a graph of their own with these inputs and outputs, and return it as a group."""
    inner = Graph()
    copies = {source: inner.placeholder(f"x{position}") for position, source in enumerate(inputs)}
    for node in nodes:
        kwargs = dict(node.kwargs)
        if "device" in kwargs and fake_tensors.gpu_of(node):
            del kwargs["device"]  # A group is traced on the CPU, and serves any GPU.
        assert callable(node.target)
        args, kwargs = torch.fx.node.map_arg((node.args, kwargs), copies.__getitem__)
        copies[node] = inner.call_function(node.target, args, kwargs)
    inner.output(tuple(copies[node] for node in outputs))
    return Group.of(inner, [copies[source] for source in inputs if is_size(source)])
