"""This module corrects torch's decomposition of `interpolate` where it differs from eager."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from tilewright import torch_compat
from tilewright.ops.aten.registry import at
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import REALS, Expr

aten = torch.ops.aten
_SIGNATURE = inspect.signature(F.interpolate)


class Scales(TorchFunctionMode):
    """A mode that gives `interpolate` the scale factors that eager would really use.

    Some of eager's kernels ignore the scale of an axis whose extent stays or doubles, but the decomposition never does.
    The mode notes the calls in one trace. After `settle`, it corrects the same calls in the next trace.
    """

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[dict[str, Any]] = []
        self._settled: list[list[float] | None] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is not F.interpolate:
            return func(*args, **(kwargs or {}))
        call = dict(_SIGNATURE.bind(*args, **(kwargs or {})).arguments)
        self._calls.append(call)
        scales = self._settled.pop(0) if self._settled else None
        return func(**(call if scales is None else {**call, "scale_factor": scales}))

    def settle(self) -> bool:
        """Work out the scales for the calls that were noted, and return whether any of them needs correcting."""
        with torch_compat.unset_fake_temporarily():
            self._settled = list(map(_eager_scales, self._calls))
        return any(self._settled)


def _eager_scales(call: dict[str, Any]) -> list[float] | None:
    """Return the scales that eager uses for a call, or None if they are the call's own.

    Which kernel eager takes depends on sizes and strides, so the call is tried on random data.
    """
    x, scales = call["input"], call.get("scale_factor")
    scales = list(scales) if isinstance(scales, list | tuple) else [scales] * (x.ndim - 2)
    if not all(isinstance(scale, int | float) for scale in scales) or call.get("recompute_scale_factor"):
        return None
    shape, strides = ([n if isinstance(n, int) else n.node.hint for n in sizes] for sizes in (x.shape, x.stride()))
    whole = [
        next((float(times) for times in (1, 2) if int(extent * scale) == extent * times), scale)
        for extent, scale in zip(shape[2:], scales, strict=True)
    ]
    if whole == scales:
        return None
    probe = torch.empty_like(torch.empty_strided(shape, strides, dtype=x.dtype, device="cpu"))
    probe.random_(100, generator=torch.Generator().manual_seed(0))
    as_called, rounded = (
        F.interpolate(**{**call, "input": probe, "scale_factor": factors}) for factors in (scales, whole)
    )
    return whole if torch.equal(as_called, rounded) else None


def lower_blend(node: Node, values: Mapping[Node, Any]) -> Expr | None:
    """Lower a step of a linear interpolation, or return None if the node is not one.

    The decomposition computes a + (b − a)·t. This computes eager's a·(1 − t) + b·t, which keeps an infinity.
    """
    if not _is_blend(node) or values[node.all_input_nodes[0]].dtype not in REALS:
        return None
    step: Any = node.args[1]
    difference = step.args[0]
    a: Expr = values[difference.args[1]]
    b: Expr = values[difference.args[0]]
    t: Expr = values[step.args[1]]
    return tensors.compute(a.shape, lambda *i: a[i] * (1 - at(t, i)) + b[i] * at(t, i))


def _is_blend(node: object) -> bool:
    """Return whether a node is a + (b − a)·t, where a is a pixel that the decomposition gathered or another blend."""
    if not _calls(node, aten.add.Tensor):
        return False
    a, step = node.args[:2]
    if not _calls(step, aten.mul.Tensor):
        return False
    difference = step.args[0]
    if not _calls(difference, aten.sub.Tensor) or difference.args[1] is not a:
        return False
    return _calls(a, torch_compat.aten_unsafe_index.Tensor) or _is_blend(a)


def _calls(node: object, target: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and node.target is target and not node.kwargs
