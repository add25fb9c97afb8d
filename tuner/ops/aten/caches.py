"""The two operators of a key-value cache. Its tensors are (batch, heads, tokens, depth), as attention takes them."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from tilewright.ops.aten.registry import OutputSpec, Value, converted, lowering
from tilewright.search_space.ir.expressions import Expr
from tilewright.search_space.ir.library import IR
from tilewright.search_space.ir.tensors import AFTER_CACHE

# A cache's axes in memory. New tokens are then one run, which a kernel writes like any other result.
TOKENS_FIRST = (2, 0, 1, 3)

_Function = Callable[..., torch.Tensor]


def window(store: torch.Tensor, tokens: int) -> torch.Tensor:
    """Return the first tokens of a store of (..., capacity, batch, heads, depth), in the axis order of attention."""
    return store.narrow(-4, 0, tokens).movedim(-4, -2)


def write(window: torch.Tensor, new: torch.Tensor) -> None:
    """Store `new` as the last tokens of the window."""
    window[:, :, window.shape[2] - new.shape[2] :] = new


def _appended(window: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Write `new` as the window's last tokens, and return the window.

    The operator is declared functional, so that tracing adds no copy. The tokens that it overwrites held nothing yet.
    """
    write(window, new)
    return window.detach()


def _appended_result(window: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Return the fake result. Comparing the extents tells the trace that the heads and the depth are fixed."""
    if any(window.shape[axis] != new.shape[axis] for axis in (0, 1, 3)):
        raise RuntimeError(f"a cache of the shape {tuple(window.shape)} cannot take {tuple(new.shape)}")
    return window.new_empty_strided(window.shape, window.stride())


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor, scale: float) -> torch.Tensor:
    """Compute causal attention for the last tokens. The cache may be of a narrower dtype than q."""
    unseen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu_(1 + k.shape[2] - q.shape[2])
    bias = torch.where(unseen, -math.inf, bias.float())
    with torch.autocast("cpu", enabled=False):
        result = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), bias, scale=scale, enable_gqa=True)
    return _attention_result(q, k, v).copy_(result)


def _attention_result(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object) -> torch.Tensor:
    """Return an empty result whose tokens lie outside its heads in memory, as the next projection reads them."""
    batch, heads, queries, out = *q.shape[:3], v.shape[3]
    return q.new_empty_strided((batch, heads, queries, out), (queries * heads * out, out, heads * out, 1))


def _defined(name: str, arguments: str, function: _Function, result: _Function) -> _Function:
    """Register an operator with torch. `result` gives its fake result."""
    torch.library.define(f"tilewright::{name}", f"({arguments}) -> Tensor")
    torch.library.impl(f"tilewright::{name}", "cpu", function)
    torch.library.register_fake(f"tilewright::{name}", result)
    operator: _Function = getattr(torch.ops.tilewright, name).default
    return operator


APPENDED = _defined("appended", "Tensor window, Tensor new", _appended, _appended_result)
CACHED_ATTENTION = _defined(
    "cached_attention", "Tensor q, Tensor k, Tensor v, Tensor bias, float scale", _attention, _attention_result
)


@lowering(CACHED_ATTENTION)
def _lowered(out: OutputSpec, q: Expr, k: Expr, v: Expr, bias: Expr, scale: float) -> Value:
    return converted(IR.scaled_dot_product(q, k, v, bias, AFTER_CACHE, scale), out.dtype)
