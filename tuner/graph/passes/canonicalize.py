"""Rewrites that take out repeated work, so that a model has one form however it was spelled or traced."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from tilewright import torch_compat
from tilewright.graph import fake_tensors
from tilewright.graph.facts import value
from tilewright.graph.fake_tensors import aten, inserted, is_plain, packet, replace, same
from tilewright.graph.int8_operators import QUANTIZE

ATTENTION = torch_compat.aten_scaled_dot_product_flash_attention_for_cpu.default


_SMOOTH = (aten.tanh, aten.erf, aten.sigmoid, aten.add, aten.mul, aten.div, aten.pow)
_ACTIVATIONS: Any = (
    (aten.gelu.default, {}, F.gelu),
    (aten.gelu.default, {"approximate": "tanh"}, F.gelu),
    (aten.silu.default, {}, F.silu),
)
_MOST_ACTIVATION_NODES = 12


def canonicalize(graph: Graph) -> None:
    returned = fake_tensors.returned(graph)
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        if node.target is aten.cat.default:
            _drop_empty_parts(node)
        if node.target is ATTENTION:
            _tidy_attention(node)
        if node in returned or node.op != "call_function":
            continue
        if node.target is aten.clone.default and _copies_nothing(node):
            replace(node, node.all_input_nodes[0])
        elif _is_repeatable(node):
            first = seen.setdefault(repr((node.target, torch.fx.node.map_arg((node.args, node.kwargs), _name))), node)
            if first is not node:
                replace(node, first)
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        if any(packet(user) in _SMOOTH for user in node.users) and len(node.users) > 1 and is_plain(value(node)):
            _name_activation(node)
    graph.eliminate_dead_code()


def _name(node: Node) -> Any:
    return fake_tensors.expression(value(node)) if isinstance(value(node), torch.SymInt) else node


def _copies_nothing(clone: Node) -> bool:
    """Dropout leaves these behind."""
    source = clone.all_input_nodes[0]
    moves_memory = any(
        getattr(user.target, "is_view", False) and not fake_tensors.is_view(user) for user in clone.users
    )
    alike = is_plain(value(source)) and fake_tensors.same_strides(value(clone), value(source))
    return alike and not moves_memory and same(value(source).storage_offset(), 0)


def _is_repeatable(node: Node) -> bool:
    target = node.target
    return (
        isinstance(target, torch_compat.OpOverload)
        and (target.namespace == "aten" or target is QUANTIZE)
        and isinstance(value(node), torch.Tensor)
        and torch.Tag.nondeterministic_seeded not in target.tags
        and not node.is_impure()
    )


def _drop_empty_parts(cat: Node) -> None:
    """A cache starts as an empty tensor of one axis, which torch joins to any other."""
    parts: Any = cat.args[0]
    kept = [part for part in parts if not any(same(extent, 0) for extent in value(part).shape)]
    if 0 < len(kept) < len(parts) and any(value(part).dtype == value(cat).dtype for part in kept):
        cat.update_arg(0, kept)


def _tidy_attention(node: Node) -> None:
    k, v = (value(argument) for argument in node.args[1:3])  # type: ignore[arg-type]
    mask: Any = node.kwargs.get("attn_mask")
    # torch does not record that these lengths are one. Asking does.
    for length in (v.shape[2], *(value(mask).shape[-1:] if mask else ())):
        if fake_tensors.hint(length) == fake_tensors.hint(k.shape[2]):
            bool(length == k.shape[2])
    repeated = [_repeated_heads(argument) for argument in node.args[1:3]]
    if repeated[0] and repeated[1] and fake_tensors.same_shape(value(repeated[0]), value(repeated[1])):
        for place, source in enumerate(repeated, 1):
            node.update_arg(place, inserted(node, aten.select.int, source, 2, 0))


def _repeated_heads(node: Any) -> Node | None:
    """The five axes of which `node` is a copy, if that only repeats each head. Attention shares them itself."""
    if node.target not in fake_tensors.RESHAPES or node.args[0].target is not aten.clone.default:
        return None
    source: Node = node.args[0].args[0]
    wide, heads = value(source), value(node)
    fits = wide.ndim == 5 and all(same(wide.shape[axis], heads.shape[axis]) for axis in (0, -2, -1))
    return source if fits and same(wide.stride(2), 0) else None


def _name_activation(x: Node) -> None:
    """Replace a formula in x alone that is GELU or SiLU. Smooth functions that agree on a fine grid are one."""
    if not value(x).is_floating_point():
        return
    with torch_compat.unset_fake_temporarily():
        grid = torch.linspace(-12, 12, 193, dtype=torch.float64, device="cpu")
        results: dict[Node, torch.Tensor] = {x: grid}
        while len(results) <= _MOST_ACTIVATION_NODES:
            users = (user for known in results for user in known.users if user not in results)
            ready = [u for u in users if _is_smooth(u) and all(n in results for n in u.all_input_nodes)]
            if not ready or value(node := min(ready)).dtype != value(x).dtype:
                return
            arguments: Any = torch.fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
            results[node] = node.target(*arguments[0], **arguments[1])  # type: ignore[operator]
            for target, options, function in _ACTIVATIONS:
                if torch.allclose(results[node], function(grid, **options), rtol=0, atol=1e-7):
                    named = inserted(node, target, x, result=value(node))
                    named.kwargs = options
                    replace(node, named)
                    return


def _is_smooth(node: Node) -> bool:
    return packet(node) in _SMOOTH and not node.kwargs.get("rounding_mode")
